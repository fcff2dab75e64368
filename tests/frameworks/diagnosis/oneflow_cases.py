"""OneFlow 0.9.0's failures, each in a job of 4 ranks. scripts/check-oneflow.sh runs this, with the
Python that has OneFlow."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from fixing import Case, findings_of, fixed_programs, save

HERE = Path(__file__).resolve().parent
LOGS = HERE.parents[1] / "data/logs"
RELU, STEPPED = "data(8, 8).clip(0)", "data(8, 8) - 0.1"


def launch(*words, tries=3):
    """Whether all ranks ended well, and their output. The others are stopped if one fails."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    names = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "4"}
    names |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("a+") as log:
        ranks = []
        for rank in "0123":
            own = os.environ | names | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(
                subprocess.Popen([sys.executable, *words], env=own, stdout=log, stderr=log)
            )
            time.sleep(1.2 if rank == "0" else 0)  # one that comes before rank 0 waits for 10 s
        deadline = time.monotonic() + 90
        while any(r.poll() is None for r in ranks) and time.monotonic() < deadline:
            time.sleep(0.1)
            if any(r.returncode for r in ranks):
                deadline = min(deadline, time.monotonic() + 2)
        for rank in ranks:
            rank.kill()
        statuses = [rank.wait() for rank in ranks]
        log.seek(0)
        output = log.read()
    if tries > 1 and "rank_info_bootstrap_server" in output:  # a race as OneFlow starts
        return launch(*words, tries=tries - 1)
    return not any(statuses), output


def run_job(programs, expected):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as job:
        json.dump({"programs": programs, "expected": expected}, job)
        job.flush()
        return launch(HERE / "oneflow_job.py", job.name)


def move(shape, start, call, cause, graph=False):
    mode = ["# graph"] if graph else []
    statements = [f"x = tensor({shape}, {start})", *mode, f"x = x.to_global({call})"]
    return Case(statements, cause, f"data{shape}")


def declare(placement, sbp, cause, shape=(8, 8), graph=False):
    whole = f"x = tensor({shape}, placement, *[B] * placement.ranks.ndim)"
    mode = ["# graph"] if graph else []
    statements = [f"placement = {placement}", f"sbp = {sbp}", whole, *mode]
    return Case([*statements, "out = x.to_global(placement, sbp)"], cause, f"data{shape}")


def pair(first, second, cause, graph=False):
    mode = ["# graph"] if graph else []
    statements = [f"x = {first}", f"y = {second}", *mode, "out = x + y"]
    return Case(statements, cause, "data(8, 8) * 2")


def local(part, sbp, cause):
    statements = [
        "placement = LINE",
        f"sbp = {sbp}",
        "whole = flow.tensor(data(8, 8))",
        f"x = {part}",
    ]
    return Case([*statements, "out = x.to_global(placement, sbp)"], cause)


def relu(start):
    return Case([f"x = tensor((8, 8), {start})", "x = x.relu_()"], "in place.* partial sum", RELU)


def update(weight, state, cause, compiled=False):
    statements = [f"model_0 = tensor((8, 8), {weight})"]
    statements += [f"{name} = tensor((8, 8), {state}) * 0" for name in ("m_0", "v_0") if state]
    last = f"out = step(model_0, {'(m_0, v_0)' if state else None}, {compiled})"
    return Case([*statements, last], cause, STEPPED)


ON_FIRST, ON_SECOND = "tensor((8, 8), FIRST, S(0))", "tensor((8, 8), SECOND, B)"
ON_LINE, ON_GRID = "tensor((8, 8), LINE, S(0))", "tensor((8, 8), GRID, S(0), S(0))"
TO_SBP = "out = x.to_global(sbp=sbp)"
CASES = {
    "eager-placement": pair(ON_FIRST, ON_SECOND, "argument 0 is on"),
    "eager-hierarchy": pair(ON_LINE, ON_GRID, "argument 0 is on"),
    "graph-placement": pair(ON_FIRST, ON_SECOND, "argument 0 is on", graph=True),
    "eager-local-and-global": pair(ON_LINE, "flow.tensor(data(8, 8))", "local tensor"),
    "eager-in-place": relu("LINE, P"),
    "eager-in-place-2d": relu("GRID, S(0), P"),
    "eager-in-place-3d": relu("CUBE, P, B, S(1)"),
    "eager-few-sbp": declare("GRID", "[S(0)]", "1 sbp .* 2 mesh axes"),
    "eager-few-sbp-3d": declare("CUBE", "[S(0), B]", "2 sbp .* 3 mesh axes"),
    "eager-many-sbp": declare("LINE", "[S(0), S(1)]", "2 sbp .* 1 mesh axis"),
    "graph-few-sbp": declare("GRID", "[S(0)]", "1 sbp .* 2 mesh axes", graph=True),
    "eager-split-axis": declare("LINE", "[S(1)]", "dimension 1", (8,)),
    "eager-split-axis-2d": declare("GRID", "[B, S(2)]", "dimension 2"),
    "graph-split-axis": declare("LINE", "[S(2)]", "dimension 2", graph=True),
    "eager-small": declare("LINE", "[S(0)]", "fewer elements", (2, 8)),
    "eager-small-2d": declare("GRID", "[S(0), S(0)]", "fewer elements", (3, 8)),
    "eager-small-3d": declare("CUBE", "[S(0), B, S(0)]", "elements", (3, 8)),
    "graph-small": move((2, 8), "LINE, B", "sbp=[S(0)]", "2 of dimension 0", True),
    "graph-small-2d": move((3, 8), "GRID, B, B", "sbp=[S(0), S(0)]", "3 of dimension 0", True),
    "graph-uneven-2d": Case(
        [
            "x = tensor((131, 32), GRID, S(1), S(0))",
            "# graph",
            "out = x.to_global(sbp=[B, B]).relu()",
        ],
        "uneven",
        "data(131, 32).clip(0)",
    ),
    "graph-cube": Case(
        ["sbp = [S(1), B, S(0)]", "x = tensor((8, 8), CUBE, S(0), B, S(1))", "# graph", TO_SBP],
        "three",
    ),
    "eager-ranks-disagree": declare("LINE", "[S(RANK % 2)]", "ranks disagree"),
    "local-ranks-disagree": local("whole", "[B if RANK else P]", "ranks disagree"),
    "local-sizes": local("whole[: 1 if RANK else 5]", "[S(0)]", "not the shards"),
    "local-without-sbp": local("whole", "None", "both a placement and an sbp"),
    "no-such-rank": Case(
        ["placement = flow.placement('cpu', list(range(8)))", "out = tensor((8, 8), placement, B)"],
        "rank",
    ),
    "eager-state": update("GRID, B, S(0)", "GRID, B, B", "disagree on mesh axis 1"),
    "eager-partial-weight": update("GRID, B, P", None, "weight .* P on mesh axis 1"),
    "graph-partial-weight": update("GRID, B, P", None, "weight .* P on mesh axis 1", True),
}


class Fixes(unittest.TestCase):
    def check(self, name, case):
        ran, log = run_job([case.statements], case.expected)
        save(f"oneflow-{name}", log)
        self.assertFalse(ran)
        findings = findings_of(log)
        # Ranks may stop at different ops of a graph.
        self.assertEqual(len({tuple(f["fixes"]) for f in findings}), 1, log)
        for finding in findings:
            verdict = finding["verdict"], finding["framework"]
            self.assertEqual(verdict, ("failure", "oneflow"), log)
            self.assertRegex(finding["cause"], case.cause)
        ran, log = run_job(fixed_programs(case, finding), case.expected)
        self.assertTrue(ran, f"{finding['fixes']}\n{log}")
        self.assertEqual(findings_of(log), [])

    def test_the_fixes_for_what_only_older_versions_or_gpus_refuse(self):
        for name, shape, mesh, sbp in (
            ("kernel-1d-only", (8, 8), "GRID", "S(0), S(1)"),
            ("cannot-split-blob", (7,), "LINE", "S(0)"),
            ("uneven-s2s", (5, 6, 7), "FIRST", "S(0)"),
        ):
            (finding,) = findings_of((LOGS / f"oneflow-{name}.log").read_text())
            made = [f"sbp = [{sbp}]", f"x = tensor({shape}, {mesh}, *sbp)"]
            case = Case([*made, "out = x * 1"], "", f"data{shape}")
            ran, log = run_job(fixed_programs(case, finding), case.expected)
            self.assertTrue(ran, log)


class Export(unittest.TestCase):
    def test_exported_parameters_lie_as_planned_and_a_graph_reshards_them(self):
        model = "{model_type: gpt2, vocab_size: 131, n_embd: 32, n_head: 4, n_layer: 2}"
        for parallel in (
            "{mesh: 4, strategy: megatron}",
            "{mesh: 2x2, strategy: megatron}",
            "{mesh: 2x2, pins: {'*wte.weight': 'S1,S0'}}",
            "{mesh: 2, stages: 2, strategy: megatron}",
        ):
            with self.subTest(parallel), tempfile.TemporaryDirectory() as folder:
                config, plan, module = (Path(folder, n) for n in ("a.yaml", "a.json", "a.py"))
                config.write_text(
                    f"model: {model}\nparallel: {parallel}\n"
                    "train: {global_batch: 8, sequence_length: 8}\n"
                    "cluster: {device: cpu, nodes: 1, devices_per_node: 4}\n"
                )
                quiet = {"check": True, "capture_output": True}
                subprocess.run(["sbp", "plan", config, "-o", plan], **quiet)
                subprocess.run(["sbp", "export", plan, "--to=oneflow", "-o", module], **quiet)
                ran, log = launch(HERE.parent / "oneflow_on_ranks.py", plan, module)
                self.assertTrue(ran, log)
                self.assertEqual(findings_of(log), [])


for name, case in CASES.items():
    setattr(Fixes, f"test_{name}", lambda self, name=name, case=case: self.check(name, case))

if __name__ == "__main__":
    unittest.main()

"""The Python package against the command. SBP_LIBRARY names a library to run python/ with."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MT5 = ROOT / "configs/mt5_2x4.yaml"
COMMAND = Path(os.environ.get("SBP_BIN", ROOT / "build/bin")) / "sbp"
scratch = tempfile.TemporaryDirectory(prefix="sbp test é ")
FOLDER = Path(scratch.name)
if "SBP_LIBRARY" in os.environ:
    shutil.copytree(ROOT / "python/sbp", FOLDER / "sbp")
    (FOLDER / "sbp/libsbp.so").symlink_to(os.environ["SBP_LIBRARY"])
    sys.path.insert(0, scratch.name)

import sbp  # noqa: E402


def command(*args):
    return subprocess.run([COMMAND, *args], capture_output=True, text=True, check=False).stdout


def printed(*args):
    return json.loads(command(*args, "--json"))


class Package(unittest.TestCase):
    def test_a_plan_is_the_commands(self):
        plan = sbp.plan(MT5, {"parallel.strategy": "megatron"}, pins={"lm_head.weight": "B,B"})
        flags = "--set", "parallel.strategy=megatron", "--pin", "lm_head.weight=B,B"
        self.assertEqual(plan.data, printed("plan", MT5, *flags))
        self.assertEqual(str(plan), command("plan", MT5, *flags))
        self.assertEqual(plan.explain("lm_head"), command("explain", MT5, "lm_head", *flags))
        self.assertEqual(
            (plan.mesh, plan.parameters["lm_head.weight"]["layout"]), ((4, 2), "(B, B)")
        )
        plan.save_html(FOLDER / "plan.html")
        self.assertEqual(
            (FOLDER / "plan.html").read_text(), command("plan", MT5, *flags, "--html", "-")
        )

    def test_a_plan_is_saved_loaded_pickled_exported_and_compared(self):
        plan, path = sbp.plan(MT5), FOLDER / "plan.json"
        plan.save(path)
        for same in sbp.load(path), pickle.loads(pickle.dumps(plan)):
            self.assertEqual(same.export("jax"), printed("export", path, "--to", "jax"))
            self.assertEqual(plan.diff(same)["changes"], [])
        self.assertEqual(plan.diff(path)["changes"], [])
        with self.assertRaises(FileNotFoundError):
            plan.save(FOLDER / "absent/plan.json")

    def test_a_config_may_be_a_dict_and_what_is_assumed_is_a_warning(self):
        config = {
            "model": {"model_type": "gpt2", "n_layer": 2},
            "cluster": {"device": "h100", "nodes": 1},
        }
        lines = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            plan = sbp.plan(config, {"train.optimizer.lr": 1e-5}, progress=lines.append)
        self.assertEqual(
            [str(w.message) for w in caught if w.category is sbp.PlanWarning], plan.warnings
        )
        self.assertIn("train.global_batch is not set; assuming 64", plan.warnings)
        self.assertTrue(any(line.startswith("solving") for line in lines))

    def test_its_version_is_the_commands(self):
        self.assertEqual(f"sbp {sbp.__version__}\n", command("--version"))

    def test_failures_are_exceptions(self):
        for call, message in (
            (lambda: sbp.plan(MT5, {"train.global_bach": 3}), "did you mean train.global_batch"),
            (lambda: sbp.plan(MT5, {"train.global_batch": object()}), "no value for a config"),
            (lambda: sbp.plan("absent.yaml"), "cannot read absent.yaml"),
            (lambda: sbp.plan("a\0b"), "NUL"),
            (lambda: sbp.load(MT5), "is a config"),
            (lambda: sbp.signatures("matmul", (4, 4), 2), "a shape for each input"),
            (lambda: sbp.signatures("relu", [[2] * 9], 2), "8"),
            (lambda: sbp.reshard([4], 2, "S0", "S1"), "S\\(1\\)"),
            (lambda: sbp.reshard([4], 2, "S0", "B", ranks=[0]), "2 ranks"),
        ):
            with self.assertRaisesRegex(sbp.InputError, message):
                call()
        with self.assertRaises(ZeroDivisionError):
            sbp.plan(MT5, progress=lambda line: 1 / 0)

    def test_no_plan_comes_with_findings(self):
        with self.assertRaisesRegex(sbp.NoPlanError, "12 heads") as raised:
            sbp.plan(MT5, {"parallel": {"mesh": [1, 8], "strategy": "megatron"}})
        self.assertTrue(
            any("parallel.strategy=auto" in fix for fix in raised.exception.findings[0]["fixes"])
        )

    def interrupted(self, times):
        """Plans with so many Ctrl-Cs. After the last, the search is held until `goes_on` is set."""
        left, goes_on = [times], threading.Event()

        def interrupt(line):
            while left[0]:
                left[0] -= 1
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                goes_on.wait(0.3)
                if times > 1 and not left[0]:
                    goes_on.wait(600)  # only against a hang

        signal.signal(signal.SIGINT, signal.default_int_handler)
        before = set(threading.enumerate())
        try:
            return sbp.plan(MT5, progress=interrupt)
        finally:
            goes_on.set()
            for thread in set(threading.enumerate()) - before:
                thread.join()

    def test_an_interrupt_gives_the_best_plan_so_far_and_a_second_does_not_wait(self):
        with self.assertWarnsRegex(sbp.PlanWarning, "best plan so far"):
            plan = self.interrupted(1)
        self.assertTrue(plan.data["interrupted"])
        self.assertLessEqual(plan.search_bound_seconds, sbp.plan(MT5).step_seconds)
        with self.assertRaises(KeyboardInterrupt):
            self.interrupted(2)

    def test_signatures_routes_and_findings_are_the_commands(self):
        self.assertEqual(
            sbp.signatures("reshape", [(64, 512, 2304)], (4, 2), to=[64, 512, 12, 192]),
            printed(
                "signatures", "reshape", "--shape=64,512,2304", "--to=64,512,12,192", "--mesh=4x2"
            ),
        )
        route = sbp.reshard(
            (9, 7),
            "2x2",
            ["P", "S0"],
            "S1",
            to_mesh=3,
            to_ranks=[5, 4, 3],
            dtype="bf16",
            cluster={"device": "h100"},
        )
        flags = (
            "--shape=9,7 --mesh=2x2 --from=P,S0 --to=S1 --to-mesh=3 --to-ranks=5,4,3 --dtype=bf16"
        )
        self.assertEqual(route, printed("reshard", *flags.split(), "--set=cluster.device=h100"))
        log = ROOT / "tests/data/logs/matmul-1d-rows.log"
        findings = sbp.diagnose(log, mesh=(2, 2), dtype="fp16")
        self.assertEqual(
            findings, printed("diagnose", log, "--mesh=2x2", "--dtype=fp16")["findings"]
        )
        for kind, result in (
            (sbp.Route, route),
            (sbp.Step, route["steps"][0]),
            (sbp.Finding, findings[0]),
        ):
            self.assertLessEqual(set(kind.__annotations__), set(result))

    def test_an_exception_is_diagnosed_as_it_is(self):
        message = (
            "Total number of attention heads (28) must be divisible by tensor parallel size (8)."
        )
        model = {"model_type": "llama", "hidden_size": 3584, "num_attention_heads": 28}
        model |= {"num_key_value_heads": 2, "intermediate_size": 18944}
        try:
            raise RuntimeError("the engine did not start") from ValueError(message)
        except RuntimeError as error:
            (finding,) = sbp.diagnose(error, config={"model": model})
        self.assertEqual(finding["fix_details"][0]["code"], "--tensor-parallel-size 2")
        odd = type("Oops", (BaseException,), {})
        for error in KeyError("a\0b\udc80"), odd("no"), KeyboardInterrupt(), AssertionError():
            (finding,) = sbp.diagnose(error)
            self.assertEqual(finding["verdict"], "unknown")
            self.assertIn(type(error).__name__, finding["cause"])

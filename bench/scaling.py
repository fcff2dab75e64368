#!/usr/bin/env python3
"""What ten times the input costs: CPU time and peak memory of each reader, at n and at 10n."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SBP = ROOT / "build/bin/sbp"
CLUSTER = ["--set", "cluster.device=h100", "--set", "parallel.mesh=2x2"]


def written(n: int, pinned: bool = False) -> str:
    lines = ["model:", "  inputs: {t0: [64, 64]}", "  parameters:"]
    lines += [f"    w{i}: [64, 64]" for i in range(n)]
    lines += ["  graph:"]
    lines += [f"    t{i + 1}: {{op: matmul, inputs: [t{i}, w{i}]}}" for i in range(n)]
    if pinned:
        lines += ["parallel:", "  pins:"] + [f"    w{i}: (B, B)" for i in range(n)]
    return "\n".join(lines)


def rules(n: int) -> str:
    lines = ["model:", "  inputs: {t0: [64, 64]}", "  rules:"]
    lines += [f"    r{i}: ab->ab" for i in range(n)]
    lines += ["  graph:"] + [f"    t{i + 1}: {{op: r{i}, inputs: [t{i}]}}" for i in range(n)]
    return "\n".join(lines)


def layers(n: int) -> str:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    return json.dumps({"model_type": "llama", "vocab_size": 64, "num_hidden_layers": n, **sizes})


def graphdef(n: int, fan: bool = False) -> str:
    shape = "shape { dim { size: 8 } dim { size: 8 } }"
    text = f'node {{ name: "t0" op: "Placeholder" attr {{ key: "shape" value {{ {shape} }} }} }}\n'
    return text + "".join(
        f'node {{ name: "t{i + 1}" op: "Relu" input: "t{0 if fan else i}" }}\n' for i in range(n)
    )


def openvino(n: int) -> str:
    output = '<output><port id="1" precision="FP32"><dim>8</dim></port></output>'
    source = '<input><port id="0"/></input>'
    body = f'<layer id="0" name="t0" type="Parameter"><data shape="8"/>{output}</layer>'
    body += "".join(
        f'<layer id="{i}" name="t{i}" type="ReLU">{source}{output}</layer>' for i in range(1, n)
    )
    body += f'<layer id="{n}" name="y" type="Result">{source}</layer>'
    edges = "".join(
        f'<edge from-layer="{i}" from-port="1" to-layer="{i + 1}" to-port="0"/>' for i in range(n)
    )
    return f'<net version="11"><layers>{body}</layers><edges>{edges}</edges></net>'


def sized(field: int, data: bytes) -> bytes:
    size, length = len(data), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([field << 3 | 2]) + length + bytes([size]) + data


def onnx(n: int) -> bytes:
    kind = sized(2, sized(1, b"\x08\x01" + sized(2, sized(1, b"\x08\x08"))))
    graph = sized(11, sized(1, b"t0") + kind) + sized(12, sized(1, b"t%d" % n))
    graph += b"".join(
        sized(1, sized(1, b"t%d" % i) + sized(2, b"t%d" % (i + 1)) + sized(4, b"Relu"))
        for i in range(n)
    )
    return b"\x08\x08" + sized(7, graph) + sized(8, b"\x10\x11")


def log(n: int) -> str:
    text = (ROOT / "tests/data/logs/heads-do-not-divide.log").read_text()
    return "".join(text.replace("reshape", f"reshape{i}") for i in range(n))


def plan(n: int) -> bytes:
    command = [str(SBP), "plan", "-", "--json", *CLUSTER]
    return subprocess.run(
        command, input=written(n).encode(), capture_output=True, check=True
    ).stdout


def problem(n: int) -> str:
    nodes = {"costs": [[i % 7, i % 5] for i in range(n)]}
    edges = {"nodes": [[i, i + 1] for i in range(n - 1)], "costs": [[0, 3, 3, 0]] * (n - 1)}
    return json.dumps({"problem": {"nodes": nodes, "edges": edges}})


CASES: list[tuple[str, int, Callable[[int], str | bytes], str, list[str]]] = [
    ("layers of a built-in model", 40, layers, "config.json", ["plan", *CLUSTER]),
    ("ops of a written graph", 2000, written, "c.yaml", ["plan", *CLUSTER]),
    ("the same, each with a pin", 2000, lambda n: written(n, True), "c.yaml", ["plan", *CLUSTER]),
    ("rules", 2000, rules, "c.yaml", ["plan", *CLUSTER]),
    ("ONNX nodes", 5000, onnx, "m.onnx", ["plan", *CLUSTER]),
    ("GraphDef nodes", 5000, graphdef, "m.pbtxt", ["plan", *CLUSTER]),
    ("readers of one tensor", 2000, lambda n: graphdef(n, True), "m.pbtxt", ["plan", *CLUSTER]),
    ("OpenVINO layers", 5000, openvino, "m.xml", ["plan", *CLUSTER]),
    ("failures in a log", 500, log, "run.log", ["diagnose"]),
    ("ops of a plan, exported", 2000, plan, "plan.json", ["export", "--to=jax"]),
    ("nodes of a problem", 20000, problem, "p.json", ["solve", "--threads=1"]),
]


def cost(command: list[str]) -> tuple[float, float]:
    """CPU seconds, and MiB. GNU time is the parent, since a child of Python starts as large."""
    timed = ["/usr/bin/time", "-f", "%x %U %S %M", *command]
    done = subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=False)
    status, user, system, peak = map(float, done.stderr.splitlines()[-1].split())
    if status != (command[1] == "diagnose"):
        sys.exit(done.stderr.decode())
    return max(user + system, 0.01), peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the names of the inputs")
    only = parser.parse_args().only
    print("| Input | n | Seconds | At 10n | Ratio | MiB | At 10n |\n|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, n, make, file, flags in CASES:
            if only not in name:
                continue
            commands = []
            for size in (n, 10 * n):
                path, content = os.path.join(folder, f"{size}-{file}"), make(size)
                Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
                commands.append([str(SBP), flags[0], path, *flags[1:]])
            rounds = [[cost(command) for command in commands] for _ in range(3)]
            small, large = (min(costs) for costs in zip(*rounds, strict=True))
            times = f"{small[0]:.2f} | {large[0]:.2f} | {large[0] / small[0]:.0f}"
            print(f"| {name} | {n:,} | {times} | {small[1]:.0f} | {large[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()

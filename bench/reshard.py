#!/usr/bin/env python3
"""Time reshards on 2 ranks beside raw MPI, and beside PyTorch's DTensor if torch is installed.

sbp and the raw calls take turns inside one process. DTensor runs on Gloo between the rounds. Each
figure is the median over the rounds of a median over the runs.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KINDS = ("S->B", "P->B", "P->S", "S->S")
SIDES = {"16 MB": 2048, "4 KB": 32}  # of a square fp32 matrix
CASES = [(kind, size) for size in SIDES for kind in KINDS]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def run_json(*command: str) -> dict[str, float]:
    output = subprocess.check_output(command, env={**os.environ, **AS_ROOT, "OMP_NUM_THREADS": "1"})
    return dict(json.loads(output))


def run_dtensor() -> dict[str, float]:
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    script = ROOT / "bench/reshard_dtensor.py"
    return run_json(*launcher, "--local-addr=127.0.0.1", str(script), *map(str, SIDES.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=str(ROOT / "build/bin/reshard_vs_mpi"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    native: dict[tuple[str, str], list[dict[str, float]]] = {case: [] for case in CASES}
    dtensor = []
    for _ in range(args.rounds):
        for kind, size in CASES:
            native[kind, size].append(
                run_json("mpirun", "-n", "2", args.program, kind, str(SIDES[size]))
            )
        if importlib.util.find_spec("torch"):
            dtensor.append(run_dtensor())
    print("reshard  size     sbp us  best raw us  ratio  DTensor us  best raw call")
    for (kind, size), rounds in native.items():
        us = {name: 1e6 * statistics.median(r[name] for r in rounds) for name in rounds[0]}
        best = min((name for name in us if name != "sbp"), key=us.__getitem__)
        ratio = statistics.median(r["sbp"] / r[best] for r in rounds)
        peer = [1e6 * r[f"{kind} {SIDES[size]}"] for r in dtensor]
        peer_text = f"{statistics.median(peer):.0f}" if peer else "-"
        times = f"{us['sbp']:9.2f} {us[best]:12.2f} {ratio:6.2f} {peer_text:>11}"
        print(f"{kind:8} {size:5} {times}  {best}")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time the whole `sbp plan` command on the mT5 example, on meshes of one to four axes.

The meshes take turns, and each reports its median time and its largest resident memory.
Needs GNU time (the Debian package `time`).
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from planning import SBP, measure

ROOT = Path(__file__).resolve().parent.parent
MESHES = ("8", "4x2", "2x2x2", "2x2x2x2")


def arguments(mesh: str) -> list[str]:
    config = ROOT / "configs/mt5_2x4.yaml"
    return [str(config), f"--set=parallel.mesh={mesh}", "--set=cluster.nodes=~"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    rounds = [{mesh: measure(*arguments(mesh)) for mesh in MESHES} for _ in range(args.runs)]
    print("mesh      seconds     MiB     gap")
    for mesh in MESHES:
        plan = json.loads(subprocess.check_output([str(SBP), "plan", *arguments(mesh), "--json"]))
        seconds = statistics.median(results[mesh][0] for results in rounds)
        mib = max(results[mesh][1] for results in rounds)
        gap = plan["objective"] / plan["lower_bound"] - 1
        print(f"{mesh:8} {seconds:8.3f} {mib:7.0f} {gap:7.3%}")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Run `sbp solve` on the IOPDDL contest's problems, and check each answer without the library.

DATA holds NAME.json.gz for each row of its best-known.csv. The exit status is 1 if an answer is
infeasible, a cost is misstated, or a bound lies above a known cost.
"""

import argparse
import csv
import gzip
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FORBIDDEN = 10**18


def evaluate(path: Path, choices: list[int]) -> int | None:
    """The cost, or None if the choices are not feasible."""
    with gzip.open(path) as file:
        problem = json.load(file)["problem"]
    nodes, edges = problem["nodes"], problem["edges"]
    counts = [len(costs) for costs in nodes["costs"]]
    if not all(0 <= choice < count for choice, count in zip(choices, counts, strict=True)):
        return None
    terms = [costs[choice] for costs, choice in zip(nodes["costs"], choices, strict=True)]
    for (u, v), costs in zip(edges["nodes"], edges["costs"], strict=True):
        terms.append(costs[choices[u] * counts[v] + choices[v]])
    change: Counter[int] = Counter()
    for (begin, end), usages, x in zip(nodes["intervals"], nodes["usages"], choices, strict=True):
        change[begin] += usages[x]
        change[end] -= usages[x]
    peak = max(accumulate(change[moment] for moment in sorted(change)))
    fits = peak <= problem.get("usage_limit", peak)
    return sum(terms) if fits and max(terms) < FORBIDDEN else None


def solve(sbp: Path, path: Path, seconds: float) -> tuple[dict[str, Any], float, int]:
    """The answer, the seconds of the whole command, and its peak resident KiB."""
    start = time.monotonic()
    command = [str(sbp), "solve", str(path), "--seconds", str(seconds), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        text = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return json.loads(text), time.monotonic() - start, usage.ru_maxrss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--sbp", type=Path, default=ROOT / "build/bin/sbp")
    args = parser.parse_args()
    with (args.data / "best-known.csv").open() as file:
        rows = list(csv.DictReader(file))
    print(
        "| Problem | Nodes | Cost | Over the winner's | Over the best known | Gap | Seconds | MiB |"
    )
    print("|---" * 8 + "|")
    ratios, faults = [], []
    for row in rows:
        path = args.data / f"{row['name']}.json.gz"
        answer, seconds, kibibytes = solve(args.sbp, path, args.seconds)
        cost, bound, known = answer["cost"], answer["lower_bound"], int(row["best_known"])
        with ProcessPoolExecutor(1) as pool:  # or this process's size would count as the next run's
            checked = pool.submit(evaluate, path, answer["choices"]).result()
        if checked != cost or bound > min(cost, known):
            faults.append(f"{row['name']}: cost {cost}, evaluated {checked}, bound {bound}")
        ratios.append(cost / int(row["contest_best"]))
        gap = f"{1 - bound / cost:.4%}" if bound < cost else "0"
        print(
            f"| {row['name']} | {int(row['nodes']):,} | {cost:,} | {ratios[-1]:.6f} "
            f"| {cost / known:.6f} | {gap} | {seconds:.1f} | {kibibytes // 1024} |",
            flush=True,
        )
    print(f"Geometric mean {statistics.geometric_mean(ratios):.4f}, worst {max(ratios):.6f}")
    print(
        "\n".join(faults) or "Every answer is feasible at its stated cost, and every bound holds."
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

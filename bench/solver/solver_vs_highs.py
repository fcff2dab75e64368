#!/usr/bin/env python3
"""Solve one dumped plan problem with sbp's solver and with HiGHS, and compare optima and times.

Needs a build with the benchmarks, and `pip install highspy numpy`. Neither side is timed while it
reads the file or builds its model. sbp runs before and after HiGHS, and its median counts.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import highspy
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
FORBIDDEN = 10**18


def build_model(problem: dict[str, Any]) -> highspy.HighsLp:
    """The usual integer program, as in Alpa and XLA: a 0/1 variable for each node's choice, and a
    variable for each edge's pair of choices, whose row and column sums equal the nodes' variables.
    """
    node_costs = problem["nodes"]["costs"]
    sizes = [len(costs) for costs in node_costs]
    first = np.concatenate([[0], np.cumsum(sizes)])
    choices = int(first[-1])
    rows = [np.repeat(np.arange(len(sizes)), sizes)]
    columns = [np.arange(choices)]
    values = [np.ones(choices)]
    row, column = len(sizes), choices
    for u, v in problem["edges"]["nodes"]:
        pairs = np.arange(sizes[u] * sizes[v])
        for node, choice in ((u, pairs // sizes[v]), (v, pairs % sizes[v])):
            own = np.arange(sizes[node])
            rows += [row + choice, row + own]
            columns += [column + pairs, first[node] + own]
            values += [np.ones(len(pairs)), -np.ones(len(own))]
            row += sizes[node]
        column += len(pairs)

    costs = np.concatenate(node_costs + problem["edges"]["costs"]).astype(float)
    all_columns = np.concatenate(columns)
    order = np.argsort(all_columns, kind="stable")
    lp = highspy.HighsLp()
    lp.num_col_, lp.num_row_ = column, row
    lp.col_cost_ = np.where(costs < FORBIDDEN, costs, 0)
    lp.col_lower_, lp.col_upper_ = np.zeros(column), (costs < FORBIDDEN).astype(float)
    lp.row_lower_ = lp.row_upper_ = (np.arange(row) < len(sizes)).astype(float)
    lp.a_matrix_.start_ = np.concatenate([[0], np.cumsum(np.bincount(all_columns))])
    lp.a_matrix_.index_ = np.concatenate(rows)[order]
    lp.a_matrix_.value_ = np.concatenate(values)[order]
    kind = highspy.HighsVarType
    lp.integrality_ = [kind.kInteger] * choices + [kind.kContinuous] * (column - choices)
    return lp


def exact_cost(problem: dict[str, Any], values: list[float]) -> int:
    """The cost of HiGHS's choices in integers, so that no tolerance blurs the comparison."""
    node_costs = problem["nodes"]["costs"]
    choice, start = [], 0
    for costs in node_costs:
        choice.append(int(np.argmax(values[start : start + len(costs)])))
        start += len(costs)
    edges = zip(problem["edges"]["nodes"], problem["edges"]["costs"], strict=True)
    return int(
        sum(costs[x] for costs, x in zip(node_costs, choice, strict=True))
        + sum(costs[choice[u] * len(node_costs[v]) + choice[v]] for (u, v), costs in edges)
    )


def run_highs(problem: dict[str, Any]) -> tuple[int, float, str]:
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("mip_rel_gap", 0.0)
    highs.passModel(build_model(problem))
    start = time.perf_counter()
    highs.run()
    seconds = time.perf_counter() - start
    if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        sys.exit(f"HiGHS ended with {highs.getModelStatus()}")
    return exact_cost(problem, list(highs.getSolution().col_value)), seconds, highs.version()


def run_json(*command: str | Path) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default=ROOT / "configs/mt5_2x4.yaml")
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin")
    args, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder) / "problem.json"
        plan = run_json(
            args.bin / "sbp", "plan", args.config, "--json", "--dump-problem", dump, *overrides
        )
        problem = json.loads(dump.read_text())["problem"]
        before = run_json(args.bin / "solve_problem", dump)
        highs_cost, highs_seconds, version = run_highs(problem)
        after = run_json(args.bin / "solve_problem", dump)

    seconds = statistics.median(before["seconds"] + after["seconds"])
    pairs = sum(map(len, problem["edges"]["costs"]))
    print(f"{len(problem['nodes']['costs'])} nodes, {pairs:,} pairs of choices")
    print(f"sbp           {seconds:10.4f} s  cost {after['cost']}  bound {after['lower_bound']}")
    print(f"HiGHS {version:7} {highs_seconds:10.4f} s  cost {highs_cost}")
    print(f"sbp is {highs_seconds / seconds:,.0f} times faster")
    if not plan["objective"] == after["cost"] == highs_cost:
        sys.exit(f"the optima differ; the plan's objective is {plan['objective']}")


if __name__ == "__main__":
    main()

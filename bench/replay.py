#!/usr/bin/env python3
"""Predicts published training runs, and compares with what was measured, by source.

    bench/replay.py DATA/measured [--only PART] [--source NAME] [--rows] [--draws N]

`unfitted` has the targets' own constants. `fitted` gives sbp fit 8 runs of a source, drawn by a
seed, and predicts the rest. `memory` compares needed_bytes with what the allocator reserved.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from planning import SBP, Settings, plan
from published import Run, all_runs

FITTED_SOURCES = ("vtrain", "bigscience", "foundry", "ultrascale")
FITTED_RUNS = 8
LEAST_TO_RANK = 8

Predictions = list[tuple[Run, Settings]]


def predict(runs: list[Run], *flags: str) -> Predictions:
    """A run that sbp refuses is named, and left out."""

    def figures(run: Run) -> Settings:
        try:
            found = plan(run.keys, *flags)
        except RuntimeError as refusal:
            print(f"    {run.name}: {str(refusal).strip()[:160]}", file=sys.stderr)
            return {}
        return {key: found[key] for key in ("step_seconds", "peak_bytes", "needed_bytes")}

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [pair for pair in zip(runs, pool.map(figures, runs), strict=True) if pair[1]]


def errors_of(predictions: Predictions) -> list[float]:
    return [found["step_seconds"] / run.seconds - 1 for run, found in predictions]


def spread(errors: list[float]) -> str:
    sizes = sorted(map(abs, errors))
    tail = sizes[min(len(sizes) - 1, int(0.9 * len(sizes)))]
    bias = statistics.median(errors)
    return f"{len(errors):6}{statistics.median(sizes):9.1%}{tail:9.1%}{bias:+9.1%}"


def ranks(values: list[float]) -> list[float]:
    order = sorted(values)
    return [order.index(value) + (order.count(value) - 1) / 2 for value in values]


def ranking(predictions: Predictions) -> str:
    """Over the groups: the median of Spearman's correlation, and of what the first choice loses."""
    groups = defaultdict(list)
    for run, found in predictions:
        batch = int(run.keys["train.global_batch"])
        groups[run.group].append((batch / run.seconds, batch / found["step_seconds"]))
    correlations, losses = [], []
    for pairs in groups.values():
        if len(pairs) >= LEAST_TO_RANK:
            measured, predicted = (list(side) for side in zip(*pairs, strict=True))
            correlations.append(statistics.correlation(ranks(measured), ranks(predicted)))
            losses.append(1 - measured[predicted.index(max(predicted))] / max(measured))
    if not losses:
        return ""
    return f"{statistics.median(correlations):10.2f}{statistics.median(losses):9.1%}"


def show(name: str, predictions: Predictions, with_rows: bool, more: str = "") -> None:
    errors = errors_of(predictions)
    for (run, _), error in zip(predictions, errors, strict=True) if with_rows else ():
        print(f"    {run.name:64}{run.seconds:9.3f} s{error:+8.1%}")
    print(f"{name:26}{spread(errors)}{ranking(predictions):19}{more}", flush=True)


def heading(name: str) -> None:
    print(f"\n{name:26}  runs   median     90th     bias  Spearman    loses")


def replay_unfitted(sources: dict[str, list[Run]], with_rows: bool) -> None:
    heading("unfitted")
    for source, runs in sources.items():
        for is_stated in (True, False):
            if found := predict([run for run in runs if run.is_stated == is_stated]):
                show(source + ("" if is_stated else ", guessed"), found, with_rows)


def fit(runs: list[Run], path: Path) -> Settings:
    listed = [run.keys | {"measured": {"step_seconds": run.seconds}} for run in runs]
    command = [str(SBP), "fit", "-", "--json", "-o", str(path)]
    done = subprocess.run(
        command, input=json.dumps({"runs": listed}), capture_output=True, text=True, check=False
    )
    return dict(json.loads(done.stdout)) if done.returncode == 0 else {"refusal": done.stderr}


def replay_fitted(sources: dict[str, list[Run]], draws: int, with_rows: bool) -> None:
    heading(f"fitted to {FITTED_RUNS} runs")
    for source in (name for name in FITTED_SOURCES if name in sources):
        for seed in range(draws):
            drawn = random.Random(seed).sample(sources[source], FITTED_RUNS)
            rest = [run for run in sources[source] if run not in drawn]
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "software.yaml"
                fitted = fit(drawn, path)
                if "refusal" in fitted:
                    print(f"{source}, seed {seed}: {fitted['refusal'].strip()}")
                    continue
                promised = f"   leave-one-out {fitted['leave_one_out_error']:.1%}"
                promised += f" {fitted['constants']}" if with_rows else ""
                predictions = predict(rest, f"--set=software.from={path}")
                show(f"{source}, seed {seed}", predictions, with_rows, promised)


def replay_memory(sources: dict[str, list[Run]]) -> None:
    print(f"\n{'memory':26}  runs  allocated: median, most   covered  needed over reserved")
    for source, runs in sources.items():
        predictions = predict([run for run in runs if run.reserved])
        above = [found["needed_bytes"] / run.reserved - 1 for run, found in predictions]
        errors = [
            abs(p["peak_bytes"] / run.allocated - 1) for run, p in predictions if run.allocated
        ]
        if above:
            tensors = f"{statistics.median(errors):.1%}, {max(errors):.1%}" if errors else "-"
            covered = sum(share >= 0 for share in above) / len(above)
            print(
                f"{source:26}{len(above):6}{tensors:>25}{covered:10.0%}{statistics.median(above):+22.1%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path)
    parser.add_argument("--only", choices=("unfitted", "fitted", "memory"))
    parser.add_argument("--source", action="append")
    parser.add_argument("--rows", action="store_true", help="print each run's error")
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_args()
    sources = defaultdict(list)
    for run in all_runs(args.measured):
        if not args.source or run.source in args.source:
            sources[run.source].append(run)
    if args.only in (None, "unfitted"):
        replay_unfitted(sources, args.rows)
    if args.only in (None, "memory"):
        replay_memory(sources)
    if args.only in (None, "fitted"):
        replay_fitted(sources, args.draws, args.rows)


if __name__ == "__main__":
    main()

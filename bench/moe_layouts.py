#!/usr/bin/env python3
"""Compare auto with each published layout of a mixture of experts, as sbp prices both.

    bench/moe_layouts.py FOLDER [--only REGEX] [--jobs N]

FOLDER has runs-by-framework.csv and models/. What a row leaves empty is searched. So is the
recomputation of a layout that does not fit as published. Exits 1 if auto is ever slower.
"""

import argparse
import csv
import json
import re
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from planning import Settings, try_plan

Row = dict[str, str]
CASE = ("model", "gpu", "gpus", "gpus_per_node", "seq", "global_batch", "precision")
DEGREES = {"tp": "tp", "cp": "cp", "ep": "ep", "etp": "etp", "pp": "stages", "vpp": "interleave"}
ZERO = {"none": 0, "zero1": 1, "fsdp": 3}
SIZES = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "vocab_size": "vocab_size",
    "num_experts": "num_local_experts",
    "num_experts_per_tok": "num_experts_per_tok",
}


def model_of(path: Path) -> Settings:
    """Megatron-LM's tests give GPT-2 experts, so those are Mixtrals of the same sizes."""
    model = json.loads(path.read_text())
    if model["model_type"] != "gpt2":
        return {"from": str(path.resolve())}
    sizes = {ours: model[theirs] for theirs, ours in SIZES.items() if theirs in model}
    return {"model_type": "mixtral", "num_key_value_heads": model["n_head"], **sizes}


def settings_of(folder: Path, row: Row) -> Settings:
    each = int(row["gpus_per_node"])
    return {
        "model": model_of(folder / "models" / f"{row['model']}.json"),
        "cluster": {
            "device": row["gpu"],
            "nodes": int(row["gpus"]) // each,
            "devices_per_node": each,
        },
        "train.global_batch": int(row["global_batch"]),
        "train.sequence_length": int(row["seq"]),
        "train.precision": row["precision"],
        "parallel.headroom": 0,
    }


def layout_of(row: Row) -> Settings:
    layout: Settings = {
        f"parallel.{key}": int(row[own]) for own, key in DEGREES.items() if row[own]
    }
    if row["micro_batch"]:
        layout["train.micro_batch"] = int(row["micro_batch"])
    if row["dp_sharding"]:
        layout["parallel.zero"] = ZERO[row["dp_sharding"]]
    if row["seq_parallel"] and row["tp"] != "1":
        layout["parallel.sequence_parallel"] = row["seq_parallel"] == "1"
    if row["recompute"]:
        layout["parallel.recompute"] = row["recompute"].partition(":")[0]
    return layout


def price(settings: Settings, layout: Settings) -> tuple[Settings | None, str]:
    """sbp leaves no chunk empty, so too fine an interleaving is searched again."""
    for note, opened in (
        ("", {}),
        (", recomputing more", {"parallel.recompute": "auto"}),
        (", interleaved otherwise", {"parallel.recompute": "auto", "parallel.interleave": "auto"}),
    ):
        try:
            if found := try_plan(settings | layout | opened):
                return found, note
        except RuntimeError as error:
            if not re.search("interleav|ep x etp is", str(error)):  # one row is impossible
                raise
    return None, ""


def compare(folder: Path, rows: list[Row]) -> float | None:
    """The best published step over auto's; None if no published layout fits."""
    settings = settings_of(folder, rows[0])
    auto = try_plan(settings)
    step = auto["step_seconds"] if auto else float("inf")
    lines = [" ".join(rows[0][key] for key in CASE)]
    lines.append(f"  auto {step:9.4f} s  {auto['scheme']['text'] if auto else 'does not fit'}")
    ratios = []
    for layout in {json.dumps(layout_of(row)): layout_of(row) for row in rows}.values():
        found, note = price(settings, layout)
        if found:
            ratios.append(found["step_seconds"] / step)
            lines.append(f"  {ratios[-1]:15.4f}x  {found['scheme']['text']}{note}")
        else:
            lines.append(f"      has no plan  {layout}")
    print("\n".join(lines), flush=True)
    return min(ratios, default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="the cases whose first line matches")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    cases = defaultdict(list)
    with (args.folder / "runs-by-framework.csv").open() as file:
        for row in csv.DictReader(file):
            row["precision"] = row["precision"].removeprefix("mx")
            name = " ".join(row[key] for key in CASE)
            if row["moe"] == "1" and re.search(args.only, name):
                cases[name].append(row)
    with ThreadPoolExecutor(args.jobs) as pool:
        bests = dict(
            zip(
                cases,
                pool.map(lambda rows: compare(args.folder, rows), cases.values()),
                strict=True,
            )
        )
    ratios = [ratio for ratio in bests.values() if ratio is not None]
    print(f"{len(cases)} cases, of which {len(ratios)} have a published layout that fits")
    if ratios:
        median = statistics.median(ratios)
        print(f"the best over auto: {min(ratios):.4f} to {max(ratios):.3f}, median {median:.3f}")
    lost = [name for name, ratio in bests.items() if ratio is not None and ratio < 1]
    sys.exit(f"auto loses on {lost}" if lost else 0)


if __name__ == "__main__":
    main()

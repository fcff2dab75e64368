#!/usr/bin/env python3
"""Compare the presets' predictions with measured nccl-tests timings.

The CSV has the columns device, op_name, num_gpus, bytes and time_us. As in nccl-tests, `bytes` is
the larger of a rank's two buffers. Each row is priced by `sbp reshard`.
"""

import argparse
import csv
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PRESETS = {"A100": "a100-80gb", "H100": "h100", "H200": "h200", "B200": "b200"}
RESHARDS = {
    "all_gather": ("S0", "B"),
    "all_reduce": ("P", "B"),
    "reduce_scatter": ("P", "S0"),
    "alltoall": ("S0", "S1"),
}
LARGE_BYTES = 32 << 20


def predict(sbp: Path, preset: str, op: str, gpus: int, size: int) -> float:
    """Seconds. The shapes are such that no piece needs packing, as in nccl-tests."""
    shape = f"{gpus},{gpus},{size // gpus}" if op == "alltoall" else str(size)
    source, target = RESHARDS[op]
    flags = {"shape": shape, "mesh": gpus, "from": source, "to": target, "dtype": "bytes"}
    command = [str(sbp), "reshard", "--json", f"--set=cluster.device={preset}"]
    route = json.loads(subprocess.check_output(command + [f"--{k}={v}" for k, v in flags.items()]))
    return float(route["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--sbp", type=Path, default=ROOT / "build/bin/sbp")
    args = parser.parse_args()
    errors: dict[str, list[tuple[int, float]]] = defaultdict(list)
    with args.csv.open(newline="") as file:
        for row in csv.DictReader(file):
            preset = next(preset for name, preset in PRESETS.items() if name in row["device"])
            size = int(row["bytes"])
            seconds = predict(args.sbp, preset, row["op_name"], int(row["num_gpus"]), size)
            errors[preset].append((size, abs(seconds * 1e6 / float(row["time_us"]) - 1)))
    print("preset     rows  median  90th percentile  median from 32 MiB")
    for preset, rows in errors.items():
        every = [error for _, error in rows]
        large = statistics.median(error for size, error in rows if size >= LARGE_BYTES)
        worst = statistics.quantiles(every, n=10)[-1]
        print(
            f"{preset:10} {len(rows):4} {statistics.median(every):7.1%} {worst:16.1%} {large:19.1%}"
        )


if __name__ == "__main__":
    main()

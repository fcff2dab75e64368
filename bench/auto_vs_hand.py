#!/usr/bin/env python3
"""Compare auto with the best plan of an exhaustive sweep over the hand strategies.

    bench/auto_vs_hand.py CONFIG.json ... [--gpus 8 64 512] [--coarse]

Each Hugging Face config is planned on H100s, with a batch of 512 and all their memory. Exits 1 if
auto is ever slower, or over the memory limit.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from planning import SBP, Settings, try_plan


def settings_of(path: Path, gpus: int) -> Settings:
    model = json.loads(path.read_text())
    own = model.get("max_position_embeddings", model.get("n_positions", 4096))
    return {
        "model": {"from": str(path.resolve())},
        "train": {"global_batch": 512, "sequence_length": min(own, 4096)},
        "cluster": {"device": "h100", "nodes": gpus // 8, "devices_per_node": 8},
        "parallel": {"headroom": 0},
    }


def compare(path: Path, gpus: int, flags: list[str]) -> bool:
    settings = settings_of(path, gpus)
    start = time.perf_counter()
    auto = try_plan(settings)
    seconds = time.perf_counter() - start
    sweep = [str(SBP.with_name("hand_sweep")), "-", *flags]
    hand = json.loads(subprocess.check_output(sweep, input=json.dumps(settings), text=True))
    best = hand["step_seconds"] or float("inf")
    print(f"{path.stem} on {gpus}: searched in {seconds:.1f} s; {hand['plans']} hand plans")
    print(f"  hand {best:.6f} s  {hand['about']}", flush=True)
    if auto is None:
        print("  auto finds that nothing fits", flush=True)
        return not hand["step_seconds"]
    frame = {key: auto[key] for key in ("stages", "mesh", "interleave", "accumulation")}
    step = float(auto["step_seconds"])
    print(f"  auto {step:.6f} s  {frame}; hand takes {best / step:.4f}x", flush=True)
    return bool(step <= best and auto["peak_bytes"] <= auto["limit_bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="+")
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--coarse", action="store_true", help="sweep fewer settings of each mesh")
    args = parser.parse_args()
    flags = ["--coarse"] if args.coarse else []
    lost = [(p.stem, n) for p in args.configs for n in args.gpus if not compare(p, n, flags)]
    sys.exit(f"auto loses on {lost}" if lost else 0)


if __name__ == "__main__":
    main()

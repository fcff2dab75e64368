#!/usr/bin/env python3
"""Compare auto with a sweep of the standard schemes, for experts and for long context.

    bench/auto_vs_schemes.py FOLDER [--only REGEX] [--jobs N]

FOLDER has the Hugging Face configs. The sweep gives every power of two of tp, cp, ep, etp and the
stages. Within a scheme the micro-batch, ZeRO, HSDP, interleaving, recomputation and the way of a
split sequence are searched. Exits 1 if auto is ever more than 0.5% slower.
"""

import argparse
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from planning import Settings, plan, try_plan


class Case(NamedTuple):
    model: str
    device: str
    gpus: int
    batch: int
    length: int
    network: str = "3200Gb/s"  # of a node


CASES = [
    Case("qwen3-30b-a3b", "h100", 16, 256, 4096),
    Case("qwen3-30b-a3b", "h100", 32, 256, 4096, "400Gb/s"),
    Case("mixtral-8x7b", "h100", 64, 256, 4096),
    Case("gpt-oss-120b", "h100", 64, 512, 4096),
    Case("qwen3-235b-a22b", "h100", 256, 2048, 4096),
    Case("deepseek-v3", "h800", 2048, 15360, 4096),
    Case("llama-3.1-8b", "h100", 64, 8, 131072),
    Case("llama-3.1-8b", "h100", 64, 2, 131072, "400Gb/s"),
    Case("llama-3.1-8b", "h100", 256, 4, 1048576),
    Case("llama-3.1-70b", "h100", 256, 16, 131072),
    Case("gemma-3-27b-text", "h100", 64, 4, 131072),
    Case("qwen3.5-27b", "h100", 64, 4, 262144),
    Case("qwen3-30b-a3b", "h100", 64, 8, 131072),
]
LEAST_TOKENS = 2048  # of a sequence on a device


def powers(most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length())]


def schemes(case: Case, experts: int) -> Iterator[Settings]:
    for pp, tp, cp in itertools.product(powers(32), powers(8), powers(case.length // LEAST_TOKENS)):
        devices = case.gpus // pp
        if not tp * cp <= devices <= tp * cp * case.batch:
            continue
        for ep, etp in itertools.product(powers(experts or 1), sorted({1, tp}) if experts else [1]):
            degrees = {"stages": pp, "tp": tp, "cp": cp}
            degrees |= {"ep": ep, "etp": etp} if experts else {}
            if ep * etp <= devices:
                yield {f"parallel.{key}": n for key, n in degrees.items()}


def step_of(settings: Settings) -> tuple[float, str]:
    """Some degrees are refused, as when the heads do not divide."""
    try:
        found = try_plan(settings)
    except RuntimeError as error:
        if "parallel." not in str(error):
            raise
        found = None
    return (found["step_seconds"], found["scheme"]["text"]) if found else (float("inf"), "")


def compare(folder: Path, case: Case, jobs: int) -> float:
    path = (folder / f"{case.model}.json").resolve()
    model = {"from": str(path)} | (
        {"part": "text"} if "text_config" in json.loads(path.read_text()) else {}
    )
    settings = {
        "model": model,
        "train": {"global_batch": case.batch, "sequence_length": case.length},
        "cluster": {"nodes": case.gpus // 8, "devices_per_node": 8, "network": case.network},
        "cluster.device": case.device,
        "parallel.headroom": 0,
    }
    start = time.perf_counter()
    auto = plan(settings)
    seconds = time.perf_counter() - start
    experts = auto["model"].get("experts", {}).get("count", 0)
    with ThreadPoolExecutor(jobs) as pool:
        swept = list(pool.map(step_of, (settings | scheme for scheme in schemes(case, experts))))
    best, text = min(swept)
    fitting = sum(bool(text) for _, text in swept)
    print(*case, f"searched in {seconds:.1f} s; {len(swept)} schemes, of which {fitting} fit")
    print(f"  scheme {best:.4f} s  {text}")
    print(f"  auto   {auto['step_seconds']:.4f} s  {auto['scheme']['text']}")
    for departure in auto["scheme"]["departures"]:
        print(f"         {departure}")
    ratio = best / float(auto["step_seconds"])
    print(f"  the best scheme takes {ratio:.4f}x", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="the cases whose first line matches")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    cases = [case for case in CASES if re.search(args.only, " ".join(map(str, case)))]
    lost = [case for case in cases if compare(args.folder, case, args.jobs) < 0.995]
    sys.exit(f"auto loses on {lost}" if lost else 0)


if __name__ == "__main__":
    main()

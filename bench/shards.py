#!/usr/bin/env python3
"""Train the benchmark's T5 on gzip shards: time to the first step, memory, and waiting for data.

The shards are JSON Lines like C4's, of made-up words with Zipf's frequencies. Past the first few
they are links to those. The counts take turns within a round, and each figure is the median over
the rounds. The first step has started when its batch is there. Needs GNU time.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from train import ROOT, run

DISTINCT_SHARDS = 32
SHARD_BYTES = 2 << 20


def write_shards(folder: Path, count: int) -> None:
    draw = random.Random(0)
    manual = " ".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
    known = list(dict.fromkeys(re.findall(r"[a-z]+", manual)))
    words = known + [draw.choice(known)[:4] + draw.choice(known)[-4:] for _ in range(200_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    for number in range(count):
        path = folder / f"{number:05}.json.gz"
        if number >= DISTINCT_SHARDS:
            os.link(folder / f"{number % DISTINCT_SHARDS:05}.json.gz", path)
            continue
        with gzip.open(path, "wb", compresslevel=6) as file:
            while file.tell() < SHARD_BYTES:
                text = " ".join(draw.choices(words, cum_weights=weights, k=draw.randint(20, 700)))
                file.write(json.dumps({"text": text, "url": str(file.tell())}).encode() + b"\n")


def measure(args: argparse.Namespace, folder: Path, count: int) -> dict[str, float]:
    pattern = folder / ("0" * (6 - len(str(count))) + "*")
    flags = [f"--set=data.text='{pattern}.json.gz'", f"--set=train.steps={args.steps}"]
    if args.tokenizer:
        flags += [f"--set=data.tokenizer='{args.tokenizer}'", "--set=model.vocab_size=32128"]
    timed = "/usr/bin/time", "--format=resident %M", args.sbp
    config = ROOT / "bench/t5_bench.yaml"
    start = time.time()
    done = run("mpirun", "-n", "2", *timed, "train", config, "--no-save", "--metrics=-", *flags)
    if f"data: {count:,} files" not in done.stderr:
        raise SystemExit(done.stderr)
    first, *others = [json.loads(line) for line in done.stdout.splitlines()]
    waited = sum(step["data_seconds"] for step in others)
    return {
        "seconds to the first step": first["time"]
        - first["seconds"]
        + first["data_seconds"]
        - start,
        "MiB of the larger rank": max(map(int, re.findall(r"resident (\d+)", done.stderr))) / 1024,
        "seconds a step": median(step["seconds"] for step in others),
        "% of later steps waiting": 100 * waited / sum(step["seconds"] for step in others),
        "ms of the longest wait": 1000 * max(step["data_seconds"] for step in others),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sbp", type=Path, default=ROOT / "build/bin/sbp")
    parser.add_argument("--tokenizer", type=Path, help="t5-small's folder; by default bytes")
    parser.add_argument("--shards", type=int, nargs="+", choices=(100, 1000, 10000))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    counts = args.shards or (100, 1000, 10000)
    series: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), max(counts))
        for _, count in itertools.product(range(args.rounds), counts):
            for name, value in measure(args, Path(folder), count).items():
                series[name][count].append(value)
    print(f"{'shards':28}" + "".join(f"{count:10,}" for count in counts))
    for name, values in series.items():
        print(f"{name:28}" + "".join(f"{median(values[count]):10.3f}" for count in counts))


if __name__ == "__main__":
    main()

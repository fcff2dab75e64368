#!/usr/bin/env python3
"""Time the search of the whole cluster, and how it grows with the layers.

The cases take turns, and each reports its median time and its largest resident memory.
Needs GNU time (the Debian package `time`).
"""

import argparse
import statistics
from pathlib import Path

from planning import measure

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
SMALL = str(CONFIGS / "llama_8b_64xh100.yaml")
ROOMY = "--set=cluster.memory=4TB"
CASES = {
    "8B on 64": (SMALL,),
    "405B on 16,384": (str(CONFIGS / "llama_405b_16k_h100.yaml"),),
    "8B, 320 layers": (SMALL, "--set=model.num_hidden_layers=320"),
    "Qwen3-30B-A3B on 16": (str(CONFIGS / "qwen3_30b_a3b_16xh100.yaml"),),
    "DeepSeek V3 on 2,048": (str(CONFIGS / "deepseek_v3_2k_h800.yaml"),),
    "8B, ample memory": (SMALL, ROOMY),
    "8B, ample memory, 320 layers": (SMALL, ROOMY, "--set=model.num_hidden_layers=320"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    rounds = [{name: measure(*args) for name, args in CASES.items()} for _ in range(runs)]
    print(f"{'case':30} seconds     MiB")
    for name in CASES:
        seconds = statistics.median(results[name][0] for results in rounds)
        print(f"{name:30}{seconds:8.2f}{max(results[name][1] for results in rounds):8.0f}")


if __name__ == "__main__":
    main()

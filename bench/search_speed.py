#!/usr/bin/env python3
"""Time `sbp plan` on searches of the whole cluster, on fine meshes, and on a refusal.

The cases take turns, and each reports its median time and its largest resident memory. With
--beside, a checkout of an earlier version and its build take their turns too, on their own configs.
Needs GNU time (the Debian package `time`).
"""

import argparse
import statistics
from pathlib import Path

from planning import SBP, measure

ROOT = Path(__file__).resolve().parents[1]
SMALL, LARGE, MT5 = "llama_8b_64xh100.yaml", "llama_405b_16k_h100.yaml", "mt5_2x4.yaml"
ANY_NODES = "--set=cluster.nodes=~"
# A config of configs/ and its flags.
CASES = {
    "mT5 on mesh 8": (MT5, "--set=parallel.mesh=8", ANY_NODES),
    "on 4x2": (MT5,),
    "on 2x2x2": (MT5, "--set=parallel.mesh=2x2x2", ANY_NODES),
    "on 2x2x2x2": (MT5, "--set=parallel.mesh=2x2x2x2", ANY_NODES),
    "8B on 64": (SMALL,),
    "8B, 320 layers": (SMALL, "--set=model.num_hidden_layers=320"),
    "405B on 16,384": (LARGE,),
    "405B on 64, refused": (LARGE, "--set=cluster.nodes=8"),
    "Qwen3-30B-A3B on 16": ("qwen3_30b_a3b_16xh100.yaml",),
    "DeepSeek V3 on 2,048": ("deepseek_v3_2k_h800.yaml",),
}
Sample = tuple[float, float]  # seconds and MiB


def take_turn(checkout: Path, command: Path, case: tuple[str, ...]) -> Sample | None:
    config = checkout / "configs" / case[0]
    return measure(command, str(config), *case[1:]) if config.exists() else None


def figures(samples: list[Sample]) -> str:
    return f"{statistics.median(s for s, _ in samples):8.2f}{max(m for _, m in samples):6.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--beside", nargs=2, type=Path, metavar=("CHECKOUT", "COMMAND"))
    parser.add_argument("--only", default="", help="a word in the names of the cases")
    args = parser.parse_args()
    builds = [(ROOT, SBP), *([args.beside] if args.beside else [])]
    cases = {name: case for name, case in CASES.items() if args.only in name}
    samples: dict[str, list[list[Sample]]] = {name: [[] for _ in builds] for name in cases}
    for _ in range(args.runs):
        for name, case in cases.items():
            for own, (checkout, command) in zip(samples[name], builds, strict=True):
                if sample := take_turn(checkout, command, case):
                    own.append(sample)
    print(f"{'case':24} seconds   MiB", "  beside   MiB  ratio" if args.beside else "", sep="")
    for name, (own, *others) in samples.items():
        line = f"{name:24}{figures(own)}"
        for other in filter(None, others):
            ratios = (mine[0] / theirs[0] for mine, theirs in zip(own, other, strict=True))
            line += f"{figures(other)}{statistics.median(ratios):7.2f}"
        print(line)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time training on 2 ranks: against PyTorch DDP, and sbp's own prediction.

Each round calibrates, runs three strategies, and runs PyTorch if transformers is installed. Ratios
are taken within a round, and every figure is the median over the rounds. Needs GNU time.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
STRATEGIES = ("auto", "data", "megatron")
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMP_NUM_THREADS": "1",
}


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, env={**os.environ, **ENVIRONMENT}, check=True, capture_output=True, text=True
    )


def run_sbp(sbp: Path, config: Path, cluster: Path, strategy: str) -> dict[str, float]:
    flags = f"--set=cluster.from={cluster}", f"--set=parallel.strategy={strategy}"
    plan = json.loads(run(sbp, "plan", config, "--json", *flags).stdout)
    done = run(
        "mpirun",
        "-n",
        "2",
        "/usr/bin/time",
        "--format=resident %M",
        sbp,
        "train",
        config,
        "--metrics=-",
        *flags,
    )
    steps = [json.loads(line)["seconds"] for line in done.stdout.splitlines()]
    return {
        "seconds": median(steps[2:]),
        "predicted": plan["step_seconds"],
        "mib": max(map(int, re.findall(r"resident (\d+)", done.stderr))) / 1024,
        "parameters": plan["parameter_count"],
    }


def run_round(sbp: Path, config: Path) -> dict[str, float]:
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        cluster = Path(file.name)
        run("mpirun", "-n", "2", sbp, "calibrate", "-o", cluster)
        rate = float(re.findall(r"fp32_flops: (\d+) M", cluster.read_text())[0]) / 1e3
        runs = {name: run_sbp(sbp, config, cluster, name) for name in reversed(STRATEGIES)}
    ours = runs["auto"]
    figures = {
        "products' GFLOP/s a rank": rate,
        "sbp MiB a rank": ours["mib"],
    }
    for name in STRATEGIES:
        figures[f"{name} seconds"] = runs[name]["seconds"]
        figures[f"{name} predicted / measured"] = runs[name]["predicted"] / runs[name]["seconds"]
    if importlib.util.find_spec("transformers"):
        launcher = (
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
        )
        peer = json.loads(
            run(*launcher, "--local-addr=127.0.0.1", ROOT / "bench/train_ddp.py", config).stdout
        )
        if peer["parameters"] != ours["parameters"]:
            sys.exit(f"PyTorch has {peer['parameters']} parameters, and sbp {ours['parameters']}")
        figures["PyTorch seconds"] = peer["seconds"]
        figures["PyTorch MiB a rank"] = peer["mib"]
        figures["throughput / PyTorch's"] = peer["seconds"] / ours["seconds"]
        figures["memory / PyTorch's"] = ours["mib"] / peer["mib"]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sbp", type=Path, default=ROOT / "build/bin/sbp")
    parser.add_argument("--config", type=Path, default=ROOT / "bench/t5_bench.yaml")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    series = defaultdict(list)
    for _ in range(args.rounds):
        for name, value in run_round(args.sbp, args.config).items():
            series[name].append(value)
    print(f"{'':30} {'median':>8} {'least':>8} {'most':>8}")
    for name, values in series.items():
        print(f"{name:30} {median(values):8.3f} {min(values):8.3f} {max(values):8.3f}")


if __name__ == "__main__":
    main()

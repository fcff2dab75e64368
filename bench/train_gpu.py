#!/usr/bin/env python3
"""Time a training step on one GPU: sbp, and transformers both eager and compiled.

All keep fp32 master weights, compute in bf16, clip the gradient, run AdamW (PyTorch's fused one),
and read the loss every step. A run's time is the median, over its later steps, of the time from one
step's loss to the next's. Each run is a process that has the GPU to itself, and sbp runs before and
after each peer. The peers need torch, transformers and pyyaml, and compiling needs a C compiler.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODES = ("eager", "compile", "reduce-overhead")

Timing = tuple[float, int]  # seconds a step, and the most bytes in tensors


def settled(ends: list[float]) -> float:
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return statistics.median(seconds[len(seconds) // 5 :])


def run_sbp(command: list[str]) -> list[tuple[float, str]]:
    """Its lines, each with the time at which it came."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout or []]
    if process.returncode:
        sys.exit(f"sbp ended with status {process.returncode}")
    return lines


def time_sbp(train: list[str]) -> Timing:
    steps = run_sbp([*train, "--metrics=-"])
    if len(steps) < 2:
        sys.exit("timing takes at least 2 steps; raise train.steps")
    return settled([end for end, _ in steps]), json.loads(steps[0][1])["peak_bytes"]


def predict_sbp(train: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        run_sbp([*train, "--set=train.steps=1", f"--trace={trace}"])
        events = json.loads(trace.read_text())["traceEvents"]
    return float(sum(event.get("args", {}).get("predicted_us", 0) for event in events)) / 1e6


def time_pytorch(path: Path, device: str, mode: str) -> Timing:
    import torch
    import transformers
    import yaml
    from pytorch_models import build_model, random_batch

    print(f"{mode}: torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    config = yaml.safe_load(path.read_text())
    with torch.device(device):
        forward = model = build_model(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    if mode != "eager":
        forward = torch.compile(model, mode=None if mode == "compile" else mode)
    ends = []
    for _ in range(config["train"]["steps"]):
        ids, labels = random_batch(config, config["train"]["global_batch"])
        with torch.autocast(device, torch.bfloat16):
            loss = forward(input_ids=ids.to(device), labels=labels.to(device), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    return settled(ends), torch.cuda.max_memory_allocated()


def show(name: str, timing: Timing) -> float:
    print(f"{name}: {timing[0] * 1e3:.2f} ms a step, in {timing[1] / 2**30:.2f} GiB", flush=True)
    return timing[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, nargs="?", default=ROOT / "bench/mt5_one_gpu.yaml")
    parser.add_argument("sbp", nargs="*", default=[str(ROOT / "build/bin/sbp")], help="its command")
    parser.add_argument("--peer", action="append", choices=MODES, help="default: eager and compile")
    parser.add_argument("--alone", action="store_true", help="time no peer")
    parser.add_argument("--torch-device", default="cuda")
    args = parser.parse_args()
    train = [*args.sbp, "train", str(args.config), "--no-save"]
    print(f"sbp predicts {predict_sbp(train) * 1e3:.2f} ms", flush=True)
    ours = [show("sbp", time_sbp(train))]
    failed = []
    for mode in [] if args.alone else args.peer or ["eager", "compile"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            run = process.submit(time_pytorch, args.config, args.torch_device, mode)
        if run.exception():
            print(f"{mode} failed: {run.exception()!r:.1000}", flush=True)
            failed.append(mode)
            continue
        theirs = show(mode, run.result())
        ours.append(show("sbp", time_sbp(train)))
        ratio = theirs / statistics.mean(ours[-2:])
        print(f"sbp has {ratio:.2f} times the throughput of {mode}")
    sys.exit(f"not timed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

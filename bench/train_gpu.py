#!/usr/bin/env python3
"""Time a T5's training step on one GPU: sbp, and transformers both eager and compiled.

All keep fp32 master weights, compute in bf16, clip the gradient, run AdamW (PyTorch's fused one),
and read the loss every step. They take turns. A run's time is the median, over its later steps, of
the time from one step's loss to the next's. The peers need torch, transformers and pyyaml.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
AIMS = {"eager": 1.3, "compile": 1.0, "reduce-overhead": 1.0}

Timing = tuple[float, int]  # seconds a step, and the most bytes in tensors


def settled(ends: list[float]) -> float:
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return statistics.median(seconds[len(seconds) // 5 :])


def run_sbp(command: list[str]) -> Iterator[str]:
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            yield from process.stdout or []
        errors.seek(0)
        if process.returncode:
            raise SystemExit(errors.read())


def time_sbp(train: list[str]) -> Timing:
    steps = [(time.perf_counter(), line) for line in run_sbp([*train, "--metrics=-"])]
    return settled([end for end, _ in steps]), json.loads(steps[0][1])["peak_bytes"]


def predict_sbp(train: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        list(run_sbp([*train, "--set=train.steps=1", f"--trace={trace}"]))
        events = json.loads(trace.read_text())["traceEvents"]
    return float(sum(event.get("args", {}).get("predicted_us", 0) for event in events)) / 1e6


def pytorch_timer(path: Path, device: str, mode: str) -> Callable[[], Timing]:
    import torch
    import yaml
    from pytorch_t5 import build_t5, random_batch

    config = yaml.safe_load(path.read_text())
    before = torch.cuda.memory_allocated()
    model = build_t5(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    forward = model
    if mode != "eager":
        forward = torch.compile(model, mode=None if mode == "compile" else mode)

    def run() -> list[float]:
        ends = []
        for _ in range(config["train"]["steps"]):
            ids, labels = random_batch(config, config["train"]["global_batch"])
            with torch.autocast(device, torch.bfloat16):
                loss = forward(
                    input_ids=ids.to(device), labels=labels.to(device), use_cache=False
                ).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            ends.append(time.perf_counter())
        return ends

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    run()  # it compiles
    peak_bytes = torch.cuda.max_memory_allocated() - before
    return lambda: (settled(run()), peak_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, nargs="?", default=ROOT / "bench/mt5_one_gpu.yaml")
    parser.add_argument("sbp", nargs="*", default=[str(ROOT / "build/bin/sbp")], help="its command")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", choices=AIMS, help="default: eager and compile")
    parser.add_argument("--alone", action="store_true", help="time no peer")
    parser.add_argument("--torch-device", default="cuda")
    args = parser.parse_args()
    train = [*args.sbp, "train", str(args.config)]
    print(f"sbp predicts {predict_sbp(train) * 1e3:.2f} ms")
    timers: dict[str, Callable[[], Timing]] = {"sbp": lambda: time_sbp(train)}
    if not args.alone:
        import torch
        import transformers

        print(f"torch {torch.__version__}, transformers {transformers.__version__}")
        for mode in args.peer or ["eager", "compile"]:
            timers[mode] = pytorch_timer(args.config, args.torch_device, mode)
    rounds = []
    for _ in range(args.rounds):
        rounds.append({name: timer() for name, timer in timers.items()})
        print("   ".join(f"{name} {own[0] * 1e3:.2f} ms" for name, own in rounds[-1].items()))
    for name in timers:
        seconds = statistics.median(timings[name][0] for timings in rounds)
        ratio = statistics.median(timings[name][0] / timings["sbp"][0] for timings in rounds)
        verdict = f"sbp has {ratio:.2f} times its throughput; the aim is {AIMS.get(name)}"
        print(
            f"{name:15} {seconds * 1e3:8.2f} ms {rounds[0][name][1] / 2**30:6.2f} GiB  ",
            verdict if name in AIMS else "",
        )


if __name__ == "__main__":
    main()

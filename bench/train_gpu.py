#!/usr/bin/env python3
"""Time a T5's training step on one GPU: sbp, and transformers under PyTorch eager.

Both keep fp32 master weights, compute in bf16, clip the gradient, run AdamW (PyTorch's fused one),
and read the loss every step. They take turns, and a run's time is the median of its later steps.
Without torch, transformers and pyyaml, sbp is timed alone.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
AIM = 1.3


def settled(seconds: list[float]) -> float:
    return statistics.median(seconds[len(seconds) // 5 + 1 :])


def time_sbp(sbp: Path, config: Path) -> float:
    command = [str(sbp), "train", str(config), "--metrics=-"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return settled([json.loads(line)["seconds"] for line in done.stdout.splitlines()])


def time_pytorch(path: Path, device: str) -> float:
    import torch
    import yaml
    from pytorch_t5 import build_t5, random_batch

    config = yaml.safe_load(path.read_text())
    model = build_t5(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    seconds = []
    for _ in range(config["train"]["steps"]):
        ids, labels = random_batch(config, config["train"]["global_batch"])
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids.to(device), labels=labels.to(device), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start)
    del model, optimizer, loss
    torch.cuda.empty_cache()
    return settled(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, nargs="?", default=ROOT / "bench/mt5_one_gpu.yaml")
    parser.add_argument("--sbp", type=Path, default=ROOT / "build/bin/sbp")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--torch-device", default="cuda")
    args = parser.parse_args()
    has_peer = all(importlib.util.find_spec(name) for name in ("torch", "transformers", "yaml"))
    ratios = []
    for _ in range(args.rounds):
        ours = time_sbp(args.sbp, args.config)
        print(f"sbp {ours * 1e3:9.2f} ms", end="", flush=True)
        if has_peer:
            theirs = time_pytorch(args.config, args.torch_device)
            ratios.append(theirs / ours)
            print(f"   PyTorch {theirs * 1e3:9.2f} ms   {ratios[-1]:.2f}x", end="")
        print()
    if ratios:
        print(f"{statistics.median(ratios):.2f} times PyTorch's throughput; the aim is {AIM}")
    else:
        print("PyTorch was not timed: install torch, transformers and pyyaml")


if __name__ == "__main__":
    main()

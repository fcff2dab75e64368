"""Train a model with PyTorch DDP and fused AdamW. bench/train.py starts this under torchrun.

The argument is sbp's config. It prints a JSON line with the median seconds of a step and the
largest resident MiB of a rank.
"""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from pytorch_models import build_model, random_batch


def main() -> None:
    config = yaml.safe_load(Path(sys.argv[1]).read_text())
    train = config["train"]
    dist.init_process_group("gloo")
    model = build_model(config)
    parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01, fused=True)
    samples = train["global_batch"] // dist.get_world_size()
    seconds = []
    for _ in range(train["steps"]):
        ids, labels = random_batch(config, samples)
        start = time.perf_counter()
        parallel(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    mib = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    dist.all_reduce(mib, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        count = sum(p.numel() for p in model.parameters())
        print(
            json.dumps(
                {"seconds": statistics.median(seconds[2:]), "mib": float(mib), "parameters": count}
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

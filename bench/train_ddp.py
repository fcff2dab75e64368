"""Train a T5 with PyTorch DDP and fused AdamW. bench/train.py starts this under torchrun.

The argument is sbp's config. It prints a JSON line with the median seconds of a step and the
largest resident MiB of a rank. Its batch is random, so it is spared sbp's work on the data.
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
from transformers import T5Config, T5ForConditionalGeneration


def main() -> None:
    config = yaml.safe_load(Path(sys.argv[1]).read_text())
    shape, train = config["model"], config["train"]
    dist.init_process_group("gloo")
    del shape["model_type"]
    model = T5ForConditionalGeneration(T5Config(**shape, decoder_start_token_id=0))
    if not shape.get("tie_word_embeddings", True):  # transformers 5 ties them regardless
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    parallel = torch.nn.parallel.DistributedDataParallel(
        model.train(), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01, fused=True)
    samples = train["global_batch"] // dist.get_world_size()
    seconds = []
    for _ in range(train["steps"]):
        ids = torch.randint(3, 259, (samples, train["sequence_length"]))
        labels = torch.randint(3, 259, (samples, train["target_length"]))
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

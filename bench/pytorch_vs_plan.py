#!/usr/bin/env python3
"""Train models of transformers on one GPU, and set the step and the memory beside sbp's plan.

PyTorch runs eagerly, as transformers' Trainer does with `bf16`: fp32 weights under autocast,
clipping and fused AdamW. Its memory is the peak in tensors, and what the whole process holds on the
card. It needs torch and transformers. `--measure` only prints the runs as CSV, and `--runs` reads
that, so the two halves can be on different machines.
"""

import argparse
import csv
import gc
import io
import statistics
import sys
import time
from pathlib import Path
from typing import Any

LLAMA = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "bert-base": {"model_type": "bert"},
    "t5-base": {
        "model_type": "t5",
        "d_model": 768,
        "d_ff": 3072,
        "num_layers": 12,
        "num_heads": 12,
    },
    "llama-1b": LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"vocab_size": 128256, "tie_word_embeddings": True, "max_position_embeddings": 8192},
    "llama-8b-4-layers": LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4}
    | {"vocab_size": 128256, "max_position_embeddings": 8192},
}
CASES = [  # model, batch, length, recomputation
    ("gpt2", 16, 1024, "none"),
    ("bert-base", 64, 512, "none"),
    ("t5-base", 32, 512, "none"),
    ("llama-1b", 4, 2048, "none"),
    ("llama-1b", 4, 2048, "full"),
    ("llama-8b-4-layers", 1, 8192, "none"),
]
TARGET_LENGTH = 114


def measure(name: str, batch: int, length: int, recompute: str) -> dict[str, Any]:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**MODELS[name], use_cache=False)
    config.decoder_start_token_id = 0
    kinds = {"t5": "AutoModelForSeq2SeqLM", "bert": "AutoModelForMaskedLM"}
    kind = getattr(transformers, kinds.get(config.model_type, "AutoModelForCausalLM"))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        model = kind.from_config(config).train()
        ids = torch.randint(3, 30000, (batch, length))
    if recompute == "full":
        model.gradient_checkpointing_enable()
    labels = ids[:, :TARGET_LENGTH].contiguous() if config.model_type == "t5" else ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return {"model": name, "batch": batch, "length": length, "recompute": recompute} | {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "seconds": statistics.median(seconds[3:]),
        "tensor_bytes": torch.cuda.max_memory_allocated(),
        "process_bytes": total_bytes - free_bytes,
    }


def compare(run: dict[str, str], device: str) -> str:
    from planning import plan

    train: dict[str, Any] = {"global_batch": run["batch"], "sequence_length": run["length"]}
    if MODELS[run["model"]]["model_type"] == "t5":
        train["target_length"] = TARGET_LENGTH
    found = plan(
        {
            "model": MODELS[run["model"]],
            "cluster": {"device": device, "nodes": 1, "devices_per_node": 1},
            "train": train | {"accumulation": 1},
            "parallel": {"recompute": run["recompute"]},
        }
    )
    gib = [int(n) / 2**30 for n in (found["peak_bytes"], run["tensor_bytes"], run["process_bytes"])]
    return (
        f"| {run['model']} | {run['batch']} x {run['length']} | {run['recompute']} "
        f"| {found['step_seconds'] * 1e3:.0f} | {float(run['seconds']) * 1e3:.0f} | "
        + " | ".join(f"{size:.1f}" for size in gib)
        + " |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="h100", help="the preset to plan for")
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--runs", type=Path)
    args = parser.parse_args()
    table = io.StringIO(args.runs.read_text() if args.runs else "")
    if not args.runs:
        runs = [measure(*case) for case in CASES]
        writer = csv.DictWriter(sys.stdout if args.measure else table, runs[0])
        writer.writeheader()
        writer.writerows(runs)
        table.seek(0)
    if not args.measure:
        print(
            "| Model | Batch | Recomputation | Plan, ms | PyTorch | Plan, GiB | Tensors | Process |"
        )
        print(*(compare(run, args.device) for run in csv.DictReader(table)), sep="\n")


if __name__ == "__main__":
    main()

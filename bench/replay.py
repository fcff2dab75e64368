#!/usr/bin/env python3
"""Predicts published training runs, and compares with what was measured.

    bench/replay.py DATA/measured [--only runs|ultrascale] [--set KEY=VALUE ...]

Each run is planned as the hand strategy that it used, with no memory limit.
"""

import argparse
import csv
import os
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from planning import Settings, plan

Row = dict[str, str]

# A GPU's activations in GiB, as Korthikanti et al. (arXiv 2205.05198) give them: with no
# recomputation, and with sequence parallelism and selective recomputation.
ACTIVATIONS = {
    "22B": (59.25, 9.56),
    "175B": (66.84, 12.35),
    "530B": (114.02, 23.08),
    "1T": (131.25, 26.56),
}

# What the rows leave open. The frameworks before 2023 stored attention's scores; only Megatron-LM's
# runs of that time had dropout.
PLAIN = ("korthikanti", "megatron-a100", "t5x")
DROPOUT = ("korthikanti", "megatron-a100")
SECOND_TARGET = ("megatron-a100", "llmc", "t5x", "mpt")

# Layers, width and feed-forward units, as inferred from nanotron's benchmark script.
ULTRASCALE = {"1B": (16, 2048, 8192), "8B": (32, 4096, 14336)}


def model_of(row: Row) -> Settings:
    layers, width, heads = (int(row[key]) for key in ("layers", "hidden", "heads"))
    rate = 0.1 if row["id"].startswith(DROPOUT) else 0
    if row["arch"] == "gpt":
        sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": row["seq"]}
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), rate)
        return {"model_type": "gpt2", "vocab_size": row["vocab"], **sizes, **rates}
    if row["arch"] == "llama3":
        return llama(layers, width, width * 7 // 2, heads, int(row["kv_heads"]), 128256)
    return {
        "model_type": "mt5",
        "vocab_size": row["vocab"],
        "num_layers": layers,
        "num_decoder_layers": row["dec_layers"],
        "d_model": width,
        "d_ff": row["ffn"],
        "num_heads": heads,
        "dropout_rate": rate,
    }


def llama(layers: int, width: int, wide: int, heads: int, groups: int, words: int) -> Settings:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": wide,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": words,
    }


def cluster_of(device: str, gpus: int) -> Settings:
    """These runs had the attention of FlashAttention or cuDNN, and not sbp's."""
    return {"device": device, "device.attention_share": 0.6} | {
        "nodes": gpus // 8,
        "devices_per_node": 8,
        "memory": "4TB",
    }


def settings_of(row: Row) -> Settings:
    batch, data, tensor = int(row["global_batch"]), int(row["dp"]), int(row["tp"] or 1)
    is_recent_megatron = row["id"].startswith("megatron-h100")
    zero = {"fsdp": 3, "zero1": 1}.get(row["dp_sharding"], int(is_recent_megatron))
    cluster = cluster_of("h100" if "H100" in row["gpu"] else "a100-80gb", int(row["gpus"]))
    return {
        "model": model_of(row),
        "train": {
            "global_batch": batch,
            "accumulation": batch // data // int(row["micro_batch"] or 1),
            "sequence_length": row["seq"],
            "target_length": row["dec_seq"] or None,
            "precision": "fp16" if row["dtype"] == "fp16" else "bf16",
            "attention": "plain" if row["id"].startswith(PLAIN) else "fused",
        },
        "cluster": cluster,
        "parallel": {
            "strategy": "megatron",
            "mesh": [data, tensor],
            "interleave": row["interleave"] or "auto",
            "zero": zero,
            "recompute": (row["recompute"] or "none").split()[0],
            "sequence_parallel": row["seq_parallel"] != "0" and not row["id"].startswith(PLAIN[1:]),
        },
    }


def measured_seconds(row: Row) -> float:
    batch, length, gpus = (int(row[key]) for key in ("global_batch", "seq", "gpus"))
    if row["step_time_s"]:
        return float(row["step_time_s"])
    if row["samples_per_s"]:
        return batch / float(row["samples_per_s"])
    if row["tokens_per_s_per_gpu"]:
        return batch * length / gpus / float(row["tokens_per_s_per_gpu"])
    layers, width, words = (int(row[key]) for key in ("layers", "hidden", "vocab"))
    each = 72 * layers * width**2 + 12 * layers * length * width + 6 * width * words
    return batch * length * each / gpus / float(row["tflops_per_gpu"]) / 1e12


def replay_runs(rows: list[Row], flags: list[str]) -> None:
    errors = {}
    print(f"{'run':28}{'measured':>10}{'predicted':>11}{'error':>8}")
    for row in rows:
        measured = measured_seconds(row)
        predicted = plan(settings_of(row), *flags)["step_seconds"]
        errors[row["id"]] = abs(error := predicted / measured - 1)
        print(f"{row['id']:28}{measured:9.3f}s{predicted:10.3f}s{error:+8.1%}")
    first = [error for name, error in errors.items() if name.startswith("korthikanti")]
    second = [error for name, error in errors.items() if name.startswith(SECOND_TARGET)]
    print(f"korthikanti: mean error {statistics.mean(first):.2%}, at most {max(first):.2%}")
    print(f"{', '.join(SECOND_TARGET)}: median error {statistics.median(second):.1%}")


def replay_memory(rows: list[Row], flags: list[str]) -> None:
    print(f"\n{'activations, GiB':28}{'published':>10}{'predicted':>11}{'error':>8}")
    for size, published in ACTIVATIONS.items():
        row = next(row for row in rows if row["id"] == f"korthikanti-{size}-selective")
        rows_of_both = ({**row, "recompute": "none", "seq_parallel": "0"}, row)
        for both, gib in zip(rows_of_both, published, strict=True):
            held = plan(settings_of(both), *flags)["memory"]["activations"] / 2**30
            print(
                f"{size + ' ' + both['recompute']:28}{gib:10.2f}{held:11.2f}{held / gib - 1:+8.1%}"
            )


def ultrascale_tokens(row: Row, flags: list[str]) -> float:
    """A second and a GPU. A few rows' own batch is not the 256 that they name."""
    data, tensor, stages, count = (int(row[key]) for key in ("dp", "tp", "pp", "grad_acc"))
    batch = int(row["mbs"]) * count * data
    model = llama(*ULTRASCALE[row["model_label"]], 32, 32, 131072)
    settings: Settings = {
        "model": {**model, "tie_word_embeddings": row["model_label"] == "1B" and stages == 1},
        "train": {"global_batch": batch, "accumulation": count, "sequence_length": 4096},
        "cluster": cluster_of("h100", data * tensor * stages),
        "parallel": {
            "strategy": "megatron",
            "sequence_parallel": True,
            "mesh": [data, tensor],
            "interleave": 1,
            "zero": row["zero"],
            "recompute": "none",
        },
    }
    return batch * 4096 / (data * tensor * stages) / float(plan(settings, *flags)["step_seconds"])


def ranks(values: list[float]) -> list[float]:
    order = sorted(values)
    return [order.index(value) + (order.count(value) - 1) / 2 for value in values]


def replay_ultrascale(rows: list[Row], flags: list[str]) -> None:
    groups = defaultdict(list)
    for row in rows:
        if row["tokens_per_s_per_gpu"] and int(row["nodes"]) <= 32:
            groups[row["model_label"], int(row["nodes"])].append(row)
    correlations, losses = [], []
    print(f"\n{'model':6}{'nodes':>6}{'runs':>6}{'Spearman':>10}{'first choice loses':>20}")
    for (label, nodes), group in sorted(groups.items()):
        measured = [float(row["tokens_per_s_per_gpu"]) for row in group]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            predicted = list(pool.map(lambda row: ultrascale_tokens(row, flags), group))
        correlations.append(statistics.correlation(ranks(measured), ranks(predicted)))
        losses.append(1 - measured[predicted.index(max(predicted))] / max(measured))
        print(f"{label:6}{nodes:6}{len(group):6}{correlations[-1]:10.3f}{losses[-1]:20.1%}")
    print(f"{'median':18}{statistics.median(correlations):10.3f}{statistics.median(losses):20.1%}")


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path)
    parser.add_argument("--only", choices=("runs", "ultrascale"))
    args, flags = parser.parse_known_args()
    if args.only != "ultrascale":
        replay_runs(read(args.measured / "runs.csv"), flags)
        replay_memory(read(args.measured / "runs.csv"), flags)
    if args.only != "runs":
        replay_ultrascale(read(args.measured / "ultrascale.csv"), flags)


if __name__ == "__main__":
    main()

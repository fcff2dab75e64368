#!/usr/bin/env python3
"""Compares the presets' prices with published timings of kernels and of collectives between nodes.

    bench/kernel_model.py DATA/measured/kernels

The kernels were timed in short runs, so the share that a GPU loses to its power limit in training
is given back first.
"""

import argparse
import json
import random
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from planning import SBP, Settings, plan
from published import Row, read

PRESETS = {"a100": "a100-80gb", "rtx_pro_6000": "rtx-pro-6000"}
SUSTAINED = dict.fromkeys(("h100", "h200", "b200", "b300", "gb200", "gb300"), 0.89)
SAMPLE = 600
LEAST_EXTENT = 512
LARGE_BYTES = 64 << 20

Errors = Iterator[tuple[str, float]]  # of what, and predicted over measured


def plan_on(gpu: str, settings: Settings) -> Settings:
    cluster = {"device": PRESETS.get(gpu, gpu), "nodes": 1, "devices_per_node": 1, "memory": "9TB"}
    return plan(settings | {"cluster": cluster, "train.precision": "bf16"})


def products(rows: list[Row]) -> Errors:
    rows = [row for row in rows if row["dtype"] == "bfloat16"]
    rows = [row for row in rows if min(int(row[key]) for key in "mnk") >= LEAST_EXTENT]
    for row in random.Random(0).sample(rows, SAMPLE):
        m, n, k = (int(row[key]) for key in "mnk")
        graph = {"y": {"op": "linear", "inputs": ["x", "w"]}}
        model = {"inputs": {"x": [m, k]}, "parameters": {"w": [n, k]}, "graph": graph}
        seconds = plan_on(row["gpu"], {"model": model})["step_seconds"]
        yield (
            f"products, {row['gpu']}",
            seconds * SUSTAINED.get(row["gpu"], 1) * 1e6 / float(row["us"]),
        )


def attention(rows: list[Row]) -> Errors:
    """cuDNN's, causal, forward and backward together."""
    sizes = ("batch_size", "q_seqlen", "num_q_heads", "num_kv_heads", "head_dim_qk")
    usual = {"backend": "cudnn", "data_type": "bfloat16", "attn_mask": "top_left"}
    usual |= {"sliding_window_size": "", "deterministic_bwd": "False"}
    passes: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for row in rows:
        if usual.items() <= row.items() and row["head_dim_qk"] == row["head_dim_vo"]:
            shape = row["gpu_name"].split()[1].lower(), *(row[key] for key in sizes)
            passes[shape][row["profile_pass"]] = float(row["time_ms"])
    for (gpu, batch, length, heads, groups, depth), ms in passes.items():
        if len(ms) == 2:
            model = {"model_type": "llama", "num_hidden_layers": 1, "head_dim": depth}
            model |= {"num_attention_heads": heads, "num_key_value_heads": groups}
            train = {"global_batch": batch, "accumulation": 1, "sequence_length": length}
            ops = plan_on(gpu, {"model": model, "train": train})["ops"]
            seconds = sum(op["seconds"] for op in ops if op["type"] == "attention")
            yield f"attention, {gpu}", seconds * SUSTAINED.get(gpu, 1) * 1e3 / sum(ms.values())


def all_reduces(rows: list[Row]) -> Errors:
    for row in rows:
        if row["bytes"] and row["nodes"] != "1":
            devices, size = 8 * int(row["nodes"]), int(row["bytes"])
            cluster = f"{{device: {row['gpu']}, nodes: {row['nodes']}, devices_per_node: 8}}"
            flags = [f"--set=cluster={cluster}", f"--shape={size}", f"--mesh={devices}"]
            command = [str(SBP), "reshard", "--json", "--from=P", "--to=B", "--dtype=bytes", *flags]
            seconds = json.loads(subprocess.check_output(command))["seconds"]
            measured = 2 * size * (1 - 1 / devices) / (1e9 * float(row["busbw_gbs"]))
            kind = "from" if size >= LARGE_BYTES else "under"
            yield f"all-reduce between nodes, {kind} 64 MiB", seconds / measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", type=Path)
    folder = parser.parse_args().kernels
    errors = defaultdict(list)
    for replay, name in (
        (products, "gemm_forward"),
        (attention, "attention_training_cudnn"),
        (all_reduces, "collectives_multi_node"),
    ):
        for kind, ratio in replay(read(folder / f"{name}.csv")):
            errors[kind].append(ratio - 1)
    print(f"{'':42}rows   median     bias")
    for kind, own in sorted(errors.items()):
        size, bias = statistics.median(map(abs, own)), statistics.median(own)
        print(f"{kind:40}{len(own):6}{size:9.1%}{bias:+9.1%}")


if __name__ == "__main__":
    main()

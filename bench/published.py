"""The published runs of DATA/measured, each as the keys that describe it to sbp.

Only what a source states goes in: its model, batch, layout, software settings and hardware. A
framework that is no target is planned as the nearest one.
"""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from planning import Settings

Row = dict[str, str]
GIB = 2**30
OVERLAPS = ("tp", "grad", "param", "pp", "ep")
ZERO = {"": 0, "none": 0, "zero1": 1, "zero2": 2, "fsdp": 3}

# Meta's H100 has 96 GB at 2.4 TB/s. Where it is held to 500 W of 700, the clock is taken to go
# with the cube root of the power.
SLOW_H100 = {"cluster.device": "h100", "cluster.device.memory_bandwidth": "2040GB/s"}
CLOCK = (500 / 700) ** (1 / 3)
DEVICES: dict[str, Settings] = {
    "a100": {"cluster.device": "a100-80gb"},
    "h100-96gb": SLOW_H100,
    "h100-96gb-500w": SLOW_H100
    | {
        "cluster.device.half_flops": f"{625 * CLOCK}TFLOP/s",
        "cluster.device.fp8_flops": f"{1151 * CLOCK}TFLOP/s",
    },
}
NETWORKS = {"RoCE 1600": "1600Gb/s", "Omni-Path": "400Gb/s", "400 Gb/s": "400Gb/s"}
NETWORKS |= {"800 Gb/s": "800Gb/s"}
TARGETS = {"torchtitan": "torchtitan", "fms-fsdp": "torchtitan", "automodel": "torchtitan"}
TARGETS |= {"foundry": "transformers"}
NAMES = {"dgxc": "nemo", "vtrain-single": "vtrain", "vtrain-multi": "vtrain"}
# Megatron-DeepSpeed, nanotron, and Megatron-LM before 2023, overlapped nothing by these means.
WITHOUT_OVERLAP = ("vtrain", "bigscience")
WITH_DROPOUT = ("vtrain", "bigscience", "mcore-golden")


@dataclass
class Run:
    source: str
    name: str
    group: str  # whose runs can be ranked against each other
    keys: Settings
    seconds: float
    allocated: float = 0  # bytes, where the source gives them
    reserved: float = 0
    is_stated: bool = True  # its settings are given, and sbp has them


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def cluster_of(device: str, gpus: int, per_node: int = 8) -> Settings:
    """It has no limit on memory, so that a plan is never changed to fit."""
    sizes = {"cluster.nodes": gpus // per_node, "cluster.devices_per_node": per_node}
    return DEVICES.get(device, {"cluster.device": device}) | sizes | {"cluster.memory": "4TB"}


def gpt2(layers: int, width: int, heads: int, words: int, length: int, rate: float) -> Settings:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": length}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), rate)
    return {"model_type": "gpt2", "vocab_size": words} | sizes | rates


def model_of(row: Row, source: str, folder: Path) -> Settings:
    model = json.loads((folder / "models" / f"{row['model']}.json").read_text())
    length, words = int(row["seq"]), model["vocab_size"]
    if model["model_type"] == "mpt":
        sizes = model["n_layers"], model["d_model"], model["n_heads"]
        return gpt2(*sizes, words, length, 0) | {"activation_function": "gelu"}
    if model["model_type"] == "gpt2":
        sizes = model["n_layer"], model["n_embd"], model["n_head"]
        return gpt2(*sizes, words, length, 0.1 if source in WITH_DROPOUT else 0)
    unread = ("_note", "hidden_act") if model["model_type"] == "gpt_oss" else ("_note",)
    return {key: value for key, value in model.items() if key not in unread}


def software_of(row: Row, source: str, target: str) -> Settings:
    keys: Settings = {"parallel.target": target}
    stated = {kind: row[f"{kind}_overlap"] for kind in OVERLAPS}
    if target == "megatron":
        unstated = "0" if source in WITHOUT_OVERLAP else "1"
        stated["ep"] = stated["ep"] or "0"
        keys["software.overlap"] = [k for k in OVERLAPS if (stated[k] or unstated) == "1"]
        keys["software.half_gradients"] = "bf16 gradient" in row["notes"] or source == "bridge"
    else:
        keys["software.compile"] = row["compile"] == "1" or "fp8" in row["precision"]
    if target == "torchtitan":  # these are from before its loss went in parts
        keys |= {"software.loss_chunks": 1, "software.overlap": ["tp"] * (stated["tp"] == "1")}
    if "all-to-all" in row["notes"]:
        keys["software.context"] = "all_to_all"
    elif target == "megatron" and row["cp"] != "1":
        keys["software.context"] = "ring"
    return keys


def layout_of(row: Row, target: str) -> Settings:
    sharding, _, shard = row["dp_sharding"].partition(":")
    zero = ZERO["fsdp" if shard else sharding]
    keys: Settings = {
        "parallel.tp": row["tp"],
        "parallel.cp": row["cp"],
        "parallel.stages": row["pp"],
        "parallel.interleave": row["vpp"] or 1,
        "parallel.sequence_parallel": row["seq_parallel"] != "0" and row["tp"] != "1",
        "parallel.zero": zero if row["pp"] == "1" else min(zero, 1),
        "parallel.dp_shard": shard or (row["dp"] if zero else None),
        "parallel.recompute": row["recompute"].partition(":")[0] or "none",
    }
    # Megatron-LM's `selective` is the attention's scores, of which fused attention keeps none.
    is_free = row["recompute"] == "selective" and row["attention"] == "fused"
    if row["recompute"].startswith("layers") or (is_free and target == "megatron"):
        keys["parallel.recompute"] = "none"
    if row["moe"] == "1":
        keys |= {"parallel.ep": row["ep"], "parallel.etp": row["etp"] or 1}
    if any(word in row["notes"] for word in ("forced balance", "capacity 1")):
        keys["train.expert_imbalance"] = 1
    return keys


def gibibytes(text: str) -> float:
    return float(text or 0) * GIB


def by_framework(folder: Path) -> Iterator[Run]:
    for row in read(folder / "runs-by-framework.csv"):
        source = NAMES.get(row["source"], row["source"])
        is_unknown = not (row["step_time_s"] and row["micro_batch"]) or "CHECK" in row["notes"]
        is_lacking = row["precision"] == "nvfp4" or row["model"].startswith("mcore")
        if is_unknown or is_lacking or row["time_basis"] == "flops":
            continue
        target = TARGETS.get(source, "megatron")
        keys: Settings = {
            "model": model_of(row, source, folder),
            "train.global_batch": row["global_batch"],
            "train.micro_batch": row["micro_batch"],
            "train.sequence_length": row["seq"],
            "train.precision": "fp8" if "fp8" in row["precision"] else row["precision"],
            "train.attention": row["attention"],
        }
        keys |= cluster_of(row["gpu"], int(row["gpus"]), int(row["gpus_per_node"]))
        keys["cluster.network"] = next((n for w, n in NETWORKS.items() if w in row["notes"]), None)
        keys |= layout_of(row, target) | software_of(row, source, target)
        if int(row["pp"]) * int(row["vpp"] or 1) == 128:  # there the embedding is a chunk by itself
            keys["parallel.interleave"] = int(row["vpp"]) - 1
        if target == "transformers" and keys["train.precision"] == "fp8":
            continue
        yield Run(
            source,
            row["id"],
            row["group"],
            keys,
            float(row["step_time_s"]),
            gibibytes(row["peak_allocated_gib"]),
            gibibytes(row["peak_reserved_gib"]),
            is_stated=row["recompute"].partition(":")[0] not in ("", "layers")
            and "assumed" not in row["notes"],
        )


def seconds_of(row: Row) -> float:
    if row["step_time_s"]:
        return float(row["step_time_s"])
    batch, length, gpus = (int(row[key]) for key in ("global_batch", "seq", "gpus"))
    layers, width, words = (int(row[key]) for key in ("layers", "hidden", "vocab"))
    each = 72 * layers * width**2 + 12 * layers * length * width + 6 * width * words
    return batch * length * each / gpus / float(row["tflops_per_gpu"]) / 1e12


def of_megatron_papers(folder: Path) -> Iterator[Run]:
    """The rest of runs.csv is in runs-by-framework.csv too, or is of software far from a target."""
    for row in read(folder / "runs.csv"):
        if not row["id"].startswith(("korthikanti", "megatron")):
            continue
        source = "korthikanti" if row["id"].startswith("korthikanti") else row["id"][:13]
        is_old = source != "megatron-h100"
        sizes = [int(row[key]) for key in ("layers", "hidden", "heads", "vocab", "seq")]
        keys = {
            "model": gpt2(sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], 0.1 * is_old),
            "train.global_batch": row["global_batch"],
            "train.micro_batch": row["micro_batch"] or "auto",
            "train.sequence_length": row["seq"],
            "train.precision": row["dtype"] or "bf16",
            "train.attention": "plain" if is_old else "fused",
            "parallel.target": "megatron",
            "parallel.tp": row["tp"],
            "parallel.cp": 1,
            "parallel.stages": row["pp"],
            "parallel.interleave": row["interleave"] or "auto",
            "parallel.zero": int(not is_old),
            "parallel.recompute": row["recompute"] or "none",
            "parallel.sequence_parallel": row["seq_parallel"] == "1" or not is_old,
        }
        keys |= {"software.overlap": []} if is_old else {}
        keys |= cluster_of("a100" if is_old else "h100", int(row["gpus"]))
        yield Run(source, row["id"], row["id"], keys, seconds_of(row), is_stated=is_old)


def of_ultrascale(folder: Path) -> Iterator[Run]:
    """The runs on 64 nodes are erratic. A few rows' own batch is not the 256 that they name."""
    for index, row in enumerate(read(folder / "ultrascale.csv")):
        if not row["tokens_per_s_per_gpu"] or int(row["nodes"]) > 32:
            continue
        label, gpus = row["model_label"], 8 * int(row["nodes"])
        model = json.loads((folder / f"models/ultrascale-{label.lower()}.json").read_text())
        batch = int(row["mbs"]) * int(row["grad_acc"]) * int(row["dp"])
        keys = cluster_of("h100", gpus) | {
            "model": model | {"tie_word_embeddings": label == "1B" and row["pp"] == "1"},
            "train.global_batch": batch,
            "train.micro_batch": row["mbs"],
            "train.sequence_length": 4096,
            "parallel.target": "megatron",
            "parallel.tp": row["tp"],
            "parallel.cp": 1,
            "parallel.stages": row["pp"],
            "parallel.interleave": 1,
            "parallel.sequence_parallel": row["tp"] != "1",
            "parallel.zero": row["zero"],
            "parallel.recompute": "none",
            "software.overlap": ["grad"],
        }
        seconds = batch * 4096 / gpus / float(row["tokens_per_s_per_gpu"])
        yield Run("ultrascale", f"ultrascale-{index}", f"{label} on {gpus}", keys, seconds)


def all_runs(folder: Path) -> list[Run]:
    return [*of_megatron_papers(folder), *by_framework(folder), *of_ultrascale(folder)]

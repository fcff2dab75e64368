#!/usr/bin/env python3
"""Check sbp against transformers on real models, on 4 ranks.

For each model: sbp's loss on a batch must be transformers'. Then sbp pretrains it for a few steps
on text, and transformers must load that checkpoint, with its tokenizer, and give sbp's loss again.
A tiny model from scratch gets the second check too. Needs torch, transformers, sentencepiece and
protobuf, and downloads the models.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 1e-4
PAIRS = [
    ("The <extra_id_0> walks in <extra_id_1> park.", "<extra_id_0> cute dog <extra_id_1> the"),
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("A tensor is split, broadcast or a <extra_id_0> on each axis.", "<extra_id_0> partial sum"),
]


def train(config: Path, *flags: str) -> float:
    command = [str(ROOT / "scripts/mpirun.sh"), "-n", "4", str(ROOT / "build/bin/sbp"), "train"]
    return float(
        json.loads(subprocess.check_output([*command, str(config), "--json", *flags]))["loss"]
    )


def compare(name: str, folder: Path, scratch: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sources, targets = zip(*PAIRS, strict=True)
    batch = dict(
        tokenizer(list(sources), text_target=list(targets), padding=True, return_tensors="pt")
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    save_file(batch, scratch / "batch.safetensors")
    with torch.no_grad():
        expected = float(AutoModelForSeq2SeqLM.from_pretrained(folder).eval()(**batch).loss)
    flags = f"--set=data.batch={scratch}/batch.safetensors", "--set=model.dropout_rate=0"
    loss = train(folder, *flags, "--set=train.steps=1", "--set=parallel.mesh=2x2")
    print(f"{name:45} transformers {expected:.6f}  sbp {loss:.6f}")
    return abs(loss - expected) < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["google-t5/t5-small", "google/flan-t5-small"])
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for index, name in enumerate(parser.parse_args().models):
            folder = Path(
                snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.model"])
            )
            results.append(compare(name, folder, scratch))
            data = f"--set=data={{text: '{ROOT}/docs/*.md', tokenizer: '{folder}'}}"
            sizes = "--set=train={steps: 3, global_batch: 4, sequence_length: 64}"
            train(folder, data, sizes, f"--save={scratch}/{index}")
            results.append(compare(f"{name}, after 3 steps", scratch / str(index), scratch))
        train(ROOT / "configs/t5_tiny.yaml", "--stop-after=20", f"--save={scratch}/tiny")
        results.append(compare("a tiny T5 on bytes", scratch / "tiny", scratch))
    sys.exit(0 if all(results) else f"a loss differs by more than {TOLERANCE}")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Plans model files on 4x2 A100s: the public ones in FOLDER, and full-size exports.

usage: python bench/import_models.py FOLDER   (it holds graphdef/ and onnx/)
It needs torch, transformers, onnx and openvino. The exports have random weights.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino
import torch
import transformers
from planning import SBP, Settings

PUBLIC: dict[str, Settings] = {
    "graphdef/albert-train.pbtxt": {},
    "graphdef/mlp-ps-worker-train.pbtxt": {"x-input": [256, 784], "y-input": [256, 10]},
    "onnx/bert-squad-pytorch-opset11.onnx": {},
    "onnx/bert-toy-pretraining-opset12.onnx": {"batch": 32, "max_seq_len_in_batch": 128},
    "onnx/gpt2-tiny-fused-with-past.onnx": {
        "batch_size": 32,
        "seq_len": 16,
        "total_seq_len": 20,
        "past_seq_len": 4,
    },
}


def export(path: Path, model: Any, shapes: Settings) -> Path:
    class First(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(shapes, values, strict=True)))[0]

    samples = tuple(
        torch.ones(2, *shape[1:], dtype=torch.float if len(shape) == 4 else torch.long)
        for shape in shapes.values()
    )
    axes = {name: {0: "batch"} for name in shapes}
    torch.onnx.export(
        First().eval(), samples, path, input_names=list(shapes), dynamic_axes=axes, dynamo=False
    )
    return path


def exports(folder: Path) -> Iterator[tuple[Path, Settings]]:
    t = transformers
    text: Settings = {"input_ids": [32, 128], "attention_mask": [32, 128]}
    for name, model, shapes in (
        (
            "t5-small",
            t.T5ForConditionalGeneration(t.T5Config(use_cache=False)),
            text | {"decoder_input_ids": [32, 32]},
        ),
        ("gpt2", t.GPT2LMHeadModel(t.GPT2Config(use_cache=False)), text),
        (
            "resnet-50",
            t.ResNetForImageClassification(t.ResNetConfig(num_labels=1000)),
            {"pixel_values": [32, 3, 224, 224]},
        ),
    ):
        yield export(folder / f"{name}.onnx", model, shapes), shapes
    shapes = {"input_ids": [32, 77]}
    clip = export(folder / "clip-text.onnx", t.CLIPTextModel(t.CLIPTextConfig()), shapes)
    openvino.save_model(openvino.convert_model(clip), clip.with_suffix(".xml"))
    yield clip.with_suffix(".xml"), shapes


def report(path: Path, inputs: Settings, trains: bool) -> None:
    config = {
        "model": {"from": str(path), "inputs": inputs, "training": trains},
        "cluster": {"device": "a100-80gb"},
        "parallel": {"mesh": "4x2"},
    }
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        done = subprocess.run(
            [SBP, "plan", "-", "--json"],
            input=json.dumps(config).encode(),
            capture_output=True,
            check=True,
        )
        seconds.append(time.perf_counter() - start)
    plan = json.loads(done.stdout)
    print(
        f"| {path.name}{', training' * trains} | {len(plan['ops']):,} "
        f"| {statistics.median(seconds):.2f} "
        f"| {plan['objective'] / plan['lower_bound'] - 1:.2%} | {plan['step_seconds'] * 1e3:.2f} "
        f"| {plan['hand_plans']['data']['step_seconds'] * 1e3:.2f} |"
    )


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print("| Model | Ops | Seconds | Gap | auto, ms | data, ms |\n|---|---|---|---|---|---|")
    for name, inputs in PUBLIC.items():
        report(Path(sys.argv[1]).resolve() / name, inputs, False)
    with tempfile.TemporaryDirectory() as folder:
        for path, inputs in exports(Path(folder)):
            for trains in (False, True):
                report(path, inputs, trains)


if __name__ == "__main__":
    main()

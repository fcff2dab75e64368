"""Fine-tunes a causal model on a text file with transformers' Trainer, sharded by a plan.

torchrun --nproc-per-node 2 examples/finetune.py --text README.md --output tuned
"""

import argparse
import os
from pathlib import Path

import sbp
import sbp.torch
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--output", required=True)
parser.add_argument("--device", default="cpu", help="as in cluster.device, such as h100")
parser.add_argument("--samples", type=int, default=2, help="for each rank")
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--steps", type=int, default=10)
given = parser.parse_args()

arguments = transformers.TrainingArguments(
    given.output,
    per_device_train_batch_size=given.samples,
    max_steps=given.steps,
    learning_rate=1e-4,
    logging_steps=1,
    save_strategy="no",
    use_cpu=given.device == "cpu",
)
tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
model = model.to(arguments.device).train()

ids = torch.tensor(tokenizer(given.text.read_text(encoding="utf-8"))["input_ids"])
if len(ids) < given.length:
    parser.error(f"{given.text} has {len(ids)} tokens, fewer than --length")
rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, given.length, given.length)]

# A micro-batch is the samples of all ranks.
ranks, each = arguments.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
batch = torch.zeros(ranks * given.samples, given.length, dtype=torch.int64)
plan = sbp.plan(
    model,
    {
        "cluster": {"device": given.device, "nodes": ranks // each, "devices_per_node": each},
        "train.precision": "fp32" if given.device == "cpu" else "bf16",
    },
    inputs={"input_ids": batch, "labels": batch},
)
if arguments.process_index == 0:
    print(plan)
sbp.torch.apply(plan, model)

stack = transformers.default_data_collator
trainer = transformers.Trainer(model, arguments, stack, rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()

#!/usr/bin/env python3
"""Write golden T5 training results from Hugging Face transformers 4.x.

usage: make_t5_golden.py OUT_DIR [CASE ...]

Each OUT_DIR/CASE holds config.json and model.safetensors (float32), batch.safetensors,
grads.safetensors (step 1, before clipping) and expected.json (five AdamW steps on that batch).
"""

import copy
import json
import sys
from pathlib import Path

import safetensors
import torch
import transformers
from safetensors.torch import save_file
from transformers import T5Config, T5ForConditionalGeneration

STEPS = 5
CLIP_GRAD_NORM = 1.0
ADAMW = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)

GATED = dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False)  # T5 v1.1, mT5
RELU = dict(feed_forward_proj="relu", tie_word_embeddings=True)  # original T5
CASES = {  # name: (seed, (batch, source length, target length), config)
    "gated": (
        1,
        (8, 40, 24),
        dict(
            GATED,
            vocab_size=96,
            d_model=32,
            num_heads=4,
            d_kv=8,
            d_ff=48,
            num_layers=2,
            num_decoder_layers=2,
        ),
    ),
    "uneven": (
        2,
        (5, 37, 23),
        dict(
            RELU,
            vocab_size=101,
            d_model=22,
            num_heads=3,
            d_kv=7,
            d_ff=43,
            num_layers=2,
            num_decoder_layers=1,
        ),
    ),
}


class KeepFloat64(torch.overrides.TorchFunctionMode):
    """HF's T5 casts to float32 in its norm and softmax, even in a float64 model: skip that."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        narrows = func is torch.Tensor.float or (
            func is torch.Tensor.to and args[-1] is torch.float32
        )
        if narrows and args[0].dtype == torch.float64:
            return args[0]
        return func(*args, **(kwargs or {}))


def make_model(config):
    model = T5ForConditionalGeneration(
        T5Config(dropout_rate=0.0, decoder_start_token_id=0, use_cache=False, **config)
    )
    for name, weight in model.named_parameters():
        if "layer_norm" in name:  # all ones would hide a missing multiplication
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        elif "relative_attention_bias" in name:  # large enough for a wrong bucket to show
            torch.nn.init.normal_(weight)
    return model


def padded_tokens(config, rows, length, fill):
    """Random rows ending in EOS; one is full and no two have the same amount of padding."""
    lengths = torch.cat([torch.tensor([length]), 2 + torch.randperm(length - 2)[: rows - 1]])
    tokens = torch.randint(2, config.vocab_size, (rows, length))
    for row, n in zip(tokens, lengths[torch.randperm(rows)], strict=False):
        row[n - 1] = config.eos_token_id
        row[n:] = fill
    return tokens


def make_batch(model, rows, source, target):
    pad = model.config.pad_token_id
    input_ids = padded_tokens(model.config, rows, source, pad)
    labels = padded_tokens(model.config, rows, target, -100)
    return dict(
        input_ids=input_ids,
        attention_mask=(input_ids != pad).long(),
        labels=labels,
        decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels),
    )


def train(model, batch, dtype):
    """Train a copy; return each step's loss and pre-clip gradient norm, and step 1's gradients."""
    model = copy.deepcopy(model).to(dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    losses, norms = [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        with KeepFloat64():
            loss = model(**batch).loss
        loss.backward()
        if step == 0:
            grads = {name: p.grad.clone() for name, p in model.named_parameters()}
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_GRAD_NORM).item())
        optimizer.step()
    return losses, norms, grads


def write_case(folder, seed, shape, config):
    torch.manual_seed(seed)
    model = make_model(config)
    batch = make_batch(model, *shape)
    losses, norms, grads = train(model, batch, torch.float64)
    losses32, norms32, grads32 = train(model, batch, torch.float32)
    float32_error = dict(
        loss=max(abs(a / b - 1) for a, b in zip(losses32, losses, strict=False)),
        grad_norm=max(abs(a / b - 1) for a, b in zip(norms32, norms, strict=False)),
        grads=max(((grads32[k] - g).abs().max() / g.abs().max()).item() for k, g in grads.items()),
    )

    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    save_file(batch, folder / "batch.safetensors")
    save_file({name: g.float() for name, g in grads.items()}, folder / "grads.safetensors")
    expected = dict(
        loss=losses,
        grad_norm=norms,
        steps=STEPS,
        seed=seed,
        computed_in="float64",
        optimizer=dict(
            name="AdamW",
            **ADAMW,
            schedule="constant",
            weight_decay_on="all parameters",
            clip_grad_norm=CLIP_GRAD_NORM,
        ),
        torch_float32_max_relative_error=float32_error,
        versions={m.__name__: m.__version__ for m in (torch, transformers, safetensors)},
    )
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    print(folder.name, "float32 error:", *(f"{k} {v:.1e}" for k, v in float32_error.items()))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(__doc__ + "Cases: " + " ".join(CASES))
    if not transformers.__version__.startswith("4."):
        sys.exit("needs transformers 4.x, where tie_word_embeddings decides both tying and scaling")
    torch.set_num_threads(1)
    for case in sys.argv[2:] or CASES:
        write_case(Path(sys.argv[1]) / case, *CASES[case])

"""The model and the batches of an sbp config, in PyTorch."""

from typing import Any

import torch
from transformers import T5Config, T5ForConditionalGeneration


def build_t5(config: dict[str, Any]) -> Any:
    shape = {key: value for key, value in config["model"].items() if key != "model_type"}
    model = T5ForConditionalGeneration(T5Config(**shape, decoder_start_token_id=0))
    if not shape.get("tie_word_embeddings", True):  # transformers 5 ties them regardless
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model.train()


def random_batch(config: dict[str, Any], samples: int) -> tuple[Any, Any]:
    """Inputs and labels among the ids of bytes. PyTorch is spared sbp's work on the data."""
    return (
        torch.randint(3, 259, (samples, config["train"]["sequence_length"])),
        torch.randint(3, 259, (samples, config["train"]["target_length"])),
    )

"""The model and the batches of an sbp config, in PyTorch."""

from typing import Any

import torch
import transformers


def build_model(config: dict[str, Any]) -> Any:
    shape = {key: value for key, value in config["model"].items() if key != "model_type"}
    if "target_length" not in config["train"]:
        causal = transformers.AutoConfig.for_model(config["model"]["model_type"], **shape)
        return transformers.AutoModelForCausalLM.from_config(causal).train()
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**shape, decoder_start_token_id=0)
    )
    if not shape.get("tie_word_embeddings", True):  # transformers 5 ties them regardless
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model.train()


def random_batch(config: dict[str, Any], samples: int) -> tuple[Any, Any]:
    """Inputs and labels among the ids of bytes. PyTorch is spared sbp's work on the data."""
    ids = torch.randint(3, 259, (samples, config["train"]["sequence_length"]))
    targets = config["train"].get("target_length")
    return ids, torch.randint(3, 259, (samples, targets)) if targets else ids

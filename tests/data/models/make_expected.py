"""Write expected.json: tiny models' parameters and losses, as transformers computes them.

Weights and inputs come from the formulas of tests/models/test_transformers.c, so none are stored.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

SAMPLES, LENGTH, VOCABULARY = 2, 5, 11
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 10,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 7,
}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 6, "n_head": 2, "n_layer": 2, "n_positions": 7}
GROUPS = {"num_hidden_layers": 3, "num_hidden_groups": 2, "inner_group_num": 2}
WINDOW = SIZES | {"num_key_value_heads": 2, "head_dim": 2, "sliding_window": 2}
FIRST_SLIDES = {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = [
    ("gpt2", GPT2),
    ("gpt2", GPT2 | {"n_inner": 5, "tie_word_embeddings": False, "activation_function": "relu"}),
    ("gpt2", GPT2 | {"is_causal": False}),
    ("gpt2", GPT2 | {"scale_attn_weights": False}),
    ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    ("llama", SIZES),
    ("llama", SIZES | {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
    ("mistral", SIZES | {"num_key_value_heads": 2, "head_dim": 6}),
    ("qwen2", SIZES | {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    ("llama", WINDOW),
    ("mistral", WINDOW),
    ("mistral", WINDOW | FIRST_SLIDES),
    ("qwen2", WINDOW | {"max_window_layers": 1}),
    ("qwen2", WINDOW | {"max_window_layers": 1, "use_sliding_window": True}),
    ("qwen2", WINDOW | FIRST_SLIDES | {"use_sliding_window": True}),
    ("mistral", WINDOW | {"is_causal": False}),
    ("qwen2", SIZES | {"num_key_value_heads": None, "is_causal": False}),
    ("bert", SIZES | {"is_decoder": True}),
    ("bert", SIZES | {"is_decoder": True, "is_causal": False}),
    ("albert", SIZES | {"embedding_size": 3, "is_decoder": True}),
    ("bert", SIZES),
    ("bert", SIZES | {"tie_word_embeddings": False, "type_vocab_size": 3}),
    ("albert", SIZES | {"embedding_size": 3}),
    ("albert", SIZES | GROUPS | {"embedding_size": 3}),
]


def fill(name, parameter, config):
    i = torch.arange(parameter.numel(), dtype=torch.float64)
    values = 0.5 * torch.sin(0.37 * i * i + sum(name.encode()))
    if "c_attn" in name:  # from sbp's order of columns
        depth = config.n_embd // config.n_head
        values = values.view(-1, config.n_head, 3, depth).transpose(1, 2)
    parameter.data.copy_(values.reshape(parameter.shape))


def indices(name, count, bound):
    return (torch.arange(count) ** 2 + sum(name.encode())) % bound


def loss_of(model, is_bert):
    ids, labels, types = (
        indices(name, SAMPLES * LENGTH, bound).view(SAMPLES, LENGTH)
        for name, bound in (
            ("input_ids", VOCABULARY),
            ("labels", VOCABULARY),
            ("token_type_ids", 2),
        )
    )
    result = model(ids, token_type_ids=types) if is_bert else model(ids)
    loss = torch.nn.functional.cross_entropy(result[0].flatten(0, 1), labels.flatten())
    if is_bert:
        loss += torch.nn.functional.cross_entropy(result[1], torch.ones(SAMPLES, dtype=torch.long))
    return loss.item()


def describe(model_type, keys):
    is_bert = "bert" in model_type
    text = json.dumps({"model_type": model_type} | keys)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        config = transformers.AutoConfig.from_pretrained(folder)
    auto = transformers.AutoModelForPreTraining if is_bert else transformers.AutoModelForCausalLM
    model = auto.from_config(config).double().eval()
    for name, parameter in model.named_parameters():
        fill(name, parameter, config)
    loss = loss_of(model, is_bert)
    shapes = {n: ",".join(map(str, p.shape)) for n, p in model.named_parameters()}
    return {"model": text, "loss": loss, "shapes": shapes}


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(describe(*model)) for model in MODELS)
    Path(__file__).with_name("expected.json").write_text(f"[\n{lines}\n]\n")

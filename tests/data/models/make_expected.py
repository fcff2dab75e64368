"""Write expected.json: tiny models' parameters and losses, as transformers computes them.

Weights and inputs come from the formulas of tests/models/test_transformers.c, so none are stored.
"""

import json
import re
import tempfile
from pathlib import Path

import peft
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
PLAIN = SIZES | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = PLAIN | {"num_key_value_heads": 2, "head_dim": 8}
SLIDING = HEADS | {"sliding_window": 2}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 3}
LOCAL_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED |= {"moe_intermediate_size": 3, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = PLAIN | GROUPED | {"num_key_value_heads": 4, "q_lora_rank": 6, "kv_lora_rank": 5}
LATENT |= {"qk_nope_head_dim": 3, "qk_rope_head_dim": 4, "v_head_dim": 2}
LINEAR = HEADS | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "partial_rotary_factor": 0.5,
}
LINEAR |= {"linear_key_head_dim": 3, "linear_value_head_dim": 2, "linear_conv_kernel_dim": 3}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
LLAMA4 = HEADS | LOCAL_MOE | {"intermediate_size_mlp": 6, "attention_chunk_size": 2}
LLAMA4 |= {"no_rope_layers": [1, 0], "floor_scale": 2}
FALCON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 12,
    "num_attention_heads": 6,
    "num_hidden_layers": 2,
}
OPT = {key: value for key, value in PLAIN.items() if key != "intermediate_size"} | {"ffn_dim": 10}
UMT5 = {
    "vocab_size": VOCABULARY,
    "d_model": 6,
    "d_kv": 2,
    "d_ff": 5,
    "num_layers": 2,
    "num_heads": 2,
}
SHORT = {"original_max_position_embeddings": 4}
YARN = {
    "rope_scaling": SHORT
    | {"rope_type": "yarn", "factor": 4.0, "beta_fast": 0.5, "beta_slow": 0.01}
}
MSCALE = {"rope_scaling": YARN["rope_scaling"] | {"mscale": 0.7, "mscale_all_dim": 1.3}}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.1, "high_freq_factor": 0.5}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]}
LINEAR_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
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
    ("roberta", PLAIN | {"pad_token_id": 1}),
    ("modernbert", PLAIN | {"local_attention": 2, "hidden_size": 16, "global_rope_theta": 50.0}),
    ("modernbert", PLAIN | {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
    ("umt5", UMT5),
    ("llama", HEADS | LINEAR_ROPE | {"rope_theta": 30.0}),
    ("llama", HEADS | {"rope_theta": 30.0, "rope_scaling": SHORT | LLAMA3}),
    (
        "llama",
        HEADS | {"max_position_embeddings": 3, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ),
    ("qwen3", HEADS | YARN | {"rope_theta": 30.0}),
    (
        "qwen3",
        SLIDING | {"use_sliding_window": True, "max_window_layers": 1, "attention_bias": True},
    ),
    ("gemma2", SLIDING | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 1.5}),
    (
        "gemma3_text",
        SLIDING | LINEAR_ROPE | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 2},
    ),
    ("phi3", PLAIN | {"num_key_value_heads": 2, "sliding_window": 2}),
    (
        "phi3",
        HEADS | SHORT | {"hidden_size": 32, "rope_scaling": LONGROPE, "partial_rotary_factor": 0.5},
    ),
    ("olmo2", PLAIN | {"num_key_value_heads": 2}),
    ("granite", PLAIN | {"attention_multiplier": 0.3, "embedding_multiplier": 2.0}),
    ("granite", PLAIN | {"residual_multiplier": 0.4, "logits_scaling": 3.0, "mlp_bias": True}),
    ("smollm3", PLAIN | {"num_key_value_heads": 2, "no_rope_layer_interval": 2}),
    ("nemotron", HEADS),
    ("gpt_neox", PLAIN | {"num_attention_heads": 1, "rotary_pct": 0.5}),
    (
        "gpt_neox",
        PLAIN | {"rotary_pct": 1.0, "use_parallel_residual": False, "attention_bias": False},
    ),
    ("falcon", FALCON),
    ("falcon", FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    (
        "falcon",
        FALCON | {"multi_query": False, "parallel_attn": False, "alibi": True, "bias": True},
    ),
    ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 12, "n_head": 6, "n_layer": 2}),
    (
        "bloom",
        {"vocab_size": VOCABULARY, "n_embed": 8, "apply_residual_connection_post_layernorm": True},
    ),
    ("opt", OPT),
    ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 5}),
    ("qwen3_5_text", LINEAR),
    ("mixtral", SLIDING | LOCAL_MOE),
    ("mixtral", HEADS | LOCAL_MOE | BALANCED),
    ("qwen2_moe", HEADS | MOE | {"shared_expert_intermediate_size": 5}),
    ("qwen3_moe", HEADS | MOE | {"mlp_only_layers": [0]}),
    ("qwen3_moe", HEADS | MOE | BALANCED | {"norm_topk_prob": True}),
    ("qwen3_5_moe_text", LINEAR | MOE | BALANCED | {"shared_expert_intermediate_size": 5}),
    ("deepseek_v2", LATENT | {"q_lora_rank": None}),
    ("deepseek_v2", LATENT | MSCALE | {"topk_method": "group_limited_greedy"}),
    ("deepseek_v3", LATENT | MSCALE | {"n_shared_experts": 2}),
    ("deepseek_v3", LATENT | {"rope_interleave": False, "norm_topk_prob": False}),
    ("glm4_moe", HEADS | GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    ("gpt_oss", SLIDING | LOCAL_MOE),
    ("gpt_oss", SLIDING | LOCAL_MOE | BALANCED | YARN),
    ("llama4_text", LLAMA4),
    ("llama4_text", LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False}),
    ("llama", HEADS, {"rank": 2, "alpha": 5}),
    ("phi3", PLAIN | {"num_key_value_heads": 2}, {"rank": 3, "targets": ["qkv_proj", "down_proj"]}),
]


def packing(name, config):
    """sbp keeps each head's or unit's parts together: along which dimension, and their widths."""
    if "lora_A" in name:
        return None
    if "c_attn" in name:
        return -1, [config.n_embd // config.n_head] * 3
    if "Wqkv" in name:
        return 0, [config.hidden_size // config.num_attention_heads] * 3
    if "qkv_proj" in name:
        depth = config.hidden_size // config.num_attention_heads
        return 0, [config.num_attention_heads // config.num_key_value_heads * depth, depth, depth]
    if "in_proj_qkv" in name or "conv1d" in name:
        values = config.linear_num_value_heads // config.linear_num_key_heads
        return 0, [config.linear_key_head_dim] * 2 + [values * config.linear_value_head_dim]
    if "experts.gate_up_proj" in name:
        return {"gpt_oss": None, "llama4_text": (2, [1, 1])}.get(config.model_type, (1, [1, 1]))
    return (0, [1, 1]) if "gate_up_proj" in name or ".Wi." in name else None


def fill(name, parameter, config):
    i = torch.arange(parameter.numel(), dtype=torch.float64)
    values = 0.5 * torch.sin(0.37 * i * i + sum(name.encode()))
    values = values.view(parameter.shape)
    if packed := packing(name, config):
        dim, widths = packed
        parts = values.movedim(dim, 0).unflatten(0, (-1, sum(widths))).split(widths, 1)
        values = torch.cat([part.flatten(0, 1) for part in parts]).movedim(0, dim)
    parameter.data.copy_(values)


def indices(name, count, bound):
    return (torch.arange(count) ** 2 + sum(name.encode())) % bound


def loss_of(model):
    """A causal model's labels are shifted already."""
    model_type = model.config.model_type
    bounds = {"input_ids": VOCABULARY, "labels": VOCABULARY}
    bounds |= {"token_type_ids": 2} if model_type in ("bert", "albert", "roberta") else {}
    bounds |= {"decoder_input_ids": VOCABULARY} if model_type == "umt5" else {}
    inputs = {n: indices(n, SAMPLES * LENGTH, b).view(SAMPLES, LENGTH) for n, b in bounds.items()}
    labels = inputs.pop("labels")
    if model_type == "roberta":
        inputs["position_ids"] = torch.arange(LENGTH)[None] + 2
    result = model(**inputs, **({} if "bert" in model_type else {"use_cache": False}))
    logits = result.get("logits", result.get("prediction_logits"))
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    if model_type in ("bert", "albert"):
        loss += torch.nn.functional.cross_entropy(result[1], torch.ones(SAMPLES, dtype=torch.long))
    if result.get("aux_loss") is not None:
        loss += model.config.router_aux_loss_coef * result.aux_loss
    return loss.item()


def build(config):
    auto = {
        "bert": transformers.AutoModelForPreTraining,
        "albert": transformers.AutoModelForPreTraining,
        "roberta": transformers.AutoModelForMaskedLM,
        "modernbert": transformers.AutoModelForMaskedLM,
        "umt5": transformers.AutoModelForSeq2SeqLM,
    }.get(config.model_type, transformers.AutoModelForCausalLM)
    kernels = {"experts_implementation": "eager"}
    if getattr(config, "attn_logit_softcapping", None):  # PyTorch's kernel has no cap
        kernels["attn_implementation"] = "eager"
    model = auto.from_config(config, **kernels)
    if config.model_type == "umt5":  # as when a checkpoint is loaded, all of which have a head
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def describe(model_type, keys, lora=None):
    text = json.dumps({"model_type": model_type} | keys)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        config = transformers.AutoConfig.from_pretrained(folder)
    model = build(config)
    settings = f"model={text}" + (f"; train.target_length={LENGTH}" if model_type == "umt5" else "")
    if lora:
        settings += f"; train.lora={json.dumps(lora)}"
        adapters = peft.LoraConfig(
            r=lora["rank"],
            lora_alpha=lora.get("alpha", lora["rank"]),
            target_modules=lora.get("targets", "all-linear"),
        )
        model = peft.get_peft_model(model, adapters).base_model.model
    model = model.double().eval()
    parameters = {re.sub(r"\.(base_layer|default)", "", n): p for n, p in model.named_parameters()}
    buffers = {n: b for n, b in model.named_buffers() if n.endswith("correction_bias")}
    for name, tensor in (parameters | buffers).items():
        fill(name, tensor, config)
    return {
        "settings": settings,
        "loss": loss_of(model),
        "trainable": sum(p.numel() for p in parameters.values() if p.requires_grad),
        "shapes": {n: ",".join(map(str, p.shape)) for n, p in parameters.items()},
    }


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(describe(*model)) for model in MODELS)
    Path(__file__).with_name("expected.json").write_text(f"[\n{lines}\n]\n")

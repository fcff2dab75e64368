"""Write tiny causal models, a batch for each, and transformers' five steps on it in float64.

The sizes divide by few numbers, so that most shards are uneven. gpt-oss's routers send nearly every
token to the first two experts.
"""

import json
from pathlib import Path

import safetensors.torch
import torch
import transformers

SAMPLES, LENGTH, STEPS, MICRO_BATCHES = 12, 11, 5, 6
SIZES = {"vocab_size": 53, "hidden_size": 18, "num_hidden_layers": 4, "num_attention_heads": 6}
SIZES |= {"intermediate_size": 14, "max_position_embeddings": 16, "initializer_range": 0.2}
GROUPED = SIZES | {"num_key_value_heads": 3, "head_dim": 4}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 7}
MODELS = {
    "llama": GROUPED | {"pad_token_id": 3},
    "qwen3": GROUPED | {"tie_word_embeddings": True, "num_key_value_heads": 2},
    "gemma2": GROUPED
    | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}
    | {"query_pre_attn_scalar": 4},
    "gpt2": {"vocab_size": 53, "n_embd": 18, "n_head": 3, "n_layer": 4, "n_inner": 14}
    | {"n_positions": 16, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    | {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2},
    "mixtral": GROUPED | EXPERTS | {"num_local_experts": 5, "sliding_window": 6},
    "qwen3_moe": GROUPED
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 5}
    | {"mlp_only_layers": [1], "output_router_logits": True, "router_aux_loss_coef": 0.1},
    "deepseek_v3": SIZES
    | {"num_key_value_heads": 6, "q_lora_rank": 7, "kv_lora_rank": 5, "qk_nope_head_dim": 3}
    | {"qk_rope_head_dim": 4, "v_head_dim": 5, "first_k_dense_replace": 1, "n_routed_experts": 8}
    | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 5},
    "gpt_oss": GROUPED | EXPERTS | {"num_local_experts": 6, "sliding_window": 4},
}


def make_model(model_type, folder):
    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or name.endswith("_bias"):
            tensor += 0.1 * torch.randn_like(tensor)
        if name.endswith("router.bias"):
            tensor[:2] += 3
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def make_batch(folder):
    ids = torch.randint(53, (SAMPLES, LENGTH))
    lengths = torch.tensor([LENGTH - s % 4 for s in range(SAMPLES)])
    mask = torch.arange(LENGTH) < lengths[:, None]
    labels = ids.masked_fill(~mask | (torch.rand(ids.shape) < 0.1), -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    safetensors.torch.save_file(
        {k: v.char() for k, v in batch.items()}, folder / "batch.safetensors"
    )
    return batch


def train(folder, batch, micro_batches):
    """The balance loss is the mean of the micro-batches'."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    count = (batch["labels"][:, 1:] >= 0).sum()
    history = {"loss": [], "grad_norm": []}
    for _ in range(STEPS):
        loss = 0
        for ids, mask, labels in zip(
            *(t.chunk(micro_batches) for t in batch.values()), strict=True
        ):
            result = model(input_ids=ids, attention_mask=mask, use_cache=False)
            logits = result.logits[:, :-1].flatten(0, 1)
            loss += (
                torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
                / count
            )
            if result.get("aux_loss") is not None:
                loss += model.config.router_aux_loss_coef * result.aux_loss / micro_batches
        if micro_batches == 1:
            torch.testing.assert_close(model(**batch).loss.double(), loss, rtol=1e-6, atol=0)
        loss.backward()
        history["loss"].append(loss.item())
        history["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    return json.dumps(history) + "\n"


if __name__ == "__main__":
    for model_type in MODELS:
        torch.manual_seed(0)
        folder = Path(__file__).with_name(model_type)
        make_model(model_type, folder)
        batch = make_batch(folder)
        (folder / "expected.json").write_text(train(folder, batch, 1))
        (folder / "accumulated.json").write_text(train(folder, batch, MICRO_BATCHES))

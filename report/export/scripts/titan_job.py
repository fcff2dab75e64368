"""A job for torchtitan, which takes torchtitan's own flags:

    --hf_assets_path TOKENIZER_FOLDER --dataloader.dataset c4 --training.steps 1000

To start from Hugging Face's weights in that folder, add --checkpoint.enable and
--checkpoint.initial_load_in_hf. With this file on PYTHONPATH, `--module ITS_NAME --config job`
does the same in torchtitan's run_train.sh.
"""

import dataclasses
import importlib
import itertools
import math
import sys
from typing import Any

from torchtitan import train
from torchtitan.components import lora, loss, quantization
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
from torchtitan.models import common
from torchtitan.trainer import Trainer

MODEL: dict[str, Any] = {}
ROPE: dict[str, Any] = {}
EXPERTS: dict[str, Any] = {}
LORA: dict[str, Any] = {}
TRAINING: dict[str, Any] = {}
PARALLELISM: dict[str, Any] = {}
JOB: dict[str, Any] = {}

family = importlib.import_module(f"torchtitan.models.{MODEL['family']}")


def rope(kind: Any, depth: int) -> Any:
    return kind.Config(dim=depth, max_seq_len=TRAINING["seq_len"], **ROPE)


def sizes() -> dict[str, Any]:
    return {
        "n_layers": MODEL["layers"],
        "dim": MODEL["width"],
        "n_heads": MODEL["heads"],
        "attn_backend": "flex",
    }


def llama3_layers() -> Any:
    depth = MODEL["head_depth"]
    layers = family._build_llama3_layers(
        **sizes(),
        n_kv_heads=MODEL["key_value_heads"],
        hidden_dim=MODEL["feed_forward"],
        rope=rope(common.ComplexRoPE, depth),
    )
    for index, layer in enumerate(layers):  # its builder takes heads that fill the width
        layer.attention = common.config_utils.make_gqa_config(
            dim=MODEL["width"],
            n_heads=MODEL["heads"],
            n_kv_heads=MODEL["key_value_heads"],
            head_dim=depth,
            wqkv_param_init=family._LINEAR_INIT,
            wo_param_init=family._depth_init(index),
            inner_attention=layer.attention.inner_attention,
            rope=layer.attention.rope,
            fuse_qkv=not LORA,
        )
    return layers


def qwen3_layers() -> Any:
    shared = sizes() | {
        "n_kv_heads": MODEL["key_value_heads"],
        "head_dim": MODEL["head_depth"],
        "rope": rope(common.CosSinRoPE, MODEL["head_depth"]),
        "fuse_qkv": not LORA,
    }
    layers = family._build_qwen3_layers(**shared, hidden_dim=MODEL["feed_forward"])
    if EXPERTS:
        sparse = family._build_qwen3_moe_layers(
            **shared,
            moe_hidden_dim=EXPERTS["width"],
            num_experts=EXPERTS["count"],
            top_k=EXPERTS["top_k"],
            moe_comm_backend="standard",
        )
        for index in EXPERTS["layers"]:
            layers[index] = sparse[index]
            layers[index].moe.router.route_norm = EXPERTS["normalizes"]
    return layers


def deepseek_v3_layers() -> Any:
    experts = EXPERTS or {"layers": [], "count": 1, "top_k": 1, "width": 1, "shared_width": 1}
    has_groups = experts.get("groups", 0) > 1
    stretch = math.log(ROPE.get("rope_factor", 1))
    layers = family._build_dsv3_layers(
        **sizes(),
        n_dense_layers=MODEL["layers"] - len(experts["layers"]),
        q_lora_rank=MODEL["query_rank"],
        kv_lora_rank=MODEL["key_rank"],
        qk_nope_head_dim=MODEL["head_depth"] - MODEL["rope_depth"],
        qk_rope_head_dim=MODEL["rope_depth"],
        v_head_dim=MODEL["value_depth"],
        mscale=(math.sqrt(MODEL["score_gain"]) - 1) / (0.1 * stretch) if stretch > 0 else 1.0,
        dense_hidden_dim=MODEL["feed_forward"],
        moe_hidden_dim=experts["width"],
        num_experts=experts["count"],
        num_shared_experts=experts["shared_width"] // experts["width"],
        router_top_k=experts["top_k"],
        router_score_func=experts.get("score", "softmax"),
        router_num_expert_groups=experts["groups"] if has_groups else None,
        router_num_limited_groups=experts["top_groups"] if has_groups else None,
        router_route_scale=experts.get("scale", 1.0),
        router_route_norm=experts.get("normalizes", False),
        moe_comm_backend="standard",
        non_blocking_capacity_factor=None,
        rope=rope(common.ComplexRoPE, MODEL["rope_depth"]),
    )
    for index in experts["layers"]:
        if not experts["shared_width"]:
            layers[index].moe.shared_experts = None
    return layers


def gpt_oss_layers() -> Any:
    turning = rope(common.CosSinRoPE, MODEL["head_depth"])
    layers = family._build_gptoss_layers(
        dim=MODEL["width"],
        n_layers=MODEL["layers"],
        hidden_dim=EXPERTS["width"],
        num_experts=EXPERTS["count"],
        top_k=EXPERTS["top_k"],
        load_balance_coeff=1e-3,
        attn_backend="flex",
        moe_comm_backend="standard",
        rope=turning,
    )
    for index, layer in enumerate(layers):
        layer.moe.routed_experts.inner_experts.swiglu_limit = EXPERTS["limit"]
        layer.attention = family._make_gptoss_attn_config(
            dim=MODEL["width"],
            layer_id=index,
            attn_backend="flex",
            n_heads=MODEL["heads"],
            n_kv_heads=MODEL["key_value_heads"],
            head_dim=MODEL["head_depth"],
            sliding_window_size=MODEL["windows"][index] or None if "windows" in MODEL else None,
            rope=turning,
        )
    return layers


def gpt_oss_adapter(config: Any, path: str) -> Any:
    """torchtitan's own has other names than its experts' weights, and would leave them random."""
    adapter = family.GptOssStateDictAdapter(config, path)
    endings = {"mlp1_weight": "_EGD", "mlp1_bias": "_EG", "mlp2_weight": "_EDF", "mlp2_bias": "_ED"}
    for theirs, own in adapter.from_hf_map.items():
        adapter.from_hf_map[theirs] = own + endings.get(own.rpartition(".")[2], "")
    return adapter


def model() -> Any:
    """The family's own spec, with this model's sizes."""
    spec = family.model_registry("debugmodel", attn_backend="flex")
    width, vocabulary = MODEL["width"], MODEL["vocabulary"]
    head = dataclasses.replace(spec.model.lm_head, in_features=width, out_features=vocabulary)
    if hasattr(family, "_output_linear_init"):
        head.param_init = family._output_linear_init(width)
    config = dataclasses.replace(
        spec.model,
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=MODEL["tied"],
        tok_embeddings=common.Embedding.Config(
            num_embeddings=vocabulary,
            embedding_dim=width,
            param_init=head.param_init if MODEL["tied"] else family._EMBEDDING_INIT,
        ),
        norm=dataclasses.replace(spec.model.norm, normalized_shape=width),
        lm_head=head,
        layers=globals()[f"{MODEL['family']}_layers"](),
    )
    for name, norm, *_ in config.traverse(common.RMSNorm.Config):
        is_latent = "key_rank" in MODEL and name.endswith(("q_norm", "kv_norm"))
        norm.eps = 1e-6 if is_latent else MODEL["epsilon"]
    for converter in converters():
        config = converter.build().convert(config)

    def parallelize(part: Any, **options: Any) -> Any:
        part = spec.parallelize_fn(part, **options)
        for name, parameter in part.named_parameters():  # sharding has made all of them trainable
            parameter.requires_grad_(not LORA or "lora_" in name)
        return part

    if MODEL["family"] == "gpt_oss":
        spec = dataclasses.replace(spec, state_dict_adapter=gpt_oss_adapter)
    return dataclasses.replace(spec, flavor="planned", model=config, parallelize_fn=parallelize)


def converters() -> list[Any]:
    """fp8 needs torchao. The head and the routers stay in bf16."""
    found, compiled = [], {"model_compile_enabled": True}
    if JOB["fp8"] == "mxfp8":
        modules = ["attention", "feed_forward", "shared_experts"]
        found.append(quantization.MXFP8LinearConverter.Config(**compiled, fqns=modules))
    elif JOB["fp8"]:
        precise = ["lm_head", "router.gate"]
        found.append(quantization.Float8LinearConverter.Config(**compiled, filter_fqns=precise))
    if JOB["fp8"] and EXPERTS:
        grouped = "MXFP8" if JOB["fp8"] == "mxfp8" else "Float8"
        found.append(getattr(quantization, f"{grouped}GroupedExpertsConverter").Config(**compiled))
    if LORA:
        found.append(lora.LoRAConverter.Config(**LORA))
    return found


def modules_of_chunks() -> list[list[str]] | None:
    stops = list(itertools.accumulate(JOB["layers_of_chunks"], initial=0))
    chunks = [[f"layers.{i}" for i in range(*ends)] for ends in itertools.pairwise(stops)]
    chunks[0].insert(0, "tok_embeddings")
    chunks[-1] += ["norm", "lm_head"]
    return chunks if len(chunks) > 1 else None


def job() -> Any:
    criterion = loss.CrossEntropyLoss.Config(global_vocab_size=MODEL["vocabulary"])
    if JOB["loss_chunks"] > 1:
        criterion = loss.ChunkedLossWrapper.Config(num_chunks=JOB["loss_chunks"], loss_fn=criterion)
    policies = {"none": None, "selective": SelectiveAC.Config(), "full": FullAC.Config()}
    return Trainer.Config(
        model_spec=model(),
        loss=criterion,
        optimizer=default_adamw(lr=3e-4),
        dataloader=HuggingFaceTextDataLoader.Config(dataset="c4"),
        training=TrainingConfig(**TRAINING),
        parallelism=ParallelismConfig(
            **PARALLELISM, module_fqns_per_model_part=modules_of_chunks()
        ),
        activation_checkpoint=policies[JOB["checkpointing"]],
        compile=CompileConfig(
            enable=JOB["compile"], enable_async_tensor_parallel=JOB["async_tensor_parallel"]
        ),
    )


if __name__ == "__main__":
    sys.argv[1:1] = ["--module", "__main__", "--config", "job"]
    train.main()

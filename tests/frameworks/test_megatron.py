"""Gives exported flags to Megatron-LM's own parser, checks and model builder."""

import copy
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from unittest import mock

import megatron_on_cpu
import sbp
import torch
import transformers

DRAWS = int(os.environ.get("SBP_TEST_SEEDS", "4")) + 4  # for each precision and ZeRO stage
CONFIGS = Path(__file__).resolve().parents[2] / "configs"
LLAMA, MT5 = CONFIGS / "llama_8b_64xh100.yaml", CONFIGS / "mt5_2x4.yaml"
CLUSTER = {"cluster": {"device": "a100-40gb", "nodes": 2}, "train.global_batch": 64}
PIPELINE = {"mesh": "4x2", "strategy": "megatron", "sequence_parallel": True}
LONG = {"train": {"global_batch": 2, "sequence_length": 131072}}
CASES = [
    (LLAMA, {}),
    (LLAMA, {"parallel": PIPELINE | {"interleave": 1}}),
    (LLAMA, {"parallel": PIPELINE | {"interleave": 4}, "cluster.memory": "16GiB"}),
    (LLAMA, {"parallel": {"zero": 2, "recompute": "full"}}),
    (LLAMA, {"train.attention": "plain", "parallel.recompute": "selective"}),
    (LLAMA, LONG),
    (LLAMA, LONG | {"model.model_type": "mistral", "parallel.stages": 1}),
    (CONFIGS / "llama_405b_16k_h100.yaml", {}),
    (MT5, {"cluster.memory": "5500MiB"}),
    (MT5, {"parallel.strategy": "megatron"}),
    ({"model.model_type": "gpt2"}, CLUSTER | {"parallel": PIPELINE}),
    ({"model.model_type": "bert"}, CLUSTER | {"parallel": PIPELINE}),
    ({"model.model_type": "qwen2"}, CLUSTER),
]

STACK = dict(hidden_size=256, intermediate_size=512, num_attention_heads=8, num_hidden_layers=8)
FAMILIES = {
    "llama": STACK | {"num_key_value_heads": 4},
    "mistral": STACK | {"num_key_value_heads": 2, "sliding_window": 64},
    "qwen2": STACK | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt2": dict(n_embd=256, n_head=8, n_layer=8),
    "bert": STACK,
    "t5": dict(d_model=256, d_ff=512, num_layers=2),
}
GROUPED = STACK | {"num_key_value_heads": 4, "head_dim": 32}
ROUTED = dict(num_experts_per_tok=2, moe_intermediate_size=128)
QWEN_MOE = GROUPED | ROUTED | dict(num_experts=8)
LINEAR = dict(linear_num_key_heads=2, linear_num_value_heads=4)
DEEPSEEK = ROUTED | dict(n_routed_experts=8, first_k_dense_replace=1, n_group=1, topk_group=1)
LATENT = dict(
    q_lora_rank=32, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16
)
LATER_FAMILIES = {
    "qwen3": GROUPED,
    "qwen3_5": GROUPED | LINEAR,
    "smollm3": GROUPED,
    "nemotron": GROUPED,
    "mixtral": GROUPED,
    "qwen2_moe": QWEN_MOE | dict(shared_expert_intermediate_size=130, mlp_only_layers=[0]),
    "qwen3_moe": QWEN_MOE,
    "qwen3_5_moe": QWEN_MOE | LINEAR,
    "deepseek_v2": STACK | DEEPSEEK | LATENT,
    "deepseek_v3": STACK | DEEPSEEK | LATENT | {"num_key_value_heads": 8},
    "glm4_moe": GROUPED | DEEPSEEK,
    "gpt_oss": GROUPED | dict(num_local_experts=8),
}
OVERLAPS = {
    "tp": "--tp-comm-overlap",
    "grad": "--overlap-grad-reduce",
    "param": "--overlap-param-gather",
    "pp": "--no-overlap-p2p-communication",
    "ep": "--overlap-moe-expert-parallel-comm",
}


def draw_features(draw, family):
    """Degrees and software for a family, drawn again until they have a plan."""
    model = {"model_type": family, "vocab_size": 1024} | LATER_FAMILIES[family]
    has_experts = family not in ("qwen3", "qwen3_5", "smollm3", "nemotron")
    for _ in range(200):
        parallel = {"target": "megatron", "zero": draw.choice([0, 1, 1, 2, 3])}
        parallel |= {"tp": draw.choice([1, 2, 4]), "cp": draw.choice([1, 1, 2])}
        if has_experts:
            parallel |= {"ep": draw.choice([1, 2, 4]), "etp": draw.choice([1, 2])}
        parallel |= draw.choice([{}, {"dp_shard": 2}])
        parallel["stages"] = draw.choice([1, 2, 4])
        parallel["interleave"] = draw.choice([1, 2])
        parallel["recompute"] = draw.choice(["none", "selective", "full"])
        software = {"overlap": draw.sample(list(OVERLAPS), draw.randint(1, 5))}
        software["half_gradients"] = draw.random() < 0.5
        train = {"sequence_length": 512, "global_batch": 32, "accumulation": 4}
        train["precision"] = draw.choice(["bf16", "bf16", "fp16", "fp8", "fp8", "fp32"])
        cluster = {"device": draw.choice(["h100", "b200"]), "nodes": 2, "devices_per_node": 8}
        settings = {"model": model, "train": train, "cluster": cluster}
        settings |= {"parallel": parallel, "software": software}
        try:
            return settings, sbp.plan(settings)
        except sbp.Error as error:
            refusal = error
    raise AssertionError(f"no plan for {family}: {refusal}")


def draw_plan(draw, precision, zero):
    """Settings that have no plan are drawn again."""
    for _ in range(50):
        family = draw.choice(list(FAMILIES))
        parallel = {"target": "megatron", "zero": zero}
        parallel |= draw.choice(
            [
                {},
                {"strategy": "data"},
                {"stages": 2, "interleave": draw.choice([1, 2])},
                {"strategy": "megatron", "mesh": draw.choice(["1x2", "2x2", "4x2", "1x4"])},
                {"strategy": "megatron", "mesh": "2x2", "sequence_parallel": True},
            ]
        )
        parallel["recompute"] = draw.choice(["auto", "none", "selective", "full"])
        train = {"precision": precision, "sequence_length": 512}
        train["global_batch"] = draw.choice([1, 8, 32])
        train["attention"] = draw.choice(["fused", "plain"])
        cluster = {"device": "h100", "nodes": 1, "devices_per_node": draw.choice([2, 4, 8])}
        model = {"model_type": family, "vocab_size": 1024} | FAMILIES[family]
        settings = {"model": model, "train": train, "cluster": cluster, "parallel": parallel}
        try:
            return settings, sbp.plan(settings)
        except sbp.Error:
            continue
    raise AssertionError(f"no plan in {precision} with ZeRO {zero}")


class Megatron(unittest.TestCase):
    def setUp(self):
        self.enterContext(warnings.catch_warnings(action="ignore"))

    def check(self, plan):
        """Returns the flags, which Megatron-LM accepts and takes to mean the plan."""
        data, export = plan.data, plan.export("megatron-nearest")
        args, run = megatron_on_cpu.validate(export)
        config, zero = run.model.transformer, data["megatron"]["zero"]
        each = args.micro_batch_size * args.data_parallel_size
        self.assertEqual(each, data["tensors"]["input_ids"]["shape"][0])
        self.assertEqual(args.global_batch_size, each * plan.accumulation)
        self.assertEqual(config.pipeline_model_parallel_size, plan.stages)
        self.assertEqual(config.virtual_pipeline_model_parallel_size or 1, data["interleave"])
        self.assertEqual(config.num_query_groups, data["model"]["key_value_heads"])
        types = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
        own = types[data["model"]["precision"]]
        gradients = own if data["software"]["half_gradients"] else torch.float32
        self.assertEqual(config.params_dtype, own)
        self.assertEqual(run.ddp.use_megatron_fsdp, zero >= 2)
        if zero >= 2:
            self.assertEqual(run.ddp.megatron_fsdp_main_grads_dtype or own, gradients)
            self.assertEqual(run.ddp.megatron_fsdp_grad_comm_dtype or own, gradients)
        else:
            self.assertEqual(torch.float32 if run.ddp.grad_reduce_in_fp32 else own, gradients)
        self.check_features(data, args, run)
        if "rope" in data["model"]:
            self.assertEqual(config.init_model_with_meta_device, zero == 3)
        if export["script"] == "pretrain_gpt.py":
            self.assertFalse(args.create_attention_mask_in_dataloader)
        if plan.stages > 1:
            layout = config.pipeline_model_parallel_layout
            with mock.patch(
                "megatron.core.parallel_state.get_virtual_pipeline_model_parallel_world_size",
                lambda: 1,
            ):
                firsts = [
                    layout.get_layer_offset(vp_stage=c // plan.stages, pp_rank=c % plan.stages)
                    for c in range(1, plan.stages * data["interleave"])
                ]
            self.assertEqual(firsts, data["boundaries"])
        return {export["script"], *export["flags"]}

    def check_features(self, data, args, run):
        config, degrees = run.model.transformer, data["megatron"]
        self.assertEqual(config.tensor_model_parallel_size, degrees["tensor"])
        self.assertEqual(config.context_parallel_size, degrees["context"])
        if config.softmax_type == "learnable" and degrees["context"] > 1:
            self.assertEqual(args.cp_comm_type, ["a2a"])
        self.assertEqual(bool(config.fp8), data["model"].get("fp8", False))
        copies = run.ddp.num_distributed_optimizer_instances
        if degrees["zero"]:
            self.assertEqual(degrees["shard"] * copies, args.data_parallel_size)
        if config.num_moe_experts:
            self.assertEqual(config.expert_model_parallel_size, degrees["experts"])
            self.assertEqual(config.expert_tensor_parallel_size, degrees["expert_tensor"])
            # It checks these only as it makes its process groups and its layers.
            spread = degrees["experts"] * degrees["expert_tensor"] * data["stages"]
            self.assertEqual(args.world_size % (spread * copies), 0)
            self.assertEqual(
                (config.moe_shared_expert_intermediate_size or 0) % degrees["tensor"], 0
            )
            self.assertTrue(config.sequence_parallel or degrees["tensor"] == 1)
        overlaps = {
            "tp": config.tp_comm_overlap,
            "grad": run.ddp.overlap_grad_reduce,
            "param": run.ddp.overlap_param_gather,
            "pp": config.overlap_p2p_comm,
            "ep": config.overlap_moe_expert_parallel_comm,
        }
        asked = set(data["software"]["overlap"])
        self.assertLessEqual({kind for kind, is_on in overlaps.items() if is_on}, asked)
        self.assertEqual(overlaps["pp"], "pp" in asked and data["interleave"] > 1)

    def test_it_accepts_drawn_plans_of_experts_and_each_feature(self):
        draw, used = random.Random(1), set()
        for family in list(LATER_FAMILIES) * (DRAWS // 2 - 1):
            settings, plan = draw_features(draw, family)
            with self.subTest(settings):
                used |= self.check(plan)
        rare = {"tensorwise", "mxfp8", "--num-distributed-optimizer-instances", "moe_act"}
        self.assertLessEqual(rare | {"--grad-reduce-in-bf16", *OVERLAPS.values()}, used)

    def test_it_accepts_the_examples(self):
        used = set()
        for source, settings in CASES:
            with self.subTest(settings):
                used |= self.check(sbp.plan(source, settings | {"parallel.target": "megatron"}))
        rare = {"--context-parallel-size", "--cp-comm-type", "--add-qkv-bias", "optim_grads"}
        self.assertLessEqual(rare | {"block", "uniform", "selective"}, used)

    def test_it_accepts_drawn_plans_in_each_precision_and_zero_stage(self):
        draw, used = random.Random(1), set()
        for precision in "bf16", "fp16":
            for zero in [0, 1, 2, 3] * DRAWS:
                settings, plan = draw_plan(draw, precision, zero)
                with self.subTest(settings):
                    self.assertEqual(plan.data["megatron"]["zero"], zero)
                    used |= self.check(plan)
        rare = {"--sequence-parallel", "--pipeline-model-parallel-layout", "optim_grads_params"}
        self.assertLessEqual(rare | megatron_on_cpu.MODEL_CONFIGS.keys(), used)


SMALL = dict(vocab_size=101, hidden_size=64, intermediate_size=48, num_hidden_layers=3)
SMALL |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256)
GPT2 = dict(vocab_size=101, n_embd=32, n_head=4, n_layer=2, n_positions=64)
LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3 |= dict(original_max_position_embeddings=8192)
YARN = dict(type="yarn", factor=4.0, original_max_position_embeddings=64)
LENGTH = 48
FEW = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
SHARED = FEW | dict(shared_expert_intermediate_size=40)
GROUPS = dict(n_routed_experts=8, num_experts_per_tok=4, moe_intermediate_size=24)
GROUPS |= dict(first_k_dense_replace=1, n_group=4, topk_group=2, n_shared_experts=2)
MLA = GROUPS | LATENT | dict(num_key_value_heads=4)
LATENT_YARN = dict(type="yarn", factor=40.0, original_max_position_embeddings=4096)
LATENT_YARN |= dict(mscale=1.0, mscale_all_dim=0.7)
# Qwen3.5's linear attention needs Transformer Engine.
GATED = dict(head_dim=32, layer_types=["full_attention"] * 3)
OSS = dict(head_dim=16, num_local_experts=4, num_experts_per_tok=2, sliding_window=7)
SAME = [
    ("llama", {}),
    ("llama", dict(rope_theta=5e5, rope_scaling=LLAMA3, head_dim=32, rms_norm_eps=1e-3)),
    ("llama", dict(rope_parameters=LLAMA3 | {"rope_theta": 5e5}, rope_theta=7.0)),
    ("llama", dict(rope_scaling={"type": "linear", "factor": 4.0}, tie_word_embeddings=True)),
    ("llama", dict(rope_scaling={"rope_type": "dynamic", "factor": 2.0})),
    ("llama", dict(attention_bias=True, mlp_bias=True, rope_scaling=None)),
    ("mistral", {}),
    ("mistral", dict(sliding_window=5, rope_parameters={"rope_theta": 1e6})),
    ("qwen2", {}),
    ("qwen2", dict(use_sliding_window=True, sliding_window=7, max_window_layers=1)),
    ("qwen2", dict(rope_theta=1e6, rope_scaling=YARN)),
    ("qwen2", dict(rope_scaling=YARN | {"attention_factor": 1.5, "truncate": False})),
    ("qwen2", dict(rope_scaling=YARN | {"mscale": 2.0, "mscale_all_dim": 0.5})),
    ("qwen2", dict(rope_scaling=YARN | {"beta_fast": 2.0, "beta_slow": 0.25})),
    ("gpt2", {}),
    ("gpt2", dict(activation_function="gelu", tie_word_embeddings=False, n_inner=40)),
    ("qwen3", dict(head_dim=32)),
    ("qwen3_5_text", GATED),
    ("smollm3", dict(no_rope_layer_interval=2, pad_token_id=0)),
    ("nemotron", {}),
    ("mixtral", {}),
    ("qwen2_moe", SHARED | dict(mlp_only_layers=[1])),
    ("qwen3_moe", FEW),
    ("qwen3_moe", FEW | dict(norm_topk_prob=True, decoder_sparse_step=2)),
    ("qwen3_moe", FEW | dict(num_experts_per_tok=1)),
    ("qwen3_5_moe_text", SHARED | GATED),
    ("deepseek_v2", MLA | dict(routed_scaling_factor=2.0)),
    ("deepseek_v2", MLA | dict(topk_method="group_limited_greedy", num_experts_per_tok=2)),
    ("deepseek_v3", MLA),
    ("deepseek_v3", MLA | dict(rope_scaling=LATENT_YARN, rope_theta=5e4)),
    ("glm4_moe", GROUPS | dict(attention_bias=True, use_qk_norm=True, head_dim=32)),
    ("gpt_oss", OSS),
    ("gpt_oss", OSS | dict(swiglu_limit=1.0)),
]
OTHER = [
    ("llama", dict(rope_scaling={"type": "linear", "factor": 2.5})),
    ("llama", dict(rope_scaling=LLAMA3 | {"original_max_position_embeddings": 64})),
    ("llama", dict(rope_scaling={"type": "dynamic", "factor": 2.0}, max_position_embeddings=16)),
    ("llama", dict(hidden_act="gelu")),
    ("gpt2", dict(activation_function="relu")),
    ("mixtral", dict(num_experts_per_tok=1)),
    ("deepseek_v2", MLA | dict(topk_method="group_limited_greedy")),
    ("deepseek_v3", MLA | dict(rms_norm_eps=1e-2)),
    ("deepseek_v3", MLA | dict(norm_topk_prob=False)),
    ("deepseek_v3", MLA | dict(num_experts_per_tok=2)),
    ("deepseek_v3", MLA | dict(rope_scaling=LATENT_YARN | {"beta_fast": 4.0})),
]


def interleaved(parts, groups):
    """Megatron-LM stores the query, key and value rows of one group of heads together."""
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


# The modules of a layer in Megatron-LM, and those of transformers that each joins.
MODULES = [
    ("input_layernorm", "input_layernorm"),
    ("pre_mlp_layernorm", "post_attention_layernorm"),
    ("self_attention.linear_proj", "self_attn.o_proj"),
    ("self_attention.q_layernorm", "self_attn.q_norm"),
    ("self_attention.k_layernorm", "self_attn.k_norm"),
    ("self_attention.linear_q_down_proj", "self_attn.q_a_proj"),
    ("self_attention.q_layernorm", "self_attn.q_a_layernorm"),
    ("self_attention.linear_q_up_proj", "self_attn.q_b_proj"),
    ("self_attention.linear_kv_down_proj", "self_attn.kv_a_proj_with_mqa"),
    ("self_attention.kv_layernorm", "self_attn.kv_a_layernorm"),
    ("self_attention.linear_kv_up_proj", "self_attn.kv_b_proj"),
    ("mlp.linear_fc1", "mlp.gate_proj mlp.up_proj"),
    ("mlp.linear_fc2", "mlp.down_proj"),
    ("mlp.router", "mlp.gate"),
    ("mlp.router", "mlp.router"),
    ("mlp.shared_experts.linear_fc1", "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj"),
    ("mlp.shared_experts.linear_fc2", "mlp.shared_experts.down_proj"),
]
TENSORS = {
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
    "self_attention.core_attention.softmax_offset": "self_attn.sinks",
}


def weights_of_experts(theirs):
    """gpt-oss, which alone has biases, transposes its weights and alternates gates with units."""
    own, is_oss = {}, "mlp.experts.down_proj_bias" in theirs
    for name, module in ("linear_fc1", "gate_up_proj"), ("linear_fc2", "down_proj"):
        for kind, suffix in ("weight", ""), ("bias", "_bias"):
            for e, tensor in enumerate(theirs.get(f"mlp.experts.{module}{suffix}", [])):
                tensor = tensor.t() if is_oss else tensor
                if is_oss and module == "gate_up_proj":
                    tensor = torch.cat([tensor[::2], tensor[1::2]])
                own[f"mlp.experts.local_experts.{e}.{name}.{kind}"] = tensor
    return own


def weights_of_layer(layer, config):
    theirs = {
        k.replace("shared_expert.", "shared_experts."): v for k, v in layer.state_dict().items()
    }
    own = {name: theirs[other] for name, other in TENSORS.items() if other in theirs}
    for kind in "weight", "bias":
        for name, modules in MODULES:
            names = [f"{module}.{kind}" for module in modules.split()]
            if parts := [theirs[other] for other in names if other in theirs]:
                own[f"{name}.{kind}"] = torch.cat(parts)
        q, k, v = (theirs.get(f"self_attn.{part}_proj.{kind}") for part in "qkv")
        if k is not None:
            # Qwen3.5 follows each head's queries with its gates.
            heads = q.unflatten(0, (config.num_attention_heads, -1, layer.self_attn.head_dim))
            parts = [part.flatten(0, 1) for part in heads.unbind(1)] + [k, v]
            own[f"self_attention.linear_qkv.{kind}"] = interleaved(
                parts, config.num_key_value_heads
            )
    return own | weights_of_experts(theirs)


def weights_of_llama(model):
    own = {"embedding.word_embeddings.weight": model.model.embed_tokens.weight}
    for kind, tensor in model.model.norm.state_dict().items():
        own[f"decoder.final_layernorm.{kind}"] = tensor
    for i, layer in enumerate(model.model.layers):
        for name, tensor in weights_of_layer(layer, model.config).items():
            own[f"decoder.layers.{i}.{name}"] = tensor
    return own


def weights_of_gpt2(model):
    theirs = model.transformer.state_dict()
    own = {"embedding.word_embeddings.weight": theirs["wte.weight"]}
    own["embedding.position_embeddings.weight"] = theirs["wpe.weight"]
    for kind in "weight", "bias":
        own[f"decoder.final_layernorm.{kind}"] = theirs[f"ln_f.{kind}"]
        for i in range(model.config.n_layer):
            for name, module in {
                "input_layernorm": "ln_1",
                "self_attention.linear_qkv": "attn.c_attn",
                "self_attention.linear_proj": "attn.c_proj",
                "pre_mlp_layernorm": "ln_2",
                "mlp.linear_fc1": "mlp.c_fc",
                "mlp.linear_fc2": "mlp.c_proj",
            }.items():
                tensor = theirs[f"h.{i}.{module}.{kind}"].t()
                if module == "attn.c_attn":
                    tensor = interleaved(tensor.chunk(3), model.config.n_head)
                own[f"decoder.layers.{i}.{name}.{kind}"] = tensor
    return own


def plan_for(source):
    train = {"global_batch": 2, "sequence_length": LENGTH, "precision": "fp32"}
    cluster = {"device": "h100", "nodes": 1, "devices_per_node": 1}
    return sbp.plan(source, {"train": train, "cluster": cluster, "parallel.target": "megatron"})


class SameModel(unittest.TestCase):
    def setUp(self):
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.enterContext(megatron_on_cpu.one_rank())
        self.enterContext(torch.no_grad())

    def make(self, family, keys):
        """transformers' model, and plans of the keys as they were given and as it saves them."""
        keys = (GPT2 if family == "gpt2" else SMALL) | keys
        given = plan_for({"model": {"model_type": family} | keys})
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(keys))
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        for name, bias in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                bias.normal_(std=0.2)
        return model, given, plan_for(model)

    def build_like(self, model, export):
        """Megatron-LM's model, with the weights of transformers'."""
        built = megatron_on_cpu.build(export).eval()
        weights = (weights_of_gpt2 if model.config.model_type == "gpt2" else weights_of_llama)(
            model
        )
        if not model.config.tie_word_embeddings:
            weights["output_layer.weight"] = model.lm_head.weight
        held = dict(built.named_parameters())
        held |= {name: bias for name, bias in built.named_buffers() if name.endswith("expert_bias")}
        shapes = {name: parameter.shape for name, parameter in held.items()}
        self.assertEqual(shapes, {name: weight.shape for name, weight in weights.items()})
        for name, parameter in held.items():
            parameter.copy_(weights[name])
        return built

    def distance(self, model, export):
        """Between the logits of Megatron-LM's model and of transformers'."""
        built = self.build_like(model, export)
        ids = torch.randint(model.config.vocab_size, (2, LENGTH))
        expected = model(ids).logits
        logits = built(ids, torch.arange(LENGTH).expand(2, -1), attention_mask=None)
        return float((logits - expected).abs().max() / expected.abs().max())

    def test_it_builds_the_model_that_transformers_does(self):
        for family, keys in SAME:
            with self.subTest(family=family, **keys):
                model, given, saved = self.make(family, keys)
                export = given.export("megatron")
                self.assertEqual(export["warnings"], [])
                self.assertEqual(saved.export("megatron")["flags"], export["flags"])
                self.assertLess(self.distance(model, export), 2e-5)

    def test_what_is_refused_would_be_another_model(self):
        for family, keys in OTHER:
            with self.subTest(family=family, **keys):
                model, plan, _ = self.make(family, keys)
                with self.assertRaisesRegex(sbp.InputError, "another model"):
                    plan.export("megatron")
                self.assertGreater(self.distance(model, plan.export("megatron-nearest")), 1e-3)

    def test_the_balance_loss_weighs_as_much_as_in_transformers(self):
        """With even routers, for which it is the same to average layers first or last."""
        keys = dict(output_router_logits=True, router_aux_loss_coef=0.03, mlp_only_layers=[0])
        model, plan, _ = self.make("qwen3_moe", FEW | keys | dict(num_hidden_layers=4))
        for layer in model.model.layers[1:]:
            layer.mlp.gate.weight.zero_()
        ids = torch.randint(model.config.vocab_size, (2, LENGTH))
        expected = 0.03 * float(model(ids).aux_loss)
        built = self.build_like(model, plan.export("megatron")).train()
        scaler = megatron_on_cpu.moe_utils.MoEAuxLossAutoScaler
        with torch.enable_grad(), mock.patch.object(scaler, "apply", wraps=scaler.apply) as add:
            built(ids, torch.arange(LENGTH).expand(2, -1), attention_mask=None)
        losses = [call.args[1] for call in add.call_args_list]
        self.assertAlmostEqual(float(sum(losses)), expected, places=6)


class Diagnosis(unittest.TestCase):
    def test_each_fix_of_a_refused_size_passes_its_checks(self):
        model = dict(model_type="qwen3_moe", hidden_size=96, num_attention_heads=12, head_dim=8)
        model |= dict(num_key_value_heads=12, num_hidden_layers=6, vocab_size=1024)
        model |= dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=64)
        export = plan_for({"model": model}).export("megatron") | {"devices_per_node": 8}
        for flags, cause in (
            ("--tensor-model-parallel-size 8", "12 heads do not split 8 ways"),
            ("--tensor-model-parallel-size 4 --num-query-groups 6", "6 key-value heads"),
            ("--tensor-model-parallel-size 3", "8 devices do not split 3 ways"),
            ("--expert-model-parallel-size 4", "experts do not split"),
            ("--pipeline-model-parallel-size 4", "layers do not split"),
            ("--context-parallel-size 4 --seq-length 12", "12 positions"),
        ):
            flags += " --global-batch-size 64 --sequence-parallel --group-query-attention"
            with self.subTest(flags), warnings.catch_warnings(action="ignore"):
                with self.assertRaises((AssertionError, ValueError)) as refusal:
                    megatron_on_cpu.validate(export, flags)
                (finding,) = sbp.diagnose(refusal.exception)
                self.assertEqual(finding["framework"], "megatron")
                self.assertIn(cause, finding["cause"])
                self.assertTrue(finding["fixes"])
                for fix in finding["fix_details"]:
                    megatron_on_cpu.validate(export, f"{flags} {fix['code']}")


class Training(unittest.TestCase):
    def test_exports_train_on_two_ranks(self):
        model = SMALL | dict(vocab_size=64, num_hidden_layers=2, head_dim=16)
        dense, routed = model | {"model_type": "qwen3"}, model | FEW | {"model_type": "qwen3_moe"}
        jobs = [
            (dense, {"tp": 2, "sequence_parallel": False}, "--tensor-model-parallel-size"),
            (dense, {"stages": 2, "interleave": 1}, "--pipeline-model-parallel-size"),
            (routed, {"ep": 2}, "--expert-model-parallel-size"),
        ]
        exports = []
        for keys, parallel, degree in jobs:
            train = {
                "global_batch": 4,
                "accumulation": 2,
                "sequence_length": 16,
                "precision": "fp32",
            }
            cluster = {"device": "h100", "nodes": 1, "devices_per_node": 2}
            parallel = {"target": "megatron", "zero": 0, "recompute": "none"} | parallel
            settings = {"model": keys, "train": train, "cluster": cluster, "parallel": parallel}
            exports.append(sbp.plan(settings).export("megatron"))
            flags = exports[-1]["flags"]
            self.assertEqual(flags[flags.index(degree) + 1], "2")
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "exports.json").write_text(json.dumps(exports))
        command = [sys.executable, Path(__file__).with_name("megatron_on_ranks.py"), folder]
        ranks = []
        for rank in "01":
            names = os.environ | {"RANK": rank, "OMP_NUM_THREADS": "1"}
            ranks.append(self.enterContext(subprocess.Popen(command, env=names)))
            self.addCleanup(ranks[-1].kill)
        self.assertEqual([rank.wait(300) for rank in ranks], [0, 0])
        runs = json.loads((folder / "losses.json").read_text())
        for (*_, degree), losses in zip(jobs, runs, strict=True):
            with self.subTest(degree, losses=losses):
                self.assertAlmostEqual(losses[0], math.log(64), delta=0.1)
                self.assertTrue(all(0 < b < a for a, b in itertools.pairwise(losses)))
                self.assertLess(losses[-1], 0.8 * losses[0])

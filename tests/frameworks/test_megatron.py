"""Gives exported flags to Megatron-LM's own parser, checks and model builder."""

import copy
import os
import random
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
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}[data["model"]["precision"]]
        self.assertEqual(config.params_dtype, half)
        self.assertEqual(run.ddp.use_megatron_fsdp, zero >= 2)
        if zero >= 2:
            self.assertEqual(run.ddp.megatron_fsdp_main_grads_dtype, torch.float32)
            self.assertEqual(run.ddp.megatron_fsdp_grad_comm_dtype, half)
        else:
            self.assertTrue(run.ddp.grad_reduce_in_fp32)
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
]
OTHER = [
    ("llama", dict(rope_scaling={"type": "linear", "factor": 2.5})),
    ("llama", dict(rope_scaling=LLAMA3 | {"original_max_position_embeddings": 64})),
    ("llama", dict(rope_scaling={"type": "dynamic", "factor": 2.0}, max_position_embeddings=16)),
    ("llama", dict(hidden_act="gelu")),
    ("gpt2", dict(activation_function="relu")),
]


def interleaved(parts, groups):
    """Megatron-LM stores the query, key and value rows of one group of heads together."""
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def weights_of_llama(model):
    theirs, groups = model.state_dict(), model.config.num_key_value_heads
    own = {"embedding.word_embeddings.weight": theirs["model.embed_tokens.weight"]}
    own["decoder.final_layernorm.weight"] = theirs["model.norm.weight"]
    for i in range(model.config.num_hidden_layers):
        for kind in "weight", "bias":
            for name, modules in {
                "input_layernorm": ["input_layernorm"],
                "self_attention.linear_qkv": [f"self_attn.{part}_proj" for part in "qkv"],
                "self_attention.linear_proj": ["self_attn.o_proj"],
                "pre_mlp_layernorm": ["post_attention_layernorm"],
                "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
                "mlp.linear_fc2": ["mlp.down_proj"],
            }.items():
                parts = [theirs.get(f"model.layers.{i}.{module}.{kind}") for module in modules]
                if parts[0] is not None:
                    joined = interleaved(parts, groups if len(parts) == 3 else 1)
                    own[f"decoder.layers.{i}.{name}.{kind}"] = joined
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
        return model, given, plan_for(model)

    def distance(self, model, export):
        """Between the logits of Megatron-LM's model and of transformers', with the same weights."""
        built = megatron_on_cpu.build(export).eval()
        weights = (weights_of_gpt2 if model.config.model_type == "gpt2" else weights_of_llama)(
            model
        )
        if not model.config.tie_word_embeddings:
            weights["output_layer.weight"] = model.lm_head.weight
        shapes = {name: parameter.shape for name, parameter in built.named_parameters()}
        self.assertEqual(shapes, {name: weight.shape for name, weight in weights.items()})
        for name, parameter in built.named_parameters():
            parameter.copy_(weights[name])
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

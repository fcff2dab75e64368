"""Gives exported flags to Megatron-LM's own parser, checks and model config."""

import contextlib
import io
import os
import sys
import unittest
import warnings
from pathlib import Path
from unittest import mock

import sbp

with warnings.catch_warnings(action="ignore"):
    from megatron.training import arguments

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
LLAMA, MT5 = CONFIGS / "llama_8b_64xh100.yaml", CONFIGS / "mt5_2x4.yaml"
CLUSTER = {"cluster": {"device": "a100-40gb", "nodes": 2}, "train.global_batch": 64}
PIPELINE = {"mesh": "4x2", "strategy": "megatron", "sequence_parallel": True}
CASES = [
    (LLAMA, {}),
    (LLAMA, {"parallel": PIPELINE | {"interleave": 1}}),
    (LLAMA, {"parallel": PIPELINE | {"interleave": 4}, "cluster.memory": "16GiB"}),
    (LLAMA, {"parallel": {"zero": 2, "recompute": "full"}}),
    (LLAMA, {"train.attention": "plain", "parallel.recompute": "selective"}),
    (LLAMA, {"train": {"global_batch": 2, "sequence_length": 131072}}),
    (CONFIGS / "llama_405b_16k_h100.yaml", {}),
    (MT5, {"cluster.memory": "3500MiB"}),
    (MT5, {"parallel.strategy": "megatron"}),
    ({"model.model_type": "gpt2"}, CLUSTER | {"parallel": PIPELINE}),
    ({"model.model_type": "bert"}, CLUSTER | {"parallel": PIPELINE}),
    ({"model.model_type": "qwen2"}, CLUSTER),
]


def launch(export, devices):
    names = export["environment"] | {"WORLD_SIZE": str(devices), "RANK": "0"}
    words = [
        export["script"],
        *export["flags"],
        "--no-rope-fusion",
    ]  # which needs Transformer Engine
    with (
        mock.patch.dict(os.environ, names),
        mock.patch.object(sys, "argv", words),
        mock.patch.object(arguments, "get_device_arch_version", lambda: 9),  # it asks the GPU
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.parse_args()
        arguments.validate_args(args)
        return args, arguments.core_transformer_config_from_args(args)


class Megatron(unittest.TestCase):
    def test_it_accepts_the_flags_and_takes_them_to_mean_the_plan(self):
        warnings.simplefilter("ignore")
        used = set()
        for source, settings in CASES:
            with self.subTest(settings):
                plan = sbp.plan(source, settings | {"parallel.target": "megatron"})
                data, export = plan.data, plan.export("megatron")
                args, config = launch(export, export["nodes"] * export["devices_per_node"])
                used |= set(export["flags"])
                each = args.micro_batch_size * args.data_parallel_size
                self.assertEqual(each, data["tensors"]["input_ids"]["shape"][0])
                self.assertEqual(args.global_batch_size, each * plan.accumulation)
                self.assertEqual(config.pipeline_model_parallel_size, plan.stages)
                self.assertEqual(
                    config.virtual_pipeline_model_parallel_size or 1, data["interleave"]
                )
                self.assertEqual(config.num_query_groups, data["model"]["key_value_heads"])
                if plan.stages > 1:
                    layout = config.pipeline_model_parallel_layout
                    chunks = range(1, plan.stages * data["interleave"])
                    with mock.patch(
                        "megatron.core.parallel_state.get_virtual_pipeline_model_parallel_world_size",
                        lambda: 1,
                    ):
                        firsts = [
                            layout.get_layer_offset(
                                vp_stage=c // plan.stages, pp_rank=c % plan.stages
                            )
                            for c in chunks
                        ]
                    self.assertEqual(firsts, data["boundaries"])
        rare = {
            "--context-parallel-size",
            "block",
            "uniform",
            "selective",
            "optim_grads",
            "--add-qkv-bias",
        }
        self.assertLessEqual(rare, used)

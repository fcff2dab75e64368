"""Plans of PyTorch modules: beside those of the builders, and beside a step on fake tensors."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from unittest import mock

import sbp
import torch
import transformers

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "modules"))
import zoo  # noqa: E402

IS_SAMPLED = int(os.environ.get("SBP_TEST_STRIDE", "1")) > 1
CLUSTER = {
    "cluster": {"device": "h100", "nodes": 2, "devices_per_node": 8},
    "train.precision": "bf16",
}


def shallow(name, samples=2):
    """At its full width. Under CI's sampling it has 6 layers."""
    plain = transformers.AutoConfig.for_model

    def for_model(kind, **sizes):
        return plain(kind, **sizes | {"num_hidden_layers": 6} if IS_SAMPLED else sizes)

    with mock.patch.object(transformers.AutoConfig, "for_model", for_model):
        return zoo.on_meta(zoo.MODELS[name], samples)


class Modules(unittest.TestCase):
    def setUp(self):
        warnings.simplefilter("ignore", sbp.PlanWarning)

    def test_a_module_has_the_time_and_memory_of_its_builder(self):
        fixed = {"tp": 4, "stages": 2, "interleave": 1, "zero": 1, "recompute": "selective"}
        for name, more in (
            ("qwen3", {}),
            ("qwen3", {"parallel": fixed, "train.accumulation": 16}),
            ("gemma3", {"parallel": {"cp": 2, "tp": 1}, "software.context": "all_gather"}),
            ("mixtral", {"parallel.ep": 8, "cluster.nodes": 8}),
            ("deepseek_v3", {"cluster.nodes": 64, "parallel.ep": 32, "train.global_batch": 1024}),
        ):
            with self.subTest(name, **more):
                model, inputs = shallow(name)
                settings = CLUSTER | {"train.global_batch": 128} | more
                own = sbp.plan(model, settings, inputs=inputs)
                settings |= {"train.sequence_length": 4096, "parallel.target": "torch"}
                built = sbp.plan(model, settings)
                self.assertEqual(own.warnings, [])
                self.assertEqual(len(own.data["recompute"]), len(built.data["recompute"]))
                for key in "parameter_count", "active_parameter_count":
                    self.assertEqual(own.data[key], built.data[key])
                self.assertAlmostEqual(own.step_seconds / built.step_seconds, 1, delta=0.05)
                self.assertAlmostEqual(own.peak_bytes / built.peak_bytes, 1, delta=0.05)

    def test_models_without_a_builder_have_layers_and_roles_and_no_unknown_op(self):
        for name, layers, weight in (
            ("vit", 2, "vit.layers.1.mlp.fc2.weight"),
            ("whisper", 2, "model.decoder.layers.0.encoder_attn.out_proj.weight"),
            ("llava", 3, "model.language_model.layers.0.mlp.down_proj.weight"),
            ("dit", 2, "transformer_blocks.1.attn1.to_out.0.weight"),
        ):
            model, inputs = zoo.tiny(zoo.MODELS[name], samples=1)
            parallel = {"strategy": "megatron", "mesh": "2x2", "zero": 0}
            settings = {"cluster.device": "h100", "parallel": parallel}
            plan = sbp.plan(
                model, settings | {"train": {"global_batch": 24, "micro_batch": 3}}, inputs=inputs
            )
            self.assertEqual((plan.warnings, plan.accumulation), ([], 4), name)
            self.assertEqual(len(plan.data["recompute"]), layers, name)
            self.assertEqual(plan.parameters[weight]["layout"], "(B, S(1))", name)

    def test_a_step_on_fake_tensors_holds_and_sends_what_was_planned(self):
        fixed = {"stages": 1, "tp": 4, "zero": 1, "recompute": "full"}
        cases = [
            {"layers": 8 if IS_SAMPLED else 32, "samples": 8, "settings": {"parallel.stages": 1}},
            {"layers": 3, "samples": 8, "settings": {"parallel": fixed, "train.accumulation": 2}},
        ]
        command = [sys.executable, HERE / "modules/on_fake_ranks.py", *map(json.dumps, cases)]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        self.assertEqual(len(lines.splitlines()), len(cases))
        for found in map(json.loads, lines.splitlines()):
            print(found["scheme"], f"peak {found['peak'][0] / found['peak'][1] - 1:+.1%}")
            self.assertAlmostEqual(found["peak"][0] / found["peak"][1], 1, delta=0.05)
            (made, planned), (sent, meant) = found["calls"], found["sent"]
            for kind in made.keys() | planned.keys():
                self.assertAlmostEqual(sent.get(kind, 0), meant.get(kind, 0), delta=100, msg=kind)
                if kind != "all_reduce":  # buckets merge those, and each loss takes one
                    self.assertEqual(made[kind], planned[kind], kind)

    def test_the_example_fine_tunes_a_model_that_from_pretrained_loads(self):
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "text.txt")
            text.write_text("A tensor on a mesh is split, broadcast, or a partial sum.\n" * 20)
            name = "HuggingFaceTB/SmolLM2-135M"
            try:
                before = transformers.AutoModelForCausalLM.from_pretrained(
                    name, dtype=torch.float32
                )
            except OSError:
                self.skipTest(f"{name} cannot be downloaded")
            launch = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
            flags = [
                "--model",
                name,
                "--text",
                text,
                "--output",
                folder,
                "--length=32",
                "--steps=3",
            ]
            subprocess.run(
                [*launch, HERE.parents[1] / "examples/finetune.py", *flags],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            after = transformers.AutoModelForCausalLM.from_pretrained(folder)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            ids = torch.tensor([tokenizer(text.read_text())["input_ids"][:32]])
            with torch.no_grad():
                losses = [float(model(ids, labels=ids).loss) for model in (before, after)]
            self.assertLess(losses[1], losses[0] - 0.3)

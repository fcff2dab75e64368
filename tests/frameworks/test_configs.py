"""A config.json means to sbp what it means to transformers."""

import json
import os
import re
import tempfile
import unittest
import warnings
from pathlib import Path

import peft
import sbp
import torch
import transformers

SIZES = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "num_hidden_layers": 2,
}
MISTRAL = SIZES | {"model_type": "mistral"}
QWEN2 = SIZES | {"model_type": "qwen2", "sliding_window": 64}
SLIDING = QWEN2 | {"use_sliding_window": True}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = """llama mistral qwen2 qwen3 qwen3_5_text gemma2 gemma3_text phi3 olmo2 granite smollm3
    nemotron gpt_neox falcon bloom opt mixtral qwen2_moe qwen3_moe qwen3_5_moe_text deepseek_v2
    deepseek_v3 glm4_moe gpt_oss llama4_text roberta modernbert"""


class Configs(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(warnings.catch_warnings(action="ignore"))

    def plan(self, keys, length=8, more=None):
        (self.folder / "config.json").write_text(json.dumps(keys))
        settings = {"cluster.device": "cpu", "cluster.memory": "100TB", "parallel.mesh": 1}
        settings |= {"train.global_batch": 1, "train.sequence_length": length}
        return sbp.plan(self.folder, settings | (more or {})).data

    def model(self, keys, auto=transformers.AutoModelForCausalLM):
        (self.folder / "config.json").write_text(json.dumps(keys))
        config = transformers.AutoConfig.from_pretrained(self.folder)
        return auto.from_config(config, attn_implementation="eager").eval()

    def attention_seconds(self, keys, length):
        return [op["seconds"] for op in self.plan(keys, length)["ops"] if op["type"] == "attention"]

    def test_each_layer_is_priced_with_the_keys_that_its_last_query_sees(self):
        for keys, length in (
            (MISTRAL | {"num_hidden_layers": 1}, 4608),
            (MISTRAL | {"num_hidden_layers": 1, "sliding_window": None}, 4608),
            (MISTRAL | {"sliding_window": 64, "use_sliding_window": False}, 512),
            (MISTRAL | {"sliding_window": 64} | MIXED, 512),
            (SLIDING | {"model_type": "llama"}, 512),
            (QWEN2 | {"max_window_layers": 0}, 512),
            (SLIDING | {"num_hidden_layers": 30}, 512),
            (SLIDING | {"max_window_layers": 1}, 512),
            (SLIDING | {"max_window_layers": 1} | MIXED, 512),
            (SLIDING | {"max_window_layers": 0, "sliding_window": None}, 512),
        ):
            with torch.no_grad():
                ids = torch.zeros(1, length, dtype=torch.long)
                weights = self.model(keys)(ids, output_attentions=True).attentions
            windows = [int(layer[0, 0, -1].count_nonzero()) for layer in weights]
            seconds = {
                window: self.attention_seconds(MISTRAL | {"sliding_window": window}, length)[0]
                for window in {*windows, length}
            }
            self.assertEqual(len(set(seconds.values())), len(seconds))
            expected = [seconds[window] for window in windows]
            self.assertEqual(self.attention_seconds(keys, length), expected, keys)

    def test_parameter_counts(self):
        causal = transformers.AutoModelForCausalLM
        whole = transformers.AutoModelForPreTraining
        t5 = {"model_type": "t5", "vocab_size": 16, "d_model": 8, "d_ff": 12, "num_layers": 1}
        for keys, auto in (
            (QWEN2 | {"num_key_value_heads": None}, causal),
            (
                SIZES | {"model_type": "llama", "num_key_value_heads": None, "head_dim": None},
                causal,
            ),
            (MISTRAL | {"attention_bias": True, "mlp_bias": True, "eos_token_id": [1, 2]}, causal),
            (SIZES | {"model_type": "bert", "is_decoder": True}, whole),
            (SIZES | {"model_type": "bert", "architectures": ["BertModel"]}, whole),
            (t5 | {"architectures": ["T5EncoderModel"], "is_encoder_decoder": False}, whole),
            (t5 | {"num_decoder_layers": None, "eos_token_id": [1]}, whole),
        ):
            theirs = self.model(keys, auto).num_parameters()
            self.assertEqual(self.plan(keys)["parameter_count"], theirs, keys)

    def test_every_key_that_transformers_writes_is_accepted(self):
        for model_type in ("t5", "gpt2", "bert", "albert"):
            config = transformers.AutoConfig.for_model(model_type)
            written = json.loads(config.to_json_string(use_diff=False))
            counts = [
                self.plan(k)["parameter_count"] for k in (written, {"model_type": model_type})
            ]
            self.assertEqual(*counts)

    def on_meta(self, config):
        masked = "bert" in config.model_type
        auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return auto.from_config(config)

    def check_shapes(self, keys, config, **more):
        ours = {
            name: tuple(p["shape"]) for name, p in self.plan(keys, **more)["parameters"].items()
        }
        theirs = {name: tuple(p.shape) for name, p in self.on_meta(config).named_parameters()}
        self.assertEqual(ours, theirs)

    def test_each_familys_defaults_and_saved_keys_give_its_parameters(self):
        for model_type in FAMILIES.split():
            with self.subTest(model_type):
                keys = {"model_type": model_type, "num_hidden_layers": 6}
                keys |= {"num_experts_per_tok": 6} if model_type == "deepseek_v2" else {}
                keys |= {"num_key_value_heads": 8} if model_type == "nemotron" else {}
                config = transformers.AutoConfig.for_model(**keys)
                self.check_shapes(keys, config)
                self.check_shapes(json.loads(config.to_json_string(use_diff=False)), config)

    def test_public_configs_have_the_parameters_of_their_text_models(self):
        if "SBP_TEST_DATA" not in os.environ:
            self.skipTest("SBP_TEST_DATA is not set")
        checked = 0
        for path in sorted(Path(os.environ["SBP_TEST_DATA"], "hf-2026").glob("*.json")):
            keys = json.loads(path.read_text())
            if not {keys["model_type"], f"{keys['model_type']}_text"} & set(FAMILIES.split()):
                continue
            with self.subTest(path.stem):
                config = transformers.AutoConfig.from_pretrained(path).get_text_config()
                self.check_shapes(keys, config, more={"model.part": "text"})
                checked += 1
        self.assertGreaterEqual(checked, 30)

    def test_lora_trains_as_many_parameters_as_peft(self):
        for model_type, targets in (
            ("llama", "all-linear"),
            ("llama", ["q_proj", "lm_head"]),
            ("gpt2", "all-linear"),
            ("roberta", "all-linear"),
            ("modernbert", "all-linear"),
            ("gpt_neox", ["query_key_value"]),
            ("qwen3_5_text", "all-linear"),
            ("deepseek_v3", "all-linear"),
            ("qwen3_moe", "all-linear"),
            ("qwen3_moe", ["q_proj", "down_proj"]),
            ("gpt_oss", "all-linear"),
            ("llama4_text", "all-linear"),
        ):
            with self.subTest(model_type, targets=targets):
                config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4)
                adapters = peft.LoraConfig(r=8, target_modules=targets)
                with torch.device("meta"):
                    model = peft.get_peft_model(self.on_meta(config), adapters)
                lora = {"train.lora": {"rank": 8, "targets": targets}}
                plan = self.plan(json.loads(config.to_json_string()), more=lora)
                counts = plan["trainable_parameter_count"], plan["parameter_count"]
                self.assertEqual(counts, model.get_nb_trainable_parameters())
                if not any(".experts." in name for name in plan["parameters"]):
                    ours = {name: tuple(p["shape"]) for name, p in plan["parameters"].items()}
                    theirs = {
                        re.sub(r"^base_model\.model\.|\.base_layer|\.default", "", name): p.shape
                        for name, p in model.named_parameters()
                    }
                    self.assertEqual(ours, theirs)

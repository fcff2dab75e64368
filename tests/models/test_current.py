"""Public configs of current models, against the counts of transformers."""

import csv
import json

from tests.support.command import CommandTest

UNBUILT = {"bart", "gemma4", "glm_moe_dsa", "nemotron_h", "vit", "whisper"}
# transformers' counts of these classes, where the public table has another's.
OTHER_CLASS = {
    "bert-base-uncased": 110_106_428,
    "llama-4-scout": 107_769_861_120,
    "qwen2.5-vl-7b": 7_615_616_512,
    "qwen3-vl-8b": 8_190_735_360,
    "qwen3.5-27b": 26_895_998_464,
    "qwen3.5-35b-a3b": 34_660_610_688,
}
TEXT = "--set=model.part=text"


class Current(CommandTest):
    def config(self, name):
        return self.public_data(f"hf-2026/{name}.json")

    def test_counts_are_exact_and_each_refusal_has_a_way_forward(self):
        for row in csv.DictReader(
            self.public_data("hf-2026/expected.csv").read_text().splitlines()
        ):
            path = self.config(row["name"])
            if row["model_type"] in UNBUILT:
                self.assertIn("export the model", self.sbp("inspect", path, status=2).stderr)
                continue
            if "vision_config" in json.loads(path.read_text()):
                self.assertIn("model.part: text", self.sbp("inspect", path, status=2).stderr)
            found = self.json("inspect", path, TEXT)
            idle = int(row["total"]) - int(row["active"] or row["total"])
            count = OTHER_CLASS.get(row["name"], int(row["total"]))
            self.assertEqual(found["parameter_count"], count, row["name"])
            self.assertEqual(found["active_parameter_count"], count - idle, row["name"])

    def plan(self, name, nodes, *keys):
        cluster = f"cluster={{device: h100, nodes: {nodes}, devices_per_node: 8}}"
        plan = self.json("plan", self.config(name), *(f"--set={key}" for key in (cluster, *keys)))
        self.assertLessEqual(plan["peak_bytes"], plan["limit_bytes"])
        return plan

    def test_lora_fits_70b_on_a_node_with_the_count_of_peft(self):
        plan = self.plan("llama-3.1-70b", 1, "train.lora.rank=16", "parallel={stages: 1, cp: 1}")
        self.assertEqual(plan["trainable_parameter_count"], 207_093_760)

    def test_a_million_tokens_fit(self):
        keys = "train={global_batch: 2, sequence_length: 1048576}", "parallel.stages=1"
        self.assertGreaterEqual(self.plan("llama-3.1-8b", 32, *keys)["degrees"]["cp"], 32)

    def test_deepseeks_own_layout_fits(self):
        scheme = "parallel={tp: 1, cp: 1, ep: 64, stages: 16, zero: 1}"
        plan = self.plan(
            "deepseek-v3", 256, "cluster.device=h800", "train.global_batch=15360", scheme
        )
        self.assertEqual(plan["degrees"]["dp"], 128)

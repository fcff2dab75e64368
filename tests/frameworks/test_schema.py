import json
import unittest
from pathlib import Path

import jsonschema
import sbp
import yaml

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
SCHEMA = json.loads((CONFIGS / "config.schema.json").read_text())


class Schema(unittest.TestCase):
    def test_the_examples_are_valid(self):
        jsonschema.Draft7Validator.check_schema(SCHEMA)
        self.assertGreater(len(paths := list(CONFIGS.glob("*.yaml"))), 3)
        for path in paths:
            jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)

    def test_it_judges_a_value_as_sbp_does(self):
        for text, is_valid in (
            ("train: {precision: BF16, global_batch: '1_024', accumulation: Auto}", True),
            ("train.optimizer.lr: 1e-5", True),
            ("cluster: {device: {link_bandwidth: 20GB/s}, memory: 12GiB}", True),
            ("parallel: {mesh: 4x2, zero: 2, recompute: auto, target: megatron}", True),
            ("trian: {}", False),
            ("train: {global_bach: 3}", False),
            ("train: {precision: fp4}", False),
            ("train: {global_batch: many}", False),
            ("parallel: {zero: 4}", False),
            ("cluster: {device: {speed: 3}}", False),
            ("cluster: {levels: [{size: 2}]}", False),
        ):
            config = yaml.safe_load(text)
            self.assertEqual(jsonschema.Draft7Validator(SCHEMA).is_valid(config), is_valid, text)
            if is_valid:
                sbp.plan(CONFIGS / "mt5_2x4.yaml", config)
            else:
                self.assertRaises(sbp.InputError, sbp.plan, CONFIGS / "mt5_2x4.yaml", config)

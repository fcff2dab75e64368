from tests.support.small import EXPERTS, SmallModelTest, collectives, degrees

PLAIN = degrees(zero=0, recompute="none") | {"train.accumulation": 2}


class Finetuning(SmallModelTest):
    def test_lora_has_state_only_for_its_adapters_and_no_gradient_of_the_weights(self):
        full = self.plan(PLAIN)
        lora = self.plan(PLAIN | {"train.lora": {"rank": 8, "targets": ["q_proj", "v_proj"]}})
        adapters = 4 * 8 * ((1024 + 1024) + (1024 + 512))
        self.assertEqual(lora["trainable_parameter_count"], adapters)
        self.assertEqual(lora["parameter_count"], full["parameter_count"] + adapters)
        self.assertAlmostEqual(lora["memory"]["optimizer"], 12 * adapters, delta=1024)
        self.assertEqual(collectives(lora, "up_proj.weight"), set())
        before, after = (
            next(op["seconds"] for op in plan["ops"] if op["name"].endswith("2.mlp.up_proj"))
            for plan in (full, lora)
        )
        self.assertAlmostEqual(after / before, 2 / 3, delta=0.05)

    def test_frozen_weights_are_sharded_too(self):
        keys = {"train.lora.rank": 8, "train.accumulation": 1}
        whole, split = (self.plan(keys | degrees(zero=z, dp_shard=n)) for z, n in ((0, 1), (3, 8)))
        self.assertAlmostEqual(
            whole["memory"]["weights"] / split["memory"]["weights"], 8, delta=0.1
        )
        self.assertEqual(collectives(split, "up_proj.weight"), {"all_gather"})

    def test_only_what_other_gradients_need_is_saved(self):
        def held(frozen, name):
            tensors = self.plan(PLAIN | ({"train.frozen": frozen} if frozen else {}))["tensors"]
            return tensors[f"model.layers.{name}"]["held_bytes"]

        self.assertGreater(held([], "1.mlp.gate"), 0)
        self.assertEqual(held(["*.down_proj"], "1.mlp.gate"), 0)
        self.assertGreater(held(["*.down_proj"], "1.mlp.up_proj"), 0)
        self.assertGreater(held(["model.layers.0"], "0.mlp.up_proj"), 0)
        self.assertEqual(held(["model.embed_tokens", "model.layers.0"], "0.mlp.up_proj"), 0)

    def test_the_targets_that_are_offered_include_the_experts(self):
        self.model = EXPERTS
        said = self.refusal({"train.lora": {"rank": 8, "targets": ["up_proj"]}})
        self.assertRegex(said, "its layers have q_proj, .*w1, w3, w2")

    def test_mistakes_are_refused_with_what_would_work(self):
        for keys, words in (
            ({"train.lora": {"targets": ["q_proj"]}}, "set train.lora.rank"),
            ({"train.lora": {"r": 8}}, "did you mean train.lora.rank"),
            ({"train.lora": {"rank": 8, "targets": ["query"]}}, "its layers have q_proj, k_proj"),
            ({"train.lora": {"rank": 8, "targets": ["embed_tokens"]}}, "is no linear module"),
            ({"train.frozen": ["embed_tokens"]}, "matches no parameter"),
            ({"train.frozen": ["*"]}, "leaves no parameter to train"),
        ):
            self.assertIn(words, self.refusal(keys))

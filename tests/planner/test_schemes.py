"""Plans in their users' terms: degrees, the micro-batch, long context and the rates."""

import json

from tests.support.small import SmallModelTest, collectives, degrees, op_seconds

ONE = {"dp": 1, "dp_shard": 1, "tp": 1, "cp": 1, "ep": 1, "etp": 1, "pp": 1}
LONG = {"train.global_batch": 1, "train.sequence_length": 65536}


class Degrees(SmallModelTest):
    def test_given_degrees_are_kept_and_data_parallelism_takes_the_rest(self):
        for given, expected, text in (
            (degrees(zero=0), {"dp": 8}, "DP 8, micro-batch 2"),
            (degrees(zero=3, dp_shard=8), {"dp": 8, "dp_shard": 8}, "FSDP 8, micro-batch 2"),
            (degrees(zero=3, dp_shard=4), {"dp": 8, "dp_shard": 4}, "FSDP 4 x DP 2, micro-batch 2"),
            (
                degrees(tp=2, stages=2, zero=1, sequence_parallel=True),
                {"dp": 2, "dp_shard": 2, "tp": 2, "pp": 2},
                "DP 2 x TP 2 with SP x PP 2, ZeRO 1, micro-batch 2",
            ),
            (
                degrees(cp=4, zero=0, recompute="full") | {"software.context": "ring"},
                {"dp": 2, "cp": 4},
                "DP 2 x CP 4 (ring), micro-batch 2, 4 layers checkpointed",
            ),
        ):
            keys = given | {"train.micro_batch": 2}
            plan = self.plan(keys)
            self.assertEqual((plan["degrees"], plan["micro_batch"]), (ONE | expected, 2))
            self.assertEqual(plan["accumulation"] * 2 * expected["dp"], 16)
            self.assertEqual(self.run_plan(keys).stdout.splitlines()[1], text)

    def test_hsdp_holds_twice_the_weights_of_fsdp(self):
        whole, half = (self.plan(degrees(zero=3, dp_shard=n))["memory"]["weights"] for n in (8, 4))
        self.assertAlmostEqual(half / whole, 2, delta=0.01)

    def test_degrees_that_are_left_out_are_searched(self):
        plan = self.plan({"parallel.tp": 2})
        self.assertEqual(plan["degrees"]["tp"], 2)
        for other in degrees(tp=2), degrees(tp=2, cp=2), degrees(tp=2, stages=2):
            self.assertLessEqual(plan["step_seconds"], self.plan(other)["step_seconds"])

    def test_a_micro_batch_alone_leaves_the_layouts_open(self):
        plan = self.plan({"train.micro_batch": 1})
        self.assertEqual(plan["micro_batch"], 1)
        self.assertEqual(plan["degrees"]["dp"] * plan["accumulation"], 16)

    def test_a_plan_that_was_searched_or_pinned_is_read_back_as_its_scheme(self):
        baseline = {"parallel.strategy": "megatron", "parallel.mesh": "4x2", "parallel.zero": 0}
        plan = self.plan(baseline)
        self.assertEqual(plan["degrees"], ONE | {"dp": 4, "tp": 2})
        self.assertEqual(plan["scheme"]["departures"], [])
        whole_head = {"lm_head.weight": "B,B", "lm_head": "S0,S0"}
        departures = self.plan(baseline | {"parallel.pins": whole_head})["scheme"]["departures"]
        self.assertEqual(departures[0], "lm_head splits samples on axis 1, not heads or units")
        drawn = self.plan({"parallel.strategy": "random", "parallel.mesh": "4x2"})
        self.assertIsNone(drawn["degrees"])

    def test_gathers_in_two_steps_are_a_departure(self):
        for layout, count in ("S0,S0", 0), ("S1,S0", 1):
            keys = {"parallel.mesh": "2x4", "parallel.strategy": "fsdp"}
            plan = self.plan(keys | {"parallel.pins": {"*_proj.weight": layout}})
            self.assertEqual(sum("axis by axis" in d for d in plan["scheme"]["departures"]), count)

    def test_uneven_samples_are_a_departure(self):
        plan = self.plan(degrees() | {"train.global_batch": 12, "train.accumulation": 1})
        self.assertIn("4 of the 8 replicas get 1", plan["scheme"]["departures"][0])

    def test_degrees_size_a_cluster_that_is_not_given(self):
        plan = self.plan(
            {"cluster": {"nodes": None, "devices_per_node": None}} | degrees(tp=4, cp=4)
        )
        self.assertEqual(plan["cluster"], {"device": "h100", "nodes": 2, "devices_per_node": 8})

    def test_an_alternative_is_planned_again_within_the_degrees(self):
        config = {"model": self.model, "cluster": {"device": "h100", "nodes": 1}, "parallel.tp": 4}
        name = "model.layers.0.input_layernorm.weight"
        found = self.json("explain", "-", name, input=json.dumps(config))
        steps = [other["step_seconds"] for other in found["candidates"]]
        self.assertGreater(min(steps), 0.99 * steps[0])

    def test_degrees_that_cannot_work_are_refused_by_their_cause(self):
        for keys, words in (
            ({"parallel.tp": 3}, "tp is 3, which does not divide the 8 devices"),
            (
                degrees(tp=4, cp=4),
                "is 16, which does not divide the 8 devices of the cluster; make that product",
            ),
            ({"parallel.ep": 2}, "the model has no experts"),
            (degrees(dp_shard=4, zero=0), "ZeRO 0 shards nothing"),
            ({"train.micro_batch": 3}, "use 1, 2, 4, 8 or 16"),
            (
                degrees() | {"train.micro_batch": 4},
                "change train.micro_batch or train.global_batch",
            ),
        ):
            self.assertIn(words, self.refusal(keys))

    def test_a_degree_that_leaves_no_plan_is_named_with_its_fix(self):
        for keys, culprit in (
            (degrees(tp=8), "tp"),
            (degrees(dp_shard=1) | {"cluster.memory": "6GiB"}, "dp_shard"),
        ):
            self.assertIn(f"--set parallel.{culprit}=auto", self.refusal(keys, status=1))

    def test_a_degree_is_refused_in_terms_of_degrees(self):
        falcon = {"model_type": "falcon", "hidden_size": 1024, "num_attention_heads": 8}
        for model, words in (
            (falcon, "too few heads to split over 8 devices; use a degree of 1"),
            (self.model, "4 heads do not split over 8 devices; use 2 or 4"),
        ):
            self.model = model
            said = self.refusal(degrees(tp=8), status=1)
            self.assertIn(words, said)
            self.assertIn("the scheme uses mesh axis", said)
            self.assertNotRegex(said, "strategy auto|megatron")

    def test_baselines_that_are_one_plan_appear_once(self):
        keys = {"parallel.zero": 3}
        self.assertEqual(self.plan(keys)["hand_plans"]["fsdp"]["same_as"], "data")
        report = self.run_plan(keys).stdout
        self.assertIn("\n  data, fsdp ", report)
        self.assertNotIn("\n  fsdp ", report)


class LongContext(SmallModelTest):
    def way(self, name):
        return self.plan(LONG | degrees(cp=4, tp=2) | {"software.context": name})

    def test_a_ring_hides_and_does_not_hold_what_an_all_gather_does(self):
        ring, gathered = self.way("ring"), self.way("all_gather")
        self.assertEqual(ring["scheme"]["context"], "ring")
        self.assertLess(ring["communication_seconds"], gathered["communication_seconds"])
        self.assertGreater(ring["hidden_seconds"], gathered["hidden_seconds"])
        self.assertEqual(op_seconds(ring, "attention"), op_seconds(gathered, "attention"))

    def test_an_all_to_all_gives_attention_whole_sequences_of_some_heads(self):
        plan = self.plan(LONG | degrees(cp=4, stages=2) | {"software.context": "all_to_all"})
        attention = next(op for op in plan["ops"] if op["type"] == "attention")
        self.assertEqual({i["layout"] for i in attention["inputs"][:3]}, {"(S(2))"})
        self.assertEqual(collectives(plan, "q_proj.rotary"), {"all_to_all"})
        self.assertEqual(plan["scheme"]["context"], "all_to_all")

    def test_linear_attention_is_limited_by_its_own_heads(self):
        keys = {"model.model_type": "qwen3_5", "model.linear_num_key_heads": 4}
        keys |= {"model.num_key_value_heads": 2} | degrees(tp=2, cp=4)
        self.assertIn("over 8 devices; use 2 or 4", self.refusal(keys, status=1))

    def test_linear_attention_is_split_by_heads_and_grows_with_the_length_alone(self):
        model = {"model.model_type": "qwen3_5", "model.num_key_value_heads": 2}
        short, long = (
            self.plan(model | degrees(cp=8) | LONG | {"train.sequence_length": n})
            for n in (65536, 131072)
        )
        delta = next(op for op in long["ops"] if op["type"] == "gated_delta")
        self.assertEqual(delta["outputs"][0]["layout"], "(S(2))")
        for kind, growth in ("gated_delta", 2), ("attention", 4):
            self.assertAlmostEqual(
                op_seconds(long, kind) / op_seconds(short, kind), growth, delta=0.1
            )


class Rates(SmallModelTest):
    def test_tokens_mfu_days_and_cost_follow_from_the_step(self):
        keys = {"train.tokens": "2T", "cluster.price": 3, "parallel.recompute": "full"}
        plan = self.plan(keys)
        rate = 16 * 2048 / plan["step_seconds"]
        weights = 4 * (1024 * 1024 * 3 + 1024 * 4096 * 3) + 1024 * 4096
        flops = 6 * weights + 4 * 6 * 1024 * 2048  # a token's; a causal mask halves attention
        hours = 2e12 / rate / 3600
        for key, expected, share in (
            ("tokens_per_second", rate, 1e-6),
            ("mfu", flops * rate / (8 * 989e12), 0.01),
            ("days", hours / 24, 1e-6),
            ("gpu_hours", 8 * hours, 1e-6),
            ("cost", 24 * hours, 1e-6),
        ):
            self.assertAlmostEqual(plan[key] / expected, 1, delta=share, msg=key)
        self.assertRegex(self.run_plan(keys).stdout, "tokens/s.* MFU .*\nRun .* days .* GPU-hours")
        self.assertIsNone(self.plan({})["days"])

from tests.support.small import EXPERTS, SmallModelTest, collectives, degrees, op_seconds

BALANCED = {"train.expert_imbalance": 1, "train.accumulation": 1, "parallel.zero": 0}
WEIGHTS = "model.layers.0.mlp.experts.gate_up_proj"
ROWS = "model.layers.0.mlp.experts.dispatch"


class Experts(SmallModelTest):
    model = EXPERTS

    def test_only_the_chosen_rows_travel_and_by_all_to_all(self):
        plan = self.plan(degrees(ep=8, etp=1) | BALANCED)
        self.assertEqual(plan["parameters"][WEIGHTS]["layout"], "(S(0))")
        (step,) = next(r for r in plan["reshards"] if r["tensor"] == ROWS)["steps"]
        rows = 2 * 2048 * 2  # a device's samples, their positions, and each one's experts
        self.assertEqual((step["collective"], step["bytes"]), ("all_to_all", rows * 2048 * 7 // 8))

    def test_experts_cost_what_a_dense_layer_of_the_chosen_units_does(self):
        sparse = self.plan(degrees(ep=8, etp=1) | BALANCED)
        self.model = {k: v for k, v in EXPERTS.items() if "experts" not in k}
        dense = self.plan(
            {"model.model_type": "llama", "model.intermediate_size": 8192, "train.accumulation": 1}
            | degrees()
        )
        mlp = sum(
            o["seconds"] for o in dense["ops"] if o["type"] == "linear" and "mlp" in o["name"]
        )
        self.assertAlmostEqual(op_seconds(sparse, "expert_linear") / mlp, 1, delta=0.07)
        self.assertEqual(sparse["active_parameter_count"], dense["parameter_count"] + 4 * 8 * 1024)

    def test_the_imbalance_is_paid_only_where_experts_are_split(self):
        for ep, growth in (8, 1.5), (1, 1):
            even, skewed = (
                self.plan(degrees(ep=ep, etp=1) | BALANCED | {"train.expert_imbalance": x})
                for x in (1, 1.5)
            )
            ratio = op_seconds(skewed, "expert_linear") / op_seconds(even, "expert_linear")
            self.assertAlmostEqual(ratio, growth, delta=0.03)
            self.assertEqual(skewed["peak_bytes"] > even["peak_bytes"], ep > 1)
        self.assertIn("1.1 times the mean", " ".join(self.run_plan(degrees(ep=8)).stdout.split()))

    def test_attention_uses_the_mesh_otherwise_than_the_experts(self):
        plan = self.plan(degrees(tp=4, ep=4, etp=2) | BALANCED)
        self.assertEqual(plan["mesh"], [2, 2, 2])
        layouts = {name: p["layout"] for name, p in plan["parameters"].items()}
        self.assertEqual(layouts["model.layers.0.self_attn.q_proj.weight"], "(B, S(0), S(0))")
        self.assertEqual(layouts[WEIGHTS], "(S(0), S(0), S(1))")
        self.assertIn("DP 2 x TP 4 with SP, EP 4 x ETP 2", plan["scheme"]["text"])

    def test_the_search_moves_tokens_where_weights_are_larger_and_beats_each_scheme(self):
        keys = {"model.num_local_experts": 64, "train.global_batch": 8, "parallel.headroom": 0}
        plan = self.plan(keys)
        self.assertGreater(plan["degrees"]["ep"], 1)
        self.assertIn("all_to_all", collectives(plan, "dispatch"))
        for ep, tp in (1, 1), (2, 1), (8, 1), (4, 2):
            scheme = self.plan(keys | degrees(ep=ep, tp=tp))
            self.assertLessEqual(plan["step_seconds"], scheme["step_seconds"])

    def test_experts_that_are_sharded_over_all_devices_are_not_called_hsdp(self):
        pins = {"*.experts.*_proj": "S1,S0", "*.product": "S0,S2", "*.weight": "S0,B"}
        plan = self.plan({"parallel.mesh": "2x4", "parallel.pins": pins, "train.accumulation": 1})
        self.assertEqual((plan["degrees"]["dp_shard"], plan["degrees"]["ep"]), (8, 4))
        self.assertIn("are sharded otherwise", " ".join(plan["scheme"]["departures"]))

    def test_the_auxiliary_loss_is_planned_through_a_pipeline(self):
        plan = self.plan(degrees(ep=4, stages=2) | {"model.output_router_logits": True})
        self.assertEqual([op["type"] for op in plan["ops"]].count("routing_load"), 4)
        self.assertEqual(plan["ops"][-1]["name"], "total_loss")

    def test_what_cannot_be_routed_is_refused(self):
        for keys, words in (
            ({"model.num_experts_per_tok": 9}, "num_experts_per_tok"),
            ({"model.num_local_experts": 6, "parallel.ep": 4}, "6 experts do not split over 4"),
            (degrees(ep=8, etp=2), "ep x etp is 16"),
            ({"train.expert_imbalance": 0.5}, "train.expert_imbalance"),
            ({"parallel.target": "torchtitan"}, "Use parallel.target transformers"),
        ):
            self.assertIn(words, self.refusal(keys))

    def test_an_export_warns_of_units_that_hugging_face_orders_otherwise(self):
        for etp in 1, 2:
            self.run_plan(degrees(ep=4, etp=etp) | BALANCED, "-o", "plan.json")
            warnings = self.sbp("export", "plan.json", "--to", "torch").stderr
            self.assertEqual("reorder it" in warnings, etp > 1)

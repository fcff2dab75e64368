from tests.support.command import MT5, CommandTest

SMALL = (MT5, "--set=model={num_layers: 1, num_decoder_layers: 1}")
HEADS = "encoder.block.0.layer.0.SelfAttention.q.heads"


class Explain(CommandTest):
    def pinned(self, name, layout, *flags):
        return self.json("plan", *SMALL, *flags, "--pin", f"{name}={layout}")["step_seconds"]

    def assert_near(self, replanned, pinned):
        """A whole search polishes its plan for longer."""
        self.assertAlmostEqual(replanned / pinned, 1, delta=0.01)

    def test_each_layout_of_a_parameter_costs_what_pinning_it_costs(self):
        for flags in ((), ("--set=parallel.strategy=megatron",)):
            answer = self.json("explain", *SMALL, *flags, "shared.weight")
            plan = self.json("plan", *SMALL, *flags)
            chosen, *others = answer["candidates"]
            self.assertEqual(chosen["layout"], plan["parameters"]["shared.weight"]["layout"])
            self.assertEqual((chosen["step_seconds"], len(others)), (plan["step_seconds"], 8))
            for other in others:
                expected = self.pinned("shared.weight", other["layout"], *flags)
                self.assert_near(other["step_seconds"], expected)
            own = [r for r in plan["reshards"] if r["tensor"] == "shared.weight"]
            self.assertEqual(answer["reshards"], own)

    def test_an_op_lists_what_the_engine_lists(self):
        answer = self.json("explain", *SMALL, HEADS)
        engine = self.json(
            "signatures", "reshape", "--shape=64,512,768", "--to=64,512,12,64", "--mesh=4x2"
        )
        listed = [{key: c[key] for key in ("inputs", "outputs")} for c in answer["candidates"]]
        self.assertCountEqual(listed, engine["signatures"])
        self.assertEqual(answer["rejected"], engine["rejected"])
        times = [c["step_seconds"] for c in answer["candidates"]]
        self.assertEqual(times, sorted(times))
        for candidate in answer["candidates"][1::6]:
            self.assert_near(candidate["step_seconds"], self.pinned(HEADS, candidate["outputs"][0]))
            self.assertLessEqual(candidate["step_seconds"], candidate["alone_seconds"])

    def test_a_pin_is_named_with_what_it_costs(self):
        text = self.sbp("explain", *SMALL, "lm_head", "--pin=lm_head=B,B").stdout
        self.assertIn('pinned by "lm_head" (--pin lm_head); the best alternative would save', text)

    def test_an_alternative_without_a_plan_says_why(self):
        flags = ("--pin=lm_head.weight=B,B", "--set=parallel.no_reshard=lm_head.weight")
        for c in self.json("explain", *SMALL, *flags, "lm_head")["candidates"]:
            self.assertEqual(c["step_seconds"] is not None, c["inputs"][1] == "(B, B)")
            self.assertEqual("no_reshard keeps" in c.get("reason", ""), c["step_seconds"] is None)

    def test_on_three_axes_the_most_promising_are_planned_again(self):
        flags = ("--set=parallel.mesh=2x2x2", HEADS)
        candidates = self.json("explain", *SMALL, *flags)["candidates"]
        self.assertEqual(sum(c["replanned"] for c in candidates), 33)
        self.assertTrue(all(c["step_seconds"] for c in candidates))

    def test_a_name_must_settle_on_one(self):
        self.assertEqual(self.json("explain", *SMALL, "terms")["name"], "loss.terms")
        for name, words in (("q.weight", "matches 3 names"), ("lm_haed", "did you mean lm_head?")):
            self.assertIn(words, self.sbp("explain", *SMALL, name, status=2).stderr)
        self.assertIn("NAME is missing", self.sbp("explain", MT5, status=2).stderr)

"""sbp plan, when it is left to choose the mesh, the pipeline and the micro-batches."""

import itertools
import json
import re
import subprocess

from tests.support.command import BIN, MT5, CommandTest

CONFIG = {
    "model": {
        "model_type": "llama",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_hidden_layers": 6,
        "vocab_size": 8000,
    },
    "train": {"global_batch": 8, "sequence_length": 2048},
    "cluster": {"device": "a100-40gb", "nodes": 2, "devices_per_node": 2},
}
SLOW_NETWORK = "--set=cluster.network=5Gb/s"


def memory(size):
    return f"--set=cluster={{memory: {size}, reserved: 1GiB}}"


class Search(CommandTest):
    def setUp(self):
        super().setUp()
        (self.folder / "c.yaml").write_text(json.dumps(CONFIG))

    def plan(self, *flags, **options):
        return self.json("plan", "c.yaml", *flags, **options)

    def test_stages_under_a_limit_get_a_price_each(self):
        """One price for both leaves a gap of 2.4%."""
        flags = (MT5, "--set=parallel={mesh: 2x2, stages: 2}", memory("2.6GiB"))
        plan = self.json("plan", *flags)
        self.assertLess(plan["objective"], 1.005 * plan["lower_bound"])
        self.assertEqual(plan, self.json("plan", *flags))

    def hand_plans(self, *flags):
        meshes = (("data", "4"), ("data", "2"), ("megatron", "2x2"), ("megatron", "1x2"))
        for (strategy, mesh), count, zero in itertools.product(meshes, (1, 2, 4, 8), (0, 1, 3)):
            settings = (
                f"--set=parallel={{strategy: {strategy}, mesh: {mesh}, zero: {zero}}}",
                f"--set=train.accumulation={count}",
            )
            command = [BIN / "sbp", "plan", self.folder / "c.yaml", "--json", *settings, *flags]
            plan = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
            if "step_seconds" in plan:
                yield plan["step_seconds"]

    def test_auto_is_no_slower_than_any_hand_plan_and_keeps_to_its_bound(self):
        for flags in ((), (SLOW_NETWORK,)):
            plan = self.plan(*flags)
            self.assertLessEqual(plan["step_seconds"], min(self.hand_plans(*flags)))
            for other in plan["runners_up"]:
                self.assertLessEqual(plan["step_seconds"], other["step_seconds"])

    def test_short_kernels_on_many_nodes_get_a_mixture_of_zero_stages(self):
        many = (
            "--set=model={hidden_size: 512, intermediate_size: 2048, vocab_size: 50000}",
            "--set=train={global_batch: 512, sequence_length: 512}",
            "--set=cluster={device: h100, nodes: 64, devices_per_node: 8}",
        )
        auto = self.plan(*many)["step_seconds"]
        for mesh in ("8x64", "16x32", "8x32", "4x64", "4x32"):
            by_hand = f"--set=parallel={{strategy: data, mesh: {mesh}}}"
            hand = self.plan(*many, by_hand, "--set=train.accumulation=1")
            self.assertLessEqual(auto, hand["step_seconds"])

    def test_a_gain_on_the_best_estimate_does_not_rule_out_the_next(self):
        job = (
            self.public_data("hf/t5-v1_1-xxl.json"),
            "--set=train={global_batch: 512, sequence_length: 4096}",
            "--set=cluster={device: h100, nodes: 64, devices_per_node: 8}",
        )
        fixed = self.json("plan", *job, "--set=parallel.mesh=64x8")
        self.assertLessEqual(self.json("plan", *job)["step_seconds"], fixed["step_seconds"])

    def test_a_slow_network_gets_a_pipeline_that_fits_each_limit(self):
        for mib in (8000, 2200, 1800):
            plan = self.plan(SLOW_NETWORK, memory(f"{mib}MiB"))
            self.assertGreater(plan["stages"], 1)
            self.assertLessEqual(plan["peak_bytes"], (mib - 1024) << 20)
            stages = {parameter["stage"] for parameter in plan["parameters"].values()}
            self.assertEqual(stages, set(range(plan["stages"])))
            parts = ("compute_seconds", "communication_seconds", "bubble_seconds")
            self.assertAlmostEqual(sum(plan[part] for part in parts), plan["step_seconds"])

    def test_interleaving_shrinks_the_bubble(self):
        flags = ("--set=parallel={mesh: 2, strategy: data}", "--set=train.accumulation=4")
        plain, woven = (self.plan(*flags, f"--set=parallel.interleave={v}") for v in (1, 3))
        self.assertEqual((plain["stages"], len(woven["boundaries"])), (2, 5))
        self.assertLess(woven["bubble_seconds"], plain["bubble_seconds"] * 0.8)

    def test_one_long_sample_is_split_along_its_sequence(self):
        one_head = "--set=model={hidden_size: 128, num_attention_heads: 1, num_key_value_heads: 1}"
        plan = self.plan(one_head, "--set=train={global_batch: 1, sequence_length: 65536}")
        attention = next(op for op in plan["ops"] if op["type"] == "attention")
        self.assertIn("S(1)", attention["inputs"][0]["layout"])
        self.assertLessEqual(
            plan["step_seconds"], plan["hand_plans"].pop("context")["step_seconds"]
        )
        for hand in plan["hand_plans"].values():
            self.assertLess(plan["step_seconds"], hand.get("step_seconds", 1e9) * 0.9)

    def test_the_report_says_what_was_searched_and_what_came_next(self):
        report = self.sbp("plan", "c.yaml", SLOW_NETWORK).stdout
        for part in ("Pipeline", "ways to use the cluster", "can beat", "Runners-up", "+ bubble"):
            self.assertIn(part, report)

    def test_what_does_not_fit_gets_the_fewest_nodes_that_do(self):
        tight = memory("1400MiB")
        (finding,) = self.plan(tight, status=1)["findings"]
        self.assertIn("does not fit", finding["cause"])
        nodes = int(re.search(r"cluster.nodes=(\d+)", json.dumps(finding["fixes"]))[1])
        self.plan(tight, f"--set=cluster.nodes={nodes}")
        self.plan(tight, f"--set=cluster.nodes={nodes - 1}", status=1)

    def test_a_mesh_that_does_not_fit_is_blamed_if_another_does(self):
        wide = ("--set=model={hidden_size: 128, vocab_size: 400000}", "--set=parallel.mesh=1")
        done = self.sbp("plan", "c.yaml", *wide, memory("4GiB"), status=1)
        self.assertIn("--set parallel.mesh=auto", done.stderr)

    def test_a_failure_says_what_it_assumed_and_fills_the_node_first(self):
        (self.folder / "config.json").write_text(json.dumps(CONFIG["model"]))
        cluster = "--set=cluster={device: h100, memory: 2GiB, reserved: 1GiB}"
        error = self.sbp("plan", "config.json", cluster, status=1).stderr
        self.assertIn("cluster.nodes is not set; assuming 1 node of 1 h100", error)
        self.assertRegex(error, r"nodes=1 .*devices_per_node=[248] --set train.global_batch=8")

    def test_a_tied_head_is_counted_on_the_last_stage(self):
        tied = ("--set=model={tie_word_embeddings: true, vocab_size: 60000}", SLOW_NETWORK)
        free = self.plan(*tied)
        for setting in ("stages=1", "stages=2", "stages=4", "interleave=2", "zero=1"):
            narrowed = self.plan(*tied, f"--set=parallel.{setting}")
            self.assertLessEqual(free["step_seconds"], narrowed["step_seconds"] * 1.01)

    def test_plain_attention_holds_its_scores_until_it_recomputes_them(self):
        def held(attention, recompute):
            parallel = f"--set=parallel={{mesh: 4, strategy: data, recompute: {recompute}}}"
            train = f"--set=train={{attention: {attention}, accumulation: 2}}"
            return self.plan(parallel, train)["memory"]["activations"]

        scores = 6 * 8 * 2048**2 * 2
        self.assertAlmostEqual(
            held("plain", "none") - held("fused", "none"), scores, delta=scores / 10
        )
        self.assertAlmostEqual(
            held("plain", "none") - held("plain", "selective"), scores, delta=scores / 10
        )

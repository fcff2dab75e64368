"""A plan fits the real card and the real model, and its report claims no more than is proved."""

import json
import re

from tests.support.command import MT5, ROOT, CommandTest

GIB = 1 << 30
SMALL = ROOT / "tests/fuzz/model.yaml"
MEASURED = ROOT / "tests/data/stored/cluster-1.yaml"
RATES = "fp32_flops: 10TFLOP/s, memory_bandwidth: 1TB/s, link_bandwidth: 50GB/s"


class Fit(CommandTest):
    def plan(self, config, *flags, name="c.yaml", **options):
        (self.folder / name).write_text(json.dumps(config))
        return self.json("plan", name, *flags, **options)

    def test_usable_memory_is_the_cards_less_the_runtimes_margin(self):
        def usable(device, more=""):
            cluster = f"--set=cluster={{device: {device}, nodes: 1, devices_per_node: 8{more}}}"
            return self.json("plan", SMALL, cluster, "--set=parallel.mesh=8")["limit_bytes"] / GIB

        for device, total in (("h100", 79.2), ("h200", 139.8), ("b200", 178.3)):
            self.assertTrue(total - 5.5 < usable(device) < total - 3.75, device)
        self.assertEqual(usable(f"{{{RATES}}}", ", memory: 24GiB"), 18.875)
        self.assertEqual(usable(f"{{{RATES}, overlap: 0}}", ", memory: 24GiB"), 24)

    def test_of_nearly_equal_plans_the_one_with_room_wins(self):
        llama = (
            ROOT / "configs/llama_8b_64xh100.yaml",
            "--set=parallel.mesh=64",
            "--set=train.accumulation=1",
        )
        roomy = self.json("plan", *llama)
        full = self.json("plan", *llama, "--set=parallel.headroom=0")
        self.assertGreater(full["peak_bytes"], 0.97 * full["limit_bytes"])
        self.assertLessEqual(roomy["peak_bytes"], 0.9 * roomy["limit_bytes"])
        self.assertTrue(1 < roomy["step_seconds"] / full["step_seconds"] <= 1.01)
        for other in roomy["hand_plans"].values():
            self.assertLessEqual(roomy["step_seconds"], other.get("step_seconds", 1e9))

    def test_more_memory_is_never_refused_and_room_that_costs_much_is_not_left(self):
        graph = {
            "h": {"op": "matmul", "inputs": ["x", "up"]},
            "a": {"op": "gelu", "inputs": ["h"]},
            "y": {"op": "matmul", "inputs": ["a", "down"]},
        }
        weights = {"up": [4096, 16384], "down": [16384, 4096]}
        config = {
            "model": {"inputs": {"x": [8, 512, 4096]}, "parameters": weights, "graph": graph},
            "cluster": {"device": "rtx3080ti", "nodes": 1, "devices_per_node": 8, "reserved": 0},
            "parallel": {"mesh": 8},
        }
        plans = [self.plan(config, f"--set=cluster.memory={m}MiB") for m in range(80, 301, 10)]
        self.assertEqual(max(plan["step_seconds"] for plan in plans), plans[0]["step_seconds"])
        self.assertEqual(plans[-1]["communication_seconds"], 0)

    def test_layers_that_differ_in_an_attribute_are_cut_by_their_cost(self):
        graph = {}
        for i in range(8):
            graph[f"q{i}"] = {"op": "matmul", "inputs": [f"a{i - 1}" if i else "x", f"w{i}"]}
            graph[f"a{i}"] = {"op": "dot_attention", "inputs": [f"q{i}"] * 3, "causal": int(i < 4)}
        model = {
            "inputs": {"x": [1, 16, 16384, 64]},
            "parameters": {f"w{i}": [64, 64] for i in range(8)},
            "graph": graph | {"loss": {"op": "sum", "inputs": ["a7"]}},
            "loss": "loss",
        }
        cluster = {"device": "h100", "nodes": 1, "devices_per_node": 2}
        parallel = {"mesh": 1, "interleave": 1, "strategy": "data"}
        plan = self.plan(
            {"model": model, "cluster": cluster, "parallel": parallel},
            "--set=train.accumulation=16",
        )
        self.assertEqual(plan["boundaries"], [5])

    def test_a_graph_is_tried_without_a_pipeline_and_fused_ops_keep_to_the_bound(self):
        graph = {}
        for i in range(4):
            graph[f"h{i}"] = {"op": "matmul", "inputs": [f"b{i - 1}" if i else "x", f"w{i}"]}
            graph[f"a{i}"] = {"op": "gelu", "inputs": [f"h{i}"]}
            graph[f"b{i}"] = {"op": "relu", "inputs": [f"a{i}"]}
        for width, device in ((64, "h100"), (12288, "rtx3080ti")):
            weights = {f"w{i}": [width, width] for i in range(4)}
            model = {"inputs": {"x": [1, 1024, width]}, "parameters": weights, "graph": graph}
            config = {
                "model": model,
                "cluster": {"device": device, "nodes": 1, "devices_per_node": 4},
            }
            for flags in ((), ("--set=model.training=true",)):
                flat = self.plan(config, *flags, "--set=parallel.mesh=4")
                self.assertLessEqual(
                    self.plan(config, *flags)["step_seconds"], flat["step_seconds"]
                )
                self.assertRegex(self.sbp("plan", "c.yaml", *flags).stdout, r"Gap +at most \d")

    def test_an_unscaled_t5_that_transformers_5_wrote_is_untied(self):
        sizes = {"vocab_size": 1000, "d_model": 8, "num_layers": 1, "tie_word_embeddings": True}
        five = sizes | {
            "transformers_version": "5.27.1",
            "max_length": float("inf"),
            "x": float("nan"),
        }

        def count(config, *flags):
            return self.plan(config, "--set=cluster.device=cpu", *flags, name="config.json")[
                "parameter_count"
            ]

        for kind in ({"model_type": "mt5"}, {"model_type": "t5", "scale_decoder_outputs": False}):
            tied = count(five | kind, "--set=model.tie_word_embeddings=true")
            self.assertEqual(count(five | kind), tied + 8000)
            self.assertEqual(count(sizes | kind), tied)
        self.assertEqual(count(five | {"model_type": "t5"}), count(sizes | {"model_type": "t5"}))

    def test_measured_rates_are_used_or_the_clash_is_an_error(self):
        measured, preset = f"--set=cluster.from={MEASURED}", "--set=cluster.device=h100"
        self.assertEqual(
            self.json("plan", SMALL, preset, measured), self.json("plan", SMALL, measured)
        )
        error = self.sbp("plan", SMALL, measured, preset, status=2).stderr
        self.assertIn("cluster.device is h100, and cluster.from has a device's rates too", error)

    def test_the_gap_is_of_the_step_and_its_bound_holds_for_other_layouts(self):
        gpt2 = {"model": {"model_type": "gpt2"}, "train": {"global_batch": 512, "accumulation": 1}}
        gpt2["cluster"] = {"device": "h100", "nodes": 8, "network": "25Gb/s"}
        (self.folder / "c.yaml").write_text(json.dumps(gpt2 | {"parallel": {"mesh": "8x8"}}))
        for flags in ([MT5], ["c.yaml"]):
            report = self.sbp("plan", *flags).stdout
            plan = self.json("plan", *flags)
            gap, bound = re.search(
                r"Gap +at most ([\d.]+)%.* can beat ([\d.]+) ms", report
            ).groups()
            self.assertAlmostEqual(
                (1 + float(gap) / 100) * float(bound) / 1e3 / plan["step_seconds"], 1, delta=0.02
            )
            for other in plan["hand_plans"].values():
                self.assertLessEqual(plan["search_bound_seconds"], other.get("step_seconds", 1e9))
        self.assertGreater(plan["search_bound_seconds"], 2 * plan["compute_seconds"])

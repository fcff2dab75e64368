"""parallel.target: megatron. tests/frameworks/ gives the flags to Megatron-LM's own parser."""

import json
import os
import subprocess
import unittest

from support import MT5, ROOT, CommandTest

LLAMA = [ROOT / "configs/llama_8b_64xh100.yaml", "--set", "model.num_hidden_layers=8"]
LLAMA += ["--set", "cluster.nodes=1", "--set", "train.global_batch=16"]
TARGET = ["--set", "parallel.target=megatron"]


def settings(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


class Target(CommandTest):
    def flags(self, *args):
        plan = self.json("plan", *args, *TARGET, "-o", "plan.json")
        words = self.json("export", "plan.json", "--to", "megatron")["flags"]
        values = [*words[1:], "--"]
        return plan, {
            w: v.startswith("--") or v
            for w, v in zip(words, values, strict=True)
            if w.startswith("--")
        }

    def test_the_search_finds_the_best_of_all_that_megatron_runs(self):
        tight = [*LLAMA, *settings("cluster.memory=16GiB", "parallel.interleave=1")]
        found = self.json("plan", *tight, *TARGET)
        best = float("inf")
        for mesh in "8x1", "4x2", "2x4", "1x8", "4x1", "2x2", "1x4", "2x1", "1x2":
            for sequence in "true", "false":
                own = (
                    f"parallel={{mesh: {mesh}, strategy: megatron, sequence_parallel: {sequence}}}"
                )
                plan = self.sbp("plan", *tight, *TARGET, "--set", own, "--json", status=None)
                best = min(best, json.loads(plan.stdout).get("step_seconds", best))
        self.assertLessEqual(found["step_seconds"], best * 1.001)
        self.assertGreaterEqual(found["step_seconds"], self.json("plan", *tight)["step_seconds"])

    def test_the_flags_describe_the_plan(self):
        plan, flags = self.flags(
            *LLAMA,
            *settings(
                "parallel={mesh: 2x2, strategy: megatron, sequence_parallel: true}",
                "parallel={zero: 1, interleave: 2}",
                "train.accumulation=4",
            ),
        )
        self.assertEqual(plan["stages"], 2)
        for flag, value in {
            "--tensor-model-parallel-size": "2",
            "--pipeline-model-parallel-size": "2",
            "--micro-batch-size": "2",
            "--global-batch-size": "16",
            "--num-query-groups": "8",
            "--sequence-parallel": True,
            "--use-distributed-optimizer": True,
            "--swiglu": True,
        }.items():
            self.assertEqual(flags[flag], value)
        self.assertNotIn("--use-megatron-fsdp", flags)

    def test_recomputation_is_the_first_layers_of_each_block(self):
        plan, flags = self.flags(MT5, "--set", "cluster.memory=3500MiB")
        first = int(flags["--recompute-num-layers"])
        self.assertEqual(flags["--recompute-method"], "block")
        self.assertEqual(plan["recompute"], (["full"] * first + ["none"] * (12 - first)) * 2)
        plan["recompute"][11] = "full"
        done = self.sbp("export", "-", "--to", "megatron", input=json.dumps(plan), status=2)
        self.assertIn("cannot recompute these layers", done.stderr)

    def test_stored_scores_are_recomputed_selectively(self):
        plan, flags = self.flags(
            *LLAMA,
            *settings(
                "train.attention=plain",
                "cluster.memory=40GiB",
                "parallel={mesh: 8, strategy: data}",
            ),
        )
        self.assertEqual(set(plan["recompute"]), {"selective"})
        self.assertEqual(flags["--recompute-granularity"], "selective")

    def test_one_long_sample_splits_the_context(self):
        _, flags = self.flags(
            *LLAMA,
            *settings(
                "train={global_batch: 1, sequence_length: 65536}",
                "model.num_key_value_heads=2",
                "parallel.stages=1",
            ),
        )
        parts = int(flags["--context-parallel-size"]), int(flags["--tensor-model-parallel-size"])
        self.assertEqual(parts[0] * parts[1], 8)

    def test_only_fused_attention_in_half_precision_splits_it(self):
        for key in "train.attention=plain", "train.precision=fp32":
            _, flags = self.flags(
                *LLAMA, *settings("train.global_batch=1", "model.num_hidden_layers=4", key)
            )
            self.assertNotIn("--context-parallel-size", flags)

    def test_the_script_starts_torchrun_with_those_flags(self):
        self.flags(*LLAMA, *settings("parallel={mesh: 2x2, strategy: megatron}", "cluster.nodes=2"))
        export = self.json("export", "plan.json", "--to", "megatron")
        self.sbp("export", "plan.json", "--to", "megatron", "-o", "launch.sh")
        mock = self.folder / "torchrun"
        mock.write_text('#!/bin/sh\nprintf "%s\\n" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"\n')
        mock.chmod(0o755)
        names = {
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "NODE_RANK": "1",
            "MASTER_ADDR": "a",
        }
        words = subprocess.check_output(
            ["sh", self.folder / "launch.sh", "--lr"], env=names, text=True
        ).split()
        self.assertEqual(
            words[:7], ["1", "--nnodes", "2", "--nproc-per-node", "8", "--node-rank", "1"]
        )
        self.assertEqual(words[words.index("pretrain_gpt.py") + 1 :], [*export["flags"], "--lr"])

    def test_what_it_cannot_run_is_refused_with_the_cause(self):
        for args, message in (
            ([MT5, *settings("parallel.mesh=2x2")], "no pipelines for T5"),
            (
                [MT5, *settings("parallel={mesh: 1x8, strategy: megatron}")],
                "12 heads do not split over 8",
            ),
            ([MT5, "--pin", "lm_head.weight=B,B"], "remove the pins"),
            ([MT5, *settings("parallel.recompute=selective")], "fused attention"),
            ([*LLAMA, *settings("parallel={stages: 2, zero: 3}")], "not for pipelines"),
            ([*LLAMA, *settings("cluster.devices_per_node=11")], "no mesh of the 11 devices"),
            (["-", *settings("model.model_type=albert", "cluster.device=h100")], "not this model"),
        ):
            done = self.sbp("plan", *args, *TARGET, status=2, input="train: {global_batch: 8}")
            self.assertIn(message, done.stderr)

    def test_a_plan_that_fits_only_without_it_says_so(self):
        given = [
            *LLAMA,
            *settings(
                "cluster={devices_per_node: 4, memory: 9GiB}",
                "train={global_batch: 1, sequence_length: 1023}",
                "model={num_key_value_heads: 1, num_hidden_layers: 3}",
            ),
        ]
        findings = self.json("plan", *given, *TARGET, status=1)["findings"]
        self.assertTrue(any("parallel.target=sbp" in fix for fix in findings[0]["fixes"]), findings)


if __name__ == "__main__":
    unittest.main()

"""The search on awkward clusters, on other numbers of nodes, and under Ctrl-C."""

import json
import os
import signal
import subprocess
import sys

from tests.support.command import BIN, HANG_S, ROOT, CommandTest

T5 = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BASE = T5 | {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12}
XL = T5 | {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24, "vocab_size": 250112}
XXL = T5 | {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
SHALLOW = XL | {"num_layers": 3}
BERT = {"model_type": "bert"}
LLAMA = {"model_type": "llama", "num_hidden_layers": 8}


class Clusters(CommandTest):
    def write(self, model, batch, **cluster):
        config = {"model": model, "train": {"global_batch": batch}, "cluster": cluster}
        (self.folder / "c.yaml").write_text(json.dumps(config))

    def plan(self, *changes, **options):
        return self.json("plan", "c.yaml", *(f"--set={c}" for c in changes), **options)

    def assert_no_gain_from(self, change, *job):
        free, changed = (self.plan("search.fewer_nodes=false", *job, *c) for c in ((), (change,)))
        self.assertLessEqual(free["step_seconds"], 1.01 * changed["step_seconds"], change)
        self.assertLessEqual(free["search_bound_seconds"], changed["step_seconds"], change)

    def test_a_restriction_or_a_loss_gives_no_faster_plan(self):
        self.write(SHALLOW, 64, device="a100-40gb", nodes=2, devices_per_node=2, network="400Gb/s")
        self.assert_no_gain_from("parallel.mesh=2x2")
        self.write(SHALLOW, 31, device="rtx3080ti", nodes=24, network="25Gb/s")
        self.assert_no_gain_from("parallel.stages=1")
        self.write(XXL, 31, device="h100", nodes=3)
        self.assert_no_gain_from("parallel.mesh=3x8")
        self.write(XL, 31, device="a100-40gb", nodes=3, devices_per_node=4)
        self.assert_no_gain_from("cluster.memory=10GiB")
        self.write(BASE, 13, device="h100", nodes=2, network="1600Gb/s")
        self.assert_no_gain_from("cluster.network=800Gb/s")

    def test_a_baseline_whose_best_estimates_miss_the_memory_is_still_shown_near_its_best(self):
        moe = {"model_type": "qwen3_moe", "hidden_size": 4096, "num_hidden_layers": 94}
        moe |= {"num_attention_heads": 64, "head_dim": 128, "moe_intermediate_size": 1536}
        job = ("train.sequence_length=4096", "parallel.headroom=0", "search.fewer_nodes=false")
        self.write(moe, 2048, device="h100", nodes=32, network="3200Gb/s")
        shown = self.plan(*job)["hand_plans"]
        own = self.plan(*job, "parallel.strategy=fsdp")["step_seconds"]
        for name in ("data", "fsdp"):
            self.assertLess(shown[name]["step_seconds"], 1.06 * own, name)

    def test_a_framework_recomputes_all_stages_alike_and_is_cut_for_that(self):
        llama = LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
        job = ("parallel.target=torchtitan", "model.num_hidden_layers=32", "cluster.reserved=1GiB")
        self.write(llama, 13, device="l40s", nodes=2, devices_per_node=2, network="10Gb/s")
        job += ("train.sequence_length=2048", "cluster.memory=44.3GiB")
        self.assert_no_gain_from("parallel.recompute=selective", *job)

    def test_a_sample_of_the_seeded_cases_has_no_fault(self):
        done = subprocess.run(
            [sys.executable, "-B", ROOT / "bench/search_quality.py", "1", "2", "3", "4"],
            capture_output=True,
            text=True,
            env=os.environ | {"SBP_BIN": str(BIN)},
            check=False,
        )
        self.assertIn("4 cases, 4 with a plan, 0 with a fault", done.stdout, done.stderr)

    def test_a_smaller_cluster_that_is_faster_is_named_first(self):
        self.write(BERT, 256, device="h100", nodes=4, network="25Gb/s")
        plan = self.plan()
        self.assertEqual((plan["nodes"], plan["fewer_nodes"]["nodes"]), (4, 1))
        first, flags, *_ = self.sbp("plan", "c.yaml").stdout.splitlines()
        self.assertIn("Fewer nodes are faster", first)
        smaller = self.json("plan", "c.yaml", *flags.split())
        self.assertEqual(smaller["step_seconds"], plan["fewer_nodes"]["step_seconds"])
        self.assertLess(smaller["step_seconds"], plan["step_seconds"] / 2)
        self.assertIsNone(self.plan("cluster.network=3200Gb/s")["fewer_nodes"])
        self.assertEqual(self.plan("search.fewer_nodes=false"), plan | {"fewer_nodes": None})

    def test_a_count_that_divides_the_batch_is_found_between_powers_of_two(self):
        self.write(LLAMA | {"num_hidden_layers": 32}, 120, device="h100", nodes=17)
        self.assertEqual(self.plan("parallel.target=megatron")["fewer_nodes"]["nodes"], 15)

    def test_auto_nodes_are_the_fewest_that_fit(self):
        self.write(LLAMA, 48, device="rtx3080ti", nodes="auto", devices_per_node=2)
        plan = self.plan()
        nodes = plan["nodes"]
        self.assertGreater(nodes, 1)
        self.assertIn(
            "does not fit",
            self.sbp("plan", "c.yaml", f"--set=cluster.nodes={nodes - 1}", status=1).stderr,
        )
        first, *larger = plan["more_nodes"]
        self.assertEqual((first["nodes"], first["step_seconds"]), (nodes, plan["step_seconds"]))
        self.assertEqual(len(larger), 4)
        for row in (first, larger[0]):
            own = self.plan(f"cluster.nodes={row['nodes']}")["step_seconds"]
            self.assertEqual(row["step_seconds"], own)
            self.assertAlmostEqual(row["gpu_hours"] / (1000 * own * 2 * row["nodes"] / 3600), 1, 3)
        self.assertIn(f"{nodes} nodes are the fewest that fit", self.sbp("plan", "c.yaml").stdout)

    def test_auto_nodes_start_from_what_the_mesh_needs_and_blame_the_real_fault(self):
        self.write(BERT, 4096, device="h100", nodes="auto")
        self.assertEqual(self.plan("parallel.mesh=300x8", "search.fewer_nodes=false")["nodes"], 300)
        table = self.plan("parallel.stages=3", "search.effort=0.01")["more_nodes"]
        self.assertEqual([row["nodes"] for row in table], [3, 6, 12, 24, 48])
        said = self.sbp("plan", "c.yaml", "--set=parallel.mesh=4x8", "--pin=no=B,B", status=2)
        self.assertIn("matches no tensor", said.stderr)
        self.write(LLAMA, 8, device="a100-40gb", nodes="auto", memory="24GiB")
        whole = "parallel={strategy: data, zero: 0, stages: 1}"
        (finding,) = self.plan(whole, status=1)["findings"]
        self.assertIn("this is for 1", finding["notes"][-1])
        self.assertIn("parallel.zero=auto", str(finding["fixes"]))

    def test_one_core_gives_the_bytes_that_all_do(self):
        self.write(XL, 31, device="a100-40gb", nodes=3, devices_per_node=4, network="25Gb/s")
        one = {min(os.sched_getaffinity(0))}
        alone = self.sbp(
            "plan", "c.yaml", "--json", preexec_fn=lambda: os.sched_setaffinity(0, one)
        )
        self.assertEqual(alone.stdout, self.sbp("plan", "c.yaml", "--json").stdout)

    def test_effort_buys_a_faster_plan(self):
        self.write(SHALLOW, 31, device="rtx3080ti", nodes=24, network="25Gb/s")
        low, usual = (self.plan(f"search.effort={effort}") for effort in (0.01, 1))
        self.assertLess(usual["step_seconds"], low["step_seconds"])
        self.assertIn(
            "search.effort", self.sbp("plan", "c.yaml", "--set=search.effort=0", status=2).stderr
        )

    def test_a_cluster_with_very_many_divisors_ends(self):
        self.write(LLAMA, 720720, device="h100", nodes=90090)
        self.assertEqual(self.plan("search.effort=0.1")["nodes"], 90090)

    def test_a_long_search_shows_progress_and_ctrl_c_gives_its_best_plan(self):
        self.write(XL, 360, device="a100-40gb", nodes=24, network="25Gb/s")
        with subprocess.Popen(
            [BIN / "sbp", "plan", self.folder / "c.yaml", "--json", "--set=search.effort=1000"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as run:
            self.assertRegex(run.stderr.readline(), "^sbp: (building|estimating|solving)")
            run.send_signal(signal.SIGINT)
            out, said = run.communicate(timeout=HANG_S)
        self.assertEqual(run.returncode, 0, said)
        self.assertIn("this is the best plan so far", said)
        plan = json.loads(out)
        self.assertTrue(plan["interrupted"])
        self.assertLessEqual(plan["peak_bytes"], plan["limit_bytes"])
        self.assertLessEqual(plan["search_bound_seconds"], plan["step_seconds"])

"""What a target can run, and what it costs there. tests/frameworks/ has the real ones."""

import csv
import json

from tests.support.small import EXPERTS, SmallModelTest, collectives, degrees

TARGETS = {"torchtitan": "torchtitan 0.3", "transformers": "transformers 5.27"}
TARGETS |= {"deepspeed": "DeepSpeed 0.20", "megatron": "Megatron-LM 0.21"}
MEGATRON = {"parallel.target": "megatron", "parallel.recompute": "none", "parallel.zero": 1}
WIDE = {"model.hidden_size": 4096, "model.intermediate_size": 16384, "model.num_hidden_layers": 8}


class Targets(SmallModelTest):
    def export(self, plan, to, *flags, **options):
        return self.sbp("export", "-", "--to", to, *flags, input=json.dumps(plan), **options)

    def test_a_summary_and_an_export_name_the_software(self):
        said = " ".join(self.run_plan({}).stdout.split())
        self.assertIn(
            "parallel.target to torch, megatron, torchtitan, transformers or deepspeed", said
        )
        for target, title in TARGETS.items():
            keys = {"parallel.target": target}
            self.assertRegex(self.run_plan(keys).stdout, rf"Software {title}: .* off by \d+%")
            self.assertIn(title, self.export(self.plan(keys), target).stdout)
            self.assertIn(
                f"parallel.target={target}", self.export(self.plan({}), target, status=2).stderr
            )

    def test_what_a_target_lacks_is_refused(self):
        for target, keys, words in (
            ("transformers", {"parallel.tp": 2}, "tensor parallelism"),
            ("deepspeed", {"parallel.stages": 2}, "pipelines"),
            ("deepspeed", {"software.compile": True}, "torch.compile"),
            ("transformers", {"parallel.zero": 1}, "use ZeRO 2 or 3"),
            ("torchtitan", {"train.precision": "fp16"}, "fp16"),
            ("torchtitan", {"software.overlap": ["tp"]}, "without software.compile"),
            ("torchtitan", {"model.model_type": "gemma2"}, "Use parallel.target transformers"),
            ("megatron", {"software.overlap": ["param"]}, "only together with grad"),
            ("megatron", {"software.overlap": ["dp"]}, "tp, grad, param, pp or ep"),
            ("megatron", {"software.loss_chunks": 2}, "is for parallel.target torchtitan"),
        ):
            self.assertIn(words, self.refusal(keys | {"parallel.target": target}))

    def test_fitting_means_the_needed_bytes(self):
        keys = degrees() | MEGATRON | {"train.micro_batch": 2}
        plan = self.plan(keys)
        self.assertGreater(plan["needed_bytes"], 1.05 * plan["peak_bytes"] + 2**30)
        self.plan(keys | {"cluster.memory": f"{plan['needed_bytes'] + 1024}B"})
        said = self.refusal(keys | {"cluster.memory": f"{plan['needed_bytes'] - 1024}B"}, status=1)
        self.assertIn("for the allocator", said)
        self.assertNotIn("parallel.target=sbp", said)

    def test_each_overlap_is_priced_and_exported(self):
        pipeline = degrees(stages=2, interleave=2)
        for kind, flag, keys in (
            ("tp", "--tp-comm-overlap", degrees(tp=4, sequence_parallel=True)),
            ("grad", "--overlap-grad-reduce", degrees()),
            ("param", "--overlap-param-gather", degrees()),
            ("ep", "--overlap-moe-expert-parallel-comm", degrees(ep=8) | {"model": EXPERTS}),
            ("pp", "--no-overlap-p2p-communication", pipeline | {"parallel.stages": 4}),
        ):
            keys = keys | MEGATRON | WIDE | {"train.micro_batch": 2}
            others = ["grad"] * (kind == "param")
            plans = [self.plan(keys | {"software.overlap": on}) for on in (others, [*others, kind])]
            self.assertLess(plans[1]["step_seconds"], plans[0]["step_seconds"], kind)
            has_flag = [flag in self.export(plan, "megatron").stdout for plan in plans]
            self.assertEqual(has_flag, [kind == "pp", kind != "pp"], kind)

    def test_overlap_never_costs_an_interleaved_pipeline_with_a_ring(self):
        keys = MEGATRON | WIDE | degrees(tp=4, cp=2, stages=2, interleave=4, sequence_parallel=True)
        keys |= {"cluster.nodes": 8, "cluster.devices_per_node": 4, "software.context": "ring"}
        keys |= {"train.micro_batch": 1, "train.global_batch": 128}
        steps = [
            self.plan(keys | {"software.overlap": on})["step_seconds"]
            for on in (["grad", "param", "pp"], ["pp"])
        ]
        self.assertLess(*steps)

    def test_small_micro_batches_wait_for_the_host(self):
        keys = degrees() | MEGATRON | {"train.global_batch": 256, "train.sequence_length": 256}
        small, large = (self.plan(keys | {"train.micro_batch": size}) for size in (1, 32))
        self.assertGreater(small["host_seconds"], 0.7 * small["step_seconds"])
        self.assertLess(large["host_seconds"], 0.5 * large["step_seconds"])
        self.assertGreater(self.plan(keys)["micro_batch"], 8)

    def test_a_job_that_is_described_in_full_has_even_stages(self):
        keys = MEGATRON | WIDE | degrees(stages=2, interleave=1) | {"model.vocab_size": 262144}
        job = keys | {"train.micro_batch": 1}
        self.assertEqual(self.plan(job)["boundaries"], [4])
        self.assertEqual(self.plan(keys | {"parallel.even_stages": True})["boundaries"], [4])
        self.assertGreater(self.plan(keys)["boundaries"], [4])
        self.assertGreater(self.plan(job | {"parallel.even_stages": False})["boundaries"], [4])

    def test_each_target_splits_a_context_in_its_own_way(self):
        ways = {"torchtitan": "all_gather", "transformers": "ring", "deepspeed": "all_to_all"}
        for target, way in ways.items():
            keys = {"parallel.target": target, "train.global_batch": 2}
            plan = self.plan(keys | {"model.intermediate_size": 4099, "parallel.stages": 1})
            self.assertEqual((plan["degrees"]["cp"], plan["scheme"]["context"]), (4, way))
        keys |= {"model.model_type": "mistral", "model.sliding_window": 512, "parallel.cp": 4}
        self.assertIn("without windows", self.refusal(keys))

    def test_a_recipe_that_the_job_does_not_take_is_warned_of(self):
        said = self.run_plan({"parallel.target": "deepspeed", "train.optimizer.lr": 1e-5}).stderr
        self.assertIn("train.optimizer.lr is ignored", said)

    def test_deepspeed_prefetches_only_where_that_was_priced(self):
        keys = {"parallel.target": "deepspeed", "parallel.zero": 3}
        for overlap, size in (["grad"], 0), (["grad", "param"], 200000000):
            job = self.export(
                self.plan(keys | {"software.overlap": overlap}), "deepspeed", "--json"
            )
            self.assertEqual(json.loads(job.stdout)["ZERO"]["stage3_prefetch_bucket_size"], size)

    def test_fsdp2_pads_few_experts_to_its_shards(self):
        keys = {"model": EXPERTS, "parallel.target": "transformers", "train.global_batch": 32}
        keys |= {"cluster.nodes": 4}
        few, all_ = (self.plan(keys | {"parallel.dp_shard": n})["memory"] for n in (8, 32))
        self.assertGreater(all_["optimizer"], 0.9 * few["optimizer"])

    def test_deepspeed_all_reduces_below_stage_3(self):
        for zero, expected in (2, "all_reduce"), (3, "reduce_scatter"):
            plan = self.plan({"parallel.target": "deepspeed", "parallel.zero": zero})
            self.assertEqual(collectives(plan, "q_proj.weight"), {expected, "all_gather"})

    def test_a_users_text_stays_text_in_a_job(self):
        name = 'q_proj"]}\nimport os  # \\'
        plan = self.plan({"parallel.target": "transformers", "train.lora.rank": 4})
        plan["model"]["lora_targets"] = [name]
        job = self.export(plan, "transformers").stdout
        names = {}
        exec(job[job.index("MODEL: ") : job.index("CLASSES")], {"Any": object}, names)
        self.assertEqual(names["LORA"]["target_modules"], [name])

    def test_the_peaks_and_traffic_that_were_counted_on_fake_tensors(self):
        self.model = {"from": str(self.public_data("hf/llama-3.1-8b.json"))}
        with self.public_data("../oracles/fake_memory.csv").open() as file:
            rows = list(csv.DictReader(file))
        self.assertGreaterEqual(len(rows), 23)
        for row in rows:
            data, tensor, size = (int(row[key]) for key in ("dp", "tp", "local_batch"))
            keys = degrees(tp=tensor, dp_shard=data, zero=3, recompute=row["checkpoint"])
            keys["parallel.sequence_parallel"] = tensor > 1
            keys["parallel.target"] = "transformers" if row["kind"] == "hf" else "torchtitan"
            keys["train"] = {
                "global_batch": data * size,
                "accumulation": 1,
                "sequence_length": 8192,
            }
            keys |= {"cluster.nodes": data * tensor // 8, "cluster.memory": "1TB"}
            keys |= {"software.loss_chunks": 1} if row["kind"] == "titan-ce" else {}
            plan = self.plan(keys)
            buffers = sum(
                reshard["count"] * step["bytes"] / (1 - 1 / plan["mesh"][step["axes"][0]])
                for reshard in plan["reshards"]
                for step in reshard["steps"]
                if step["bytes"]
            )
            counted = sum(size for _, size in json.loads(row["collectives"]).values())
            with self.subTest(row):
                peak = plan["peak_bytes"] / 2**30
                self.assertAlmostEqual(peak / float(row["peak_gib"]), 1, delta=0.03)
                self.assertAlmostEqual(buffers / 2**30 / counted, 1, delta=0.05)

    def test_an_unaligned_vocabulary_slows_the_head_on_hopper(self):
        def head_seconds(ids, keys):
            plan = self.plan({"parallel.target": "transformers", "model.vocab_size": ids} | keys)
            (head,) = (op for op in plan["ops"] if op["name"] == "lm_head")
            return head["seconds"]

        fixed = {"train.accumulation": 1}
        aligned, even, odd = (head_seconds(ids, fixed) for ids in (50256, 50258, 50257))
        self.assertAlmostEqual(even / aligned, 2.4, delta=0.2)
        self.assertAlmostEqual(odd / aligned, 4.7, delta=0.4)
        for keys in {"software.compile": True}, {"train.precision": "fp32"}:
            aligned, odd = (head_seconds(ids, fixed | keys) for ids in (50256, 50257))
            self.assertAlmostEqual(odd / aligned, 1, delta=0.01)

    def test_the_jobs_that_were_measured_on_an_h100(self):
        """As bench/pytorch_vs_plan.py measured them. T5's host is slower than sbp says."""
        t5 = {"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
        qwen = {"model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 1536}
        qwen |= {"intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
        qwen |= {"vocab_size": 151936, "tie_word_embeddings": True}
        lora = {"train.lora": {"rank": 16}, "parallel.recompute": "full"}
        for self.model, batch, length, keys, seconds, error, gib in (
            ({"model_type": "gpt2"}, 16, 1024, {}, 0.106, 0.1, 19.12),
            ({"model_type": "bert"}, 64, 512, {}, 0.096, 0.1, 16.92),
            (t5, 32, 512, {"train.target_length": 114}, 0.173, 0.27, 20.59),
            (qwen, 2, 4096, lora, 0.420, 0.05, 20.67),
        ):
            alone = {"parallel.target": "transformers", "parallel.recompute": "none"}
            alone |= {"cluster.devices_per_node": 1, "train.accumulation": 1}
            alone |= {"train.global_batch": batch, "train.sequence_length": length}
            with self.subTest(self.model["model_type"]):
                plan = self.plan(alone | keys)
                self.assertAlmostEqual(plan["step_seconds"] / seconds, 1, delta=error)
                self.assertAlmostEqual(plan["peak_bytes"] / 2**30 / gib, 1, delta=0.02)

    def test_a_7b_model_under_zero_2_does_not_fit_8_a100s_of_40_gb(self):
        self.model = {"model_type": "qwen2", "hidden_size": 4096, "intermediate_size": 11008}
        self.model |= {"num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 151936}
        keys = {"train": {"global_batch": 8, "sequence_length": 512, "precision": "fp16"}}
        keys |= {"cluster.device": "a100-40gb", "parallel.target": "deepspeed", "parallel.zero": 2}
        self.assertIn("parallel.zero=auto", self.refusal(keys, status=1))
        self.plan(keys | {"parallel.zero": 3})

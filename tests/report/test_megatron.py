"""parallel.target: megatron. tests/frameworks/ gives the flags to Megatron-LM's own parser."""

import json
import os
import subprocess

from tests.support.command import MT5, ROOT, CommandTest

LLAMA = [ROOT / "configs/llama_8b_64xh100.yaml", "--set", "model.num_hidden_layers=8"]
LLAMA += ["--set", "cluster.nodes=1", "--set", "train.global_batch=16"]
TARGET = ["--set", "parallel.target=megatron"]
NEAREST = "megatron-nearest"


def settings(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


class MegatronTest(CommandTest):
    def flags(self, *args, to="megatron"):
        plan = self.json("plan", *args, *TARGET, "-o", "plan.json")
        words = self.json("export", "plan.json", "--to", to)["flags"]
        values = [*words[1:], "--"]
        return plan, {
            w: v.startswith("--") or v
            for w, v in zip(words, values, strict=True)
            if w.startswith("--")
        }


class Target(MegatronTest):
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
        free = self.json("plan", *tight)
        self.assertGreaterEqual(found["step_seconds"], free["step_seconds"])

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
        plan, flags = self.flags(MT5, "--set", "cluster.memory=5500MiB", to=NEAREST)
        first = int(flags["--recompute-num-layers"])
        self.assertEqual(flags["--recompute-method"], "block")
        self.assertEqual(plan["recompute"], (["full"] * first + ["none"] * (12 - first)) * 2)
        plan["recompute"][11] = "full"
        done = self.sbp("export", "-", "--to", NEAREST, input=json.dumps(plan), status=2)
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
        self.assertEqual(flags["--recompute-modules"], "core_attn")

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

    def test_a_split_context_with_a_window_is_gathered(self):
        long = settings("train={global_batch: 1, sequence_length: 65536}", "parallel.stages=1")
        for family, kind in ("mistral", "all_gather"), ("llama", None):
            model = f"model={{model_type: {family}, num_key_value_heads: 2}}"
            _, flags = self.flags(*LLAMA, *long, "--set", model)
            self.assertIn("--context-parallel-size", flags)
            self.assertEqual(flags.get("--cp-comm-type"), kind)
            self.assertIn("--no-create-attention-mask-in-dataloader", flags)

    def test_sharded_weights_are_never_built_whole(self):
        large = "model={hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80}"
        given = settings(
            large, "cluster.nodes=8", "train.global_batch=64", "parallel.strategy=fsdp"
        )
        _, flags = self.flags(*LLAMA, *given)
        self.assertIn("--init-model-with-meta-device", flags)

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
            ([*LLAMA, *settings("parallel={stages: 2, zero: 3}")], "no ZeRO 3 in pipelines"),
            ([*LLAMA, *settings("cluster.devices_per_node=11")], "no mesh of the 11 devices"),
            (["-", *settings("model.model_type=albert", "cluster.device=h100")], "knows no albert"),
        ):
            done = self.sbp("plan", *args, *TARGET, status=2, input="train: {global_batch: 8}")
            self.assertIn(message, done.stderr)

    def test_what_its_parser_or_layers_would_refuse_is_not_planned(self):
        small = "hidden_size: 256, num_hidden_layers: 4, num_attention_heads: 8, vocab_size: 1024"
        for model, keys, message in (
            ("gpt_oss", ["parallel={ep: 2, etp: 2}"], "expert that has biases"),
            ("gpt_oss", ["parallel.cp=2", "software.context=all_gather"], "sinks"),
            ("qwen3_5, linear_num_key_heads: 2", ["parallel.tp=4"], "2 key heads of linear"),
            (
                "qwen2_moe, num_key_value_heads: 8, shared_expert_intermediate_size: 130",
                ["parallel.tp=4"],
                "130 units of the shared expert",
            ),
            (
                "mixtral",
                ["parallel.ep=2", "train.precision=fp32", "software.overlap=[ep]"],
                "in fp32",
            ),
            ("llama", ["parallel={stages: 2, interleave: 2}", "software.overlap=[tp]"], "add pp"),
        ):
            with self.subTest(model, keys=keys):
                run = f"model: {{{small}, model_type: {model}}}\n"
                run += "cluster: {device: h100, nodes: 1, devices_per_node: 4}\n"
                run += "train: {global_batch: 8, sequence_length: 128}\n"
                done = self.sbp("plan", "-", *TARGET, *settings(*keys), status=2, input=run)
                self.assertIn(message, done.stderr)

    def test_two_stages_are_interleaved_only_if_their_transfers_overlap(self):
        given = [*LLAMA, *settings("parallel.stages=2", "parallel.tp=4", "train.accumulation=2")]
        self.assertGreater(self.flags(*given)[0]["interleave"], 1)
        self.assertEqual(self.flags(*given, "--set", "software.overlap=[tp]")[0]["interleave"], 1)

    def test_the_fixes_for_a_plan_that_does_not_fit_keep_to_it(self):
        given = [
            *LLAMA,
            *settings(
                "cluster={devices_per_node: 4, memory: 9GiB, reserved: 1GiB}",
                "train={global_batch: 1, sequence_length: 1023}",
                "model={num_key_value_heads: 1, num_hidden_layers: 3}",
            ),
        ]
        findings = self.json("plan", *given, *TARGET, status=1)["findings"]
        self.assertTrue(findings[0]["fixes"])
        self.assertNotIn("parallel.target", str(findings[0]["fixes"]))


class Model(MegatronTest):
    def given(self, model, *more):
        (self.folder / "run.yaml").write_text(
            f"model: {{{model}}}\n"
            "cluster: {device: h100, nodes: 1, devices_per_node: 2}\n"
            "train: {global_batch: 2, sequence_length: 128}\n"
            "parallel: {mesh: 1x2, strategy: megatron}\n"
        )
        return ["run.yaml", *settings(*more)]

    def check_refused(self, difference):
        said = self.sbp("export", "plan.json", "--to", "megatron", status=2).stderr
        self.assertIn(difference, said)
        self.assertIn(NEAREST, said)
        done = self.sbp("export", "plan.json", "--to", NEAREST)
        self.assertIn(difference, done.stderr)
        self.assertIn(difference, done.stdout)

    def test_another_model_is_launched_only_on_request(self):
        llama = "model_type: llama, num_hidden_layers: 1"
        latent = "model_type: deepseek_v3, num_hidden_layers: 1, vocab_size: 64"
        gpt2 = "model_type: gpt2, n_layer: 1, vocab_size: 64"
        for model, difference in (
            ("model_type: t5", "scales attention's scores, and its tied head has a bias"),
            (
                f"{llama}, architectures: [LlamaForSequenceClassification]",
                "not as its `architectures`",
            ),
            (f"{llama}, quantization_config: {{bits: 4}}", "unquantised"),
            ("model_type: mt5", "gated quick GELU in place of gated gelu_new"),
            ("model_type: t5, num_decoder_layers: 2", "the encoder's 6 layers, in place of 2"),
            ("model_type: bert", "normalises before"),
            (f"{latent}, q_lora_rank: null", "one more norm"),
            (f"{latent}, rms_norm_eps: 0.001", "epsilon of 0.001"),
            ("model_type: gpt2", "model.vocab_size=50432"),
            (f"{gpt2}, embd_pdrop: 0", "dropout of 0.1, in place of 0"),
            (f"{gpt2}, activation_function: silu", "GELU in place of silu"),
            (f"{llama}, attention_bias: true", "biases to the feed-forward"),
            (f"{llama}, mlp_bias: true", "biases to attention"),
            (f"{llama}, rope_theta: 100.5", "base of 100.5"),
            (f"{llama}, rope_scaling: {{rope_type: longrope}}", "no longrope"),
            (f"{llama}, rope_scaling: {{rope_type: yarn, factor: 1, attention_factor: 2}}", "YaRN"),
            (f"{llama}, rope_theta: many", "cannot make sense"),
            (f"{llama}, rope_scaling: 4", "cannot make sense"),
            (f"{llama}, rope_scaling: {{type: linear}}", "cannot make sense"),
            (f"{llama}, rope_scaling: {{type: new}}", "cannot make sense"),
            (f"{llama}, rope_parameters: {{full_attention: {{}}}}", "cannot make sense"),
        ):
            with self.subTest(model):
                self.flags(*self.given(model), to=NEAREST)
                self.check_refused(difference)

    def test_learned_positions_keep_their_initial_values_or_that_is_a_difference(self):
        fsdp = "parallel={strategy: fsdp, mesh: 8}", "cluster.devices_per_node=8"
        roomy = self.given("model_type: gpt2", *fsdp, "train.global_batch=8")
        self.assertNotIn("--init-model-with-meta-device", self.flags(*roomy)[1])
        large = self.given("model_type: gpt2, n_embd: 6144, n_layer: 48", *fsdp)
        _, flags = self.flags(*large, "--set", "train.global_batch=8", to=NEAREST)
        self.assertIn("--init-model-with-meta-device", flags)
        self.check_refused("position embeddings")

    def test_the_vocabulary_is_the_models_and_not_the_tokenizers(self):
        _, flags = self.flags(*self.given("model_type: gpt2, vocab_size: 50258"))
        self.assertEqual(flags["--padded-vocab-size"], "50258")

    def test_t5_and_bert_are_started_where_they_are(self):
        _, flags = self.flags(
            *self.given("model_type: t5, relative_attention_num_buckets: 16"), to=NEAREST
        )
        self.assertEqual(flags["--relative-attention-num-buckets"], "16")
        script = self.sbp("export", "plan.json", "--to", NEAREST).stdout
        self.assertRegex(script, r'(?s)export PYTHONPATH="\..* examples/t5/pretrain_t5.py ')
        self.flags(*self.given("model_type: bert"), to=NEAREST)
        export = self.json("export", "plan.json", "--to", NEAREST)
        self.assertEqual(export["script"], "examples/bert/pretrain_bert.py")

    def test_ones_own_rope_keys_override_a_files(self):
        linear = {"rope_type": "linear", "factor": 2}
        for saved in (
            {"rope_theta": 5e5, "rope_scaling": linear},
            {"rope_parameters": linear | {"rope_theta": 5e5}},
        ):
            config = {"model_type": "llama", "num_hidden_layers": 1} | saved
            (self.folder / "config.json").write_text(json.dumps(config))
            for own, base, factor in (
                ("num_hidden_layers: 1", "500000", "2"),
                ("rope_theta: 300", "300", "2"),
                ("rope_scaling: {type: linear, factor: 8}", "500000", "8"),
                ("rope_parameters: {rope_theta: 300}", "300", None),
            ):
                _, flags = self.flags(*self.given(f"from: config.json, {own}"))
                scale = flags.get("--rotary-seq-len-interpolation-factor")
                self.assertEqual((flags["--rotary-base"], scale), (base, factor), (saved, own))

    def test_a_plan_of_the_first_release_lacks_what_the_model_needs(self):
        released = json.loads((ROOT / "tests/data/stored/plan-1.json").read_text())["model"]
        for family, size in ("llama", "num_hidden_layers"), ("gpt2", "n_layer"):
            plan, _ = self.flags(*self.given(f"model_type: {family}, {size}: 1, vocab_size: 64"))
            plan["model"] = {key: plan["model"][key] for key in released}
            (self.folder / "plan.json").write_text(json.dumps(plan))
            self.check_refused("plan again")

    def test_damaged_facts_are_refused(self):
        plan, _ = self.flags(*self.given("model_type: mistral, num_hidden_layers: 2"))
        for damage in (
            {"windows": [8]},
            {"windows": [8, 9]},
            {"windows": [8, "x"]},
            {"rope": None},
            {"rope": {"type": "yarn"}},
            {"family": "albert"},
            {"family": None, "type": "albert"},
        ):
            text = json.dumps(plan | {"model": plan["model"] | damage})
            said = self.sbp("export", "-", "--to", NEAREST, input=text, status=2).stderr
            self.assertIn("plan again", said)

    def test_the_script_passes_a_list_of_layers_as_one_word(self):
        model = "model_type: qwen2, num_hidden_layers: 2, use_sliding_window: true"
        self.flags(*self.given(f"{model}, sliding_window: 8, max_window_layers: 1"))
        script = self.sbp("export", "plan.json", "--to", "megatron").stdout
        self.assertIn("--window-size 7,0 \\\n    --window-attn-skip-freq '[0,1]' ", script)

import json

from tests.support.command import CommandTest

H100 = "--set=cluster.device=h100"
SHARE_OF_ATTENTION = "--set=cluster.device.attention_share=0.6"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 100,
}
# As transformers counts them.
PUBLIC = {
    "albert-base-v2": 11_813_810,
    "bert-base-uncased": 110_106_428,
    "gpt2": 124_439_808,
    "llama-2-7b": 6_738_415_616,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-405b": 405_853_388_800,
    "mistral-7b-instruct-v0.3": 7_248_023_552,
}


class Models(CommandTest):
    def saved(self, model):
        (self.folder / "config.json").write_text(json.dumps(model))
        return "config.json"

    def test_public_configs_have_exact_counts_and_auto_beats_the_hand_plans(self):
        flags = (H100, "--set=cluster.memory=10TB", "--set=parallel.mesh=2x4")
        for name, count in PUBLIC.items():
            plan = self.json("plan", self.public_data(f"hf/{name}.json"), *flags)
            self.assertEqual(plan["parameter_count"], count)
            for hand in ("data", "megatron", "fsdp"):
                self.assertLessEqual(plan["step_seconds"], plan["hand_plans"][hand]["step_seconds"])

    def test_what_is_assumed_is_said(self):
        for more, words in (
            ({}, "train.sequence_length is not set; assuming 2048"),
            ({"max_position_embeddings": 9000}, "train.sequence_length is not set; assuming 4096"),
            ({"quantization_config": {"bits": 4}}, "plan is for the unquantised model, in bf16"),
            ({"architectures": ["LlamaModel"]}, "this plan is for the whole pretraining model"),
        ):
            self.assertIn(words, self.sbp("plan", self.saved(LLAMA | more), H100).stderr)

    def step(self, model, *flags, cluster=H100):
        """Of a long sequence, where attention takes most of the time."""
        train = "--set=train={global_batch: 1, sequence_length: 524288}"
        one = "--set=parallel={mesh: 1, recompute: none}"
        done = self.sbp("plan", self.saved(LLAMA | model), cluster, train, one, *flags, "--json")
        self.assertEqual(done.stderr, "")
        return json.loads(done.stdout)["step_seconds"]

    def test_a_sliding_window_is_priced_whether_it_is_set_or_the_default(self):
        mistral = {"model_type": "mistral"}
        windowed = self.step(mistral | {"sliding_window": 4096})
        self.assertLess(windowed, self.step({}) / 3)
        self.assertEqual(self.step(mistral), windowed)
        self.assertEqual(self.step(mistral | {"sliding_window": None}), self.step({}))
        self.assertEqual(self.step(mistral, "--set=model.sliding_window=null"), self.step({}))

    def test_saved_layer_types_give_way_to_the_keys_that_they_came_from(self):
        qwen = {"model_type": "qwen2", "sliding_window": 512, "max_window_layers": 1}
        sliding = qwen | {"use_sliding_window": True}
        full = qwen | {"layer_types": ["full_attention"] * 2}
        mixed = sliding | {"layer_types": ["full_attention", "sliding_attention"]}
        self.assertLess(self.step(sliding), self.step(qwen))
        self.assertEqual(self.step(full, "--set=model.use_sliding_window=true"), self.step(sliding))
        for flag in (
            "use_sliding_window=false",
            "max_window_layers=0",
            "sliding_window=null",
            "sliding_window=1024",
            "num_hidden_layers=1",
            "num_hidden_layers=3",
        ):
            flag = f"--set=model.{flag}"
            self.assertEqual(self.step(mixed, flag), self.step(sliding, flag), flag)

    def test_a_causal_split_is_balanced(self):
        whole = self.step({})
        split = "--set=parallel.mesh=4x1"
        target = "--set=parallel.target=megatron"
        megatron = self.step({}, split, target)
        self.assertAlmostEqual(megatron / self.step({}, target), 1 / 4, delta=0.02)
        ours = self.step({}, split, "--pin=*.attention=S1,B")
        self.assertAlmostEqual(ours / whole, 1 / 4, delta=0.02)

    def t5_step(self, *flags, cluster=H100):
        config = "{model: {model_type: t5, d_model: 64, d_ff: 64, num_layers: 1, vocab_size: 200}}"
        train = "--set=train={global_batch: 1, sequence_length: 16384}"
        flags = (cluster, train, "--set=parallel.mesh=1", "--set=software.host_time=0s", *flags)
        return self.json("plan", "-", *flags, input=config)["step_seconds"]

    def test_our_own_attention_is_priced_below_the_one_that_megatron_has(self):
        theirs = self.t5_step("--set=parallel.target=megatron")
        self.assertGreater(self.t5_step(), 1.2 * theirs)
        theirs = self.t5_step(SHARE_OF_ATTENTION, "--set=parallel.target=megatron")
        self.assertAlmostEqual(self.t5_step(SHARE_OF_ATTENTION) / theirs, 1, delta=0.03)

    def test_a_device_of_ones_own_has_the_same_limit_on_attention(self):
        rates = "fp32_flops: 47.4TFLOP/s, half_flops: 700TFLOP/s, memory_bandwidth: 2847GB/s"
        own = f"--set=cluster={{device: {{{rates}, link_bandwidth: 355GB/s}}, memory: 80GiB}}"
        self.assertAlmostEqual(self.t5_step(cluster=own) / self.t5_step(), 1, delta=0.01)

    def test_a_model_that_we_cannot_train_has_a_frameworks_attention_on_every_device(self):
        steps, bert = [], {"model_type": "bert", "max_position_embeddings": 524288}
        for device in ("b200", "h100", "mi300x"):
            cluster = f"--set=cluster.device={device}"
            steps.append(self.step(bert, cluster=cluster))
            theirs = self.step(bert, "--set=parallel.target=megatron", cluster=cluster)
            self.assertAlmostEqual(steps[-1] / theirs, 1, delta=0.02)
        self.assertLess(steps[0], min(steps[1:]) / 1.5)

    def test_the_assumed_batch_shrinks_with_the_length_but_leaves_no_replica_idle(self):
        for length, parallel, samples in (
            (8192, "{stages: 1}", 64),
            (16384, "{stages: 1}", 32),
            (262144, "{stages: 1, cp: auto}", 2),
            (262144, "{stages: 1, cp: 2}", 4),
            (262144, "{strategy: data}", 8),
            (262144, "{mesh: 8}", 8),
        ):
            keys = ("cluster.nodes=1", f"train.sequence_length={length}", f"parallel={parallel}")
            done = self.sbp("plan", self.saved(LLAMA), H100, *(f"--set={key}" for key in keys))
            self.assertIn(f"train.global_batch is not set; assuming {samples}\n", done.stderr)

    def test_a_llama4_without_experts_has_its_dense_width_in_every_layer(self):
        llama4 = LLAMA | {"model_type": "llama4_text", "head_dim": 8, "intermediate_size_mlp": 200}
        dense = self.json("inspect", self.saved(LLAMA | {"intermediate_size": 200}))
        for keys in ({"interleave_moe_layer_step": 0}, {"num_local_experts": 0}):
            found = self.json("inspect", self.saved(llama4 | keys))
            self.assertEqual(found["parameter_count"], dense["parameter_count"])

    def test_another_models_keys_are_skipped_in_a_saved_file_and_refused_in_ours(self):
        model = LLAMA | {"eos_token_id": [1, 2], "d_model": "any", "rope_scaling": {"factor": 8}}
        plain = self.json("plan", self.saved(LLAMA), H100)
        self.assertEqual(self.json("plan", self.saved(model), H100), plain)
        del model["d_model"]
        self.assertEqual(self.json("plan", "-", H100, input=f"model: {json.dumps(model)}"), plain)
        error = self.sbp("plan", "config.json", H100, "--set=model.n_layer=1", status=2).stderr
        self.assertIn("no key model.n_layer; did you mean model.num_hidden_layers?", error)

    def test_impossible_and_unsupported_models_are_refused(self):
        for more, words in (
            ({"model_type": "jamba"}, "not supported; export the model to ONNX"),
            ({"n_routed_experts": 64}, "n_routed_experts is 64"),
            ({"num_key_value_heads": 3}, "set model.num_key_value_heads to 1, 2, 4 or 8"),
            ({"num_attention_heads": 6}, "64 does not make 6 equal heads.* to 2, 4, 8, 16 or 32\n"),
            ({"num_attention_heads": 6, "num_key_value_heads": 3}, "heads; set model.head_dim"),
            ({"hidden_size": None}, "model.hidden_size is null"),
            ({"is_causal": None}, "model.is_causal is null"),
            ({"model_type": "bert", "is_causal": True}, "is_causal: true .* set model.is_decoder"),
            ({"pruned_heads": {"0": [1]}}, "not support model.pruned_heads"),
            ({"per_layer_config": {"0": {"head_dim": 4}}}, "not support model.per_layer_config"),
            ({"configuration_files": ["config.5.json"]}, "not support model.configuration_files"),
            ({"model_type": "mistral", "sliding_window": 0}, "window of 0 hides every key"),
            ({"model_type": "mistral", "layer_types": ["full_attention"]}, "lists 1, .* 2 layers"),
            ({"model_type": "qwen2", "layer_types": ["mamba"] * 2}, '"mamba" is not supported'),
            ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "is no window"),
            ({"model_type": "falcon", "num_ln_in_parallel_attn": 2}, "only Falcon's new_decoder"),
            (
                {"model_type": "falcon", "new_decoder_architecture": True, "parallel_attn": False},
                "set model.parallel_attn to true",
            ),
            ({"head_dim": 7}, "depth is 7, and must be even"),
            ({"model_type": "bert"}, "has 512 positions.*raise model.max_position_embeddings"),
            ({"model_type": "bert", "add_cross_attention": True}, "not support model.add_cross"),
            ({"model_type": "bert", "position_embedding_type": "relative_key"}, "use absolute"),
            ({"model_type": "albert", "num_hidden_groups": 3}, "at most num_hidden_layers"),
        ):
            flags = (H100, "--set=train.sequence_length=600")
            error = self.sbp("plan", self.saved(LLAMA | more), *flags, status=2).stderr
            self.assertRegex(error, words)

    def test_a_multimodal_config_is_planned_only_when_its_text_model_is_asked_for(self):
        text = LLAMA | {"model_type": "gemma3_text", "head_dim": 8}
        both = {"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 4}}
        alone = self.json("plan", self.saved(text), H100)
        self.assertIn("model.part: text", self.sbp("plan", self.saved(both), H100, status=2).stderr)
        part = self.json("plan", "config.json", H100, "--set=model.part=text")
        self.assertEqual(part["parameters"], alone["parameters"])

    def test_keys_that_make_another_t5_are_refused(self):
        for key, value in (
            ("is_causal", False),
            ("is_causal", True),
            ("tie_encoder_decoder", True),
        ):
            config = self.saved({"model_type": "t5", key: value})
            self.assertIn(f"model.{key}", self.sbp("plan", config, H100, status=2).stderr)

    def test_keys_that_ask_for_nothing_change_nothing(self):
        idle = {
            "pruned_heads": {},
            "quantization_config": None,
            "head_dim": None,
            "is_causal": True,
        }
        plain = self.sbp("plan", self.saved(LLAMA), H100)
        done = self.sbp("plan", self.saved(LLAMA | idle), H100)
        self.assertEqual((done.stdout, done.stderr), (plain.stdout, plain.stderr))

    def test_megatron_is_not_given_a_model_that_it_would_build_otherwise(self):
        for model_type, key, value in (
            ("llama", "is_causal", False),
            ("bert", "is_decoder", True),
            ("gpt2", "scale_attn_weights", False),
            ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ):
            config = self.saved({"model_type": model_type, key: value})
            done = self.sbp("plan", config, H100, "--set=parallel.target=megatron", status=2)
            self.assertIn(f"without its model.{key}", done.stderr)

    def test_null_key_value_heads_are_as_many_as_the_heads(self):
        for model_type in ("llama", "mistral", "qwen2"):
            model = LLAMA | {"model_type": model_type, "num_attention_heads": 16}
            plan = self.json("plan", self.saved(model | {"num_key_value_heads": None}), H100)
            keys = plan["parameters"]["model.layers.0.self_attn.k_proj.weight"]
            self.assertEqual(keys["shape"], [64, 64])

    def test_a_saved_value_is_overridden_even_if_it_would_be_refused(self):
        biased = LLAMA | {"attention_bias": True, "hidden_act": "silu"}
        expected = self.json("plan", self.saved(biased), H100)
        for key, saved in (
            ("model_type", "qwen3"),
            ("model_type", "mistral"),
            ("model_type", "gpt2"),
            ("hidden_act", "relu2"),
            ("hidden_size", None),
        ):
            config = self.saved(biased | {key: saved})
            flag = f"--set=model.{key}={biased[key]}"
            piped = json.dumps(biased | {key: saved})
            ours = f"model: {{from: {config}, {key}: {biased[key]}}}"
            self.assertEqual(self.json("plan", config, H100, flag), expected)
            self.assertEqual(self.json("plan", "-", H100, flag, input=piped), expected)
            self.assertEqual(self.json("plan", "-", H100, input=ours), expected)

    def test_another_model_type_neither_trips_over_saved_keys_nor_drops_saved_sizes(self):
        mistral = "--set=model.model_type=mistral"
        expected = self.json("plan", self.saved(LLAMA), H100, mistral)
        config = self.saved(LLAMA | {"attention_bias": False})
        self.assertEqual(self.json("plan", config, H100, mistral), expected)
        config = self.saved({"model_type": "gpt2", "n_embd": 64})
        done = self.sbp("plan", config, H100, mistral, status=2)
        self.assertIn("n_embd stands for hidden_size", done.stderr)

    def test_a_piped_t5_is_overridden_as_its_file_is(self):
        t5 = {"model_type": "t5", "num_layers": 1, "is_gated_act": True, "hidden_size": 32}
        flags = (H100, "--set=model.feed_forward_proj=relu", "--set=model.d_model=64")
        plan = self.json("plan", "-", *flags, input=json.dumps(t5))
        self.assertEqual(plan, self.json("plan", self.saved(t5), *flags))
        self.assertIn("encoder.block.0.layer.1.DenseReluDense.wi.weight", plan["parameters"])

    def test_advice_names_only_sizes_that_divide_the_key_value_heads_too(self):
        model = LLAMA | {"hidden_size": 56, "num_attention_heads": 28}
        flags = (H100, "--set=parallel.strategy=megatron", "--set=train.sequence_length=8")
        for shared, advice, sizes in (
            (4, "2 or 4", (2, 4)),
            (7, "7", (7,)),
            (1, "2, 4, 7, 14 or 28", (2, 4, 7)),
        ):
            config = self.saved(model | {"num_key_value_heads": shared})
            done = self.sbp("plan", config, *flags, "--set=parallel.mesh=1x8", status=1)
            self.assertIn(f"over 8 devices; use {advice}.", " ".join(done.stderr.split()))
            for size in sizes:
                self.sbp("plan", config, *flags, f"--set=parallel.mesh=1x{size}")

    def test_more_devices_than_key_value_heads_fail_megatron_and_not_auto(self):
        config = (self.saved(LLAMA), H100, "--set=parallel.mesh=4")
        done = self.sbp("plan", *config, "--set=parallel.strategy=megatron", status=1)
        self.assertRegex(done.stdout + done.stderr, r"(?s)2 heads do not split over 4.*mesh=2x2")
        plan = self.json("plan", *config, "--pin=*.attention=S2")
        op = next(op for op in plan["ops"] if op["type"] == "attention")
        self.assertEqual([i["layout"] for i in op["inputs"][:3]], ["(S(2))", "(B)", "(B)"])

    def test_hand_strategies_add_two_losses_before_they_reduce_them(self):
        config = (self.saved({"model_type": "bert", "num_hidden_layers": 1}), H100)
        for strategy in ("data", "megatron", "megatron, sequence_parallel: true"):
            plan = self.json("plan", *config, f"--set=parallel={{mesh: 2x2, strategy: {strategy}}}")
            moved = {
                reshard["tensor"]
                for reshard in plan["reshards"]
                if any(step["collective"] == "all_reduce" for step in reshard["steps"])
            }
            self.assertTrue(moved)
            self.assertFalse(moved & {"loss.tokens", "loss.sentences"}, strategy)

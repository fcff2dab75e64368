import json
import os

from tests.support.command import MT5, CommandTest

GPU = "--set=cluster.device=rtx3080ti"
SAVED = """cfg: {hidden_layers: 99}
dataloader:
  train:
    collate_fn: !!python/object:projects.T5.collate {max_seq_length: 64, targets_length: 16}
model:
  _target_: projects.MT5.mt5_model.MT5ForPreTraining
  cfg: {head_size: 16, hidden_layers: 2, hidden_size: 96, intermediate_size: 128, model_type: mt5,
    num_attention_heads: 4, relative_attention_num_buckets: 32, vocab_size: 500}
train:
  activation_checkpoint: {enabled: true}
  amp: {enabled: true}
  dist: {data_parallel_size: 2, num_gpus_per_node: 4, num_nodes: 1, pipeline_num_layers: 10000,
    pipeline_parallel_size: 1, tensor_parallel_size: 2}
  global_batch_size: null
  num_accumulation_steps: 3
  train_micro_batch_size: 4
  zero_optimization: {enabled: false, stage: 1}
"""
OURS = """model: {model_type: mt5, d_kv: 16, num_layers: 2, d_model: 96, d_ff: 128,
  num_heads: 4, vocab_size: 500}
train: {global_batch: 24, accumulation: 3, sequence_length: 64, target_length: 16,
  precision: fp16}
parallel: {mesh: 2x2}
"""
BY_HAND = (
    "--set=parallel={strategy: megatron, zero: 0, recompute: full}",
    "--pin=*.relative_attention_bias.weight=B,B",
    "--pin=lm_head.weight=B,B",
    "--pin=lm_head=S0,B",
    "--pin=loss.*=S0,B",
)
SMALL = {
    "hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "max_position_embeddings": 16,
    "num_attention_heads": 4,
    "vocab_size": 90,
}
TRAIN = {"train_micro_batch_size": 2, "dist": {"tensor_parallel_size": 2}}
QWEN2 = "projects.Qwen.qwen2.Qwen2ForCausalLM"
EMBEDDING = "model.embed_tokens.weight"


class LiBai(CommandTest):
    def saved(self, target=QWEN2, cfg=SMALL, **sections):
        (self.folder / "run").mkdir(exist_ok=True)
        config = {"model": {"_target_": target, "cfg": cfg}, "train": TRAIN} | sections
        (self.folder / "run/config.yaml").write_text(json.dumps(config))
        return "run/config.yaml"

    def with_tokenizer(self, name, **arguments):
        tokenizer = {"_target_": f"libai.tokenizer.{name}", "vocab_file": "tokens"} | arguments
        return self.saved(tokenization={"make_vocab_size_divisible_by": 3, "tokenizer": tokenizer})

    def shape(self, config, parameter, *flags):
        return self.json("plan", config, GPU, *flags)["parameters"][parameter]["shape"]

    def test_the_vocabulary_is_the_tokenizers_padded_for_the_tensor_axis(self):
        entries = json.dumps({f"t{i}": i for i in range(13)}).encode()
        pieces = b"\x0a\x03\x0a\x01a" * 3 + b"\x12\x81\x01" + bytes(129)
        for name, content, arguments, size in (
            ("GPT2Tokenizer", entries, {}, 18),
            ("Qwen2Tokenizer", entries, {}, 18),
            ("BertTokenizer", b"a\nb\nc\nd\ne\nf\n", {}, 6),
            ("BertTokenizer", b"a\r\nb\r\nc\rd\ne\nf\na", {}, 6),
            ("BertTokenizer", b"a\nb\nc\rd\ne\n\ng", {}, 12),
            ("T5Tokenizer", pieces, {}, 108),
            ("T5Tokenizer", pieces, {"extra_ids": 3}, 6),
            ("LlamaTokenizer", pieces, {}, 90),
        ):
            (self.folder / "tokens").write_bytes(content)
            config = self.with_tokenizer(name, **arguments)
            self.assertEqual(self.shape(config, EMBEDDING), [size, 32], content)
        (self.folder / "run/tokens").write_text("beside the config\n")
        self.assertEqual(self.shape(self.with_tokenizer("BertTokenizer"), EMBEDDING), [6, 32])

    def test_without_the_tokenizers_file_it_asks_for_the_size(self):
        os.mkfifo(self.folder / "pipe")
        (self.folder / "cut").write_bytes(b"\x0a\x7fprivate\xff")
        for name, file in (
            ("GPT2Tokenizer", "absent"),
            ("GPT2Tokenizer", "pipe"),
            ("GPT2Tokenizer", "cut"),
            ("BertTokenizer", "cut"),
            ("T5Tokenizer", "cut"),
            ("OwnTokenizer", "cut"),
        ):
            config = self.with_tokenizer(name, vocab_file=file)
            error = self.sbp("plan", config, GPU, status=2).stderr
            self.assertRegex(error, "--set model.vocab_size=N, .* multiple of 6")
            self.assertNotIn("private", error)
            self.assertEqual(self.shape(config, EMBEDDING, "--set=model.vocab_size=12"), [12, 32])

    def test_pretrained_weights_bring_their_sizes(self):
        config = self.saved(cfg=SMALL | {"pretrained_model_path": "hf"})
        self.assertIn("--set model.from=", self.sbp("plan", config, GPU, status=2).stderr)
        theirs = {
            "model_type": "qwen2",
            "vocab_size": 70,
            "hidden_size": 64,
            "num_hidden_layers": 1,
        }
        (self.folder / "theirs.json").write_text(json.dumps(theirs))
        flags = ("--set=model.from=theirs.json", "--set=train.sequence_length=8")
        self.assertEqual(self.shape(config, EMBEDDING, *flags), [70, 64])
        (self.folder / "hf").mkdir()
        (self.folder / "theirs.json").rename(self.folder / "hf/config.json")
        self.assertEqual(self.shape(config, EMBEDDING), [70, 64])

    def test_qwen2_has_biases_no_grouped_queries_and_a_whole_head(self):
        config = self.saved(cfg=SMALL | {"num_key_value_heads": 2})
        self.assertEqual(self.shape(config, "model.layers.0.self_attn.k_proj.bias"), [32])
        hand = self.json(
            "plan",
            config,
            GPU,
            *BY_HAND[2:],
            "--set=parallel={strategy: megatron, zero: 0, recompute: none}",
        )
        libai = self.json("plan", config, GPU)["hand_plans"]["libai"]
        self.assertEqual(libai["peak_bytes"], hand["peak_bytes"])

    def test_an_eager_run_has_no_amp_zero_or_checkpointing(self):
        on = SAVED.replace("enabled: false", "enabled: true")
        eager = self.json("plan", "-", GPU, input=on + "graph: {enabled: false}")
        off = SAVED.replace("enabled: true", "enabled: false")
        self.assertEqual(eager, self.json("plan", "-", GPU, input=off))

    def test_a_t5_with_relative_positions_and_no_type_is_an_mt5(self):
        saved = SAVED.replace(" model_type: mt5,", "").replace("MT5ForPre", "T5ForPre")
        self.assertEqual(
            self.json("plan", "-", GPU, input=saved), self.json("plan", "-", GPU, input=SAVED)
        )

    def test_a_model_without_a_cfg_is_not_one_of_ours(self):
        config = self.saved(model={"_target_": "projects.mine.GPT", "n_embd": 8})
        error = self.sbp("plan", config, GPU, status=2).stderr
        self.assertIn("is for projects.mine.GPT, and sbp builds only", error)

    def test_it_plans_as_our_own_config_does_beside_its_hand_plan(self):
        plan = self.json("plan", "-", GPU, input=SAVED)
        hand = self.json("plan", "-", GPU, *BY_HAND, input=OURS)
        libai = plan["hand_plans"].pop("libai")
        self.assertEqual(plan, self.json("plan", "-", GPU, input=OURS))
        for key in ("step_seconds", "peak_bytes"):
            self.assertEqual(libai[key], hand[key])
        other = self.json("plan", "-", GPU, "--set=parallel.mesh=4", "--pin=*.q=B", input=SAVED)
        self.assertEqual(other["hand_plans"]["libai"], libai)

    def test_the_mt5_run_is_the_example_config(self):
        saved = self.public_data("libai/mt5-reconstructed.yaml")
        plan = self.json("plan", saved, GPU, "--set=cluster.network=100Gb/s")
        self.assertGreater(plan["hand_plans"].pop("libai")["step_seconds"], plan["step_seconds"])
        self.assertEqual(plan, self.json("plan", MT5))
        self.assertRegex(
            self.sbp("plan", saved, GPU).stdout, r"libai .* own plan: DP 4 x TP 2, ZeRO 2"
        )

    def test_gpt_and_bert_are_planned_and_others_refused_by_name(self):
        # The counts are those of transformers at these files' sizes.
        for name, tokens, count in (("gpt2", 50257, 124_439_808), ("bert", 30522, 94_346_044)):
            vocabulary = f"--set=model.vocab_size={tokens}"
            plan = self.json("plan", self.public_data(f"libai/{name}.yaml"), GPU, vocabulary)
            self.assertEqual(plan["parameter_count"], count)
            costs = ("step_seconds", "peak_bytes")
            self.assertTrue(any(plan["hand_plans"]["libai"][key] > plan[key] for key in costs))
        done = self.sbp("plan", self.public_data("libai/vision-python-tags.yaml"), GPU, status=2)
        self.assertRegex(done.stderr, r"yaml:\d+: .* is for \S*Vision\S*, and sbp builds only")

    def test_a_llama_takes_its_sizes_from_the_file(self):
        saved = SAVED.replace("MT5ForPreTraining", "LlamaForCausalLM")
        saved = saved.replace("head_size", "max_position_embeddings")
        parameters = self.json("plan", "-", GPU, input=saved)["parameters"]
        self.assertEqual(parameters["model.layers.1.mlp.up_proj.weight"]["shape"], [128, 96])

    def test_a_pipeline_is_kept(self):
        saved = SAVED.replace("pipeline_parallel_size: 1", "pipeline_parallel_size: 2")
        done = self.sbp("plan", "-", GPU, input=saved.replace("num_nodes: 1", "num_nodes: 2"))
        self.assertRegex(done.stdout, r"(?s)\n2 stages of mesh .*own plan: DP 2 x TP 2 x PP 2")

    def test_what_is_refused_plans_with_the_flag_that_the_message_gives(self):
        for saved, words, flag in (
            (SAVED.replace("ForPreTraining", "Encoder"), "MT5Encoder", "model.model_type=mt5"),
            (SAVED.replace("head_size", "adapter_layer"), "whole pre", "model.model_type=mt5"),
            (SAVED + "optim: {_target_: a.SGD}", "is SGD", "train.optimizer.type=adamw"),
        ):
            error = self.sbp("plan", "-", GPU, input=saved, status=2).stderr
            self.assertRegex(error, f"{words}.* --set {flag}")
            self.sbp("plan", "-", GPU, "--set", flag, input=saved)

    def test_a_size_that_is_missing_or_wrong_can_be_set(self):
        saved = SAVED.replace("intermediate_size: 128, ", "").replace("size: 500", "size: many")
        flags = ("--set=model.d_ff=128", "--set=model.vocab_size=500")
        self.assertEqual(
            self.json("plan", "-", GPU, *flags, input=saved),
            self.json("plan", "-", GPU, input=SAVED),
        )

    def test_faults_are_refused_with_their_line(self):
        for old, new, words in (
            ("MT5ForPreTraining", "Swin", ":6: this LiBai config is for"),
            ("hidden_size: 96, ", "", ":7: model.cfg.hidden_size is missing"),
            ("vocab_size: 500", "vocab_size: many", ':8: model.vocab_size: "many"'),
            ("num_nodes: 1", "num_nodes: 2", ":12: train.dist has 8 GPUs"),
            ("global_batch_size: null", "global_batch_size: 32", ":14: global_batch_size is 32"),
            ("amp: {enabled: true}", "amp: {enabled: half}", ":11: train.amp.enabled"),
        ):
            done = self.sbp("plan", "-", GPU, input=SAVED.replace(old, new), status=2)
            self.assertIn(words, done.stderr)

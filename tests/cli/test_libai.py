import unittest

from support import MT5, CommandTest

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


class LiBai(CommandTest):
    def test_it_plans_as_our_own_config_does_beside_its_hand_plan(self):
        plan = self.json("plan", "-", GPU, input=SAVED)
        hand = self.json("plan", "-", GPU, *BY_HAND, input=OURS)
        libai = plan["hand_plans"].pop("libai")
        self.assertEqual(plan, self.json("plan", "-", GPU, input=OURS))
        self.assertEqual(libai, {key: hand[key] for key in ("step_seconds", "peak_bytes")})
        other = self.json("plan", "-", GPU, "--set=parallel.mesh=4", "--pin=*.q=B", input=SAVED)
        self.assertEqual(other["hand_plans"]["libai"], libai)

    def test_the_mt5_run_is_the_example_config(self):
        saved = self.public_data("libai/mt5-reconstructed.yaml")
        plan = self.json("plan", saved, GPU, "--set=cluster.network=100Gb/s")
        self.assertGreater(plan["hand_plans"].pop("libai")["step_seconds"], plan["step_seconds"])
        self.assertEqual(plan, self.json("plan", MT5))
        self.assertRegex(self.sbp("plan", saved, GPU).stdout, r"libai .*\n.*mesh 4x2, .* ZeRO 2")

    def test_gpt_and_bert_are_planned_and_others_refused_by_name(self):
        # The counts are those of transformers at these files' sizes.
        for name, count in (("gpt2", 124_439_808), ("bert", 94_346_044)):
            plan = self.json("plan", self.public_data(f"libai/{name}.yaml"), GPU)
            self.assertEqual(plan["parameter_count"], count)
            self.assertGreater(plan["hand_plans"]["libai"]["peak_bytes"], plan["peak_bytes"])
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
        self.assertRegex(done.stdout, r"(?s)\n2 stages of mesh .*own plan: 2 stages of mesh")

    def test_what_is_planned_in_place_of_something_else_is_said(self):
        saved = SAVED.replace("MT5ForPreTraining", "T5EncoderModel") + "optim: {_target_: a.SGD}"
        self.assertRegex(self.sbp("plan", "-", GPU, input=saved).stderr, "(?s)T5EncoderModel.*SGD")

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


if __name__ == "__main__":
    unittest.main()

"""sbp train, eval and samples for causal models. tests/frameworks sets them beside transformers."""

import json
import shutil
import struct
import unittest

from tests.support.command import ROOT, CommandTest, read_tensors, write_tensors

GOLDEN = ROOT / "tests/data/causal-golden"
CORPUS = ROOT / "tests/data/stored/corpus.txt"
LLAMA = {"model_type": "llama", "vocab_size": 384, "hidden_size": 16, "intermediate_size": 24}
LLAMA |= {"num_attention_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.2}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 1}
PAIRS = [("ab", "cde"), ("f", "g"), ("", "hi"), ("jklmnopqrstuvwxyz", "1"), ("2", "3" * 20)]


def ids(text):
    return [byte + 3 for byte in text.encode()]


class Causal(CommandTest):
    def config(self, model=LLAMA, data=None, **train):
        settings = {"model": model, "data": data or {"text": str(CORPUS)}}
        settings["train"] = {"steps": 4, "global_batch": 4, "sequence_length": 12} | train
        (self.folder / "run.yaml").write_text(json.dumps(settings))
        return "run.yaml"

    def golden(self, family, **train):
        data = {"batch": str(GOLDEN / family / "batch.safetensors")}
        return self.config(
            {"from": str(GOLDEN / family)}, data, global_batch=12, sequence_length=11, **train
        )

    def losses(self, *args, **options):
        lines = self.sbp("train", *args, "--metrics=-", **options).stdout.splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def samples(self, config, count):
        lines = self.sbp("samples", config, "--json", f"--count={count}").stdout.splitlines()
        return [json.loads(line) for line in lines]

    def assert_close(self, got, expected):
        for a, b in zip(got, expected, strict=True):
            self.assertAlmostEqual(a / b, 1, delta=1e-5)

    def assert_refused(self, words, *args, **options):
        self.assertIn(words, self.sbp("train", *args, status=2, **options).stderr)

    def pairs(self, **data):
        lines = [json.dumps({"input": a, "target": b}) + "\n" for a, b in PAIRS]
        (self.folder / "pairs.jsonl").write_text("".join(lines))
        return {"pairs": "pairs.jsonl"} | data

    def test_each_token_of_a_window_is_the_label_of_the_one_before(self):
        for sample in self.samples(self.config(), 6):
            self.assertEqual(sample["input_ids"][1:], sample["shift_labels"][:-1])
            window = sample["input_ids"] + sample["shift_labels"][-1:]
            self.assertIn(bytes(id - 3 for id in window), CORPUS.read_bytes())
        self.assertRegex(self.sbp("samples", "run.yaml").stdout, r"^sample 1: 12 tokens\n  text: ")

    def test_only_a_pairs_target_has_labels_and_each_side_keeps_its_share(self):
        found = {}
        for sample in self.samples(self.config(data=self.pairs()), 5):
            found[sample["inputs"][0]] = [id for id in sample["shift_labels"] if id >= 0]
        expected = {"ab": [*ids("cde"), 1], "f": [*ids("g"), 1], "h": [*ids("i"), 1]}
        self.assertEqual(found, expected | {"pqrstuvwxyz": [*ids("1"), 1], "2": ids("3" * 12)})
        self.assertIn("where a pair has over 13 tokens", self.sbp("train", "run.yaml").stderr)

    def test_packed_pairs_have_the_loss_of_single_ones(self):
        totals = [
            self.json("eval", self.config(data=self.pairs(pack=pack))) for pack in (False, True)
        ]
        self.assertEqual([total["labels"] for total in totals], [22, 22])
        self.assert_close([totals[0]["loss"]], [totals[1]["loss"]])
        gpt2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "vocab_size": 384}
        self.assert_refused("learns its positions", self.config(gpt2, self.pairs(pack=True)))

    def test_a_run_resumes_on_other_ranks_as_if_it_had_not_stopped(self):
        for family, train in [
            ("deepseek_v3", {}),
            ("gpt2", {"frozen": ["transformer.wte", "*.mlp"]}),
            ("mixtral", {"lora": {"rank": 2}}),
            ("qwen3", {"lora": {"rank": 2}, "weights": "random"}),
        ]:
            with self.subTest(family):
                flags = self.golden(family, **train), f"--save={family}"
                got = self.losses(*flags, "--stop-after=2", "--set=parallel.strategy=fsdp", ranks=2)
                got += self.losses(*flags, f"--resume={family}", "--set=parallel.stages=3", ranks=3)
                self.assert_close(got, self.losses(flags[0]))
                saved = {path.name for path in (self.folder / family / "latest").glob("*model*")}
                expected = {"adapter_model.safetensors"} if "lora" in train else set()
                self.assertEqual(
                    saved, expected | (set() if family == "mixtral" else {"model.safetensors"})
                )

    def test_frozen_weights_are_saved_as_they_were(self):
        self.sbp("train", self.golden("llama", frozen=["*.self_attn"]), "--save=run")
        source = read_tensors(GOLDEN / "llama/model.safetensors")
        for name, (_, _, data) in read_tensors(self.folder / "run/model.safetensors").items():
            halves = b"".join(data[at + 2 : at + 4] for at in range(0, len(data), 4))
            self.assertEqual(halves == source[name][2], "self_attn" in name, name)

    def test_adapters_resume_only_as_they_were_trained(self):
        shutil.copytree(GOLDEN / "llama", self.folder / "base")
        flags = self.golden("llama", lora={"rank": 2}), "--set=model.from=base", "--save=run"
        self.sbp("train", *flags, "--stop-after=2")
        flags += ("--resume=run",)
        self.assert_refused(
            "train.lora.rank 2, and that is now 3", *flags, "--set=train.lora.rank=3"
        )
        self.assert_refused("train.lora.alpha to 2", *flags, "--set=train.lora.alpha=3")
        self.assert_refused(
            "make train.lora.targets match", *flags, "--set=train.lora.targets=q_proj"
        )
        self.assert_refused(
            "is of another model: hidden_act", *flags, "--set=model.hidden_act=relu"
        )
        tensors = read_tensors(self.folder / "base/model.safetensors")
        tensors["model.norm.weight"] = ("F32", [18], bytes(4 * 18))
        write_tensors(self.folder / "base/model.safetensors", tensors)
        self.assert_refused("is not the model that the adapters", *flags)
        self.assertIn("train.lora.weights", self.sbp("eval", "run", status=2).stderr)

    def test_an_evaluation_of_adapters_gives_the_next_steps_loss(self):
        config = self.golden("gemma2", lora={"rank": 2})
        self.sbp("train", config, "--save=run", "--stop-after=3")
        got = self.json("eval", config, "--set=train.lora.weights=run")["loss"]
        self.assert_close([got], self.losses(config)[-1:])

    def test_adapters_that_peft_would_compute_otherwise_are_refused(self):
        config = self.golden("llama", lora={"rank": 2})
        self.sbp("train", config, "--save=run", "--stop-after=1")
        shutil.copytree(self.folder / "run/latest", self.folder / "peft")
        (self.folder / "peft/training.json").unlink()
        path = self.folder / "peft/adapter_config.json"
        saved = json.loads(path.read_text())
        for more, words in [
            ({"use_dora": False, "loftq_config": {}, "arrow_config": None}, None),
            ({"init_lora_weights": "gaussian"}, None),
            ({"init_lora_weights": "pissa"}, "init_lora_weights"),
            ({"layer_replication": [[0, 2]]}, "layer_replication"),
            ({"use_next_years_lora": True}, "use_next_years_lora"),
            ({"alpha_pattern": {"q_proj": 32}}, "q_proj its own alpha"),
            ({"rank_pattern": {"q_proj": 4}}, "q_proj its own alpha"),
        ]:
            path.write_text(json.dumps(saved | more))
            done = self.sbp("eval", config, "--set=train.lora.weights=peft", status=2 * bool(words))
            self.assertIn(words or "", done.stderr)

    def test_adapters_beside_their_model_do_not_go_unused(self):
        self.sbp("train", self.config(lora={"rank": 2}), "--save=run", "--stop-after=1")
        flags = "eval", self.config(), "--set=model.from=run"
        self.assertIn("would go unused", self.sbp(*flags, status=2).stderr)
        self.sbp(*flags, "--set=train.lora={rank: 2, weights: run}")

    def test_a_checkpoint_with_other_kinds_of_layers_is_refused(self):
        flags = self.golden("gemma2"), "--save=run", "--resume=run"
        self.sbp("train", *flags, "--stop-after=1")
        other = f"--set=model.layer_types={['full_attention'] * 4}"
        self.assert_refused("layer 0 has sliding_attention there", *flags, other)

    def test_a_checkpoint_of_another_model_is_refused(self):
        flags = self.config(), "--save=run", "--resume=run"
        self.sbp("train", *flags, "--stop-after=1")
        self.assert_refused(
            "rope_theta is not set there and 5 here", *flags, "--set=model.rope_theta=5"
        )
        self.sbp("train", *flags, "--set=model.attention_dropout=0.1")

    def test_buffers_grow_if_there_is_room_and_else_the_run_says_what_to_plan_for(self):
        flags = (
            self.golden("gpt_oss", accumulation=1),
            "--set=parallel={ep: 2, stages: 1, recompute: none, zero: 0, headroom: 0}",
        )
        self.assertIn(
            "times its share of the experts' rows", self.sbp("train", *flags, ranks=2).stderr
        )
        cluster = "--set=cluster={device: cpu, nodes: 1, devices_per_node: 2, reserved: 0}"
        plan = self.json("plan", *flags, cluster)
        (self.folder / "plan.json").write_text(json.dumps(plan))
        tight = cluster, f"--set=cluster.memory={plan['peak_bytes'] + 1000}B", "--plan=plan.json"
        self.assert_refused(
            "plan for that with train.expert_imbalance: ", flags[0], *tight, ranks=2
        )

    def test_what_cannot_be_trained_is_refused_and_its_plan_says_so(self):
        for model, train, words in [
            ({"model_type": "llama4", "num_hidden_layers": 2}, {}, "does not train llama4"),
            ({"model_type": "qwen3_5", "num_hidden_layers": 2}, {}, "does not train qwen3_5"),
            ({"model_type": "bert"}, {}, "does not train bert"),
            (LLAMA | {"is_causal": False}, {}, "sees its labels"),
            (LLAMA | {"rope_scaling": {"rope_type": "mine"}}, {}, "does not know this RoPE"),
            (MIXTRAL | {"router_jitter_noise": 0.1}, {}, "no noise"),
            (MIXTRAL, {"lora": {"rank": 1, "dropout": 0.1}}, "no dropout"),
        ]:
            with self.subTest(words):
                config = self.config(model, **train)
                self.assert_refused(words, config, "--save=run")
                self.assertFalse((self.folder / "run").exists())
                cluster = "--set=cluster={device: h200, nodes: 1, devices_per_node: 8}"
                self.assertIn(words, self.json("plan", config, cluster)["software"]["cannot_train"])
                self.assertIn("sbp train cannot run this", self.sbp("plan", config, cluster).stdout)
        self.assertNotIn("cannot", self.sbp("plan", self.config(), cluster).stdout)

    def test_a_batch_that_transformers_would_read_otherwise_is_refused(self):
        def tensor(*values):
            return "I32", [1, 4], struct.pack("<4i", *values)

        for words, extra in {
            "follows padding": {"attention_mask": tensor(1, 1, 0, 0)},
            "position_ids": {"position_ids": tensor(0, 1, 0, 1)},
        }.items():
            batch = dict.fromkeys(("input_ids", "labels"), tensor(5, 6, 7, 8))
            write_tensors(self.folder / "batch.safetensors", batch | extra)
            self.assert_refused(words, self.config(data={"batch": "batch.safetensors"}))

    def test_the_loss_never_holds_all_logits(self):
        config = self.config(
            LLAMA | {"vocab_size": 30000}, sequence_length=1024, accumulation=1, steps=1
        )
        (step,) = self.sbp("train", config, "--metrics=-").stdout.splitlines()
        self.assertLess(json.loads(step)["peak_bytes"], 4 * 1024 * 30000 * 4 / 4)

    def test_the_example_of_a_graph_learns_alike_in_a_pipeline(self):
        flags = "train.accumulation", "4", "train.steps", "100"
        runs = [
            self.run_program("train_graph", *flags, *more, ranks=2).stdout.split()
            for more in [(), ("parallel", "{stages: 2, schedule: zero_bubble}")]
        ]
        self.assertEqual(runs[0][-5], runs[1][-5])
        self.assertLess(max(float(words[-1]) for words in runs), float(runs[0][-5]) / 100)


if __name__ == "__main__":
    unittest.main()

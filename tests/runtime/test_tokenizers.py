"""Which tokenizer and which weights a run gets from a model's folder."""

import json
import shutil

from tests.support.command import RUN, CommandTest, read_tensors, write_tensors

LETTERS = [
    [letter, -5.0] for letter in "\u2581abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.,"
]
SENTINELS = [f"<extra_id_{k}>" for k in reversed(range(10))]
VOCABULARY = [[name, 0.0] for name in ("<pad>", "</s>", "<unk>")] + LETTERS
TOKENIZER = {
    "added_tokens": [{"id": len(VOCABULARY) + i, "content": s} for i, s in enumerate(SENTINELS)],
    "normalizer": None,
    "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581"},
    "model": {"type": "Unigram", "unk_id": 2, "vocab": VOCABULARY},
}
FROM = "--set=model={from: model}"


class Pretrained(CommandTest):
    """`model` has weights and no tokenizer."""

    def setUp(self):
        super().setUp()
        self.model = self.folder / "model"
        self.model.mkdir()
        for name in ("config.json", "model.safetensors"):
            shutil.copy(RUN.parent / "checkpoint-1" / name, self.model)

    def add_tokenizer(self, **changes):
        (self.model / "tokenizer.json").write_text(json.dumps(TOKENIZER | changes))

    def train(self, *flags, **options):
        return self.sbp("train", RUN, FROM, "--stop-after=1", "--json", *flags, **options)

    def refusal(self, *flags):
        return self.train(*flags, status=2).stderr


class Tokenizers(Pretrained):
    def test_pretrained_weights_meet_bytes_only_if_asked(self):
        self.assertIn("came without a tokenizer.json or a spiece.model", self.refusal())
        self.assertIn("tokenizer: bytes", self.train("--set=data.tokenizer=bytes").stderr)
        shutil.copy(RUN.parent / "checkpoint-1/tokenizer_config.json", self.model)
        self.assertIn("tokenizer: bytes", self.train().stderr)

    def test_the_models_own_is_used_saved_and_resumed(self):
        self.add_tokenizer()
        own = self.train("--save=run")
        self.assertIn("tokenizer: model/tokenizer.json", own.stderr)
        self.assertNotIn("warning", own.stderr)
        given = self.train("--set=data.tokenizer=model/tokenizer.json")
        on_bytes = self.train("--set=data.tokenizer=bytes")
        self.assertIn("bytes, is not the model's own", on_bytes.stderr)
        losses = [json.loads(done.stdout)["loss"] for done in (own, given, on_bytes)]
        self.assertTrue(losses[0] == losses[1] != losses[2], losses)
        self.assertEqual(json.loads((self.folder / "run/tokenizer.json").read_text()), TOKENIZER)
        described = json.loads((self.folder / "run/tokenizer_config.json").read_text())
        self.assertEqual(described, {"tokenizer_class": "T5Tokenizer", "extra_ids": 10})
        resumed = self.sbp("train", RUN, "--resume=run")
        self.assertIn("tokenizer: run/step-1/tokenizer.json", resumed.stderr)
        self.assertNotIn("warning", resumed.stderr)
        self.add_tokenizer(model=TOKENIZER["model"] | {"vocab": [*VOCABULARY[:3], *LETTERS[::-1]]})
        other = self.refusal("--resume=run", "--set=data.tokenizer=model")
        self.assertIn("run/step-1 was trained with another tokenizer", other)

    def test_one_that_sentencepiece_cannot_repeat_is_refused(self):
        for changes, cause in (
            ({"normalizer": {"type": "Lowercase"}}, "cannot repeat its Lowercase step"),
            ({"model": {"type": "BPE", "vocab": {"a": 0}}}, "no Unigram tokenizer"),
            ({"model": {"unk_id": 2, "vocab": VOCABULARY * 2}}, "is damaged"),
        ):
            self.add_tokenizer(**changes)
            self.assertRegex(self.refusal(), f"model/tokenizer.json: .*{cause}")
        (self.model / "tokenizer.json").unlink()
        (self.model / "spiece.model").symlink_to("absent")
        self.assertIn("spiece.model: it is a link to a file that is missing", self.refusal())

    def test_text_in_a_script_that_it_does_not_know_is_refused(self):
        self.add_tokenizer()
        (self.folder / "zh.txt").write_text("张量在每个轴上被切分, 广播或部分求和.\n" * 50)
        text = "--set=data.text=zh.txt"
        self.assertRegex(
            self.refusal(text), r"33% of the text's tokens, .* are unknown.*max_unknown"
        )
        self.train(text, "--set=data.max_unknown=0.9")
        (self.folder / "zh.txt").write_text(("some plain words of it " + "张量" * 10 + "\n") * 50)
        self.assertRegex(self.refusal(text), r" 4% of the text's tokens, with 53% of its letters")


class Weights(Pretrained):
    def test_weights_that_are_not_read_are_named(self):
        self.add_tokenizer()
        weights = self.model / "model.safetensors"
        for name in ("model.fp16.safetensors", "model-00001-of-00002.safetensors", "tf_model.h5"):
            weights = weights.rename(self.model / name)
            self.assertIn(f"cannot read model/{name}", self.refusal())
        self.assertNotIn("warning", self.train("--set=train.weights=random").stderr)
        weights.unlink()
        self.assertIn("there are no weights beside", self.train().stderr)
        for name in ("model.safetensors.index.json", "model.safetensors"):
            (self.model / name).symlink_to("../blobs/absent")
            self.assertIn(f"{name}: it is a link to a file that is missing", self.refusal())

    def test_weights_of_another_kind_than_the_config_says_are_refused(self):
        self.add_tokenizer()
        config = json.loads((self.model / "config.json").read_text())
        for more, cause in (
            ({"quantization_config": {"load_in_8bit": True}}, "quantised weights"),
            ({"transformers_weights": "best.safetensors"}, "is best.safetensors"),
        ):
            (self.model / "config.json").write_text(json.dumps(config | more))
            self.assertIn(cause, self.refusal())
        (self.model / "config.json").write_text(json.dumps(config))
        (self.folder / "c.yaml").write_text(f"model: {{from: model}}\ndata: {{text: '{RUN}'}}")
        tensors = read_tensors(self.model / "model.safetensors")
        deeper = {n.replace("block.0", "block.1"): t for n, t in tensors.items()}
        write_tensors(self.model / "model.safetensors", deeper | tensors)
        error = self.sbp(
            "train",
            "c.yaml",
            "--set=train.sequence_length=16",
            "--set=data.max_unknown=1",
            status=2,
        ).stderr
        self.assertRegex(error, r"holds \w+.block.1.*which the model does not have")

    def test_no_output_replaces_a_file_of_the_model_or_another_output(self):
        self.add_tokenizer()
        (self.folder / "hard").hardlink_to(self.model / "model.safetensors")
        for path in (*self.model.iterdir(), self.folder / "hard"):
            before = path.read_bytes()
            self.assertIn("would replace model.from", self.refusal("--metrics", path))
            self.assertEqual(path.read_bytes(), before)
        given = "--set=data.tokenizer=model", "--trace=model/tokenizer.json"
        self.assertIn(
            "would replace data.tokenizer", self.sbp("train", RUN, *given, status=2).stderr
        )
        self.assertIn("both write", self.refusal("--metrics=m", "--trace=./m"))
        self.train("--metrics=model/metrics.jsonl")

"""The real t5-small: its tokenizer in both forms, and continuing to train it."""

import json
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
TEXTS = [
    "The house is wonderful, isn't it?  It cost $1,250,000 in 2019 \u2014 \u201ctoo much\u201d.",
    "Größere Städte wie München übertreffen die Erwartungen; der Fußgängerübergang misst 3,5 m.",
    "张量在每个轴上被切分、广播或部分求和。它有 8 个 GPU\uff0c每个 80GB。",
    "Hmmm... 0x77777777 and 809999905 tie, as do **** and |----|.",
    " Lines\nand\ttabs\r\n\n and\u00a0other\u3000spaces ",
    "\ufb01ne \u2460 \uff21\uff22\uff23 Cafe\u0301 \U0001f600 {braces} `ticks`",
    "The <extra_id_0> walks in<extra_id_12>the <unk> park.</s> <pad> a < b <extra_id_100>",
]


class T5Small(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        try:
            files = ["*.json", "model.safetensors", "spiece.model"]
            cls.hub = Path(snapshot_download("google-t5/t5-small", allow_patterns=files))
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            raise unittest.SkipTest(f"t5-small cannot be downloaded: {error}") from error
        cls.saved = cls.folder / "saved"
        AutoTokenizer.from_pretrained(cls.hub).save_pretrained(cls.saved)
        AutoModelForSeq2SeqLM.from_pretrained(cls.hub).save_pretrained(cls.saved)

    def copy(self, name, *files):
        (self.folder / name).mkdir()
        for file in ("config.json", *files):
            shutil.copy(self.hub / file, self.folder / name)
        return self.folder / name

    def check_ids(self, model, texts):
        corpus = self.folder / "corpus.jsonl"
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        printed = subprocess.check_output([BUILD / "tests/print_ids", model, corpus], text=True)
        sentinel, *ids = map(int, printed.split())
        tokenizer = AutoTokenizer.from_pretrained(model)
        self.assertEqual(sentinel, tokenizer.convert_tokens_to_ids("<extra_id_0>"))
        self.assertEqual(ids, [id for text in texts for id in tokenizer(text).input_ids])

    def test_the_ids_are_those_of_transformers_from_both_forms(self):
        self.assertFalse((self.saved / "spiece.model").exists())
        pieces = self.copy("pieces", "spiece.model", "tokenizer_config.json")
        long = (ROOT / "tests/data/stored/corpus.txt").read_text() * 20 + " ".join(TEXTS)
        for model in (self.saved, self.hub, pieces):
            with self.subTest(model.name):
                self.check_ids(model, [*TEXTS, long])

    def test_added_tokens_keep_their_ids(self):
        model = self.copy("added")
        tokenizer = AutoTokenizer.from_pretrained(self.hub)
        tokenizer.add_tokens(["{", "}", "张量", "wonderful", "ticks`"])
        tokenizer.save_pretrained(model)
        self.check_ids(model, TEXTS)

    def test_it_still_translates_after_some_steps_on_two_ranks(self):
        run = self.folder / "run"
        command = [ROOT / "scripts/mpirun.sh", "-n", "2", BUILD / "bin/sbp", "train", self.saved]
        command += ["--set=train={steps: 4, global_batch: 4, sequence_length: 64}", "--json"]
        command += [f"--set=data.text={ROOT}/docs/concepts.md", f"--save={run}"]
        self.assertLess(json.loads(subprocess.check_output(command))["loss"], 6)
        tokenizer = AutoTokenizer.from_pretrained(run)
        prompt = tokenizer(
            "translate English to German: The house is wonderful.", return_tensors="pt"
        )
        ids = AutoModelForSeq2SeqLM.from_pretrained(run).generate(**prompt, max_new_tokens=12)
        self.assertEqual(
            tokenizer.decode(ids[0], skip_special_tokens=True), "Das Haus ist wunderbar."
        )
        self.check_ids(run, TEXTS)


if __name__ == "__main__":
    unittest.main()

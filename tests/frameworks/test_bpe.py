"""Causal models' tokenizers give the ids of AutoTokenizer. Three are real, and the others small
ones with the steps of the models that they are named after."""

import json
import os
import random
import subprocess
import tempfile
import unittest
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
PRINT_IDS = ROOT / "build/tests/print_ids"
MARK = "\u2581"
AWKWARD = [
    "The house is wonderful, isn't it?  I'LL say WE'Ve paid $1,250,000 \u2014 \u201ca lot\u201d.",
    "Größere Städte wie München; der Fußgängerübergang misst 3,5 m² oder ½ Ⅻ ٣٤٥.",
    "张量在每个轴上被切分、广播或部分求和。它有 8 个 GPU\uff0cひらがなとカタカナ。한국어 문장",
    "Привет, мир! مرحبا، بالعالم\u06d4 नमस्ते दुनिया। สวัสดีชาวโลก שָׁלוֹם",
    "Cafe\u0301 a\u0323\u0307 a\u0307\u0323 \u0301 \u212b \u1112\u1161\u11ab \u0958 \ufb01 =\u0338",
    "\U0001f600 \U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1e9\U0001f1ea \u2764\ufe0f",
    " Lines\nand\ttabs\r\n\r\n \n and\u00a0other\u3000spaces\u2028\x85\x0b \u180e \x1c\u200b  ",
    "def f(x):\n    if x[0] | (y):\n\t\treturn camelCaseHTTPServer_2  \n\n\n        pass //\n/",
    "1 12 123 1234 12345678  9 0x77777777 3.14159 a1b22",
    "<s>a</s> b <s> c  <|endoftext|>\n<|im_start|>user <eos><unk> <mask> <|padding|> <0x41> <",
    "a <left> b\u3000<left><right> \n c <both>  <both> d <norm> e<norm>f <right>   <left>",
    f"\x00\x01\x04\x7f\xad \ufffd\ufeff {MARK} {MARK}{MARK}a{MARK} > </b> \U0010ffff",
    " ",
    "  a",
    "\n",
    "<s>",
]
LONG = ["a" * 200_000, " " * 200_000 + "a", "AB" * 50_000 + "\n" * 50_000, "7" * 50_001]
PROSE = (ROOT / "docs/concepts.md").read_text()


def shuffled_texts(count):
    """Scraps of the awkward texts, side by side."""
    draw = random.Random(0)

    def scrap():
        text = draw.choice(AWKWARD)
        start = draw.randrange(len(text))
        return text[start : start + draw.choice((1, 1, 2, 4, 12))]

    return ["".join(scrap() for _ in range(draw.randint(1, 30))) for _ in range(count)]


TEXTS = [*AWKWARD, PROSE, *shuffled_texts(50 * int(os.environ.get("SBP_TEST_SEEDS", "20")))]

ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT_OSS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{ENDINGS}?|"
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{ENDINGS}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
]
BLOOM = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"
PREPEND = normalizers.Sequence([normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)])
START = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def split_then_bytes(*patterns, behavior="isolated", invert=False):
    splits = [pre.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def train(byte_level, alphabet):
    """Its tokens span words, so that any other cut of a text shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    special = ["<unk>", "<s>", "</s>"]
    if byte_level:
        tokenizer.pre_tokenizer = split_then_bytes()
    else:
        tokenizer.normalizer = normalizers.Replace(" ", MARK)
        special += [f"<0x{byte:02X}>" for byte in range(255) if byte != 0x9F]
    trainer = trainers.BpeTrainer(
        vocab_size=4000, special_tokens=special, show_progress=False, **alphabet
    )
    texts = [*AWKWARD * 3, *shuffled_texts(300), *PROSE.split(), "a" * 40, " " * 40]
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


class Bpe(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.bytes = train(True, {"initial_alphabet": pre.ByteLevel.alphabet()})
        cls.letters = train(False, {"limit_alphabet": 150})
        cls.letters |= {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name, content):
        (self.folder / name).write_text(json.dumps(content))

    def print_ids(self, model, texts, *flags):
        corpus = self.folder / "corpus.jsonl"
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return subprocess.check_output([PRINT_IDS, model, corpus, *flags], timeout=60).decode()

    def check_ids(self, model, texts=TEXTS):
        _, *ids = map(int, self.print_ids(model, texts).split())
        tokenizer = AutoTokenizer.from_pretrained(model)
        end = 2 if tokenizer.eos_token is None else tokenizer.eos_token_id
        at = 0
        for text, expected in zip(texts, tokenizer(texts, verbose=False).input_ids, strict=True):
            stop = at + len(expected) + 1
            if ids[at:stop] != [*expected, end]:
                self.assertEqual(ids[at:stop][:200], [*expected, end][:200], ascii(text[:200]))
                self.fail(f"the ids differ far into {text[:200]!a}")
            at = stop
        self.assertEqual(at, len(ids))

    def check(self, model_type, model, config=None, texts=TEXTS, **steps):
        tokenizer = Tokenizer(models.BPE(**model))
        for name, step in steps.items():
            setattr(tokenizer, name, step)
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
        tokenizer.add_tokens(
            [
                AddedToken("<left>", lstrip=True, normalized=False),
                AddedToken("<right>", rstrip=True, normalized=False),
                AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
                AddedToken("<norm>", normalized=True),
                AddedToken("Cafe\u0301", normalized=True),
                AddedToken("\t\t", normalized=False),
            ]
        )
        tokenizer.save(str(self.folder / "tokenizer.json"))
        self.write("config.json", {"model_type": model_type, "eos_token_id": 2})
        self.write("tokenizer_config.json", {"eos_token": "</s>"} | (config or {}))
        with self.subTest(model_type, config=config, **{k: str(v)[:150] for k, v in steps.items()}):
            self.check_ids(self.folder, texts)

    def test_real_ones(self):
        files = ["config.json", "tokenizer*.json", "special_tokens_map.json"]
        for name in "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m":
            with self.subTest(name):
                try:
                    model = snapshot_download(name, allow_patterns=files)
                except (HfHubHTTPError, LocalEntryNotFoundError) as error:
                    self.skipTest(f"{name} cannot be downloaded: {error}")
                self.check_ids(model, TEXTS + LONG)
                text = "".join(AWKWARD[:3] + AWKWARD[5:10])
                self.assertEqual(self.print_ids(model, [text], "--decode"), text + "<|endoftext|>")

    def test_byte_level_steps(self):
        start = processors.Sequence([processors.ByteLevel(), START])
        whole = self.bytes | {"ignore_merges": True}
        falcon = [pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False)]
        falcon += [pre.Digits(), pre.Split(Regex("[0-9][0-9][0-9]"), "isolated")]
        for model_type, model, steps in (
            ("llama", whole, split_then_bytes(LLAMA3)),
            ("gpt_oss", whole, split_then_bytes(GPT_OSS)),
            ("deepseek_v3", self.bytes, split_then_bytes(*DEEPSEEK)),
            ("olmo2", self.bytes, split_then_bytes(LLAMA3, behavior="removed", invert=True)),
            ("bloom", self.bytes, split_then_bytes(BLOOM)),
            ("falcon", self.bytes, pre.Sequence(falcon)),
            ("granite", self.bytes, pre.Sequence([pre.Digits(True), pre.ByteLevel()])),
        ):
            self.check(model_type, model, None, TEXTS + LONG, pre_tokenizer=steps)
        self.check("llama", whole, pre_tokenizer=pre.ByteLevel(), post_processor=start)
        self.check("llama", whole, pre_tokenizer=pre.ByteLevel(), normalizer=normalizers.NFC())

    def test_every_way_to_split(self):
        for way in "isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous":
            for pattern in " ", Regex(r"\d|\s+$|^a|\p{Han}|\u00fc"), Regex("e*"):
                for invert in False, True:
                    steps = pre.Sequence([pre.Split(pattern, way, invert), split_then_bytes()])
                    self.check("llama", self.bytes, None, TEXTS[:100], pre_tokenizer=steps)

    def test_steps_in_sentencepieces_style(self):
        self.check("phi3", self.letters, None, TEXTS + LONG, normalizer=PREPEND)
        for scheme in "first", "always", "never":
            for split in False, True:
                steps = pre.Metaspace(prepend_scheme=scheme, split=split)
                self.check("mixtral", self.letters, pre_tokenizer=steps, post_processor=START)
        text = "a 张量\nb"
        self.assertEqual(self.print_ids(self.folder, [text], "--decode"), f"<s>{text}</s>")

    def test_unknown_letters(self):
        for changes in (
            {"byte_fallback": False},
            {"byte_fallback": False, "fuse_unk": False},
            {"fuse_unk": False},
            {"byte_fallback": False, "unk_token": None},
        ):
            model = {k: v for k, v in (self.letters | changes).items() if v is not None}
            self.check("mistral", model, normalizer=PREPEND)

    def test_classes_bring_their_own_steps(self):
        byte_level = {"pre_tokenizer": split_then_bytes(GPT_OSS), "post_processor": START}
        for model_type, config in (
            ("gpt2", {}),
            ("opt", {"add_prefix_space": True, "add_bos_token": False}),
            ("gpt_neox", {}),
            ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
            ("qwen3", {}),
            ("qwen3", {"tokenizer_class": "PreTrainedTokenizerFast"}),
            ("qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}),
            ("olmo2", {"tokenizer_class": "GPT2Tokenizer"}),
            ("llama", {"tokenizer_class": "GPT2Tokenizer"}),
            ("deepseek_v3", {"tokenizer_class": "LlamaTokenizerFast"}),
        ):
            self.check(model_type, self.bytes, config, **byte_level)
        llama = {"tokenizer_class": "LlamaTokenizer"}
        for model_type, config in (
            ("llama", llama),
            ("llama", llama | {"legacy": True}),
            ("llama", llama | {"add_prefix_space": False}),
            ("mistral", llama),
            ("gemma2", {}),
            ("gemma3_text", {"tokenizer_class": "GemmaTokenizer"}),
        ):
            self.check(model_type, self.letters, config, normalizer=PREPEND, post_processor=START)
        self.check("llama", self.letters, llama | {"add_bos_token": True}, normalizer=PREPEND)

    def test_added_tokens_come_from_every_file(self):
        steps = {"pre_tokenizer": pre.ByteLevel()}
        named = {"pad_token": "<|padding|>", "image_token": "<mask>"}
        named |= {"additional_special_tokens": ["<eos>", "<|im_start|>"]}
        listed = {"2": {"content": "</s>", "rstrip": True, "special": True}}
        listed |= {"9000": {"content": "house", "special": False}}
        for model_type in "llama", "gpt2":
            for config in named, {"added_tokens_decoder": listed}, {"split_special_tokens": True}:
                self.check(model_type, self.bytes, config, TEXTS[:200], **steps)
        self.write("added_tokens.json", {"house": 9000})
        self.write("special_tokens_map.json", {"eos_token": {"content": "<eos>", "lstrip": True}})
        for model_type in "llama", "gpt2":
            self.check(model_type, self.bytes, None, TEXTS[:200], **steps)

    def test_a_lone_file_with_merges_as_strings(self):
        self.check("llama", self.bytes, pre_tokenizer=pre.ByteLevel())
        content = json.loads((self.folder / "tokenizer.json").read_text())
        content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
        self.write("tokenizer.json", content)
        (self.folder / "tokenizer_config.json").unlink()
        self.check_ids(self.folder)


if __name__ == "__main__":
    unittest.main()

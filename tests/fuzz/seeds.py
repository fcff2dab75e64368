"""Writes each reader's first inputs and its dictionary: seeds.py BUILD OUT.

They are the files that the tests use, ONNX's own test cases, and a small model for each op.
"""

import gzip
import json
import re
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
from tests.support import model_files as m  # noqa: E402

BUILD, OUT = map(Path, sys.argv[1:])
MODEL = ROOT / "tests/fuzz/model.yaml"
ONNX_TESTS = Path("/usr/share/libonnx-testdata/data")
OPERANDS = ["x", "x x", "x i", "x x x", "x i i", "x i i i", "i", "i x", "x r r r r", "x x i"]


def read(pattern, root=ROOT):
    paths = sorted(root.glob(pattern))
    if not paths:
        advice = "; run scripts/test.sh first" if root == BUILD else ""
        sys.exit(f"seeds.py: nothing matches {root / pattern}{advice}")
    return [path.read_bytes() for path in paths]


def tested(suffix, word=""):
    return [data for data in read(f"tests/inputs/*{suffix}", BUILD) if word.encode() in data]


def literals(*patterns):
    text = b"".join(data for pattern in patterns for data in read(pattern)).decode()
    return sorted(set(re.findall(r'"([!#-\[\]-~]{2,40})"', text)))


def schema_words(node):
    """The keys of a config, and the words that they take."""
    if isinstance(node, dict):
        yield from node.get("properties", ())
        yield from node.get("enum", ())
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from schema_words(child)


def op_types(folder):
    return [
        word
        for word in literals(f"models/import/{folder}/*.c", "models/import/mappers.c")
        if re.fullmatch(r"[A-Z]\w+", word) and not word.isupper()
    ]


def onnx_models():
    tensors = [m.onnx_input("x", [2, 4, 4, 4]), m.onnx_weight("r", [4]), m.onnx_integers("i", [1])]
    fused = literals("models/import/onnx/fused.c")
    for op in op_types("onnx"):
        for inputs in OPERANDS:
            node = m.onnx_node(
                op, inputs, "y", "com.microsoft" * (op in fused), axis=1, num_heads=2
            )
            yield m.onnx_model(*tensors, node, m.onnx_output("y"))


def graphdefs():
    one = "tensor { dtype: DT_INT32 tensor_shape { dim { size: 4 } } int_val: 1 }"
    tensors = m.tf_source("x", "Placeholder", [2, 4, 4, 4]) + m.tf_source("r", "VariableV2", [4])
    tensors += m.tf_node("i", "Const", value=one)
    window = {name: "list { i: 1 i: 2 i: 2 i: 1 }" for name in ("strides", "ksize")}
    for op in op_types("graphdef"):
        for inputs in OPERANDS:
            yield tensors + m.tf_node("y", op, inputs, axis="i: 1", padding='s: "SAME"', **window)


def openvino_models():
    shape = [2, 4, 4, 4]
    tensors = [
        ("x", "Parameter", 'shape="2,4,4,4" element_type="f32"', [], shape),
        ("r", "Const", 'element_type="f32" offset="0" size="16"', [], [4]),
        ("i", "Const", 'element_type="i64" offset="8" size="8"', [], [1]),
    ]
    data = 'axis="1" strides="1,1" kernel="2,2" pads_begin="0,0" pads_end="0,0"'
    for op in op_types("openvino"):
        for inputs in OPERANDS:
            node = ("y", op, data, inputs.split(), shape)
            yield m.openvino_ir([*tensors, node, ("z", "Result", "", ["y"], [])])


def written_graphs():
    for op in re.findall(r"`([a-z_]+)`", (ROOT / "docs/ops.md").read_text()):
        for inputs in ("x", "x, x", "x, i", "x, x, x"):
            entry = f"y: {{op: {op}, inputs: [{inputs}]}}"
            yield f"model:\n  inputs: {{x: [4, 4], i: [4]}}\n  graph:\n    {entry}\n"


def plans():
    for more in ("mesh=2", "mesh=2x2", "stages=2", "zero=3", "recompute=full"):
        settings = [
            "cluster.device=h100",
            "train.accumulation=2",
            "parallel.mesh=2",
            f"parallel.{more}",
        ]
        flags = [word for setting in settings for word in ("--set", setting)]
        command = [BUILD / "bin/sbp", "plan", MODEL, "--json", *flags]
        text = subprocess.run(command, capture_output=True, check=True).stdout
        yield json.dumps(json.loads(text), separators=(",", ":"))


def npy(kind, shape, data):
    header = f"{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data


def batch():
    entries = {
        name: {"dtype": "I8", "shape": [1, 2], "data_offsets": [2 * i, 2 * i + 2]}
        for i, name in enumerate(["input_ids", "labels", "attention_mask"])
    }
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + bytes([1] * 6)


def huggingface_configs():
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    for kind in ("llama", "mistral", "bert", "albert", "gpt2"):
        yield json.dumps({"model_type": kind, "intermediate_size": 32, **sizes})


PLANS = list(plans())
PROBLEMS = read("examples/problem.json") + tested(".json", "usages")
RECORDS = '{"text": "caf\\u00e9", "id": [1]}\r\n\n{"text": "b\\ud83d"}\n'
SCHEMA = json.loads((ROOT / "configs/config.schema.json").read_text())
KEYS = sorted({str(word) for word in schema_words(SCHEMA)})
PLAN_WORDS = literals("report/plan_file/*.c")
TOKENIZER = json.dumps(
    {
        "added_tokens": [{"id": 1, "content": "</s>"}],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAECAw=="},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}]},
        "model": {"unk_id": 0, "vocab": [["<unk>", 0], ["</s>", 0], ["a", -1.5]]},
        "added_tokens_decoder": {"3": {"content": "b"}},
        "listed": {"c": 4},
    }
)
BPE = {
    "added_tokens": [{"id": 9, "content": "<s>", "lstrip": True, "rstrip": True, "special": True}],
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [9]}},
    },
    "model": {
        "vocab": {t: id for id, t in enumerate([*"ab\u2581\u0120?", "ab", "\u2581ab", "<0x0A>"])},
        "merges": ["a b", ["\u2581", "ab"]],
        "unk_token": "?",
        "byte_fallback": True,
    },
    "eos_token": "b",
}
BPE_SPLITS = [
    {"type": "Split", "pattern": {"Regex": r" ?[^(\s|[.,])]+|(?i:'s)|\p{N}{1,3}|\s+(?!\S)"}},
    {"type": "Punctuation", "behavior": "Contiguous"},
    {"type": "ByteLevel", "add_prefix_space": True},
    {"type": "Digits"},
]
BPE_NORMALIZERS = [
    {"type": "Prepend", "prepend": "\u2581"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
    {"type": "NFC"},
]
BPE_STEPS: list[dict[str, object]] = [
    {"pre_tokenizer": {"type": "Sequence", "pretokenizers": BPE_SPLITS}},
    {"pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first"}},
    {"normalizer": {"type": "Sequence", "normalizers": BPE_NORMALIZERS}},
    {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": {"9": {"content": "e"}}},
]

READERS = {  # its inputs, and the words of its dictionary
    "config": (
        read("configs/*.yaml") + tested(".yaml"),
        KEYS + literals("formats/*.c", "driver/libai/*.c"),
    ),
    "graph": (
        [*written_graphs(), *tested(".yaml", "graph"), MODEL.read_bytes()],
        literals("libsbp/ops/*.c"),
    ),
    "cluster": (
        [*read("tests/data/stored/cluster*"), "device: h100\nnodes: 2\n"],
        KEYS,
    ),
    "huggingface": (
        [*read("tests/data/t5-golden/*/config.json"), *huggingface_configs()],
        KEYS,
    ),
    "onnx": (
        [*onnx_models(), *tested(".onnx"), *read("[nps]*/*/model.onnx", root=ONNX_TESTS)],
        literals("models/import/onnx/*.c"),
    ),
    "graphdef": ([*graphdefs(), *tested(".pbtxt")], literals("models/import/graphdef/*.c")),
    "openvino": ([*openvino_models(), *tested(".xml")], literals("models/import/openvino/*.c")),
    "module": (read("tests/data/*.sbp-module"), literals("models/import/torch/*.c")),
    "log": (read("tests/data/logs/**/*.log") + tested(".log"), literals("diagnose/logs/**/*.c")),
    "saved_plan": (PLANS, PLAN_WORDS),
    "plan": (PLANS, PLAN_WORDS),
    "problem": (
        [*PROBLEMS, gzip.compress(PROBLEMS[0], mtime=0)],
        literals("planner/solver/read.c"),
    ),
    "safetensors": ([batch()], literals("formats/safetensors.c")),
    "index": (['{"weight_map": {"w": "part.safetensors"}}'], literals("formats/safetensors.c")),
    "npy": ([npy("<u2", (2, 2), bytes(8)), npy(">i8", (1,), bytes(8))], literals("formats/npy.c")),
    "idx": (
        [b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 5, 0, 6, 0, 1, 2)],
        literals("formats/megatron_ids.c"),
    ),
    "corpus": (
        [RECORDS, '{"text": "x", "a": {"b": 1}}', RECORDS.encode("utf-16"), "plain words\n"],
        literals("runtime/data/documents.c"),
    ),
    "tokenizer": ([TOKENIZER], literals("runtime/tokenizer/tokenizer_json.c")),
    "bpe": (
        [json.dumps(steps | BPE, ensure_ascii=False) for steps in BPE_STEPS],
        literals("runtime/tokenizer/bpe/*.c"),
    ),
    "state": (
        read("tests/data/stored/checkpoint*/**/training.json"),
        literals("runtime/checkpoint/state.c"),
    ),
    "flags": (
        [
            "4x2\n(S(0), P)\nS1,B\nfp16\nmatmul\n8,8\n8,8",
            "[2]\nShard(dim=0)\nReplicate()\nfp32\n(hd)k,k->hd sum=k\n8,8\n8",
            "2\nB\nP\nint32\ntranspose perm=1,0\n4,4",
        ],
        literals("libsbp/**/*.c"),
    ),
}

for reader, (inputs, words) in READERS.items():
    (OUT / reader).mkdir(parents=True, exist_ok=True)
    (OUT / f"{reader}.dict").write_text("".join(f'"{word}"\n' for word in words))
    for index, seed in enumerate(inputs):
        data = seed.encode() if isinstance(seed, str) else seed
        if len(data) < 1 << 15:
            (OUT / reader / f"seed-{index}").write_bytes(data)

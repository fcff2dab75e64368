"""Past each limit of docs/config.md the input is refused, under a cap on memory and on time."""

import gzip
import json
import resource

from tests.support.command import BIN, MT5, CommandTest, write_tensors
from tests.support.model_files import (
    message,
    onnx_input,
    onnx_model,
    onnx_node,
    onnx_output,
    onnx_weight,
    tf_node,
    tf_scalar,
    tf_source,
)

IS_SANITIZED = b"__asan_init" in (BIN / "sbp").read_bytes()  # it reserves terabytes
CLUSTER = ("--set", "cluster.device=h100", "--set", "parallel.mesh=2")


def cap():
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    if not IS_SANITIZED:
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


def laughs(first, twice):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{i + 1}: &a{i + 1} {twice.format(f'*a{i}')}\n" for i in range(40)
    )


def chain(shape, length):
    ops = {f"t{i + 1}": {"op": "relu", "inputs": [f"t{i}"]} for i in range(length)}
    return json.dumps({"model": {"inputs": {"t0": shape}, "graph": ops}})


class Limits(CommandTest):
    def refuse(self, words, *args):
        (line,) = self.sbp(*args, status=2, preexec_fn=cap).stderr.splitlines()
        self.assertIn(words, line)

    def refuse_file(self, words, name, content, command="plan"):
        data = content.encode() if isinstance(content, str) else content
        (self.folder / name).write_bytes(data)
        self.refuse(words, command, name, *CLUSTER * (command == "plan"))

    def skip_without(self, name):
        (self.folder / name).write_text("x")
        if "this build reads no" in self.sbp("inspect", name, status=2).stderr:
            self.skipTest(f"this build cannot read {name}")

    def test_size(self):
        with (self.folder / "huge.yaml").open("wb") as file:
            file.truncate(1 << 33)
        self.refuse("larger than 16 MiB", "plan", "huge.yaml")
        self.refuse("larger than 16 MiB", "plan", "/dev/zero")
        self.refuse("larger than 512 MiB", "export", "huge.yaml", "--to=jax")
        self.refuse_file("values", "c.json", "[" + "0," * 4_000_000 + "0]")

    def test_nesting(self):
        deep = "[" * 100_000
        self.refuse_file("nested more than 64", "c.yaml", deep)
        self.refuse_file("nested more than 64", "c.json", deep)
        self.refuse_file("nest more than 100", "m.pbtxt", "node {" * 100_000)

    def test_aliases(self):
        self.refuse_file("aliases written out", "c.yaml", laughs("[x]", "[{0}, {0}]"))
        self.refuse_file("aliases written out", "c.yaml", laughs("{k: v}", "{{<<: [{0}, {0}]}}"))
        self.refuse_file(
            "aliases written out", "c.yaml", f"a: &a {'x' * 10**6}\nb: [{'*a,' * 999}]"
        )

    def test_packed_problems(self):
        for words, item, count in (("a table has", b"0,", 33), ("a problem has", b"0],[", 9)):
            packed = gzip.compress(b'{"problem": {"nodes": {"costs": [[')
            packed += gzip.compress(item * (1 << 20)) * count
            self.refuse_file(words, "p.json.gz", packed, "solve")

    def test_extents(self):
        self.refuse_file("too large", "c.yaml", chain([1 << 32, 1 << 32], 1))
        self.refuse_file("2^54 elements together", "c.yaml", chain([1 << 24, 1 << 24], 100))
        for key in ("model.num_layers", "model.d_ff", "train.global_batch", "cluster.nodes"):
            self.refuse("will not do", "plan", MT5, f"--set={key}={2**62}")

    def test_a_step_may_take_no_time(self):
        view = "{inputs: {x: [4, 4]}, graph: {y: {op: reshape, inputs: [x], to: [4, 2, 2]}}}"
        (self.folder / "c.yaml").write_text(f"model: {view}")
        self.assertEqual(self.json("plan", "c.yaml", *CLUSTER)["step_seconds"], 1e-9)
        for command in (
            ["plan", "c.yaml", "--html=-"],
            ["explain", "c.yaml", "y"],
            ["plan", "c.yaml"],
        ):
            self.assertNotRegex(self.sbp(*command, *CLUSTER).stdout, r"\b(nan|inf)\b")

    def test_an_empty_tensor_may_be_reshaped(self):
        text = tf_source("x", "Placeholder", [4]) + tf_node("y", "Relu", "x")
        text += tf_source("empty", "Placeholder", [2, 4, 3, 0]) + tf_scalar(
            "i", "DT_INT32", "int_val: 1"
        )
        text += tf_node("none", "Prod", "empty i") + tf_node("size", "Size", "none")
        (self.folder / "m.pbtxt").write_text(text)
        self.sbp("inspect", "m.pbtxt")

    def test_an_input_needs_a_name(self):
        self.skip_without("m.onnx")
        inputs = onnx_input("x", [4]), onnx_input("", [4])
        model = onnx_model(*inputs, onnx_node("Relu", "x", "y"), onnx_output("y"))
        self.refuse_file("has no name", "m.onnx", model)

    def test_meshes(self):
        self.refuse("devices", "plan", MT5, "--set=parallel.mesh=65536x65536")
        self.refuse("axes", "plan", MT5, "--set=parallel.mesh=[1,1,1,1,1,1,1,1,8]")

    def test_xml(self):
        self.skip_without("m.xml")
        entities = "".join(f'<!ENTITY e{i + 1} "&e{i};&e{i};">' for i in range(40))
        self.refuse_file(
            "m.xml", "m.xml", f'<!DOCTYPE net [<!ENTITY e0 "x">{entities}]><net>&e40;</net>'
        )
        self.refuse_file("deep", "m.xml", "<net>" * 100_000)

    def test_onnx_functions_that_multiply(self):
        self.skip_without("m.onnx")
        model = onnx_model(
            onnx_input("x", [4]), onnx_node("F40", "x", "y", "own"), onnx_output("y")
        )
        for i in range(41):
            inner = (f"F{i - 1}", "own") if i else ("Relu", "")
            nodes = [(7, onnx_node(inner[0], a, b, inner[1])[1]) for a, b in ("xm", "my")]
            model += message((25, message((1, f"F{i}"), (4, "x"), (5, "y"), (10, "own"), *nodes)))
        self.refuse_file("more than", "m.onnx", model)

    def test_onnx_data_stays_inside_the_folder(self):
        self.skip_without("m.onnx")
        inner = self.folder / "inner"
        inner.mkdir()
        for folder in (self.folder, inner):
            (folder / "shape.data").write_bytes((8).to_bytes(8, "little"))
        (inner / "link.data").symlink_to("../shape.data")
        for place in ("shape.data", "../shape.data", str(self.folder / "shape.data"), "link.data"):
            shape = onnx_weight("to", [1], place, element=7)
            nodes = onnx_input("x", [2, 4]), shape, onnx_node("Reshape", "x to", "y")
            (inner / "m.onnx").write_bytes(onnx_model(*nodes, onnx_output("y")))
            if place == "shape.data":
                self.sbp("inspect", "inner/m.onnx")
            else:
                self.refuse("outside the model's folder", "inspect", "inner/m.onnx")

    def test_an_index_of_weights_stays_inside_the_folder(self):
        if not (BIN / "train_t5").exists():
            self.skipTest("this build only plans")
        inner = self.folder / "inner"
        inner.mkdir()
        (inner / "config.json").write_text('{"model_type": "t5", "d_model": 4, "num_layers": 1}')
        write_tensors(self.folder / "w.safetensors", {"w": ("U8", [1], b"1")})
        (inner / "link").symlink_to("../w.safetensors")
        (self.folder / "a.txt").write_text("some words " * 999)
        for place in ("../w.safetensors", "link"):
            index = json.dumps({"weight_map": {"w": place}})
            (inner / "model.safetensors.index.json").write_text(index)
            error = self.sbp("train", "inner", "--set=data.text=a.txt", status=2).stderr
            self.assertIn("is not a file in its folder", error)

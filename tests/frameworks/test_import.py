"""The importers against the runtimes that own the formats: shapes, and values through the mappings.

TensorFlow is not among the requirements; its tests run where it is installed.
"""

import importlib.util
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

BUILD = Path(__file__).resolve().parents[2] / "build"
RANDOM = np.random.default_rng(0)


def needs(module):
    return unittest.skipUnless(importlib.util.find_spec(module), f"{module} is not installed")


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def session_of(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_onnx(model, inputs):
    session = session_of(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


class ImportTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def sbp(self, command, path, inputs, *flags):
        shapes = json.dumps({name: value.shape for name, value in inputs.items()})
        done = subprocess.run(
            [BUILD / "bin/sbp", command, path, "--json", "--set", f"model.inputs={shapes}", *flags],
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)

    def check_values(self, path, inputs, outputs):
        data = path.parent / "test_data_set_0"
        data.mkdir(exist_ok=True)
        for old in data.iterdir():
            old.unlink()
        for kind, tensors in (("input", inputs), ("output", outputs)):
            for index, (name, value) in enumerate(tensors.items()):
                tensor = numpy_helper.from_array(np.asarray(value), name)
                (data / f"{kind}_{index}.pb").write_bytes(tensor.SerializeToString())
        done = subprocess.run(
            [BUILD / "tests/test_import_values", path], capture_output=True, text=True, check=False
        )
        self.assertEqual(done.returncode, 0, done.stderr)

    def check_plan(self, path, inputs, *more):
        self.assertEqual(self.sbp("inspect", path, inputs)["unsupported"], {})
        cluster = ("--set", "cluster.device=a100-80gb", "--set", "parallel.mesh=2x2")
        plan = self.sbp("plan", path, inputs, *cluster, *more)
        self.assertLessEqual(plan["step_seconds"], plan["hand_plans"]["data"]["step_seconds"])


@needs("onnxruntime")
class SharedModels(ImportTest):
    def load(self, name):
        if "SBP_TEST_DATA" not in os.environ:
            self.skipTest("SBP_TEST_DATA is not set")
        self.path = Path(os.environ["SBP_TEST_DATA"]) / "onnx" / name
        return onnx.load(self.path)

    def check(self, model, inputs):
        """`model` is the file, or a copy that onnxruntime loads."""
        results = [output.name for output in model.graph.output]
        del model.graph.output[:]
        for node in model.graph.node:
            model.graph.output.extend(
                onnx.ValueInfoProto(name=name) for name in node.output if name
            )
        expected = run_onnx(model, inputs)
        found = self.sbp("inspect", self.path, inputs, "--names")
        shapes = {
            t["name"]: t["shape"]
            for t in found["tensors"] + found["outputs"]
            if t["name"] in expected
        }
        self.assertGreater(len(shapes), 30)
        self.assertEqual(shapes, {name: list(expected[name].shape) for name in shapes})
        (self.folder / "model.onnx").write_bytes(self.path.read_bytes())
        self.check_values(
            self.folder / "model.onnx", inputs, {name: expected[name] for name in results}
        )
        self.check_plan(self.path, inputs)

    def test_squad(self):
        model = self.load("bert-squad-pytorch-opset11.onnx")
        joined = {
            name for node in model.graph.node if node.op_type == "Concat" for name in node.input
        }
        for tensor in model.graph.initializer:  # onnxruntime joins no scalars
            if tensor.name in joined and not tensor.dims:
                tensor.dims.append(1)
        ids = RANDOM.integers(0, 2, (1, 10))
        self.check(model, {"input_ids": ids, "input_mask": ids * 0 + 1, "segment_ids": ids})

    def test_toy(self):
        ids = RANDOM.integers(0, 2, (4, 6))
        inputs = {"input_ids": ids, "token_type_ids": ids, "input_mask": ids}
        self.check(self.load("bert-toy-pretraining-opset12.onnx"), inputs)

    def test_gpt2_with_a_past(self):
        model = self.load("gpt2-tiny-fused-with-past.onnx")
        ids = RANDOM.integers(0, 9, (4, 3), np.int32)
        inputs = {
            "input_ids": ids,
            "position_ids": ids,
            "attention_mask": np.ones((4, 5), np.int32),
        }
        inputs |= {i.name: floats(2, 4, 4, 2, 8) for i in model.graph.input if "past" in i.name}
        self.check(model, inputs)

    def test_tf2onnx_once_it_is_mended(self):
        """Shrinking its width from 768 to 8 missed three tensors, and hit the LSTM's slices."""
        model = self.load("bert-tf2onnx-opset11.onnx")
        model.graph.initializer.append(numpy_helper.from_array(np.array([768]), "last_gate"))
        for node in model.graph.node:
            if node.name.startswith("lstm/"):
                node.input[:] = [
                    "last_gate" if name == "const_slice__91" else name for name in node.input
                ]
            if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.INT32:
                node.attribute[0].i = onnx.TensorProto.INT64
        for tensor in model.graph.initializer:
            value = numpy_helper.to_array(tensor)
            if value.shape == (772, 256):
                value = value[:12]
            elif value.size < 3 and value.tolist() in ([-1, 768], [772]):
                value = np.where(value > 0, value - 760, value)
            if value.dtype == np.int32:
                value = value.astype(np.int64)
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
        for output in model.graph.output:
            output.ClearField("type")
        self.path = self.folder / "mended.onnx"
        onnx.save(model, self.path)
        ids = RANDOM.integers(0, 9, (4, 3))
        self.check(
            model,
            {
                "input_ids_tensor:0": ids,
                "external_feature_multihot_vectors_tensor:0": floats(4, 3 * 69),
            },
        )


def fused_cases():
    """An op, its inputs, how many outputs it has, and its attributes."""
    x, narrow, row = floats(2, 3, 32), floats(2, 3, 16), floats(32)
    past = [floats(2, 2, 4, 16), floats(2, 2, 4, 16)]
    ids = RANDOM.integers(0, 3, (2, 3), np.int32)
    mask = np.array([[1, 1, 0], [1, 1, 1]], np.int32)
    angles = [floats(16, 8), floats(16, 8)]
    lengths = [np.array([6, 6], np.int32), np.array(7, np.int32)]
    packed = [x, floats(32, 96) / 4, floats(96)]
    groups = {"num_heads": 2, "kv_num_heads": 1}
    own = "com.microsoft."
    yield own + "Attention", [*packed, mask], 1, {"num_heads": 2}
    yield own + "Attention", [*packed, mask.sum(1, np.int32)], 1, {"num_heads": 2}
    yield (
        own + "Attention",
        [*packed, None, np.stack(past)],
        2,
        {"num_heads": 2, "unidirectional": 1},
    )
    yield own + "MultiHeadAttention", [x, -x, x * x, floats(96), mask], 1, {"num_heads": 2}
    yield (
        own + "MultiHeadAttention",
        [x, -x, x, None, None, floats(1, 2, 3, 7), *past],
        3,
        {"num_heads": 2},
    )
    yield (
        own + "GroupQueryAttention",
        [
            x[:, :1],
            narrow[:, :1],
            -narrow[:, :1],
            floats(2, 1, 6, 16),
            floats(2, 1, 6, 16),
            *lengths,
            *angles,
        ],
        3,
        groups | {"do_rotary": 1},
    )
    yield (
        own + "GroupQueryAttention",
        [floats(2, 7, 64), None, None, None, None, *lengths],
        3,
        groups,
    )
    yield (
        own + "GroupQueryAttention",
        [
            x[:, :1],
            narrow[:, :1],
            -narrow[:, :1],
            *([floats(2, 1, 6, 16)] * 2),
            *lengths,
            *angles,
            np.array([[2], [9]]),
        ],
        3,
        groups | {"do_rotary": 1},
    )
    yield own + "RotaryEmbedding", [x, np.array([2]), *angles], 1, {"interleaved": 1}
    yield own + "RotaryEmbedding", [past[0], RANDOM.integers(0, 9, (2, 4)), *angles], 1, {}
    yield (
        own + "EmbedLayerNormalization",
        [ids, ids, floats(5, 32), floats(4, 32), floats(3, 32), row, -row, mask],
        3,
        {},
    )
    yield own + "SkipLayerNormalization", [x, x * x, row, -row, row * row], 1, {}
    yield own + "SkipSimplifiedLayerNormalization", [x, x * x, row], 1, {}
    yield own + "FastGelu", [x, row], 1, {}
    yield own + "BiasGelu", [x, row], 1, {}
    yield own + "QuickGelu", [x], 1, {}
    yield own + "FusedMatMul", [x, x], 1, {"transB": 1, "alpha": 0.5}
    yield own + "FusedGemm", [x[0], floats(32, 32), row], 1, {"activation": "Relu"}
    yield own + "FusedConv", [past[0], floats(3, 2, 2, 2), floats(3)], 1, {"activation": "Tanh"}
    yield "SimplifiedLayerNormalization", [x, row], 1, {}
    yield "Pow", [ids + 1, np.array(1.5, np.float32)], 1, {}
    yield "OneHot", [np.array([-9, -1, 2, 7]), np.array(4), np.array([0, 1], np.float32)], 1, {}
    yield "RMSNormalization", [x, row], 1, {}
    yield "Gelu", [x], 1, {"approximate": "tanh"}
    yield "GroupNormalization", [floats(2, 6, 5), floats(6), floats(6)], 1, {"num_groups": 2}
    yield "Attention", [x, narrow, -narrow, floats(3, 3)], 1, {"q_num_heads": 2, "kv_num_heads": 1}
    yield "Attention", [past[0], past[1], past[0]], 1, {"is_causal": 1}
    yield "RotaryEmbedding", [x, *angles, ids.astype(np.int64)], 1, {"num_heads": 2}


@needs("onnxruntime")
class FusedOps(ImportTest):
    def test_they_give_onnxruntimes_values(self):
        for name, values, count, attributes in fused_cases():
            with self.subTest(op=name, attributes=attributes):
                domain, _, op = name.rpartition(".")
                inputs = {f"x{i}": v for i, v in enumerate(values) if v is not None}
                given = [f"x{i}" if v is not None else "" for i, v in enumerate(values)]
                made = [f"y{o}" for o in range(count)]
                graph = helper.make_graph(
                    [helper.make_node(op, given, made, domain=domain, **attributes)],
                    op,
                    [
                        helper.make_tensor_value_info(
                            n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape
                        )
                        for n, v in inputs.items()
                    ],
                    [onnx.ValueInfoProto(name=n) for n in made],
                )
                versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
                model = helper.make_model(graph, opset_imports=versions, ir_version=10)
                onnx.save(model, path := self.folder / "model.onnx")
                self.check_values(path, inputs, run_onnx(model, inputs))


@needs("onnxruntime")
class Folding(ImportTest):
    def test_constants_fold_in_the_files_own_types(self):
        head = '<ir_version: 10, opset_import: ["": 21, "own": 1]> g () => (int64[N] y)'
        leaky = """<domain: "own", opset_import: ["": 21]> Leaky <slope: float = 0.5> (x) => (y)
            { y = LeakyRelu <alpha: float = @slope> (x) }"""
        bodies = [
            "<int64[3] c = {-1, 130, 300}> { b = Cast <to = 2> (c) y = Cast <to = 7> (b) }",
            "<int64[3] c = {-1, 130, 300}> { b = Cast <to = 3> (c) y = Cast <to = 7> (b) }",
            "<uint8[2] c = {0, 7}> { b = Cast <to = 9> (c) y = Cast <to = 7> (b) }",
            """<int64[1] c = {16777217}, double d = {16777216}>
            { w = Cast <to = 11> (c) s = Sub (w, d) y = Cast <to = 7> (s) }""",
            "<float c = {-8}> { s = own.Leaky (c) y = Cast <to = 7> (s) }" + leaky,
        ]
        for body in bodies:
            with self.subTest(body=body):
                model = onnx.parser.parse_model(f"{head} {body}")
                model.graph.output[0].type.tensor_type.ClearField("shape")
                onnx.save(model, path := self.folder / "model.onnx")
                self.check_values(path, {}, run_onnx(model, {}))


def tiny_models():
    import transformers as t

    ids = {"input_ids": RANDOM.integers(0, 50, (4, 6))}
    text = ids | {"attention_mask": np.tril(np.ones((4, 6), np.int64), 2)}
    image = {"pixel_values": floats(4, 3, 32, 32)}
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    yield t.GPT2LMHeadModel(t.GPT2Config(**sizes, use_cache=False)), text
    yield (
        t.T5ForConditionalGeneration(t.T5Config(**sizes, d_kv=4, d_ff=32, use_cache=False)),
        text | {"decoder_input_ids": ids["input_ids"][:, :5]},
    )
    yield t.CLIPTextModel(t.CLIPTextConfig(**sizes, intermediate_size=32)), ids
    yield (
        t.LlamaForCausalLM(
            t.LlamaConfig(**sizes, intermediate_size=32, num_key_value_heads=2, use_cache=False)
        ),
        text,
    )
    yield (
        t.ResNetModel(t.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2])),
        image,
    )
    yield (
        t.SegformerForSemanticSegmentation(
            t.SegformerConfig(
                num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[4, 8], decoder_hidden_size=8
            )
        ),
        image,
    )


@needs("openvino")
class Exports(ImportTest):
    def export(self, model, inputs):
        import torch

        class First(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, *values):
                return self.model(**dict(zip(inputs, values, strict=True)))[0]

        torch.onnx.export(
            First().eval(),
            tuple(map(torch.tensor, inputs.values())),
            path := self.folder / "model.onnx",
            input_names=list(inputs),
            output_names=["result"],
            dynamo=False,
            dynamic_axes={name: {0: "batch"} for name in inputs},
        )
        return path

    def test_onnx_and_openvino_give_onnxruntimes_values_and_plan(self):
        import openvino

        for model, inputs in tiny_models():
            path = self.export(model, inputs)
            outputs = run_onnx(onnx.load(path), inputs)
            openvino.save_model(openvino.convert_model(path), path.with_suffix(".xml"), False)
            for file in (path, path.with_suffix(".xml")):
                with self.subTest(model=type(model).__name__, file=file.name):
                    self.check_values(file, inputs, outputs)
                    self.check_plan(file, inputs, "--set", "model.training=true")


@needs("tensorflow")
class GraphDefs(ImportTest):
    def setUp(self):
        super().setUp()
        import tensorflow

        self.tf = tensorflow.compat.v1
        self.enterContext(self.tf.Graph().as_default())

    def network(self, x, labels):
        tf = self.tf
        weight = lambda name, *shape: tf.get_variable(name, initializer=floats(*shape) / 3)  # noqa: E731
        x = tf.nn.bias_add(
            tf.nn.conv2d(x, weight("a", 3, 3, 3, 4), [1, 2, 1, 1], "SAME"), weight("b", 4)
        )
        x = tf.nn.fused_batch_norm(tf.nn.relu6(x), weight("c", 4), weight("d", 4))[0]
        x = tf.nn.depthwise_conv2d(x, weight("e", 2, 2, 4, 2), [1, 1, 1, 1], "VALID")
        x = tf.nn.avg_pool(tf.nn.max_pool(tf.tanh(x), 2, 1, "SAME"), 2, 2, "SAME")
        first, second = tf.split(tf.reshape(x, [tf.shape(x)[0], -1, 8]), 2, axis=2)
        x = tf.concat(
            [
                tf.sigmoid(first),
                tf.nn.softmax(second[:, ::-1]) + tf.gather(weight("f", 5, 4), labels)[:, None],
            ],
            2,
        )
        x = tf.cond(tf.constant(True), lambda: tf.reduce_mean(x, 1), lambda: tf.reduce_max(x, 1))
        logits = tf.einsum("bi,io->bo", x, weight("g", 8, 5))
        return tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        )

    def check_step(self, optimizer):
        tf = self.tf
        inputs = {"x": floats(4, 8, 6, 3), "labels": RANDOM.integers(0, 5, 4, np.int32)}
        loss = self.network(
            tf.placeholder(tf.float32, [None, 8, 6, 3], "x"),
            tf.placeholder(tf.int32, [None], "labels"),
        )
        gradients = [
            (tf.identity(tf.convert_to_tensor(g)), v) for g, v in optimizer.compute_gradients(loss)
        ]
        step = optimizer.apply_gradients(gradients)
        tf.summary.scalar("loss", loss)
        tf.train.Saver()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            before = session.run({v.op.name: v for v in tf.global_variables()})
            wanted = {t.op.name: t for t in [loss, *(g for g, _ in gradients)]}
            outputs, _ = session.run([wanted, step], {f"{n}:0": v for n, v in inputs.items()})
            graph = session.graph.as_graph_def(add_shapes=True)
            after = session.run({v.op.name: v for v in tf.global_variables()})
        outputs |= {node.name: after[node.input[0]] for node in graph.node if "Apply" in node.op}
        tf.io.write_graph(graph, str(self.folder), "model.pbtxt")
        self.check_values(self.folder / "model.pbtxt", inputs | before, outputs)
        self.check_plan(self.folder / "model.pbtxt", inputs)

    def test_adam(self):
        self.check_step(self.tf.train.AdamOptimizer(0.1, epsilon=0.01))

    def test_rms_prop(self):
        self.check_step(self.tf.train.RMSPropOptimizer(0.1, momentum=0.5))

    def test_adagrad(self):
        self.check_step(self.tf.train.AdagradOptimizer(0.1))

    def test_momentum_with_the_older_variables_and_control_flow(self):
        self.tf.disable_control_flow_v2()
        self.addCleanup(self.tf.enable_control_flow_v2)
        self.tf.get_variable_scope().set_use_resource(False)
        self.check_step(self.tf.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True))

import json
import random
import struct

from tests.support.command import MT5, ROOT, CommandTest
from tests.support.model_files import (
    message,
    onnx_input,
    onnx_integers,
    onnx_model,
    onnx_node,
    onnx_output,
    onnx_record,
    onnx_weight,
    openvino_ir,
    tf_node,
    tf_scalar,
    tf_source,
)

EXPERTS = ROOT / "configs/experts.yaml"
CLUSTER = ("--set", "cluster.device=a100-80gb", "--set", "parallel.mesh=4x2")
X = onnx_input("x", [64, 512])
PRODUCT = (onnx_weight("w", [512, 512]), onnx_node("MatMul", "x w", "p"))
HEADS = onnx_model(
    onnx_input("x", ["batch", "length", 512]),
    *PRODUCT,
    onnx_integers("leading", [0, 1]),
    onnx_integers("heads", [8, -1]),
    onnx_node("Shape", "p", "shape"),
    onnx_node("Gather", "shape leading", "kept"),
    onnx_node("Concat", "kept heads", "to", axis=0),
    onnx_node("Reshape", "p to", "y"),
    onnx_node("Relu", "x", "unread"),
    onnx_output("y"),
)
SIZES = ("--set", "model.inputs={batch: 8, length: 16}")
TRAINING = (
    tf_source("x", "Placeholder", [-1, 32])
    + tf_source("w", "VariableV2", [32, 16])
    + tf_source("w/Momentum", "VariableV2", [32, 16])
    + tf_scalar("rate", "DT_FLOAT", "float_val: 0.5")
    + tf_node("w/Assign", "Assign", "w rate")
    + tf_node("y", "MatMul", "x w")
    + tf_node("loss", "L2Loss", "y")
    + tf_node("gradient", "MatMul", "x y", transpose_a="b: true")
    + tf_node("step", "ApplyMomentum", "w w/Momentum rate gradient rate")
    + tf_node("save", "SaveV2", "w")
    + tf_node("train", "NoOp", "^step")
)
BATCH = ("--set", "model.inputs={'x:0': [64, 32]}")
IR = openvino_ir(
    [
        ("x", "Parameter", 'shape="8,4"', [], [8, 4]),
        ("half", "Const", 'element_type="f16" offset="0" size="48"', [], [4, 6]),
        ("w", "Convert", 'destination_type="f32"', ["half"], [4, 6]),
        ("to", "Const", 'element_type="i64" offset="48" size="24"', [], [3]),
        ("p", "MatMul", 'transpose_b="false"', ["x", "w"], [8, 6]),
        ("y", "Reshape", 'special_zero="true"', ["p", "to"], [-1, -1, -1]),
        ("end", "Result", "", ["y"], []),
    ]
)
BIN = bytes(48) + struct.pack("<3q", 0, 2, -1)


class ImportTest(CommandTest):
    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def onnx(self, *graph):
        return self.write("m.onnx", onnx_model(*graph))

    def refused(self, words, *args):
        self.assertIn(words, self.sbp("inspect", *args, status=2).stderr)

    def shapes(self, *args):
        return {t["name"]: t["shape"] for t in self.json("inspect", *args, "--names")["tensors"]}

    def groups(self, *args):
        found = self.json("inspect", *args, "--fusion")["fusion_groups"]
        return [" ".join(node["name"] for node in group) for group in found]


class Onnx(ImportTest):
    def test_shape_arithmetic_folds_without_the_weights(self):
        found = self.json("inspect", self.write("m.onnx", HEADS), *SIZES)
        self.assertEqual(
            found["outputs"], [{"name": "y", "shape": [8, 16, 8, 64], "dtype": "fp32"}]
        )
        self.assertEqual((found["op_count"], found["parameter_count"]), (2, 512 * 512))
        self.assertEqual((found["unsupported"], found["left_out"]), ({}, {"Relu": 1}))
        self.assertIn("such as unread", self.sbp("plan", "m.onnx", *SIZES, *CLUSTER).stderr)

    def test_the_error_for_a_dynamic_dimension_can_be_typed(self):
        error = self.sbp("inspect", self.write("m.onnx", HEADS), status=2).stderr
        self.assertIn("x is (batch,length,512)", error)
        self.assertEqual(self.shapes("m.onnx", "--set", error.split("'")[-2])["y"], [8, 128, 8, 64])
        self.refused("did you mean x?", "m.onnx", "--set", "model.inputs.z=[8]")
        self.refused("give it 3 numbers", "m.onnx", "--set", "model.inputs.x=[8]")
        self.refused("not a shape", "m.onnx", "--set", "model.inputs.x=[8, -1, 512]")

    def test_a_named_batch_goes_before_the_first_input(self):
        inputs = onnx_input("mask", [1, 512]), onnx_input("x", ["batch", 512])
        model = self.onnx(*inputs, *PRODUCT, onnx_node("Add", "p mask", "y"), onnx_output("y"))
        sized = ("--set", "model.inputs.batch=64", "--set", "parallel.strategy=data")
        tensors = self.json("plan", model, *CLUSTER, *sized)["tensors"]
        self.assertEqual([tensors[n]["layout"] for n in ("x", "mask")], ["(S(0), S(0))", "(B, B)"])
        self.refused("no elements", model, "--set", "model.inputs.batch=0")

    def test_a_loss_may_have_dimensions_and_a_bias_one_element(self):
        nodes = onnx_node("ReduceMean", "p", "mean"), onnx_node("Add", "mean head.bias", "y")
        model = self.onnx(X, *PRODUCT, onnx_weight("head.bias", [1]), *nodes, onnx_output("y"))
        plan = self.json("plan", model, *CLUSTER, "--set", "model.loss=y")
        self.assertEqual(set(plan["parameters"]), {"w", "head.bias"})
        self.assertEqual([op["type"] for op in plan["ops"]][-2:], ["add", "sum"])

    def test_an_unknown_op_needs_the_shapes_of_the_outputs_that_are_read(self):
        node = (1, message((1, "p"), (2, ""), (2, "y"), (4, "LSTM")))
        model = self.onnx(X, *PRODUCT, node, onnx_output("y", [64, 8]))
        self.assertEqual(self.json("inspect", model)["unsupported"], {"LSTM": 1})

    def test_many_dynamic_inputs_are_asked_for_in_turns(self):
        names = [f"x{i}" for i in range(14)]
        inputs = [onnx_record(11, name) for name in names]
        model = self.onnx(*inputs, onnx_node("Sum", " ".join(names), "y"), onnx_output("y"))
        given = []
        for _ in range(2):
            given += ["--set", self.sbp("inspect", model, *given, status=2).stderr.split("'")[-2]]
        self.assertEqual(self.shapes(model, *given)["y"], [8, 128])

    def test_a_suggested_glob_matches(self):
        model = self.onnx(X, onnx_node("Relu", "x", "b[0]"), onnx_output("b[0]"))
        error = self.sbp("plan", model, *CLUSTER, "--pin", "b[0]=(B,B)", status=2).stderr
        self.sbp("plan", model, *CLUSTER, "--pin", error.split()[-1] + "=(B,B)")

    def test_a_graph_that_updates_itself(self):
        model = (self.write("m.pbtxt", TRAINING), *BATCH, *CLUSTER)
        for seed in range(4):
            drawn = ("--set", "parallel.strategy=random", "--set", f"parallel.seed={seed}")
            self.sbp("plan", *model, *drawn)
        done = self.sbp("plan", *model, "--set", "model.training=false", "-o", "plan.json")
        self.assertIn("model.outputs", done.stderr)
        self.assertEqual(list(self.json("export", "plan.json", "--to", "torch")["inputs"]), ["x"])

    def test_a_config_names_it_and_may_ask_for_training(self):
        self.write("m.onnx", HEADS)
        config = self.write("c.yaml", "model: {from: m.onnx, inputs: {x: [64, 128, 512]}}")
        plans = [
            self.json("plan", config, *CLUSTER, "--set", f"model.training={t}") for t in (0, 1)
        ]
        self.assertGreater(plans[1]["step_seconds"], 1.5 * plans[0]["step_seconds"])
        self.assertEqual([list(p["hand_plans"]) for p in plans], [["data"], ["data", "fsdp"]])
        self.refused("not for a model file", config, "--set", "model.d_model=8")
        self.refused("only for a model file", MT5, "--set", "model.training=true")

    def test_a_branch_needs_a_constant_condition(self):
        def branches(condition):
            sides = {
                f"{side}_branch": message(onnx_node(op, "x", side), onnx_output(side))
                for side, op in (("then", "Relu"), ("else", "Tanh"))
            }
            return self.onnx(X, condition, onnx_node("If", "c", "y", **sides), onnx_output("y"))

        for value, op in ((1, "relu"), (0, "tanh")):
            self.assertEqual(
                self.json("inspect", branches(onnx_integers("c", [value])))["ops"], {op: 1}
            )
        self.refused(
            "y (If): the result depends on this control flow", branches(onnx_input("c", [], 9))
        )
        self.refused("y (Loop)", self.onnx(X, onnx_node("Loop", "x", "y"), onnx_output("y")))

    def test_an_unknown_op_is_replicated_or_refused_until_it_has_a_rule(self):
        graph = (
            X,
            *PRODUCT,
            onnx_node("Odd", "p", "q", "our"),
            onnx_node("Relu", "q", "y"),
            onnx_output("y"),
        )
        rule = ("--set", "model.rules={Odd: '...->...'}")
        self.refused("q (Odd): sbp does not know this op", self.onnx(*graph))
        self.assertEqual(self.json("inspect", "m.onnx", *rule)["unsupported"], {})
        self.onnx(*graph, onnx_record(13, "q", [64, 512]))
        self.assertEqual(self.json("inspect", "m.onnx")["unsupported"], {"Odd": 1})
        self.assertRegex(
            self.sbp("plan", "m.onnx", *CLUSTER).stderr, r"Odd is unknown.*replicated.*[\d.]+ us"
        )
        self.sbp("plan", "m.onnx", *CLUSTER, "--pin", "q=S0,S0", status=1)
        self.assertEqual(self.sbp("plan", "m.onnx", *CLUSTER, *rule, "--pin", "q=S0,S0").stderr, "")

    def test_external_values_are_read_if_a_shape_needs_them_and_from_the_folder_alone(self):
        def reshape(location):
            return self.onnx(
                X,
                onnx_weight("to", [2], location, 7),
                onnx_node("Reshape", "x to", "y"),
                onnx_output("y"),
            )

        self.refused("to.data, which is missing", reshape("to.data"))
        self.write("to.data", struct.pack("<2q", 128, -1))
        self.assertEqual(self.shapes("m.onnx")["y"], [128, 256])
        self.refused("outside the model's folder", reshape(f"../{self.folder.name}/to.data"))

    def test_a_wrong_record_gets_a_warning(self):
        found = self.json("inspect", self.onnx(X, *PRODUCT, onnx_output("p", [64, 7])))
        self.assertIn("records p as (64,7), and its inputs make it (64,512)", found["warnings"][0])

    def test_files_that_are_no_model(self):
        deep = b""
        for _ in range(900):
            deep = message(onnx_node("If", "c", "y", then_branch=deep))
        for name, content, words in (
            ("m.onnx", HEADS[:-30], "cut short"),
            ("m.onnx", "<!DOCTYPE html>", "not an ONNX model"),
            ("m.onnx", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
            ("m.onnx", message((1, 8), (7, deep)), "too deeply"),
            ("m.onnx", onnx_model(onnx_node("Relu", "y", "y"), onnx_output("y")), "its own output"),
            ("m.pb", "\n", "as_text=True"),
        ):
            self.refused(words, self.write(name, content))


class GraphDef(ImportTest):
    def test_a_training_graph_is_planned_as_it_stands(self):
        found = self.json("inspect", self.write("g.pbtxt", TRAINING), *BATCH)
        self.assertEqual((found["planned"], found["parameter_count"]), ("as_it_stands", 32 * 16))
        self.assertEqual(found["left_out"], {"Assign": 1, "NoOp": 1, "SaveV2": 1})
        self.assertEqual((found["ops"]["matmul"], found["ops"]["assign"]), (2, 2))
        self.assertIn("optimizer", self.sbp("plan", "g.pbtxt", *BATCH, *CLUSTER).stdout)
        self.refused("as it stands", "g.pbtxt", *BATCH, "--set", "model.training=true")
        forward = self.json("inspect", "g.pbtxt", *BATCH, "--set", "model.loss=loss")
        self.assertEqual((forward["planned"], forward["ops"]["matmul"]), ("training", 1))

    def test_an_update_without_a_mapping_is_not_dropped(self):
        self.refused(
            "step (ApplyFtrl)",
            self.write("g.pbtxt", TRAINING.replace("ApplyMomentum", "ApplyFtrl")),
            *BATCH,
        )

    def test_a_switch_needs_a_constant_condition(self):
        graph = (
            tf_source("x", "Placeholder", [8])
            + tf_node("s", "Switch", "x c")
            + tf_node("no", "Tanh", "s")
            + tf_node("yes", "Relu", "s:1 ^s")
            + tf_node("y", "Merge", "no yes")
        )
        self.write("g.pbtxt", graph + tf_scalar("c", "DT_BOOL", "bool_val: true"))
        self.assertEqual(self.json("inspect", "g.pbtxt")["ops"], {"relu": 1})
        self.refused(
            "s (Switch)",
            self.write("g.pbtxt", graph + tf_source("c", "Placeholder", [], "DT_BOOL")),
        )

    def test_text_as_people_save_it(self):
        expected = self.shapes(self.write("g.pbtxt", TRAINING), *BATCH)
        for text in (
            "\ufeff" + TRAINING.replace("\n", " # note\r\n"),
            f"meta_graphs {{ graph_def: < {TRAINING} > }}",
            TRAINING.replace('"loss"', "'l\\157' \"\\x73s\""),
        ):
            self.assertEqual(self.shapes(self.write("g.pbtxt", text), *BATCH), expected)
        self.assertEqual(self.json("inspect", "-", *BATCH, input=TRAINING)["type"], "graphdef")
        self.refused("g.pbtxt:3: the file is cut short", self.write("g.pbtxt", TRAINING[:21]))
        self.refused("nest more than", self.write("g.pbtxt", "a {" * 10**5))


class OpenVino(ImportTest):
    def test_constants_come_from_the_bin(self):
        self.refused("m.bin is missing", self.write("m.xml", IR))
        self.write("m.bin", BIN[:-1])
        self.refused("m.bin is cut short", "m.xml")
        self.write("m.bin", BIN)
        self.assertEqual(
            self.shapes("m.xml"), {"x": [8, 4], "w": [4, 6], "p": [8, 6], "y": [8, 2, 3]}
        )
        self.refused("cut short, with no </net>", self.write("m.xml", IR[:-20]))


class Damage(ImportTest):
    def test_it_gives_a_message_or_a_model(self):
        generator = random.Random(0)
        self.write("m.bin", BIN)
        for name, content, sizes in (
            ("m.onnx", HEADS, SIZES),
            ("m.pbtxt", TRAINING.encode(), BATCH),
            ("m.xml", IR.encode(), ()),
        ):
            for _ in range(40):
                damaged = bytearray(content)
                damaged[generator.randrange(len(content))] = generator.choice(
                    b'\x00\x01\x7f\xff09-"'
                )
                done = self.sbp(
                    "inspect", self.write(name, damaged), *sizes, status=None, errors="replace"
                )
                self.assertIn(done.returncode, (0, 2), done.stderr)


class WrittenGraphs(ImportTest):
    def graph(self, ops, more=""):
        return self.write(
            "c.yaml",
            f"model:\n  inputs: {{x: [4096, 512]}}\n  parameters: {{w: [512, 512]}}\n"
            f"  {more}\n  graph:\n"
            + "".join(f"    {op}\n" for op in ["p: {op: matmul, inputs: [x, w]}", *ops]),
        )

    def test_the_example_splits_its_experts(self):
        plan = self.json("plan", EXPERTS)
        self.assertEqual(plan["parameters"]["up"]["layout"], "(S(0))")
        self.assertLess(plan["step_seconds"], plan["hand_plans"]["data"]["step_seconds"])
        self.assertIn("hidden", self.sbp("explain", EXPERTS, "hidden").stdout)

    def test_attributes_shapes_ids_and_later_outputs(self):
        config = self.graph(
            [
                "t: {op: transpose, inputs: r, perm: [1, 0, 2]}",
                "r: {op: reshape, inputs: p, to: [4096, 8, 64]}",
                "s: {op: stats, inputs: t}",
                "y: {op: relu, inputs: s.1}",
                "e: {op: embedding, inputs: [ids, w]}",
            ],
            "rules: {stats: 'abc->abc,ab whole=c'}",
        )
        found = self.json("inspect", config, "--set", "model.inputs.ids=[3]")
        self.assertEqual(
            [(o["name"], o["shape"]) for o in found["outputs"]],
            [("s", [8, 4096, 64]), ("y", [8, 4096]), ("e", [3, 512])],
        )
        self.assertEqual(found["inputs"][1]["dtype"], "int32")

    def test_mistakes_name_their_line(self):
        for op, words in (
            ("y: {op: rellu, inputs: p}", "c.yaml:7: y: "),
            ("y: {op: relu, inputs: pp}", "did you mean p?"),
            ("y: {op: relu}", "names of its inputs"),
            ("y: {op: relu, inputs: p, slope: 2}", "slope"),
            ("y: {op: add, inputs: [p, w]}", "c.yaml:7: y (add)"),
            ("y: relu", "give an op"),
            ("x: {op: relu, inputs: p}", "two tensors are named x"),
        ):
            self.refused(words, self.graph([op]))
        self.refused("--set model.rules.a: a: ", self.graph([]), "--set", "model.rules.a=mk,kn->mn")

    def test_a_group_goes_through_a_fork_that_merges(self):
        fork = [
            "a: {op: relu, inputs: p}",
            "b: {op: tanh, inputs: a}",
            "c: {op: mul, inputs: [a, b]}",
        ]
        self.assertEqual(
            self.groups(self.graph([*fork, "d: {op: softmax, inputs: c}"])), ["p a b c"]
        )
        self.assertEqual(self.groups(self.graph([*fork, "d: {op: softmax, inputs: b}"])), ["p a"])
        around = ["a: {op: softmax, inputs: p}", "b: {op: add, inputs: [p, a]}"]
        self.assertEqual(self.groups(self.graph(around)), [])

    def test_a_group_is_charged_its_traffic_once(self):
        def seconds(*ops):
            return self.json("plan", self.graph(ops), "--set", "cluster.device=a100-80gb")[
                "step_seconds"
            ]

        alone = seconds()
        fused = seconds("y: {op: relu, inputs: p}")
        apart = seconds(
            "r: {op: reshape, inputs: p, to: [4096, 2, 256]}", "y: {op: relu, inputs: r}"
        )
        self.assertGreater(apart, alone)
        self.assertLess(abs(fused - alone), (apart - alone) / 10)

    def test_ids_pass_through_a_reshape_and_every_unread_output_is_a_result(self):
        config = self.write(
            "c.yaml",
            """model:
  inputs: {ids: [8, 4]}
  parameters: {w: [100, 16]}
  rules: {twin: "ab->ab,ab"}
  graph:
    flat: {op: reshape, inputs: ids, to: [32]}
    rows: {op: gather, inputs: [w, flat]}
    t: {op: twin, inputs: rows}
    y: {op: relu, inputs: t}
""",
        )
        found = self.json("inspect", config)
        self.assertEqual(found["inputs"][0]["dtype"], "int32")
        self.assertEqual([output["name"] for output in found["outputs"]], ["t.1", "y"])

    def test_a_built_in_model_can_be_inspected(self):
        self.assertEqual(self.json("inspect", MT5)["parameter_count"], 274_666_752)
        self.assertIn("lm_head.weight", self.sbp("inspect", MT5, "--names").stdout)


class PublicFiles(ImportTest):
    def test_they_plan_with_a_small_gap(self):
        for name, inputs in {
            "graphdef/albert-train.pbtxt": {},
            "graphdef/mlp-ps-worker-train.pbtxt": {"x-input": [256, 784], "y-input": [256, 10]},
            "onnx/bert-squad-pytorch-opset11.onnx": {},
            "onnx/bert-toy-pretraining-opset12.onnx": {"batch": 8, "max_seq_len_in_batch": 32},
            "onnx/gpt2-tiny-fused-with-past.onnx": {
                "batch_size": 8,
                "seq_len": 4,
                "total_seq_len": 4,
                "past_seq_len": 0,
            },
        }.items():
            args = (self.public_data(name), "--set", f"model.inputs={json.dumps(inputs)}")
            found = self.json("inspect", *args)
            self.assertEqual(found["unsupported"], {})
            if name.endswith(".pbtxt"):
                self.assertGreater(found["shapes_checked"], 70)
                self.assertNotIn(" records ", str(found["warnings"]))
            plan = self.json("plan", *args, *CLUSTER)
            self.assertLess(plan["objective"], 1.01 * plan["lower_bound"])
            self.assertLessEqual(plan["step_seconds"], plan["hand_plans"]["data"]["step_seconds"])

    def test_the_broken_ones_are_refused_with_their_causes(self):
        clip = self.public_data("openvino/clip-text-pasted-truncated.xml")
        self.refused("line numbers", clip)
        self.refused("cut short", clip)
        self.refused(
            "distilbert-without-bin.bin is missing",
            self.public_data("openvino/distilbert-without-bin.xml"),
        )
        self.refused(
            "a multiple of 768",
            self.public_data("onnx/bert-tf2onnx-opset11.onnx"),
            "--set",
            "model.inputs={unk__892: 8, unk__893: 3, unk__894: 8, unk__895: 207}",
        )

"""The library's side of PyTorch modules. tests/frameworks has the Python package's."""

import json

from tests.support.command import ROOT, CommandTest

# What sbp.plan() writes for 4 samples of the tiny Mixtral in tests/frameworks/modules/zoo.py.
MIXTRAL = ROOT / "tests/data/mixtral.sbp-module"


def settings(**keys):
    keys = {"cluster_device": "h100", "parallel_mesh": "2x2", "parallel_target": "torch"} | keys
    return [f"--set={key.replace('_', '.', 1)}={value}" for key, value in keys.items()]


def source(name, kind, *shape):
    return dict(name=name, kind=kind, shape=shape, dtype="float32", has_batch=kind == "input")


def op(name, type, inputs, *shape, **attributes):
    return source(name, "op", *shape) | dict(
        type=type, inputs=inputs.split(), attributes=attributes
    )


PRODUCT = (
    source("x", "input", 8, 4096),
    source("w", "parameter", 4096, 4096),
    op("p", "aten.linear", "x w", 8, 4096),
)


class Modules(CommandTest):
    def module(self, *nodes):
        nodes = [*PRODUCT, *nodes, op("loss", "sbp.result", "y")]
        whole = {"name": "Net", "nodes": nodes, "outputs": ["loss"], "loss": "loss"}
        (self.folder / "m.sbp-module").write_text(json.dumps(whole))
        return "m.sbp-module"

    def test_roles_let_the_hand_strategies_split_heads_and_experts(self):
        plan = self.json("plan", MIXTRAL, *settings(parallel_strategy="megatron", parallel_zero=0))
        for weight, layout in ("q_proj", "(B, S(0))"), ("o_proj", "(B, S(1))"):
            name = f"model.layers.1.self_attn.{weight}.weight"
            self.assertEqual(plan["parameters"][name]["layout"], layout)
        summary = self.sbp("plan", MIXTRAL, *settings(parallel_ep=2)).stdout
        self.assertIn("2 of 4 per token, none dropped; 2 per device", summary)

    def test_layers_make_stages_and_the_batch_takes_any_size(self):
        keys = dict(parallel_stages=2, parallel_recompute="full")
        batch = dict(train_global_batch=72, train_micro_batch=3)
        plan = self.json("plan", MIXTRAL, *settings(parallel_strategy="data", **keys, **batch))
        self.assertEqual((plan["accumulation"], plan["recompute"]), (6, ["full", "full"]))
        stages = [
            plan["parameters"][f"{end}.weight"]["stage"]
            for end in ("model.embed_tokens", "lm_head")
        ]
        self.assertEqual(stages, [0, 1])

    def test_a_batch_that_the_module_fixes_stays(self):
        module = self.module(op("y", "aten.slice", "p", 2, 4096, dim=0, start=6, end=8, step=1))
        self.assertEqual(
            self.json("plan", module, *settings(train_global_batch=24))["accumulation"], 3
        )
        done = self.sbp("plan", module, *settings(train_global_batch=12), status=2)
        self.assertIn("the micro-batch must stay that of the inputs, 8 samples", done.stderr)

    def test_an_unknown_op_is_replicated_until_it_has_a_rule(self):
        module = self.module(op("y", "own.mix", "p", 8, 4096))
        data = settings(parallel_strategy="data")
        self.assertIn("own.mix", self.sbp("plan", module, *data).stderr)
        rule = "--set=model.rules={own.mix: 'ab->ab'}"
        for more, layout in ([], "(B, B)"), ([rule], "(S(0), S(0))"):
            ops = {each["name"]: each for each in self.json("plan", module, *data, *more)["ops"]}
            self.assertEqual(ops["y"]["outputs"][0]["layout"], layout)

    def test_a_faulty_file_is_named(self):
        for node, words in (
            (op("y", "aten.relu", "nothing", 8, 4096), "nothing"),
            (op("y", "aten.relu", "p", 8, 4096) | {"dtype": "complex64"}, "complex64"),
            (op("y", "aten.relu", "p", 8, 4096, dim=0.5), "is no integer"),
            (op("", "aten.relu", "p", 8, 4096), "a node needs a name"),
        ):
            self.assertIn(words, self.sbp("inspect", self.module(node), status=2).stderr)
        (self.folder / "m.sbp-module").write_text("{}")
        self.assertIn("has no nodes", self.sbp("inspect", "m.sbp-module", status=2).stderr)

    def test_the_target_refuses_what_its_executor_lacks(self):
        llama = ROOT / "configs/llama_8b_64xh100.yaml", "--set=parallel.target=torch"
        for key in "train.precision=fp8", "parallel.schedule=zero_bubble":
            self.assertIn("torch", self.sbp("plan", *llama, "--set", key, status=2).stderr)

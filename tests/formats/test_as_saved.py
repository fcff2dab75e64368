"""However an editor saved a file, the result is that of the plain one."""

import codecs
import json
import shutil
import subprocess
import unittest

from tests.support.command import BIN, GOLDEN, ROOT, CommandTest
from tests.support.model_files import openvino_ir, tf_node, tf_source

STORED = ROOT / "tests/data/stored"
CLUSTER = ("--set", "cluster.device=h100", "--set", "parallel.mesh=2")
WAYS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
}
GRAPHDEF = tf_source("x", "Placeholder", [8, 4]) + tf_node("é", "Relu", "x")
IR = openvino_ir(
    [
        ("x", "Parameter", 'shape="8,4"', [], [8, 4]),
        ("é", "ReLU", "", ["x"], [8, 4]),
        ("y", "Result", "", ["é"], []),
    ]
)


class AsSaved(CommandTest):
    def check(self, name, text, result):
        path = self.folder / f"mon modèle {name}"
        path.write_text(text)
        expected = result(path)
        for way, encode in WAYS.items():
            with self.subTest(name=name, way=way):
                path.write_bytes(encode(text))
                self.assertEqual(result(path), expected)

    def test_configs_and_models(self):
        for name, text in (
            ("c.yaml", (ROOT / "tests/fuzz/model.yaml").read_text()),
            ("config.json", (GOLDEN / "uneven/config.json").read_text()),
            ("m.pbtxt", GRAPHDEF),
            ("m.xml", IR),
        ):
            if (
                name != "m.xml"
                or "expat" not in self.sbp("inspect", "-", input=IR, status=None).stderr
            ):
                self.check(name, text, lambda path: self.json("plan", path, *CLUSTER))

    def test_clusters_plans_logs_and_problems(self):
        model = ROOT / "tests/fuzz/model.yaml"
        for source, result in (
            (
                STORED / "cluster-1.yaml",
                lambda p: self.json("plan", model, f"--set=cluster.from={p}"),
            ),
            (STORED / "plan-1.json", lambda p: self.json("export", p, "--to=jax")),
            (
                ROOT / "tests/data/logs/matmul-1d-rows.log",
                lambda p: self.json("diagnose", p, status=1),
            ),
        ):
            self.check(source.name, source.read_text(), result)

    @unittest.skipUnless((BIN / "train_t5").exists(), "this build only plans")
    def test_corpora(self):
        def loss(path):
            return self.json("train", STORED / "run.yaml", f"--set=data.text={path}")["loss"]

        text = (STORED / "corpus.txt").read_text().replace("tensor", "ténsor")
        records = [json.dumps({"text": line}, ensure_ascii=False) for line in text.splitlines()]
        self.check("a.txt", text, loss)
        self.check("a.jsonl", "\n".join(records) + "\n", loss)

    def test_a_repeated_key_is_an_error_in_every_format(self):
        twice = 'attr { key: "T" value { i: 1 } }' * 2
        for name, text in (
            ("c.yaml", "train: {steps: 1, steps: 2}"),
            ("config.json", '{"model_type": "t5", "d_ff": 1, "d_ff": 2}'),
            ("m.pbtxt", 'node { name: "a" op: "Relu" op: "Tanh" }'),
            ("m.pbtxt", f'node {{ name: "a" op: "Relu" {twice} }}'),
            ("m.pbtxt", tf_node("a", "Relu", T="i: 1 i: 2")),
            ("m.xml", '<net version="10" version="11"></net>'),
        ):
            (self.folder / name).write_text(text)
            error = self.sbp("inspect", name, status=2).stderr
            self.assertRegex(error, "given twice|duplicate|expat")

    def test_an_ambiguous_form_is_refused_with_its_cause(self):
        (self.folder / "c.yaml").write_bytes("model: {model_type: t5}".encode("utf-16-le"))
        self.assertIn("save the file as UTF-8", self.sbp("inspect", "c.yaml", status=2).stderr)
        hexadecimal = "--set=model.inputs.x=[0x10, 16]"
        error = self.sbp("inspect", ROOT / "tests/fuzz/model.yaml", hexadecimal, status=2).stderr
        self.assertIn("is not a shape", error)

    def plan_of(self, text):
        (self.folder / "c.yaml").write_text(f"model.from: {GOLDEN}/uneven\n{text}")
        return self.json("plan", "c.yaml", "--set=parallel.mesh=2")

    def test_own_keys_win_over_merged_ones_in_any_order(self):
        rate = "device.memory_bandwidth: 1GB/s"
        slow = self.plan_of(f"cluster: {{device: h100, {rate}}}")
        self.assertNotEqual(slow, self.plan_of("cluster: {device: h100}"))
        self.assertEqual(slow, self.plan_of(f"cluster: {{{rate}, device: h100}}"))
        self.assertEqual(
            slow, self.plan_of(f"x-a: &a {{device: h100}}\ncluster: {{{rate}, <<: *a}}")
        )
        name = "encoder.block.0.layer.0.SelfAttention.q.weight"
        merged = "[{'*.k.weight': S1}, {'*.k.weight': B, '*.q.weight': S0}]"
        plan = self.plan_of(f"cluster.device: h100\nparallel.pins: {{{name}: B, <<: {merged}}}")
        self.assertEqual(plan["parameters"][name]["layout"], "(B)")
        self.assertEqual(plan["parameters"][name.replace(".q.", ".k.")]["layout"], "(S(1))")

    def test_what_would_be_dropped_is_refused(self):
        error = self.sbp("inspect", STORED / "run.yaml", "--set=data.text=x #1.txt", status=2)
        self.assertIn("# starts a comment", error.stderr)
        config = {"model_type": "gpt2", "hidden_size": 96, "unread": 10**30}
        (self.folder / "config.json").write_text(json.dumps(config))
        error = self.sbp("inspect", "config.json", status=2)
        self.assertIn("hidden_size stands for n_embd", error.stderr)
        (self.folder / "config.json").write_text(json.dumps(config | {"n_embd": 96}))
        self.sbp("inspect", "config.json")
        (self.folder / "c.yaml").write_text("".join(f"%TAG !a{i}! b\n" for i in range(65)))
        self.assertIn("more than 64 %TAG", self.sbp("inspect", "c.yaml", status=2).stderr)

    def test_slips_in_an_edited_plan(self):
        text = (STORED / "plan-1.json").read_text()
        plan = json.loads(text)
        for edited, cause in (
            (text.replace('"layout"', '"Layout": "(B)", "layout"', 1), "unknown key Layout"),
            (json.dumps(plan | {"reshards": "x"}), "reshards must be a list"),
            (json.dumps(plan | {"accumulation": "auto"}), "accumulation must be a number"),
        ):
            self.assertIn(cause, self.sbp("export", "-", "--to=jax", input=edited, status=2).stderr)


class Outputs(CommandTest):
    def test_an_input_is_never_replaced(self):
        for name in ("run.yaml", "corpus.txt", "cluster-1.yaml"):
            shutil.copy(STORED / name, self.folder)
        (self.folder / "link").symlink_to("cluster-1.yaml")
        flags = "--set=cluster.from=cluster-1.yaml", "--set=data.text=c*.txt"
        for flag, name, role in (
            ("-o", "run.yaml", "the config"),
            ("--html", "link", "cluster.from"),
            ("--dump-problem", "corpus.txt", "data.text"),
        ):
            before = (self.folder / name).read_bytes()
            error = self.sbp("plan", "run.yaml", *flags, flag, name, status=2).stderr
            self.assertIn(f"writing {name} would replace {role}", error)
            self.assertEqual((self.folder / name).read_bytes(), before)

    def test_links_and_standard_output_are_written_through(self):
        command = ["plan", ROOT / "tests/fuzz/model.yaml", *CLUSTER, "-o"]
        (self.folder / "link").symlink_to("plan.json")
        self.sbp(*command, "link")
        log = self.folder / "log"
        log.write_text("earlier\n")
        with log.open("a") as out:
            subprocess.run([BIN / "sbp", *command, "/dev/stdout"], stdout=out, check=True)
        self.assertEqual(log.read_text(), "earlier\n" + (self.folder / "plan.json").read_text())

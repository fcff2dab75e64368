"""sbp diff and sbp export. tests/frameworks/ has the checks that need the frameworks."""

import ast
import json
import random

from tests.support.command import GOLDEN, MT5, CommandTest

TINY = [GOLDEN / "uneven", "--set", "cluster.device=cpu", "--set", "train.global_batch=8"]
TINY += ["--set", "train.sequence_length=8", "--set", "train.accumulation=2"]


class SavedTest(CommandTest):
    def plan(self, name, *args):
        self.sbp("plan", *args, "-o", name)
        return json.loads((self.folder / name).read_text())


def reshard_seconds(plan):
    return sum(r["count"] * step["seconds"] for r in plan["reshards"] for step in r["steps"])


class Diff(SavedTest):
    def test_a_plan_does_not_differ_from_itself(self):
        self.plan("a.json", *TINY, "--set", "parallel.mesh=2")
        self.assertIn("No layout changed", self.sbp("diff", "a.json", "a.json").stdout)
        self.assertEqual(self.json("diff", "a.json", "a.json")["changes"], [])

    def test_a_pin_shows_with_its_consequences_and_the_costs_add_up(self):
        a = self.plan("a.json", MT5)
        b = self.plan("b.json", MT5, "--pin", "lm_head.weight=(B, S(0))")
        diff = self.json("diff", "a.json", "b.json")
        changes = {change["name"]: change for change in diff["changes"]}
        head = changes["lm_head.weight"]
        self.assertEqual(head["layout"], {"before": "(B, B)", "after": "(B, S(0))"})
        self.assertEqual(head["held_bytes"], -6450 * 768 * (2 + 4) + (6450 * 192 - 1613 * 768) * 12)
        differing = {
            x["name"] for x, y in zip(a["ops"], b["ops"], strict=True) if x["inputs"] != y["inputs"]
        }
        self.assertEqual({name for name, c in changes.items() if "signature" in c}, differing)
        parts = [*changes.values(), diff["unchanged"]]
        compute = [sum(op["seconds"] for op in plan["ops"]) for plan in (a, b)]
        self.assertAlmostEqual(sum(p["compute_seconds"] for p in parts), compute[1] - compute[0], 8)
        moved = reshard_seconds(b) - reshard_seconds(a)
        self.assertAlmostEqual(sum(p["reshard_seconds"] for p in parts), moved, 8)
        text = self.sbp("diff", "-", "b.json", input=json.dumps(a)).stdout
        self.assertRegex(
            text, r"-28.3 MiB  lm_head.weight\n +layout +- \(B, B\)\n +\+ \(B, S\(0\)\)"
        )

    def test_what_recomputation_saves_is_a_change_of_its_own(self):
        for mode in "none", "full":
            self.plan(
                mode, MT5, "--set", f"parallel={{strategy: data, zero: 1, recompute: {mode}}}"
            )
        diff = self.json("diff", "none", "full")
        recomputed = [change for change in diff["changes"] if "recompute" in change]
        self.assertLess(sum(change["held_bytes"] for change in recomputed), -(2**30))
        self.assertEqual(set(diff["unchanged"].values()), {0})

    def test_a_parameters_bytes_are_those_of_the_schedule(self):
        plan = self.plan("a.json", MT5, "--set", "parallel.zero=2")
        lasting = sum(plan["memory"][use] for use in ("weights", "gradients", "optimizer"))
        held = sum(parameter["held_bytes"] for parameter in plan["parameters"].values())
        self.assertAlmostEqual(held / lasting, 1, 3)

    def test_repeated_layers_share_an_entry(self):
        self.plan("a.json", MT5)
        self.plan("b.json", MT5, "--set", "parallel.strategy=megatron")
        text = self.sbp("diff", "a.json", "b.json").stdout
        self.assertRegex(text.split("Memory\n")[-1].splitlines()[0], r"60 x \*\.o \*\.wo")
        self.assertLess(len(text.splitlines()), 300)

    def test_on_another_mesh_the_same_split_is_a_change_and_a_copy_is_none(self):
        for mesh in "2", "4":
            self.plan(mesh, *TINY, "--set", f"parallel={{mesh: {mesh}, strategy: data}}")
        changes = {change["name"]: change for change in self.json("diff", "2", "4")["changes"]}
        self.assertEqual(changes["input_ids"]["layout"], {"before": "(S(0))", "after": "(S(0))"})
        self.assertNotIn("layout", changes.get("shared.weight", {}))

    def test_names_of_one_plan_alone_are_listed(self):
        self.plan("a.json", *TINY, "--set", "model.num_layers=1")
        self.plan("b.json", *TINY, "--set", "model.num_layers=2")
        diff = self.json("diff", "a.json", "b.json")
        self.assertIn("encoder.block.1.layer.0.SelfAttention.q.weight", diff["added"])
        self.assertEqual(diff["removed"], [])
        self.assertIn("Only in b.json:", self.sbp("diff", "a.json", "b.json").stdout)


class Export(SavedTest):
    def test_each_framework_spells_a_layout_its_own_way(self):
        pins = "{shared.weight: 'S1,S1', '*.wo.weight': 'S1,S0'}"
        self.plan("a.json", MT5, "--set", f"parallel.pins={pins}")
        wo = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
        for framework, key, shared, other in (
            ("torch", "placements", ["Shard(1)", "Shard(1)"], ["Shard(1)", "Shard(0)"]),
            ("jax", "spec", [None, ["axis0", "axis1"]], [["axis1"], ["axis0"]]),
            ("oneflow", "sbp", ["split(1)", "split(1)"], ["split(1)", "split(0)"]),
        ):
            parameters = self.json("export", "a.json", "--to", framework)["parameters"]
            self.assertEqual(len(parameters), 282)
            self.assertEqual(
                (parameters["shared.weight"][key], parameters[wo][key]), (shared, other)
            )

    def test_uneven_splits_are_warned_of_by_each_frameworks_rule(self):
        for rows, mesh, warned in (
            (8, "4", set()),
            (7, "4", {"jax"}),
            (6, "4", {"jax", "torch"}),
            (3, "4", {"jax", "oneflow"}),
            (6, "2x2", {"jax", "oneflow"}),
        ):
            layout = ",".join("S0" for _ in mesh.split("x"))
            parallel = (
                f"parallel={{mesh: {mesh}, strategy: data, pins: {{shared.weight: '{layout}'}}}}"
            )
            self.plan("a.json", *TINY, "--set", f"model.vocab_size={rows}", "--set", parallel)
            said = {
                to: self.sbp("export", "a.json", "--to", to).stderr
                for to in ("torch", "jax", "oneflow")
            }
            self.assertEqual(
                {to for to in said if "warning: shared.weight" in said[to]}, warned, rows
            )

    def test_a_split_that_the_framework_refuses_goes_to_another_dimension_or_none(self):
        parallel = "parallel={mesh: 4, strategy: data, pins: {shared.weight: S0}}"
        for width, spec, sbp in (8, [None, ["axis0"]], "split(1)"), (6, [None, None], "broadcast"):
            model = f"model={{vocab_size: 3, d_model: {width}}}"
            self.plan("a.json", *TINY, "--set", model, "--set", parallel)
            for to, key, layout in ("jax", "spec", spec), ("oneflow", "sbp", [sbp]):
                export = self.json("export", "a.json", "--to", to)
                self.assertEqual(export["parameters"]["shared.weight"][key], layout)
                self.assertIn("so it is exported as", export["warnings"][0])

    def test_oneflow_gets_no_uneven_split_on_several_axes(self):
        parallel = "parallel={mesh: 2x2, strategy: data, pins: {shared.weight: 'B,S0'}}"
        model = "model={vocab_size: 131, d_model: 8}"
        self.plan("a.json", *TINY, "--set", model, "--set", parallel)
        export = self.json("export", "a.json", "--to", "oneflow")
        self.assertEqual(export["parameters"]["shared.weight"]["sbp"], ["broadcast", "split(1)"])

    def test_gpt2s_packed_columns_are_split_only_between_heads(self):
        config = "{model: {model_type: gpt2, n_layer: 1}, cluster: {device: h100}}"
        (self.folder / "gpt2.yaml").write_text(config)
        self.plan("a.json", "gpt2.yaml", "--set", "parallel={mesh: 2x2, strategy: megatron}")
        self.plan(
            "b.json", "gpt2.yaml", "--set", "parallel={mesh: 8, pins: {'*c_attn.weight': S1}}"
        )
        name = "transformer.h.0.attn.c_attn"
        parameters = self.json("export", "a.json", "--to", "oneflow")["parameters"]
        weight, bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]
        self.assertEqual((weight["sbp"][1], bias["sbp"][1]), ("split(0)", "broadcast"))
        self.assertEqual(weight["by_heads"]["shape"], [768, 3, 12, 64])
        self.assertEqual(weight["by_heads"]["sbp"][1], "split(2)")
        self.assertEqual(bias["by_heads"]["sbp"][1], "split(1)")
        weight = self.json("export", "b.json", "--to", "torch")["parameters"][f"{name}.weight"]
        self.assertEqual(weight, {"shape": [768, 2304], "placements": ["Shard(0)"], "stage": 0})

    def test_what_is_not_carried_is_listed(self):
        self.plan(
            "a.json",
            MT5,
            "--set",
            "parallel={mesh: 2x2, strategy: megatron, recompute: full, zero: 1}",
        )
        done = self.sbp("export", "a.json", "--to", "oneflow")
        for part in "2 stages", "24 full", "inner reshards", "ZeRO", "8 micro", "no longer holds":
            self.assertIn(part, done.stderr)
            self.assertIn(part, done.stdout)
        self.assertIn('"lm_head.weight": 1,', done.stdout)
        self.assertIn("numpy.arange(8).reshape(2, *MESH_SHAPE)", done.stdout)
        self.plan("b.json", *TINY, "--set", "train.accumulation=1", "--set", "parallel.mesh=1")
        self.assertEqual(self.sbp("export", "b.json", "--to", "jax").stderr, "")

    def test_a_name_stays_text_in_the_code(self):
        plan = self.run_program("../tests/hostile_page", "json").stdout
        for framework in "torch", "jax", "oneflow":
            code = ast.parse(self.sbp("export", "-", "--to", framework, input=plan).stdout)
            assigned = {n.targets[0].id: n.value for n in code.body if isinstance(n, ast.Assign)}
            self.assertEqual(
                [key.value for key in assigned["PARAMETERS"].keys],
                [*json.loads(plan)["parameters"]],
            )
            self.assertFalse(any(isinstance(node, ast.Expr) for node in code.body))

    def test_bad_input_gets_one_line_and_leaves_the_old_file(self):
        self.plan("a.json", *TINY)
        (self.folder / "old.py").write_text("old")
        for args, message in (
            (["a.json"], "give --to"),
            (
                ["a.json", "--to", "tensorflow"],
                "use torch, jax, oneflow, megatron, torchtitan, transformers or deepspeed",
            ),
            (["a.json", "--to", "megatron"], "--set parallel.target=megatron"),
            ([MT5, "--to", "jax"], "is a config"),
            ([GOLDEN / "uneven/config.json", "--to", "jax"], "this is not a plan"),
            (["absent.json", "--to", "jax"], "cannot read absent.json"),
        ):
            said = self.sbp("export", *args, "-o", "old.py", status=2).stderr
            self.assertIn(message, said)
            self.assertEqual(said.count("\n"), 1)
        self.assertEqual((self.folder / "old.py").read_text(), "old")
        said = self.sbp("export", "a.json", "--to", "jax", "-o", "./a.json", status=2).stderr
        self.assertIn("would replace the plan", said)

    def test_a_damaged_plan_is_read_or_refused_in_a_line(self):
        flags = ["--set", "model.num_layers=1", "--set", "parallel={mesh: 2, target: megatron}"]
        text = json.dumps(self.plan("a.json", *TINY, *flags))
        draw = random.Random(1)
        refused = 0
        for _ in range(60):
            plan = holder = json.loads(text)
            key = draw.choice(list(plan))
            while isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.8:
                holder = holder[key]
                key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            holder[key] = draw.choice([None, -1, 0, 1e18, 2**40, "S(7)", "x\n", [], {}, [[1]]])
            for args in (
                ["diff", "a.json", "-"],
                ["export", "-", "--to", draw.choice(["jax", "megatron-nearest"])],
            ):
                done = self.sbp(*args, input=json.dumps(plan), status=None)
                self.assertIn(done.returncode, (0, 2), done.stderr)
                refused += done.returncode == 2
        self.assertGreater(refused, 10)

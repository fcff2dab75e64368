"""sbp plan and sbp signatures, as scripts use them."""

import json
import resource
import signal

from tests.support.command import GOLDEN, MT5, ROOT, CommandTest

SMALL = (GOLDEN / "uneven", "--set=cluster.device=cpu", "--set=parallel.mesh=2")


class Plan(CommandTest):
    def test_a_dash_is_standard_input_even_beside_a_folder_of_that_name(self):
        (self.folder / "-").mkdir()
        self.assertEqual(self.json("plan", "-", input=MT5.read_text())["mesh"], [4, 2])

    def test_json_has_the_documented_keys(self):
        plan = self.json("plan", MT5, "-o", "plan.json", "--pin", "*.q.weight=(B, S(0))")
        self.assertEqual(plan, json.loads((self.folder / "plan.json").read_text()))
        summary = {
            key: plan[key] for key in ("format", "version", "mesh", "stages", "accumulation")
        }
        self.assertEqual(
            summary,
            {"format": "sbp-plan", "version": 1, "mesh": [4, 2], "stages": 1, "accumulation": 8},
        )
        self.assertEqual(plan["parameter_count"], 274_666_752)
        self.assertLessEqual(plan["lower_bound"], plan["objective"])
        self.assertLessEqual(plan["peak_bytes"], plan["limit_bytes"])
        query = plan["parameters"]["encoder.block.3.layer.0.SelfAttention.q.weight"]
        self.assertEqual(
            (query["shape"], query["layout"], query["stage"]), ([768, 768], "(B, S(0))", 0)
        )
        self.assertEqual(set(plan["ops"][0]), {"name", "type", "inputs", "outputs", "seconds"})
        self.assertEqual(set(plan["ops"][0]["inputs"][0]), {"tensor", "layout"})
        moved = sum(r["count"] * s["seconds"] for r in plan["reshards"] for s in r["steps"])
        self.assertAlmostEqual(
            moved, plan["communication_seconds"] + plan["hidden_seconds"], delta=moved / 10
        )
        self.assertAlmostEqual(
            plan["compute_seconds"] + plan["communication_seconds"], plan["step_seconds"]
        )

    def test_the_dumped_problem_solves_to_the_objective(self):
        plan = self.json("plan", *SMALL, "--dump-problem", "problem.json")
        problem = json.loads((self.folder / "problem.json").read_text())["problem"]
        nodes, edges = problem["nodes"], problem["edges"]
        sizes = [len(costs) for costs in nodes["costs"]]
        self.assertEqual([len(usages) for usages in nodes["usages"]], sizes)
        self.assertEqual(len(nodes["intervals"]), len(sizes))
        self.assertEqual(
            [sizes[u] * sizes[v] for u, v in edges["nodes"]], [len(c) for c in edges["costs"]]
        )
        solved = json.loads(self.run_program("solve_problem", "problem.json").stdout)
        self.assertEqual(solved["cost"], plan["lower_bound"])
        self.assertLessEqual(plan["objective"], solved["cost"] * 1.001)

    def test_no_plan_exits_1_with_findings_and_writes_no_file(self):
        answer = self.json(
            "plan",
            MT5,
            "--set",
            "train.accumulation=1",
            "--set=parallel.recompute=none",
            "-o",
            "plan.json",
            status=1,
        )
        (finding,) = answer["findings"]
        self.assertEqual(finding["verdict"], "failure")
        self.assertIn("does not fit", finding["cause"])
        self.assertIn("train.accumulation=4", finding["fixes"][0])
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_failed_write_keeps_the_earlier_file(self):
        def limit_files():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

        path = self.folder / "plan.json"
        path.write_text("earlier")
        done = self.sbp("plan", *SMALL, "-o", path, status=1, preexec_fn=limit_files)
        self.assertIn("cannot write", done.stderr)
        self.assertEqual(path.read_text(), "earlier")
        self.assertEqual(list(self.folder.iterdir()), [path])

    def test_a_config_comes_from_standard_input(self):
        self.assertEqual(self.json("plan", "-", input=MT5.read_text()), self.json("plan", MT5))

    def test_yaml_on_standard_input_is_checked_like_a_file(self):
        done = self.sbp("plan", "-", input="model_type: t5\nnum_layer: 24\n", status=2)
        self.assertIn("did you mean model.model_type?", done.stderr)
        hugging_face = (GOLDEN / "gated/config.json").read_text()
        self.assertIn(
            "t5", self.sbp("plan", "-", "--set=cluster.device=cpu", input=hugging_face).stdout
        )

    def test_bad_usage_exits_2_with_one_line(self):
        for args, words in [
            (["plan"], "CONFIG is missing"),
            (["plan", "absent.yaml"], "cannot read absent.yaml"),
            (["plan", MT5, "--jsn"], "no flag --jsn"),
            (["plan", MT5, "-o"], "-o needs a value"),
            (["plan", MT5, "--set", "mesh"], "--set parallel.mesh=4x2"),
            (["plan", MT5, "--set", "mesh=8"], "did you mean parallel.mesh?"),
            (["plan", MT5, "-o", "no/such/folder.json"], "cannot write no/such"),
            (["signatures", "matmul", "--shape", "2,3", "--mesh", "2"], "takes 2 inputs"),
            (["signatures", "reshape", "--shape", "2,3", "--mesh", "2"], "--to"),
        ]:
            with self.subTest(args):
                done = self.sbp(*args, status=2)
                self.assertIn(words, done.stderr)
                self.assertEqual((done.stdout, done.stderr.count("\n")), ("", 1))

    def test_the_shipped_configs_and_the_graph_example_plan(self):
        self.assertIn("11,135,332,352", self.sbp("plan", ROOT / "configs/t5_11b_h100.yaml").stdout)
        self.assertIn("proved optimal", self.run_program("plan_graph").stdout)

    def test_public_hugging_face_configs_have_their_parameter_counts(self):
        for name, count in [
            ("t5-small", 60_506_624),
            ("flan-t5-base", 247_577_856),
            ("mt5-xl", 3_742_619_648),
            ("t5-v1_1-xxl", 11_135_332_352),
        ]:
            config = self.public_data(f"hf/{name}.json")
            plan = self.json("plan", config, "--set=cluster={device: b200, nodes: 1}")
            self.assertEqual(plan["parameter_count"], count)


class Signatures(CommandTest):
    def test_valid_and_rejected_are_listed(self):
        args = ("signatures", "reshape", "--shape=64,512,2304", "--to=64,512,12,192", "--mesh=4x2")
        listing = self.json(*args)
        self.assertEqual(len(listing["signatures"]), 24)
        (rejected,) = listing["rejected"]
        self.assertEqual((rejected["inputs"], rejected["outputs"]), (["(S(2), S(2))"],) * 2)
        self.assertIn(rejected["reason"], self.sbp(*args).stdout)

    def test_a_mesh_may_have_eight_axes(self):
        listing = self.json("signatures", "relu", "--shape=300", "--mesh=" + "x".join("2" * 8))
        self.assertEqual(len(listing["signatures"]), 2**8)

import copy
import gzip
import itertools
import json
import random
import signal
import subprocess

from tests.support.command import BIN, ROOT, CommandTest

FORBIDDEN = 10**18
SMALL = {
    "name": 'a "small" one',
    "nodes": {
        "intervals": [[0, 10], [5, 15], [10, 20]],
        "costs": [[1, 20], [2, 30], [3, 40]],
        "usages": [[8, 2], [8, 2], [8, 2]],
    },
    "edges": {"nodes": [[0, 1], [1, 2]], "costs": [[0, 5, 6, 7], [0, 0, 1, FORBIDDEN]]},
    "usage_limit": 10,
}
TEXT = json.dumps({"problem": SMALL}, indent=1)


def graph_problem(nodes, pairs, table):
    costs = [[0] * int(len(table) ** 0.5)] * nodes
    return {"nodes": {"costs": costs}, "edges": {"nodes": pairs, "costs": [table] * len(pairs)}}


class Solve(CommandTest):
    def write(self, content):
        if isinstance(content, dict):
            content = json.dumps({"problem": content})
        (self.folder / "p").write_bytes(content.encode() if isinstance(content, str) else content)
        return "p"

    def test_the_three_outputs(self):
        answer = self.json("solve", self.write(TEXT))
        self.assertGreaterEqual(answer.pop("solve_seconds"), 0)
        expected = {"cost": 40, "lower_bound": 40, "peak_usage": 10, "choices": [0, 1, 0]}
        self.assertEqual(answer, expected)
        self.assertEqual(self.sbp("solve", "-", "--contest", input=TEXT).stdout, "[0, 1, 0]\n")
        self.assertIn("proved optimal", self.sbp("solve", "p").stdout)

    def test_files_as_programs_write_them(self):
        for content in (
            gzip.compress(TEXT.encode()),
            gzip.compress(TEXT[:50].encode()) + gzip.compress(TEXT[50:].encode()),
            "\ufeff" + TEXT.replace("\n", "\r\n"),
            json.dumps({"problem": SMALL}, sort_keys=True),
            TEXT.replace(str(FORBIDDEN), "1e+18").replace("30", "30.0").replace("40", "400E-1"),
            TEXT.replace(str(FORBIDDEN), "9" * 30),
            TEXT.replace(str(FORBIDDEN), "Infinity"),
        ):
            self.assertEqual(self.json("solve", self.write(content))["cost"], 40)

    def test_what_may_be_absent(self):
        free = {key: value for key, value in SMALL.items() if key != "usage_limit"}
        for problem, cost in (
            (free, 6),
            ({**SMALL, "usage_limit": None}, 6),
            ({"nodes": {"costs": [[4, 3]]}}, 3),
            ({"nodes": {"costs": []}, "usage_limit": 5}, 0),
        ):
            self.assertEqual(self.json("solve", self.write(problem))["cost"], cost)

    def test_totals_pass_64_bits(self):
        problem = {"nodes": {"costs": [[FORBIDDEN - 1, FORBIDDEN]] * 40}}
        self.assertEqual(self.json("solve", self.write(problem))["cost"], 40 * (FORBIDDEN - 1))

    def test_huge_costs_that_go_unused_do_not_blur_the_others(self):
        draw = random.Random(1)
        costs = [[draw.randrange(20), draw.randrange(20), FORBIDDEN - 1] for _ in range(99)]
        answer = self.json("solve", self.write({"nodes": {"costs": costs}, "edges": {}}))
        self.assertEqual([answer["cost"], answer["lower_bound"]], [sum(map(min, costs))] * 2)

    def test_a_fault_is_named(self):
        def changed(section, key, row):
            problem = copy.deepcopy(SMALL)
            problem[section][key][1:2] = [] if row is None else [row]
            return problem

        packed = gzip.compress(TEXT.encode())
        for content, words in (
            ("", "p:1:1: expected an object, but the file ends"),
            (TEXT[:-20], "the file ends"),
            (TEXT + "}", "expected the end of the file"),
            (packed[:-4], "cut short"),
            (packed[:-8] + bytes(8), "damaged"),
            (TEXT.encode("utf-16"), "UTF-16"),
            (TEXT.replace("usage_limit", "usage_limt"), "usage_limt"),
            (TEXT.replace('"intervals"', '"usages"'), '"usages" is given twice'),
            (TEXT.replace("30", "30.5"), "p:26:10: nodes: costs: a number is not whole"),
            ({"edges": SMALL["edges"]}, '"nodes" is missing'),
            ({**SMALL, "usage_limit": -1}, "negative"),
            ({**SMALL, "usage_limit": 2**64}, "too large"),
            (gzip.compress(b"x" * (1 << 20))[:-8] + bytes(8), "damaged"),
            (changed("nodes", "costs", [2, -1]), "node 1 has a negative cost"),
            (changed("nodes", "usages", [2]), "node 1 has 2 costs, but 1 usages"),
            (changed("nodes", "usages", [2, 10**19]), "too large"),
            (changed("nodes", "intervals", None), "3 have costs, but 2 have intervals"),
            (changed("nodes", "intervals", [5, 4]), "before it begins"),
            (changed("edges", "nodes", [1, 3]), "edge 1 names node 3"),
            (changed("edges", "costs", [1, 2, 3]), "edge 1 has 3 costs"),
        ):
            self.assertIn(words, self.sbp("solve", self.write(content), status=2).stderr)
        for flags in (["--seconds=0"], ["--seconds=1m"], ["--threads=0"], ["--json", "--contest"]):
            self.assertIn(flags[0][:6], self.sbp("solve", "p", *flags, status=2).stderr)

    def test_none_exists_is_not_none_was_found(self):
        done = self.sbp("solve", self.write({**SMALL, "usage_limit": 3}), "--contest", status=1)
        self.assertIn("no feasible choice exists: at time 5", done.stderr)
        self.assertEqual(done.stdout, "[]\n")
        self.assertTrue(self.json("solve", "p", status=1)["is_infeasible"])

        def pigeons(holes):
            table = [FORBIDDEN * (x == y) for x in range(holes) for y in range(holes)]
            pairs = list(itertools.combinations(range(holes + 1), 2))
            return self.write(graph_problem(holes + 1, pairs, table))

        self.assertIn("no feasible choice exists", self.sbp("solve", pigeons(4), status=1).stderr)
        done = self.sbp("solve", pigeons(20), "--seconds", "0.2", status=1)
        self.assertIn("no feasible choice was found", done.stderr)

    def test_ctrl_c_gives_the_best_so_far(self):
        draw = random.Random(0)
        pairs = [draw.sample(range(400), 2) for _ in range(4000)]
        self.write(graph_problem(400, pairs, [1, 0, 0, 1]))
        command = [BIN / "sbp", "solve", self.folder / "p", "--seconds", "inf", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            progress = next(line for line in process.stderr if b"cost" in line)
            process.send_signal(signal.SIGINT)
            answer = json.load(process.stdout)
        self.assertEqual(process.returncode, 0)
        self.assertIn(b"gap", progress)
        choices = answer["choices"]
        self.assertEqual(answer["cost"], sum(choices[u] == choices[v] for u, v in pairs))

    def test_the_examples(self):
        answer = self.json("solve", ROOT / "examples/problem.json")
        self.assertEqual((answer["cost"], answer["choices"]), (93, [1, 0, 1, 1]))
        self.assertIn("choices 1 0, cost 37", self.run_program("solve_tables").stdout)

    def test_a_dumped_plan_has_the_same_optimum(self):
        config = self.write("model: {model_type: t5, num_layers: 1}\ncluster: {device: v100}")
        plan = self.json("plan", config, "--set", "parallel.mesh=4", "--dump-problem", "d.json")
        self.assertEqual(self.json("solve", "d.json", "--seconds=inf")["cost"], plan["objective"])

    def test_the_contest_problems_that_have_a_known_optimum(self):
        for name, cost in (("example.json", 445), ("B.json.gz", 532843), ("G.json.gz", 217039)):
            answer = self.json("solve", self.public_data(f"iopddl/{name}"), "--seconds=inf")
            self.assertEqual((answer["cost"], answer["lower_bound"]), (cost, cost))

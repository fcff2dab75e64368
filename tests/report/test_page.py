"""The figures in the page. tests/frameworks/test_browser.py looks at what is drawn from them."""

import itertools
import json
import re

from tests.support.command import MT5, CommandTest

PLANS = [
    "{mesh: 4x2}",
    "{mesh: 4x2, zero: 3, recompute: full}",
    "{mesh: 2x2, interleave: 2, strategy: megatron}",
    "{mesh: 2, interleave: 1, zero: 2}",
    "{mesh: 2, schedule: zero_bubble}",
]


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page, re.DOTALL)[1])


class Page(CommandTest):
    def test_its_figures_are_the_plans(self):
        for parallel in PLANS:
            plan = self.json("plan", MT5, "--set", f"parallel={parallel}", "--html", "plan.html")
            data = data_of((self.folder / "plan.html").read_text())
            self.assertEqual(data["plan"], plan)
            spent = sum(expense["time"] for expense in data["expenses"]) / 1e9
            hidden = sum(expense["hidden"] for expense in data["expenses"]) / 1e9
            self.assertAlmostEqual(spent + plan["bubble_seconds"], plan["step_seconds"], 8)
            self.assertAlmostEqual(hidden, plan["hidden_seconds"], 8)
            self.assertAlmostEqual(data["shown_time"] / 1e9, plan["step_seconds"], 8)
            self.assertEqual(max(stage["peak"] for stage in data["stages"]), plan["peak_bytes"])
            for stage in data["stages"]:
                most = sum(stage["lasting"]) + max(map(sum, stage["live"]))
                self.assertTrue(0.8 * stage["peak"] <= most <= stage["peak"], parallel)
                self.assertEqual(stage["live"][-1][0], 0)
                passes = 3 if plan["schedule"] == "zero_bubble" else 2
                self.assertEqual(len(stage["turns"]), passes * 8 * plan["interleave"])
                for first, second in itertools.pairwise(stage["turns"]):
                    self.assertLessEqual(first[0] + first[1], second[0])

    def test_a_long_step_is_shortened(self):
        many = ["--set", "train={global_batch: 65536, accumulation: 8192}"]
        page = self.sbp("plan", MT5, *many, "--set", "parallel.mesh=4", "--html", "-").stdout
        self.assertEqual(data_of(page)["shown_micro_batches"], 6)

    def test_no_name_can_end_the_data(self):
        data = data_of(self.run_program("../tests/hostile_page").stdout)
        self.assertEqual(
            data["plan"]["ops"][0]["name"], "</script><script>window.hacked=1</script>"
        )

    def test_a_file_that_cannot_be_written_is_reported_before_the_config_is_read(self):
        for flags in ["--html", "absent/plan.html"], ["-o", "."], ["-o", "x", "--html", "x"]:
            said = self.sbp("plan", "absent.yaml", *flags, status=2).stderr
            self.assertRegex(said, "^sbp: (cannot write|-o and --html both)")

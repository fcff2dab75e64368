"""The page, in headless Chromium. SBP_TEST_SCREENSHOTS names a folder for pictures of it."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import sbp
from selenium import webdriver
from selenium.webdriver.support.select import Select

ROOT = Path(__file__).resolve().parents[2]
MT5 = ROOT / "configs/mt5_2x4.yaml"
PIPELINE = {"mesh": "1x2", "strategy": "megatron", "sequence_parallel": True, "interleave": 1}


class Browser(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in (
            "headless",
            "no-sandbox",
            "disable-dev-shm-usage",
            "disable-background-networking",
            "host-resolver-rules=MAP * ~NOTFOUND",
        ):
            options.add_argument(f"--{flag}")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        cls.browser = webdriver.Chrome(
            options, webdriver.ChromeService(shutil.which("chromedriver"))
        )
        cls.addClassCleanup(cls.browser.quit)
        cls.path = Path(cls.enterClassContext(tempfile.TemporaryDirectory()), "plan.html")

    def tearDown(self):
        if "SBP_TEST_SCREENSHOTS" in os.environ:
            self.browser.save_screenshot(
                f"{os.environ['SBP_TEST_SCREENSHOTS']}/{self._testMethodName}.png"
            )
        self.assertEqual(self.browser.get_log("browser"), [])
        self.assertEqual(self.evaluate("performance.getEntriesByType('resource').length"), 0)
        self.assertNotRegex(
            self.evaluate("document.querySelector('main').innerHTML + summary.innerHTML"),
            r"NaN|undefined|Infinity|\bfalse\b",
        )

    def evaluate(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll('{selector}')].map(n => n.textContent)"
        )

    def show(self, plan=None, width=1360):
        if plan:
            plan.save_html(self.path)
        self.browser.set_window_size(width, 3200)
        self.browser.get(self.path.as_uri())
        self.assertLessEqual(
            self.evaluate("document.documentElement.scrollWidth"), self.evaluate("innerWidth")
        )
        return plan

    def test_a_pipeline_shows_every_part(self):
        plan = self.show(sbp.plan(MT5, {"parallel": PIPELINE}))
        self.assertEqual(self.texts("#mesh .node"), ["0123", "4567"])
        self.assertRegex(
            " ".join(self.texts("#mesh tr")), "stages4across nodes.* axis 12inside a node"
        )
        self.assertEqual(
            sum("micro-batch" in text for text in self.texts("#timeline rect")), 4 * 8 * 2
        )
        self.assertIn("limit 7.98 GiB", self.texts("#memory text"))
        names = filter(None, self.texts("#baselines tbody td:first-child"))
        self.assertEqual(list(names), ["this plan", *plan.data["hand_plans"]])
        spent = self.evaluate("[...document.querySelectorAll('[data-ns]')].map(n => +n.dataset.ns)")
        self.assertAlmostEqual(sum(spent) / 1e9, plan.step_seconds, 6)
        self.assertEqual(self.texts("#layer .route"), ["all_gather[1]", "reduce_scatter[1]"] * 2)

    def test_experts_are_shown_where_they_run_under_the_scheme_and_its_rates(self):
        degrees = {"tp": 1, "cp": 1, "ep": 4, "etp": 2, "stages": 1}
        sizes = {"num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2}
        config = ROOT / "configs/qwen3_30b_a3b_16xh100.yaml"
        plan = self.show(sbp.plan(config, {"model": sizes, "parallel": degrees}))
        self.assertEqual(self.texts(".scheme"), [plan.data["scheme"]["text"]])
        self.assertRegex(" ".join(self.texts(".figure")), "MFU .* days.* GPU-hours, costing")
        self.assertEqual(
            self.texts("#experts .node"), ["rank 001", "rank 223", "rank 445", "rank 667"]
        )
        self.assertIn("A device runs 2, and 1/2 of each", self.texts("#experts p")[0])

    def test_baselines_that_are_one_plan_share_a_row(self):
        self.show(sbp.plan(MT5, {"parallel.zero": 3}))
        self.assertIn("data, fsdp", self.texts("#baselines tbody td:first-child"))
        self.assertEqual(self.texts("#experts"), [])

    def test_every_forward_reshard_is_in_some_layers_graph(self):
        settings = {
            "model": {"num_layers": 2, "num_decoder_layers": 2},
            "parallel.strategy": "random",
        }
        plan = self.show(sbp.plan(MT5, settings))
        menu = Select(self.browser.find_element("css selector", "#layer select"))
        ops, moves = 0, set()
        for index in range(len(menu.options)):
            menu.select_by_index(index)
            ops += len(self.texts("#layer .op"))
            moves |= set(self.texts("#layer .reshard .rest"))
        self.assertEqual(ops, len(plan.data["ops"]))
        forward = [r for r in plan.data["reshards"] if r["purpose"] == "forward"]
        self.assertEqual(moves, {f"{r['from']}→ {r['to']}" for r in forward})

    def test_the_ops_are_searched_and_sorted(self):
        plan = self.show(sbp.plan(MT5))
        self.browser.find_element("css selector", "#ops input").send_keys("Block.11 ENCDEC linear")
        self.assertEqual([name[-2:] for name in self.texts("#ops .name")], [".q", ".k", ".v", ".o"])
        self.browser.refresh()
        self.browser.find_element("xpath", "//button[.='Time a step']").click()
        self.assertEqual(
            self.texts("#ops .name")[0], max(plan.data["ops"], key=lambda op: op["seconds"])["name"]
        )

    def test_a_huge_cluster_fits_a_phone(self):
        self.show(
            sbp.plan(ROOT / "configs/llama_405b_16k_h100.yaml", {"parallel.target": "megatron"}),
            500,
        )
        self.assertIn("first 1,024 of 16,384 ranks", self.texts("#mesh p")[0])

    def test_names_stay_text(self):
        self.path.write_bytes(subprocess.check_output([ROOT / "build/tests/hostile_page"]))
        self.show()
        self.assertIsNone(self.evaluate("window.hacked"))
        self.assertEqual(self.evaluate("[document.images.length, document.scripts.length]"), [0, 2])
        names = [
            "</script><script>window.hacked=1</script>",
            '<img src=x onerror="window.hacked=1">',
        ]
        self.assertEqual(self.texts("#ops .name"), names)
        self.assertLessEqual(
            {"__proto__", '<!-- /* data */ &amp; \\ "é"\n\u2028 x'}, set(self.texts("#layer .name"))
        )

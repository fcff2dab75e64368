import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path


class Torch(unittest.TestCase):
    def run_on_four_gloo_ranks(self, path):
        with tempfile.TemporaryDirectory() as folder:
            names = {"WORLD_SIZE": "4", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            names |= {"MASTER_ADDR": "127.0.0.1"}  # which accelerate asks for, and does not use
            names |= {**os.environ, "SBP_TEST_STORE": f"file://{folder}/store"}
            program = [sys.executable, "-Wignore", Path(__file__).parent / path]
            ranks = [
                subprocess.Popen(program, env=names | {"RANK": r, "LOCAL_RANK": r}) for r in "0123"
            ]
            for rank in ranks:
                self.addCleanup(rank.kill)
            self.assertEqual([rank.wait(1200) for rank in ranks], [0] * 4)

    def test_plans_run(self):
        self.run_on_four_gloo_ranks("on_ranks.py")

    def test_the_fixes_of_a_diagnosis_run(self):
        self.run_on_four_gloo_ranks("diagnosis/torch_cases.py")

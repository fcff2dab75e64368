import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path


class Torch(unittest.TestCase):
    def test_on_four_gloo_ranks(self):
        with tempfile.TemporaryDirectory() as folder:
            names = {"WORLD_SIZE": "4", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            names |= {**os.environ, "SBP_TEST_STORE": f"file://{folder}/store"}
            program = [sys.executable, "-Wignore", Path(__file__).with_name("on_ranks.py")]
            ranks = [subprocess.Popen(program, env=names | {"RANK": str(r)}) for r in range(4)]
            for rank in ranks:
                self.addCleanup(rank.kill)
            self.assertEqual([rank.wait(1200) for rank in ranks], [0] * 4)

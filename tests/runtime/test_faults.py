"""A rank that dies, stalls or was started differently ends the whole job, with one message."""

import json
import os
import signal
import subprocess
from pathlib import Path

from tests.support.command import (
    BIN,
    HANG_S,
    PROGRESS,
    ROOT,
    RUN,
    CommandTest,
    ranks_of,
    wait_until,
)

PLAN = ROOT / "tests/data/stored/plan-1.json"
MPIRUN = ROOT / "scripts/mpirun.sh"
COUNTED = BIN.parent / "tests/sbp_counted"  # see tests/support/counted_clock.c


def said(stderr):
    return [line for line in PROGRESS.sub("", stderr).splitlines() if line.startswith("sbp: ")]


def lives(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


class Failing(CommandTest):
    def interrupt(self, rank, how, *flags, program=BIN / "sbp", ticks=None):
        """Gives the job's standard error. After the signal, each rank gets its `ticks`."""
        endless = "--set=train.steps=100000000", "--metrics=-", "--no-save"
        job = subprocess.Popen(
            [MPIRUN, "-n", "3", program, "train", RUN, *endless, *flags],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(job.terminate)
        self.assertEqual(json.loads(job.stdout.readline())["step"], 1)
        ranks = ranks_of(job)
        os.kill(ranks[rank], how)
        for other, count in (ticks or {}).items():
            (self.folder / f"ticks-{other}").write_bytes(bytes(count))
        _, stderr = job.communicate(timeout=HANG_S)
        self.assertNotEqual(job.returncode, 0)
        # mpirun does not wait for the ranks that it kills.
        wait_until(lambda: not any(map(lives, ranks.values())), "no rank outlived the job")
        return stderr

    def test_a_rank_that_dies_is_named(self):
        self.assertRegex(self.interrupt(2, signal.SIGKILL), r"rank 2 .*exited on\s+signal 9")

    def check_stall(self, stalled, speaker, ticks_of_rank_2):
        """4 s are 40 ticks. Rank 1 waits for 30 more than rank 0, and the others for 60 more."""
        ticks = {2: ticks_of_rank_2, speaker: 10000}
        error = self.interrupt(stalled, signal.SIGSTOP, "--timeout=4", program=COUNTED, ticks=ticks)
        (line,) = said(error)
        self.assertIn(f"rank {speaker} has made no progress for 4 s", line)

    def test_a_rank_that_stalls_is_noticed_by_rank_0_alone(self):
        self.check_stall(stalled=1, speaker=0, ticks_of_rank_2=55)

    def test_a_stall_of_rank_0_is_noticed_by_rank_1_alone(self):
        self.check_stall(stalled=0, speaker=1, ticks_of_rank_2=85)

    def test_a_run_may_last_longer_than_its_timeout(self):
        """1 s is 10 ticks, and the run takes 100."""
        self.run_program(COUNTED, "train", RUN, "--set=train.steps=100", "--timeout=1", "--no-save")

    def test_a_bad_timeout_is_said_once(self):
        (line,) = said(self.sbp("train", RUN, "--timeout=soon", ranks=2, status=2).stderr)
        self.assertIn("give a number of seconds", line)


class Differing(CommandTest):
    def start(self, most, last, status=2):
        """Ranks 0 to 2 run in a/, and rank 3 in b/."""
        for name in "ab":
            (self.folder / name).mkdir(exist_ok=True)
        command = [MPIRUN, "-n", "3", "--wdir", self.folder / "a", BIN / "sbp", *most, ":"]
        command += ["-n", "1", "--wdir", self.folder / "b", BIN / "sbp", *last]
        done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_S, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return said(done.stderr)

    def test_the_rank_and_the_difference_are_named(self):
        for flag, name in (
            ("--set=train.optimizer.lr=0.5", "train.optimizer.lr"),
            ("--set=model.d_ff=16", "model.d_ff"),
            ("--pin=labels=B", "parallel.pins"),
            (f"--plan={PLAN}", "--plan"),
            ("--stop-after=2", "--stop-after"),
            ("--set=device=auto", "device"),
        ):
            (line,) = self.start(["train", RUN], ["train", RUN, flag])
            self.assertIn(f"rank 3: its {name} differs from rank 0's", line)

    def test_another_spelling_is_no_difference(self):
        self.start(["train", RUN], ["train", RUN, "--set=train.optimizer.lr=0.010"], status=0)

    def test_a_bad_flag_is_said_once(self):
        for most in (["--bogus"], []):
            (line,) = self.start(["train", RUN, *most], ["train", RUN, "--bogus"])
            self.assertIn("train has no flag --bogus", line)

    def test_a_folder_that_is_not_shared_is_found_before_training(self):
        command = ["train", RUN, "--save=run", "--metrics=m"]
        (line,) = self.start(command, command)
        self.assertIn("rank 3: its run is not rank 0's", line)
        self.assertFalse((self.folder / "a/m").exists() or (self.folder / "b/run").exists())

    def test_a_pattern_beside_a_config_whose_folder_looks_like_one(self):
        folder = self.folder / "run [v2]"
        folder.mkdir()
        (folder / "corpus.txt").write_bytes((RUN.parent / "corpus.txt").read_bytes())
        (folder / "run.yaml").write_text(RUN.read_text().replace("corpus.txt", "c*.txt"))
        self.sbp("train", folder / "run.yaml", "--stop-after=1")
        error = self.sbp("train", folder / "run.yaml", "--metrics", folder / "corpus.txt", status=2)
        self.assertIn("would replace data.text", error.stderr)

    def test_another_command(self):
        (line,) = self.start(["train", RUN], ["calibrate"])
        self.assertIn("rank 3 runs sbp calibrate, and rank 0 sbp train", line)

    def test_another_plan_under_the_same_name(self):
        for name, mode in (("a", "full"), ("b", "none")):
            (self.folder / name).mkdir()
            (self.folder / name / "p.json").write_text(PLAN.read_text().replace("full", mode))
        command = ["train", RUN, "--plan=p.json"]
        (line,) = self.start(command, command)
        self.assertIn("rank 3: its p.json differs from rank 0's", line)

    def test_a_plan_for_another_number_of_ranks(self):
        (line,) = said(self.sbp("train", RUN, "--plan", PLAN, ranks=3, status=2).stderr)
        self.assertIn("4 ranks, and this run has 3", line)

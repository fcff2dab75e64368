"""A run is not lost: signals, intervals, a forgotten --save, and outputs that fail."""

import json
import os
import resource
import signal
import subprocess

from tests.support.command import BIN, HANG_S, ROOT, RUN, CommandTest, ranks_of, wait_until

ENDLESS = "--set=train.steps=1e12", "--metrics=-"


class Saving(CommandTest):
    def start(self, *flags, launcher=(), ignored=(), **options):
        """A run that would never end, once it has taken ten steps."""

        def set_signals():
            for number in (signal.SIGINT, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)

        job = subprocess.Popen(
            [*launcher, BIN / "sbp", "train", RUN, *ENDLESS, *flags],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=set_signals,
            **options,
        )
        self.enterContext(job)
        self.addCleanup(job.kill)
        self.read_steps(job, 10)
        return job

    def read_steps(self, job, count):
        return [json.loads(job.stdout.readline())["step"] for _ in range(count)][-1]

    def saved_step(self, folder):
        return json.loads((self.folder / folder / "latest/training.json").read_text())["step"]

    def test_a_signal_saves_and_gives_its_exit_status(self):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            job = self.start("--save", number.name)
            job.send_signal(number)
            self.assertIn("saved", job.communicate(timeout=HANG_S)[1])
            self.assertEqual(job.returncode, 128 + number)
            self.assertGreaterEqual(self.saved_step(number.name), 10)

    def test_sigterm_from_mpirun_saves_without_its_help(self):
        """mpirun passes the signal on, and does nothing until it kills the ranks. This does the
        same, but with no deadline."""
        metrics = self.folder / "m"
        command = [ROOT / "scripts/mpirun.sh", "-n", "2", BIN / "sbp", "train", RUN, ENDLESS[0]]
        job = subprocess.Popen(
            [*command, "--save=run", "--metrics", metrics],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.enterContext(job)
        self.addCleanup(job.terminate)
        wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 10, "step 10")
        job.send_signal(signal.SIGSTOP)
        try:
            for pid in ranks_of(job).values():
                os.kill(pid, signal.SIGTERM)
            wait_until((self.folder / "run/latest").exists, "the run was saved")
        finally:
            job.send_signal(signal.SIGCONT)
        job.wait(HANG_S)
        self.assertGreaterEqual(self.saved_step("run"), 10)

    def test_a_hangup_under_nohup_stops_nothing(self):
        job = self.start("--no-save", ignored=[signal.SIGHUP])
        job.send_signal(signal.SIGHUP)
        self.assertEqual(self.read_steps(job, 2000), 2010)  # more than a pipe holds
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_it_saves_by_the_clock_unless_it_is_given_steps(self):
        def settings(*flags):
            self.sbp("train", RUN, "--save", len(flags) * "x" + "run", *flags)
            folder = self.folder / (len(flags) * "x" + "run")
            saved = json.loads((folder / "latest/training.json").read_text())["settings"]
            return saved["train.save_interval"], len(list(folder.glob("step-*")))

        self.assertEqual(settings(), ("600s", 1))
        self.assertEqual(settings("--set=train={save_every: 4, keep: 9}"), ("0s", 2))
        self.assertEqual(
            settings("--set=train.save_interval=1ns", "--set=train.keep=9"), ("1e-09s", 6)
        )

    def test_a_long_run_gets_a_folder_and_a_short_one_does_not(self):
        self.assertIn("not saved", self.sbp("train", RUN).stdout)
        self.assertEqual(list(self.folder.iterdir()), [])
        job = self.start(launcher=(ROOT / "scripts/mpirun.sh", "-n", "2"))
        (folder,) = self.folder.iterdir()
        job.send_signal(signal.SIGUSR1)
        self.assertIn(
            f"saving in {folder.name}, since there was no --save",
            job.communicate(timeout=HANG_S)[1],
        )
        self.assertGreaterEqual(self.saved_step(folder), 10)
        self.assertIn(
            "saved in sbp-run-", self.sbp("train", RUN, "--set=train.save_every=5").stdout
        )

    def test_metrics_that_cannot_be_written_end_the_run_with_a_save(self):
        error = self.sbp("train", RUN, "--save=full", "--metrics=/dev/full", status=1).stderr
        self.assertRegex(error, "cannot write /dev/full.*step 2 is saved in full")
        job = self.start("--save=piped")
        job.stdout.close()
        self.assertEqual(job.wait(HANG_S), 1)
        self.assertGreaterEqual(self.saved_step("piped"), 10)

    def test_a_limit_on_file_sizes_is_found_before_the_first_step(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))

        large = "--set=model.vocab_size=400000"
        error = self.sbp("train", RUN, large, "--save=run", status=2, preexec_fn=limit).stderr
        self.assertRegex(error, "^sbp: cannot save in run: .* ulimit -f allows 8.00 MiB")

    def test_another_mpis_launcher_is_refused(self):
        for variable, launcher in (
            ("PMI_SIZE", "MPICH's mpiexec"),
            ("SLURM_STEP_NUM_TASKS", "srun"),
        ):
            error = self.sbp("train", RUN, status=2, env={**os.environ, variable: "4"}).stderr
            self.assertRegex(error, f"{launcher}.* started 4 processes, and each is alone")
        self.sbp("train", RUN, ranks=1, env={**os.environ, "SLURM_STEP_NUM_TASKS": "4"})

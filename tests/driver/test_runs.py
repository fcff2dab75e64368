"""sbp fit, on runs that sbp itself has priced under constants that the fit is not told."""

import json

from tests.support.command import ROOT, CommandTest
from tests.support.small import DENSE

BASE = {
    "model": DENSE | {"num_hidden_layers": 8, "hidden_size": 2048},
    "train": {"global_batch": 64, "sequence_length": 2048},
    "cluster": {"device": "h100", "nodes": 2, "devices_per_node": 8},
    "parallel": {"target": "megatron", "cp": 1, "interleave": 1, "zero": 1, "recompute": "none"},
}
TRUTH = {"kernel_factor": 1.3, "network_factor": 2, "host_time": "60us"}
TRUTH |= {"activation_factor": 1.25, "slack": 0.12}


def job(tp, stages, micro_batch, **more):
    keys = {"parallel.tp": tp, "parallel.stages": stages, "train.micro_batch": micro_batch}
    return keys | {"parallel.sequence_parallel": tp > 1} | more


JOBS = [job(1, 1, 1), job(1, 1, 4), job(2, 1, 1), job(4, 1, 16), job(1, 2, 2), job(2, 4, 4)]
JOBS += [job(4, 2, 1), job(2, 1, 8)]


class Fit(CommandTest):
    def plan(self, keys, *flags, **options):
        sets = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
        return self.json("plan", "-", *sets, *flags, input=json.dumps(BASE), **options)

    def runs(self, jobs=JOBS):
        found = []
        for keys in jobs:
            plan = self.plan(keys | {"software": TRUTH})
            measured = {"step_seconds": plan["step_seconds"], "allocated": f"{plan['peak_bytes']}B"}
            measured["reserved"] = f"{1.12 * plan['peak_bytes'] / 2**20}MiB"
            found.append(keys | {"measured": measured})
        return found

    def fit(self, runs, *flags, **options):
        lines = [f"{key}: {json.dumps(value)}" for key, value in BASE.items()]
        lines += ["runs:", *(f"  - {json.dumps(run)}" for run in runs)]
        (self.folder / "runs.yaml").write_text("\n".join(lines))
        return self.sbp("fit", "runs.yaml", "-o", "software.yaml", *flags, **options)

    def refusal(self, runs):
        said = self.fit(runs, status=2).stderr
        self.assertFalse((self.folder / "software.yaml").exists())
        return said

    def test_it_predicts_jobs_that_it_has_not_seen(self):
        fitted = json.loads(self.fit(self.runs(), "--json").stdout)
        self.assertGreater(fitted["unfitted_error"], 0.25)
        self.assertLess(fitted["leave_one_out_error"], 0.04)
        self.assertEqual(fitted["warnings"], [])
        for keys in job(2, 2, 2), job(1, 1, 2, **{"model.hidden_size": 4096}):
            truth = self.plan(keys | {"software": TRUTH})
            found = self.plan(keys | {"software.from": "software.yaml"})
            for key, delta in ("step_seconds", 0.04), ("peak_bytes", 0.005), ("needed_bytes", 0.01):
                self.assertAlmostEqual(found[key] / truth[key], 1, delta=delta, msg=key)

    def test_a_plan_from_the_file_is_what_the_fit_showed(self):
        fitted = json.loads(self.fit(self.runs(), "--json").stdout)
        for keys, run in zip(JOBS, fitted["runs"], strict=True):
            found = self.plan(keys | {"software.from": "software.yaml"})
            shown = run["predicted"]
            self.assertAlmostEqual(found["step_seconds"] / shown["step_seconds"], 1, delta=0.01)
            self.assertAlmostEqual(found["peak_bytes"] / shown["allocated"], 1, delta=0.002)
        said = self.sbp("plan", "runs.yaml", "--set=software.from=software.yaml").stdout
        self.assertIn("Megatron-LM 0.21, fitted to 8 runs", said)
        flags = "--set=software.from=software.yaml", "--set=parallel.target=torchtitan"
        self.assertIn("fitted for megatron", self.sbp("plan", "runs.yaml", *flags, status=2).stderr)

    def test_a_run_that_is_left_out_is_predicted_by_the_others_alone(self):
        runs = self.runs()
        before = json.loads(self.fit(runs, "--json").stdout)["runs"][3]
        runs[3]["measured"]["step_seconds"] *= 1.1
        after = json.loads(self.fit(runs, "--json").stdout)["runs"][3]
        self.assertAlmostEqual(
            after["left_out_seconds"] / before["left_out_seconds"], 1, delta=2e-3
        )
        self.assertGreater(after["predicted"]["step_seconds"], before["predicted"]["step_seconds"])

    def test_one_wild_run_is_named_and_moves_little(self):
        runs = self.runs()
        runs[2]["measured"]["step_seconds"] *= 3
        done = self.fit(runs, "--json")
        self.assertIn("runs.yaml:8: run 3 took", done.stderr)
        self.assertLess(json.loads(done.stdout)["fitted_error"], 0.03)

    def test_runs_that_ran_out_of_memory_are_learnt_from(self):
        jobs = [job(1, 1, size, **{"train.global_batch": 256}) for size in (2, 4, 8, 16)]
        needs = [self.plan(keys)["needed_bytes"] for keys in jobs]
        memory = {"cluster.memory": f"{int(1.05 * needs[2])}B"}
        runs = [keys | memory | {"measured.out_of_memory": True} for keys in jobs]
        runs[:2] = [run | memory for run in self.runs(jobs[:2])]
        for run in runs[:2]:
            del run["measured"]["allocated"], run["measured"]["reserved"]
        runs += [
            run | {"measured": {"step_seconds": run["measured"]["step_seconds"]}}
            for run in self.runs(JOBS[2:4])
        ]
        self.plan(jobs[2] | memory)
        self.fit(runs)
        self.plan(jobs[1] | memory | {"software.from": "software.yaml"})
        self.plan(jobs[2] | memory | {"software.from": "software.yaml"}, status=1)

    def test_one_small_reservation_does_not_take_the_slack_away(self):
        runs = self.runs()
        for run in runs:
            del run["measured"]["reserved"]
        runs[0]["measured"] = {"reserved": "100MiB"}
        self.assertEqual(json.loads(self.fit(runs, "--json").stdout)["constants"]["slack"], 0.07)

    def test_a_run_that_ran_still_fits_afterwards(self):
        runs = self.runs()
        needed = self.plan(JOBS[1] | {"software": TRUTH})["needed_bytes"]
        runs[1]["cluster.memory"] = f"{int(0.97 * needed)}B"
        fitted = json.loads(self.fit(runs, "--json").stdout)
        self.assertFalse(fitted["runs"][1]["predicted"]["out_of_memory"])

    def test_too_few_runs_are_refused(self):
        runs = self.runs(JOBS[:2])
        self.assertIn("0 runs are too few", self.refusal([]))
        self.assertIn("2 runs are too few", self.refusal(runs))
        self.assertIn("too few of the runs differ", self.refusal(runs * 2))
        self.assertIn("keep at most 100", self.refusal(runs * 51))

    def test_runs_that_contradict_each_other_are_refused(self):
        runs = self.runs()

        def scaled(*factors):
            return [
                keys | {"measured": {"step_seconds": factor * run["measured"]["step_seconds"]}}
                for keys, run, factor in zip(JOBS, runs, factors, strict=False)
            ]

        self.assertIn("run 9 contradicts run 1", self.refusal(runs + scaled(2)))
        crashed = JOBS[1] | {"measured": {"out_of_memory": True}}
        self.assertIn("only one ran out of memory", self.refusal([*runs, crashed]))
        self.assertIn("contradict each other", self.refusal(scaled(1, 5, 0.3, 3, 0.4, 1, 6, 0.2)))
        self.assertIn("is in seconds", self.refusal(scaled(*[1000] * 8)))
        small = [keys | {"measured": {"allocated": "50MB"}} for keys in JOBS]
        self.assertIn("no sane constants give the memory", self.refusal(small))

    def test_a_bad_run_is_named_with_its_line(self):
        runs = self.runs(JOBS[:3])
        for run, words in (
            (JOBS[3], "has no measurement"),
            (7, "must be a map"),
            (JOBS[3] | {"measured": {"seconds": 1}}, "measured.seconds"),
            (JOBS[3] | {"measured": {"step_seconds": "fast"}}, "measured.step_seconds"),
            (JOBS[3] | {"measured": {"step_seconds": -1}}, "out of range"),
            (JOBS[3] | {"measured": {"reserved": 60}}, "measured.reserved"),
            (JOBS[3] | {"measured": {"reserved": "1GiB", "allocated": "2GiB"}}, "swapped"),
            (JOBS[3] | {"measured": {"step_seconds": 1, "out_of_memory": True}}, "has no step"),
            (runs[0] | {"parallel.tpp": 2}, "parallel.tp"),
            (runs[0] | {"parallel.tp": 3}, "3"),
            (runs[0] | {"parallel.target": "deepspeed"}, "fit each target by itself"),
            (runs[0] | {"software.slack": 0.3}, "a constant belongs to all runs"),
        ):
            said = self.refusal([*runs, run])
            self.assertIn("runs.yaml:9", said)
            self.assertIn(words, said)

    def test_the_example_shows_predicted_beside_measured(self):
        said = self.sbp("fit", ROOT / "configs/measured_runs.yaml").stdout
        self.assertRegex(said, r"\n  4 +843 ms +8\d\d ms .* DP 4 x PP 2")
        self.assertRegex(said, r"Leave-one-out error: \d\.\d%")

"""sbp train and the MPI examples, as users start them."""

import itertools
import json
import math
import shutil
import struct

from tests.support.command import GOLDEN, ROOT, CommandTest, read_tensors, write_tensors

TINY = ROOT / "configs/t5_tiny.yaml"


def packed(dtype, shape, values):
    return dtype, shape, struct.pack(f"<{len(values)}{'f' if dtype == 'F32' else 'q'}", *values)


class Train(CommandTest):
    def setUp(self):
        super().setUp()
        shutil.copytree(GOLDEN / "gated", self.folder / "model")
        self.weights = self.folder / "model/model.safetensors"
        (self.folder / "c.yaml").write_text(
            "model: {from: model}\ndata: {batch: model/batch.safetensors}\ntrain: {steps: 5}\n"
        )

    def metrics(self, *args, config="c.yaml", **options):
        self.sbp("train", config, "--metrics", "m.jsonl", *args, **options)
        return [json.loads(line) for line in (self.folder / "m.jsonl").read_text().splitlines()]

    def assert_golden(self, metrics):
        expected = json.loads((GOLDEN / "gated/expected.json").read_text())
        self.assertEqual([m["step"] for m in metrics], [1, 2, 3, 4, 5])
        for key in ("loss", "grad_norm"):
            for line, value in zip(metrics, expected[key], strict=False):
                self.assertAlmostEqual(line[key] / value, 1, delta=1e-5)

    def test_one_rank_needs_no_mpirun(self):
        metrics = self.metrics()
        self.assert_golden(metrics)
        keys = "step loss grad_norm lr seconds peak_bytes examples tokens epoch tokens_per_second"
        self.assertEqual(" ".join(metrics[0]), keys + " mfu data_seconds elapsed_seconds time")

    def test_a_trace_shows_each_ranks_first_steps_and_changes_no_number(self):
        parallel = "--set=parallel={mesh: 2, stages: 2, strategy: fsdp, recompute: full}"
        flags = parallel, "--set=train.accumulation=2", "--trace=t.json"
        self.assert_golden(self.metrics(*flags, ranks=4))
        events = json.loads((self.folder / "t.json").read_text())["traceEvents"]
        names = [e["args"]["name"] for e in events if e["ph"] == "M"]
        self.assertEqual(names, [f"rank {r} (stage {r // 2})" for r in range(4)])
        for pid in range(1, 5):
            own = [e for e in events if e["pid"] == pid]
            steps = [e for e in own if e["cat"] == "step"]
            spans = [e for e in own if e["ph"] == "X" and e["cat"] != "step"]
            self.assertEqual([e["name"] for e in steps], ["step 1", "step 2", "step 3"])
            self.assertLessEqual(
                {"forward", "backward", "recomputation", "reshard", "optimizer"},
                {e["cat"] for e in spans},
            )
            for first, second in itertools.pairwise(spans):
                self.assertLessEqual(first["ts"] + first["dur"], second["ts"] + 1e-3)
            for span in spans:
                self.assertTrue(any(0 <= span["ts"] - step["ts"] <= step["dur"] for step in steps))
            ends = [sorted(e["id2"]["local"] for e in own if e["ph"] == phase) for phase in "be"]
            self.assertEqual(ends[0], ends[1])
            self.assertEqual(len(set(ends[0])), len(ends[0]))
        self.assertIn("send_receive between stages", {e["name"] for e in events if e["ph"] == "b"})

    def test_a_trace_is_written_after_a_short_run_and_its_path_is_checked_first(self):
        self.sbp("train", "c.yaml", "--trace=t.json", "--stop-after=1")
        self.assertIn('"step 1"', (self.folder / "t.json").read_text())
        said = self.sbp("train", "c.yaml", "--trace=absent/t.json", status=2).stderr
        self.assertRegex(said, "^sbp: cannot write absent/t.json")

    def test_a_saved_plan_runs_in_the_memory_that_it_names(self):
        plan = self.json(
            "plan",
            "c.yaml",
            "-o",
            "p.json",
            "--set=cluster.device=cpu",
            "--set=train.accumulation=4",
            "--set=parallel={mesh: 2x2, strategy: random}",
        )
        metrics = self.metrics("--plan", "p.json", ranks=4)
        self.assert_golden(metrics)
        self.assertEqual(metrics[0]["peak_bytes"], plan["peak_bytes"])

    def test_a_plan_made_for_gpus_runs_on_cpus(self):
        self.sbp(
            "plan",
            "c.yaml",
            "-o",
            "p.json",
            "--set=cluster.device=h100",
            "--set=parallel={mesh: 2, strategy: megatron}",
        )
        self.assert_golden(self.metrics("--plan", "p.json", ranks=2))

    def test_a_saved_pipeline_runs_under_its_schedule(self):
        piped = ("--set=cluster.device=cpu", "--set=train.accumulation=4", "-o", "p.json")
        for ranks, keys in (
            (4, "mesh: 2, schedule: 1f1b"),
            (2, "mesh: 1, interleave: 2"),
            (2, "mesh: 1, schedule: zero_bubble"),
        ):
            self.sbp("plan", "c.yaml", *piped, f"--set=parallel={{stages: 2, {keys}}}")
            self.assert_golden(self.metrics("--plan", "p.json", ranks=ranks))

    def test_a_wrong_rank_count_is_said_once(self):
        done = self.sbp("train", "c.yaml", "--set=parallel.mesh=2x2", ranks=3, status=2)
        self.assertEqual(done.stderr.count("mesh 2x2 needs 4 ranks, and this run has 3"), 1)

    def test_a_conflict_is_said_once_with_a_fix(self):
        flags = ("--set=parallel.mesh=2", "--pin=*.act=P")
        done = self.sbp("train", "c.yaml", *flags, ranks=2, status=1)
        self.assertEqual(done.stderr.count("can't find available sbp signature"), 1)
        self.assertIn("--pin '*.act=auto'", done.stderr)

    def test_bad_input_is_refused_before_training(self):
        for setting, words in [
            ("model.d_ff=50", "is (48,32), and the model needs (50,32)"),
            ("model.num_layers=3", "has no encoder.block.2"),
            ("model.vocab_size=50", "use 0 to 49"),
            ("data.batch=~", "nothing to train on"),
            ("data.text=corpus.txt", "data.text and data.batch are both set"),
            ("train.precision=bf16", "use train.precision: fp32"),
        ]:
            with self.subTest(setting):
                self.assertIn(words, self.sbp("train", "c.yaml", "--set", setting, status=2).stderr)

    def test_weights_are_never_ignored_in_silence(self):
        done = self.sbp("train", "c.yaml", "--set=model.tie_word_embeddings=true")
        self.assertIn("1 tensor that the model does not use, such as lm_head.weight", done.stderr)
        self.weights.rename(self.weights.with_name("pytorch_model.bin"))
        self.assertIn(
            "cannot read model/pytorch_model.bin", self.sbp("train", "c.yaml", status=2).stderr
        )

    def test_a_loss_that_is_not_finite_stops_every_rank(self):
        done = self.sbp("train", "c.yaml", "--set=train.optimizer.lr=1e30", ranks=2, status=1)
        self.assertEqual(done.stderr.count("lower train.optimizer.lr"), 1)

    def test_a_vocabulary_of_3_on_4_ranks_with_logits_near_minus_200(self):
        """Summed maxima, or a 0 from the empty shard, would make every exponential vanish."""
        tensors = read_tensors(self.weights)
        for name, (_, shape, _) in tensors.items():
            if name.endswith(("o.weight", "final_layer_norm.weight")):
                tensors[name] = packed("F32", shape, [float(len(shape) == 1)] * math.prod(shape))
        logits = [-200, -201, -198]
        tensors["shared.weight"] = packed("F32", [3, 32], [1000] * 96)
        tensors["lm_head.weight"] = packed(
            "F32", [3, 32], [x / 32 for x in logits for _ in range(32)]
        )
        write_tensors(self.weights, tensors)
        # The first sample has one label and the second has nine: each label counts alike.
        labels = [0] + [-100] * 8 + [2] * 9
        write_tensors(
            self.folder / "model/batch.safetensors",
            {"input_ids": packed("I64", [2, 1], [1, 2]), "labels": packed("I64", [2, 9], labels)},
        )
        first = self.metrics(
            "--set=model.vocab_size=3",
            "--set=train={steps: 1, accumulation: 2}",
            "--set=parallel={mesh: 4, strategy: megatron}",
            ranks=4,
        )[0]
        log_sum = -200 + math.log(sum(math.exp(x + 200) for x in logits))
        self.assertAlmostEqual(
            first["loss"], log_sum - (logits[0] + 9 * logits[2]) / 10, delta=1e-4
        )

    def test_an_odd_vocabulary_gives_the_one_rank_loss(self):
        args = (
            "--set=model.vocab_size=50257",
            "--set=model.d_model=8",
            "--set=train.steps=2",
            "--set=data.validation=0",
        )
        alone = self.metrics(*args, config=TINY)
        split = self.metrics(*args, "--set=parallel.strategy=megatron", config=TINY, ranks=2)
        for one, two in zip(alone, split, strict=False):
            self.assertAlmostEqual(two["loss"] / one["loss"], 1, delta=1e-5)

    def test_the_examples_run(self):
        lines = self.run_program("train_t5", "c.yaml", ranks=2).stdout.splitlines()
        losses = [float(line.split()[-1]) for line in lines]
        self.assertEqual(len(losses), 5)
        expected = json.loads((GOLDEN / "gated/expected.json").read_text())
        self.assertAlmostEqual(losses[-1], expected["loss"][-1], delta=1e-3)
        self.assertIn(
            "rank 1 has columns 3 to 4: 3 ... 32", self.run_program("reshard", ranks=3).stdout
        )

"""What a resumed run checks, says and keeps."""

import json
import shutil
import struct
import subprocess

from tests.support.command import (
    BIN,
    ROOT,
    RUN,
    CommandTest,
    edited_state,
    read_tensors,
    write_tensors,
)

AGAIN = "--save=run", "--resume=run"
WI = "encoder.block.0.layer.1.DenseReluDense.wi.weight"


def checksum(data):
    """As docs/plan-file.md gives it, for up to 65,536 elements."""
    weighed = (x * (2 * i + 1) for i, (x,) in enumerate(struct.iter_unpack("<I", data)))
    return sum(weighed) * (0xE220A8397B1DCDAF | 1) % 2**64


def spoil(path, name):
    tensors = read_tensors(path)
    data = path.read_bytes()
    at = data.index(tensors[name][2]) + len(tensors[name][2]) - 4
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


class Checkpoints(CommandTest):
    def train(self, *flags, **options):
        return self.sbp("train", RUN, *flags, **options).stderr

    def steps(self):
        return sorted(int(p.parent.name[5:]) for p in self.folder.glob("run/step-*/training.json"))

    def test_checksums_are_the_whole_tensors_whatever_mesh_wrote_or_reads_them(self):
        self.train(
            "--save=run",
            "--set=parallel={mesh: 2x2, strategy: random}",
            "--set=train.save_every=3",
            ranks=4,
        )
        step = self.folder / "run/step-6"
        tensors = read_tensors(step / "model.safetensors") | read_tensors(
            step / "optimizer.safetensors"
        )
        expected = {name: f"{checksum(data):016x}" for name, (_, _, data) in tensors.items()}
        self.assertEqual(json.loads((step / "training.json").read_text())["tensors"], expected)
        piped = "--set=parallel={stages: 2, mesh: 2, zero: 3}", "--set=train.accumulation=2"
        self.train("--resume=run", *piped, ranks=4)
        spoil(step / "optimizer.safetensors", f"{WI}.exp_avg")
        self.assertRegex(
            self.train(*AGAIN, *piped, ranks=4, status=2),
            f"{WI}.exp_avg does not match its checksum; the newest whole checkpoint is run/step-3",
        )
        spoil(step / "model.safetensors", WI)
        self.assertIn(f"{WI} does not match", self.train("--set=model.from=run", status=2))
        state = (step / "training.json").read_text()
        (step / "training.json").write_text(state + "\n")
        self.assertIn("training.json is damaged", self.train("--set=model.from=run", status=2))
        (step / "training.json").write_text(state)
        shutil.copy(self.folder / "run/step-3/model.safetensors", step)
        self.assertIn(
            "whole checkpoint is run/step-3",
            self.train("--resume", "run/step-6/", status=2).replace(str(self.folder) + "/", ""),
        )
        shutil.copytree(self.folder / "run/step-3", step, dirs_exist_ok=True)
        self.assertIn("its training.json is of step 3", self.train(*AGAIN, status=2))
        shutil.rmtree(step)
        self.assertIn("resuming after step 3", self.train(*AGAIN))

    def test_a_rank_with_other_weights_is_named_before_the_first_step(self):
        def start(*flags):
            command = [BIN / "sbp", "train", RUN, "--metrics=-", *flags]
            ranks = ["-n", "1", "--wdir", self.folder / "a", *command, ":"]
            ranks += ["-n", "1", "--wdir", self.folder / "b", *command]
            done = subprocess.run(
                [ROOT / "scripts/mpirun.sh", *ranks], capture_output=True, text=True, check=False
            )
            self.assertEqual((done.returncode, done.stdout), (2, ""), done.stderr)
            return done.stderr

        for name in "ab":
            for kind in ("checkpoint-1", "checkpoint-2"):
                shutil.copytree(RUN.parent / kind, self.folder / name / kind)
        stale = self.folder / "b/checkpoint-1/model.safetensors"
        spoil(stale, WI)
        spoil(self.folder / "b/checkpoint-2/model.safetensors", WI)
        for flags in (
            ("--set=model.from=checkpoint-1", "--set=parallel={mesh: 2, strategy: data}"),
            ("--set=model.from=checkpoint-1", "--set=parallel={mesh: 2, strategy: megatron}"),
            ("--resume=checkpoint-1", "--set=parallel={mesh: 2, strategy: fsdp}"),
            ("--resume=checkpoint-2", "--set=parallel={mesh: 2, strategy: data}"),
        ):
            self.assertRegex(
                start(*flags), f"rank 1: its .*safetensors differs from rank 0's, in {WI}"
            )
        stale.unlink()
        stale.with_name("optimizer.safetensors").unlink()
        self.assertIn("rank 1: it finds other weights", start("--set=model.from=checkpoint-1"))
        for name, token in (("a", 5), ("b", 6)):
            ids = "I64", [2, 1], struct.pack("<2q", 4, token)
            write_tensors(self.folder / name / "batch", {"input_ids": ids, "labels": ids})
        self.assertIn("rank 1: its data.batch differs", start("--set=data={text: ~, batch: batch}"))

    def test_other_data_of_the_same_size_and_a_place_past_its_end_are_noticed(self):
        text = (RUN.parent / "corpus.txt").read_text()
        flags = "--resume=run", "--set=data.text=c.txt"
        self.train("--save=run", "--stop-after=2")
        (self.folder / "c.txt").write_text(text)
        self.assertNotIn("warning", self.train(*flags))
        (self.folder / "c.txt").write_text(text.swapcase())
        self.assertIn("is not the checkpoint's, so reading starts again", self.train(*flags))
        (self.folder / "c.txt").write_text(text[:-9] + text[-9:].swapcase())
        self.assertIn("it was changed in places", self.train(*flags))
        for place in ({"window": 10**9}, {"group": 1, "window": 0}):
            with edited_state(self.folder / "run/step-2/training.json") as state:
                state["data"] |= place
            self.assertIn("lies past the data's end", self.train("--resume=run"))

    def test_each_changed_setting_is_stated(self):
        self.train("--save=run", "--stop-after=2", "--set=train.keep=5")
        optimizer = "optimizer: {type: adam, lr: 0.5}, schedule: {type: cosine}"
        changes = f"--set=train={{steps: 4, keep: 3, {optimizer}}}"
        said = self.train("--resume=run", changes, "--set=train.optimizer.eps=1e-8").partition(
            "step 3/4"
        )[0]
        for key, before, now in (
            ("steps", 6, 4),
            ("keep", 5, 3),
            ("optimizer.type", "adamw", "adam"),
            ("optimizer.lr", 0.01, 0.5),
            ("optimizer.weight_decay", 0.01, 0),
            ("schedule.type", "constant", "cosine"),
        ):
            self.assertIn(
                f"train.{key} was {before} in the checkpoint's run, and is now {now}\n", said
            )
        self.assertEqual(said.count("warning"), 6)

    def test_a_forgotten_flag_removes_nothing_that_was_kept(self):
        self.train(*AGAIN, "--stop-after=3", "--set=train={keep: 5, save_every: 1}")
        self.train(*AGAIN)
        self.assertEqual(self.steps(), [2, 3, 4, 5, 6])
        shutil.copy(RUN.parent / "corpus.txt", self.folder)
        (self.folder / "c.yaml").write_text(
            RUN.read_text().replace("steps: 6", "steps: 9, keep: 1")
        )
        self.assertIn(
            "5 checkpoints in run will not be removed", self.sbp("train", "c.yaml", *AGAIN).stderr
        )
        self.assertEqual(self.steps(), [2, 3, 4, 5, 6, 9])
        self.train(*AGAIN, "--set=train={steps: 10, keep: 2}")
        self.assertEqual(self.steps(), [9, 10])

    def test_a_checkpoint_without_checksums_is_never_removed(self):
        shutil.copytree(RUN.parent / "checkpoint-1", self.folder / "run/step-3")
        self.assertIn(
            "has no checksums", self.train(*AGAIN, "--set=train={keep: 1, save_every: 1}")
        )
        self.assertEqual(self.steps(), [3, 6])

    def test_a_users_files_stay_where_they_are(self):
        every = "--set=train={keep: 2, save_every: 1}"
        self.train(*AGAIN, every, "--stop-after=2")
        for name in ("notes.txt", "tokenizer.json"):
            (self.folder / "run/step-1" / name).write_text("mine")
        (self.folder / "run/step-6.partial").mkdir()
        (self.folder / "run/step-6.partial/.nfs0001").touch()
        self.train(*AGAIN, every)
        self.assertEqual(self.steps(), [5, 6])
        left = sorted(p.name for p in (self.folder / "run/step-1").iterdir())
        self.assertEqual(left, ["notes.txt", "tokenizer.json"])
        self.assertEqual(list(self.folder.glob("run/*.partial")), [])
        for name, make in (
            ("latest", "touch"),
            ("latest", "mkdir"),
            ("step-6", "touch"),
            ("step-6.partial", "touch"),
        ):
            shutil.rmtree(self.folder / "run")
            (self.folder / "run").mkdir()
            getattr(self.folder / "run" / name, make)()
            self.assertRegex(
                self.train("--save=run", status=2), f"^sbp: saving would replace run/{name}"
            )

    def test_no_output_replaces_a_file_of_a_checkpoint(self):
        self.train("--save=run", "--stop-after=2", "--set=train.save_every=1")
        for flag, resumed, name in (
            ("--metrics", "run", "run/step-2/optimizer.safetensors"),
            ("--trace", "run", "run/config.json"),
            ("--trace", "run", "run/step-1/training.json"),
            ("--metrics", "run/step-1", "run/step-2/model.safetensors"),
            ("--trace", "run/step-1", "run/step-1/model.safetensors"),
        ):
            before = (self.folder / name).read_bytes()
            error = self.train("--resume", resumed, flag, name, status=2)
            self.assertIn("would replace a file of a checkpoint", error)
            self.assertEqual((self.folder / name).read_bytes(), before)
        self.assertIn("would replace", self.train("--save=new", "--metrics=new/latest", status=2))
        self.train(*AGAIN, "--metrics=run/metrics.jsonl")

import json
import os
import re

from tests.support.command import BIN, GOLDEN, ROOT, CommandTest, edited_state

MODEL = GOLDEN / "uneven"
TRAIN = ("train", MODEL, f"--set=data.batch='{MODEL}/batch.safetensors'", "--set=train.steps=2")


class Gpu(CommandTest):
    def metrics(self, *args, **options):
        done = self.sbp(*args, "--metrics=-", **options)
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    def refusal(self, *flags, status, **environment):
        error = self.sbp(*TRAIN, *flags, ranks=2, status=status, env=self.stand_in(**environment))
        self.assertEqual(error.stderr.count("sbp: "), 1, error.stderr)
        return error.stderr

    def test_auto_takes_a_gpu_if_there_is_one_and_computes_in_bf16(self):
        golden = json.loads((MODEL / "expected.json").read_text())["loss"][0]
        for flags, gpus, device, least, most in (
            ((), "2", "Stand-in", 1e-6, 5e-3),
            (("--set=device=cuda", "--set=train.precision=fp32"), "2", "Stand-in", 0, 1e-5),
            (("--set=device=cpu",), "2", "CPU", 0, 1e-5),
            ((), "0", "CPU", 0, 1e-5),
        ):
            stand_in = self.stand_in(SBP_FAKE_GPUS=gpus)
            metrics, progress = self.metrics(*TRAIN, *flags, ranks=2, env=stand_in)
            self.assertIn(f"on 2 ranks ({device}", progress)
            self.assertEqual("training on CPUs, though" in progress, gpus == "0")
            self.assertTrue(least <= abs(metrics[0]["loss"] / golden - 1) < most)

    def test_a_trace_leaves_the_numbers_as_they_are(self):
        runs = [
            self.metrics(
                *TRAIN,
                "--set=parallel={mesh: 2, strategy: fsdp}",
                *flags,
                ranks=2,
                env=self.stand_in(),
            )[0]
            for flags in ([], ["--trace=t.json"])
        ]
        self.assertEqual(*([m["loss"] for m in metrics] for metrics in runs))
        self.assertIn("all_gather[0] (wait)", (self.folder / "t.json").read_text())

    def test_too_few_gpus_are_said_once(self):
        self.assertRegex(
            self.refusal(status=2, SBP_FAKE_GPUS="1"), "2 ranks share one GPU.*device=cpu"
        )
        self.assertIn(
            "no GPU can be used", self.refusal("--set=device=cuda", status=2, SBP_FAKE_GPUS="0")
        )

    def test_half_precision_on_auto_says_why_there_is_no_gpu(self):
        error = self.refusal("--set=train.precision=bf16", status=2, SBP_FAKE_GPUS="0")
        self.assertIn("half precision needs GPUs, and no GPU can be used", error)

    def test_a_missing_driver_is_said_by_the_real_module(self):
        if not (BIN / "libsbp_gpu.so").exists() or os.path.exists("/dev/nvidiactl"):
            self.skipTest("this needs the module, and a machine without a driver")
        visible = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        error = self.sbp(*TRAIN, "--set=device=cuda", ranks=2, status=2, env=visible).stderr
        self.assertEqual(error.count("there is no NVIDIA driver"), 1)
        self.assertNotIn("warning", self.sbp(*TRAIN, env=visible).stderr)

    def test_running_out_of_memory_is_said_at_each_stage(self):
        self.assertIn("cannot allocate 16.0 MiB on GPU 0", self.refusal(status=1, SBP_FAKE_MIB="8"))
        self.assertRegex(self.refusal(status=1, SBP_FAKE_MIB="700"), "(?s)no plan fits.*nvidia-smi")
        large = ("--set=model.from=~", "--set=model={model_type: t5, vocab_size: 200}")
        error = self.refusal(*large, status=1, SBP_FAKE_TAKEN_MIB="16300")
        self.assertRegex(error, r"cannot allocate \d+ MiB on GPU 0.*cluster.memory")

    def test_a_gpu_without_a_preset_is_measured_and_none_gets_a_like_names_rates(self):
        def predicted(name):
            self.sbp(*TRAIN, "--trace=t.json", env=self.stand_in(SBP_FAKE_NAME=name))
            events = json.loads((self.folder / "t.json").read_text())["traceEvents"]
            return sum(e.get("args", {}).get("predicted_us", 0) for e in events)

        by_preset = predicted("NVIDIA H100 80GB HBM3")
        self.assertEqual(by_preset, predicted("NVIDIA H100 80GB HBM3"))
        self.assertGreater(predicted("NVIDIA H100 NVL"), 2 * by_preset)  # the stand-in is slow

    def test_plan_leaves_the_margin_that_train_takes(self):
        card = "--set=cluster={device: h100, nodes: 1, devices_per_node: 2}"
        planned = self.json("plan", *TRAIN[1:], card, "--set=cluster.memory=16GiB")["limit_bytes"]
        measured = self.sbp("calibrate", "--transport=nccl", ranks=2, env=self.stand_in()).stdout
        reserved = int(re.search(r"reserved: (\d+) MiB", measured)[1])
        self.assertTrue(1536 <= reserved <= 16384 - (planned >> 20), (reserved, planned))

    def test_a_head_that_is_too_deep_is_refused(self):
        deep = "--set=model={from: ~, model_type: t5, d_kv: 257, d_model: 8, num_layers: 1}"
        self.assertIn("at most 256", self.refusal(deep, status=2))

    def test_fp16_on_text_resumes_bit_for_bit_with_its_scale_and_on_a_cpu(self):
        run = ("train", ROOT / "configs/t5_tiny.yaml", "--set=data.validation=0")
        run += ("--set=train={steps: 4, global_batch: 2, sequence_length: 16}",)
        gpu = (*run, "--set=device=cuda", "--set=train.precision=fp16")
        options = {"ranks": 2, "env": self.stand_in()}
        whole, _ = self.metrics(*gpu, **options)
        self.metrics(*gpu, "--save=run", "--stop-after=2", **options)
        rest, _ = self.metrics(*gpu, "--resume=run", **options)
        on_cpu, _ = self.metrics(*run, "--resume=run")
        keys = ("step", "loss", "grad_norm", "loss_scale")
        self.assertEqual(
            [[m[k] for k in keys] for m in rest], [[m[k] for k in keys] for m in whole[2:]]
        )
        self.assertAlmostEqual(on_cpu[0]["loss"] / rest[0]["loss"], 1, delta=2e-3)
        (state,) = {path.resolve() for path in self.folder.glob("run/*/training.json")}
        with edited_state(state) as saved:
            self.assertEqual(2 ** saved["loss_scale"]["exponent"], whole[1]["loss_scale"])
            saved["loss_scale"]["exponent"] = 5
        self.assertEqual(self.metrics(*gpu, "--resume=run", **options)[0][0]["loss_scale"], 32)

"""How a log ends: in an error that is not known, or in none."""

from tests.diagnose.test_diagnose import LOGS, Diagnose
from tests.diagnose.test_frameworks import LAUNCHER, PEER, PROGRESS, TRACEBACK, log

BAR = " 12%|#2   | 12/100 [00:10<01:10, 1.20it/s]\n"
HEADS = "Total number of attention heads (20) must be divisible by tensor parallel size (8)."
FILLER = "loading a shard\n" * 200


class Crashes(Diagnose):
    def test_an_unknown_crash_has_its_last_error(self):
        memory = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
        summary = "wandb: train/loss 2.3\nwandb: train/epoch 1\nwandb: train/step 10\n"
        for text, error in (
            (f"{TRACEBACK}{memory}\n{PEER}{LAUNCHER}", memory),
            (f"{TRACEBACK}{memory}\n{PROGRESS}{LAUNCHER}", memory),
            (f"{PEER}{TRACEBACK}{memory}\n{summary}", memory),
            (f"{TRACEBACK}OSError: a\n{PROGRESS}{TRACEBACK}KeyError: 3\n", "KeyError: 3"),
            (f"{TRACEBACK}AssertionError\n", "AssertionError"),
            (f"{TRACEBACK}my.data.BadShard: no such shard\n", "my.data.BadShard: no such shard"),
            (f"{TRACEBACK}AssertionError: embed_dim must be divisible by num_heads", "embed_dim"),
            (f"{TRACEBACK}RuntimeError: shape '[3, 5]' is invalid for input of size 7", "size 7"),
            (TRACEBACK, "cut short"),
            (PEER + LAUNCHER, "closed by peer"),
            (LAUNCHER.replace("exitcode: 1", "exitcode: -9"), "exitcode: -9"),
            ("F0102 09:00:00.0 42 pool.cpp:7] Check failed: a < b\n" + PROGRESS, "a < b"),
            (
                "terminate called after throwing an instance of 'X'\n  what():  bad disk\n",
                "bad disk",
            ),
            ("run.sh: line 3: 41 Segmentation fault (core dumped) python a.py\n", "Segmentation"),
            ("Killed\n", "Killed"),
            (
                "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 09:00 DUE TO TIME LIMIT",
                "TIME LIMIT",
            ),
            (f"{TRACEBACK}{memory}\n" + BAR * 8, memory),
            (f"{TRACEBACK}{memory}\nstep=100\nloss=2.3\nepoch: 3\n", memory),
            (f"{TRACEBACK}{memory}\n{FILLER}", memory),
            (f"{TRACEBACK}{memory}\nException in thread Thread-1:\n{TRACEBACK}EOFError\n", memory),
            ("RuntimeError: 0 active drivers ([]). There should only be one.\n", "0 active"),
            (f"{TRACEBACK}StopIteration\n", "StopIteration"),
            (f"{TRACEBACK}_queue.Empty\n", "_queue.Empty"),
            (
                f"{TRACEBACK}RuntimeError: in loading state_dict:\n  Missing key: a\n",
                ": Missing key",
            ),
            (f"{TRACEBACK}AssertionError:\n  no such split\n", "AssertionError: no such split"),
            (f"{TRACEBACK}ShardingTypeError: odd\n", "about sharding that sbp does not know"),
            ("command terminated with exit code 137\n", "exit code 137"),
            ("Aborted\n", "Aborted"),
            ("Illegal instruction\n", "Illegal instruction"),
            ("a.out: pool.c:7: take: Assertion `n > 0' failed.\n", "n > 0"),
            ("CUDA error 700 at kernel.cu:12\n", "CUDA error 700"),
            ("thread 'main' panicked at src/a.rs:3:5:\nno such token\n", "no such token"),
            (f"{TRACEBACK}ValueError: 10 is not divisible by 3\n", "not divisible by 3"),
            (f"{TRACEBACK}    assert heads % tp_size == 0\nNameError: name 'heads'\n", "NameError"),
            (f'---> 12 raise ValueError(\n  13 "{HEADS}")\nKeyError: a\n', "KeyError: a"),
            (f"padding, as {HEADS}\n{PROGRESS}{TRACEBACK}KeyError: a\n", "KeyError: a"),
            (
                '  File "/a/megatron/attention.py", line 1, in __init__\n'
                "    self.depth = divide(projection_size, config.num_attention_heads)\n"
                "AssertionError: 1000 is not divisible by 12\n",
                "1000 is not divisible by 12",
            ),
            ("F0102 09:00:00.0 1 a.cpp:1] Check failed: shape.NumAxes() == 1 (2 vs. 1)", "NumAxes"),
            ("train.py: error: unrecognized arguments: --x\n" + LAUNCHER, "unrecognized"),
        ):
            with self.subTest(error):
                found = self.finding(PROGRESS + text)
                self.assertEqual((found["verdict"], found["framework"]), ("unknown", None))
                self.assertIn(error, found["cause"])

    def test_a_wrappers_prefix_hides_no_crash(self):
        lines = f"{PROGRESS}{TRACEBACK}KeyError: 'labels'".splitlines(True)
        for prefix in "INFO - ", "I0102 09:00:00.0 1 run.py:3] ", "gpu-W7900: ", "[DEBUG] ":
            for part in lines, lines[-1:]:
                found = self.finding("".join(prefix + line for line in part))
                self.assertIn("KeyError: 'labels'", found["cause"])

    def test_a_warning_or_an_earlier_failure_hides_no_crash(self):
        crash = f"{TRACEBACK}KeyError: 'labels'\n"
        for text in crash + log("xla-full-remat-2025"), log("vllm-heads") + PROGRESS + crash:
            self.assertEqual([f["verdict"] for f in self.findings(text)].count("unknown"), 1)

    def test_a_run_that_goes_on_has_no_finding(self):
        for text in (
            f"{TRACEBACK}ImportError: no flash_attn\n{PROGRESS}",
            f"{PROGRESS}Exception ignored in: <function _close>\n{TRACEBACK}TypeError: None\n",
            "E0102 09:00:00.0 1 cuda_dnn.cc:8310] Unable to register cuDNN factory\n",
            "ERROR:absl:no checkpoint, starting anew\n" + PROGRESS,
            "WARNING: vocab size (50257) is not divisible by tensor parallel size (8); padding\n",
            f"{TRACEBACK}ImportError: no apex\nepoch 1\nepoch 2\nTraining finished.\n",
            f"{TRACEBACK}ImportError: no apex\n"
            + "".join(BAR.replace("12/", f"{n}/") for n in "123"),
            f"AttributeError: 'MessageFactory' object has no attribute 'GetPrototype'\n{FILLER}",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING=1\nlog_level: ERROR\nERROR count 0\n",
            "max abs error: tensor(1.2e-07)\nerror: nan\nMeanAbsoluteError: tensor(0.25)\n",
            "command terminated with exit code 0\nDownload Aborted\n",
            "host:1:1 [0] NCCL INFO NET/Plugin: dlopen error: no such file\n",
            f"vocab size (50257) is not divisible by tensor parallel size (8); padding\n{PROGRESS}",
            f"{FILLER}  --tp N  the heads must be divisible by the tensor parallel size\n",
            f"ERROR:absl:no checkpoint\n{HEADS} Padding them.\n{PROGRESS}",
            "WARNING: Operator aten.a.default does not have a sharding strategy; replicating\n",
            f"W0102 09:00:00.0 1 a.py:1] ValueError: {HEADS}\n{PROGRESS}",
            "[INFO] no fused kernels: ImportError: no apex\n",
            "[WARNING] fused kernels: ImportError: no apex\n",
            "make_vocab_size_divisible_by .... 128\n > padded vocab (size: 50257) with 47 tokens\n",
            "MeanSquaredError: 0.25\ntest error: 0.05\n  error_injection_rate ... 0\n",
            "W0102 09:00:00.0 1 a.py:1] Traceback (most recent call last):\n"
            "W0102 09:00:00.0 1 a.py:1] RuntimeError: no compiler\n",
        ):
            with self.subTest(text):
                self.assertEqual(self.findings(text, status=0), [])

    def test_ordinary_logs_have_no_finding(self):
        paths = list(LOGS.glob("ordinary/*.log"))
        self.assertTrue(paths)
        for path in paths:
            self.assertEqual(self.findings(path, status=0), [], path)

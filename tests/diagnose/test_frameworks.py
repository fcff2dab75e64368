"""What each framework's log means. tests/frameworks/diagnosis runs the fixes."""

import json

from tests.diagnose.test_diagnose import LOGS, Diagnose

# Patterns of the cause, and of the first fix with its code.
FAILURES = {
    "oneflow-graph-partial-weight": ("weight .* P on mesh axis 1.* may not move", "model_0 = "),
    "oneflow-eager-partial-weight": ("weight .* P on mesh axis 1.* may not move", "model_0 = "),
    "oneflow-eager-inplace-partial": ("in place cannot take a partial sum", "reduce it first"),
    "oneflow-graph-small-dim": ("the 2 of dimension 0 over 4", r"as \(S\(1\)\)"),
    "oneflow-graph-small-dim-2d": ("the 3 of dimension 0 over 4", r"as \(S\(1\), S\(1\)\)"),
    "oneflow-graph-uneven-gather-2d": ("unevenly .* several axes.* slice boxing", "gather"),
    "oneflow-eager-state-adam": ("weight .* first moment .* axis 1", "m_0, v_0 .* no traffic"),
    "oneflow-eager-state-sgd": ("weight .* momentum .* axis 1", "^create momentum_0 .* no traffic"),
    "oneflow-eager-small-dim": (r"fewer elements \(2\) than the 4 devices", "broadcast"),
    "oneflow-eager-small-dim-2d": ("fewer elements than the devices", "broadcast"),
    "oneflow-eager-sbp-count": ("1 sbp for 2 mesh axes", r"split\(0\), flow.sbp.broadcast"),
    "oneflow-eager-split-axis": ("dimension 1, which a 1-D tensor lacks", r"split\(0\)"),
    "oneflow-eager-local-and-global": ("local tensor meets a global", r"y.to_global\(placement"),
    "oneflow-eager-placement": (r"\[0, 1\].* \[?.*\[2, 3\]", r"ranks=\[2, 3\]"),
    "oneflow-eager-placement-hierarchy": (r"\[\[0, 1\], \[2, 3\]\]", "sbp=.*broadcast"),
    "oneflow-graph-placement": (r"\[0, 1\].*\[2, 3\]", r"ranks=\[2, 3\]"),
    "oneflow-graph-cube": ("on CPUs.* three axes", "before the graph"),
    "oneflow-uneven-s2s": (r"\(5,6,7\).*S\(0\).* the 5 .* 2 devices.*S\(1\)", "to_global"),
    "oneflow-cannot-split-blob": ("out_0 does not divide by the 4", "broadcast"),
    "oneflow-kernel-1d-only": ("takes a 1-D placement, and got a 2-D", "flatten"),
    "oneflow-ranks-disagree": ("ranks disagree.* to_global", "same arguments"),
    "dtensor-heads": ("12 heads do not split 8 ways.*'tp'", "2, 3, 4, 6 or 12: mesh = .* // 4, 4"),
    "dtensor-flatten-uneven": ("6 rows .* 4 devices.* flattened", r"\[Replicate\(\)\]"),
    "dtensor-inplace": ("clamp_ works in place.* partial sum", "reduce it first"),
    "dtensor-no-strategy": ("demo.scale has no sharding rule", "full_tensor"),
    "dtensor-two-meshes": (r"two meshes, \(dp=2\) and \(tp=4\)", "from_local"),
    "dtensor-mixed": ("plain torch.Tensor meets a DTensor", "from_local"),
    "dtensor-placements-length": ("1 placement for 2 mesh", r"Shard\(0\), Replicate"),
    "jax-heads": ("6 heads do not split over mesh axis 'model'", "2, 3 or 6"),
    "jax-shard-map": ("the 6 of dimension 0 over 4 devices.*'data'", r"pad it to \(8,4\)"),
    "jax-add": ("dimension 0: .*'data' in x.*'model' in y", r'y, P\("data", None\)'),
    "jax-duplicate": ("'data': .* dimension 0 of x, and dimension 1 of y", "all_to_all"),
    "jax-contract": ("partial sum on 'model'", "all_reduce.*out_sharding"),
    "jax-gather": ("partial sum on 'model'", r'all_reduce.*out_sharding=P\("data"\)'),
    "vllm-heads": ("20 heads do not split 8 ways", "2, 4, 5, 10 or 20: --tensor-parallel-size 4"),
    "deepspeed-heads": ("20 heads do not split 8 ways", '2, 4, 5, 10 or 20: .*"tp_size": 4'),
    "megatron-divisible": ("50,257 does not divide by 8", "50,264: --padded-vocab-size 50264"),
}
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    f()\n'
PROGRESS = "".join(f"step {n} | loss 2.{n} | 1.3it/s\n" for n in range(5))
LAUNCHER = (
    "E0102 09:00:01.0 7 api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 8) of binary: python\n"
    f"{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    "  exitcode  : 1 (pid: 8)\n  error_file: <N/A>\n"
)
PEER = f"{TRACEBACK}RuntimeError: [gloo/pair.cc:534] Connection closed by peer [127.0.0.1]:1\n"


def log(name):
    return (LOGS / f"{name}.log").read_text()


class Reports(Diagnose):
    def test_each_failure_has_its_cause_and_fixes_to_paste(self):
        for name, (cause, fix) in FAILURES.items():
            with self.subTest(name):
                found = self.finding(log(name) + PROGRESS + PEER + LAUNCHER)
                framework = name.split("-")[0].replace("dtensor", "torch")
                self.assertEqual((found["verdict"], found["framework"]), ("failure", framework))
                self.assertRegex(found["cause"], cause)
                self.assertRegex(found["fixes"][0], fix)
                self.assertTrue(all(details["code"] for details in found["fix_details"]))

    def test_what_a_log_does_not_settle_is_unknown(self):
        for name, cause in (
            ("oneflow-boxing-exception-cut", "reshard is not supported.* cut short"),
            ("oneflow-range-check", "IndexError: vector::_M_range_check"),
            ("dtensor-hf-kv-heads", "half a head.* key-value heads"),
        ):
            found = self.finding(log(name))
            self.assertEqual(found["verdict"], "unknown")
            self.assertRegex(found["cause"], cause)

    def test_a_rematerialization_has_its_layouts_and_its_bytes(self):
        found = self.findings(log("xla-full-remat-current") + log("xla-full-remat-2025"))
        for finding, elements, route in zip(
            found,
            (32**3, 32**2, 128 * 64),
            ("(S(2), S(0))' --to '(S(1), S(1))", *["(S(0), S(0))' --to '(S(1), B)"] * 2),
            strict=True,
        ):
            self.assertEqual(finding["verdict"], "hidden_reshard")
            self.assertEqual(finding["wasted_bytes"], elements * 4 * 7 // 8)
            self.assertIn(f"--mesh 4x2 --from '{route}'", finding["notes"][-1])
            self.assertLess(finding["fix_details"][0]["bytes"], finding["wasted_bytes"])

    def test_listed_devices_are_read_as_their_short_form(self):
        short = log("xla-full-remat-2025").replace("[1,4,2]<=[8]", "[1,2,4]<=[4,2]T(1,0)")
        listed = short.replace("<=[4,2]T(1,0)", "0,2,4,6,1,3,5,7").replace(
            "<=[8]", "0,1,2,3,4,5,6,7"
        )
        self.assertEqual(self.finding(listed), self.finding(short))
        self.assertIn("--to '(B, S(1))'", self.finding(listed)["notes"][-1])
        no_mesh = self.finding(listed.replace("0,2,4,6,1,3,5,7", "7,2,4,6,1,3,5,0"))
        self.assertEqual((no_mesh["wasted_bytes"], no_mesh["fixes"]), (28672, []))

    def test_other_versions_and_checks_are_read(self):
        for text, framework, cause, fix in (
            (
                "RuntimeError: Attempted to flatten sharded dimension 1, but only the leftmost dim "
                "of a Flatten can be sharded.\n\nSharding propagation failed for Op(op=aten.view."
                "default, args_schema=Spec((Shard(dim=0), Shard(dim=1)) on (8, 8, 4)), [64, 4] "
                "@ mesh: (2, 4))",
                "torch",
                r"dimension 1 of \(8,8,4\) is split over mesh dimension 1",
                "[Shard(0), Shard(0)]",
            ),
            (
                "NotImplementedError: DTensor does not support cross-mesh operation on aten.mm."
                "default! Got meshes: DeviceMesh('cuda', [0, 1], mesh_dim_names=('dp',)) "
                "DeviceMesh('cuda', [[0, 1], [2, 3]])",
                "torch",
                r"of mm lie on two meshes, \(dp=2\) and \(2, 2\)",
                "from_local",
            ),
            (
                "ValueError: One of pjit arguments was given the sharding of NamedSharding(mesh="
                "Mesh('fsdp': 2, 'tp': 4), spec=PartitionSpec('tp', None)), which implies that the "
                "global size of its dimension 0 should be divisible by 4, but it is equal to 50257 "
                "(full shape: (50257, 768))",
                "jax",
                "50257 of dimension 0 over 4 devices, on mesh axis 'tp'",
                'spec = P(None, "tp")',
            ),
            (
                "F0102 09:00:00.0 1 a.cpp:1] Check failed: (physical.shape()) == (b) "
                "((4,2,8) vs (4,1,8))",
                "oneflow",
                r"\(4,2,8\) where its layout gives \(4,1,8\)",
                "multiple of the devices",
            ),
            (
                "ValueError: num_query_groups (6) must be a multiple or divisor of "
                "tensor_model_parallel_size (4).",
                "megatron",
                "6 key-value heads do not split 4 ways",
                "--tensor-model-parallel-size 2",
            ),
            (
                "AssertionError: global batch size (100) is not divisible by micro batch size (4) "
                "times data parallel size (8)",
                "megatron",
                "100 samples .* 32 ways",
                "--global-batch-size 128",
            ),
            (
                '  File "/a/vllm/layers/vocab_parallel_embedding.py", line 1, in __init__\n'
                '    self.num_heads = divide(heads, size)\n  File "/a/vllm/utils.py", line 3, in '
                "divide\n    ensure_divisibility(a, b)\nAssertionError: 25 is not divisible by 4",
                "vllm",
                "25 heads do not split 4 ways",
                "1, 5 or 25: --tensor-parallel-size 1",
            ),
            (
                "    assert self.total_num_kv_heads % tp_size == 0\nAssertionError",
                "vllm",
                "key-value heads do not split evenly",
                "--tensor-parallel-size 1",
            ),
            (
                "pydantic_core.ValidationError: 1 validation error for VllmConfig\n  Value error, "
                "Total number of attention heads (28) must be divisible by tensor parallel size "
                "(8). [type=value_error, input_value=ArgsKwargs((), {'a': 3})]",
                "vllm",
                "28 heads do not split 8 ways",
                "--tensor-parallel-size 4",
            ),
            (
                '    assert n % ep == 0, f"Number of experts ({n}) should be divisible by expert '
                'parallel size ({ep})"\nAssertionError: Number of experts (6) should be divisible '
                "by expert parallel size (4)",
                "deepspeed",
                "6 experts do not split 4 ways",
                "ep_size=2",
            ),
            (
                "AssertionError: Check batch related parameters. train_batch_size is not equal to "
                "micro_batch_per_gpu * gradient_acc_step * world_size 256 != 4 * 2 * 8",
                "deepspeed",
                "is 256",
                '"train_batch_size": 64',
            ),
            (
                "ValueError: tensor_parallel_degree (16) must divide n_kv_heads (8).",
                "torchtitan",
                "8 key-value heads do not split 16 ways",
                "tensor_parallel_degree 8",
            ),
        ):
            with self.subTest(cause):
                found = self.finding(text)
                self.assertEqual((found["framework"], found["count"]), (framework, 1))
                self.assertRegex(found["cause"], cause)
                self.assertIn(fix, found["fixes"][0])

    def test_interleaved_ranks_give_one_finding_with_their_number(self):
        for name in FAILURES:
            lines = [s.removeprefix("[rank0]: ") for s in log(name).splitlines(True)]
            one = self.finding(log(name))
            mixed = "".join(f"[rank{rank}]: {line}" for line in lines for rank in range(4))
            with self.subTest(name):
                found = self.finding(mixed)
                self.assertEqual((found["count"], found["fixes"]), (4 * one["count"], one["fixes"]))

    def test_jax_gets_its_axes_sizes_from_the_log_or_the_flag(self):
        printed = "Mesh('data': 2, 'model': 4, axis_types=(Explicit, Explicit))\n"
        found = self.finding(printed + log("jax-heads"))
        self.assertIn("6 heads do not split 4 ways", found["cause"])
        self.assertEqual(self.finding(log("jax-heads"), "--mesh=2x4")["fixes"], found["fixes"])
        other = self.finding(printed.replace("model", "tp") + log("jax-heads"))
        self.assertNotIn("4 ways", other["cause"])

    def test_a_logs_text_becomes_no_code(self):
        for name, old, new in (
            ("oneflow-eager-placement", "ranks=[2, 3]", "ranks=__import__('os').getpid()"),
            ("dtensor-heads", "tp=8", 't"+__import__("os")+"p=8'),
            ("dtensor-inplace", "None, 1", "__import__('os'), 1"),
            ("jax-add", "'model'", '\'"+__import__("os")+"\''),
        ):
            found = self.finding(log(name).replace(old, new))
            self.assertNotIn("__import__", str(found["fix_details"]))


class Sizes(Diagnose):
    def advice(self, text, **keys):
        model = dict(model_type="llama", hidden_size=2560, num_attention_heads=20) | keys
        (self.folder / "config.json").write_text(json.dumps({"intermediate_size": 6400} | model))
        return self.finding(text, "--config=config.json")

    def test_each_size_of_the_config_narrows_the_advice(self):
        mixtral = dict(model_type="mixtral", num_key_value_heads=20, num_local_experts=6)
        for keys, sizes, size in (
            ({}, "2, 4, 5, 10 or 20:", 4),
            (dict(num_key_value_heads=4), "2 or 4, .* 4 key-value heads", 4),
            (dict(num_key_value_heads=5), "1 or 5, .* 5 key-value heads", 1),
            (dict(intermediate_size=6402), "2, .* 6,402 feed-forward", 2),
            (dict(vocab_size=32002), "2, .* 32,002 tokens", 2),
            (mixtral, "2, .* 6 experts", 2),
        ):
            with self.subTest(sizes):
                fix = self.advice(log("vllm-heads"), **keys)["fixes"][0]
                self.assertRegex(fix, f"size of {sizes}.*--tensor-parallel-size {size}$")

    def test_a_vocabulary_that_nothing_divides_is_padded(self):
        found = self.advice(log("deepspeed-heads"), vocab_size=50257)
        self.assertIn("2, 4, 5, 10 or 20", found["fixes"][0])
        self.assertIn("4 ways need the vocabulary padded from 50,257 to 50,260", found["notes"])

    def test_the_config_names_a_bare_size(self):
        found = self.advice(log("megatron-divisible"), vocab_size=50257, num_attention_heads=16)
        self.assertIn("50,257 tokens of the vocabulary", found["cause"])

    def test_the_config_settles_half_a_head(self):
        keys = dict(hidden_size=128, num_attention_heads=8, num_key_value_heads=4)
        found = self.advice(log("dtensor-hf-kv-heads"), **keys)
        self.assertEqual(found["verdict"], "failure")
        self.assertIn("4 key-value heads do not split 8 ways", found["cause"])
        self.assertIn("2 or 4", found["fixes"][0])

    def test_a_reshape_takes_in_the_config(self):
        keys = dict(hidden_size=768, num_attention_heads=12, num_key_value_heads=2)
        self.assertRegex(self.advice(log("dtensor-heads"), **keys)["fixes"][0], "of 2, .*// 2, 2")

    def test_another_models_config_is_said_to_be_so(self):
        found = self.advice(log("vllm-heads"), num_attention_heads=32, num_key_value_heads=2)
        self.assertIn("the config was not used: it has 32 heads", found["notes"])
        self.assertIn("2, 4, 5, 10 or 20", found["fixes"][0])

    def test_a_config_without_a_model_is_refused(self):
        (self.folder / "empty.yaml").write_text("cluster: {nodes: 1}\n")
        for config, words in (
            ("empty.yaml", "model is missing"),
            ("absent", "No such"),
            ("-", "both"),
        ):
            done = self.sbp("diagnose", "-", "--config", config, input="", status=2)
            self.assertIn(words, done.stderr)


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
            ("train.py: error: unrecognized arguments: --x\n" + LAUNCHER, "unrecognized"),
        ):
            with self.subTest(error):
                found = self.finding(PROGRESS + text)
                self.assertEqual((found["verdict"], found["framework"]), ("unknown", None))
                self.assertIn(error, found["cause"])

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

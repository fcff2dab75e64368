"""What each framework's log means. tests/frameworks/diagnosis runs the fixes."""

import json

from tests.diagnose.test_diagnose import LOGS, Diagnose

# Patterns of the cause, and of the first fix with its code.
FAILURES = {
    "oneflow-graph-partial-weight": ("weight .* P on mesh axis 1.* may not", "^create model_0 as"),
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
    "oneflow-uneven-s2s": (
        r"\(5,6,7\).*S\(0\).* the 5 .* 2 devices.*S\(1\)",
        "^create it .*sbp = ",
    ),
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
                "F0102 09:00:00.0 1 transport.cpp:107] Check failed: stat->size >= msg.size",
                "oneflow",
                "the ranks disagree",
                "same arguments",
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
                "RuntimeError: Sharding propagation failed on op Op(op=aten.view.default, "
                "args_schema=Spec(S(2) on (2, 16, 768)), [2, 16, 12, 64] @ mesh: (8,)).\n"
                "Error: Resulting dimension size 12 is not divisible by its mesh dimension 8.",
                "torch",
                "12 heads do not split 8 ways",
                "2, 3, 4, 6 or 12",
            ),
            (
                "AssertionError: Resulting dimension size 12 is not divisible by its mesh "
                "dimension 8.",
                "torch",
                "12 to split evenly 8 ways",
                "Replicate()",
            ),
            (
                "NotImplementedError: aten._foreach_add_.List: DTensor does not support cross-mesh "
                "operation yet! Got meshes: DeviceMesh([0, 1], mesh_dim_names=('dp',)) "
                "DeviceMesh([[0, 1], [2, 3]], mesh_dim_names=('dp', 'tp'))",
                "torch",
                r"of _foreach_add_ lie on two meshes, \(dp=2\) and \(dp=2, tp=2\)",
                "from_local",
            ),
            (
                "NotImplementedError: DTensor does not support cross-mesh operation yet!",
                "torch",
                r"of an op lie on two meshes\. ",
                "from_local",
            ),
            (
                "NotImplementedError: FSDP+TP sharding does not support uneven sharding for now: "
                "tensor dim 0 has size 50257 which cannot be evenly sharded into 8 shards.",
                "torch",
                "50257 rows .* 8 shards",
                "resize_token_embeddings(50264)",
            ),
            (
                "ValueError: One of pjit arguments was given the sharding of NamedSharding(mesh="
                "{'dp': 2, 'mp': 4}, spec=PartitionSpec('mp', None)), which implies that the size "
                "of its dimension 0 should be divisible by 4, but it is equal to 6 (full shape: "
                "(6, 8))",
                "jax",
                "6 of dimension 0 over 4 devices, on mesh axis 'mp'",
                'spec = P(None, "mp")',
            ),
            (
                "ValueError: One of device_put args was given the sharding of NamedSharding(mesh="
                "Mesh('data': 1, 'stage': 1, 'fsdp': 2, 'fsdp_transpose': 1, 'sequence': 1, "
                "'context': 1, 'context_autoregressive': 1, 'tensor_transpose': 1, 'expert': 1, "
                "'tensor': 4, 'autoregressive': 1), spec=PartitionSpec(('data', 'fsdp'), ('tensor',"
                " 'expert'), None)), which implies that the global size of its dimension 1 should "
                "be divisible by 4, but it is equal to 6 (full shape: (8, 6, 4))",
                "jax",
                "6 of dimension 1 over 4 devices, on mesh axis 'tensor'",
                '"fsdp"',
            ),
            (
                "AssertionError: world size (12) is not divisible by tensor parallel size (4) "
                "times pipeline parallel size (2)",
                "megatron",
                "12 devices do not split 8 ways",
                "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 1",
            ),
            (
                "AssertionError: world size (8) is not divisible by total_model_size "
                "(encoder_model_size=4 + decoder_model_size=12)",
                "megatron",
                "8 devices do not split 16 ways",
                "--tensor-model-parallel-size 8",
            ),
            (
                "AssertionError: vocab size (50,257) must be divisible by tensor model parallel "
                "size (8)",
                "megatron",
                "50,257 tokens",
                "--padded-vocab-size 50264",
            ),
            (
                "    assert tp_size % self.total_num_kv_heads == 0\n    ^^^^^^\nAssertionError",
                "vllm",
                "key-value heads do not split evenly",
                "that divides them; 1 always does",
            ),
            (
                "ValueError: Tensor parallel size 16 is greater than the number of experts 8.",
                "vllm",
                "8 experts do not split 16 ways",
                "--tensor-parallel-size 8",
            ),
            (
                "ValueError: Weight input_size_per_partition = 3696 is not divisible by "
                "min_thread_k = 128. Consider reducing tensor_parallel_size or running with "
                "--quantization gptq.",
                "vllm",
                "quantized weight",
                "--tensor-parallel-size 1",
            ),
            (
                '  File "/a/sglang/srt/models/llama.py", line 1, in __init__\n'
                "    assert self.total_num_heads % tp_size == 0\nAssertionError",
                "sglang",
                "the heads do not split",
                "--tp-size 1",
            ),
            (
                "ValueError: `num_heads` must be divisible by `num_shards` (got `num_heads`: 20 "
                "and `num_shards`: 8",
                "tgi",
                "20 heads do not split 8 ways",
                "--num-shard 4",
            ),
            (
                "AssertionError: num_heads (20) must be divisible by autotp_size (8)",
                "deepspeed",
                "20 heads do not split 8 ways",
                '"autotp_size": 4',
            ),
            (
                '  File "/a/deepspeed/utils/groups.py", line 1, in _create_expert_and_data_parallel'
                "\n    _ensure_divisibility(world_size, expert_parallel_size_)\n"
                "AssertionError: 6 is not divisible by 4",
                "deepspeed",
                "6 devices do not split 4 ways, as expert",
                "an expert parallel size of 2, 3 or 6: ep_size=2",
            ),
            (
                "[rank0]: AssertionError:\n[rank0]:   Sequence length 1001 must be divisible by "
                "the product of TP degree\n[rank0]:   (4) and 2 * CP degree (2).",
                "torchtitan",
                "1,001 positions of a sequence do not split 16 ways",
                "--training.seq_len 1008",
            ),
            (
                "AssertionError: Invalid parallel dims: dp_replicate(1) * dp_shard(4) * cp(1) * "
                "tp(2) * pp(2) != WORLD_SIZE(8)",
                "torchtitan",
                "multiply to 16, and the job has 8",
                "data_parallel_shard_degree 2",
            ),
            (
                "AssertionError: Invalid parallel dims: dp_replicate(1) * dp_shard(1) * cp(1) * "
                "tp(4) * pp(1) != WORLD_SIZE(6)",
                "torchtitan",
                "6 devices do not split 4 ways",
                "tensor_parallel_degree 2",
            ),
            (
                "ValueError: training.local_batch_size (3) must be evenly divisible by parallelism."
                "pipeline_parallel_microbatch_size (2) when pipeline parallelism is enabled.",
                "torchtitan",
                "whole micro-batches",
                "microbatch_size 1",
            ),
            (
                "ValueError: Total number of attention\nheads (36) must be\ndivisible by tensor\n"
                "parallel size (8).",
                "vllm",
                "36 heads do not split 8 ways",
                "--tensor-parallel-size 4",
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

    def test_a_check_of_no_known_framework_gets_no_frameworks_flag(self):
        found = self.finding("ValueError: batch_size (30) must be divisible by world_size (8)")
        self.assertRegex(found["cause"], "30 samples .* 8 ways, as data parallelism")
        self.assertEqual((found["framework"], found["fixes"]), (None, []))
        self.assertEqual(found["notes"], ["pad it to 32"])

    def test_what_is_not_a_head_or_a_shard_is_not_called_one(self):
        fused = log("dtensor-heads").replace("768]", "2304]").replace("16, 12, 64", "16, 3, 12, 64")
        self.assertIn("3 blocks do not split", self.finding(fused)["cause"])
        found = self.finding(
            "RuntimeError: Reshape infer ERROR! in op_name: a-reshape-1 input shape is : (3,5) , "
            "output shape is : (4,8) , output logical shape is (4,8)"
        )
        self.assertEqual((found["verdict"], found["fixes"]), ("unknown", []))

    def test_a_view_that_counts_all_heads_of_a_shard_with_part_of_one(self):
        found = self.finding(
            "RuntimeError: shape '[2, 10, 14, 16]' is invalid for input of size 1120"
        )
        self.assertRegex(found["cause"], "56 columns, where a head has 16")

    def test_a_call_is_not_rewritten_where_the_log_may_lack_its_keywords(self):
        found = self.finding(log("dtensor-inplace").replace("clamp_", "add_"))
        self.assertEqual(len(found["fixes"]), 1)

    def test_interleaved_ranks_give_one_finding_with_their_number(self):
        for name in FAILURES:
            lines = [s.removeprefix("[rank0]: ") for s in log(name).splitlines(True)]
            one = self.finding(log(name))
            mixed = "".join(f"[rank{rank}]: {line}" for line in lines for rank in range(4))
            with self.subTest(name):
                found = self.finding(mixed)
                self.assertEqual((found["count"], found["fixes"]), (4 * one["count"], one["fixes"]))

    def test_ranks_that_list_the_inputs_in_other_orders_give_one_finding(self):
        first = log("oneflow-eager-state-adam")
        swapped = first.replace("m_0", "@").replace("v_0", "m_0").replace("@", "v_0")
        self.assertEqual(self.finding(first + swapped)["count"], 2 * self.finding(first)["count"])
        other = first.replace("m_0: (B, B)", "m_0: (B, S(1))")
        self.assertEqual(len(self.findings(first + other)), 2)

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
            (dict(num_key_value_heads=1), "1, .* 1 key-value head:", 1),
            (dict(num_key_value_heads=4, intermediate_size=6404), "2 or 4, .* 4 key-value", 4),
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
        found = self.advice(log("dtensor-heads"), num_attention_heads=32, num_key_value_heads=2)
        self.assertIn("the config was not used: it has 32 heads", found["notes"])
        self.assertIn("2, 3, 4, 6 or 12", found["fixes"][0])
        found = self.advice(log("megatron-divisible"))
        self.assertIn("none of the config's sizes is 50,257", found["notes"])

    def test_a_world_size_takes_in_the_config(self):
        text = "AssertionError: world size (8) is not divisible by total_model_size (16)"
        self.assertIn("--tensor-model-parallel-size 4 ", self.advice(text)["fixes"][0])

    def test_a_huge_axis_gives_its_devices_to_another(self):
        text = log("jax-shard-map").replace("(4, 2)", "(65536, 2)")
        found = self.advice(text.replace("of size 4), but 4", "of size 65536), but 65536"))
        self.assertIn("(2, 65536)", " ".join(found["fixes"]))

    def test_a_config_without_a_model_is_refused(self):
        (self.folder / "empty.yaml").write_text("cluster: {nodes: 1}\n")
        for config, words in (
            ("empty.yaml", "model is missing"),
            ("absent", "No such"),
            ("-", "both"),
        ):
            done = self.sbp("diagnose", "-", "--config", config, input="", status=2)
            self.assertIn(words, done.stderr)

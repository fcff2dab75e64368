import gzip
import json
import resource
import subprocess
import textwrap

from tests.support.command import BIN, ROOT, CommandTest

LOGS = ROOT / "tests/data/logs"
HEADS = ("--to", "64,512,12,192")
HIDDEN = (LOGS / "reshape-hidden-reshard.log").read_text()
UPDATE = (LOGS / "update-transfer-disabled.log").read_text()
STATES = ["S(0)", "S(2)", "S(1)", "P", "B"]


def debug_print(given="(S(0), S(2))", selected=1, op="model.attention-reshape-29"):
    rows = "".join(f"\t(({a}, {b})) -> (({a}, {b})),\n" for a in STATES for b in STATES)
    return (
        f"Producer {given}, placement: hierarchy: (4,2), device: cuda\nShape: (64,512,2304)\n"
        f"op: `{op}` can't find available sbp signature.\n"
        f"candidate nd sbp signature are: (in_0) -> (out_0): [\n{rows}"
        f"], but inputs sbp are: in_0: {given};\nselect idx: {selected}\n"
    )


def assign(first, second, version="", header=" "):
    rows = "".join(f"\t(({s}), ({s})) -> (),\n" for s in ("S(0)", "B"))
    return (
        f"{version}\nRuntimeError: op: `m-assign-3` can't find available sbp signature.\n"
        f"candidate nd sbp signature are:{header}(ref_0, value_0) -> (): [\n{rows}"
        f"], but inputs sbp are: ref_0: {first}; value_0: {second};\n"
    )


def each_line(text, change):
    return "".join(change(n, line) + "\n" for n, line in enumerate(text.splitlines(), 1))


def inputs_of(candidates):
    return {c["inputs"][0] for c in candidates}


class Diagnose(CommandTest):
    def findings(self, log, *flags, status=1):
        if isinstance(log, str | bytes):
            (self.folder / "log").write_bytes(log.encode() if isinstance(log, str) else log)
            log = self.folder / "log"
        return self.json("diagnose", log, *flags, status=status)["findings"]

    def finding(self, log, *flags, status=1):
        (finding,) = self.findings(log, *flags, status=status)
        return finding


class Verdicts(Diagnose):
    def test_the_real_log_is_one_false_alarm_with_one_unsound_candidate(self):
        log = self.public_data("logs/mt5-4x2.log")
        found = self.finding(log, status=0)
        self.assertEqual(
            (found["verdict"], found["count"], found["line"]), ("false_alarm", 31, 924)
        )
        self.assertIn("--to", found["notes"][0])
        found = self.finding(log, *HEADS, status=0)
        self.assertEqual(inputs_of(found["invalid_candidates"]), {"(S(2), S(2))"})
        self.assertEqual(found["missing_candidates"], [])

    def test_a_hidden_reshard_has_its_missing_candidates_and_its_bytes(self):
        found = self.finding(HIDDEN, *HEADS)
        valid = {f"({a}, {b})" for a in STATES for b in STATES if (a == "S(2)") != (b == "S(2)")}
        self.assertEqual(found["verdict"], "hidden_reshard")
        self.assertEqual(inputs_of(found["missing_candidates"]), valid)
        self.assertEqual(found["wasted_bytes"], 16 * 512 * 1152 * 4 // 2)  # half of a shard leaves
        half = self.finding(HIDDEN, *HEADS, "--dtype", "fp16")
        self.assertEqual(half["wasted_bytes"] * 2, found["wasted_bytes"])
        self.assertIn("fp32", " ".join(found["notes"]))
        self.assertNotIn("fp32", " ".join(half["notes"]))

    def test_1d_rows_are_inputs_and_not_axes(self):
        found = self.finding(LOGS / "matmul-1d-rows.log")
        self.assertIn(
            "slice b_0 to (S(0), S(0)), with no traffic, for an output of (P, P)", found["fixes"][0]
        )
        self.assertIn("b_0 is B on mesh axis 0", found["nearest_candidates"][0]["reason"])
        self.assertEqual([f["bytes"] for f in found["fix_details"]], [0, None])
        self.assertRegex(found["notes"][0], "--mesh and a --shape for each of b_0, a_0")

    def test_a_product_is_checked_in_the_way_that_it_is_transposed(self):
        log = (LOGS / "matmul-1d-rows.log").read_text()
        flags = ("--mesh=2x2", "--shape=512,512", "--shape=512,512")
        found = self.finding(log, *flags)
        self.assertEqual(found["invalid_candidates"] + found["missing_candidates"], [])
        found = self.finding(log.replace("(B, B) -> (B)", "(P, P) -> (P)"), *flags)
        self.assertEqual(
            (len(found["invalid_candidates"]), len(found["missing_candidates"])), (11, 11)
        )

    def test_inputs_that_may_not_move_have_one_cause_in_both_versions(self):
        new = self.finding(UPDATE)
        old = (LOGS / "update-inverted-marker-0.8.log").read_text()
        self.assertRegex(new["cause"], "weight .* momentum .* mesh axis 1, .* neither may move")
        for log in (old, old.split("\n", 1)[1]):
            self.assertEqual(self.finding(log)["cause"], new["cause"])
        self.assertIn(
            "momentum_0.to_global(sbp=[flow.sbp.broadcast, flow.sbp.split(0)])", new["fixes"][0]
        )

    def test_the_version_tells_how_to_read_the_marker(self):
        marked = "(P) [ transfer disabled ]"
        for log, stuck, is_guess in (
            (assign("(P)", marked, "oneflow version: 0.8.0"), "ref_0", False),
            (assign("(P)", marked, "oneflow==0.9.0"), "value_0", False),
            (assign("(P)", marked), "ref_0", True),
            (assign("(P)", marked, header="\n"), "value_0", True),
            (assign("(B)", marked), "value_0", True),  # the other reading explains no failure
        ):
            found = self.finding(log)
            self.assertRegex(found["cause"], f"^{stuck} is P .* may not move")
            self.assertEqual("names no version" in " ".join(found["notes"]), is_guess)

    def test_the_last_line_of_a_debug_print_decides(self):
        without = HIDDEN.replace("select idx: 1\n", "")
        self.assertEqual(self.finding(without)["verdict"], "unknown")
        self.assertEqual(self.finding(without + "select idx: -1")["verdict"], "failure")
        self.assertIn("other devices", self.finding(debug_print(selected=-1))["cause"])

    def test_taking_an_unsound_candidate_is_a_failure(self):
        found = self.finding(debug_print("(S(2), S(2))", 6), *HEADS)
        self.assertEqual(found["verdict"], "failure")
        self.assertIn("unsound", found["cause"])

    def test_each_sibling_has_its_cause_and_fix(self):
        at = 'oneflow.placement(type="cuda", ranks={})'.format
        blob = "op_name: m-relu-1 blob_name: y_0 shape: (2,64) cannot be splitted by"
        for log, op, cause, fix in (
            (LOGS / "bare-check.log", "model.head-matmul_41_grad_b", "Before 0.6", "0.6 or later"),
            (
                LOGS / "heads-do-not-divide.log",
                "model.encoder.layers.0.self_attention-reshape-25",
                "12 heads do not split 8 ways",
                "2, 3, 4, 6 or 12",
            ),
            (
                "Reshape infer ERROR! in op_name: a-reshape-2 input shape is : (8,128,160) , "
                "output shape is : (8,128,3,64) , output logical shape is (32,128,10,64) , And",
                "a-reshape-2",
                "10 heads do not split 4 ways",
                "2, 5 or 10",
            ),
            (
                LOGS / "no-route-between-meshes.log",
                None,
                "from (S(1), P) on mesh 2x2 to (B) on mesh 4",
                "x = x.to_global(sbp=[flow.sbp.broadcast, flow.sbp.broadcast])\nx = x.to_global("
                'placement=flow.placement(type="cuda", ranks=[0, 1, 2, 3]), '
                "sbp=[flow.sbp.broadcast])",
            ),
            (
                "consistent-to-consistent not supported. "
                "from_nd_sbp: (oneflow.sbp.split(axis=0),), "
                f"to_nd_sbp: (P, B), from_placement: {at([0, 1])}, to_placement: {at([[2], [3]])}",
                None,
                "from (S(0)) on mesh 2 to (P, B) on mesh 2x1",
                "ranks=[[2], [3]]",
            ),
            ("Empty sbp signature after filtering for m-add-3", "m-add-3", "dropped", "broadcast"),
            (
                "Error: m-add-3 has no maching sbp after flitering",
                "m-add-3",
                "dropped",
                "broadcast",
            ),
            (
                f"{blob} nd sbp: (S(0), S(0)) at axis 0 with parallel_hierarchy: (2,4)",
                "m-relu-1",
                "the 2 of dimension 0 over 8 devices",
                "(S(0), S(1))",
            ),
            (f"{blob} parallel_num: 4 at axis 0", "m-relu-1", "over 4 devices", "(S(1))"),
            (
                "Expected size at split axis (1) of logical shape must be be greater than or equal "
                f"to parallel num, but got logical_shape: (8,1), placement: {at([0, 1])}, "
                "nd_sbp: (S(1))",
                None,
                "the 1 of dimension 1 over 2 devices",
                "(S(0))",
            ),
            (
                "Boxing does not support (S(0), P) -> (S(1), S(0)) for 2D sbp",
                None,
                "from (S(0), P) to (S(1), S(0))",
                "go to (B, B)",
            ),
            (
                "Boxing does not support a hierarchy with dimension greater than 2",
                None,
                "one or two axes",
                "two axes",
            ),
            (
                "Expected all tensors to be on the same placement, but found at least two "
                f"placements, {at([0, 1])} (positional 0) and {at([2, 3])} (positional 1)!",
                None,
                "argument 1 on flow.placement",
                'to_global(placement=flow.placement(type="cuda", ranks=[2, 3]))',
            ),
            (
                "The input sbp is not valid for an inplace operation, please try to use "
                "non-inplace. (P, B) vs (B, B)",
                None,
                "from (P, B) to (B, B)",
                "reduce it first",
            ),
            (
                'Check failed: a == b ((16,2,96) vs (16,1,96))\n  File "x"\n'
                "check physical shape failed, op name m-transpose-7",
                "m-transpose-7",
                "shape (16,2,96) where its layout gives (16,1,96), in dimension 1",
                "multiple of the devices",
            ),
        ):
            with self.subTest(cause):
                found = self.finding(log)
                self.assertEqual(
                    (found["verdict"], found["op"], found["count"]), ("failure", op, 1)
                )
                self.assertIn(cause, found["cause"])
                self.assertIn(fix, found["fixes"][0])

    def test_a_known_shape_gives_a_route_that_stays_split(self):
        log = "Boxing does not support (S(0), P) -> (S(1), S(0)) for 2D sbp"
        found = self.finding(log, "--mesh=2x2", "--shape=64,64")
        split, whole = (fix["bytes"] for fix in found["fix_details"])
        self.assertLess(split, whole)
        self.assertIn("go to (S(0), S(0)) by reduce_scatter", found["fixes"][0])

    def test_a_log_without_a_message_says_so(self):
        for log in ("", "step 1 (B) -> (S(0)),\nShape: (3,4)\nselect idx: 2\n"):
            self.assertIn("No findings", self.sbp("diagnose", "-", input=log).stdout)
            self.assertEqual(self.findings(log, status=0), [])

    def test_the_text_is_short_and_tells_like_ops_once(self):
        for log in LOGS.glob("*.log"):
            for text in self.sbp("diagnose", log, status=1).stdout.split("\n\n"):
                self.assertLessEqual(len(text.splitlines()), 11, text)
                self.assertLessEqual(max(map(len, text.splitlines())), 120, text)
        layers = "".join(HIDDEN.replace("layers.0", f"layers.{n}") for n in range(12))
        text = self.sbp("diagnose", "-", input=layers + UPDATE, status=1).stdout
        self.assertRegex(text, r"(?s)^model.fc.*: failure.*layers.1\.\S* and 10 more")
        self.assertEqual(len(self.findings(layers)), 12)


class Flags(Diagnose):
    def test_op_selects_by_name_or_gives_the_type(self):
        for name in ("reshape", "*-29", "model.encoder.layers.0.self_attention-reshape-29"):
            self.assertEqual(self.finding(HIDDEN + UPDATE, "--op", name)["line"], 3)
        nameless = HIDDEN.replace("reshape-29", "split_heads")
        self.assertEqual(self.finding(nameless, *HEADS)["missing_candidates"], [])
        self.assertEqual(
            len(self.finding(nameless, *HEADS, "--op=reshape")["missing_candidates"]), 8
        )

    def test_flags_that_fit_no_op_are_refused(self):
        for flags, words in (
            (("--to", "64,512,12,100"), "must be equal"),
            (("--mesh", "8"), "2-D mesh"),
            (("--shape", "64,512"), "dimension 2"),
            (("--shape=4,4,4", "--shape=4,4,4"), "takes 1 --shape"),
            (("--op", "relu"), "no message is about such an op"),
            (("--op", "reshape-92"), "the nearest is model.encoder"),
            (("--dtype", "fp8"), "not a type"),
        ):
            self.assertIn(words, self.sbp("diagnose", "-", *flags, input=HIDDEN, status=2).stderr)

    def test_flags_that_fit_one_op_leave_the_other_alone(self):
        other = debug_print().replace("2304", "768")
        first, second = self.findings(HIDDEN + other, *HEADS)
        self.assertEqual(len(first["missing_candidates"]), 8)
        self.assertIn("the flags were not used", second["notes"][-1])

    def test_one_shape_leaves_scalars_alone(self):
        rows = "".join(f"(({s}), ({s}), (B)) -> (),\n" for s in ("S(0)", "S(1)", "B"))
        log = (
            "op: `MeanError.w-sgd_update` can't find available sbp signature.\n"
            f"(model_0, model_diff_0, learning_rate_0) -> (): [\n{rows}"
            "], but inputs sbp are: model_0: (S(0)); model_diff_0: (S(0)); learning_rate_0: (B);"
        )
        found = self.finding(log, "--mesh=4", "--shape=64,128", status=0)
        self.assertEqual(found["invalid_candidates"] + found["missing_candidates"], [])

    def test_no_fix_leaves_a_shard_empty(self):
        flags = ("--mesh=4x2", "--shape=4,1000", "--shape=4,768")
        found = self.finding(LOGS / "matmul-1d-rows.log", *flags)
        self.assertNotIn("b_0 to (S(0), S(0))", str(found["fixes"]))

    def test_a_name_that_misleads_costs_only_the_check(self):
        found = self.finding(HIDDEN.replace("self_attention-reshape-29", "linear"))
        self.assertEqual(found["verdict"], "hidden_reshard")
        self.assertIn("not checked", found["notes"][-1])

    def test_files_that_cannot_be_read_are_refused(self):
        (self.folder / "log.gz").write_bytes(gzip.compress(HIDDEN.encode()))
        for path, words in (("log.gz", "zcat"), ("absent", "No such file"), (".", "directory")):
            self.assertIn(words, self.sbp("diagnose", path, status=2).stderr)


class Pastes(Diagnose):
    def test_every_way_of_pasting_gives_the_same_finding(self):
        ways = {
            "crlf": lambda t: t.replace("\n", "\r\n"),
            "spaces": lambda t: t.replace("\t", "    "),
            "no-break spaces": lambda t: t.replace("\t", "\u00a0" * 4).replace(", ", ",\u00a0"),
            "colour": lambda t: each_line(t, lambda _, s: f"\033[1;31m{s}\033[0m").replace(
                "find", "\033[01m\033[Kfind\033[m"
            ),
            "rank": lambda t: each_line(t, lambda _, s: f"[rank3]: {s}"),
            "mpirun": lambda t: each_line(t, lambda _, s: f"[1,12]<stderr>:{s}"),
            "time": lambda t: each_line(t, lambda n, s: f"2024-03-01T10:00:{n:02}.{n * 37}Z {s}"),
            "numbered": lambda t: each_line(t, lambda n, s: f"{n}:{s}"),
            "quoted": lambda t: each_line(f"```\n{t}```", lambda _, s: f"> > {s}"),
            "markdown escapes": lambda t: t.replace("_", "\\_").replace("[", "\\["),
            "html": lambda t: t.replace(">", "&gt;").replace("'", "\u2019"),
            "one line": lambda t: " ".join(t.split()),
            "json": lambda t: json.dumps({"log": t}),
            "blank lines": lambda t: t.replace("\n", "\n\n"),
            "noise": lambda t: t.replace("\n", "\nstep 3: loss 0.5\n"),
            "utf-16": lambda t: t.encode("utf-16"),
            "binary around": lambda t: bytes(range(255, -1, -1)) * 900 + b"\n" + t.encode(),
        }
        for log in LOGS.glob("*.log"):
            clean = [found | {"line": 0} for found in self.findings(log)]
            for name, way in ways.items():
                with self.subTest(log=log.name, way=name):
                    pasted = self.findings(way(log.read_text()))
                    self.assertEqual([found | {"line": 0} for found in pasted], clean)

    def test_a_wrapped_line_is_joined(self):
        names = ("heads-do-not-divide", "no-route-between-meshes", "update-transfer-disabled")
        for name in (*names, "dtensor-heads", "jax-duplicate", "vllm-heads", "xla-full-remat-2025"):
            lines = (LOGS / f"{name}.log").read_text().splitlines()
            clean = self.finding("\n".join(lines))
            for width in range(72, 133, 4):
                by_words = [textwrap.fill(s, width, break_on_hyphens=False) for s in lines]
                anywhere = [s[i : i + width] for s in lines for i in range(0, len(s), width)]
                for wrapped in (by_words, anywhere):
                    with self.subTest(name=name, width=width, by_words=wrapped is by_words):
                        found = self.finding("\n".join(wrapped))
                        self.assertEqual(
                            (found["op"], found["cause"]), (clean["op"], clean["cause"])
                        )

    def test_interleaved_ranks_are_told_apart(self):
        logs = [HIDDEN, debug_print(), UPDATE, HIDDEN, (LOGS / "matmul-1d-rows.log").read_text()]
        for prefix in (
            "[rank{}]: ",
            "[default{}]:",
            "[1,{}]<stdout>:",
            "{}: ",
            "[12:00:{1:02}] node{0} | ",
        ):
            mixed = "".join(
                prefix.format(rank * 4 + 1, n) + log.splitlines(True)[n]
                for n in range(40)
                for rank, log in enumerate(logs)
                if n < len(log.splitlines())
            )
            got = {(f["cause"], f["count"]) for f in self.findings(mixed)}
            self.assertEqual(got, {(f["cause"], f["count"]) for f in self.findings("".join(logs))})
            self.assertEqual(len(got), 4)

    def test_ranks_that_share_a_stream_are_counted(self):
        found = self.finding("".join(line * 4 for line in UPDATE.splitlines(True)))
        self.assertEqual((found["count"], found["cause"]), (4, self.finding(UPDATE)["cause"]))

    def test_repeats_fold_whatever_the_order_of_their_rows(self):
        lines = HIDDEN.splitlines(True)
        turned = "".join(lines[:4] + lines[4:20][::-1] + [lines[20], "select idx: 14\n"])
        self.assertEqual(self.finding(HIDDEN + turned)["count"], 2)

    def test_a_cut_message_says_what_it_lacks_or_joins_a_whole_one(self):
        lines = debug_print().splitlines(True)
        head, tail = "".join(lines[2:9]), "".join(lines[20:])
        self.assertEqual(self.finding(head)["verdict"], "unknown")
        self.assertIn("cut short", self.finding(head)["cause"])
        self.assertEqual(self.finding(tail)["op"], None)
        for log in (debug_print() + head, head + debug_print(), tail + debug_print()):
            found = self.finding(log, status=0)
            self.assertEqual(found["count"], 2)
            self.assertIn("cut short", found["notes"][-1])

    def test_rows_that_were_left_out_are_not_called_missing(self):
        lines = HIDDEN.splitlines(True)
        found = self.finding("".join([*lines[:7], "...\n", *lines[18:]]), *HEADS)
        self.assertEqual((found["verdict"], found["missing_candidates"]), ("hidden_reshard", []))

    def test_a_false_alarm_whose_row_is_left_out_is_no_reshard(self):
        lines = debug_print().splitlines(True)
        for gap in ("[snip]\n", "\n...\n\n", "(20 more rows omitted for brevity)\n"):
            found = self.finding("".join([*lines[:5], gap, *lines[25:]]), *HEADS)
            self.assertEqual((found["verdict"], found["missing_candidates"]), ("unknown", []))
        tried = "idx: 1, sbp: (S(0), S(2)), placement: hierarchy: (4,2), device: cuda\n"
        self.finding("".join([*lines[:2], tried, *lines[2:5], *lines[25:]]), status=0)
        self.assertIn("misread", str(self.finding("".join(lines[:5] + lines[7:]))["notes"]))

    def test_a_marker_that_is_cut_off_is_said(self):
        found = self.finding(UPDATE.rsplit(" [", 1)[0])
        self.assertEqual(found["cause"], self.finding(UPDATE)["cause"])
        self.assertIn("cut short", str(found["notes"]))

    def test_a_long_log_takes_no_more_memory_than_a_short_one(self):
        if b"libasan" in (BIN / "sbp").read_bytes():
            self.skipTest("the sanitizer reserves address space")
        chunk = ("step 1 loss 2.5\n" * 50000 + debug_print() * 100).encode()
        with subprocess.Popen(
            [BIN / "sbp", "diagnose", "-", "--json"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (32 << 20, 32 << 20)),
        ) as process:
            for _ in range(100):
                process.stdin.write(chunk)
            answer = json.loads(process.communicate()[0])
        self.assertEqual(answer["findings"][0]["count"], 10000)

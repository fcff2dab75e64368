"""Files that released versions wrote. They never change; a new version of a format adds one."""

import json
import re
import unittest

from tests.support.command import BIN, ROOT, RUN, CommandTest

STORED = ROOT / "tests/data/stored"
LOSSES = [6.42246, 6.30535, 6.34685, 6.25990, 6.15056, 5.96991]
runs = unittest.skipUnless((BIN / "train_t5").exists(), "this build only plans")


def keys_of(schema, prefix=""):
    for choice in schema.get("anyOf", ()):
        yield from keys_of(choice, prefix)
    for name, inner in schema.get("properties", {}).items():
        yield prefix + name
        yield from keys_of(inner, f"{prefix}{name}.")


class Released(CommandTest):
    def names(self):
        for command in re.findall(r"^  (\w+) ", self.sbp("--help").stdout, re.MULTILINE):
            for flag in re.findall(r"^  (-\S+)", self.sbp(command, "--help").stdout, re.MULTILINE):
                yield f"sbp {command} {flag}"
        yield from keys_of(json.loads((ROOT / "configs/config.schema.json").read_text()))
        for header in (ROOT / "include/sbp").glob("*.h"):
            for declaration in re.findall(r"^SBP_API ([^;]*)", header.read_text(), re.MULTILINE):
                yield re.sub(r" ?\b(?!void\b)\w+(?=[,)])", "", " ".join(declaration.split()))

    def test_no_function_flag_or_key_is_gone(self):
        released = (STORED / "names.txt").read_text().splitlines()
        self.assertEqual(set(released) - set(self.names()), set())


class Stored(CommandTest):
    def check_losses(self, expected, *flags, **options):
        lines = self.sbp("train", RUN, "--metrics=-", *flags, **options).stdout.splitlines()
        for line, loss in zip(lines, expected, strict=True):
            self.assertAlmostEqual(json.loads(line)["loss"], loss, delta=1e-4)

    def test_plans_are_compared_and_exported(self):
        for path in (STORED / "plan-1.json", STORED / "graph-plan-1.json"):
            exported = self.json("export", path, "--to", "torch")
            stored = json.loads(path.read_text())["parameters"]
            self.assertEqual(exported["parameters"].keys(), stored.keys())
            self.assertEqual(self.json("diff", path, path)["changes"], [])

    @runs
    def test_a_plan_trains(self):
        self.check_losses(LOSSES, "--plan", STORED / "plan-1.json", ranks=4)

    @runs
    def test_a_checkpoint_resumes_with_its_optimizer_and_its_place_in_the_data(self):
        self.check_losses(LOSSES[3:], "--resume", STORED / "checkpoint-1", ranks=2)

    @runs
    def test_a_checkpoint_with_checksums_resumes_without_a_warning(self):
        flags = "--resume", STORED / "checkpoint-2"
        self.check_losses(LOSSES[3:], *flags, ranks=2)
        self.assertNotIn("warning", self.sbp("train", RUN, *flags).stderr)

    def test_a_cluster_file_means_what_it_says(self):
        model = ROOT / "tests/fuzz/model.yaml"
        plan = self.json("plan", model, "--set", f"cluster.from={STORED / 'cluster-1.yaml'}")
        self.assertEqual(plan["cluster"]["devices_per_node"], 2)
        self.assertEqual(plan["limit_bytes"], 12051 << 20)

import json
import os
import random
import re
import shlex
import subprocess

from tests.support.command import BIN, MT5, CommandTest

SEEDS = int(os.environ.get("SBP_TEST_SEEDS", "20"))
PHRASE = "can't find available sbp signature"
SMALL = """model: {model_type: mt5, vocab_size: 64, d_model: 32, d_kv: 8, d_ff: 64,
  num_heads: 6, num_layers: 1}
train: {global_batch: 8, sequence_length: 16}
cluster: {device: a100-80gb}
parallel:
  mesh: 2x2
"""
# Each is a conflict: pins, and the globs that may not move.
PLANTS = [
    ({"*.wi_0": "P,B"}, ["*.wi_0"]),
    ({"*.q.heads": "S2,S2"}, []),
    ({"*.act": "B,P"}, []),
    ({"*.wo.weight": "B,S0", "*.wo": "B,P"}, ["*.wo.weight"]),
    ({"*.k": "S0,B", "*.k.heads": "B,S0"}, ["*.k"]),
    ({"*.v.heads": "S0,B", "*.merge": "B,S0"}, ["*.v.heads", "*.attention"]),
    ({"*.layer_norm.weight": "S0,B"}, ["*.layer_norm.weight"]),
]
PINNED = ["*.o.weight", "*.q.weight", "shared.weight", "lm_head", "*.residual", "*.gate", "*.o"]
FIXED = ["*.gate", "*.residual", "*.o.weight", "lm_head", "*.dropout", "*.q"]


def config_of(rules):
    """Each rule has a line of its own, and None leaves it empty."""
    pins = [r for r in rules if r and r[0] == "pin"]
    lines = [f"  strategy: {r[1]}" for r in rules if r and r[0] == "strategy"]
    lines += ["  pins:", *(f'    "{glob}": "{layout}"' for _, glob, layout in pins)]
    lines += ["  no_reshard:", *(f'    - "{r[1]}"' for r in rules if r and r[0] == "fixed")]
    return SMALL + "\n".join(lines) + "\n"


def rule_at(line):
    words = re.findall(r'"([^"]*)"', line)
    if "strategy" in line:
        return ("strategy", line.split()[-1])
    return ("pin", *words) if len(words) == 2 else ("fixed", *words) if words else None


class Conflicts(CommandTest):
    def plans(self, rules):
        done = subprocess.run(
            [BIN / "sbp", "plan", "-"], input=config_of(rules).encode(), capture_output=True
        )
        self.assertIn(done.returncode, (0, 1), done.stderr)
        return done.returncode == 0

    def check_fixes(self, finding, *command):
        self.assertTrue(finding["fixes"])
        for text, fix in zip(finding["fixes"], finding["fix_details"], strict=True):
            plan = self.json(*command, *fix["flags"])
            self.assertEqual(plan["step_seconds"], fix["step_seconds"], text)
            self.assertEqual(shlex.split(text.split(": ", 1)[1]), fix["flags"])

    def test_planted_conflicts_are_minimal_and_every_fix_plans(self):
        sizes = set()
        for seed in range(SEEDS):
            draw = random.Random(seed)
            rules = [("strategy", "megatron")] if draw.random() < 0.25 else []
            for glob in draw.sample(PINNED, 3):
                rules.append(("pin", glob, ",".join(draw.choices(["B", "S0", "S1"], k=2))))
            rules += [("fixed", glob) for glob in draw.sample(FIXED, 2)]
            for pins, fixed in draw.sample(PLANTS, draw.choice([1, 1, 2])):
                rules += [("pin", *pin) for pin in pins.items()] + [("fixed", g) for g in fixed]
            draw.shuffle(rules)
            text = config_of(rules)
            (self.folder / "c.yaml").write_text(text)
            for finding in self.json("plan", "c.yaml", status=1)["findings"]:
                with self.subTest(seed=seed, cause=finding["cause"]):
                    lines = [text.splitlines()[c["line"] - 1] for c in finding["conflict"]]
                    blamed = [rule for line in lines if (rule := rule_at(line))]
                    sizes.add(len(blamed))
                    self.assertIn(f"{PHRASE} for {finding['op']}:", finding["cause"])
                    self.assertFalse(self.plans(blamed))
                    for rule in blamed:
                        self.assertTrue(self.plans([r for r in blamed if r != rule]), rule)
                    self.check_fixes(finding, "plan", "c.yaml")
                    times = [fix["step_seconds"] for fix in finding["fix_details"]]
                    self.assertEqual(times, sorted(times))
        self.assertTrue(SEEDS < 20 or sizes >= {1, 2, 3, 4})

    def test_the_text_names_the_op_the_lines_and_the_axis(self):
        rules = [("pin", "lm_head", "B,B"), ("pin", "*.wi_0", "P,B"), ("fixed", "*.wi_0")]
        (self.folder / "c.yaml").write_text(config_of(rules))
        done = self.sbp("plan", "c.yaml", status=1)
        self.assertEqual(done.stdout, "")
        self.assertIn(f"{PHRASE} for encoder.block.0.layer.1.DenseReluDense.act", done.stderr)
        self.assertEqual(re.findall(r"c.yaml:(\d+)", done.stderr), ["9", "11"])
        self.assertIn("wi_0 is P on mesh axis 0", done.stderr)
        self.assertRegex(done.stderr, r"for a step of .* [mu]s\n +--pin '\*.wi_0=auto'")

    def test_heads_that_do_not_divide_blame_the_shapes(self):
        command = ("plan", MT5, "--set=parallel={mesh: 1x8, strategy: megatron}")
        (finding,) = self.json(*command, status=1)["findings"]
        keys = [c["setting"].split(":")[0] for c in finding["conflict"]]
        self.assertEqual(keys, ["parallel.strategy", "parallel.mesh", "model.num_heads"])
        self.assertIn("parallel.mesh=4x2", finding["fixes"][1])
        self.check_fixes(finding, *command)

    def test_another_mesh_suits_the_pins(self):
        (self.folder / "c.yaml").write_text(SMALL)
        for mesh, pin, other in (("1x2x4", "B,B,B", "2x2x2"), ("4", "B", "2x2")):
            command = ("plan", "c.yaml", f"--set=parallel={{mesh: {mesh}, strategy: megatron}}")
            command += (f"--pin=lm_head.weight={pin}",)
            (finding,) = self.json(*command, status=1)["findings"]
            self.assertIn(f"parallel.mesh={other}", " ".join(finding["fixes"]))
            self.check_fixes(finding, *command)

    def test_too_little_memory_blames_only_what_takes_it(self):
        (self.folder / "c.yaml").write_text(SMALL.replace("vocab_size: 64", "vocab_size: 400000"))
        for settings, blamed in (
            (
                "parallel.zero=0 parallel.strategy=data cluster.memory=1300MiB",
                {"parallel.zero", "parallel.strategy", "cluster.memory"},
            ),
            ("cluster.memory=1050MiB", {"cluster.memory"}),
            ("cluster.memory=1GiB cluster.reserved=2GiB", {"cluster.memory", "cluster.reserved"}),
        ):
            flags = [f"--set={s}" for s in settings.split()]
            command = (
                "plan",
                "c.yaml",
                "--pin=*.q.weight=B,B",
                "--set=cluster.reserved=1GiB",
                *flags,
            )
            (finding,) = self.json(*command, status=1)["findings"]
            keys = {c["setting"].split(":")[0] for c in finding["conflict"]}
            self.assertEqual(keys, blamed | {"cluster.reserved"})
            self.assertIn("cluster.memory=", json.dumps(finding["fixes"]))
            self.check_fixes(finding, *command)

    def test_a_fix_also_ends_the_lack_of_memory_behind_a_conflict(self):
        (self.folder / "c.yaml").write_text(config_of([("pin", "*.act", "B,P")]))
        command = ("plan", "c.yaml", "--set=cluster.reserved=0", "--set=cluster.memory=10KiB")
        (finding,) = self.json(*command, status=1)["findings"]
        self.assertIn("cluster.memory=", finding["fixes"][0])
        self.check_fixes(finding, *command)

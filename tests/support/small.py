import json

from tests.support.command import CommandTest

DENSE = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 4,
    "vocab_size": 4096,
}
EXPERTS = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


class SmallModelTest(CommandTest):
    """Plans `model` on a node of 8 H100s, with dotted keys over that."""

    model = DENSE

    def run_plan(self, keys, *flags, **options):
        config = {
            "model": self.model,
            "train": {"global_batch": 16, "sequence_length": 2048},
            "cluster": {"device": "h100", "nodes": 1, "devices_per_node": 8},
        }
        sets = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
        return self.sbp("plan", "-", *sets, *flags, input=json.dumps(config), **options)

    def plan(self, keys):
        return json.loads(self.run_plan(keys, "--json").stdout)

    def refusal(self, keys, status=2):
        """As one line, wherever it was wrapped."""
        return " ".join(self.run_plan(keys, status=status).stderr.split())


def degrees(**given):
    """The keys of a scheme in one stage. Tensor and context parallelism are 1 unless given."""
    return {f"parallel.{key}": n for key, n in ({"tp": 1, "cp": 1, "stages": 1} | given).items()}


def collectives(plan, ending=""):
    return {
        step["collective"]
        for reshard in plan["reshards"]
        if reshard["tensor"].endswith(ending)
        for step in reshard["steps"]
    }


def op_seconds(plan, kind):
    return sum(op["seconds"] for op in plan["ops"] if op["type"] == kind)

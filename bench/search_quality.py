#!/usr/bin/env python3
"""Check the search on seeded, awkward clusters and models.

Each case is planned freely, and then with one restriction at a time, with less memory, with slower
links, and on fewer nodes. It fails if one of those is more than 1% faster (for fewer nodes, than
the cluster that the plan names), if one has a plan where the free search has none, or if any
plan for the same nodes beats the free search's bound.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from planning import Settings, try_plan

TOLERANCE = 1.01
T5 = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def decoder(family: str, width: int, units: int, heads: int, shared: int, **more: int) -> Settings:
    sizes = {"hidden_size": width, "intermediate_size": units, "num_attention_heads": heads}
    return {"model_type": family, **sizes, "num_key_value_heads": shared, **more}


# Each with its usual number of layers, and the lengths to draw from.
MODELS: dict[str, tuple[Settings, int, tuple[int, ...]]] = {
    "flan-t5-base": ({**T5, "d_model": 768, "d_ff": 2048, "num_heads": 12}, 12, (512,)),
    "mt5-xl": (
        {**T5, "d_model": 2048, "d_ff": 5120, "num_heads": 32, "vocab_size": 250112},
        24,
        (512,),
    ),
    "t5-xxl": ({**T5, "d_model": 4096, "d_ff": 10240, "num_heads": 64}, 24, (512,)),
    "bert": ({"model_type": "bert"}, 12, (128, 512)),
    "gpt2": ({"model_type": "gpt2"}, 12, (1024,)),
    "llama-1b": (decoder("llama", 2048, 8192, 32, 8, vocab_size=128256), 16, (2048, 8192)),
    "llama-8b": (decoder("llama", 4096, 14336, 32, 8, vocab_size=128256), 32, (2048, 8192)),
    "qwen2-7b": (decoder("qwen2", 3584, 18944, 28, 4, vocab_size=152064), 28, (4096,)),
    "gemma2-2b": ({"model_type": "gemma2"}, 26, (2048,)),
    "qwen3-moe": (decoder("qwen3_moe", 2048, 6144, 32, 4, num_experts=64), 12, (2048,)),
    "mixtral": (decoder("mixtral", 2048, 7168, 16, 8), 16, (4096,)),
}
DEVICES = {"h100": 79.1, "a100-40gb": 39.4, "a100-80gb": 79.1, "l40s": 44.3, "rtx3080ti": 11.6}
TARGETS = ("sbp",) * 4 + ("megatron", "torchtitan", "transformers", "deepspeed")
OTHER_CHANGES = 10  # that are drawn for a case, besides the smaller clusters
SMALLER_CLUSTERS = 3


@dataclass
class Case:
    seed: int
    model: str
    config: Settings
    plan: Settings | None = None
    seconds: float = 0
    steps: dict[str, float] = field(default_factory=dict)  # by flags, of those that have a plan


def draw_config(draw: random.Random, name: str) -> Settings:
    model, layers, lengths = MODELS[name]
    layers = draw.choice((layers, layers, draw.randint(2, 7)))
    is_t5 = model["model_type"] == "t5"
    depth = "num_layers" if is_t5 else "n_layer" if name == "gpt2" else "num_hidden_layers"
    device = draw.choice(list(DEVICES))
    memory = DEVICES[device] * draw.choice((1, 1, 0.5, 0.25))
    return {
        "model": {**model, depth: layers},
        "train": {
            "global_batch": draw.choice((7, 13, 31, 61, 24, 48, 64, 96, 256, 360, 512)),
            "sequence_length": draw.choice(lengths),
        },
        "cluster": {
            "device": device,
            "nodes": draw.choice((1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12, 24)),
            "devices_per_node": draw.choice((2, 4, 8, 8)),
            "network": f"{draw.choice((10, 25, 100, 400, 1600))}Gb/s",
            "memory": f"{memory:.2f}GiB",
            "reserved": "1GiB",
        },
        "parallel": {"target": draw.choice(TARGETS)},
    }


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def draw_mesh(draw: random.Random, devices: int, axes: int) -> str:
    sizes = [devices]
    while len(sizes) < axes and len(inner := divisors(sizes[0])[1:-1]) > 0:
        size = draw.choice(inner)
        sizes[:1] = [sizes[0] // size, size]
    return "x".join(map(str, sizes))


def draw_changes(draw: random.Random, config: Settings) -> list[str]:
    cluster = config["cluster"]
    nodes, per_node = cluster["nodes"], cluster["devices_per_node"]
    devices = nodes * per_node
    stages = [d for d in divisors(devices) if d <= 8]
    memory, network = float(cluster["memory"][:-3]), float(cluster["network"][:-4])
    changes = {
        "parallel.stages=1",
        f"parallel.stages={draw.choice(stages)}",
        f"parallel.mesh={nodes}x{per_node}",
        f"parallel.mesh={draw_mesh(draw, devices, 2)}",
        f"parallel.mesh={draw_mesh(draw, devices, 3)}",
        f"parallel.mesh={draw_mesh(draw, devices // draw.choice(stages), 2)}",
        "parallel.interleave=1",
        f"parallel.zero={draw.randint(0, 3)}",
        f"parallel.recompute={draw.choice(('none', 'selective', 'full'))}",
        f"parallel.strategy={draw.choice(('data', 'fsdp', 'megatron'))}",
        f"parallel.tp={draw.choice(divisors(per_node))}",
        f"train.accumulation={draw.choice(divisors(config['train']['global_batch'])[:6])}",
        f"cluster.memory={memory * draw.uniform(0.85, 0.98):.2f}GiB",
        f"cluster.memory={memory * draw.uniform(0.3, 0.85):.2f}GiB",
        f"cluster.network={network / 2}Gb/s",
    }
    fewer = draw.sample(range(1, nodes), min(nodes - 1, SMALLER_CLUSTERS))
    return draw.sample(sorted(changes), min(len(changes), OTHER_CHANGES)) + [
        f"cluster.nodes={count}" for count in fewer
    ]


def plan_or_none(config: Settings, *changes: str) -> Settings | None:
    """A change may mean nothing for the model or the target, which is bad input."""
    try:
        return try_plan(config, *(f"--set={change}" for change in changes))
    except RuntimeError as failure:
        if "sbp: " not in str(failure):
            raise
        return None


def draw_case(seed: int) -> Case:
    """One that has a plan, or in one draw of eight whatever comes."""
    draw = random.Random(seed)
    while True:
        name = draw.choice(list(MODELS))
        case = Case(seed, name, draw_config(draw, name))
        quick = plan_or_none(case.config, "search={effort: 0.01, fewer_nodes: false}")
        if draw.randrange(8) == 0 or quick:
            return case


def run_case(seed: int, kept: Path | None) -> Case:
    file = kept / f"{seed}.json" if kept else None
    if file and file.exists():
        case = Case(**json.loads(file.read_text()))
    else:
        case = draw_case(seed)
        for change in draw_changes(random.Random(seed), case.config):
            if plan := plan_or_none(case.config, change, "search.fewer_nodes=false"):
                case.steps[change] = plan["step_seconds"]
    if file:
        file.write_text(json.dumps(vars(case)))
    start = time.perf_counter()
    case.plan = plan_or_none(case.config)
    case.seconds = time.perf_counter() - start
    return case


def faults_of(case: Case) -> Iterator[str]:
    plan = case.plan
    for change, step in case.steps.items():
        is_smaller = change.startswith("cluster.nodes")
        if not plan:
            if not is_smaller:
                yield f"no plan, and {step:.4g} s with {change}"
            continue
        named = plan["fewer_nodes"] if is_smaller else None
        own = (named or plan)["step_seconds"]
        if own > step * TOLERANCE:
            yield f"{own / step - 1:.1%} slower than with {change}"
        if not is_smaller and step < plan["search_bound_seconds"]:
            yield f"the bound is {plan['search_bound_seconds'] / step - 1:.2%} above {change}"


def describe(case: Case) -> str:
    cluster = case.config["cluster"]
    return (
        f"seed {case.seed}: {case.model} for {case.config['parallel']['target']}, "
        f"batch {case.config['train']['global_batch']}, {cluster['nodes']} x "
        f"{cluster['devices_per_node']} {cluster['device']} of {cluster['memory']}, "
        f"{cluster['network']}"
    )


def summarise(cases: list[Case]) -> None:
    plans = [case.plan for case in cases if case.plan]
    gaps = sorted(plan["step_seconds"] / plan["search_bound_seconds"] - 1 for plan in plans)
    seconds = sorted(case.seconds for case in cases)
    failed = sum(any(faults_of(case)) for case in cases)
    print(f"{len(cases)} cases, {len(plans)} with a plan, {failed} with a fault")
    print(f"{sum(len(case.steps) for case in cases)} other plans were compared")
    print(f"{sum(bool(plan['fewer_nodes']) for plan in plans)} name a smaller cluster")
    if gaps:
        print(f"gap: median {statistics.median(gaps):.1%}, most {gaps[-1]:.0%}")
    slowest = max(cases, key=lambda case: case.seconds)
    print(f"seconds: median {statistics.median(seconds):.2f}, most {seconds[-1]:.2f}", end="")
    print(f" (seed {slowest.seed}); nine in ten under {seconds[len(seconds) * 9 // 10]:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="by default, 0 to 199")
    parser.add_argument("--jobs", type=int, default=1, help="cases at once; more spoil the times")
    parser.add_argument("--keep", type=Path, help="a folder for the cases and their other plans")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    cases = []
    with ThreadPoolExecutor(args.jobs) as pool:
        for case in pool.map(lambda seed: run_case(seed, args.keep), args.seeds or range(200)):
            cases.append(case)
            if faults := list(faults_of(case)):
                print(describe(case), *faults, sep="\n    ", flush=True)
    summarise(cases)
    return any(any(faults_of(case)) for case in cases)


if __name__ == "__main__":
    sys.exit(main())

#!/usr/bin/env python3
"""Times the jobs that sbp exports for transformers on one GPU, and sets them beside their plans.

    bench/pytorch_vs_plan.py export FOLDER [CASE...]    needs sbp; writes a folder for each case
    bench/pytorch_vs_plan.py measure FOLDER [CASE...]   needs the GPU, transformers and peft
    bench/pytorch_vs_plan.py compare FOLDER [CASE...]   needs sbp; plans again, and prints a table

So the folder can travel between two machines. Each job trains fresh weights on random ids, in a
process of its own. `measure --profile` also leaves a step's trace.json, for Perfetto, and its
memory.pickle, for PyTorch's memory_viz. After the timed steps the allocator is held to each of
SLACKS: "Ran in" is the smallest process that trained, and "Limited" a step's time under each.
"""

import argparse
import dataclasses
import itertools
import json
import os
import runpy
import statistics
import subprocess
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from planning import SBP, Settings, plan

WARM_STEPS, TIMED_STEPS = 3, 7
SLACKS = 0.16, 0.07, 0.03  # the limits of the allocator, over the peak of the tensors
AHEAD = 10  # jobs that import and draw their weights while another has the GPU
# What torchrun tells its only rank.
ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
ALONE |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@dataclasses.dataclass
class Case:
    model: Settings
    batch: int
    length: int
    recompute: str = "none"
    train: Settings = dataclasses.field(default_factory=dict)
    is_blind: bool = False  # no cost or constant may be chosen with its measurement in view


def sized(family: str, *sizes: int, **more: Any) -> Settings:
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    return {"model_type": family, **dict(zip(keys, sizes, strict=True)), **more}


def decoder(
    family: str, *sizes: int, groups: int, ids: int, tied: bool = True, **more: Any
) -> Settings:
    keys = {"num_key_value_heads": groups, "vocab_size": ids, "tie_word_embeddings": tied}
    return sized(family, *sizes, max_position_embeddings=8192, **keys, **more)


T5 = {"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
T5 |= {"decoder_start_token_id": 0}
LLAMA_1B = decoder("llama", 16, 2048, 8192, 32, groups=8, ids=128256)
LLAMA_8B = decoder("llama", 32, 4096, 14336, 32, groups=8, ids=128256, tied=False)
QWEN3 = decoder("qwen3", 28, 1024, 3072, 16, groups=8, ids=151936, head_dim=128)
EXPERTS = decoder("qwen3_moe", 6, 2048, 6144, 32, groups=4, ids=151936, head_dim=128)
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
GEMMA3 = decoder("gemma3_text", 26, 1152, 6912, 4, groups=1, ids=262144, head_dim=256)
GEMMA3 |= {"sliding_window": 512}
QWEN2 = decoder("qwen2", 28, 1536, 8960, 12, groups=2, ids=151936)
SMOLLM2 = decoder("llama", 32, 960, 2560, 15, groups=5, ids=49152)
ROBERTA = sized("roberta", 24, 1024, 4096, 16, max_position_embeddings=514, type_vocab_size=1)
LORA = {"lora": {"rank": 16}}
CASES = {
    "gpt2": Case({"model_type": "gpt2"}, 16, 1024),
    "bert-base": Case({"model_type": "bert"}, 64, 512),
    "t5-base": Case(T5, 32, 512, train={"target_length": 114}),
    "qwen3-0.6b": Case(QWEN3, 4, 2048),
    "llama-1b": Case(LLAMA_1B, 4, 2048),
    "llama-1b-recomputed": Case(LLAMA_1B, 4, 2048, "full"),
    "llama-1b-lora": Case(LLAMA_1B, 4, 2048, train=LORA),
    "qwen3-moe-1.3b": Case(EXPERTS, 4, 2048),
    "llama-8b-4-layers": Case(LLAMA_8B | {"num_hidden_layers": 4}, 1, 8192),
    "gemma3-1b": Case(GEMMA3, 4, 2048),
    "roberta-large": Case(ROBERTA, 32, 512, is_blind=True),
    "smollm2-360m": Case(SMOLLM2, 16, 2048, train={"accumulation": 2}, is_blind=True),
    "qwen2.5-1.5b-lora": Case(QWEN2, 2, 4096, "full", train=LORA, is_blind=True),
}


def plan_of(case: Case, device: str) -> Settings:
    train = {"global_batch": case.batch, "sequence_length": case.length, "accumulation": 1}
    return plan(
        {
            "model": case.model,
            "cluster": {"device": device, "nodes": 1, "devices_per_node": 1},
            "train": train | case.train,
            "parallel": {"target": "transformers", "recompute": case.recompute},
        }
    )


def export(folder: Path, case: Case, device: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case.model))
    (folder / "plan.json").write_text(json.dumps(plan_of(case, device)))
    command = [str(SBP.resolve()), "export", "plan.json", "--to", "transformers", "-o", "job.py"]
    subprocess.run(command, cwd=folder, check=True)


class Watch:
    """Works between the Trainer's steps. It waits for the GPU only after the timed ones."""

    def __init__(self, folder: Path, profiles: bool) -> None:
        self.folder = folder
        self.found: Settings = {}
        self.steps = itertools.chain(self.time(), self.profile() if profiles else (), self.limit())

    def on_step_begin(self, _args: Any, _state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = next(self.steps, "ended") == "ended"

    def record(self, **figures: Any) -> None:
        self.found |= figures
        (self.folder / "measured.json").write_text(json.dumps(self.found))

    def timed(self, steps: int) -> Generator[None, None, list[float]]:
        import torch

        marks = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
        for mark in marks[:-1]:
            mark.record()
            yield
        marks[-1].record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]

    def time(self) -> Iterator[None]:
        import torch
        import transformers

        seconds = yield from self.timed(WARM_STEPS + TIMED_STEPS)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        self.record(
            gpu=torch.cuda.get_device_name(),
            torch=torch.__version__,
            transformers=transformers.__version__,
            seconds=seconds[WARM_STEPS:],
            allocated_bytes=torch.cuda.max_memory_allocated(),
            reserved_bytes=torch.cuda.max_memory_reserved(),
            outside_bytes=total_bytes - free_bytes - torch.cuda.memory_reserved(),
        )

    def profile(self) -> Iterator[None]:
        import torch

        torch.cuda.memory._record_memory_history(stacks="python")
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(self.folder / "trace.json"))
        torch.cuda.memory._dump_snapshot(str(self.folder / "memory.pickle"))
        torch.cuda.memory._record_memory_history(None)

    def limit(self) -> Iterator[None]:
        """What is reserved on a roomy card is more than is needed, since the allocator gives its
        cache back only when it runs out. So it is held to less and less, until the job fails."""
        import torch

        limited: list[Settings] = []
        for slack in SLACKS:
            limit_bytes = int(self.found["allocated_bytes"] * (1 + slack))
            if torch.cuda.memory_reserved() > limit_bytes:
                torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
            seconds = yield from self.timed(2)
            limited.append({"limit_bytes": limit_bytes, "seconds": seconds[-1]})
            self.record(limited=limited)


def train(folder: Path, profiles: bool) -> None:
    """Runs the job's main(). Its model is built first, and the GPU left alone until stdin ends."""
    job = runpy.run_path(str(folder / "job.py"))
    import torch
    import transformers

    transformers.set_seed(0)
    model = job["load_model"](str(folder), from_scratch=True)
    job["main"].__globals__["load_model"] = lambda *_: model
    watch = Watch(folder, profiles)
    hooks = {"on_step_begin": staticmethod(watch.on_step_begin)}
    transformers.trainer.DEFAULT_CALLBACKS.append(
        type("Watch", (transformers.TrainerCallback,), hooks)
    )
    sys.argv = ["job.py", f"--model={folder}", f"--output_dir={folder}", "--save_strategy=no"]
    sys.argv += ["--max_steps=100", "--disable_tqdm=true"]
    sys.stdin.read()
    try:
        job["main"]()
    except torch.OutOfMemoryError:
        if not watch.found:  # and so before any limit
            raise


def measure(folders: list[Path], profiles: bool) -> None:
    def start(folder: Path) -> subprocess.Popen[bytes]:
        (folder / "measured.json").unlink(missing_ok=True)
        command = [sys.executable, __file__, "train", str(folder.parent), folder.name]
        with (folder / "job.log").open("w") as log:
            return subprocess.Popen(
                command + ["--profile"] * profiles,
                env=os.environ | ALONE,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    jobs: list[subprocess.Popen[bytes]] = []
    try:
        for index, folder in enumerate(folders):
            jobs += map(start, folders[len(jobs) : index + 1 + AHEAD])
            jobs[index].communicate()
            outcome = f"failed; see {folder / 'job.log'}" if jobs[index].returncode else "done"
            print(f"{folder.name}: {outcome}", flush=True)
    finally:
        for job in jobs:
            job.kill()
    if any(job.returncode for job in jobs):
        raise SystemExit(1)


def compare(folder: Path, case: Case, device: str) -> str:
    name = f"{folder.name}{', blind' * case.is_blind} | {case.batch} x {case.length}"
    if not (folder / "measured.json").exists():
        return f"| {name} | not measured |"
    run, found = json.loads((folder / "measured.json").read_text()), plan_of(case, device)
    planned, seconds = found["step_seconds"], statistics.median(run["seconds"])
    peak, allocated = found["peak_bytes"], run["allocated_bytes"]
    process = run["reserved_bytes"] + run["outside_bytes"]
    cells = [name, f"{planned * 1e3:.0f}", f"{seconds * 1e3:.0f}", f"{planned / seconds - 1:+.0%}"]
    cells += [f"{peak / 2**30:.1f}", f"{allocated / 2**30:.1f}", f"{peak / allocated - 1:+.1%}"]
    limited = {step["limit_bytes"] + run["outside_bytes"]: step for step in run.get("limited", [])}
    sizes = run["reserved_bytes"], process, min([process, *limited]), found["needed_bytes"]
    cells += [f"{size / 2**30:.1f}" for size in sizes]
    cells += [", ".join(f"{step['seconds'] * 1e3:.0f}" for step in limited.values())]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["export", "measure", "compare", "train"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--device", default="h100", help="the preset to plan for")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    folders = [args.folder / name for name in args.cases]
    if args.action == "train":  # one of measure's processes
        train(folders[0], args.profile)
    elif args.action == "measure":
        if missing := [folder for folder in folders if not (folder / "job.py").exists()]:
            parser.error(f"{missing[0]} has no job.py; run export first")
        measure(folders, args.profile)
    elif unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; there are {', '.join(CASES)}")
    elif args.action == "export":
        for folder in folders:
            export(folder, CASES[folder.name], args.device)
    else:
        print("| Case | Batch | Plan, ms | Measured | Error | `peak_bytes`, GiB ", end="")
        print("| Allocated | Error | Reserved | Process | Ran in | `needed_bytes` ", end="")
        print("| Limited, ms |\n" + "|---" * 13 + "|")
        for folder in folders:
            print(compare(folder, CASES[folder.name], args.device))


if __name__ == "__main__":
    main()

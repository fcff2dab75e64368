#!/usr/bin/env python3
"""Times the jobs that sbp exports for transformers on one GPU, and sets them beside their plans.

    bench/pytorch_vs_plan.py export FOLDER [CASE...]    needs sbp; writes a folder for each case
    bench/pytorch_vs_plan.py measure FOLDER [CASE...]   needs the GPU, transformers and peft
    bench/pytorch_vs_plan.py compare FOLDER [CASE...]   needs sbp; plans again, and prints a table

So the folder can travel between two machines. Each job trains fresh weights on random ids, in a
process of its own. `measure --profile` also leaves a step's trace.json, for Perfetto, and its
memory.pickle, for PyTorch's memory_viz.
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
from pathlib import Path
from typing import Any

from planning import SBP, Settings, plan

WARM_STEPS, TIMED_STEPS = 3, 7
AHEAD = 5  # jobs that import and draw their weights while another has the GPU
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


def sized(family: str, layers: int, width: int, units: int, heads: int, **more: Any) -> Settings:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": units}
    return {"model_type": family, "num_attention_heads": heads} | sizes | more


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
    """Measures between the Trainer's steps, and waits for the GPU only after the timed ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ends: list[Any] = []
        self.profiler: Any = None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        import torch

        self.ends.append(torch.cuda.Event(enable_timing=True))
        self.ends[-1].record()
        extra = len(self.ends) - WARM_STEPS - TIMED_STEPS
        if extra == 0:
            self.write()
        elif extra == 1:
            torch.cuda.memory._record_memory_history(stacks="python")
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()
        elif extra == 2:
            self.profiler.stop()
            self.profiler.export_chrome_trace(str(self.folder / "trace.json"))
            torch.cuda.memory._dump_snapshot(str(self.folder / "memory.pickle"))

    def write(self) -> None:
        import torch
        import transformers

        torch.cuda.synchronize()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        timed = itertools.pairwise(self.ends[WARM_STEPS - 1 :])
        found = {
            "gpu": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "seconds": [start.elapsed_time(end) / 1e3 for start, end in timed],
            "allocated_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
            "outside_bytes": total_bytes - free_bytes - torch.cuda.memory_reserved(),
        }
        (self.folder / "measured.json").write_text(json.dumps(found))


def train(folder: Path, profiles: bool) -> None:
    """Runs the job's main(). Its model is built first, and the GPU left alone until stdin ends."""
    job = runpy.run_path(str(folder / "job.py"))
    import transformers

    transformers.set_seed(0)
    model = job["load_model"](str(folder), from_scratch=True)
    job["main"].__globals__["load_model"] = lambda *_: model
    hooks = {"on_step_end": staticmethod(Watch(folder).on_step_end)}
    transformers.trainer.DEFAULT_CALLBACKS.append(
        type("Watch", (transformers.TrainerCallback,), hooks)
    )
    sys.argv = ["job.py", f"--model={folder}", f"--output_dir={folder}", "--save_strategy=no"]
    sys.argv += [f"--max_steps={WARM_STEPS + TIMED_STEPS + 2 * profiles}", "--disable_tqdm=true"]
    sys.stdin.read()
    job["main"]()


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
    cells += [f"{n / 2**30:.1f}" for n in (run["reserved_bytes"], process, found["needed_bytes"])]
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
        print("| Allocated | Error | Reserved | Process | `needed_bytes` |\n" + "|---" * 11 + "|")
        for folder in folders:
            print(compare(folder, CASES[folder.name], args.device))


if __name__ == "__main__":
    main()

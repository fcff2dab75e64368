"""Time DTensor.redistribute for bench/reshard.py, which starts this under torchrun.

The arguments are the sides of square matrices. It prints the median seconds as JSON.
"""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

KINDS: dict[str, tuple[Placement, Placement]] = {
    "S->B": (Shard(0), Replicate()),
    "P->B": (Partial(), Replicate()),
    "P->S": (Partial(), Shard(0)),
    "S->S": (Shard(0), Shard(1)),
}


def measure(tensor: DTensor, target: Placement, runs: int) -> float:
    seconds = torch.zeros(runs, dtype=torch.float64)
    for run in range(runs):
        dist.barrier()
        start = time.perf_counter()
        tensor.redistribute(placements=[target]).to_local()[0, 0].item()  # reading it waits for it
        seconds[run] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds.median())


def main() -> None:
    mesh = init_device_mesh("cpu", (2,))
    results = {}
    for side in map(int, sys.argv[1:]):
        for kind, (source, target) in KINDS.items():
            local = torch.ones(side // 2 if source.is_shard() else side, side)
            tensor = DTensor.from_local(local, mesh, [source])
            results[f"{kind} {side}"] = measure(tensor, target, 21 if side > 256 else 201)
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

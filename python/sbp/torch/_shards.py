"""DTensors, and functions that run on their local shards."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

Placements = Sequence[Placement]


def parse(layout: str) -> list[Placement]:
    """In a plan's words or DTensor's. A partial sum is summed at once, so it reads as a copy."""
    states = re.findall(r"S(?:hard)?\((\d)\)|[BPR]", layout)
    return [Shard(int(dim)) if dim else Replicate() for dim in states]


def split_dim(placement: Placement) -> int | None:
    return placement.dim if type(placement) is Shard else None


def evened(placements: Placements, shape: Sequence[int], mesh: DeviceMesh) -> list[Placement]:
    """Only the splits that are even, since many of DTensor's ops refuse or mishandle others."""
    left = list(shape)
    kept: list[Placement] = []
    for placement, size in zip(placements, mesh.shape, strict=True):
        dim = split_dim(placement)
        if dim is not None and dim < len(left) and left[dim] % size == 0:
            left[dim] //= size
            kept.append(placement)
        else:
            kept.append(Replicate())
    return kept


def whole(tensor: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor is the same on every rank."""
    if isinstance(tensor, DTensor):
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


def local(tensor: DTensor, placements: Placements, output: Placements) -> torch.Tensor:
    """This rank's operand of a function whose result will lie as `output`.

    Where ranks make different results from one copy, each has only a term of its gradient. Those
    of an activation stay terms, so that its consumers share one reduction.
    """
    if tensor.is_leaf or list(tensor.placements) != list(placements):
        tensor = tensor.redistribute(placements=placements)
    gradient = [
        Partial() if own.is_replicate() and not made.is_replicate() else own
        for own, made in zip(placements, output, strict=True)
    ]
    return tensor.to_local(grad_placements=gradient)


def joined(
    shard: torch.Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]
) -> DTensor:
    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(
        shard.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride
    )


def start_of(extent: int, dim: int, mesh: DeviceMesh, placements: Placements) -> int:
    """Where this rank's shard begins. DTensor cuts as torch.chunk does."""
    start = 0
    for axis, placement in enumerate(placements):
        if split_dim(placement) == dim:
            each = -(-extent // mesh.size(axis))
            skipped = min(extent, each * mesh.get_local_rank(axis))
            start, extent = start + skipped, min(each, extent - skipped)
    return start


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators of the host and the device, and puts them back afterwards."""
    is_host = device.type == "cpu"
    with torch.random.fork_rng([] if is_host else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not is_host:
            torch.get_device_module(device).manual_seed(seed)
        yield


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def seed_of_shard(mesh: DeviceMesh, placements: Placements) -> int:
    """Copies must drop the same elements, and different shards must not."""
    index = 0
    for axis, placement in enumerate(placements):
        index = index * mesh.size(axis) + (mesh.get_local_rank(axis) if placement.is_shard() else 0)
    return draw_seed() + index

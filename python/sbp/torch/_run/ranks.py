"""This rank's place in the mesh, its groups, and which part of a tensor each rank has."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._capture.prelude import Region

Layout = tuple[int, ...]  # on each axis a dimension, or one of these:
BROADCAST, PARTIAL, PARTIAL_MAX = -1, -2, -3
Coordinate = tuple[int, ...]


def parse(layout: str) -> Layout:
    states = re.findall(r"S\((\d)\)|([BP])", layout)
    return tuple(int(dim) if dim else {"B": BROADCAST, "P": PARTIAL}[own] for dim, own in states)


def placements_of(layout: Layout) -> list[Placement]:
    others = {BROADCAST: Replicate(), PARTIAL: Partial(), PARTIAL_MAX: Partial("max")}
    return [Shard(state) if state >= 0 else others[state] for state in layout]


def extents(region: Region) -> list[int]:
    return [end - start for start, end in region]


class Ranks:
    def __init__(self, ranks: torch.Tensor, device_type: str, mesh: DeviceMesh | None) -> None:
        """`ranks` is stages by the plan's mesh. All of them make each group, in one order."""
        self.sizes: tuple[int, ...] = tuple(ranks.shape[1:])
        self.stages = len(ranks)
        self.of_stage: list[list[int]] = ranks.flatten(1).tolist()
        self.all = [rank for stage in self.of_stage for rank in stage]
        self.coordinates = list(itertools.product(*map(range, self.sizes)))
        self.stage, self.index = divmod(self.all.index(dist.get_rank()), len(self.coordinates))
        self.coordinate = self.coordinates[self.index]
        self.device = torch.device(device_type)
        if device_type != "cpu":
            index = torch.get_device_module(device_type).current_device()
            self.device = torch.device(device_type, index)
        self.meshes = [mesh] if mesh else [DeviceMesh(device_type, own) for own in ranks]
        self.mesh = self.meshes[self.stage]
        self.world = self._own_of([self.all])
        self._across: dict[tuple[int, ...], Any] = {}
        self._groups = {}
        wide = sum(1 << axis for axis, size in enumerate(self.sizes) if size > 1)
        for axes in (axes for axes in range(1, wide + 1) if axes & wide == axes):
            firsts = [own for own in self.coordinates if self.is_first(axes, own)]
            lists = [
                [self.rank_of(peer, stage) for peer in self.peers(axes, first)]
                for stage in range(self.stages)
                for first in firsts
            ]
            for is_background in False, True:  # so that neither queues behind the other
                self._groups[axes, is_background] = self._own_of(lists)

    def _own_of(self, lists: list[list[int]]) -> Any:
        is_part = len(self.all) < dist.get_world_size()
        own = None
        for ranks in lists:
            if dist.get_rank() in ranks:
                own = dist.new_group(ranks, use_local_synchronization=is_part)
            elif not is_part:
                dist.new_group(ranks)
        return own

    def group(self, axes: int, is_background: bool = False) -> Any:
        return self._groups[axes, is_background]

    def across(self, stages: Sequence[int]) -> Any:
        """This rank's peers in those stages. All ranks ask for such a group the first time."""
        if (key := tuple(stages)) not in self._across:
            peers = zip(*(self.of_stage[stage] for stage in stages), strict=True)
            self._across[key] = self._own_of(list(map(list, peers)))
        return self._across[key]

    def rank_of(self, coordinate: Coordinate, stage: int | None = None) -> int:
        index = 0
        for own, size in zip(coordinate, self.sizes, strict=True):
            index = index * size + own
        return self.of_stage[self.stage if stage is None else stage][index]

    def peers(self, axes: int, of: Coordinate | None = None) -> list[Coordinate]:
        """Those that differ only along `axes`, a bit for each, in the order of their group."""
        of = of or self.coordinate
        ranges = [range(size) if axes >> a & 1 else [of[a]] for a, size in enumerate(self.sizes)]
        return sorted(itertools.product(*ranges), key=self.rank_of)

    def is_first(self, axes: int, of: Coordinate | None = None) -> bool:
        return not any(own for a, own in enumerate(of or self.coordinate) if axes >> a & 1)

    @staticmethod
    def axes(layout: Layout, state: int) -> int:
        return sum(1 << axis for axis, own in enumerate(layout) if own == state)

    def region(self, shape: Sequence[int], layout: Layout, of: Coordinate | None = None) -> Region:
        """As DTensor cuts. The largest shard is the one that the plan has priced."""
        region = [(0, extent) for extent in shape]
        for dim, size, own in zip(layout, self.sizes, of or self.coordinate, strict=True):
            if dim >= 0:
                start, end = region[dim]
                each = math.ceil((end - start) / size)
                region[dim] = min(end, start + own * each), min(end, start + (own + 1) * each)
        return tuple(region)

    def joined(self, shard: Any, shape: Sequence[int], layout: Layout, stage: int = -1) -> DTensor:
        stride = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        mesh = self.mesh if stage < 0 else self.meshes[stage]
        return DTensor.from_local(
            shard, mesh, placements_of(layout), shape=torch.Size(shape), stride=tuple(stride)
        )

    def term_of(self, tensor: DTensor, layout: Layout) -> torch.Tensor:
        """Its shard in any layout. Of a partial sum, the first rank has it all."""
        copies = tuple(max(state, BROADCAST) for state in layout)
        shard = tensor.redistribute(placements=placements_of(copies)).to_local()
        return shard if self.is_first(self.axes(layout, PARTIAL)) else torch.zeros_like(shard)

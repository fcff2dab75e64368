"""A step's gradients: their sums over the micro-batches, and what those are reduced to."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .program import Program


class Sums:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.of: dict[str, Tensor] = {}  # by parameter, in the layout of its gradient buffer
        self.buckets: dict[int, Tensor] = {}  # of which those are views
        self.reduced: dict[str, Tensor] = {}  # in the layout of the optimizer's state
        self._names: dict[int, str] = {}
        self._unwritten: set[str] = set()

    def allocate(self, shapes: dict[str, list[int]], begun: dict[str, Tensor], dtype: Any) -> None:
        """The sums in `begun` are taken over."""
        members = defaultdict(list)
        for held in self.program.held:
            if held.gradient >= 0:
                self._names[held.gradient] = held.node.name
                members[held.bucket if held.bucket >= 0 else -1 - held.gradient].append(
                    held.node.name
                )
        for bucket, names in members.items():
            sizes = [math.prod(shapes[name]) for name in names]
            whole = torch.empty(sum(sizes), dtype=dtype, device=self.program.ranks.device)
            if bucket >= 0:
                self.buckets[bucket] = whole
            for name, part in zip(names, whole.split(sizes), strict=True):
                self.of[name] = part.view(shapes[name])
                self._unwritten.add(name)
                if name in begun:
                    self.add(name, begun.pop(name))

    def add(self, name: str, gradient: Tensor) -> None:
        (self.of[name].copy_ if name in self._unwritten else self.of[name].add_)(gradient)
        self._unwritten.discard(name)

    def of_buffer(self, buffer: int) -> Tensor:
        return self.buckets[buffer] if buffer in self.buckets else self.of[self._names[buffer]]

    def finish(self) -> dict[str, Tensor]:
        """Those that no route has moved are reduced where they lie."""
        names = (node.name for node in self.program.reduced.values())
        return {name: self.reduced.get(name, self.of[name]) for name in names}

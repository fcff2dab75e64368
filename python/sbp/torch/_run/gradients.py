"""Keeps each parameter's `grad` right after every backward pass.

Until a step's last micro-batch it is a DTensor of the rank's own sum, whose placements say that it
is partial. So code that reads it early gets the right numbers, and only pays for them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .parameters import Parameters
from .program import Program
from .ranks import extents
from .sums import Sums


class Gradients:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.ranks = parameters, parameters.ranks
        self.count = 0  # of the micro-batches that are not reduced yet
        self._sums: Sums | None = None
        self._shown: dict[str, tuple[Any, int, int]] = {}  # with its version, and the weight's

    def _is_shown(self, name: str) -> bool:
        return name in self._shown and self.parameters.get(name).grad is self._shown[name][0]

    def is_in_a_step(self) -> bool:
        """Whether the last backward pass left sums, and nothing was touched since."""
        return bool(self._shown) and all(
            self._is_shown(name)
            and (grad._version, self.parameters.get(name)._version) == (version, of_weight)
            for name, (grad, version, of_weight) in self._shown.items()
        )

    def new_sums(self, program: Program, begun: dict[str, Tensor]) -> Sums:
        sums, planned = Sums(program), self.parameters.planned
        shapes = {n: extents(self.ranks.region(p.shape, p.gradient)) for n, p in planned.items()}
        sums.allocate(shapes, begun, self.parameters.master_type)
        return sums

    def begin(self, program: Program, is_last: bool) -> Sums:
        """The sums that a backward pass adds to."""
        if self._sums and self._sums.program is program and all(map(self._is_shown, self._sums.of)):
            return self._sums
        begun = {}
        for held in program.held:
            name, parameter = held.node.name, self.parameters.get(held.node.name)
            if held.gradient < 0 or parameter.grad is None:
                continue
            if self._is_shown(name):
                begun[name] = parameter.grad.to_local()
            elif not is_last:
                begun[name] = self.ranks.term_of(
                    parameter.grad, self.parameters.planned[name].gradient
                )
            if name in begun:
                parameter.grad = None
        self._sums = None
        self._shown = {name: own for name, own in self._shown.items() if self._is_shown(name)}
        self._sums = self.new_sums(program, begun)
        return self._sums

    def show(self, sums: Sums) -> None:
        """After a micro-batch that is not the last."""
        for name, shard in sums.of.items():
            parameter, planned = self.parameters.get(name), self.parameters.planned[name]
            if not self._is_shown(name):
                parameter.grad = self.ranks.joined(
                    shard.to(parameter.dtype), planned.shape, planned.gradient
                )
            self._shown[name] = parameter.grad, parameter.grad._version, parameter._version
        self._sums = sums if self.parameters.have_one_type(sums.of) else None
        self.count += 1

    def commit(self, reduced: dict[str, Tensor]) -> None:
        """After the last."""
        for name, shard in reduced.items():
            parameter, planned = self.parameters.get(name), self.parameters.planned[name]
            shard = shard.to(parameter.dtype).reshape(parameter.to_local().shape).contiguous()
            gradient = self.ranks.joined(shard, planned.shape, planned.state)
            if parameter.grad is None or self._is_shown(name):
                parameter.grad = gradient
            else:
                parameter.grad += gradient
        self.flush()
        is_half = any(own.dtype == torch.float16 for own in self.parameters.planned.values())
        if self.ranks.stages > 1 and is_half:
            self._share_overflow([self.parameters.get(name).grad.to_local() for name in reduced])

    def flush(self) -> None:
        """Reduces what is left, where a step has fewer micro-batches than the plan."""
        for name in filter(self._is_shown, self._shown):
            parameter = self.parameters.get(name)
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        self._shown, self._sums, self.count = {}, None, 0

    def _share_overflow(self, shards: list[Tensor]) -> None:
        """So that a GradScaler skips the step on every stage."""
        fault = sum(
            (0 * shard.sum() for shard in shards), torch.zeros((), device=self.ranks.device)
        )
        dist.all_reduce(fault, group=self.ranks.world)
        for shard in shards:
            shard.view(-1)[:1] += fault

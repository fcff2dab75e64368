"""One micro-batch on its way through the instructions."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._capture.graph import Node
from .._capture.prelude import Prelude, Region
from . import reshard
from .kernels import kernel_of, runs_again
from .program import IN, NARROW, OTHER, OUT, Instruction, Op, Program
from .ranks import BROADCAST, PARTIAL, extents
from .routing import Routing
from .site import Site
from .sums import Sums
from .tape import Tape


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators of the host and the device, and puts them back afterwards."""
    is_host = device.type == "cpu"
    with torch.random.fork_rng([] if is_host else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not is_host:
            torch.get_device_module(device).manual_seed(seed)
        yield


class Frame:
    def __init__(
        self, program: Program, weights: dict[int, Tensor], prelude: Any, seed: int, backend: Any
    ) -> None:
        self.program, self.ranks = program, program.ranks
        self.values = weights  # by buffer
        self.prelude: Prelude = prelude
        self.seed, self.backend = seed, backend
        self.has_backward = True
        self.wanted: dict[int, Tensor | None] = {}  # the buffers of outputs
        self.results: dict[Node, Tensor] = {}  # outputs that get a gradient
        # What backward is given.
        self.sums = Sums(program)
        self.of_loss: Any = 0.0
        self.of_results: dict[Node, Any] = {}
        self.is_last = True

        self._tapes: dict[Node, Tape] = {}
        self._routings: dict[Node, Routing] = {}
        self._masks: dict[Any, Any] = {}
        self._under_way: dict[int, Callable[[], Tensor]] = {}

    def run(self, instructions: Iterable[Instruction]) -> None:
        for own in instructions:
            if self.is_last or not own.entry["once"]:
                getattr(self, f"_{own.action}")(own)
            for buffer in own.frees if self.has_backward else own.frees_without_backward:
                self.values.pop(buffer, None)

    def forget(self) -> None:
        """All but its outputs."""
        for table in self.values, self._routings, self._masks, self.prelude.known:
            table.clear()

    def _read(self, buffer: int, tensor: Node, region: Region) -> Tensor:
        """A reshape is no instruction, and a sum passes its gradient on as it is."""
        value = self.values[buffer] if buffer in self.values else self.sums.of_buffer(buffer)
        shape = extents(region)
        if tensor not in self.program.routed and list(value.shape) != shape:
            value = self.values[buffer] = value.reshape(shape)
        return value

    def _write(self, buffer: int, value: Tensor) -> None:
        self.values[buffer] = value
        if buffer in self.wanted:
            self.wanted[buffer] = value
        if buffer in self.program.reduced:
            self.sums.reduced[self.program.reduced[buffer].name] = value

    def _region(self, own: Instruction) -> Region:
        return self.ranks.region(own.tensor.shape, tuple(own.entry["layout"]))

    def _zeros(self, op: Op, operand: int) -> Tensor:
        tensor, region = op.tensors[operand], op.regions[operand]
        shape, dtype = extents(region), tensor.dtype
        if tensor in self.program.routed:
            routing = self._routings[self.program.router[tensor]]
            shape = [len(routing.inside(region)), routing.width(region)]
            dtype = torch.uint8 if dtype == torch.bool else dtype
        return torch.zeros(shape, dtype=dtype, device=self.ranks.device)

    def _kernel(self, op: Op) -> Callable[..., Any]:
        node = op.node
        routing = self._routings.get(self.program.router.get(node))  # type: ignore[arg-type]
        site = Site(node, op.regions, self.prelude, self._masks, routing, self.backend)
        kernel = functools.partial(kernel_of(node), site)
        if not op.is_random:
            return kernel
        number = node.attributes.get("first", node).number
        seed = hash((self.seed, number, op.shard)) % 2**63

        def with_seed(*operands: Tensor) -> Any:
            with seeded(seed, self.ranks.device):
                return kernel(*operands)

        return with_seed

    def _is_empty(self, op: Op, inputs: list[Tensor]) -> bool:
        """A shard without elements adds nothing to any result."""
        if op.node in self.program.routed and not self._rows(op):
            return True
        return not all(x.numel() for x in inputs) or 0 in extents(op.regions[-1])

    def _rows(self, op: Op) -> int:
        return len(self._routings[self.program.router[op.node]].inside(op.regions[-1]))

    def _forward(self, own: Instruction) -> None:
        op, node = own.op, own.op.node
        inputs = [
            self._read(own.buffers[i], op.tensors[i], op.regions[i]) for i in range(op.inputs)
        ]
        if node.type == "sbp.spread":
            split = sum(1 << axis for axis, state in enumerate(op.layouts[0]) if state >= 0)
            axes = split & self.program.shared_axes.get(node, 0)
            self._routings[node] = Routing(inputs[0], node.shape, op.layouts[0], axes, self.ranks)
        if node.type == "sbp.result":
            self.results[op.tensors[0]] = inputs[0]
        if node.type == "sbp.result" or self._is_empty(op, inputs):
            outputs = [self._zeros(op, o) for o in range(op.inputs, len(op.tensors))]
            outputs[0] = outputs[0].fill_(-torch.inf) if node.type == "sbp.row_max" else outputs[0]
        elif own.backward and self.has_backward and (self.backend or not runs_again(node)):
            later = own.backward
            wanted = [i for i in range(op.inputs) if later.gradients[i] >= 0]
            moved = [i for i, b in enumerate(later.buffers) if b >= 0 and b != own.buffers[i]]
            tape = self._tapes[node] = Tape()
            outputs = tape.record(self._kernel(op), inputs, wanted, moved)
        else:
            made = self._kernel(op)(*inputs)
            outputs = list(made) if isinstance(made, tuple) else [made]
        for buffer, output in zip(own.buffers[op.inputs :], outputs, strict=False):
            self._write(buffer, output)

    def _backward(self, own: Instruction) -> None:
        op, node = own.op, own.op.node
        slots = range(len(op.tensors))
        wanted = [i for i in range(op.inputs) if own.gradients[i] >= 0]
        operands, given = (
            {i: self._read(b[i], op.tensors[i], op.regions[i]) for i in among if b[i] >= 0}
            for b, among in ((own.buffers, slots), (own.gradients, slots[op.inputs :]))
        )
        tape = self._tapes.pop(node, None)
        inputs = [operands[i] for i in range(op.inputs) if i in operands]
        if runs_again(node) and not self.backend and not self._is_empty(op, inputs):
            tape = Tape()
            tape.record(self._kernel(op), inputs, wanted, [])
        found: Any = [None] * len(wanted)
        if tape:
            found = tape.backward(operands, [given.get(o) for o in slots[op.inputs :]])
        elif (
            gradient := self.of_results.get(op.tensors[0])
        ) is not None and node.type == "sbp.result":
            dual = tuple(PARTIAL if state == BROADCAST else state for state in op.layouts[0])
            found = [self.ranks.term_of(gradient, dual)]
        for i, gradient in zip(wanted, found, strict=True):
            self._write(own.gradients[i], self._zeros(op, i) if gradient is None else gradient)

    def _load(self, own: Instruction) -> None:
        self._write(own.buffers[OUT], self.prelude.part(own.tensor, self._region(own)))

    def _seed(self, own: Instruction) -> None:
        has_it = self.ranks.is_first(self.ranks.axes(tuple(own.entry["layout"]), PARTIAL))
        one = torch.full((), has_it, dtype=own.tensor.dtype, device=self.ranks.device)
        self._write(own.buffers[OUT], one * self.of_loss if has_it else one)

    def _sum(self, own: Instruction) -> None:
        x, y = (self._read(own.buffers[b], own.tensor, self._region(own)) for b in (IN, OTHER))
        self._write(own.buffers[OUT], x + y)

    def _accumulate(self, own: Instruction) -> None:
        self.sums.add(own.tensor.name, self._read(own.buffers[IN], own.tensor, self._region(own)))

    def _update(self, own: Instruction) -> None:
        """The caller's optimizer has done that. This casts the new weights."""
        if own.buffers[NARROW] >= 0:
            self._write(own.buffers[NARROW], self.values[own.buffers[OUT]].to(own.tensor.dtype))

    def _begin(self, own: Instruction) -> None:
        source, target, step = own.buffers[IN], own.buffers[OUT], own.step
        finish: Callable[[], Tensor]
        if own.entry["collective"] == "send_receive":
            finish = self._hand_over(own)
        elif not step:
            value = self.values[source] if source in self.values else self.sums.of_buffer(source)
            value = value.contiguous()
            finish = reshard.all_reduce(self.ranks.across(own.entry["stages"]), value)
        elif source in self.sums.buckets:
            finish = reshard.all_reduce(step.group, self.sums.of_buffer(source))
        else:
            value = self._read(source, own.tensor, step.old)
            if step.collective == "all_reduce":
                is_own = source == target and value.is_contiguous()
                value = value if is_own else value.clone(memory_format=torch.contiguous_format)
                finish = reshard.all_reduce(step.group, value, step.operation)
            elif own.tensor in self.program.routed:
                finish = self._routings[self.program.router[own.tensor]].begin(step, value)
            else:
                finish = reshard.begin(step, value)
        self._under_way[own.entry["transfer"]] = finish

    def _hand_over(self, own: Instruction) -> Callable[[], Tensor]:
        tensor, (sender, receiver) = own.tensor, own.entry["stages"]
        region = self.ranks.region(tensor.shape, self.program.kept[tensor])
        if own.buffers[IN] >= 0:
            value = self._read(own.buffers[IN], tensor, region).to(tensor.dtype).contiguous()
            dist.send(value, self.ranks.rank_of(self.ranks.coordinate, receiver), self.ranks.world)
        else:
            value = torch.empty(extents(region), dtype=tensor.dtype, device=self.ranks.device)
            dist.recv(value, self.ranks.rank_of(self.ranks.coordinate, sender), self.ranks.world)
        return lambda: value

    def _end(self, own: Instruction) -> None:
        value = self._under_way.pop(own.entry["transfer"])()
        if own.buffers[OUT] >= 0:
            self._write(own.buffers[OUT], value)

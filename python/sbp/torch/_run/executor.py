"""A sharded model's forward and backward passes."""

import operator
import warnings
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from ..._errors import InputError, PlanWarning
from .._capture.capture import Captured, uncut
from .._capture.export import Call
from .._capture.graph import Node, ancestry
from .._capture.prelude import Prelude
from .agreement import agree
from .frame import Frame, seeded
from .gradients import Gradients
from .parameters import Parameters
from .program import DRAIN, UPDATE, Program
from .programs import Programs
from .ranks import BROADCAST, placements_of


class _Pass(torch.autograd.Function):
    """All that a call computes is one node of the caller's graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, outputs: list[Tensor], backward: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.run = backward
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        run, ctx.run = ctx.run, None
        if run is None or torch.is_grad_enabled():
            raise InputError(
                "a sharded model has one backward pass for each call, without create_graph; sum "
                "your losses, and call backward() once"
            )
        run(gradients)
        return None, None, None


class Executor:
    def __init__(
        self,
        data: dict[str, Any],
        model: torch.nn.Module,
        parameters: Parameters,
        types: tuple[Any, Any],
    ) -> None:
        """`types` are the model's own, and that in which it now computes."""
        self.model, self.parameters, self.ranks = model, parameters, parameters.ranks
        self.programs = Programs(data, model, model.forward, parameters)
        self.gradients = Gradients(parameters)
        self.types = types
        self.accumulation: int = data["accumulation"]
        self.global_batch: int = data.get("model", {}).get("global_batch", 0)
        self.ends_step: bool | None = None  # whether the next backward pass does, if that is known
        self.uses_all = False  # whether the caller's loss has been seen to need other outputs
        self.last: Any = None  # the program of the last call
        self._stored: dict[str, Tensor] = {}
        self._versions: dict[str, tuple[int, int]] = {}  # of the frozen ones among those

    def call(self, call: Call, backend: Any) -> Any:
        has_backward = torch.is_grad_enabled()
        for name, leaf in zip(call.names, call.leaves, strict=True):
            if has_backward and isinstance(leaf, Tensor) and leaf.requires_grad:
                raise InputError(
                    f"the input {name} needs a gradient, and only parameters get one; make what "
                    "computes it a part of the model, or detach() it"
                )
        kind = self.ranks.device.type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != self.types[1]:
            warnings.warn(
                f"the model computes in {self.types[1]}, as it was planned, also under autocast; "
                "plan with train.precision for another type",
                PlanWarning,
                stacklevel=1,
            )
        with torch.no_grad(), torch.autocast(kind, enabled=False):
            call = call.like(
                [x.full_tensor() if isinstance(x, DTensor) else x for x in call.leaves]
            )
            seeds = agree(call, self.ranks)
            call = call.cast(*self.types)
            parts = self._micro_batches(call) if has_backward else []
            program = self.programs.of(parts[0], False) if parts else None
            if program and program.captured.loss and not self.uses_all:
                values, backward = self._step(program, parts, seeds, backend)
            else:
                if has_backward and self.ranks.stages > 1 and self.accumulation > 1:
                    warnings.warn(
                        "the pipeline's stages take turns, which is slower than planned; call the "
                        f"model with a step's {self.global_batch} samples, and let it compute the "
                        "loss",
                        PlanWarning,
                        stacklevel=1,
                    )
                program = self.programs.of(call, self.uses_all and has_backward)
                values, backward = self._micro_batch(program, call, seeds, backend, has_backward)
            if program.is_random:  # so that the next call has another seed
                torch.rand(())
        self.last = program
        varying = [x for x, value in values.items() if x.has_gradient and value is not None]
        if has_backward and varying:
            anchor = torch.empty(0, requires_grad=True)

            def run(gradients: Any) -> None:
                pairs = zip(varying, gradients, strict=True)
                with torch.autocast(self.ranks.device.type, enabled=False):
                    backward({x: gradient for x, gradient in pairs if gradient is not None})

            tracked = _Pass.apply(anchor, [values[x] for x in varying], run)
            values = values | dict(zip(varying, tracked, strict=True))
        return self._returned(program.captured, values)

    def _returned(self, captured: Captured, values: dict[Node, Any]) -> Any:
        """What has not been kept is None."""
        cuts = Prelude(values.__getitem__, self.ranks.device)

        def value_of(node: Node) -> Any:
            if (whole := uncut(node)) is node or whole not in values:
                return values.get(node)
            if whole not in cuts.known:
                own = values[whole]
                cuts.known[whole] = own.full_tensor() if isinstance(own, DTensor) else own
            return cuts.whole(node)

        leaves = [value_of(x) if isinstance(x, Node) else x for x in captured.returned.leaves]
        return pytree.tree_unflatten(leaves, captured.returned.spec)

    def _micro_batches(self, call: Call) -> list[Call]:
        """Of a call with a whole step's batch; else none."""
        if self.accumulation == 1 or call.samples != self.global_batch or not call.samples:
            return []
        count = self.accumulation
        parts = [x.chunk(count) if call.has_batch(x) else [x] * count for x in call.leaves]
        return [call.like(list(leaves)) for leaves in zip(*parts, strict=True)]

    def _refresh(self, program: Program) -> None:
        """Makes the weights that ops read from the parameters, unless the step has them already."""
        held = program.held
        if self.gradients.is_in_a_step() and all(own.node.name in self._stored for own in held):
            return
        masters = {}
        for own in held:
            name, parameter = own.node.name, self.parameters.get(own.node.name)
            version = id(parameter), parameter._version
            if own.master >= 0:
                self._stored.pop(name, None)
                is_narrow = own.node.dtype.itemsize < 4
                local = parameter.to_local()
                masters[own.master] = local if is_narrow else local.to(own.node.dtype)
            elif parameter.requires_grad or self._versions.get(name) != version:
                stored = placements_of(self.parameters.planned[name].stored)
                cast = parameter.detach().to(own.node.dtype)
                self._stored[name] = cast.redistribute(placements=stored).to_local()
            self._versions[name] = version if own.master < 0 else (0, 0)
        frame = Frame(program, masters, None, 0, None)
        frame.wanted = {own.stored: masters.get(own.stored) for own in held if own.master >= 0}
        frame.run(program.chunks[0][UPDATE])
        self._stored |= {own.node.name: frame.wanted[own.stored] for own in held if own.master >= 0}  # type: ignore[misc, unused-ignore]

    def _frame(self, program: Program, call: Call, seeds: tuple[int, bool], backend: Any) -> Frame:
        inputs = dict(zip(call.names, call.leaves, strict=True))

        def source(node: Node) -> Any:
            if node.kind == "input":
                return inputs[node.name]
            value = operator.attrgetter(node.name)(self.model)
            return value.clone() if node in program.captured.updates else value

        prelude = Prelude(source, self.ranks.device)
        seed, is_alike = seeds
        with nullcontext() if is_alike else seeded(seed, self.ranks.device):
            for node in program.captured.first:
                prelude.whole(node)
        weights = {own.stored: self._stored[own.node.name] for own in program.held}
        return Frame(program, weights, prelude, seed, backend)

    def _want(self, frame: Frame, nodes: list[Node]) -> None:
        buffers = [frame.program.outputs[x] for x in nodes if x.is_learned]
        frame.wanted = {buffer: frame.values.get(buffer) for buffer in buffers}

    def _output(self, frame: Frame, node: Node) -> Any:
        """As a DTensor, which every stage gets."""
        program, ranks = frame.program, self.ranks
        if not node.is_learned:
            return frame.prelude.whole(node)
        made = program.captured.results.get(node)
        layout = program.result_layouts[node] if made else program.kept[node]
        stage, shape = program.stage_of[made or node], program.shape_of(node, layout)
        if stage == ranks.stage:
            shard = frame.results.pop(node) if made else frame.wanted[program.outputs[node]]
            shard = shard.reshape(shape).contiguous()  # type: ignore[union-attr, unused-ignore]
        else:
            shard = torch.empty(shape, dtype=node.dtype, device=ranks.device)
        if ranks.stages > 1:
            sender = ranks.rank_of(ranks.coordinate, stage)
            dist.broadcast(shard, sender, ranks.across(range(ranks.stages)))
        return ranks.joined(shard, node.shape, layout)

    def _term_of_loss(self, frame: Frame) -> Tensor:
        program, ranks, loss = frame.program, self.ranks, frame.program.captured.loss
        assert loss
        counts = ranks.is_first(ranks.axes(program.kept[loss], BROADCAST))
        term = frame.wanted[program.outputs[loss]] if counts else None
        zero = torch.zeros((), dtype=self.parameters.master_type, device=ranks.device)
        return zero if term is None else zero + term.reshape(())

    def _update_buffers(self, frame: Frame) -> None:
        for buffer, node in frame.program.captured.updates.items():
            value = self._output(frame, node)
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            operator.attrgetter(buffer.name)(self.model).copy_(whole)

    def _micro_batch(
        self, program: Program, call: Call, seeds: Any, backend: Any, has_backward: bool
    ) -> tuple[dict[Node, Any], Any]:
        captured = program.captured
        self._refresh(program)
        frame = self._frame(program, call, seeds, backend)
        frame.has_backward = has_backward and captured.total is not None
        nodes = captured.given
        if self.ranks.stages > 1 and frame.has_backward and captured.loss:
            nodes = [captured.loss]
        self._want(frame, [*nodes, *captured.updates.values()])
        frame.run(program.forward)
        values = {x: self._output(frame, x) for x in nodes if x is not captured.loss}
        if captured.loss:
            values[captured.loss] = self._term_of_loss(frame)
            dist.all_reduce(values[captured.loss], group=self.ranks.world)
        self._update_buffers(frame)
        frame.wanted = {}
        frames = [frame]

        def backward(gradients: dict[Node, Any]) -> None:
            frame = frames.pop()
            if not gradients.keys() <= {captured.loss, *captured.results}:
                frame, gradients = self._again(frame, call, gradients)
            self._backward(frame, gradients)

        return values, backward

    def _again(self, old: Frame, call: Call, gradients: Any) -> tuple[Frame, dict[Node, Any]]:
        """The forward pass once more, for a backward pass from all outputs."""
        self.uses_all = True
        program = self.programs.of(call, True)
        drawn = {x.number: old.prelude.known[x] for x in old.program.captured.first}
        pairs = zip(old.program.captured.given, program.captured.given, strict=True)
        gradients = {new: gradients[x] for x, new in pairs if x in gradients}
        old.values.clear()
        frame = self._frame(program, call, (old.seed, False), old.backend)
        frame.prelude.known = {x: drawn[x.number] for x in program.captured.first}
        frame.run(program.forward)
        return frame, gradients

    def _backward(self, frame: Frame, gradients: dict[Node, Any]) -> None:
        program = frame.program
        if not self.gradients.is_in_a_step():
            self.gradients.count = 0
        is_due = self.gradients.count + 1 >= self.accumulation
        frame.is_last = self.ranks.stages > 1 or (
            is_due if self.ends_step is None else self.ends_step
        )
        frame.sums = self.gradients.begin(program, frame.is_last)
        frame.of_loss = gradients.get(program.captured.loss, 0.0)  # type: ignore[arg-type]
        frame.of_results = gradients
        frame.results.clear()
        frame.run(program.backward + program.step_end)
        if frame.is_last:
            self.gradients.commit(frame.sums.finish())
        else:
            self.gradients.show(frame.sums)

    def _step(
        self, program: Program, parts: list[Call], seeds: tuple[int, bool], backend: Any
    ) -> tuple[dict[Node, Any], Any]:
        """A pipeline runs backward passes between its forward ones. So all of them run now, and
        the caller's backward() only scales the gradients, and hands them to the parameters."""
        captured = program.captured
        assert captured.loss
        self.gradients.flush()
        self._refresh(program)
        frames = [
            self._frame(program, part, (hash((seeds[0], index)) % 2**63, seeds[1]), backend)
            for index, part in enumerate(parts)
        ]
        sums = self.gradients.new_sums(program, {})
        for frame, share in zip(frames, _shares(captured.loss, frames), strict=True):
            frame.sums, frame.of_loss, frame.is_last = sums, share, frame is frames[-1]
            self._want(frame, [captured.loss, *captured.updates.values()])
        for lap, phase, index in program.actions:
            frames[index].run(program.chunks[lap][phase])
            if lap == 0 and phase == DRAIN and index + 1 < len(frames):
                frames[index].forget()
        frames[-1].run(program.step_end)
        terms = [
            (self._term_of_loss(own) * own.of_loss).where(torch.as_tensor(own.of_loss) > 0, 0)
            for own in frames
        ]
        loss = torch.stack(terms).sum()
        dist.all_reduce(loss, group=self.ranks.world)
        self._update_buffers(frames[-1])
        reduced = sums.finish()

        def backward(gradients: dict[Node, Any]) -> None:
            if reduced:
                torch._foreach_mul_(list(reduced.values()), gradients[captured.loss])  # type: ignore[index]
            self.gradients.commit(reduced)
            reduced.clear()

        return {captured.loss: loss}, backward


def _shares(loss: Node, frames: list[Frame]) -> list[Any]:
    """Of each micro-batch's loss in the step's: by its labels in a mean over those, all of it in a
    sum, and else the same."""
    terms = [x for x in ancestry([loss]) if x.type == "sbp.cross_entropy"]
    if loss in terms and loss.attributes["is_mean"] and not loss.args[4].is_learned:
        counts = torch.stack([frame.prelude.whole(loss.args[4]) for frame in frames])
        return list(counts / counts.sum())
    root = loss.args[0] if loss.type == "aten.reshape" else loss
    is_sum = root.type == "aten.sum" or any(not x.attributes["is_mean"] for x in terms)
    return [1.0 if is_sum else 1 / len(frames)] * len(frames)

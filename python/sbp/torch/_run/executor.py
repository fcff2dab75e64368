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
from .._capture.terms import Shares
from .agreement import agree
from .frame import Frame, seeded
from .gradients import Gradients
from .parameters import Parameters
from .program import DRAIN, UPDATE, Program
from .programs import Programs
from .ranks import BROADCAST, placements_of


def _warn(text: str) -> None:
    warnings.warn(text, PlanWarning, stacklevel=2)


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


class _Pass(torch.autograd.Function):
    """All that a call computes is one node of the caller's graph."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], backward: Any, *parameters: Tensor) -> Any:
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
        if not torch.autograd._is_checkpoint_valid():
            raise InputError(
                "a sharded model sets the grad of all its trained parameters; call backward() "
                "without inputs, in place of torch.autograd.grad()"
            )
        run(gradients)
        return (None,) * len(ctx.needs_input_grad)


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

    def _check(self, call: Call, trained: list[Any]) -> None:
        """What a backward pass would miss."""
        for name, leaf in zip(call.names, call.leaves, strict=True):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                raise InputError(
                    f"the input {name} needs a gradient, and only parameters get one; make what "
                    "computes it a part of the model, or detach() it"
                )
        parts = [own for own in self.model.modules() if own is not self.model]
        if any(x._backward_hooks or x._post_accumulate_grad_hooks for x in trained) or any(
            own._backward_hooks or own._backward_pre_hooks for own in parts
        ):
            raise InputError(
                "a sharded model runs no hooks in backward; remove them, and change the gradients "
                "after it"
            )

    def _run(self, call: Call, backend: Any, has_backward: bool) -> tuple[dict[Node, Any], Any]:
        call = call.like([_whole(x) for x in call.leaves])
        seeds = agree(call, self.ranks)
        call = call.cast(*self.types)
        parts = self._micro_batches(call) if has_backward else []
        if parts and not self.uses_all and (step := self.programs.of_step(call, parts)):
            self.last = step[0]
            return self._step(*step, call, parts, seeds, backend)
        if parts:
            _warn(
                "the batch runs as one micro-batch, in more memory than planned, since the model "
                "returns no loss that is a sum over samples; call it for each micro-batch"
            )
        elif has_backward and self.ranks.stages > 1 and self.accumulation > 1:
            _warn(
                "the pipeline's stages take turns, which is slower than planned; call the model "
                f"with a step's {self.global_batch} samples, and let it compute the loss"
            )
        self.last = self.programs.of(call, self.uses_all and has_backward)
        return self._micro_batch(self.last, call, seeds, backend, has_backward)

    def call(self, call: Call, backend: Any) -> Any:
        has_backward, kind = torch.is_grad_enabled(), self.ranks.device.type
        trained = [x for x in map(self.parameters.get, self.parameters.planned) if x.requires_grad]
        if has_backward:
            self._check(call, trained)
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != self.types[1]:
            _warn(
                f"the model computes in {self.types[1]}, as it was planned, also under autocast; "
                "plan with train.precision for another type"
            )
        with torch.no_grad(), torch.autocast(kind, enabled=False):
            values, backward = self._run(call, backend, has_backward)
            if self.last.is_random:  # so that the next call has another seed
                torch.rand(())
        varying = [x for x, value in values.items() if x.has_gradient and value is not None]
        if has_backward and varying:

            def run(gradients: Any) -> None:
                pairs = zip(varying, gradients, strict=True)
                with torch.autocast(kind, enabled=False):
                    backward({x: gradient for x, gradient in pairs if gradient is not None})

            tracked = _Pass.apply([values[x] for x in varying], run, *trained)
            values = values | dict(zip(varying, tracked, strict=True))
        result, assigned = self._returned(self.last.captured, values)
        for target, value in zip(self.last.captured.exported.assigned, assigned, strict=True):
            target.assign(pytree.tree_map(_whole, value))
        return result

    def _returned(self, captured: Captured, values: dict[Node, Any]) -> Any:
        """What has not been kept is None."""
        cuts = Prelude(values.__getitem__, self.ranks.device)

        def value_of(node: Node) -> Any:
            if (whole := uncut(node)) is node or whole not in values:
                return values.get(node)
            if whole not in cuts.known:
                cuts.known[whole] = _whole(values[whole])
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
            self._stored.pop(name, None)
            if own.master >= 0:
                is_narrow = own.node.dtype.itemsize < 4
                local = parameter.to_local()
                masters[own.master] = local if is_narrow else local.to(own.node.dtype)
            else:
                stored = placements_of(self.parameters.planned[name].stored)
                cast = parameter.detach().to(own.node.dtype)
                self._stored[name] = cast.redistribute(placements=stored).to_local()
        frame = Frame(program, masters, None, 0, None)
        frame.wanted = {own.stored: masters.get(own.stored) for own in held if own.master >= 0}
        frame.run(program.chunks[0][UPDATE])
        self._stored |= {own.node.name: frame.wanted[own.stored] for own in held if own.master >= 0}  # type: ignore[misc, unused-ignore]

    def _prelude(self, call: Call, updated: Any = ()) -> Prelude:
        inputs = dict(zip(call.names, call.leaves, strict=True))

        def source(node: Node) -> Any:
            if node.kind == "input":
                return inputs[node.name]
            value = operator.attrgetter(node.name)(self.model)
            return value.clone() if node in updated else value

        return Prelude(source, self.ranks.device)

    def _frame(self, program: Program, call: Call, seeds: tuple[int, bool], backend: Any) -> Frame:
        prelude = self._prelude(call, program.captured.updates)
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
            operator.attrgetter(buffer.name)(self.model).copy_(_whole(self._output(frame, node)))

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
        program = self.programs.for_all_outputs(old.program, call)
        read = {x.number: value for x, value in old.prelude.known.items()}
        pairs = zip(old.program.captured.given, program.captured.given, strict=True)
        gradients = {new: gradients[x] for x, new in pairs if x in gradients}
        old.values.clear()
        frame = self._frame(program, call, (old.seed, False), old.backend)
        nodes = ancestry([*program.captured.nodes, *program.captured.first])
        frame.prelude.known = {x: read[x.number] for x in nodes if x.number in read}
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
        self,
        program: Program,
        shares: Shares,
        call: Call,
        parts: list[Call],
        seeds: Any,
        backend: Any,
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
        whole = self._prelude(call)
        counts = {
            own: whole.whole(node) if factor == 1 else whole.whole(node) * factor
            for own, (node, factor) in shares.counts.items()
        }
        for frame in frames:
            frame.sums, frame.of_loss, frame.is_last = sums, shares.factor, frame is frames[-1]
            frame.prelude.known.update(counts)
            self._want(frame, [captured.loss])
        for lap, phase, index in program.actions:
            frames[index].run(program.chunks[lap][phase])
            if lap == 0 and phase == DRAIN and index + 1 < len(frames):
                frames[index].forget()
        frames[-1].run(program.step_end)
        loss = torch.stack([self._term_of_loss(frame) for frame in frames]).sum() * shares.factor
        dist.all_reduce(loss, group=self.ranks.world)
        reduced = sums.finish()

        def backward(gradients: dict[Node, Any]) -> None:
            if reduced:
                torch._foreach_mul_(list(reduced.values()), gradients[captured.loss])  # type: ignore[index]
            self.gradients.commit(reduced)
            reduced.clear()

        return {captured.loss: loss}, backward

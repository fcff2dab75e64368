"""One op's backward pass, by autograd. It holds neither the op's inputs nor its outputs: where the
plan brings an operand back by a reshard or a replay, that takes the place of what was saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks


class _Enter(torch.autograd.Function):
    """Makes tensors differentiable. A leaf would be held by the graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise AssertionError("gradients are taken before this")


@dataclass
class _Saved:
    tensor: Tensor | None
    operand: int = -1
    view: Any = None  # its size, its stride and its offset in that operand


def _span(tensor: Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _lies_in(part: Tensor, whole: Tensor) -> bool:
    offset = part.storage_offset() - whole.storage_offset()
    is_alias = part.untyped_storage()._cdata == whole.untyped_storage()._cdata
    is_inside = 0 <= offset <= whole.numel() - _span(part)
    return bool(is_alias and part.dtype == whole.dtype and is_inside)


class Tape:
    def __init__(self) -> None:
        self.saved: list[_Saved] = []
        self.inputs: Sequence[GradientEdge] = ()
        self.outputs: list[GradientEdge | None] = []
        self.strides: dict[int, tuple[int, ...]] = {}

    def record(
        self, kernel: Callable[..., Any], inputs: list[Any], wanted: list[int], moved: list[int]
    ) -> list[Tensor]:
        """`wanted` inputs get a gradient, and the `moved` operands are given again in backward."""
        saved = self.saved

        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor.detach()))
            return saved[-1]

        inputs = [x.contiguous() if i in moved else x for i, x in enumerate(inputs)]
        with torch.enable_grad(), saved_tensors_hooks(pack, lambda own: own.tensor):
            anchor = torch.empty(0, requires_grad=True)
            entered = _Enter.apply(anchor, *(inputs[i] for i in wanted))
            given = dict(zip(wanted, entered, strict=True))
            self.inputs = [get_gradient_edge(x) for x in entered]
            made = kernel(*(given.get(i, x) for i, x in enumerate(inputs)))
            made = made if isinstance(made, tuple) else (made,)
            self.outputs = [get_gradient_edge(x) if x.requires_grad else None for x in made]
        outputs = [x.detach() for x in made]
        for operand in moved:
            self._let_go(operand, (inputs + outputs)[operand])
        return outputs

    def _let_go(self, operand: int, whole: Tensor) -> None:
        if _span(whole) != whole.numel():
            return
        self.strides[operand] = whole.stride()
        for own in self.saved:
            if (part := own.tensor) is not None and _lies_in(part, whole):
                own.view = part.shape, part.stride(), part.storage_offset() - whole.storage_offset()
                own.tensor, own.operand = None, operand

    def backward(self, operands: dict[int, Tensor], gradients: list[Any]) -> Sequence[Any]:
        """An input that does not affect the outputs gets None."""
        for own in self.saved:
            if own.operand < 0:
                continue
            whole, strides = operands[own.operand], self.strides[own.operand]
            steps = zip(whole.shape, whole.stride(), strides, strict=True)
            if any(size > 1 and now != then for size, now, then in steps):
                whole = operands[own.operand] = whole.new_empty_strided(whole.shape, strides).copy_(
                    whole
                )
            size, stride, offset = own.view
            own.tensor = whole.as_strided(size, stride, whole.storage_offset() + offset)
        pairs = zip(self.outputs, gradients, strict=True)
        flowing = [(edge, gradient) for edge, gradient in pairs if edge and gradient is not None]
        self.saved.clear()
        if not flowing:
            return [None] * len(self.inputs)
        edges, given = zip(*flowing, strict=True)
        return list(torch.autograd.grad(edges, self.inputs, given, allow_unused=True))

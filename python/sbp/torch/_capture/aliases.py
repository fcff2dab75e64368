"""Replaces ops that write in place. A write to a view gives its base a new value, and the other
views of that base are then made again."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from .graph import Graph, Node, named_arguments
from .shapes import cast, extents_of, permute, put, reshape, transpose, with_extent

_RESHAPES = {
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "alias", "contiguous", "to", "type_as", "detach", "dropout"),
}


def _storage(node: Any) -> int | None:
    value = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None


def writes(op: Any) -> bool:
    arguments = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else []
    is_view = torch.Tag.inplace_view in getattr(op, "tags", ())
    return not is_view and any(a.alias_info and a.alias_info.is_write for a in arguments)


def written_by(node: Any) -> Any:
    return node.kwargs.get("out", node.args[0] if node.args else None)


def without_writing(op: Any) -> Any:
    """The op that takes the same arguments, but for `out`, and returns the result; or None."""

    def arguments(own: Any) -> list[tuple[str, bool]]:
        return [(str(a.type), a.kwarg_only) for a in own._schema.arguments if a.name != "out"]

    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for own in name, f"{name}_functional":
        packet = getattr(getattr(torch.ops, op.namespace), own, None)
        for other in [getattr(packet, overload) for overload in packet or ()]:
            is_alike = arguments(other) == arguments(op)
            if is_alike and len(other._schema.returns) == 1 and not other._schema.is_mutable:
                return other
    return None


def viewed(node: Any) -> Any:
    """The node whose memory it shares, or None."""
    source = written_by(node) if node.op == "call_function" else None
    if node.target is operator.getitem:
        return source if viewed(source) is not None else None
    return source if _storage(node) is not None and _storage(node) == _storage(source) else None


class Values:
    """The current value of each node of an exported graph."""

    def __init__(self, g: Graph, translate: Callable[[Any], Any]) -> None:
        self.g, self.translate = g, translate
        self.of: dict[Any, Any] = {}
        self.written: dict[Any, int] = {}  # by base: how often
        self.seen: dict[Any, int] = {}  # by view: that count, when it was made

    def base(self, node: Any) -> Any:
        while (source := viewed(node)) is not None:
            node = source
        return node

    def set(self, node: Any, value: Any) -> None:
        self.of[node] = value
        if self.written:
            self.seen[node] = self.written.get(self.base(node), 0)

    def get(self, node: Any) -> Any:
        if self.written and self.seen.get(node, 0) != self.written.get(self.base(node), 0):
            is_write = writes(node.target)
            self.set(node, self.get(written_by(node)) if is_write else self.translate(node))
        return self.of[node]

    def write(self, node: Any, value: Node) -> None:
        value = cast(self.g, value, node.meta["val"].dtype)
        source = viewed(node)
        if source is None:
            self.written[node] = self.written.get(node, 0) + 1
            self.set(node, value)
        else:
            source = viewed(source) if node.target is operator.getitem else source
            self.write(source, value if writes(node.target) else self._undone(node, value))

    def _with_part(self, split: Any, index: int, value: Node) -> Node:
        whole, parts = self.get(split.args[0]), split.meta["val"]
        dim = named_arguments(split.target, split.args, split.kwargs)["dim"] % whole.dims
        sizes = extents_of(parts, whole, dim)
        part = reshape(self.g, value, with_extent(whole.shape, dim, sizes[index]))
        return put(self.g, whole, part, dim, sum(sizes[:index]), sum(sizes[: index + 1]))

    def _undone(self, view: Any, value: Node) -> Node:
        g, name = self.g, getattr(view.target, "_opname", "").removesuffix("_")
        if name == "detach" and self.get(view.args[0]).has_gradient:
            g.refuse("this changes a tensor behind autograd's back; use x + (new - x).detach()")
        if view.target is operator.getitem:
            return self._with_part(view.args[0], view.args[1], value)
        if name in _RESHAPES:
            return reshape(g, value, view.args[0].meta["val"].shape)
        a = named_arguments(view.target, view.args, view.kwargs) if name else {}
        if name == "slice":
            return put(g, self.get(view.args[0]), value, a["dim"], a["start"], a["end"], a["step"])
        if name == "select":
            source = self.get(view.args[0])
            dim = a["dim"] % source.dims
            row = reshape(g, value, with_extent(source.shape, dim, 1))
            return put(g, source, row, dim, a["index"], a["index"] + 1 or None)
        if name == "transpose":
            return transpose(g, value, a["dim0"], a["dim1"])
        if name == "permute":
            dims = [d % value.dims for d in a["dims"]]
            return permute(g, value, [dims.index(d) for d in range(value.dims)])
        g.refuse("this writes in place to a view that sbp cannot follow; clone() the view first")

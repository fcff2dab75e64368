"""The few ops to which all of ATen's views, copies and casts are reduced."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .graph import Graph, Node, aten

MOST_INPUTS = 6  # of an op in a plan


def reshape(g: Graph, x: Node, shape: Sequence[int]) -> Node:
    if x.type == "aten.reshape":
        x = x.args[0]
    shape = tuple(shape)
    return x if x.shape == shape else g.shaped(shape, x.dtype, aten.reshape.default, x, shape)


def permute(g: Graph, x: Node, dims: Sequence[int]) -> Node:
    dims = [d % x.dims for d in dims]
    if x.type == "aten.permute":
        x, dims = x.args[0], [x.args[1][d] for d in dims]
    if dims == sorted(dims):
        return x
    return g.shaped([x.shape[d] for d in dims], x.dtype, aten.permute.default, x, dims)


def transpose(g: Graph, x: Node, first: int, second: int) -> Node:
    dims = list(range(x.dims))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(g, x, dims)


def expand(g: Graph, x: Node, shape: Sequence[int]) -> Node:
    if math.prod(shape) == x.elements:
        return reshape(g, x, shape)
    return g.shaped(shape, x.dtype, aten.expand.default, x, tuple(shape))


def full(g: Graph, shape: Sequence[int], value: Any, dtype: Any) -> Node:
    cpu = torch.device("cpu")
    return expand(
        g, g.shaped((), dtype, aten.full.default, (), value, dtype=dtype, device=cpu), shape
    )


def tokens_apart(x: Node) -> Node:
    """What a matrix was before its samples and positions were merged, which would keep a plan from
    splitting both."""
    is_merged = x.type == "aten.reshape" and x.dims == 2 and x.args[0].dims > 2
    return x.args[0] if is_merged and x.args[0].shape[-1] == x.shape[-1] else x


def uncast(x: Node) -> Node:
    """Before any cast to a wider float."""
    while x.type == "aten._to_copy" and x.args[0].dtype.is_floating_point:
        if not x.dtype.is_floating_point or x.args[0].dtype.itemsize >= x.dtype.itemsize:
            break
        x = x.args[0]
    return x


def cast(g: Graph, x: Node, dtype: Any) -> Node:
    if x.dtype == dtype or uncast(x).dtype == dtype:
        return x if x.dtype == dtype else uncast(x)
    apart = tokens_apart(x)
    return reshape(
        g, g.shaped(apart.shape, dtype, aten._to_copy.default, apart, dtype=dtype), x.shape
    )


def with_extent(shape: Sequence[int], dim: int, extent: int) -> tuple[int, ...]:
    return (*shape[:dim], extent, *shape[dim + 1 :])


def cut(g: Graph, x: Node, dim: int, start: Any, end: Any, step: int = 1) -> Node:
    dim %= x.dims
    kept = range(x.shape[dim])[start:end:step]
    if len(kept) == x.shape[dim]:
        return x
    if not kept:
        return full(g, with_extent(x.shape, dim, 0), 0, x.dtype)
    if x.type == "aten.cat" and x.args[1] % x.dims == dim and step == 1:
        first = 0
        for part in x.args[0]:
            if first <= kept.start and kept.stop <= first + part.shape[dim]:
                return cut(g, part, dim, kept.start - first, kept.stop - first)
            first += part.shape[dim]
    shape = with_extent(x.shape, dim, len(kept))
    return g.shaped(shape, x.dtype, aten.slice.Tensor, x, dim - x.dims, kept.start, kept.stop, step)


def extents_of(parts: Sequence[Any], whole: Node, dim: int) -> list[int]:
    """Of a split's results, along its dimension. Those of unbind() lack that."""
    return [part.shape[dim] if part.ndim == whole.dims else 1 for part in parts]


def pick(g: Graph, x: Node, dim: int, index: int) -> Node:
    dim %= x.dims
    index %= x.shape[dim]
    return reshape(g, cut(g, x, dim, index, index + 1), x.shape[:dim] + x.shape[dim + 1 :])


def _rejoined(parts: Sequence[Node]) -> Node | None:
    """The tensor of which they are the rows in order, as where a model makes a list of samples."""
    slices = [part.args[0] if part.type == "aten.reshape" else part for part in parts]
    if any(own.type != "aten.slice" for own in slices):
        return None
    whole: Node = slices[0].args[0]
    rows = [(whole, -whole.dims, row, row + 1, 1) for row in range(whole.shape[0])]
    return whole if [own.args for own in slices] == rows else None


def cat(g: Graph, parts: Sequence[Node], dim: int, dtype: Any) -> Node:
    parts = [cast(g, part, dtype) for part in parts if part.elements] or parts[:1]
    dim %= parts[0].dims
    shape = with_extent(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    if len(parts) == 1:
        return parts[0]
    if dim == 0 and (whole := _rejoined(parts)):
        return reshape(g, whole, shape)
    if len(parts) > MOST_INPUTS:
        starts = range(0, len(parts), MOST_INPUTS)
        return cat(g, [cat(g, parts[i : i + MOST_INPUTS], dim, dtype) for i in starts], dim, dtype)
    return g.shaped(shape, dtype, aten.cat.default, list(parts), dim - len(shape))


def put(g: Graph, x: Node, part: Node, dim: int, start: Any, end: Any, step: int = 1) -> Node:
    """`x` with another slice."""
    kept = range(x.shape[dim])[start:end:step]
    if step != 1:
        return g.call(aten.slice_scatter.default, x, part, dim, kept.start, kept.stop, step)
    around = [cut(g, x, dim, 0, kept.start), part, cut(g, x, dim, kept.start + len(kept), None)]
    return cat(g, around, dim, x.dtype)


def repeat(g: Graph, x: Node, counts: Sequence[int], is_inner: bool = False) -> Node:
    """Each dimension as a whole; or each of its elements, if `is_inner`."""
    extents = (1,) * (len(counts) - x.dims) + x.shape
    before: list[int] = []
    after: list[int] = []
    for extent, count in zip(extents, counts, strict=True):
        order = -1 if is_inner else 1
        before += [1, extent][::order] if count != 1 else [extent]
        after += [count, extent][::order] if count != 1 else [extent]
    shape = [extent * count for extent, count in zip(extents, counts, strict=True)]
    return reshape(g, expand(g, reshape(g, x, before), after), shape)

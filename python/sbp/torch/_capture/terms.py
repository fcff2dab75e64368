"""Finds out whether a batch's loss is a sum over its micro-batches, and in which shares.

It is if it adds up terms that each see one sample. The graphs for two sizes of batch show that: a
tensor has the samples in the dimension that differs between them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .graph import Node, ancestry, substitute

_PASSING = {"aten.reshape", "aten._to_copy", "aten.sum"}
_BY_FIRST_DIMENSION = {"aten.scaled_dot_product_attention", "aten.convolution"}


class _Term(NamedTuple):
    node: Node
    factor: float
    counts: tuple[Node, ...]  # scalars of the prelude that multiply or divide it


def _terms(node: Node, linear: set[Node], factor: float = 1, counts: Any = ()) -> list[_Term]:
    """It adds the ops that lead from them to `node` to `linear`."""
    operands: Any = *node.args, None, None
    x, y = operands[:2]
    if node.type == "aten.mul" and not x.is_learned:
        x, y = y, x
    is_scaled = node.type in ("aten.mul", "aten.div") and not node.kwargs and x.is_learned
    is_sum = node.type in ("aten.add", "aten.sub") and node.elements == 1
    if not node.has_gradient:
        return [_Term(node, factor, counts)]
    if node.type in _PASSING:
        parts = [(x, factor, counts)]
    elif node.type in ("aten.mean", "aten.neg"):
        parts = [(x, factor / node.args[2] if node.type == "aten.mean" else -factor, counts)]
    elif is_scaled and isinstance(y, int | float):
        parts = [(x, factor * y if node.type == "aten.mul" else factor / y, counts)]
    elif is_scaled and not y.is_learned and y.elements == 1:
        parts = [(x, factor, (*counts, y))]
    elif is_sum and isinstance(y, Node) and x.is_learned and y.is_learned:
        parts = [(x, factor, counts), (y, factor if node.type == "aten.add" else -factor, counts)]
    else:
        is_counted = node.type == "sbp.cross_entropy"
        return [_Term(node, factor, (*counts, node.args[4]) if is_counted else counts)]
    linear.add(node)
    return [term for own, *scale in parts if scale[0] for term in _terms(own, linear, *scale)]


def _numbers(node: Node) -> Any:
    if node.type == "sbp.fused":
        return getattr(node.function, "__self__", node.function).__dict__.get("_code")
    return node.is_pointwise and repr(substitute((node.args, node.kwargs), lambda _: None))


def _keeps_apart(node: Node, twin: Node, dim: int) -> bool:
    """Whether it does the same to each sample, whatever their number."""
    if _numbers(node) != _numbers(twin):
        return False
    if not node.is_learned or node.type == "aten.permute":
        return True
    if node.type in _BY_FIRST_DIMENSION:
        return dim == 0
    given = node.arguments
    along = given.get("dim", given.get("dims", [-1] if node.attributes.get("rows") else None))
    dims = [along] if isinstance(along, int) else along
    return dims is None or (bool(dims) and dim not in [d % node.dims for d in dims])


def _of_the_batch(loss: Node, other: Node) -> list[bool] | None:
    """For each term, whether it depends on the batch; or None if samples meet before the sum."""
    nodes, twins = ancestry([loss]), ancestry([other])
    if [(x.type, x.dims) for x in nodes] != [(x.type, x.dims) for x in twins]:
        return None
    linear: set[Node] = set()
    terms = _terms(loss, linear)
    each: set[Node] = set()  # have a dimension of samples
    pooled: set[Node] = set()  # depend on such, and have none
    for node, twin in zip(nodes, twins, strict=True):
        dims = [d for d in range(node.dims) if node.shape[d] != twin.shape[d]]
        sources = [*node.operands, *node.sides]
        if dims or (not node.dtype and not each.isdisjoint(sources)):
            each.add(node)
        elif not each.isdisjoint(sources) or not pooled.isdisjoint(sources):
            pooled.add(node)
        if node in linear or (not node.is_learned and node not in each):
            continue
        if node.type == "sbp.cross_entropy":
            is_apart = node in [term.node for term in terms] and not node.args[4].is_learned
        else:
            is_apart = node not in pooled and pooled.isdisjoint(sources) and len(dims) < 2
        if not is_apart or (dims and not _keeps_apart(node, twin, dims[0])):
            return None
    if any(x.is_random for term in terms for x in ancestry(term.counts)):
        return None
    return [term.node in each or term.node in pooled for term in terms]


@dataclass
class Shares:
    """A micro-batch's loss is scaled by `factor`, and takes its counts from the whole batch."""

    factor: float
    counts: dict[Node, tuple[Node, float]]  # the whole batch's node, and a factor on it


def shares_of(part: Node, whole: Node, other: Node, parts: int) -> Shares | None:
    """Of the losses of a micro-batch, the whole batch, and another of several samples."""
    depends = _of_the_batch(whole, other)
    small, large = _terms(part, set()), _terms(whole, set())
    if not depends or [len(x.counts) for x in small] != [len(x.counts) for x in large]:
        return None
    ratios = [
        y.factor / x.factor / (1 if own else parts)
        for x, y, own in zip(small, large, depends, strict=True)
    ]
    # A cross-entropy has a count of its own, which can make up for any difference.
    fixed = [r for r, x in zip(ratios, small, strict=True) if x.node.type != "sbp.cross_entropy"]
    if not all(math.isclose(ratio, fixed[0]) for ratio in fixed):
        return None
    shares = Shares(fixed[0] if fixed else 1.0, {})
    for x, y, ratio in zip(small, large, ratios, strict=True):
        shares.counts |= {a: (b, 1.0) for a, b in zip(x.counts, y.counts, strict=True)}
        if x.node.type == "sbp.cross_entropy":
            shares.counts[x.counts[-1]] = y.counts[-1], shares.factor / ratio
    return shares

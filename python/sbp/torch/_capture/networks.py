"""Products, norms, lookups and losses, each as the ops of a built-in model."""

import math
from typing import Any

import torch

from .graph import Graph, Node, aten
from .shapes import cast, expand, full, permute, reshape, tokens_apart, uncast


def arithmetic(g: Graph, op: Any, x: Any, y: Any, **kwargs: Any) -> Node:
    """Floats meet in one type."""
    made = g.call(op, x, y, **kwargs)
    if not made.is_learned or not made.dtype.is_floating_point:
        return made
    x, y = (cast(g, v, made.dtype) if isinstance(v, Node) and v.dims else v for v in (x, y))
    return g.shaped(made.shape, made.dtype, op, x, y, **kwargs)


def product(g: Graph, op: Any, x: Node, weight: Node, bias: Node | None = None) -> Node:
    """A bias is added apart, since inside a product each device would count it."""
    y = g.call(op, tokens_apart(x) if weight.dims == 2 else x, weight)
    shape = (*x.shape[:-1], y.shape[-1]) if weight.dims == 2 else y.shape
    if bias and bias.dims > 1:
        y = reshape(g, y, shape)
    return reshape(g, g.call(aten.add.Tensor, y, bias) if bias else y, shape)


def _unless_number(x: Any, type: str) -> tuple[Node, float] | None:
    """The operands of an op of this type, if the second is a number."""
    if isinstance(x, Node) and x.type == type and isinstance(x.args[1], int | float):
        return None if x.kwargs else (x.args[0], x.args[1])
    return None


def _normalised(g: Graph, x: Node, scale: Node) -> Node | None:
    """x * rsqrt(mean(x^2) + epsilon)"""
    shifted = _unless_number(scale.args[0], "aten.add") if scale.type == "aten.rsqrt" else None
    if not shifted or shifted[0].type != "aten.mean" or shifted[0].args[1] != [-1]:
        return None
    squared = _unless_number(shifted[0].args[0], "aten.pow")
    if not squared or squared[1] != 2 or uncast(squared[0]) is not uncast(x):
        return None
    return rms_norm(g, uncast(x), None, shifted[1])


def _with_gain(g: Graph, x: Node, gain: Node) -> Node | None:
    norm = uncast(x)
    if norm.type != "aten.rms_norm" or len(norm.args) > 1 or gain.shape != norm.shape[-1:]:
        return None
    weight, offset = _unless_number(gain, "aten.add") or (gain, 0)
    if not weight.dtype.is_floating_point:
        return None
    return rms_norm(g, norm.args[0], uncast(weight), norm.attributes["epsilon"], offset)


def multiply(g: Graph, x: Node, y: Any) -> Node:
    made = arithmetic(g, aten.mul.Tensor, x, y)
    for a, b in ((x, y), (y, x)) if made.is_learned and isinstance(y, Node) else ():
        if (norm := _normalised(g, a, b) or _with_gain(g, a, b)) and norm.shape == made.shape:
            return cast(g, norm, made.dtype)
    return made


def rms_norm(g: Graph, x: Node, gain: Node | None, epsilon: Any, offset: float = 0) -> Node:
    operands = (x, gain) if gain else (x,)
    given = {"epsilon": epsilon, "offset": offset, "has_offset": offset != 0}
    return g.op("aten.rms_norm", x.shape, x.dtype, *operands, **given)


def _sum_over(x: torch.Tensor, dim: list[int], count: int) -> torch.Tensor:
    return x.sum(dim, keepdim=True) / count


def reduce(g: Graph, x: Node, dims: Any, is_mean: bool) -> Node:
    """It keeps the dimensions. A shard's mean is its term of the whole one."""
    dims = sorted(d % x.dims - x.dims for d in dims or range(x.dims)) if x.dims else []
    if not dims:
        return x
    made = g.call(aten.sum.dim_IntList, x, dims, True)
    if is_mean:
        made.type, made.function = "aten.mean", _sum_over
        made.args = x, dims, x.elements // max(1, made.elements)
    made.attributes["dim"] = dims
    return made


def _check_range(ids: torch.Tensor, count: int) -> None:
    """Raises as a lookup in the whole table would, on every rank, and without waiting for a GPU."""
    torch.nn.functional.embedding(ids, torch.zeros(1, 1, device=ids.device).expand(count, 1))


def embedding(g: Graph, table: Node, ids: Node, padding: int = -1) -> Node:
    if not ids.is_learned:
        g.checks.append(g.shaped((), None, _check_range, ids, table.shape[0]))
    shape = (*ids.shape, table.shape[1])
    return g.op("aten.embedding", shape, table.dtype, ids, table, padding=padding)


def look_up(g: Graph, x: Node, indices: list[Any]) -> Node | None:
    """x[:, i, j], where the indices stand side by side and hold integers."""
    dims = [d for d, index in enumerate(indices) if index]
    if dims != list(range(dims[0], dims[-1] + 1)) or any(
        indices[d].dtype in (torch.bool, torch.uint8) for d in dims
    ):
        return None
    ids = None
    for d in dims:
        own = cast(g, indices[d], torch.int64)
        wrapped = g.call(aten.add.Tensor, own, x.shape[d])
        own = g.call(aten.where.self, g.call(aten.lt.Scalar, own, 0), wrapped, own)
        if len(dims) > 1 and not own.is_learned:
            g.checks.append(g.shaped((), None, _check_range, own, x.shape[d]))
        ids = g.call(aten.add.Tensor, g.call(aten.mul.Tensor, ids, x.shape[d]), own) if ids else own
    assert ids
    before, after = x.shape[: dims[0]], x.shape[dims[-1] + 1 :]
    rows = math.prod(x.shape[d] for d in dims)
    if before or not x.dtype.is_floating_point:
        merged, flat = reshape(g, x, (*before, rows, *after)), reshape(g, ids, [ids.elements])
        found = g.call(aten.index_select.default, merged, len(before), flat)
    else:
        found = embedding(g, reshape(g, x, (rows, math.prod(after))), ids)
    return reshape(g, found, (*before, *ids.shape, *after))


def masked_scatter(g: Graph, x: Node, mask: Node, source: Node) -> Node:
    """Where whole rows are replaced, as an image's tokens are, it is a lookup of rows."""
    while mask.type == "aten.expand":
        mask = mask.args[0]
    width = x.shape[-1] if mask.shape[-1:] == (1,) and source.elements % x.shape[-1] == 0 else 1
    mask = expand(g, mask, (*x.shape[:-1], x.shape[-1] // width))
    places = g.call(aten.cumsum.default, reshape(g, mask, [mask.elements]), 0)
    ids = g.call(aten.clamp_min.default, g.call(aten.sub.Tensor, places, 1), 0)
    ids = reshape(g, ids, x.shape[:-1] if width > 1 else x.shape)
    rows = embedding(g, reshape(g, source, (source.elements // width, width)), ids)
    return g.call(aten.where.self, mask, reshape(g, rows, x.shape), x)


def cross_entropy(g: Graph, logits: Node, labels: Node, ignored: int, is_mean: bool) -> Node:
    """In three ops, so that the vocabulary may stay split. They work in fp32."""
    if logits.dims > 2:
        logits = permute(g, logits, [0, *range(2, logits.dims), 1])
    logits = uncast(tokens_apart(logits))
    labels = reshape(g, labels, logits.shape[:-1])
    is_counted = g.call(aten.ne.Scalar, labels, ignored)
    if not labels.is_learned:
        known = g.call(aten.mul.Tensor, labels, is_counted)
        g.checks.append(g.shaped((), None, _check_range, known, logits.shape[-1]))
    labels = g.call(
        aten.masked_fill.Scalar, labels, g.call(aten.logical_not.default, is_counted), -1
    )
    count = reshape(g, reduce(g, is_counted, None, False), ()) if is_mean else None
    shift = g.op("sbp.row_max", labels.shape, torch.float32, logits)
    total = g.op("sbp.softmax_terms", labels.shape, torch.float32, logits, shift, labels)
    picked = g.later_output(total, "label_logit", torch.float32)
    terms = shift, total, picked, labels, count or full(g, (), 1, torch.int64)
    return g.op("sbp.cross_entropy", (), torch.float32, *terms, is_mean=is_mean)


def divide(g: Graph, x: Node, y: Any) -> Node:
    """A loss that is given its count of labels has the ops of one that counts them."""
    is_sum = x.type == "sbp.cross_entropy" and not x.attributes["is_mean"] and x.args[4].is_fixed
    if not is_sum or not isinstance(y, Node) or y.is_learned or y.dims or y.is_fixed:
        return arithmetic(g, aten.div.Tensor, x, y)
    count = g.shaped((), y.dtype, aten.reshape.default, y, ())  # which has the same name
    return g.op(x.type, (), x.dtype, *x.args[:4], count, is_mean=False)


def experts(g: Graph, module: Any, operands: list[Node], activate: Any) -> Node:
    """Where it gives the same result, the gates weigh the hidden units, so that backward needs no
    expert's output."""
    given, choices, weights, up, down, *biases = operands
    x = tokens_apart(given)
    tokens, count = x.shape[:-1], up.shape[0]
    choices, weights = (reshape(g, own, (*tokens, own.shape[-1])) for own in (choices, weights))
    gates = g.op("sbp.spread", (*tokens, count), weights.dtype, choices, weights, experts=count)
    mask = g.later_output(gates, "mask", torch.bool)
    rows = g.op("sbp.dispatch", (*gates.shape, x.shape[-1]), x.dtype, x, mask)
    for index, weight in enumerate((up, down)):
        is_turned = bool(module.is_transposed)
        shape = (*gates.shape, weight.shape[2 if is_turned else 1])
        weight = cast(g, weight, rows.dtype)
        rows = g.op("sbp.expert_linear", shape, rows.dtype, rows, weight, transposed=is_turned)
        if biases:
            rows = g.op("sbp.expert_bias", shape, rows.dtype, rows, biases[index])
        if index == 0:
            rows = activate(module._apply_gate if module.has_gate else module.act_fn, rows)
        if index == 0 and not biases:
            each = cast(g, reshape(g, gates, (*gates.shape, 1)), rows.dtype)
            rows = g.call(aten.mul.Tensor, rows, each)
    return reshape(
        g, g.op("sbp.combine", x.shape, x.dtype, rows, gates if biases else mask), given.shape
    )

"""The ops whose call on a shard is not their call on the whole tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._capture.graph import substitute
from .._capture.prelude import broadcast_to
from .attention import attend
from .ranks import extents
from .site import Site

_PARTS = 16  # in which the loss takes the logits to fp32
_TAKE_ANY_STRIDES = {
    f"aten.{name}"
    for name in ["linear", "matmul", "permute", "slice", "cat", "sum", "mean", "detach", "einsum"]
}


def _as_exported(site: Site, *operands: Tensor) -> Any:
    """The model's own calls of contiguous() are gone, and some kernels need them."""
    is_strided = site.node.type in _TAKE_ANY_STRIDES or site.node.is_pointwise
    rest = iter(operands if is_strided else [x.contiguous() for x in operands])
    args, kwargs = substitute((site.node.args, site.node.kwargs), lambda _: next(rest))
    return site.node.function(*args, **kwargs)


@functools.lru_cache(256)
def _compiled(function: Any, backend: Any) -> Any:
    return torch.compile(function, backend=backend)


def _fused(site: Site, *operands: Tensor) -> Any:
    node = site.node
    sides = []
    for side in node.sides:
        region = broadcast_to(side, site.output)
        if node.attributes["rows"] and side.dims:
            region = (*region[:-1], (0, side.shape[-1]))
        if (key := (side, region)) not in site.masks:
            site.masks[key] = site.prelude.part(side, region)
        sides.append(site.masks[key])
    return (_compiled(node.function, site.backend) if site.backend else node.function)(
        *operands, *sides
    )


def _normalize(x: Tensor, gain: Any, epsilon: float, offset: float) -> Tensor:
    if gain is None or (gain.dtype == x.dtype and not offset):
        return functional.rms_norm(x, x.shape[-1:], gain, epsilon)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return functional.rms_norm(wide, x.shape[-1:], gain.to(wide.dtype) + offset, epsilon).to(
        x.dtype
    )


def _rms_norm(site: Site, x: Tensor, gain: Any = None) -> Any:
    given = site.node.attributes
    function = _compiled(_normalize, site.backend) if site.backend else _normalize
    return function(x, gain, given["epsilon"], given["offset"])


def _embedding(site: Site, ids: Tensor, table: Tensor) -> Tensor:
    (start, end), padding = site.regions[1][0], site.node.attributes["padding"]
    padding = padding - start if start <= padding < end else None
    if end - start == site.node.args[1].shape[0]:
        return functional.embedding(ids, table, padding)
    is_elsewhere = (ids < start) | (ids >= end)
    rows = functional.embedding((ids - start).masked_fill(is_elsewhere, 0), table, padding)
    return rows.masked_fill(is_elsewhere.unsqueeze(-1), 0)


class _SoftmaxTerms(torch.autograd.Function):
    """Over a shard of the vocabulary: the sum of the exponentials, and the label's logit."""

    @staticmethod
    def _exponentials(logits: Tensor, shift: Tensor) -> Any:
        rows, shifts = logits.reshape(-1, logits.shape[-1]), shift.reshape(-1, 1)
        each = max(-(-len(rows) // _PARTS), 2**18 // rows.shape[1])
        for start in range(0, len(rows), each):
            part = slice(start, start + each)
            yield part, (rows[part] - shifts[part]).exp_()

    @staticmethod
    def forward(ctx: Any, logits: Tensor, shift: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        is_own = (ids >= 0) & (ids < logits.shape[-1])
        ids = ids.where(is_own, 0).unsqueeze(-1)
        ctx.save_for_backward(logits, shift, ids, is_own)
        total = torch.cat([x.sum(1) for _, x in _SoftmaxTerms._exponentials(logits, shift)])
        picked = logits.gather(-1, ids).squeeze(-1).to(total.dtype)
        return total.view(shift.shape), picked.where(is_own, 0)

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_picked: Tensor) -> tuple[Tensor, None, None]:
        logits, shift, ids, is_own = ctx.saved_tensors
        gradient = logits.new_empty(shift.numel(), logits.shape[-1])
        of_total, of_picked = of_total.reshape(-1, 1), of_picked.where(is_own, 0).reshape(-1, 1)
        for part, own in _SoftmaxTerms._exponentials(logits, shift):
            own.mul_(of_total[part]).scatter_add_(1, ids.view(-1, 1)[part], of_picked[part])
            gradient[part] = own
        return gradient.view(logits.shape), None, None


def _cross_entropy(_: Site, shift: Any, total: Any, picked: Any, labels: Any, count: Any) -> Any:
    return (total.log() + shift - picked).where(labels >= 0, 0).sum() / count


def _spread(site: Site, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    gates = weights.reshape(-1, 1)[site.routing.order]
    return gates, torch.ones_like(gates, dtype=torch.uint8)


def _expert_linear(site: Site, rows: Tensor, weights: Tensor) -> Tensor:
    matrices = weights if site.node.attributes["transposed"] else weights.transpose(1, 2)
    counts = site.routing.experts(site.regions[0]).bincount(minlength=len(weights))
    is_aligned = all(size * rows.element_size() % 16 == 0 for size in weights.shape[1:])
    if is_aligned and rows.dtype == torch.bfloat16:
        ends = counts.cumsum(0, dtype=torch.int32)
        return functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    pairs = zip(rows.split(counts.tolist()), matrices.unbind(), strict=True)
    return torch.cat([own @ matrix for own, matrix in pairs])


def _combine(site: Site, rows: Tensor, gates: Tensor) -> Tensor:
    shape = extents(site.output)
    rows = rows * gates.to(rows.dtype) if gates.is_floating_point() else rows
    sums = rows.new_zeros(shape).view(-1, shape[-1])
    return sums.index_put((site.routing.tokens(site.regions[0]),), rows, accumulate=True).view(
        shape
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "aten.expand": lambda site, x: x.expand(extents(site.output)),
    "aten.dropout": lambda site, x: torch.native_dropout(x, site.node.args[1], True)[0],
    "aten.embedding": _embedding,
    "aten.scaled_dot_product_attention": attend,
    "aten.rms_norm": _rms_norm,
    "sbp.fused": _fused,
    "sbp.row_max": lambda _, x: x.amax(-1).to(torch.promote_types(x.dtype, torch.float32)),
    "sbp.softmax_terms": lambda site, logits, shift, labels: _SoftmaxTerms.apply(
        logits, shift.detach(), labels - site.regions[0][-1][0]
    ),
    "sbp.cross_entropy": _cross_entropy,
    "sbp.spread": _spread,
    "sbp.dispatch": lambda site, x, _: x.flatten(0, -2).index_select(
        0, site.routing.tokens(site.output)
    ),
    "sbp.expert_linear": _expert_linear,
    "sbp.expert_bias": lambda site, rows, bias: rows + bias[site.routing.experts(site.output)],
    "sbp.combine": _combine,
}


def kernel_of(node: Any) -> Callable[..., Any]:
    if node.function is None or node.type in ("aten.expand", "aten.dropout", "sbp.fused"):
        return KERNELS.get(node.type, _as_exported)
    return _as_exported


def runs_again(node: Any) -> bool:
    """Whether backward does, since autograd would save more than the inputs."""
    is_norm = node.type == "aten.rms_norm" and node.function is None
    return is_norm or (node.type == "sbp.fused" and not node.attributes["linear"])

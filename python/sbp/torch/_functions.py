"""The functions that run on local shards, under the plan's signature.

DTensor's own rules would pick other layouts for them, or have none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ._shards import Placements, evened, joined, local, seed_of_shard, seeded, split_dim, start_of


@dataclass(frozen=True)
class Site:
    """What the plan says of the module that is running. What is None is left as it comes."""

    mesh: DeviceMesh
    inputs: list[list[Placement]] | None = None  # of its op
    output: list[Placement] | None = None  # as the op's consumers take it
    attention: list[Placement] | None = None  # the queries', as (samples, positions, heads, depth)

    def wishes(self, *tensors: DTensor) -> list[Placements]:
        if self.inputs and len(self.inputs) == len(tensors):
            return list(self.inputs)
        return [tensor.placements for tensor in tensors]

    def settle(self, tensor: DTensor) -> DTensor:
        wanted = evened(self.output or tensor.placements, tensor.shape, self.mesh)
        return tensor.redistribute(placements=wanted)


def _signature(
    site: Site, x: DTensor, weight: DTensor, rows: int, summed: int, x_summed: Placement
) -> tuple[list[Placement], list[Placement], list[Placement]]:
    """Of a product with a matrix, whose dimension `summed` goes. `x` keeps its first `rows`."""
    own, table, out = [], [], []
    for of_x, of_weight in zip(*site.wishes(x, weight), strict=True):
        dim = split_dim(of_x)
        row: tuple[Placement, Placement, Placement] = (Replicate(), Replicate(), Replicate())
        if dim is not None and dim < rows:
            row = (of_x, Replicate(), of_x)
        elif split_dim(of_weight) == summed:
            row = (x_summed, of_weight, Partial())
        elif split_dim(of_weight) == 1 - summed:
            row = (Replicate(), of_weight, Shard(rows))
        own.append(row[0])
        table.append(row[1])
        out.append(row[2])
    return own, table, out


def linear(
    site: Site,
    input: DTensor,
    weight: DTensor,
    bias: DTensor | None = None,
    *,
    summed: int = 1,
) -> DTensor:
    """With `summed` 0 the weight is (in, out), as GPT-2 stores it."""
    last = input.ndim - 1
    of_x, of_weight, out = _signature(site, input, weight, last, summed, Shard(last))

    def product(x: DTensor, w: DTensor) -> torch.Tensor:
        matrix = local(w, of_weight, out)
        return functional.linear(local(x, of_x, out), matrix if summed else matrix.T)

    # A gathered weight is not held for backward, which gathers it again.
    if list(weight.placements) != of_weight and torch.is_grad_enabled():
        shard = checkpoint(product, input, weight, use_reentrant=False, preserve_rng_state=False)
    else:
        shard = product(input, weight)
    shape = (*input.shape[:-1], weight.shape[1 - summed])
    result = site.settle(joined(shard, site.mesh, out, shape))
    if bias is None:
        return result
    out = list(result.placements)
    of_bias = [Shard(0) if split_dim(p) == last else Replicate() for p in out]
    shard = result.to_local() + local(bias, of_bias, out).to(result.dtype)
    return joined(shard, site.mesh, out, result.shape)


def _check_range(ids: torch.Tensor, count: int) -> None:
    """Raises as a lookup in the whole table would, on every rank, and without waiting for a GPU."""
    functional.embedding(ids, torch.zeros(1, 1, device=ids.device).expand(count, 1))


def embedding(
    site: Site, input: DTensor, weight: DTensor, padding_idx: int | None = None, **options: Any
) -> DTensor:
    if options.get("max_norm") or options.get("scale_grad_by_freq") or options.get("sparse"):
        raise NotImplementedError("sbp shards only plain, dense embeddings")
    _check_range(input.full_tensor(), weight.shape[0])
    of_ids, of_table, out = _signature(site, input, weight, input.ndim, 0, Replicate())
    table = local(weight, of_table, out)
    start, rows = start_of(weight.shape[0], 0, site.mesh, of_table), table.shape[0]
    ids = local(input, of_ids, out) - start
    padding = None if padding_idx is None else padding_idx % weight.shape[0] - start
    if padding is not None and not 0 <= padding < rows:
        padding = None
    if rows == weight.shape[0]:
        shard = functional.embedding(ids, table, padding)
    else:
        is_elsewhere = (ids < 0) | (ids >= rows)
        if not rows:
            table = functional.pad(table, (0, 0, 0, 1))
        shard = functional.embedding(ids.masked_fill(is_elsewhere, 0), table, padding)
        shard = shard.masked_fill(is_elsewhere.unsqueeze(-1), 0)
    return site.settle(joined(shard, site.mesh, out, (*input.shape, weight.shape[1])))


def _spread(tensor: DTensor, dims: int, out: Placements) -> torch.Tensor:
    """The local operand of a function that broadcasts it to `dims`, and whose result is `out`."""
    added = dims - tensor.ndim
    own = [
        Shard(p.dim - added)
        if type(p) is Shard and p.dim >= added and tensor.shape[p.dim - added] > 1
        else Replicate()
        for p in out
    ]
    return local(tensor, own, out)


def matmul(site: Site, input: DTensor, other: DTensor) -> torch.Tensor:
    """Keeps the splits of the leading dimensions, as attention without a fused kernel has them."""
    if min(input.ndim, other.ndim) < 3 or input.ndim != other.ndim:
        return torch.matmul(input, other)
    leading = list(map(max, input.shape[:-2], other.shape[:-2]))
    out = evened(input.placements, leading, site.mesh)
    shard = _spread(input, input.ndim, out) @ _spread(other, input.ndim, out)
    return joined(shard, site.mesh, out, (*leading, input.shape[-2], other.shape[-1]))


def reshape(site: Site, input: DTensor, *args: Any, **options: Any) -> torch.Tensor:
    """A split stays if its dimension begins where one of the result does, and both are even."""
    if args and isinstance(args[0], torch.dtype):
        return input.view(args[0])
    shape = torch.empty(input.shape, device="meta").reshape(*args, **options).shape
    beginning = {math.prod(shape[:dim]): dim for dim in range(len(shape))}
    source = evened(input.placements, input.shape, site.mesh)
    moved = [
        beginning.get(math.prod(input.shape[: p.dim])) if type(p) is Shard else None for p in source
    ]
    out = evened([Replicate() if dim is None else Shard(dim) for dim in moved], shape, site.mesh)
    source = [p if kept.is_shard() else Replicate() for p, kept in zip(source, out, strict=True)]
    extents = list(shape)
    for placement, size in zip(out, site.mesh.shape, strict=True):
        if type(placement) is Shard:
            extents[placement.dim] //= size
    return joined(local(input, source, out).reshape(extents), site.mesh, out, shape)


def attention(
    site: Site,
    query: DTensor,
    key: DTensor,
    value: DTensor,
    attn_mask: DTensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **options: Any,
) -> DTensor:
    """Operands are (samples, heads, positions, depth). Split positions become split heads."""
    wishes = site.attention or query.placements
    out = evened(
        [Shard(min(1, p.dim)) if type(p) is Shard else Replicate() for p in wishes],
        (query.shape[0], math.gcd(query.shape[1], key.shape[1])) if query.ndim == 4 else (),
        site.mesh,
    )
    mask = None if attn_mask is None else _spread(attn_mask, query.ndim, out)
    q, k, v = (local(tensor, out, out) for tensor in (query, key, value))
    with seeded(seed_of_shard(site.mesh, out), q.device):
        shard = functional.scaled_dot_product_attention(q, k, v, mask, dropout_p, *args, **options)
    return joined(shard, site.mesh, out, (*query.shape[:-1], value.shape[-1]))


def dropout(
    site: Site, input: DTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> DTensor:
    if not training or p == 0:
        return input
    out = evened(input.placements, input.shape, site.mesh)
    shard = local(input, out, out)
    with seeded(seed_of_shard(site.mesh, out), shard.device):
        return joined(functional.dropout(shard, p), site.mesh, out, input.shape)


def cross_entropy(
    site: Site,
    input: DTensor,
    target: DTensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> torch.Tensor:
    """The logits stay split, along rows and along the vocabulary. The loss is a plain tensor."""
    mesh, labels = site.mesh, target.full_tensor()
    has_options = any(isinstance(v, torch.Tensor) or v for v in options.values())
    if input.ndim != 2 or labels.ndim != 1 or has_options:
        options = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in options.items()}
        return functional.cross_entropy(
            input.full_tensor(), labels, ignore_index=ignore_index, reduction=reduction, **options
        )
    placements = evened(input.placements, input.shape, mesh)
    logits = local(input, placements, placements)
    if torch.is_autocast_enabled(logits.device.type):
        logits = logits.float()
    is_counted = labels != ignore_index
    _check_range(labels.where(is_counted, 0), input.shape[1])
    rows, columns = logits.shape
    ids = labels.narrow(0, start_of(len(labels), 0, mesh, placements), rows)
    ids = ids - start_of(input.shape[1], 1, mesh, placements)
    picked = logits.gather(1, ids.clamp(0, columns - 1).unsqueeze(1)).squeeze(1)
    terms = torch.stack([logits.logsumexp(1), picked.where((ids >= 0) & (ids < columns), 0)], 1)
    shape = (len(labels), input.shape[1] // columns, 2)
    terms = joined(terms.unsqueeze(1), mesh, placements, shape).full_tensor()
    losses = (terms[..., 0].logsumexp(1) - terms[..., 1].sum(1)).where(is_counted, 0)
    if reduction == "none":
        return losses
    return losses.sum() / (is_counted.sum() if reduction == "mean" else 1)


FUNCTIONS: dict[Callable[..., Any], Callable[..., torch.Tensor]] = {
    functional.linear: linear,
    functional.embedding: embedding,
    functional.scaled_dot_product_attention: attention,
    functional.dropout: dropout,
    torch.matmul: matmul,
    torch.Tensor.matmul: matmul,
    torch.reshape: reshape,
    torch.Tensor.reshape: reshape,
    torch.Tensor.view: reshape,
    functional.cross_entropy: cross_entropy,
}

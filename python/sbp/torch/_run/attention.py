"""Attention on a shard of the samples, the queries and the heads."""

from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from .._capture.prelude import broadcast_to
from .site import Site

_ROWS = 512  # of a mask that are looked at together, and of queries that share their keys


class _Block(NamedTuple):
    queries: slice  # of the shard's
    keys: slice
    mask: Any = None
    is_causal: bool = False


def _causal(first: int, count: int, keys: int, device: torch.device) -> _Block:
    if not first:
        return _Block(slice(None), slice(count), None, True)
    if first + count <= keys:
        return _Block(slice(None), slice(first + count), causal_lower_right(count, first + count))
    seen = torch.ones(count, keys, dtype=torch.bool, device=device).tril(first)
    return _Block(slice(None), slice(None), seen)


def _look_at_mask(site: Site, dtype: torch.dtype) -> list[_Block]:
    """A mask that is causal or hides nothing is left out, which lets PyTorch use flash attention.
    Under a window, a block of queries meets only the keys that it sees."""
    samples, (first, end), heads, _ = site.output
    keys, mask, device = site.regions[1][1][1], site.node.sides[0], site.prelude.device

    def rows(start: int, stop: int, among: tuple[int, int] = (0, keys)) -> torch.Tensor:
        return site.prelude.part(mask, broadcast_to(mask, (samples, heads, (start, stop), among)))

    if mask.dtype != torch.bool:
        return [_Block(slice(None), slice(None), rows(first, end).to(dtype))]
    bounds = [(start, min(start + _ROWS, end)) for start in range(first, end, _ROWS)]
    places, facts = torch.arange(keys, device=device), []
    for start, stop in bounds:
        seen = rows(start, stop)
        causal = places <= torch.arange(start, stop, device=device).unsqueeze(1)
        met = seen.flatten(0, 2).any(0)
        reach = places.where(met, keys - 1).min(), places.where(met, 0).max() + 1
        facts.append(torch.stack([(seen == causal).all(), seen.all(), *reach]))
    window, is_causal = site.node.attributes["window"], site.node.attributes["causal"]
    if is_fake(places):
        found = [[is_causal and not window, not is_causal and not window, 0, keys] for _ in bounds]
    else:
        found = torch.stack(facts).tolist()
    if all(own[1] for own in found):
        return [_Block(slice(None), slice(None))]
    if all(own[0] for own in found):
        return [_causal(first, end - first, keys, device)]
    if not window:
        bounds, found = [(first, end)], [[False, False, 0, keys]]
    blocks = []
    for (start, stop), (_, _, low, high) in zip(bounds, found, strict=True):
        seen = rows(start, stop, among := (min(low, high - 1), high))
        added = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)
        blocks.append(_Block(slice(start - first, stop - first), slice(*among), added))
    return blocks


def _own_heads(site: Site, x: torch.Tensor, may_share: bool) -> torch.Tensor:
    """The keys or the values for this shard's query heads."""
    (start, end), (first, _) = site.output[2], site.regions[1][2]
    each = site.node.shape[2] // site.node.args[1].shape[2]
    low, high = start // each - first, (end - 1) // each + 1 - first
    is_regular = high - low == 1 or start % each == end % each == 0
    if each == 1 or (is_regular and may_share):
        return x if high - low == x.shape[1] else x[:, low:high]
    return x.index_select(1, torch.arange(start, end, device=x.device) // each - first)


def attend(site: Site, q: Any, k: Any, v: Any, bias: Any = None) -> torch.Tensor:
    given, (first, end) = site.node.attributes, site.output[1]
    blocks = [_Block(slice(None), slice(None), bias)]
    if site.node.sides:
        key = site.node.sides[0], site.output[:3], q.dtype
        if key not in site.masks:
            site.masks[key] = _look_at_mask(site, q.dtype)
        blocks = site.masks[key]
    elif given["is_causal"]:
        blocks = [_causal(first, end - first, k.shape[1], q.device)]
    may_share = q.device.type == "cpu" or blocks[0].mask is None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = _own_heads(site, k, may_share), _own_heads(site, v, may_share)
    parts = [
        scaled_dot_product_attention(
            q[:, :, block.queries],
            k[:, :, block.keys],
            v[:, :, block.keys],
            block.mask,
            given["dropout"],
            block.is_causal,
            scale=given["scale"],
            enable_gqa=k.shape[1] != q.shape[1],
        ).transpose(1, 2)
        for block in blocks
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

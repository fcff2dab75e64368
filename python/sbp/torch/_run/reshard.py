"""One step of a route. A rank owes each peer what its old shard has of the peer's new one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from .._capture.prelude import Region, narrowed
from .ranks import BROADCAST, PARTIAL_MAX, Layout, Ranks, extents

Finish = Callable[[], torch.Tensor]


def overlap(a: Region, b: Region) -> Region:
    starts = [max(x[0], y[0]) for x, y in zip(a, b, strict=True)]
    return tuple((s, max(s, min(x[1], y[1]))) for s, x, y in zip(starts, a, b, strict=True))


def within(part: Region, whole: Region) -> Region:
    """An empty part lies at the start."""
    pairs = zip(part, whole, strict=True)
    return tuple((a - at, b - at) if b > a else (0, 0) for (a, b), (at, _) in pairs)


class Step:
    """What does not depend on the data."""

    def __init__(self, entry: dict[str, Any], shape: Sequence[int], ranks: Ranks) -> None:
        self.collective: str = entry["collective"]
        self.axes: int = entry["axes"]
        before: Layout = tuple(entry["from"])
        after: Layout = tuple(entry["to"])
        self.is_local = self.collective in ("slice", "zero_fill")
        self.group = None if self.is_local else ranks.group(self.axes, bool(entry["is_background"]))
        self.operation = dist.ReduceOp.MAX if PARTIAL_MAX in before else dist.ReduceOp.SUM
        self.old, self.new = ranks.region(shape, before), ranks.region(shape, after)
        copies = self.axes & ranks.axes(before, BROADCAST)
        self.sent: list[Region] = []  # by peer, in the whole tensor
        self.received: list[Region] = []
        nothing = ((0, 0),) * len(shape)
        for peer in [ranks.coordinate] if self.is_local else ranks.peers(self.axes):
            pairs = enumerate(zip(peer, ranks.coordinate, strict=True))
            deals = all(theirs == own for axis, (theirs, own) in pairs if copies >> axis & 1)
            self.sent.append(
                overlap(self.old, ranks.region(shape, after, peer)) if deals else nothing
            )
            self.received.append(
                overlap(ranks.region(shape, before, peer), self.new) if deals else nothing
            )
        self.is_dropped = self.collective == "zero_fill" and not ranks.is_first(copies)


def _count(region: Region) -> int:
    return math.prod(extents(region))


def _axis_of(parts: list[Region], whole: Region) -> int | None:
    """The one dimension along which they make up the whole, in their order."""
    dims = {d for part in parts for d, own in enumerate(part) if own != whole[d]}
    if len(dims) != 1:
        return None
    dim = dims.pop()
    ends = [whole[dim][0], *(part[dim][1] for part in parts)]
    return dim if ends == [*(part[dim][0] for part in parts), whole[dim][1]] else None


def _are_in_a_row(parts: list[Region], whole: Region) -> bool:
    """Whether they follow each other in the whole's memory."""
    dim = _axis_of(parts, whole)
    return dim is not None and _count(whole[:dim]) == 1


def _pack(tensor: torch.Tensor, whole: Region, parts: list[Region], each: int = 0) -> torch.Tensor:
    """With `each`, a part is padded to so many elements."""
    is_even = all(_count(part) == (each or _count(parts[0])) for part in parts)
    if (is_even or not each) and _are_in_a_row(parts, whole):
        return tensor.reshape(-1)
    pieces = [narrowed(tensor, within(part, whole)) for part in parts]
    if is_even and all(piece.shape == pieces[0].shape for piece in pieces):
        return torch.stack(pieces).reshape(-1)
    sizes = [each or piece.numel() for piece in pieces]
    packed = tensor.new_zeros(sum(sizes))
    for room, piece in zip(packed.split(sizes), pieces, strict=True):
        room[: piece.numel()].view(piece.shape).copy_(piece)
    return packed


def _unpack(
    packed: torch.Tensor, whole: Region, parts: list[Region], each: int = 0
) -> torch.Tensor:
    if packed.numel() == _count(whole) and _are_in_a_row(parts, whole):
        return packed.view(extents(whole))
    rooms = packed.split([each or _count(part) for part in parts])
    pieces = [r[: _count(p)].view(extents(p)) for r, p in zip(rooms, parts, strict=True)]
    if (dim := _axis_of(parts, whole)) is not None:
        return torch.cat(pieces, dim)
    tensor = packed.new_empty(extents(whole))
    for piece, part in zip(pieces, parts, strict=True):
        narrowed(tensor, within(part, whole)).copy_(piece)
    return tensor


def after(work: Any, finish: Finish) -> Finish:
    def wait() -> torch.Tensor:
        work.wait()
        return finish()

    return wait


def _locally(step: Step, tensor: torch.Tensor) -> Finish:
    part = step.sent[0]
    made = (tensor.new_empty if part == step.new and not step.is_dropped else tensor.new_zeros)(
        extents(step.new)
    )
    if not step.is_dropped:
        narrowed(made, within(part, step.new)).copy_(narrowed(tensor, within(part, step.old)))
    return lambda: made


def all_reduce(group: Any, tensor: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> Finish:
    return after(dist.all_reduce(tensor, operation, group, async_op=True), lambda: tensor)


def prefers_all_to_all(group: Any) -> bool:
    """Gloo's takes a third of the time of its own all-gather, or of its reduce-scatter."""
    return bool(dist.get_backend(group) == "gloo")


class _Batch:
    """Gloo's collectives are slow to start, and overlap little. So those that are begun on a group
    travel as one, when the first is awaited."""

    open: ClassVar[dict[Any, "_Batch"]] = {}

    def __init__(self) -> None:
        self.parts: list[torch.Tensor] = []

    @staticmethod
    def exchange(group: Any, rows: torch.Tensor) -> Finish:
        """A row for each peer, and then one from each."""
        key = group, rows.dtype
        batch = _Batch.open.setdefault(key, _Batch())
        index = len(batch.parts)
        batch.parts.append(rows)

        def finish() -> torch.Tensor:
            if _Batch.open.get(key) is batch:
                del _Batch.open[key]
                sent = torch.cat(batch.parts, 1)
                dist.all_to_all_single(arrived := torch.empty_like(sent), sent, group=group)
                batch.parts = list(arrived.split([own.shape[1] for own in batch.parts], 1))
            return batch.parts[index]

        return finish


def _all_gather(step: Step, tensor: torch.Tensor) -> Finish:
    each = max(map(_count, step.received))
    own = tensor.reshape(-1)
    if len(own) < each:
        own = torch.cat([own, own.new_zeros(each - len(own))])
    if not each:
        return lambda: own.new_empty(extents(step.new))
    if prefers_all_to_all(step.group):
        rows = _Batch.exchange(step.group, own.expand(len(step.sent), each))
        return lambda: _unpack(rows().reshape(-1), step.new, step.received, each)
    gathered = own.new_empty(each * len(step.received))
    work = dist.all_gather_into_tensor(gathered, own.contiguous(), step.group, async_op=True)
    return after(work, lambda: _unpack(gathered, step.new, step.received, each))


def _reduce_scatter(step: Step, tensor: torch.Tensor) -> Finish:
    each = max(map(_count, step.sent))
    own = tensor.new_empty(each)
    if not each:
        return lambda: own.view(extents(step.new))
    packed = _pack(tensor, step.old, step.sent, each).contiguous()
    if not prefers_all_to_all(step.group) or step.operation != dist.ReduceOp.SUM:
        work = dist.reduce_scatter_tensor(own, packed, step.operation, step.group, async_op=True)
        return after(work, lambda: own[: _count(step.new)].view(extents(step.new)))
    terms = _Batch.exchange(step.group, packed.view(len(step.sent), each))
    return lambda: terms().sum(0)[: _count(step.new)].view(extents(step.new))


def _exchange(step: Step, tensor: torch.Tensor) -> Finish:
    sent, received = ([_count(part) for part in own] for own in (step.sent, step.received))
    packed, arrived = (
        _pack(tensor, step.old, step.sent).contiguous(),
        tensor.new_empty(sum(received)),
    )
    work = dist.all_to_all_single(arrived, packed, received, sent, step.group, async_op=True)
    return after(work, lambda: _unpack(arrived, step.new, step.received))


_COLLECTIVES = {
    "slice": _locally,
    "zero_fill": _locally,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _exchange,
    "exchange": _exchange,
}


def begin(step: Step, tensor: torch.Tensor) -> Finish:
    return _COLLECTIVES[step.collective](step, tensor)

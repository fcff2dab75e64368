"""Routed rows. Of a tensor with a row for each token and expert, a rank stores the chosen rows of
its shard, as a matrix, expert by expert. Both ends of a reshard find those from the choices."""

import math

import torch
import torch.distributed as dist

from .._capture.prelude import Region
from .ranks import Layout, Ranks
from .reshard import Finish, Step, after, within


class Routing:
    """The pairs of a token and an expert that one router chose."""

    def __init__(
        self, choices: torch.Tensor, shape: tuple[int, ...], layout: Layout, axes: int, ranks: Ranks
    ) -> None:
        """`shape` is the gates'. Rows travel along `axes`, so those ranks share their choices."""
        tokens = shape[:-1]
        region = ranks.region(tokens, layout)
        places = torch.zeros((), dtype=torch.int64, device=choices.device)
        for extent, (start, end) in zip(tokens, region, strict=True):
            places = places.unsqueeze(-1) * extent + torch.arange(start, end, device=places.device)
        keys = (choices * math.prod(tokens) + places.unsqueeze(-1)).flatten()
        self.order = keys.argsort()  # of this rank's own choices
        if axes:
            largest = ranks.region(tokens, layout, (0,) * len(layout))
            each = math.prod(end for _, end in largest) * choices.shape[-1]
            padded = torch.nn.functional.pad(keys, (0, each - len(keys)), value=-1)
            keys = keys.new_empty(each * len(ranks.peers(axes)))
            dist.all_gather_into_tensor(keys, padded, ranks.group(axes))
            keys = keys[keys >= 0]
        keys = keys.sort().values
        columns = []
        for extent in reversed(tokens):
            columns.append(keys % extent)
            keys = keys // extent
        self.pairs = torch.stack([*reversed(columns), keys], 1)  # positions, as in the dense shape
        self.dims = len(shape)
        self._inside: dict[Region, torch.Tensor] = {}

    def _are_in(self, pairs: torch.Tensor, regions: list[Region]) -> torch.Tensor:
        bounds = torch.tensor([own[: self.dims] for own in regions], device=pairs.device)
        return ((pairs >= bounds[:, None, :, 0]) & (pairs < bounds[:, None, :, 1])).all(-1)

    def inside(self, region: Region) -> torch.Tensor:
        """The pairs of a shard's rows, counted from its corner."""
        region = region[: self.dims]
        if region not in self._inside:
            corner = self.pairs.new_tensor([start for start, _ in region])
            self._inside[region] = self.pairs[self._are_in(self.pairs, [region])[0]] - corner
        return self._inside[region]

    def tokens(self, region: Region) -> torch.Tensor:
        """For each row, which of the shard's tokens it is for."""
        pairs = self.inside(region)
        tokens = pairs[:, 0]
        for dim in range(1, self.dims - 1):
            tokens = tokens * (region[dim][1] - region[dim][0]) + pairs[:, dim]
        return tokens

    def experts(self, region: Region) -> torch.Tensor:
        return self.inside(region)[:, -1]

    def width(self, region: Region) -> int:
        return math.prod(end - start for start, end in region[self.dims :])

    def _shares(self, whole: Region, parts: list[Region]) -> list[tuple[torch.Tensor, slice]]:
        """The rows and the columns of each part."""
        parts = [within(part, whole) for part in parts]
        is_in = self._are_in(self.inside(whole), parts)
        rows = is_in.nonzero()[:, 1].split(is_in.sum(1).tolist())
        columns = [slice(*part[-1]) if len(part) > self.dims else slice(0, 1) for part in parts]
        return list(zip(rows, columns, strict=True))

    def begin(self, step: Step, rows: torch.Tensor) -> Finish:
        """Any step but an all-reduce. What arrives for one place is summed."""
        sent, received = self._shares(step.old, step.sent), self._shares(step.new, step.received)
        sizes = [[len(r) * (c.stop - c.start) for r, c in own] for own in (received, sent)]
        made = rows.new_zeros(len(self.inside(step.new)), self.width(step.new))
        if all(part[self.dims :] == step.old[self.dims :] for part in step.sent):
            arrived = packed = rows[torch.cat([own for own, _ in sent])].flatten()
        else:
            arrived = packed = torch.cat([rows[own, columns].flatten() for own, columns in sent])
        if all(part[self.dims :] == step.new[self.dims :] for part in step.received):
            received = [(torch.cat([own for own, _ in received]), received[0][1])]

        def unpack() -> torch.Tensor:
            shapes = [(len(own), columns.stop - columns.start) for own, columns in received]
            pieces = arrived.split([math.prod(shape) for shape in shapes])
            for (own, columns), piece, shape in zip(received, pieces, shapes, strict=True):
                made[:, columns].index_add_(0, own, piece.view(shape))
            return made

        if step.is_local:
            return (lambda: made) if step.is_dropped else unpack
        arrived = rows.new_empty(sum(sizes[0]))
        work = dist.all_to_all_single(arrived, packed, *sizes, step.group, async_op=True)
        return after(work, unpack)

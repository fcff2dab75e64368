"""Computes the prelude of one micro-batch. Of a large tensor, such as a mask, only the part that is
asked for is made."""

from collections.abc import Callable
from typing import Any

import torch

from .graph import Node, substitute

Region = tuple[tuple[int, int], ...]  # the start and the end in each dimension


def narrowed(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    for dim, (start, end) in enumerate(region):
        if end - start != tensor.shape[dim]:
            tensor = tensor.narrow(dim, start, end - start)
    return tensor


def broadcast_to(node: Node, region: Region) -> Region:
    """The part of an operand that a region of the result reads."""
    own = region[len(region) - node.dims :]
    return tuple((0, 1) if size == 1 else part for size, part in zip(node.shape, own, strict=True))


class Prelude:
    def __init__(self, source: Callable[[Node], torch.Tensor], device: torch.device) -> None:
        """`source` gives the inputs and the buffers."""
        self.source, self.device = source, device
        self.known: dict[Node, Any] = {}

    def _call(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        args, kwargs = substitute((node.args, node.kwargs), value_of)
        if "device" in kwargs:
            kwargs["device"] = self.device
        return node.function(*args, **kwargs)

    def whole(self, node: Node) -> Any:
        waiting = [node]
        while node not in self.known:
            own = waiting[-1]
            if missing := [x for x in own.operands if x not in self.known]:
                waiting += missing
            elif waiting.pop() in self.known:
                continue
            elif own.kind == "op":
                self.known[own] = self._call(own, self.known.get)
            else:
                value = own.function if own.kind == "constant" else self.source(own)
                self.known[own] = value.to(self.device)
        return self.known[node]

    def part(self, node: Node, region: Region, made: dict[Any, Any] | None = None) -> torch.Tensor:
        made = {} if made is None else made
        key, shape = (node, region), [end - start for start, end in region]

        def of_operand(x: Node) -> Any:
            return self.part(x, broadcast_to(x, region), made) if x.dtype else self.whole(x)

        if key in made:
            pass
        elif 0 in shape:
            made[key] = torch.empty(shape, dtype=node.dtype, device=self.device)
        elif node.type == "aten.expand":
            made[key] = of_operand(node.args[0]).expand(shape)
        elif node.type == "aten.permute":
            source, dims = node.args
            own = tuple(region[dims.index(d)] for d in range(node.dims))
            made[key] = self.part(source, own, made).permute(dims)
        elif node.is_pointwise and node not in self.known:
            made[key] = self._call(node, of_operand)
        else:
            made[key] = narrowed(self.whole(node), region)
        return made[key]  # type: ignore[no-any-return, unused-ignore]

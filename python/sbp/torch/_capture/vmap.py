"""torch.vmap over a function of scalars, which is how transformers makes its more unusual masks.

A mapped value has a last dimension for each level, the outermost level's last, and broadcasts.
"""

from typing import Any

from .graph import Graph, Node, aten, nodes_in, type_of
from .shapes import cast, expand, full, permute, reshape

_SET_UP = {"lazy_load_decompositions", "_vmap_increment_nesting", "_vmap_decrement_nesting"}


class Mapped:
    def __init__(self, g: Graph) -> None:
        self.g = g
        self.lost = Node("op", "", (), None)  # what cannot be followed, and may not be needed
        self.nodes = {self.lost}

    def has(self, op: Any, args: Any) -> bool:
        is_mapped = not self.nodes.isdisjoint(nodes_in(args))
        return is_mapped or type_of(op) in {*_SET_UP, "_add_batch_dim", "_remove_batch_dim"}

    def translate(self, op: Any, args: Any, kwargs: Any, out: Any) -> Node | None:
        g, type = self.g, type_of(op)
        if type in _SET_UP or type == "aten._assert_tensor_metadata":
            return None
        is_lost = any(x is self.lost or x.is_learned for x in nodes_in(args))
        if type == "_remove_batch_dim" and is_lost:
            g.refuse("sbp follows torch.vmap only where it makes a mask; use batched ops")
        if type == "_remove_batch_dim":
            mapped, level, size, place = args
            return self._leave(mapped, level, size, place, out.ndim - 1)
        if is_lost or getattr(out, "ndim", None) != 0:
            return self.lost
        if type in ("aten.new_ones", "aten.new_zeros"):
            return full(g, (), type == "aten.new_ones", out.dtype)
        if type == "_add_batch_dim":
            made = reshape(g, args[0], (args[0].elements,) + (1,) * (args[2] - 1))
            made = g.call(aten.alias.default, made)  # so that the unmapped one stays apart
        elif type == "flat_apply" and str(args[2]).endswith(".ModIndex"):
            made = g.call(aten.index.Tensor, args[3], list(args[4:]))
        elif type == "aten.to":
            made = cast(g, args[0], out.dtype)
        elif type == "aten.index" or Node("op", type, (), None, op).is_pointwise:
            made = g.call(op, *args, **kwargs)
        else:
            return self.lost
        self.nodes.add(made)
        return made

    def _leave(self, x: Node, level: int, size: int, place: int, own_dims: int) -> Node:
        """`x` has so many dimensions of its own, from the levels that have been left."""
        g = self.g
        levels = x.shape[own_dims:]
        shape = (*x.shape[:own_dims], *(1,) * (level - len(levels)), *levels)
        x = expand(g, reshape(g, x, shape), (*shape[:own_dims], size, *shape[own_dims + 1 :]))
        order = [d for d in range(x.dims) if d != own_dims]
        order.insert(place % (own_dims + 1), own_dims)
        made = permute(g, x, order)
        (self.nodes.add if level > 1 else self.nodes.discard)(made)
        return made

"""Attention with its heads last, as the projections make them, and its keys not repeated."""

from typing import Any

from .fusion import is_by_rows
from .graph import Graph, Node, substitute
from .shapes import expand, reshape, transpose


def _unrepeated(x: Node) -> Node:
    if x.type != "aten.reshape" or x.args[0].type != "aten.expand":
        return x
    copies: Node = x.args[0]
    source: Node = copies.args[0]
    is_repeat = copies.dims == 5 and source.shape == (*copies.shape[:2], 1, *copies.shape[3:])
    if not is_repeat or x.shape != (copies.shape[0], x.shape[1], *copies.shape[3:]):
        return x
    return source


def _is_norm(x: Node) -> bool:
    is_layer_norm = x.type == "aten.layer_norm" and len(x.args[1]) == 1
    return is_layer_norm or (x.type == "aten.rms_norm" and x.function is None)


class _Turner:
    """Moves the swap of heads and positions back through RoPE, to where it undoes another."""

    def __init__(self, g: Graph) -> None:
        self.g = g
        self.made: dict[Node, Node | None] = {}

    def turn(self, x: Node) -> Node | None:
        if x not in self.made:
            self.made[x] = self._turn(x)
        return self.made[x]

    def _turn(self, x: Node) -> Node | None:
        g = self.g
        shape = (1,) * (4 - x.dims) + x.shape
        turned = shape[0], shape[2], shape[1], shape[3]
        if x.dims < 2:
            return x
        if not x.is_learned or x.type == "aten.permute":
            return transpose(g, reshape(g, x, shape), 1, 2)
        if x.dims == 4 and (x.type == "aten.expand" or is_by_rows(x) or _is_norm(x)):
            if not all(self.turn(operand) for operand in x.operands):
                return None
            args = substitute(x.args, self.turn)
            if x.type == "aten.expand":
                return expand(g, args[0], turned)
            made = g.shaped(turned, x.dtype, x.function, *args, **substitute(x.kwargs, self.turn))
            made.type, made.attributes = x.type, dict(x.attributes)
            return made
        return reshape(g, x, turned) if 1 in shape[1:3] else None


def attention(g: Graph, given: dict[str, Any]) -> Node:
    """A mask of the prelude is no operand: the kernel looks at it, and mostly needs none."""
    q, k, v, mask = given["query"], given["key"], given["value"], given["attn_mask"]
    shape = (*q.shape[:-1], v.shape[-1])
    if q.dims != 4:
        q, k, v = (reshape(g, x, (1,) * (4 - x.dims) + x.shape) for x in (q, k, v))
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys.dims == values.dims == 5 and keys.shape[1] == values.shape[1]:
        k, v = (reshape(g, x, x.shape[:2] + x.shape[3:]) for x in (keys, values))
    turner = _Turner(g)
    k, v = (expand(g, x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    operands = [turner.turn(x) or transpose(g, x, 1, 2) for x in (q, k, v)]
    if mask:
        mask = reshape(g, mask, (1,) * (4 - mask.dims) + mask.shape)
    made = g.op(
        "aten.scaled_dot_product_attention",
        (*operands[0].shape[:3], v.shape[-1]),
        q.dtype,
        *operands,
        *([mask] if mask and mask.is_learned else []),
        causal=bool(given["is_causal"]),
        is_causal=bool(given["is_causal"]),
        window=0,
        dropout=float(given["dropout_p"]),
        scale=given["scale"],
    )
    made.sides = (mask,) if mask and not mask.is_learned else ()
    return reshape(g, transpose(g, made, 1, 2), shape)

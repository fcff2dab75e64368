"""What each ATen op becomes. A row gets the op's arguments by name, and its result without data.

One that returns None leaves the op as it is.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from . import networks
from .attention import attention
from .graph import Graph, Node, aten
from .shapes import (
    cast,
    cat,
    cut,
    expand,
    extents_of,
    full,
    permute,
    pick,
    put,
    repeat,
    reshape,
    transpose,
)

Arguments = dict[str, Any]
Rewrite = Callable[[Graph, Arguments, Any], Any]
ANYWHERE: dict[str, Rewrite] = {}
IN_THE_BODY: dict[str, Rewrite] = {}


def _row(table: dict[str, Rewrite], names: str) -> Callable[[Rewrite], Rewrite]:
    def enter(rewrite: Rewrite) -> Rewrite:
        table.update(dict.fromkeys(names.split(), rewrite))
        return rewrite

    return enter


@_row(ANYWHERE, "view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
@_row(ANYWHERE, "alias clone contiguous lift_fresh_copy")
def _reshape(g: Graph, a: Arguments, out: Any) -> Node | None:
    return reshape(g, a["self"], out.shape) if out.dtype == a["self"].dtype else None


@_row(ANYWHERE, "to _to_copy type_as")
def _cast(g: Graph, a: Arguments, out: Any) -> Node:
    return cast(g, a["self"], out.dtype)


@_row(ANYWHERE, "expand expand_as broadcast_to")
def _expand(g: Graph, a: Arguments, out: Any) -> Node:
    return expand(g, a["self"], out.shape)


@_row(ANYWHERE, "copy fill")
def _copy(g: Graph, a: Arguments, out: Any) -> Node:
    source = a.get("src", a.get("value"))
    if not isinstance(source, Node):
        return full(g, out.shape, source, out.dtype)
    return expand(g, cast(g, source, out.dtype), out.shape)


def _filled(value: Any) -> Rewrite:
    return lambda g, a, out: full(g, out.shape, a.get("fill_value", value), out.dtype)


_row(ANYWHERE, "zeros zeros_like new_zeros zero empty empty_like new_empty")(_filled(0))
_row(ANYWHERE, "ones ones_like new_ones full full_like new_full")(_filled(1))


def _drawn(op: Any) -> Rewrite:
    cpu = torch.device("cpu")
    return lambda g, _, out: g.call(op, tuple(out.shape), dtype=out.dtype, device=cpu)


ANYWHERE |= {"rand_like": _drawn(aten.rand.default), "randn_like": _drawn(aten.randn.default)}


@_row(ANYWHERE, "permute transpose t mT")
def _permute(g: Graph, a: Arguments, out: Any) -> Node:
    x: Node = a["self"]
    if x.dims < 2 or "dims" in a:
        return permute(g, x, a["dims"]) if x.dims >= 2 else x
    return transpose(g, x, a.get("dim0", -2), a.get("dim1", -1))


ANYWHERE["slice"] = lambda g, a, _: cut(g, a["self"], a["dim"], a["start"], a["end"], a["step"])
ANYWHERE["select"] = lambda g, a, _: pick(g, a["self"], a["dim"], a["index"])
ANYWHERE["repeat"] = lambda g, a, _: repeat(g, a["self"], a["repeats"])


@_row(ANYWHERE, "split chunk split_with_sizes unsafe_split unbind")
def _split(g: Graph, a: Arguments, out: Any) -> list[Node]:
    x, dim = a["self"], a["dim"]
    sizes = extents_of(out, x, dim)
    ends = itertools.accumulate(sizes)
    return [
        reshape(g, cut(g, x, dim, end - size, end), part.shape)
        for part, size, end in zip(out, sizes, ends, strict=True)
    ]


@_row(ANYWHERE, "cat concat concatenate stack")
def _cat(g: Graph, a: Arguments, out: Any) -> Node:
    parts, dim = a["tensors"], a["dim"] % out.ndim
    if all(part.dims < out.ndim for part in parts):
        parts = [reshape(g, part, (*part.shape[:dim], 1, *part.shape[dim:])) for part in parts]
    return cat(g, parts, dim, out.dtype)


@_row(IN_THE_BODY, "repeat_interleave")
def _repeat_each(g: Graph, a: Arguments, out: Any) -> Node | None:
    if not isinstance(a["repeats"], int) or a["dim"] is None:
        return None
    counts = [a["repeats"] if d == a["dim"] % out.ndim else 1 for d in range(out.ndim)]
    return repeat(g, a["self"], counts, is_inner=True)


@_row(IN_THE_BODY, "slice_scatter")
def _put(g: Graph, a: Arguments, out: Any) -> Node:
    return put(g, a["self"], a["src"], a["dim"], a["start"], a["end"], a["step"])


def _sum_of(op: Any) -> Rewrite:
    def rewrite(g: Graph, a: Arguments, out: Any) -> Node:
        other = a["other"]
        if a["alpha"] != 1 and isinstance(other, Node):
            other = networks.multiply(g, other, a["alpha"])
        elif a["alpha"] != 1:
            other *= a["alpha"]
        return networks.arithmetic(g, op, a["self"], other)

    return rewrite


IN_THE_BODY |= {"add": _sum_of(aten.add.Tensor), "sub": _sum_of(aten.sub.Tensor)}
IN_THE_BODY["mul"] = lambda g, a, _: networks.multiply(g, a["self"], a["other"])
IN_THE_BODY["square"] = lambda g, a, _: g.call(aten.pow.Tensor_Scalar, a["self"], 2)
IN_THE_BODY["div"] = lambda g, a, _: (
    None if a.get("rounding_mode") else networks.divide(g, a["self"], a["other"])
)


def _reduced(is_mean: bool) -> Rewrite:
    def rewrite(g: Graph, a: Arguments, out: Any) -> Node:
        x = cast(g, a["self"], out.dtype)
        return reshape(g, networks.reduce(g, x, a.get("dim"), is_mean), out.shape)

    return rewrite


IN_THE_BODY |= {"sum": _reduced(False), "mean": _reduced(True)}


def _softmax_of(op: Any) -> Rewrite:
    def rewrite(g: Graph, a: Arguments, out: Any) -> Node:
        x = cast(g, a["self"], out.dtype)
        return g.call(op, x, a["dim"] % x.dims - x.dims)

    return rewrite


_row(IN_THE_BODY, "softmax _softmax")(_softmax_of(aten.softmax.int))
_row(IN_THE_BODY, "log_softmax _log_softmax")(_softmax_of(aten.log_softmax.int))


@_row(ANYWHERE, "dropout")
def _dropout(g: Graph, a: Arguments, out: Any) -> Node | None:
    return None if a["train"] and a["p"] else a["input"]


@_row(IN_THE_BODY, "linear")
def _linear(g: Graph, a: Arguments, out: Any) -> Node:
    weight = (
        a["weight"] if a["weight"].dims == 2 else reshape(g, a["weight"], (1, *a["weight"].shape))
    )
    return reshape(
        g, networks.product(g, aten.linear.default, a["input"], weight, a["bias"]), out.shape
    )


@_row(IN_THE_BODY, "matmul mm bmm mv dot addmm baddbmm")
def _matmul(g: Graph, a: Arguments, out: Any) -> Node:
    *bias, x, y = (value for value in a.values() if isinstance(value, Node))
    x = x if x.dims > 1 else reshape(g, x, (1, *x.shape))
    y = y if y.dims > 1 else reshape(g, y, (*y.shape, 1))
    if a.get("alpha", 1) != 1:
        x = networks.multiply(g, x, a["alpha"])
    if a.get("beta", 1) != 1:
        bias = [networks.multiply(g, bias[0], a["beta"])] if a["beta"] else []
    return reshape(g, networks.product(g, aten.matmul.default, x, y, *bias), out.shape)


def _convolve(x: torch.Tensor, filter: torch.Tensor, **options: Any) -> Any:
    """A shard has as many groups as its channels make."""
    groups = x.shape[1] // filter.shape[1] if options["groups"] > 1 else 1
    return aten.convolution(x, filter, None, **(options | {"groups": groups}))


@_row(IN_THE_BODY, "convolution conv1d conv2d conv3d")
def _convolution(g: Graph, a: Arguments, out: Any) -> Node | None:
    x, filter, spatial = a["input"], a["weight"], a["weight"].dims - 2
    if isinstance(a["padding"], str) or x.dims != filter.dims:
        return None
    options = {"transposed": bool(a.get("transposed")), "groups": a["groups"]}
    for key in "stride", "padding", "dilation", "output_padding":
        options[key] = (list(a.get(key, [0])) * spatial)[:spatial]
    if options["transposed"] and a["groups"] > 1:
        return None
    y = g.shaped(out.shape, out.dtype, _convolve, x, filter, **options)
    y.type, y.attributes = "aten.convolution", options
    if not a["bias"]:
        return y
    return g.call(aten.add.Tensor, y, reshape(g, a["bias"], a["bias"].shape + (1,) * spatial))


@_row(IN_THE_BODY, "embedding")
def _embedding(g: Graph, a: Arguments, out: Any) -> Node:
    if a["scale_grad_by_freq"] or a["sparse"]:
        g.refuse("sbp shards only dense embeddings; turn off sparse and scale_grad_by_freq")
    return networks.embedding(g, a["weight"], a["indices"], a["padding_idx"])


IN_THE_BODY["index"] = lambda g, a, _: networks.look_up(g, a["self"], a["indices"])
IN_THE_BODY["masked_scatter"] = lambda g, a, _: (
    networks.masked_scatter(g, a["self"], a["mask"], a["source"])
    if a["source"].elements
    else a["self"]
)


def _rotate(pairs: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    turned = torch.view_as_complex(pairs.contiguous()) * torch.view_as_complex(turns.contiguous())
    return torch.view_as_real(turned)


@_row(IN_THE_BODY, "view_as_real")
def _complex_rope(g: Graph, a: Arguments, out: Any) -> Node | None:
    """Llama's own code multiplies pairs as complex numbers, which a plan does not have."""
    factors = sorted(a["self"].operands, key=lambda x: x.is_learned)
    if a["self"].type != "aten.mul" or len(factors) != 2 or factors[0].is_learned:
        return None
    if factors[1].type != "aten.view_as_complex" or factors[1].shape != a["self"].shape:
        return None
    made = g.op("sbp.fused", out.shape, out.dtype, factors[1].args[0], rows=True, linear=True)
    made.function, made.sides = _rotate, (g.call(aten.view_as_real.default, factors[0]),)
    return made


@_row(IN_THE_BODY, "layer_norm")
def _layer_norm(g: Graph, a: Arguments, out: Any) -> Node:
    args = a["input"], a["normalized_shape"], a["weight"], a["bias"], a["eps"]
    made = g.shaped(out.shape, out.dtype, aten.layer_norm.default, *args)
    made.attributes["only_bias"] = bool(a["bias"] and not a["weight"])
    return made


@_row(IN_THE_BODY, "rms_norm")
def _rms_norm(g: Graph, a: Arguments, out: Any) -> Node | None:
    is_plain = len(a["normalized_shape"]) == 1
    return networks.rms_norm(g, a["input"], a["weight"], a["eps"]) if is_plain else None


@_row(IN_THE_BODY, "scaled_dot_product_attention")
def _attention(g: Graph, a: Arguments, out: Any) -> Node | None:
    return attention(g, a) if a["query"].dims <= 4 else None


@_row(IN_THE_BODY, "cross_entropy_loss")
def _cross_entropy(g: Graph, a: Arguments, out: Any) -> Node | None:
    is_plain = not a["weight"] and not a["label_smoothing"] and a["reduction"] != 0
    if not is_plain or a["target"].dtype.is_floating_point or a["self"].dims < 2:
        return None
    return networks.cross_entropy(g, a["self"], a["target"], a["ignore_index"], a["reduction"] == 1)

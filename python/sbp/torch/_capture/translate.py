"""Walks an exported graph, and makes the nodes of each of its ops."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx

from . import networks
from .aliases import Values, writes
from .export import ROOT, Whole
from .graph import Graph, Node, Place, aten, named_arguments, nodes_in, on_meta, substitute, type_of
from .rewrites import ANYWHERE, IN_THE_BODY
from .shapes import cast, reshape

# The library has a rule for these, though PyTorch could take them apart.
_KEPT = """einsum dropout detach group_norm topk sort argsort gather scatter scatter_add cumsum
cumprod index_select amax amin max min argmax argmin any all logsumexp prod var std flip roll pad
linalg_vector_norm constant_pad_nd tril triu""".split()
_CHECKS = {"aten._assert_scalar", "aten._assert_async"}
_IGNORED = {"aten._assert_tensor_metadata", "aten.sym_constrain_range_for_size"}


def _is_static(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_static, value))
    return isinstance(value, torch.Tensor) and all(isinstance(n, int) for n in value.shape)


def _item(function: Any, index: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)[index]


def _out_of_place(op: Any) -> Any:
    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    other = getattr(packet, op._overloadname, None) or getattr(packet, "default", None)
    return None if other is None or writes(other) else other


class Translator:
    def __init__(self, wholes: list[Whole], layers: set[str]) -> None:
        self.g = Graph()
        self.wholes, self.layers = wholes, layers
        self.updates: dict[Node, Node] = {}  # of buffers
        self.calls: dict[str, int] = {}  # of layers
        self.traces: dict[str, Any] = {}

    def walk(self, module: Any, inputs: Sequence[Any], is_traced: bool = False) -> Any:
        """A graph that `is_traced` stands for one op, in the current place."""
        values = Values(self.g, lambda node: self._node(node, values))
        sources = [node for node in module.graph.nodes if node.op == "placeholder"]
        values.of.update(zip(sources, inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values.set(node, self._attribute(operator.attrgetter(node.target)(module)))
            elif node.op == "call_function":
                self.g.place = self.g.place if is_traced else self._place(node.meta)
                values.set(node, self._node(node, values))
        for source, before in zip(sources, inputs, strict=True):
            if source in values.written:
                self._update(before, values.get(source))
        return torch.fx.map_arg(module.graph.output_node().args[0], values.get)

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return self.g.add(Node("constant", "", tuple(value.shape), value.dtype, value))

    def _update(self, before: Node, after: Node) -> None:
        if before.kind == "buffer":
            self.updates[before] = after
        elif before.kind != "input":
            self.g.refuse(f"the model changes {before.name or 'a tensor'} in place; use a copy")

    def _place(self, meta: dict[str, Any]) -> Place:
        module, layer = "", 0
        for key, (path, _) in meta.get("nn_module_stack", {}).items():
            module = path.removeprefix(ROOT).removeprefix(".").partition("@")[0]
            if not layer and module in self.layers:
                layer = self.calls.setdefault(key, len(self.calls) + 1)
        return Place(module, layer, meta.get("stack_trace") or "")

    def _node(self, node: Any, values: Values) -> Any:
        op, out = node.target, node.meta.get("val")
        args, kwargs = substitute(
            torch.fx.map_arg((node.args, node.kwargs), values.get), lambda x: x
        )
        if op is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._nested(op, args, out)
        if not writes(op):
            return self._op(op, args, kwargs, out)
        if torch.Tag.inplace_view in op.tags or not (plain := _out_of_place(op)):
            self.g.refuse(f"{type_of(op)} works in place; use an op that returns a new tensor")
        values.write(node.args[0], self._op(plain, args, kwargs, out))
        return values.get(node.args[0])

    def _nested(self, op: Any, args: tuple[Any, ...], out: Any) -> Any:
        body = next((i for i, a in enumerate(args) if isinstance(a, torch.fx.GraphModule)), 0)
        is_plain = op.name() == "wrap_with_autocast" and not args[2]
        if op.name() != "wrap_with_set_grad_enabled" and not is_plain:
            cause = "autocast inside a model" if op.name() == "wrap_with_autocast" else op.name()
            self.g.refuse(f"sbp cannot plan {cause}; write it with plain tensor ops")
        results = self.walk(args[body], args[body + 1 :])
        if is_plain or args[0]:
            return results
        detach = functools.partial(self.g.call, aten.detach.default)
        return substitute(results, lambda x: detach(x) if x.has_gradient else x)

    def _op(self, op: Any, args: Any, kwargs: Any, out: Any) -> Any:
        g, type = self.g, type_of(op)
        operands = nodes_in((args, kwargs))
        is_learned = any(x.is_learned for x in operands)
        is_static = _is_static(out) and all(x.dtype for x in operands)
        if type in _IGNORED or (is_learned and type in _CHECKS):
            return None
        if type == "sbp.whole":
            return self._whole(self.wholes[args[1]], args[0], out)
        if is_static and type.startswith("aten."):
            name = type[5:]
            rewrite = ANYWHERE.get(name) or (IN_THE_BODY.get(name) if is_learned else None)
            if rewrite and (made := rewrite(g, named_arguments(op, args, kwargs), out)):
                return made
        if is_static and type == "aten.batch_norm":
            return self._batch_norm(named_arguments(op, args, kwargs))
        if is_static and is_learned:
            return self._decomposed(op, args, kwargs) or self._as_it_is(op, args, kwargs, out)
        if is_learned:
            g.refuse(
                "a number or a shape here depends on the values in a tensor, and a plan's are "
                "fixed; use a mask, or torch.where"
            )
        is_tensor = isinstance(out, torch.Tensor) and _is_static(out)
        shape, dtype = (out.shape, out.dtype) if is_tensor else ((), None)
        made = g.shaped(shape, dtype, op, *args, **kwargs)
        g.checks += [made] if type in _CHECKS else []
        return made

    def _as_it_is(self, op: Any, args: Any, kwargs: Any, out: Any, type: str = "") -> Any:
        """A reduction keeps its dimensions, and each output is an op of its own."""
        results = out
        if hasattr(op, "_schema") and "keepdim" in (given := named_arguments(op, args, kwargs)):
            kwargs = given | {"keepdim": True}
            args = (kwargs.pop(op._schema.arguments[0].name),)
            results = op(*on_meta(args), **on_meta(kwargs))
        if isinstance(out, torch.Tensor):
            made = self.g.shaped(results.shape, results.dtype, op, *args, **kwargs)
            made.type = type or made.type
            return reshape(self.g, made, out.shape)
        nodes: list[Node] = []
        for index, (own, wanted) in enumerate(zip(results, out, strict=True)):
            made = self.g.shaped(own.shape, own.dtype, _item(op, index), *args, **kwargs)
            made.type = type or type_of(op)
            made.attributes = {"op": op, "first": nodes[0] if nodes else made}
            nodes.append(made)
        return [reshape(self.g, made, own.shape) for made, own in zip(nodes, out, strict=True)]

    def traced(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The nodes of what a function of tensors does."""
        operands = nodes_in((args, kwargs))
        key = repr((function, substitute((args, kwargs), lambda x: (x.shape, x.dtype))))

        def flat(*tensors: torch.Tensor) -> Any:
            rest = iter(tensors)
            own, named = substitute((args, kwargs), lambda _: next(rest))
            return function(*own, **named)

        if key not in self.traces:
            inputs = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in operands]
            self.traces[key] = make_fx(flat, tracing_mode="fake", pre_dispatch=True)(*inputs)
        if any(type_of(node.target).startswith("prims.") for node in self.traces[key].graph.nodes):
            return None
        return self.walk(self.traces[key], operands, is_traced=True)

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Into ops that may have rules, if PyTorch knows how."""
        name = type_of(op)[5:]
        is_kept = name in _KEPT or "_pool" in name or "upsample" in name
        if is_kept or op.namespace != "aten" or Node("op", type_of(op), (), None, op).is_pointwise:
            return None
        if op._can_decompose():
            return self.traced(op.decompose, *args, **kwargs)
        return op in decomposition_table and self.traced(decomposition_table[op], *args, **kwargs)

    def _whole(self, whole: Whole, tensors: list[Node], out: Any) -> Any:
        if isinstance(whole.callee, torch.nn.Module):
            return [networks.experts(self.g, whole.callee, tensors, self.traced)]
        type = f"autograd.{whole.callee.__name__}"
        made = self._as_it_is(
            whole.callee.apply, whole.arguments(tensors), {}, out if len(out) > 1 else out[0], type
        )
        return made if len(out) > 1 else [made]

    def _batch_norm(self, a: dict[str, Any]) -> Node:
        """Over the whole micro-batch, as on one device."""
        g, x = self.g, cast(self.g, a["input"], torch.float32)
        along = (x.shape[1],) + (1,) * (x.dims - 2)
        kept = [a["running_mean"], a["running_var"]]
        mean, variance = (own and reshape(g, cast(g, own, x.dtype), along) for own in kept)
        if a["training"]:
            others = [0, *range(2, x.dims)]
            mean = networks.reduce(g, x, others, True)
            squares = g.call(aten.pow.Tensor_Scalar, g.call(aten.sub.Tensor, x, mean), 2)
            variance = networks.reduce(g, squares, others, True)
            count = x.elements // x.shape[1]
            for buffer, own, factor in (kept[0], mean, 1), (kept[1], variance, count / (count - 1)):
                if buffer:
                    own = g.call(aten.mul.Tensor, g.call(aten.detach.default, own), factor)
                    own = cast(g, reshape(g, own, buffer.shape), buffer.dtype)
                    self._update(buffer, g.call(aten.lerp.Scalar, buffer, own, a["momentum"]))
        scale = g.call(aten.rsqrt.default, g.call(aten.add.Tensor, variance, a["eps"]))
        if a["weight"]:
            scale = networks.arithmetic(g, aten.mul.Tensor, scale, reshape(g, a["weight"], along))
        y = g.call(aten.mul.Tensor, g.call(aten.sub.Tensor, x, mean), scale)
        if a["bias"]:
            y = networks.arithmetic(g, aten.add.Tensor, y, reshape(g, a["bias"], along))
        return cast(g, y, a["input"].dtype)

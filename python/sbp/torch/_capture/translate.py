"""Walks an exported graph, and makes the nodes of each of its ops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx

from . import decompositions, networks
from .aliases import Values, without_writing, writes, written_by
from .export import ROOT, Whole
from .graph import Graph, Node, Place, aten, named_arguments, nodes_in, on_meta, substitute, type_of
from .rewrites import ANYWHERE, IN_THE_BODY
from .shapes import reshape
from .vmap import Mapped

# The library has a rule for these, though PyTorch could take them apart.
_KEPT = {
    *("einsum", "dropout", "detach", "group_norm", "view_as_complex", "embedding_bag"),
    *("topk", "sort", "argsort", "gather", "scatter", "scatter_add", "index_select"),
    *("cumsum", "cumprod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("logsumexp", "prod", "var", "std", "linalg_vector_norm"),
    *("flip", "roll", "pad", "constant_pad_nd", "tril", "triu"),
}
_CHECKS = {"aten._assert_scalar", "aten._assert_async"}
_IGNORED = {"aten._assert_tensor_metadata", "aten.sym_constrain_range_for_size"}


def _is_static(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_static, value))
    return isinstance(value, torch.Tensor) and all(isinstance(n, int) for n in value.shape)


def _item(function: Any, index: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)[index]


class Translator:
    def __init__(self, wholes: list[Whole], layers: set[str]) -> None:
        self.g = Graph()
        self.mapped = Mapped(self.g)
        self.wholes, self.layers = wholes, layers
        self.updates: dict[Node, Node] = {}  # of buffers
        self.changed: dict[Node, Node] = {}  # operands, by the op that is being translated
        self.calls: dict[str, int] = {}  # of layers
        self.traces: dict[str, Any] = {}
        self.open: set[Any] = set()  # the ops that are being taken apart

    def walk(self, module: Any, inputs: Sequence[Any], on_write: Any = None) -> Any:
        """`on_write` gets the number of each input that is changed in place, and its new value. A
        graph without it stands for one op, in the current place."""
        values = Values(self.g, lambda node: self._node(node, values))
        sources = [node for node in module.graph.nodes if node.op == "placeholder"]
        values.of.update(zip(sources, inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values.set(node, self._attribute(operator.attrgetter(node.target)(module)))
            elif node.op == "call_function":
                self.g.place = self._place(node.meta) if on_write else self.g.place
                values.set(node, self._node(node, values))
        for index, source in enumerate(sources):
            if source in values.written and on_write:
                on_write(index, values.get(source))
            elif source in values.written:
                self.changed[inputs[index]] = values.get(source)
        return torch.fx.map_arg(module.graph.output_node().args[0], values.get)

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return self.g.add(Node("constant", "", tuple(value.shape), value.dtype, value))

    def update(self, before: Node, after: Node) -> None:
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
        if self.mapped.has(op, args):
            return self.mapped.translate(op, args, kwargs, out)
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._nested(node, args, values)
        if type_of(op) == "aten.set_" and args[1:] == args[:1]:  # as a parametrization begins
            return args[0]
        if writes(op) or torch.Tag.inplace_view in getattr(op, "tags", ()):
            return self._in_place(node, args, kwargs, values)
        made = self._op(op, args, kwargs, out)
        for source in node.all_input_nodes if self.changed else ():
            if isinstance(own := values.get(source), Node) and own in self.changed:
                values.write(source, self.changed.pop(own))
        return made

    def _in_place(self, node: Any, args: Any, kwargs: Any, values: Values) -> Any:
        op = node.target
        if not (plain := without_writing(op)):
            self.g.refuse(f"{type_of(op)} works in place; use an op that returns a new tensor")
        given = named_arguments(op, args, kwargs)
        args = tuple(given[a.name] for a in op._schema.arguments if not a.kwarg_only)
        kwargs = {a.name: given[a.name] for a in plain._schema.arguments[len(args) :]}
        made = self._op(plain, args, kwargs, node.meta.get("val"))
        if not writes(op):
            return made
        values.write(written_by(node), made)
        return values.get(written_by(node))

    def _nested(self, node: Any, args: tuple[Any, ...], values: Values) -> Any:
        op = node.target
        body = next((i for i, a in enumerate(args) if isinstance(a, torch.fx.GraphModule)), 0)
        is_plain = op.name() == "wrap_with_autocast" and not args[2]
        if op.name() != "wrap_with_set_grad_enabled" and not is_plain:
            cause = "autocast inside a model" if op.name() == "wrap_with_autocast" else op.name()
            self.g.refuse(f"sbp cannot plan {cause}; write it with plain tensor ops")

        def leave(x: Node) -> Node:
            is_cut_off = x.has_gradient and not is_plain and not args[0]
            return self.g.call(aten.detach.default, x) if is_cut_off else x

        def on_write(index: int, value: Node) -> None:
            if args[body + 1 + index].has_gradient and not is_plain and not args[0]:
                self.g.refuse("this changes a tensor that has a gradient in place, under no_grad")
            values.write(node.args[body + 1 + index], leave(value))

        return substitute(self.walk(args[body], args[body + 1 :], on_write), leave)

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
        if is_static and type == "aten.instance_norm" and args[3]:
            g.refuse("sbp keeps no statistics for an instance norm; turn off track_running_stats")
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
        for index, own in enumerate(results):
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
            self.traces[key] = make_fx(flat, tracing_mode="fake")(*inputs)
        for node in self.traces[key].graph.nodes:
            type = type_of(node.target)
            is_foreign = node.target in self.open or type.startswith(("prims.", "aten.as_strided"))
            if node.op == "call_function" and (is_foreign or not _is_static(node.meta.get("val"))):
                return None
        return self.walk(self.traces[key], operands)

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Into ops that may have rules, if PyTorch knows how."""
        name = type_of(op)[5:]
        is_kept = name in _KEPT or "_pool" in name or "upsample" in name
        if is_kept or op.namespace != "aten" or Node("op", type_of(op), (), None, op).is_pointwise:
            return None
        parts = op.decompose if op._can_decompose() else decomposition_table.get(op)
        parts = decompositions.LOSSES.get(name, parts)
        self.open.add(op)
        made = parts and self.traced(parts, *args, **kwargs)
        self.open.remove(op)
        return made

    def _whole(self, whole: Whole, tensors: list[Node], out: Any) -> Any:
        if isinstance(whole.callee, torch.nn.Module):
            return [networks.experts(self.g, whole.callee, tensors, self.traced)]
        type = f"autograd.{whole.callee.__name__}"
        made = self._as_it_is(
            whole.callee.apply, whole.arguments(tensors), {}, out if len(out) > 1 else out[0], type
        )
        return made if len(out) > 1 else [made]

    def _batch_norm(self, given: dict[str, Any]) -> Any:
        y, *kept = self.traced(decompositions.batch_norm, **given)
        for name, value in zip(("running_mean", "running_var"), kept, strict=False):
            self.changed[given[name]] = value
        return y

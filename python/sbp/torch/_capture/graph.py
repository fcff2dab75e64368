"""The captured graph: nodes that hold an ATen call, and its result's shape and type."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._errors import InputError

aten = torch.ops.aten
Shape = tuple[int, ...]
Kind = Literal["op", "later_output", "input", "buffer", "constant", "parameter"]
# They lack PyTorch's tag.
_POINTWISE = {"_to_copy", "masked_fill", "where", "__and__", "__or__", "floor_divide", "softplus"}
_POINTWISE |= {"elu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "mish", "relu6", "rsub"}


class Place(NamedTuple):
    module: str = ""
    layer: int = 0  # from 1
    trace: str = ""  # the Python stack


@dataclass(eq=False, repr=False)
class Node:
    kind: Kind
    type: str  # of an op, as in "aten.mul"
    shape: Shape
    dtype: Any  # None if it is no tensor
    function: Any = None  # of a constant, its value
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    sides: tuple["Node", ...] = ()  # of the prelude, which its kernel takes behind the plan's back
    name: str = ""
    number: int = 0  # which rises in the order of the ops
    place: Place = field(default_factory=Place)
    is_learned: bool = False  # it is of the body
    is_fixed: bool = True  # it is the same in every call
    has_gradient: bool = False

    @property
    def operands(self) -> list["Node"]:
        return nodes_in((self.args, self.kwargs))

    @property
    def arguments(self) -> dict[str, Any]:
        """By the names in its op's schema; none if it has no such op."""
        op = self.attributes.get("op", self.function)
        return named_arguments(op, self.args, self.kwargs) if hasattr(op, "_schema") else {}

    @property
    def dims(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_pointwise(self) -> bool:
        tags = getattr(self.function, "tags", ()) if self.kind == "op" else ()
        is_listed = self.type.startswith("aten.") and self.type[5:] in _POINTWISE
        return (is_listed or torch.Tag.pointwise in tags) and not self.is_random

    @property
    def is_random(self) -> bool:
        tags = getattr(self.function, "tags", ()) if self.kind == "op" else ()
        return torch.Tag.nondeterministic_seeded in tags


def nodes_in(values: Any) -> list[Node]:
    if isinstance(values, Node):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    is_nested = isinstance(values, list | tuple)
    return [node for value in values for node in nodes_in(value)] if is_nested else []


def substitute(values: Any, value_of: Callable[[Node], Any]) -> Any:
    """In the order of nodes_in()."""
    if isinstance(values, Node):
        return value_of(values)
    if isinstance(values, dict):
        return {key: substitute(value, value_of) for key, value in values.items()}
    if isinstance(values, list | tuple):
        items = [substitute(value, value_of) for value in values]
        return items if isinstance(values, list) else tuple(items)
    return values


def ancestry(roots: Iterable[Node]) -> list[Node]:
    """With the roots, in order."""
    seen: set[Node] = set()
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [*node.operands, *node.sides]
    return sorted(seen, key=lambda node: node.number)


def type_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return str(function._schema.name).replace("::", ".")
    return str(getattr(function, "__name__", function))


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an op's arguments, by the names in its schema."""
    given = {a.name: a.default_value for a in op._schema.arguments if a.has_default_value()}
    given.update(zip((a.name for a in op._schema.arguments), args, strict=False))
    return given | kwargs


def user_line(trace: str, module: str = "") -> str:
    """The innermost frame of a formatted stack that is neither PyTorch's nor sbp's."""
    own = (torch.__path__[0], __file__.rpartition("/torch/")[0], "<")
    lines = trace.splitlines()
    for index in reversed(range(len(lines))):
        head, _, rest = lines[index].strip().partition('"')
        path, _, rest = rest.partition('", line ')
        if head == "File " and not path.startswith(own):
            code = "".join(lines[index + 1 : index + 2]).strip()
            code = "" if code.startswith("File ") else code
            return f"{path}:{rest.partition(',')[0]}" + (f": `{code}`" if code else "")
    return f"the module {module}" if module else "the model"


class Graph:
    """Makes nodes, in the current place."""

    def __init__(self) -> None:
        self.place = Place()
        self.checks: list[Node] = []  # of the prelude, which raise if an input is wrong
        self._count = 0
        self._results: dict[object, tuple[Shape, Any]] = {}

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{user_line(self.place.trace, self.place.module)}: {cause}")

    def add(self, node: Node) -> Node:
        self._count += 1
        node.number, node.place = self._count, self.place
        if node.kind in ("op", "later_output"):
            operands = node.operands
            node.is_learned = any(x.is_learned for x in operands)
            node.is_fixed = all(x.is_fixed for x in operands) and not node.is_random
            is_float = node.dtype is not None and node.dtype.is_floating_point
            passes = is_float and node.type != "aten.detach"
            node.has_gradient = passes and any(x.has_gradient for x in operands)
        return node

    def op(
        self, type: str, shape: Sequence[int], dtype: Any, *args: Any, **attributes: Any
    ) -> Node:
        """One that has a kernel of sbp's, under its type."""
        return self.add(Node("op", type, tuple(shape), dtype, args=args, attributes=attributes))

    def later_output(self, node: Node, name: str, dtype: Any) -> Node:
        later = self.add(Node("later_output", name, node.shape, dtype, args=(node,)))
        node.attributes["later_output"] = later
        return later

    def shaped(
        self, shape: Sequence[int], dtype: Any, function: Any, /, *args: Any, **kw: Any
    ) -> Node:
        return self.add(Node("op", type_of(function), tuple(shape), dtype, function, args, kw))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Finds the result's shape and type on the meta device."""
        key = function, repr(substitute((args, kwargs), lambda x: (x.shape, x.dtype)))
        if key not in self._results:
            result = function(*on_meta(args), **on_meta(kwargs))
            self._results[key] = tuple(result.shape), result.dtype
        return self.shaped(*self._results[key], function, *args, **kwargs)


def on_meta(values: Any) -> Any:
    values = substitute(values, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    if any(isinstance(leaf, torch.device) for leaf in tree_leaves(values)):
        return tree_map_only(torch.device, lambda _: torch.device("meta"), values)
    return values

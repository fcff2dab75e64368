"""Makes one op of a chain that works on the rows of one tensor, as RoPE or a gated activation does.

Backward runs such a chain again, so that it saves only its input. A linear one saves nothing.
"""

from collections import defaultdict
from typing import Any

import torch

from .graph import Node, ancestry, substitute
from .shapes import MOST_INPUTS

_LONGEST = 48
_DIM = {"aten.slice": 1, "aten.cat": 1, "aten.softmax": 1, "aten.sum": 1, "aten.mean": 1}
_AFFINE = {"aten.add", "aten.sub", "aten.neg", "aten._to_copy"}


def is_by_rows(node: Node) -> bool:
    if node.type in _DIM:  # a vector is likely to be the batch
        return node.dims > 1 and node.args[_DIM[node.type]] in (-1, [-1])
    return node.is_pointwise


def _is_affine(node: Node) -> bool:
    if node.type in ("aten.mul", "aten.div") and not node.kwargs:
        learned = [isinstance(x, Node) and x.is_learned for x in node.args]
        return not learned[1] or (node.type == "aten.mul" and not learned[0])
    return node.type in _AFFINE


def _is_linear(node: Node) -> bool:
    is_float = all(x.dtype.is_floating_point for x in (node, *node.operands) if x.is_learned)
    if node.type in ("aten.add", "aten.sub"):
        return is_float and all(isinstance(x, Node) and x.is_learned for x in node.args)
    if node.type in ("aten.slice", "aten.cat"):
        return is_float and all(x.is_learned for x in node.operands)
    return is_float and _is_affine(node)


def _inputs(members: list[Node], root: Node) -> tuple[list[Node], list[Node]]:
    """Those for the plan, the largest first; and the small ones of the prelude."""
    outside = dict.fromkeys(x for own in members for x in own.operands if x not in members)
    sides = [x for x in outside if not x.is_learned and x.elements < root.elements]
    return sorted((x for x in outside if x not in sides), key=lambda x: -x.elements), sides


def _is_worth_it(members: list[Node], root: Node) -> bool:
    inputs, _ = _inputs(members, root)
    rows = root.shape[:-1]
    large = [x for x in inputs if x.is_learned and x.shape[:-1] == rows and x.shape[-1:] != (1,)]
    is_nonlinear = not all(map(_is_affine, members))
    return len(large) == 1 and len(inputs) <= MOST_INPUTS and is_nonlinear


def _grow(root: Node, users: dict[Node, list[Node]], results: set[Node]) -> list[Node]:
    """The longest chain that ends in `root`, and of which nothing else is read."""
    members, best = [root], [root]
    waiting = set(root.operands)
    while waiting and len(members) < _LONGEST:
        node = max(waiting, key=lambda x: x.number)
        waiting.remove(node)
        is_inside = node not in results and all(user in members for user in users[node])
        is_beside = node.shape[:-1] == root.shape[:-1] and node.place.layer == root.place.layer
        if node.is_learned and node.dims and is_inside and is_beside and is_by_rows(node):
            members.append(node)
            waiting.update(node.operands)
            best = list(members) if _is_worth_it(members, root) else best
    return best[::-1]


def _module_of(members: list[Node], inputs: list[Node], known: dict[str, Any]) -> Any:
    """Like chains share their code, and so are compiled once."""
    order = {node: index for index, node in enumerate(inputs + members)}
    calls = [(own.function, substitute((own.args, own.kwargs), order.get)) for own in members]
    key = repr((calls, [[isinstance(x, Node) for x in own.args] for own in members]))
    if key not in known:
        graph = torch.fx.Graph()
        values = {node: graph.placeholder(f"x{order[node]}") for node in inputs}
        for own in members:
            args, kwargs = substitute((own.args, own.kwargs), values.get)
            values[own] = graph.call_function(own.function, args, kwargs)
        graph.output(values[members[-1]])
        known[key] = torch.fx.GraphModule(torch.nn.Module(), graph).forward
    return known[key]


def _become(root: Node, members: list[Node], known: dict[str, Any]) -> None:
    inputs, sides = _inputs(members, root)
    kernels = [own for own in members if own.type != "aten.slice"]
    moved = sum(x.elements * x.dtype.itemsize for own in kernels for x in (own, *own.operands))
    function = _module_of(members, inputs + sides, known)
    root.attributes = {
        "rows": any(own.type in _DIM for own in members),
        "linear": len(inputs) == 1 and all(map(_is_linear, members)),
        "kernels": len(kernels),
        "passes": round(moved / max(1, root.elements * root.dtype.itemsize)),
    }
    root.type, root.function, root.sides = "sbp.fused", function, tuple(sides)
    root.args, root.kwargs = tuple(inputs), {}


def fuse(results: list[Node]) -> None:
    nodes = [node for node in ancestry(results) if node.is_learned]
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    taken: set[Node] = set()
    known: dict[str, Any] = {}
    for root in reversed(nodes):
        if root in taken or not root.dims or not is_by_rows(root):
            continue
        if len(members := _grow(root, users, set(results))) > 1:
            taken.update(members)
            _become(root, members, known)

"""A module's graph for one kind of call, and that graph as the library reads it."""

import functools
import json
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ..._errors import InputError
from .export import ROOT, Call, Exported, export
from .fusion import fuse
from .graph import Node, Place, ancestry, aten, user_line
from .prelude import Prelude
from .shapes import MOST_INPUTS
from .translate import Translator


def uncut(output: Node) -> Node:
    """A list of samples, if returned, would otherwise keep the plan from splitting them."""
    cut = output.args[0] if output.type == "aten.reshape" else output
    is_sample = cut.type == "aten.slice" and cut.args[1] == -cut.dims and cut.args[0].kind == "op"
    return cut.args[0] if is_sample and cut.dims > 1 else output


@dataclass
class Captured:
    name: str
    nodes: list[Node]  # the body, and what it reads of the prelude
    returned: Call  # the result, and the values that forward() assigns; its tensors are nodes
    updates: dict[Node, Node]  # buffers, with their new values
    first: list[Node]  # of the prelude: checks, and what is drawn at random
    loss: Node | None  # the model's own
    results: dict[Node, Node]  # the op that stands for the caller's use of each output
    total: Node | None  # what backward starts from
    samples: int
    exported: Exported

    @property
    def given(self) -> list[Node]:
        """What the returned tensors are, or are cut from."""
        return list(dict.fromkeys(uncut(x) for x in self.returned.leaves if isinstance(x, Node)))

    @property
    def outputs(self) -> list[Node]:
        own = [*self.given, *self.updates.values(), self.total]
        return list(dict.fromkeys(x for x in own if isinstance(x, Node) and x.is_learned))

    @functools.cached_property
    def inputs(self) -> list[Node]:
        """Those that an output depends on."""
        return [x for x in ancestry(self.outputs) if x.kind == "input"]

    def describe(self) -> str:
        sources = [x for x in self.nodes if not x.is_learned]
        sources.sort(key=lambda x: not self._has_batch(x))
        body = [x for x in self.nodes if x.is_learned and x.kind != "later_output"]
        counts = {x.args[4] for x in body if x.type == "sbp.cross_entropy"}
        nodes = [self._entry(x) | ({"dtype": "int64"} if x in counts else {}) for x in sources]
        document = {"name": self.name, "nodes": nodes + [self._entry(x) for x in body]}
        outputs = [x.name for x in self.outputs]
        return json.dumps(document | {"outputs": outputs, "loss": self.total and self.total.name})

    def _has_batch(self, node: Node) -> bool:
        return node.shape[:1] == (self.samples,) and any(
            x.kind == "input" and x.shape[:1] == (self.samples,) for x in ancestry([node])
        )

    def _entry(self, node: Node) -> dict[str, Any]:
        entry = {"name": node.name, "shape": node.shape, "dtype": str(node.dtype)[len("torch.") :]}
        if node.kind == "parameter":
            return entry | {"kind": "parameter", "frozen": not node.has_gradient}
        if not node.is_learned:
            return entry | {"kind": "input", "has_batch": self._has_batch(node)}
        later = node.attributes.get("later_output")
        return entry | {
            "kind": "op",
            "type": node.type,
            "layer": node.place.layer,
            "inputs": [x.name for x in node.operands],
            "later_outputs": [later.name] if later else [],
            "attributes": dict(_attributes(node)),
        }


def _attributes(node: Node) -> Iterator[tuple[str, Any]]:
    """The library needs only whole numbers, and a few words."""
    for key, value in (node.arguments | node.attributes | {"pointwise": node.is_pointwise}).items():
        items = value if isinstance(value, list | tuple) else [value]
        if isinstance(value, str):
            yield key, value
        elif all(isinstance(item, int) and abs(item) < 2**53 for item in items):
            yield key, [int(item) for item in items]


def find_layers(module: torch.nn.Module, path: str = "") -> set[str]:
    """The outermost modules that stand in a list with their like."""
    blocks = {name: own for name, own in module.named_children() if any(own.children())}
    kinds = Counter(map(type, blocks.values()))
    is_repeated = isinstance(module, torch.nn.Sequential) and max(kinds.values(), default=0) > 1
    if is_repeated or isinstance(module, torch.nn.ModuleList):
        lists = {name for name, own in blocks.items() if isinstance(own, torch.nn.ModuleList)}
        inner = (find_layers(blocks[name], f"{path}{name}.") for name in lists)
        return {path + name for name in blocks.keys() - lists}.union(*inner)
    return set().union(*(find_layers(own, f"{path}{name}.") for name, own in blocks.items()))


def _sources(t: Translator, program: Any, model: torch.nn.Module, call: Call) -> list[Node]:
    inputs = (
        n for n, x in zip(call.names, call.leaves, strict=True) if isinstance(x, torch.Tensor)
    )
    first_names = {id(p): name for name, p in model.named_parameters()}
    values = {x.name: x.meta["val"] for x in program.graph.nodes if x.op == "placeholder"}
    made: dict[tuple[str, str], Node] = {}
    sources = []
    for spec in program.graph_signature.input_specs:
        value, path = values[spec.arg.name], (spec.target or "").removeprefix(f"{ROOT}.")
        node = Node("buffer", "", tuple(value.shape), value.dtype, name=path, is_fixed=False)
        if spec.kind.name == "USER_INPUT":
            node.kind, node.name = "input", next(inputs)
        elif spec.kind.name == "PARAMETER" and (value.is_floating_point() or value.is_complex()):
            parameter = model.get_parameter(path)
            node.kind, node.name = "parameter", first_names[id(parameter)]
            node.is_learned, node.has_gradient = node.elements > 0, parameter.requires_grad
        elif spec.kind.name not in ("BUFFER", "PARAMETER"):
            node.kind, node.is_fixed = "constant", True
            node.function = program.constants[spec.target]
            if is_fake(node.function):
                raise InputError(
                    f"torch.export has lost track of a tensor of shape {node.shape}; compute it "
                    "from the inputs, parameters and buffers with plain tensor ops"
                )
        sources.append(made.setdefault((node.kind, node.name), t.g.add(node)))
    return sources


def _find_loss(returned: Call) -> Node | None:
    """The scalar of that name, or else one that is the first output, or a cross-entropy."""
    named = [x for x, n in zip(returned.leaves, returned.names, strict=True) if n == "loss"]
    entropies = [x for x in returned.leaves if getattr(x, "type", "") == "sbp.cross_entropy"]
    for x in named or returned.leaves[:1] + entropies:
        if isinstance(x, Node) and x.has_gradient and not x.dims and x.kind == "op":
            return x
    return None


def _give_names(nodes: list[Node], model: torch.nn.Module) -> None:
    """A leaf module's product, or its last op, has the module's name."""
    taken = Counter(x.name for x in nodes if x.kind in ("input", "buffer", "parameter"))
    leaves = {name for name, own in model.named_modules() if not any(own.children())}
    body = [x for x in nodes if x.kind == "op" and x.is_learned and x.place.module in leaves]
    main = {x.place.module: x for x in body}
    main |= {x.place.module: x for x in body if x.type in ("aten.linear", "aten.matmul")}
    for node in nodes:
        module, last = node.place.module, node.type.rpartition(".")[2].strip("_") or "constant"
        if node.kind == "later_output":
            node.name = f"{node.args[0].name}.{last}"
        elif node.kind in ("op", "constant"):
            last = {"scaled_dot_product_attention": "attention", "result": "use"}.get(last, last)
            last = last if node.is_learned else f"given_{last}"
            name = module if module and main.get(module) is node else f"{module}.{last}".lstrip(".")
            taken[name] += 1
            node.name = name if taken[name] == 1 else f"{name}#{taken[name]}"


def _guess(model: torch.nn.Module, node: Node) -> torch.Tensor:
    """Inputs without padding, in one sequence."""
    if node.kind == "buffer":
        return operator.attrgetter(node.name)(model)  # type: ignore[no-any-return, unused-ignore]
    if node.name.endswith("position_ids"):
        return torch.arange(node.shape[-1]).expand(node.shape)
    return torch.full((), node.name.endswith("mask"), dtype=node.dtype).expand(node.shape)


def _find_reach(node: Node, prelude: Prelude) -> None:
    """For its price, from what the first, the middle and the last query see."""
    mask, length = node.sides[0], node.shape[1]
    if mask.dtype != torch.bool or mask.shape[2:] != (length, length):
        return
    sources = [x for x in ancestry([mask]) if x.kind == "buffer"]
    if any(type(own := prelude.source(x)) is not torch.Tensor or own.is_meta for x in sources):
        return
    offsets = []
    for row in 0, length // 2, length - 1:
        seen = prelude.part(mask, ((0, 1), (0, 1), (row, row + 1), (0, length))).flatten().nonzero()
        offsets += [int(seen.min()) - row, int(seen.max()) - row] if len(seen) else []
    reach = max(map(abs, offsets), default=length) + 1
    node.attributes["causal"] = max(offsets, default=1) <= 0
    node.attributes["window"] = reach if reach < length else 0


def _check(nodes: list[Node]) -> None:
    for node in nodes:
        cause = ""
        if node.is_learned and node.type == "aten.as_strided":
            cause = "as_strided depends on how a tensor lies in memory; use reshape or unfold"
        elif node.is_learned and len(node.operands) > MOST_INPUTS:
            cause = f"{node.type} takes more than {MOST_INPUTS} tensors, the most for an op"
        elif node.dtype.is_complex:
            cause = "sbp plans no complex numbers; keep their two parts apart"
        if cause:
            raise InputError(f"{user_line(node.place.trace, node.place.module)}: {cause}")


@contextmanager
def _plainly() -> Iterator[None]:
    """Whatever the caller's modes are."""
    with (
        _disable_current_modes(),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def capture(
    model: torch.nn.Module,
    forward: Callable[..., Any],
    call: Call,
    dtypes: dict[int, Any],
    uses_all: bool = False,
) -> Captured:
    """With `uses_all`, every output gets a gradient from the caller, and not only the loss."""
    with _plainly():
        exported = export(model, forward, call, dtypes)
    return translate(model, exported, call, uses_all)


def translate(model: torch.nn.Module, exported: Exported, call: Call, uses_all: bool) -> Captured:
    with _plainly():
        t = Translator(exported.wholes, find_layers(model))
        sources = _sources(t, exported.program, model, call)
        tensors = iter(
            t.walk(exported.program.graph_module, sources, lambda i, x: t.update(sources[i], x))
        )
        leaves = [next(tensors) if x is torch.Tensor else x for x in exported.returned.leaves]
        returned = exported.returned.like(leaves)
        captured = _complete(t, exported, type(model).__name__, returned, call.samples, uses_all)
        unused = [x for x in sources if x.kind == "parameter" and x.is_learned]
        captured.nodes = sorted({*captured.nodes, *unused}, key=lambda x: x.number)
        _check(captured.nodes)
        _give_names(captured.nodes, model)
        guessed = Prelude(lambda node: _guess(model, node), torch.device("cpu"))
        for node in captured.nodes:
            if node.type == "aten.scaled_dot_product_attention" and node.sides:
                _find_reach(node, guessed)
    return captured


def _complete(
    t: Translator, exported: Exported, name: str, returned: Call, samples: int, uses_all: bool
) -> Captured:
    g = t.g
    g.place = Place()
    leaves = [  # an output is made by an op
        g.call(aten.mul.Tensor, x, 1) if isinstance(x, Node) and x.kind == "parameter" else x
        for x in returned.leaves
    ]
    total = loss = _find_loss(returned)
    results = {}
    for x in dict.fromkeys(uncut(x) for x in leaves if isinstance(x, Node)):
        if x.has_gradient and x is not loss and (uses_all or not loss):
            results[x] = g.op("sbp.result", (), torch.float32, x)
            total = g.call(aten.add.Tensor, total, results[x]) if total else results[x]
    own = Captured(
        name, [], returned.like(leaves), t.updates, [], loss, results, total, samples, exported
    )
    if not own.outputs:
        raise InputError(f"no output of {name} depends on a parameter, so there is nothing to plan")
    fuse(own.outputs)
    needed = ancestry([*own.outputs, *t.updates.values(), *own.given])
    body = [x for x in needed if x.is_learned]
    later = [x.attributes["later_output"] for x in body if "later_output" in x.attributes]
    own.nodes = [*body, *later, *(x for node in body for x in node.operands)]
    drawn = [x for x in needed if x.is_random and not x.is_learned]
    own.first = sorted(drawn + g.checks, key=lambda x: x.number)
    return own

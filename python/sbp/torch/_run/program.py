"""The library's instructions for this rank's stage, joined with the nodes that they run."""

from dataclasses import dataclass, field
from typing import Any

from .._capture.capture import Captured
from .._capture.graph import Node
from .._capture.prelude import Region
from .ranks import Layout, Ranks, extents
from .reshard import Step

RECEIVE, FORWARD, SEND, AWAIT, BACKWARD, RETURN, WEIGHTS, DRAIN, REDUCE, TOTAL, UPDATE = range(11)
IN, OTHER, OUT, NARROW = range(4)  # the buffers of an instruction that is about no op


@dataclass
class Op:
    node: Node
    tensors: list[Node]  # its inputs, and then its outputs
    inputs: int
    layouts: list[Layout]
    regions: list[Region]
    shard: int  # tells its output's shards apart, and not their copies

    @property
    def is_random(self) -> bool:
        """Or may be."""
        node = self.node
        is_opaque = "op" in node.attributes or node.type.startswith("autograd.")
        return node.is_random or is_opaque or bool(node.attributes.get("dropout"))


@dataclass
class Instruction:
    action: str
    entry: dict[str, Any]
    buffers: list[int]
    gradients: list[int]
    op: Any = None
    tensor: Any = None
    step: Any = None
    backward: Any = None  # of the last forward instruction of an op that has one
    frees: list[int] = field(default_factory=list)
    frees_without_backward: list[int] = field(default_factory=list)


@dataclass
class Held:
    """A parameter's buffers."""

    node: Node
    stored: int
    master: int
    gradient: int
    bucket: int


class Program:
    def __init__(self, captured: Captured, listing: dict[str, Any], ranks: Ranks) -> None:
        self.captured, self.ranks = captured, ranks
        named = {node.name: node for node in captured.nodes}
        self.tensors = [named[entry["name"]] for entry in listing["tensors"]]
        entries = dict(zip(self.tensors, listing["tensors"], strict=True))
        self.kept: dict[Node, Layout] = {x: tuple(entry["kept"]) for x, entry in entries.items()}
        self.stage_of: dict[Node, int] = {
            x: e["stages"][0] for x, e in entries.items() if e["stages"]
        }
        self.ops = [self._op(entry) for entry in listing["ops"]]
        self.is_random = any(op.is_random for op in self.ops) or any(
            x.is_random for x in captured.first
        )
        self.result_layouts = {
            op.tensors[0]: op.layouts[0] for op in self.ops if op.node.type == "sbp.result"
        }
        self.router: dict[Node, Node] = {}  # of each tensor of routed rows, and each op on such
        self.routed = {x for x, entry in entries.items() if entry["experts_dim"] >= 0}
        self.shared_axes: dict[Node, int] = {}  # by router: along which its rows travel
        self._find_routers()
        self.held = [
            Held(self.tensors[p["tensor"]], p["stored"], p["master"], p["gradient"], p["bucket"])
            for p in listing["parameters"]
            if self.tensors[p["tensor"]] in self.stage_of
        ]
        self.outputs = {self.tensors[tensor]: buffer for tensor, buffer in listing["outputs"]}
        self._steps: dict[str, Step] = {}
        self.chunks = [[self._phase(phase) for phase in chunk] for chunk in listing["chunks"]]
        self.actions: list[list[int]] = listing["actions"]
        self.reduced = {  # the buffers of the gradients, as the optimizer takes them
            own.buffers[IN]: own.tensor for own in self.chunks[0][UPDATE] if own.action == "update"
        }
        self.forward = [i for chunk in self.chunks for phase in chunk[:AWAIT] for i in phase]
        self.backward = [i for c in self.chunks[::-1] for phase in c[AWAIT:REDUCE] for i in phase]
        self.step_end = self.chunks[0][REDUCE] + self.chunks[0][TOTAL]
        self._find_tapes()
        _find_frees(self.forward + self.backward + self.step_end, "frees")
        _find_frees(self.forward, "frees_without_backward")
        _find_frees(self.chunks[0][UPDATE], "frees")

    def _op(self, entry: dict[str, Any]) -> Op:
        tensors = [self.tensors[index] for index in entry["tensors"]]
        layouts = [tuple(layout) for layout in entry["layouts"]]
        regions = [self.ranks.region(x.shape, own) for x, own in zip(tensors, layouts, strict=True)]
        shard = 0
        for state, size, own in zip(
            layouts[-1], self.ranks.sizes, self.ranks.coordinate, strict=True
        ):
            shard = shard * size + (own if state >= 0 else 0)
        return Op(tensors[entry["inputs"]], tensors, entry["inputs"], layouts, regions, shard)

    def _find_routers(self) -> None:
        for op in self.ops:
            routed = [x for x in op.tensors[: op.inputs] if x in self.routed]
            if routed or op.node.type == "sbp.spread":
                router = self.router[routed[0]] if routed else op.node
                self.router.update(dict.fromkeys(op.tensors[op.inputs :], router))

    def _phase(self, entries: list[dict[str, Any]]) -> list[Instruction]:
        """The step's loss and norm are summed elsewhere."""
        kept = [e for e in entries if e["action"] not in ("square", "add_loss")]
        return [self._instruction(e) for e in kept if e["op"] >= 0 or e["tensor"] >= 0]

    def _instruction(self, entry: dict[str, Any]) -> Instruction:
        made = Instruction(entry["action"], entry, entry["buffers"], entry["gradients"])
        if entry["op"] >= 0:
            made.op = self.ops[entry["op"]]
            return made
        made.tensor = self.tensors[entry["tensor"]]
        if made.action == "begin" and "stages" not in entry:
            shape = made.tensor.shape
            key = repr((shape, [entry[k] for k in ("axes", "from", "to", "is_background")]))
            if key not in self._steps:
                self._steps[key] = Step(entry, shape, self.ranks)
            made.step = self._steps[key]
            if made.tensor in self.routed and entry["collective"] != "all_reduce":
                router = self.router[made.tensor]
                self.shared_axes[router] = self.shared_axes.get(router, 0) | entry["axes"]
        return made

    def _find_tapes(self) -> None:
        last: dict[Node, Instruction] = {}
        for own in self.forward + self.backward:
            if own.action == "forward":
                last[own.op.node] = own
            elif own.action == "backward":
                last[own.op.node].backward = own

    def shape_of(self, tensor: Node, layout: Any) -> list[int]:
        return extents(self.ranks.region(tensor.shape, tuple(layout)))


def _find_frees(instructions: list[Instruction], field: str) -> None:
    last = {b: own for own in instructions for b in own.buffers + own.gradients if b >= 0}
    for buffer, own in last.items():
        getattr(own, field).append(buffer)

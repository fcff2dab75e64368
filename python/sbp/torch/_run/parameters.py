"""Which of a model's parameters is which of the plan's, and where each lies."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..._errors import InputError
from .._capture.prelude import narrowed
from .ranks import Layout, Ranks, extents, parse

_STALE = "plan with sbp.plan(model, settings, inputs=...)"


@dataclass
class Planned:
    names: list[str]  # in the model
    entry: dict[str, Any]  # of the plan
    shape: tuple[int, ...]
    stored: Layout
    gradient: Layout
    state: Layout  # of the parameter itself, and so of the optimizer
    stages: list[int]
    dtype: Any  # in which the model computes with it
    is_frozen: bool


def is_planned(parameter: torch.Tensor) -> bool:
    """Others are like buffers."""
    return bool(parameter.numel() and parameter.is_floating_point())


def _plain_name(name: str) -> str:
    """What a built-in model calls a parameter of PEFT's."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".default", "")


def _stages_of(data: dict[str, Any]) -> dict[str, set[int]]:
    stages: dict[str, set[int]] = {name: {own["stage"]} for name, own in data["parameters"].items()}
    block = 0
    for op in data["ops"]:
        chunk = bisect.bisect_right(data.get("boundaries", []), op.get("layer", block))
        block = op.get("layer", block - 1) + 1
        for operand in op["inputs"]:
            stages.get(operand["tensor"], set()).add(chunk % data.get("stages", 1))
    return stages


def match(data: dict[str, Any], model: torch.nn.Module, dtype: Any) -> dict[str, Planned]:
    """By the first name that each has in the model."""
    groups: dict[torch.nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(parameter, []).append(name)
    left, stages = dict(data["parameters"]), _stages_of(data)
    matched = {}
    for parameter, names in groups.items():
        known = [n for n in names if n in left] or [n for n in map(_plain_name, names) if n in left]
        if isinstance(parameter, DTensor):
            raise InputError(f"{names[0]} is sharded already; apply a plan to a whole model")
        if len(known) > 1:
            raise InputError(f"the model ties {known[0]} and {known[1]}, unlike the plan; {_STALE}")
        if not known and not is_planned(parameter):
            continue
        if not known:
            raise InputError(f"the plan has no {names[0]}; {_STALE}")
        entry, shape = left.pop(known[0]), tuple(parameter.shape)
        if tuple(entry["shape"]) != shape:
            raise InputError(
                f"{known[0]} is {tuple(entry['shape'])} in the plan and {shape} here; {_STALE}"
            )
        entry = {"gradient": entry["layout"], "state": entry["layout"]} | entry
        layout, gradient, state = (parse(entry[key]) for key in ("layout", "gradient", "state"))
        is_frozen = entry.get("frozen", False) or not parameter.requires_grad
        own_type = dtype if dtype and parameter.dtype != torch.float64 else parameter.dtype
        matched[names[0]] = Planned(
            names,
            entry,
            shape,
            layout,
            gradient,
            state,
            sorted(stages[known[0]]),
            own_type,
            is_frozen,
        )
    if left:
        raise InputError(f"the model has no {next(iter(left))}; {_STALE}")
    return matched


class Parameters:
    def __init__(self, model: torch.nn.Module, planned: dict[str, Planned], ranks: Ranks) -> None:
        self.planned, self.ranks = planned, ranks
        self.first_names = {name: first for first, own in planned.items() for name in own.names}
        self._homes = {}
        for own in planned.values():
            for name in own.names:
                module, _, last = name.rpartition(".")
                self._homes[name] = model.get_submodule(module)._parameters, last
        is_double = any(own.dtype == torch.float64 for own in planned.values())
        self.master_type = torch.float64 if is_double else torch.float32

    def get(self, name: str) -> Any:
        table, last = self._homes[name]
        return table[last]

    def set(self, name: str, parameter: torch.nn.Parameter) -> None:
        for table, last in map(self._homes.__getitem__, self.planned[name].names):
            table[last] = parameter

    def names(self) -> dict[int, str]:
        """By each parameter's id."""
        return {id(self.get(name)): name for name in self.planned}

    def have_one_type(self, names: Iterable[str]) -> bool:
        return all(self.get(name).dtype == self.master_type for name in names)

    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor.detach().to(self.ranks.device, copy=True).contiguous()
        dist.broadcast(whole, self.ranks.all[0], self.ranks.world)
        return whole

    def sharded(self, name: str, whole: torch.Tensor, dtype: Any) -> DTensor:
        """On a stage that does not use it, it has no elements."""
        own, ranks = self.planned[name], self.ranks
        if ranks.stage not in own.stages:
            nothing = torch.empty(0, dtype=dtype, device=ranks.device)
            return ranks.joined(nothing, own.shape, own.state, own.stages[0])
        region = ranks.region(own.shape, own.state)
        shard = torch.empty(extents(region), dtype=dtype, device=ranks.device)
        return ranks.joined(shard.copy_(narrowed(whole, region)), own.shape, own.state)

    def shard(self, name: str) -> None:
        own, whole = self.planned[name], self.from_first_rank(self.get(name))
        self.get(name).is_replaced_by_shards = True  # for an optimizer that has it
        shards = self.sharded(name, whole, whole.dtype if own.is_frozen else self.master_type)
        self.set(name, torch.nn.Parameter(shards, not own.is_frozen))

    def gathered(self, name: str, tensor: Any) -> torch.Tensor | None:
        """Of a parameter, or what lies as it does; only its first stage gives `tensor`. The first
        rank gets it, on the host."""
        own, ranks = self.planned[name], self.ranks
        owner = ranks.of_stage[own.stages[0]][0]
        whole = tensor.detach().full_tensor() if ranks.stage == own.stages[0] else None
        if dist.get_rank() == owner != ranks.all[0]:
            dist.send(whole.contiguous(), ranks.all[0], ranks.world)  # type: ignore[union-attr, unused-ignore]
        if dist.get_rank() != ranks.all[0]:
            return None
        if whole is None:
            whole = torch.empty(own.shape, dtype=self.get(name).dtype, device=ranks.device)
            dist.recv(whole, owner, ranks.world)
        return whole.to("cpu", copy=True)

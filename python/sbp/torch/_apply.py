import math
import os
import warnings
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from .._errors import InputError, PlanWarning
from .._plans import SavedPlan, load
from ._forward import install
from ._functions import Site
from ._shards import parse

Model = TypeVar("Model", bound=torch.nn.Module)
# transformers' code for these does not run on DTensors.
_NOT_APPLIED = {"route": "a mixture of experts", "gated_delta": "linear attention"}


def _match(plan: SavedPlan, model: torch.nn.Module) -> dict[str, list[str]]:
    """For each parameter of the plan, all its names in the model."""
    stale = "plan with sbp.plan(model, ...)"
    groups: dict[torch.nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(parameter, []).append(name)
    matched = {}
    for parameter, names in groups.items():
        known = [name for name in names if name in plan.parameters]
        if isinstance(parameter, DTensor):
            raise InputError(f"{names[0]} is sharded already; apply a plan to a whole model")
        if len(known) > 1:
            raise InputError(f"the model ties {known[0]} and {known[1]}, unlike the plan; {stale}")
        if not known:
            raise InputError(
                f"the plan has no {names[0]}; {stale}, for a model's pretraining class"
            )
        planned = tuple(plan.parameters[known[0]]["shape"])
        if planned != tuple(parameter.shape):
            raise InputError(
                f"{known[0]} is {planned} in the plan and {tuple(parameter.shape)} here; {stale}"
            )
        matched[known[0]] = names
    for name in plan.parameters:
        if name not in matched:
            raise InputError(f"the model has no {name}; {stale}")
    return matched


def _find_mesh(plan: SavedPlan, model: torch.nn.Module, mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is not None:
        if tuple(mesh.shape) != plan.mesh:
            raise InputError(f"the plan's mesh is {plan.mesh}, and this is {tuple(mesh.shape)}")
        return mesh
    is_started = torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size() if is_started else int(os.getenv("WORLD_SIZE", "0"))
    if ranks != (devices := math.prod(plan.mesh)):
        raise InputError(
            f"the plan's mesh {plan.mesh} needs {devices} ranks, and there are {ranks or 'none'}; "
            f"start them with torchrun --nproc-per-node {devices}"
        )
    device = next(model.parameters()).device.type
    if device == "meta":
        raise InputError("the model is on no device yet, so pass a mesh")
    return init_device_mesh(device, plan.mesh)


def _find_sites(data: dict[str, Any], mesh: DeviceMesh) -> dict[str, Site]:
    """An op has the name of its module, and attention's is below that of its own."""
    taken = {i["tensor"]: i["layout"] for op in reversed(data["ops"]) for i in op["inputs"]}
    sites = {}
    for op in data["ops"]:
        name, inputs = op["name"], [parse(operand["layout"]) for operand in op["inputs"]]
        output = data["tensors"][name].get("hub") or taken.get(name, op["outputs"][0]["layout"])
        sites[name] = Site(mesh, inputs, parse(output))
        if op["type"] == "attention":
            sites[name.rpartition(".")[0]] = Site(mesh, attention=inputs[0])
    return sites


def _departures(plan: SavedPlan, export: dict[str, Any]) -> list[str]:
    lacking = []
    if any(mode != "none" for mode in plan.data.get("recompute", ())):
        lacking.append("recomputation (turn on the model's own checkpointing for that)")
    if any(p.get("state", p["layout"]) != p["layout"] for p in plan.data["parameters"].values()):
        lacking.append("optimizer state that is split beyond the weights (ZeRO 1 and 2)")
    lines: list[str] = export["warnings"]
    if plan.data.get("model", {}).get("fp8"):
        lines.append("not applied, so products run in the model's own precision: fp8")
    if lacking:
        lines.append(f"not applied, so a step needs more memory: {' and '.join(lacking)}")
    return lines


def apply(
    plan: SavedPlan | str | os.PathLike[str], model: Model, mesh: DeviceMesh | None = None
) -> Model:
    """Shards `model` in place, and returns it. All ranks call this, before making an optimizer.

    Parameters become DTensors in the plan's layouts, with rank 0's values. Call the model with the
    whole micro-batch on every rank, or with DTensors. Its loss is a plain tensor, the same on all.
    Without a `mesh`, one is made of all ranks, on the kind of device that the model is on.
    """
    if not isinstance(plan, SavedPlan):
        plan = load(plan)
    if plan.stages > 1:
        raise InputError(
            f"the plan has {plan.stages} pipeline stages, and DTensor runs one; "
            "plan with parallel.stages=1"
        )
    for op in plan.data["ops"]:
        if op["type"] in _NOT_APPLIED:
            raise InputError(
                f"{op['name']}: apply cannot shard {_NOT_APPLIED[op['type']]}; give your "
                'framework plan.data["degrees"], or the layouts of plan.export("torch")'
            )
    if any(".lora_A." in name for name in plan.parameters):
        raise InputError(
            "apply cannot shard LoRA's adapters; give your framework "
            'plan.data["degrees"], or the layouts of plan.export("torch")'
        )
    matched = _match(plan, model)
    mesh = _find_mesh(plan, model, mesh)
    export = plan.export("torch")
    for line in _departures(plan, export):
        warnings.warn(line, PlanWarning, stacklevel=2)
    for planned, names in matched.items():
        whole = model.get_parameter(planned)
        placements = parse(" ".join(export["parameters"][planned]["placements"]))
        shards = distribute_tensor(whole.detach(), mesh, placements)
        is_frozen = plan.parameters[planned].get("frozen", False)
        parameter = torch.nn.Parameter(shards, whole.requires_grad and not is_frozen)
        for name in names:
            module, _, own = name.rpartition(".")
            model.get_submodule(module).register_parameter(own, parameter)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        module, _, own = name.rpartition(".")
        if not buffer.is_meta:
            setattr(model.get_submodule(module), own, buffer.to(mesh.device_type))
    install(model, mesh, _find_sites(plan.data, mesh))
    return model

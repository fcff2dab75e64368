"""Gives a model on the meta device its first values, by its own initialisers. One layer is whole at
a time, and then what lies outside the layers."""

import math
import warnings
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ..._errors import InputError, PlanWarning
from .._capture.capture import find_layers
from .parameters import Parameters


def _unset(tensor: torch.Tensor) -> float:
    if tensor.is_floating_point():
        return math.nan
    return torch.iinfo(tensor.dtype).max if tensor.dtype != torch.bool else 0


def _is_unset(tensor: torch.Tensor) -> bool:
    if is_fake(tensor) or tensor.dtype == torch.bool:
        return False
    return bool((tensor.isnan() if tensor.is_floating_point() else tensor == _unset(tensor)).any())


def _initialise(module: Any, owner: Any) -> None:
    """As its constructor would, and then transformers or PEFT."""
    for reset in "reset_parameters", "_reset_parameters":
        getattr(module, reset, lambda: None)()
    if owner:
        owner._init_weights(module)
    for adapter in (
        getattr(module, "lora_A", ()) if hasattr(module, "reset_lora_parameters") else ()
    ):
        module.reset_lora_parameters(adapter, True)


def _after_children(module: Any, path: str, owner: Any) -> list[tuple[str, Any, Any]]:
    """Each module with its path, and the nearest model of transformers around it."""
    owner = module if hasattr(type(module), "_init_weights") else owner
    children = module.named_children()
    inner = [own for name, x in children for own in _after_children(x, f"{path}{name}.", owner)]
    return [*inner, (path, module, owner)]


def _fill_part(modules: list[tuple[str, Any, Any]], parameters: Parameters) -> list[str]:
    """Returns the names of what no initialiser sets. Values that were there stay."""
    first = {name: own.names[0] for own in parameters.planned.values() for name in own.names}
    paths = [path + last for path, module, _ in modules for last in module._parameters]
    names = list(dict.fromkeys(first[path] for path in paths if path in first))
    before = {name: parameters.get(name) for name in names}
    buffers = [(p, m, k, v) for p, m, _ in modules for k, v in m._buffers.items() if v is not None]

    def blank(x: torch.Tensor) -> torch.Tensor:
        return torch.full(x.shape, _unset(x), dtype=x.dtype, device=parameters.ranks.device)

    for name, parameter in before.items():
        parameters.set(name, torch.nn.Parameter(blank(parameter), parameter.requires_grad))
    for _, module, key, value in buffers:
        module._buffers[key] = blank(value)
    for _, module, owner in modules:
        _initialise(module, owner)
    unset = []
    for path, module, key, value in buffers:
        if not value.is_meta:
            module._buffers[key] = value
        elif _is_unset(module._buffers[key]) and key in module._non_persistent_buffers_set:
            raise InputError(
                f"no initialiser sets the buffer {path}{key}, and no checkpoint has it; build the "
                "model under accelerate.init_empty_weights(), which leaves buffers their values"
            )
        elif _is_unset(module._buffers[key]):
            unset.append(path + key)
    for name, parameter in before.items():
        if not parameter.is_meta:
            parameters.set(name, parameter)
        elif _is_unset(parameters.get(name)):
            unset.append(name)
        if type(parameters.get(name)).__name__ != "DTensor":
            parameters.shard(name)
    return unset


def fill(model: torch.nn.Module, parameters: Parameters) -> None:
    layers = {f"{layer}." for layer in find_layers(model)}
    parts: dict[str, list[tuple[str, Any, Any]]] = {}
    for own in _after_children(model, "", None):
        prefixes = (own[0][: end + 1] for end, letter in enumerate(own[0]) if letter == ".")
        parts.setdefault(next((p for p in prefixes if p in layers), ""), []).append(own)
    unset = [
        name
        for layer in sorted(parts, key=bool, reverse=True)
        for name in _fill_part(parts[layer], parameters)
    ]
    if unset:
        more = f" and {len(unset) - 1} more" if len(unset) > 1 else ""
        warnings.warn(
            f"no reset_parameters() sets {unset[0]}{more}, which are NaN until you load them",
            PlanWarning,
            stacklevel=3,
        )

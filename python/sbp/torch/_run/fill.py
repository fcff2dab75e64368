"""Gives a model on the meta device its first values, by its own initialisers. One layer is whole at
a time, and then what lies outside the layers."""

import inspect
import math
import warnings
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ..._errors import InputError, PlanWarning
from .._capture.capture import find_layers
from .parameters import Parameters

Part = tuple[str, Any, Any]  # a path, its module, and the nearest model of transformers around it


def _blank(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """With a value that no initialiser gives."""
    dtype = torch.uint8 if like.dtype == torch.bool else like.dtype
    value = math.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max
    return torch.full(like.shape, value, dtype=dtype, device=device).view(like.dtype)


def _is_unset(tensor: torch.Tensor) -> bool:
    if is_fake(tensor):
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    tensor = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
    return bool((tensor == torch.iinfo(tensor.dtype).max).any())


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


def _initialise_whole(model: Any) -> None:
    """As torchtitan's models do. That of transformers has been covered."""
    if hasattr(type(model), "init_weights") and not hasattr(type(model), "_init_weights"):
        arguments = inspect.signature(model.init_weights).parameters.values()
        if all(own.default is not own.empty or own.kind is own.VAR_KEYWORD for own in arguments):
            model.init_weights()


def _after_children(module: Any, path: str, owner: Any) -> list[Part]:
    owner = module if hasattr(type(module), "_init_weights") else owner
    children = module.named_children()
    inner = [own for name, x in children for own in _after_children(x, f"{path}{name}.", owner)]
    return [*inner, (path, module, owner)]


def _slots(parts: list[Part]) -> list[tuple[str, dict[str, Any], str]]:
    """The name, the table and the key of each parameter and buffer."""
    tables = [(path, own) for path, m, _ in parts for own in (m._parameters, m._buffers)]
    return [(path + k, own, k) for path, own in tables for k, v in own.items() if v is not None]


def _like(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(values, old.requires_grad) if is_parameter else values


def fill(model: torch.nn.Module, parameters: Parameters) -> None:
    """An initialiser may reach anywhere in its module. So those around a layer run again for each,
    with all else on meta. Values that were there stay."""
    everything = _after_children(model, "", None)
    layers = {f"{layer}." for layer in find_layers(model)}
    by_layer: dict[str, list[Part]] = {}
    for own in everything:
        prefixes = (own[0][: end + 1] for end, letter in enumerate(own[0]) if letter == ".")
        by_layer.setdefault(next((p for p in prefixes if p in layers), ""), []).append(own)
    slots = _slots(everything)
    given = {name: table[key] for name, table, key in slots}
    hollow = {id(x): _like(x, torch.empty_like(x, device="meta")) for x in given.values()}
    done = {id(x): x for x in given.values() if not x.is_meta}
    stored, unset = model.state_dict().keys(), []
    try:
        for layer, parts in by_layer.items():
            new = {id(given[n]): (n, t, k) for n, t, k in _slots(parts) if id(given[n]) not in done}
            blanks = {
                identity: _like(given[name], _blank(given[name], parameters.ranks.device))
                for identity, (name, _, _) in new.items()
            }
            for name, table, key in slots:
                table[key] = blanks.get(id(given[name]), hollow[id(given[name])])
            around = [own for own in by_layer[""] if layer and layer.startswith(own[0])]
            for _, module, owner in parts + around:
                _initialise(module, owner)
            _initialise_whole(model)
            for identity, (name, table, key) in new.items():
                unset += [name] if _is_unset(table[key]) else []
                if name in parameters.first_names:
                    parameters.shard(parameters.first_names[name])
                done[identity] = table[key]
    finally:
        for name, table, key in slots:
            table[key] = done.get(id(given[name]), given[name])
    for name in (name for name in unset if name not in stored):
        raise InputError(
            f"no initialiser sets the buffer {name}, and no checkpoint has it; build the model "
            "under accelerate.init_empty_weights(), which leaves buffers their values"
        )
    if unset:
        more = f" and {len(unset) - 1} more" if len(unset) > 1 else ""
        warnings.warn(
            f"no initialiser sets {unset[0]}{more}, which are NaN until you load them",
            PlanWarning,
            stacklevel=3,
        )

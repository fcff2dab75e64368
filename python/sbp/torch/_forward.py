"""Runs a model's own forward code on DTensors.

Tensors keep their logical shapes, so that code needs no change. Modules that are ops of the plan
take and give their tensors as it says. Between them, DTensor's own rules pick the layouts.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_leaves, tree_map_only

from .._errors import InputError
from ._functions import FUNCTIONS, Site, linear
from ._shards import draw_seed, evened, seeded, whole

_QUESTIONS = {"__get__", "size", "dim", "numel", "is_floating_point", "is_contiguous"}


class _Running(threading.local):
    """The sites of the modules that have been entered, innermost last."""

    def __init__(self) -> None:
        self.sites: list[Site] = []


_running = _Running()


class _OnShards(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_question = getattr(func, "__name__", "") in _QUESTIONS
        if is_question or not tree_any_only(DTensor, lambda _: True, (args, kwargs)):
            return func(*args, **kwargs)
        site = _running.sites[-1]
        own = FUNCTIONS.get(func)

        def prepare(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, torch.nn.Parameter) and isinstance(tensor, DTensor) and not own:
                return tensor.redistribute(placements=[Replicate()] * site.mesh.ndim)
            return whole(tensor, site.mesh)

        args, kwargs = tree_map_only(torch.Tensor, prepare, (args, kwargs))
        return own(site, *args, **kwargs) if own else func(*args, **kwargs)


def _at(site: Site, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Any module may be the outermost, since recomputation calls a layer from backward."""
    sites = _running.sites
    sites.append(replace(site, attention=site.attention or sites[-1].attention) if sites else site)
    try:
        if len(sites) > 1:
            return forward(*args, **kwargs)
        with _OnShards():
            return forward(*args, **kwargs)
    finally:
        sites.pop()


def _as_op(site: Site, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if site.inputs and args and isinstance(args[0], DTensor):
        wanted = evened(site.inputs[0], args[0].shape, site.mesh)
        if wanted != list(args[0].placements):
            args = (args[0].redistribute(placements=wanted), *args[1:])
    result = forward(*args, **kwargs)
    return site.settle(result) if isinstance(result, DTensor) else result


def _as_conv1d(site: Site, module: Any, x: torch.Tensor) -> DTensor:
    with torch._C.DisableTorchFunction():
        return linear(site, whole(x, site.mesh), module.weight, module.bias, summed=0)


class _Packed(NamedTuple):
    """Stands for the output of GPT-2's c_attn, which its attention does nothing with but split."""

    query: DTensor
    key: DTensor
    value: DTensor

    def split(self, size: int, dim: int) -> "_Packed":
        return self


def _thirds(parameter: DTensor) -> list[Any]:
    """Of its columns. The redistribution moves nothing, and its backward sums the gradient."""
    return list(parameter.redistribute(placements=parameter.placements).chunk(3, -1))


def _as_packed(site: Site, module: Any, x: torch.Tensor) -> _Packed:
    """A range of its columns holds no whole heads, and a range of each third's does."""
    with torch._C.DisableTorchFunction():
        x = whole(x, site.mesh)
        thirds = zip(_thirds(module.weight), _thirds(module.bias), strict=True)
        return _Packed(*(linear(site, x, weight, bias, summed=0) for weight, bias in thirds))


def _checksum(inputs: object) -> int:
    total = 0
    for tensor in tree_leaves(inputs):
        if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
            places = torch.arange(1, tensor.numel() + 1, device=tensor.device)
            total = (31 * total + int((tensor.flatten() * places).sum())) % (2**61 - 1)
    return total


def _as_model(mesh: DeviceMesh, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """All ranks have the same inputs, and draw the same numbers however they were seeded."""
    if _running.sites:
        return forward(*args, **kwargs)
    args, kwargs = tree_map_only(DTensor, lambda tensor: tensor.full_tensor(), (args, kwargs))
    checksum = _checksum((args, sorted(kwargs.items())))
    most = torch.tensor([draw_seed(), checksum, -checksum], device=mesh.device_type)
    for axis in range(mesh.ndim):
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX, mesh.get_group(axis))
    seed, highest, lowest = most.tolist()
    if highest != -lowest:
        raise InputError(
            "the ranks have different inputs; give each the whole micro-batch, or make one of "
            "their parts with DTensor.from_local()"
        )
    with seeded(seed, torch.device("cpu")):
        return forward(*args, **kwargs)


def _wrap(module: torch.nn.Module, wrapper: Callable[..., Any], first: object) -> None:
    wrapped = functools.partial(wrapper, first, module.forward)
    module.forward = functools.update_wrapper(wrapped, module.forward)


def install(model: torch.nn.Module, mesh: DeviceMesh, sites: dict[str, Site]) -> None:
    for name, module in model.named_modules():
        site = sites.get(name, Site(mesh))
        if type(module).__name__ == "Conv1D":  # transformers' own
            run = _as_packed if name.endswith(".c_attn") else _as_conv1d
            module.forward = functools.partial(run, site, module)
        elif site.inputs and not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            _wrap(module, _as_op, site)
        _wrap(module, _at, site)
        if module is model or hasattr(module, "get_input_embeddings"):  # such as an encoder
            _wrap(module, _as_model, mesh)

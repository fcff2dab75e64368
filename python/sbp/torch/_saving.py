"""Whole tensors in and out of a sharded model and its optimizer, for code that knows no shards."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .._errors import InputError
from ._run.executor import Executor


class Saving:
    def __init__(self, model: Any, executor: Executor) -> None:
        self.model, self.executor = model, executor
        self.parameters, self.ranks = executor.parameters, executor.ranks
        for own in model.modules():  # merging adapters gives the model inside
            if hasattr(type(own), "save_pretrained"):
                save = functools.partial(self._save_pretrained, own)
                own.save_pretrained = functools.update_wrapper(save, type(own).save_pretrained)

    def whole_state_dict(self, module: Any) -> dict[str, Any]:
        state, names = module.state_dict(keep_vars=True), self.parameters.names()
        shards = {id(value): value for value in state.values() if id(value) in names}
        whole = {key: self.parameters.gathered(names[key], x) for key, x in shards.items()}
        if dist.get_rank() != self.ranks.all[0]:
            return {}
        return {k: whole[id(v)] if id(v) in whole else _on_host(v) for k, v in state.items()}

    def shard_given(self, state: dict[str, Any], prefix: str) -> None:
        for name, first in self.parameters.first_names.items():
            value: Any = state.get(prefix + name)
            own = self.parameters.get(first)
            if type(value) in (torch.Tensor, torch.nn.Parameter) and value.shape == own.shape:
                state[prefix + name] = self.parameters.sharded(first, value.detach(), own.dtype)

    def _save_pretrained(self, module: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        save = functools.partial(type(module).save_pretrained, module, save_directory, *args)
        if kwargs.get("state_dict") is not None:
            return save(**kwargs)
        if state := self.whole_state_dict(module):  # diffusers takes no state_dict
            module.state_dict = lambda *_, **__: state.copy()
            try:
                save(**kwargs | {"is_main_process": True})
            finally:
                del module.state_dict
        dist.barrier(self.ranks.world)
        return None

    def _own_parameters(self, optimizer: Any) -> list[tuple[int, str, Any]]:
        names = self.parameters.names()
        given = (p for group in optimizer.param_groups for p in group["params"])
        return [(index, names[id(p)], p) for index, p in enumerate(given) if id(p) in names]

    @contextmanager
    def whole_state(self, optimizer: Any) -> Iterator[None]:
        """Inside it, the optimizer's state_dict() on the first rank has all ranks' state."""
        own = self._own_parameters(optimizer)
        states = {name: optimizer.state.get(parameter, {}) for _, name, parameter in own}
        outlines: list[Any] = [None] * len(self.ranks.all)
        outline = {
            name: {k: ... if isinstance(v, DTensor) else _on_host(v) for k, v in state.items()}
            for name, state in states.items()
        }
        dist.all_gather_object(outlines, outline, self.ranks.world)
        whole = {}
        for index, name, _ in own:
            owner = self.ranks.of_stage[self.parameters.planned[name].stages[0]][0]
            if entries := outlines[sorted(self.ranks.all).index(owner)][name]:
                whole[index] = {
                    k: self.parameters.gathered(name, states[name].get(k)) if v is ... else v
                    for k, v in entries.items()
                }
        with optimizer.register_state_dict_post_hook(
            lambda _, state: state | {"state": state["state"] | whole}
        ):
            yield

    def before_step(self, optimizer: Any) -> None:
        """Ends the step's reductions, and shards state that was loaded whole."""
        own = self._own_parameters(optimizer)
        if not own:
            return
        with torch.no_grad():
            self.executor.gradients.flush()
        for _, name, parameter in own:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, DTensor) and not _is_this_ranks(value):
                    raise InputError(
                        f"the optimizer has another rank's shard of {name}; save and load it with "
                        "torch.distributed.checkpoint"
                    )
                if type(value) is torch.Tensor and key != "step" and value.shape == parameter.shape:
                    state[key] = self.parameters.sharded(name, value, value.dtype)


def _is_this_ranks(tensor: DTensor) -> bool:
    rank: int = dist.get_rank()
    return getattr(tensor.device_mesh, "_rank", rank) == rank


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value

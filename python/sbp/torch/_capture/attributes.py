"""The Python state of a model: what a trace depends on, and what forward() assigns."""

import random
import sys
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.Size)
_TABLES = vars(torch.nn.Module()).keys() - {"training"}  # PyTorch's own
_UNREAD = _TABLES - {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
_LONGEST = 256  # of a list or dict that is looked into


def _outline(value: Any, depth: int = 3) -> Any:
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, isinstance(value, torch.nn.Parameter) and id(value)
    if not isinstance(value, list | tuple | set | dict):
        return id(value)
    if not value or not depth or len(value) > _LONGEST:
        return len(value)
    keys, items = (tuple(value), value.values()) if isinstance(value, dict) else ((), value)
    return keys, tuple(_outline(item, depth - 1) for item in items)


def outline(modules: list[torch.nn.Module]) -> tuple[Any, ...]:
    """It changes with anything that a trace may have read, but the values in tensors."""
    configs = {id(own): own for module in modules if (own := vars(module).get("config"))}
    tables = [*map(vars, modules), *(getattr(own, "__dict__", {}) for own in configs.values())]
    return tuple(_outline(v) for table in tables for k, v in table.items() if k not in _UNREAD)


def python_generators() -> Any:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and (numpy.get_state()[1].tobytes(), numpy.get_state()[2:])


class Target(NamedTuple):
    module: torch.nn.Module
    name: str
    is_in_place: bool  # the list or dict stays, with other items

    def assign(self, value: Any) -> None:
        if not self.is_in_place:
            setattr(self.module, self.name, value)
            return
        own = getattr(self.module, self.name)
        own.clear()
        (own.update if isinstance(own, dict) else own.extend)(value)


def _items(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else None


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, PLAIN) and type(a) is type(b) and a == b)


def _have_same_items(a: Any, b: Any) -> bool:
    x, y = ([*own, *own.values()] if isinstance(own, dict) else own for own in (a, b))
    return len(x) == len(y) and all(map(_is_same, x, y))


class Assignments:
    """A trace would drop them, or leave its stand-ins in the model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._before = [
            (module, table, {k: (v, _items(v)) for k, v in table.items() if k not in _TABLES})
            for module in model.modules()
            for table in (vars(module), module._buffers)
        ]

    def take_back(self) -> dict[Target, Any]:
        """Gives the new values. New attributes without tensors stay, as marks of a set-up."""
        found = {}
        for module, table, before in self._before:
            for name in sorted(table.keys() - _TABLES):
                value, (old, items) = table[name], before.get(name, (None, None))
                if name not in before:
                    if any(isinstance(x, torch.Tensor) for x in tree_leaves(value)):
                        found[Target(module, name, False)] = table.pop(name)
                elif not _is_same(value, old):
                    found[Target(module, name, False)], table[name] = value, old
                elif items is not None and not _have_same_items(value, items):
                    found[target := Target(module, name, True)] = value.copy()
                    target.assign(items)
        return found

"""The program for each kind of call: the model's trace, with the plan laid on it."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from ..._errors import InputError, PlanWarning
from .._capture.capture import capture
from .._capture.export import Call
from .._planning import config_of
from .parameters import Parameters
from .program import Program

_MOST = 16  # that are kept


class Programs:
    def __init__(
        self,
        data: dict[str, Any],
        model: torch.nn.Module,
        forward: Callable[..., Any],
        parameters: Parameters,
    ) -> None:
        self.model, self.forward, self.parameters = model, forward, parameters
        self.data = data | {"parameters": {n: own.entry for n, own in parameters.planned.items()}}
        self._known: dict[Any, Program] = {}
        self._traced, self._has_warned = 0, False

    def of(self, call: Call, uses_all: bool) -> Program:
        modules = list(self.model.modules())
        recomputes = any(vars(own).get("gradient_checkpointing") for own in modules)
        trained = tuple(self.parameters.get(name).requires_grad for name in self.parameters.planned)
        key = call.signature, tuple(own.training for own in modules), trained, recomputes, uses_all
        program = self._known.pop(key, None) or self._make(call, uses_all, recomputes)
        self._known[key] = program
        if len(self._known) > _MOST:
            del self._known[next(iter(self._known))]
        return program

    def _settings(self) -> dict[str, Any]:
        """The rates decide only what the plan leaves open."""
        cluster: dict[str, Any] = self.data.get("cluster", {})
        ranks = self.parameters.ranks
        device = cluster.get("device", "custom")
        if device in ("custom", "gpu"):
            device = "cpu" if ranks.device.type == "cpu" else "h100"
        each = cluster.get("devices_per_node", len(ranks.all))
        settings = {"device": device, "nodes": len(ranks.all) // each, "devices_per_node": each}
        rules = self.data.get("model", {}).get("rules")
        return {"cluster": settings} | ({"model.rules": rules} if rules else {})

    def _make(self, call: Call, uses_all: bool, recomputes: bool) -> Program:
        ranks, planned = self.parameters.ranks, self.parameters.planned
        self._traced += 1
        if self._traced == _MOST // 2:
            warnings.warn(
                f"the model has been traced {self._traced} times, once for each shape of its "
                "inputs; pad them to a few lengths",
                PlanWarning,
                stacklevel=2,
            )
        dtypes = {id(self.parameters.get(name)): own.dtype for name, own in planned.items()}
        captured = capture(self.model, self.forward, call, dtypes, uses_all)
        data = self.data
        if recomputes and set(data["recompute"]) != {"full"}:
            data = data | {"recompute": ["full"], "ops": []}
        config = config_of(captured, self._settings())
        text = _native.written("instructions_write", config, json.dumps(data), ranks.stage)
        listing = json.loads(text)
        for entry in listing["tensors"]:
            own = planned.get(entry["name"])
            if own and not set(entry["stages"]) <= set(own.stages):
                raise InputError(
                    f"this call uses {entry['name']} in another pipeline stage than the plan; plan "
                    "with sbp.plan(model, settings, inputs=...) for such inputs"
                )
        is_planned = self.data.get("model", {}).get("type") == "torch" and not recomputes
        if listing["is_refitted"] and is_planned and self.model.training and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "this call has other ops than the plan's inputs gave, so the layouts of its "
                "activations are solved again, and its time and memory may differ",
                PlanWarning,
                stacklevel=2,
            )
        return Program(captured, listing, ranks)

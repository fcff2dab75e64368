"""The program for each kind of call: the model's trace, with the plan laid on it."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from ..._errors import InputError, PlanWarning
from .._capture.attributes import outline
from .._capture.capture import Captured, capture, translate
from .._capture.export import Call
from .._capture.terms import Shares, shares_of
from .._planning import config_of
from .parameters import Parameters, is_planned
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
        self._known: dict[Any, Any] = {}
        self._traced, self._has_warned = 0, False

    def _key(self, call: Call) -> Any:
        trained = tuple(self.parameters.get(name).requires_grad for name in self.parameters.planned)
        return call.signature, outline(list(self.model.modules())), trained

    def _cached(self, key: Any, make: Callable[[], Any]) -> Any:
        self._known[key] = self._known.pop(key) if key in self._known else make()
        if len(self._known) > _MOST:
            del self._known[next(iter(self._known))]
        return self._known[key]

    def of(self, call: Call, uses_all: bool) -> Program:
        key = self._key(call), uses_all
        program: Program = self._cached(key, lambda: self._make(self._capture(call, uses_all)))
        return program

    def for_all_outputs(self, program: Program, call: Call) -> Program:
        """Of the same trace, since the model may have changed."""
        return self._make(translate(self.model, program.captured.exported, call, True))

    def of_step(self, call: Call, parts: list[Call]) -> tuple[Program, Shares] | None:
        """For its micro-batches, if those add up to the whole."""

        def make() -> tuple[Program, Shares] | None:
            program = self.of(parts[0], False)
            part = other = program.captured
            if not part.loss or part.updates or part.exported.assigned:
                return None
            whole = self._capture(call, False)
            if part.samples == 1:  # where a dimension of samples would look like any other
                other = self._capture(call.doubled(), False)
            assert whole.loss and other.loss
            shares = shares_of(part.loss, whole.loss, other.loss, len(parts))
            return (program, shares) if shares else None

        found: tuple[Program, Shares] | None = self._cached(self._key(call), make)
        return found

    def _capture(self, call: Call, uses_all: bool) -> Captured:
        planned = self.parameters.planned
        dtypes = {key: planned[name].dtype for key, name in self.parameters.names().items()}
        for name, parameter in self.model.named_parameters():
            if id(parameter) not in dtypes and is_planned(parameter):
                raise InputError(f"{name} is new; change the model before you plan and shard it")
        captured = capture(self.model, self.forward, call, dtypes, uses_all)
        if captured.exported.draws_in_python:
            raise InputError(
                "the model draws from the random generator of Python or NumPy, and a trace would "
                "repeat one draw; use PyTorch's, or draw outside the model"
            )
        return captured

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

    def _make(self, captured: Captured) -> Program:
        ranks, planned = self.parameters.ranks, self.parameters.planned
        self._traced += 1
        if self._traced == _MOST // 2:
            warnings.warn(
                f"the model has been traced {self._traced} times, once for each shape of its "
                "inputs and each value of its attributes; pad the inputs to a few lengths, and "
                "keep numbers that change in buffers",
                PlanWarning,
                stacklevel=2,
            )
        data = self.data
        recomputes = any(vars(own).get("gradient_checkpointing") for own in self.model.modules())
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
        is_own = self.data.get("model", {}).get("type") == "torch" and not recomputes
        if listing["is_refitted"] and is_own and self.model.training and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "this call has other ops than the plan's inputs gave, so the layouts of its "
                "activations are solved again, and its time and memory may differ",
                PlanWarning,
                stacklevel=2,
            )
        return Program(captured, listing, ranks)

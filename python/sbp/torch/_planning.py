"""From a module and its settings to a config of the library."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _config, _native
from .._errors import InputError
from ._capture.capture import Captured, capture
from ._capture.export import Call

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def config_of(captured: Captured, settings: _config.Settings) -> _native.Handle:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.sbp-module")
        path.write_text(captured.describe(), encoding="utf-8")
        return _config.create({"model.from": path, "parallel.target": "torch"}, settings)


def own_type(model: torch.nn.Module) -> Any:
    """That of its largest parameter."""
    largest = max(model.parameters(), key=torch.Tensor.numel, default=None)
    if largest is None:
        raise InputError(f"{type(model).__name__} has no parameters, so there is nothing to shard")
    return largest.dtype


def _setting(settings: Mapping[str, Any], section: str, key: str) -> Any:
    """The last that is given, in either spelling."""
    value = None
    for name, own in settings.items():
        if name == section and isinstance(own, Mapping):
            value = own.get(key, value)
        elif name == f"{section}.{key}":
            value = own
    return value


def module_config(model: Any, settings: _config.Settings, inputs: Any) -> _native.Handle:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"inputs are for a torch.nn.Module, and this is a {type(model).__name__}")
    if not isinstance(inputs, Mapping) or not inputs:
        raise InputError('inputs maps the arguments of forward() to examples, as in {"x": x}')
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise InputError("the model is sharded already; plan a whole model, or one on meta")
    dtype = PRECISIONS.get(str(_setting(settings, "train", "precision")).lower())
    call = Call.of((), dict(inputs))
    if call.samples == 1 and _setting(settings, "train", "global_batch") not in (None, 1):
        call = call.doubled()  # a dimension of one sample would look like any other of size 1
    call = call.like([x.to("meta") if isinstance(x, torch.Tensor) else x for x in call.leaves])
    dtypes = {id(p): dtype for p in model.parameters() if dtype and p.is_floating_point()}
    call = call.cast(own_type(model), dtype or own_type(model))
    return config_of(capture(model, model.forward, call, dtypes), settings)

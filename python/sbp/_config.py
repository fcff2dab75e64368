"""From Python's values to a config of the library."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from . import _native
from ._errors import InputError

Settings = Mapping[str, object]


@runtime_checkable
class HuggingFaceConfig(Protocol):
    def to_json_string(self, use_diff: bool = ...) -> str: ...


@runtime_checkable
class HuggingFaceModel(Protocol):
    config: Any

    def get_input_embeddings(self) -> Any: ...
    def get_output_embeddings(self) -> Any: ...


@runtime_checkable
class Module(Protocol):
    def named_parameters(self) -> Any: ...


Source = str | os.PathLike[str] | Settings | HuggingFaceConfig | HuggingFaceModel


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
        return value.tolist()
    raise InputError(f"{value!r} is no value for a config; give text, numbers, lists or dicts")


def create(source: Source | Module, settings: Settings | None = None) -> _native.Handle:
    if isinstance(source, str | os.PathLike):
        config = _native.Handle("config", source)
    elif isinstance(source, HuggingFaceModel):  # a T5's config does not tell if its head is tied
        head = source.get_output_embeddings()
        is_tied = head is None or head.weight is source.get_input_embeddings().weight
        config = create(source.config, {"model.tie_word_embeddings": is_tied})
    elif isinstance(source, HuggingFaceConfig):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.json")
            path.write_text(source.to_json_string(use_diff=False), encoding="utf-8")
            config = _native.Handle("config", path)
    elif isinstance(source, Mapping):
        config = _native.Handle("config", None)
        _set(config, source)
    elif isinstance(source, Module):
        raise InputError(
            f"sbp traces a {type(source).__name__} to plan it; give examples for its forward(), "
            'as in sbp.plan(model, settings, inputs={"x": x})'
        )
    else:
        raise TypeError(f"a config is a path, a dict or a transformers model, not {type(source)}")
    _set(config, settings or {})
    return config


def _set(config: _native.Handle, settings: Settings) -> None:
    for key, value in settings.items():
        text = json.dumps(value, ensure_ascii=False, default=_plain)
        _native.call("config_set", config, str(key), text)

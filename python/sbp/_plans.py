import ctypes
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from . import _config, _native
from ._errors import InputError, NoPlanError, PlanWarning
from ._results import Finding, Parameter

Framework = Literal[
    "torchtitan",
    "transformers",
    "deepspeed",
    "megatron",
    "megatron-nearest",
    "torch",
    "jax",
    "oneflow",
]
_Progress = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)


def _save(path: str | os.PathLike[str], text: str) -> None:
    """An earlier file is replaced only once the new one is whole."""
    target = Path(path)
    if target.exists() and not target.is_file():
        target.write_text(text, encoding="utf-8")
        return
    target = target.resolve()
    partial = target.with_name(f"{target.name}.{os.getpid()}.tmp")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(target)
    except OSError as failure:
        raise OSError(failure.errno, failure.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


class SavedPlan:
    """A plan file. `data` is all of it. It can be pickled, and so sent to other ranks."""

    def __init__(self, text: str, name: str = "plan") -> None:
        self._text, self._name = text, name
        self._file = _native.Handle("saved_plan", name, text)
        self.data: dict[str, Any] = json.loads(text)
        self.mesh: tuple[int, ...] = tuple(self.data["mesh"])
        self.stages: int = self.data.get("stages", 1)
        self.accumulation: int = self.data["accumulation"]
        self.step_seconds: float = self.data.get("step_seconds", 0)
        self.peak_bytes: int = self.data.get("peak_bytes", 0)
        self.search_bound_seconds: float = self.data.get("search_bound_seconds", 0)
        self.fewer_nodes: dict[str, Any] | None = self.data.get("fewer_nodes")
        self.parameters: dict[str, Parameter] = self.data["parameters"]

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return SavedPlan, (self._text, self._name)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} mesh={self.mesh} stages={self.stages} "
            f"step_seconds={self.step_seconds:.4g} peak_bytes={self.peak_bytes}>"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        _save(path, self._text)

    def export(self, framework: Framework) -> dict[str, Any]:
        """As `sbp export --json`. Read its `warnings` and `not_carried`."""
        return dict(_native.document("saved_plan_export", None, self._file, str(framework)))

    def diff(self, after: "SavedPlan | str | os.PathLike[str]") -> dict[str, Any]:
        """As `sbp diff --json`."""
        if not isinstance(after, SavedPlan):
            after = load(after)
        return dict(_native.document("saved_plan_diff", self._file, after._file))


class Plan(SavedPlan):
    """What `sbp.plan` returns. It prints as the command's summary."""

    def __init__(self, handle: _native.Handle) -> None:
        super().__init__(_native.written("plan_write", handle, _native.JSON))
        self._plan = handle
        lines = _native.library.sbp_plan_warnings(handle).decode(errors="replace")
        self.warnings: list[str] = lines.splitlines()

    def __str__(self) -> str:
        return _native.written("plan_write", self._plan, _native.TEXT)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        _save(path, _native.written("plan_write_html", self._plan))

    def explain(self, name: str) -> str:
        """Why an op or a tensor has its layout, and what each other would cost."""
        return _native.interruptibly(
            lambda: _native.written("plan_explain", self._plan, str(name), 0, _native.TEXT)
        )


def load(path: str | os.PathLike[str]) -> SavedPlan:
    """Reads a file from `sbp plan -o` or `Plan.save`."""
    try:
        return SavedPlan(Path(path).read_text(encoding="utf-8-sig"), os.fspath(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is UTF-16 or binary; save it as UTF-8") from None
    except OSError as failure:
        raise InputError(f"cannot read {path}: {failure.strerror}") from failure


def _find_conflicts(config: _native.Handle) -> list[Finding]:
    findings = _native.Handle("findings", config, None, maker="diagnose_config")
    result: list[Finding] = _native.document("findings_write", findings)["findings"]
    return result


def _search(config: _native.Handle, progress: Callable[[str], object] | None) -> Plan:
    failures: list[BaseException] = []

    def tell(_: object, line: bytes) -> None:
        try:
            if progress and not failures:
                progress(line.decode(errors="replace"))
        except BaseException as failure:  # it cannot pass through C
            failures.append(failure)
            _native.library.sbp_config_interrupt(config, 1)

    callback = _Progress(tell)
    _native.library.sbp_config_watch(config, callback if progress else None, None)
    try:
        return Plan(_native.Handle("plan", config, None))
    except NoPlanError as refusal:
        raise NoPlanError(
            str(refusal), lambda: _native.interruptibly(lambda: _find_conflicts(config))
        ) from None
    finally:
        _native.library.sbp_config_watch(config, None, None)
        if failures:
            raise failures[0]


def plan(
    config: _config.Source | _config.Module,
    settings: _config.Settings | None = None,
    *,
    inputs: Mapping[str, object] | None = None,
    pins: Mapping[str, str] | None = None,
    progress: Callable[[str], object] | None = None,
) -> Plan:
    """Finds the fastest plan that fits, as `sbp plan` does.

    `config` is a path as the command takes it, a dict of a config's sections, or a transformers
    model or config. With `inputs`, one micro-batch of examples for its forward(), it is any
    torch.nn.Module. `settings` overrides dotted keys, and `pins` maps globs of tensors to layouts.
    `progress` is called often, from another thread, with a line on what the search is doing.
    Ctrl-C gives the best plan so far, with a PlanWarning, and a second one raises.

    Raises InputError, or NoPlanError with findings. What was assumed is a PlanWarning.
    """
    if inputs is None:
        handle = _config.create(config, settings)
    else:
        from .torch._planning import module_config

        handle = module_config(config, settings or {}, inputs)
    for glob, layout in (pins or {}).items():
        _native.call("config_pin", handle, str(glob), str(layout))
    found = _native.interruptibly(
        lambda: _search(handle, progress), lambda: _native.library.sbp_config_interrupt(handle, 1)
    )
    for line in found.warnings:
        warnings.warn(line, PlanWarning, stacklevel=2)
    return found

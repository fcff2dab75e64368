"""The questions that need no model: an op's signatures, a reshard's route, a log's findings."""

import math
import os
import traceback
from collections.abc import Sequence
from ctypes import byref, c_int, pointer

from . import _config, _native
from ._errors import InputError
from ._native import Extents
from ._results import Finding, Route, Signatures


def signatures(
    op: str, shapes: Sequence[Extents], mesh: Extents, *, to: Extents | None = None
) -> Signatures:
    """The valid layouts of an op, and the rejected ones with reasons.

    `shapes` has one for each input. `to` is the output's, for a reshape.
    """
    inputs = _native.shapes(shapes)
    output = None if to is None else byref(_native.shape(to))
    result: Signatures = _native.document(
        "signatures_write", str(op), inputs, len(inputs), output, byref(_native.mesh(mesh))
    )
    return result


def _placement(mesh: Extents, ranks: Sequence[int] | None) -> _native.Placement:
    placement = _native.Placement(_native.mesh(mesh))
    if ranks is not None:
        devices = math.prod(placement.mesh.size[: placement.mesh.axes])
        if len(ranks) != devices or not all(0 <= rank < 2**31 for rank in ranks):
            raise InputError(f"list the mesh's {devices} ranks, from 0 up; {ranks} will not do")
        placement.ranks = (c_int * devices)(*ranks)
    return placement


def reshard(
    shape: Extents,
    mesh: Extents,
    source: str | Sequence[object],
    target: str | Sequence[object],
    *,
    dtype: str = "fp32",
    ranks: Sequence[int] | None = None,
    to_mesh: Extents | None = None,
    to_ranks: Sequence[int] | None = None,
    cluster: _config.Settings | None = None,
) -> Route:
    """The cheapest route from one layout to another, its cost, and each rank's slices.

    A layout is text, or a list with an entry for each axis. The target has the source's mesh and
    ranks unless it is given its own. `cluster` has the keys of that section of a config.
    """
    if to_ranks is None and ranks is not None:
        if to_mesh is not None:
            raise InputError("with ranks and to_mesh, give to_ranks too")
        to_ranks = ranks
    route = _native.Handle(
        "route",
        _config.create({"cluster": cluster or {}}),
        byref(_native.shape(shape)),
        _native.dtype(dtype),
        byref(_placement(mesh, ranks)),
        byref(_native.layout(source)),
        byref(_placement(mesh if to_mesh is None else to_mesh, to_ranks)),
        byref(_native.layout(target)),
    )
    result: Route = _native.document("route_write", route, None)
    return result


def _printed(error: BaseException) -> bytes:
    lines = traceback.format_exception(error)
    if not error.__traceback__:
        lines.insert(0, "Traceback (most recent call last):\n")
    return "".join(lines).replace("\0", " ").encode(errors="replace")


def diagnose(
    log: str | os.PathLike[str] | BaseException,
    *,
    config: _config.Source | None = None,
    op: str | None = None,
    mesh: Extents | None = None,
    shapes: Sequence[Extents] = (),
    to: Extents | None = None,
    dtype: str | None = None,
) -> list[Finding]:
    """Explains the sharding errors in the log at that path, or in an exception.

    `config` is the model, in any form that `plan` takes. The other arguments supply what the log
    leaves out, as the flags of `sbp diagnose` do.
    """
    model = None if config is None else _config.create(config)
    options = _native.DiagnoseOptions(
        version=1,
        op=None if op is None else _native.encode(op),
        mesh=None if mesh is None else pointer(_native.mesh(mesh)),
        inputs=_native.shapes(shapes),
        input_count=len(shapes),
        to=None if to is None else pointer(_native.shape(to)),
        dtype=None if dtype is None else pointer(_native.dtype(dtype)),
        config=None if model is None else model._as_parameter_,
    )
    options.model = model  # which must live as long as the options, also past an interrupt
    source, maker = (
        (_printed(log), "diagnose_text")
        if isinstance(log, BaseException)
        else (_native.encode(log), "diagnose_log")
    )
    findings = _native.interruptibly(
        lambda: _native.Handle("findings", source, byref(options), maker=maker)
    )
    result: list[Finding] = _native.document("findings_write", findings)["findings"]
    return result

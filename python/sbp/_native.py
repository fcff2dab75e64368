"""The C library, through ctypes. Every argument of it is a pointer or an int."""

import ctypes
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, Structure, byref, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeVar

from ._errors import Error, InputError, NoPlanError

T = TypeVar("T")
Extents = int | str | Sequence[int]
TEXT, JSON = 0, 1
MOST = 8  # axes of a mesh, and dimensions of a tensor


def _load() -> ctypes.CDLL:
    for folder in sys.modules[__name__.rpartition(".")[0]].__path__:
        if os.path.exists(path := os.path.join(folder, "libsbp.so")):
            return ctypes.CDLL(path)
    raise ImportError("sbp's C library is not built; install the package, as in `pip install .`")


library = _load()
library.sbp_plan_warnings.restype = c_char_p
_libc = ctypes.CDLL(None)
_libc.open_memstream.restype = c_void_p


class _Error(Structure):
    _fields_ = (("status", c_int), ("message", c_char * 1024))


class Mesh(Structure):
    _fields_ = (("axes", c_int), ("size", c_int * MOST))


class Layout(Structure):
    _fields_ = (("axes", c_int), ("on", c_int * MOST))


class Shape(Structure):
    _fields_ = (("dims", c_int), ("extent", c_int64 * MOST))


class Placement(Structure):
    _fields_ = (("mesh", Mesh), ("ranks", POINTER(c_int)))


class DiagnoseOptions(Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        ("op", c_char_p),
        ("mesh", POINTER(Mesh)),
        ("inputs", POINTER(Shape)),
        ("input_count", c_int),
        ("to", POINTER(Shape)),
        ("dtype", POINTER(c_int)),
        ("config", ctypes.c_void_p),
    )


def encode(text: str | os.PathLike[str]) -> bytes:
    data = os.fsencode(text)
    if b"\0" in data:
        raise InputError(f"{os.fspath(text)[:80]!r} holds a NUL")
    return data


def call(name: str, *args: object) -> None:
    """Calls a function that returns a status, and takes an error last."""
    error = _Error()
    converted = [encode(a) if isinstance(a, str | os.PathLike) else a for a in args]
    status = getattr(library, f"sbp_{name}")(*converted, byref(error))
    if status:
        kind = {1: InputError, 2: NoPlanError, 3: MemoryError}.get(status, Error)
        raise kind(error.message.decode(errors="replace"))


class Handle:
    """An object of the library, which is freed with this one."""

    def __init__(self, kind: str, *args: object, maker: str | None = None) -> None:
        self._as_parameter_ = c_void_p()
        call(maker or f"{kind}_create", byref(self._as_parameter_), *args)
        free = getattr(library, f"sbp_{kind}_free")
        weakref.finalize(self, free, self._as_parameter_).atexit = False


@contextmanager
def stream() -> Iterator[tuple[c_void_p, Callable[[], str]]]:
    """A FILE in memory, and a function that gives what it holds."""
    data, size = c_void_p(), c_size_t()
    file = c_void_p(_libc.open_memstream(byref(data), byref(size)))
    if not file:
        raise MemoryError

    def read() -> str:
        _libc.fflush(file)
        return ctypes.string_at(data, size.value).decode(errors="replace")

    try:
        yield file, read
    finally:
        _libc.fclose(file)
        _libc.free(data)


def written(name: str, *args: object) -> str:
    with stream() as (file, read):
        call(name, file, *args)
        return read()


def document(name: str, *args: object) -> Any:
    return json.loads(written(name, *args, JSON))


def interruptibly(work: Callable[[], T], hurry: Callable[[], object] | None = None) -> T:
    """Python sees Ctrl-C only between calls into C, so long ones get a thread of their own.

    The first interrupt calls `hurry`, if there is one, and the wait goes on. After any other that
    thread runs to its end unseen, and keeps its arguments alive.
    """
    ended = threading.Event()
    results: list[T] = []
    failures: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as failure:
            failures.append(failure)
        ended.set()

    try:
        threading.Thread(target=run, daemon=True).start()
        ended.wait()
    except KeyboardInterrupt:
        if not hurry:
            raise
        hurry()
        ended.wait()
        if failures:
            raise
    if failures:
        raise failures.pop()
    return results[0]


def _parsed(out: T, kind: str, value: object) -> T:
    if isinstance(value, Sequence) and not isinstance(value, str):
        value = f"({', '.join(map(str, value))})"
    call(f"{kind}_parse", byref(out), str(value))  # type: ignore[arg-type]
    return out


def mesh(value: Extents) -> Mesh:
    return _parsed(Mesh(), "mesh", value)


def shape(value: Extents) -> Shape:
    return _parsed(Shape(), "shape", value)


def shapes(values: Sequence[Extents]) -> "ctypes.Array[Shape]":
    if isinstance(values, str) or any(isinstance(value, int) for value in values):
        raise InputError(f"give a shape for each input, as in [{values!r}]")
    return (Shape * len(values))(*map(shape, values))


def layout(value: str | Sequence[object]) -> Layout:
    return _parsed(Layout(), "layout", value)


def dtype(name: str) -> c_int:
    return _parsed(c_int(), "dtype", name)

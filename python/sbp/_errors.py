from collections.abc import Callable
from functools import cached_property

from ._results import Finding


class Error(Exception):
    """What sbp raises. The message says where, what, and what would work."""


class InputError(Error, ValueError):
    """A bad argument, config or file."""


class NoPlanError(Error):
    """The input is well formed, and no plan meets it."""

    def __init__(self, message: str, find: Callable[[], list[Finding]] = list) -> None:
        super().__init__(message)
        self._find = find

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)

    @cached_property
    def findings(self) -> list[Finding]:
        """The conflicts and their fixes. The first use plans again, to try each fix."""
        return self._find()


class PlanWarning(UserWarning):
    """Something was assumed, or a framework would depart from the plan."""

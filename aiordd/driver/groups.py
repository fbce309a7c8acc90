"""Job groups: a name for the jobs started in a block, and one way to cancel them all."""

from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, Self
from weakref import WeakSet

from aiordd.core.errors import JobCancelledError

active_groups: ContextVar[tuple["JobGroup", ...]] = ContextVar("aiordd_groups", default=())


class JobGroup:
    """Made by `ctx.job_group`. It covers jobs started in its `with` block, or in tasks begun there."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cancelled = False
        self._aborts: set[Callable[[BaseException], None]] = set()
        self._streams: WeakSet[Any] = WeakSet()
        self._tokens: list[Token[tuple[JobGroup, ...]]] = []

    def __enter__(self) -> Self:
        self._tokens.append(active_groups.set((*active_groups.get(), self)))
        return self

    def __exit__(self, *exc_info: object) -> None:
        active_groups.reset(self._tokens.pop())

    def cancel(self) -> None:
        """Stops the group's jobs, and any that it starts later. Their awaits raise JobCancelledError."""
        self.cancelled = True
        for abort in list(self._aborts):
            abort(self._error())

    def _error(self) -> JobCancelledError:
        return JobCancelledError(f"job group {self.name!r} was cancelled")

    def __repr__(self) -> str:
        return f"<JobGroup {self.name!r}>"

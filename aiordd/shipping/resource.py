"""A client or a model that each worker opens once, and closes when it is dropped or at shutdown."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any, Generic, TypeVar

from aiordd.core.arguments import any_function
from aiordd.core.errors import log
from aiordd.core.lifetimes import Once, wait_shielded
from aiordd.core.task import current_task
from aiordd.shipping.serialized_node import unpacking

T = TypeVar("T")


class Resource(Generic[T]):
    """Made by `aiordd.resource`."""

    def __init__(self, factory: Callable[[], Any], resource_id: int) -> None:
        self.factory = factory
        self.id = resource_id

    @property
    def value(self) -> T:
        """What the context manager gave, inside any function of a job."""
        resources = _resources()
        if self.id not in resources.values:
            resources.enter_plain(self)
        return resources.values[self.id]  # type: ignore[no-any-return]

    async def get(self) -> T:
        """As `value`; a step on the loop needs this for an async context manager."""
        await _resources().enter(self)
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.factory, self.id)


def _received(factory: Callable[[], Any], resource_id: int) -> Resource[Any]:
    received: Resource[Any] = Resource(factory, resource_id)
    unpacking.get().resources.append(received)
    return received


def _resources() -> Resources:
    if (task := current_task.get()) is None:
        raise RuntimeError("a resource is open only inside the functions of a job")
    resources: Resources = task.resources
    return resources


def resource(
    factory: Callable[[], AbstractContextManager[T] | AbstractAsyncContextManager[T]],
) -> Resource[T]:
    """Has each worker enter `factory()`, a plain or async context manager, once.

    It is left at shutdown, or once you have dropped the resource and the RDDs that use it.

    >>> import contextlib, sqlite3
    >>> db = aiordd.resource(lambda: contextlib.closing(sqlite3.connect(":memory:")))
    >>> await ctx.range(3).map(lambda n: db.value.execute("select ? * 2", [n]).fetchone()[0]).collect()
    [0, 2, 4]
    """
    any_function("factory", factory)
    # Not a counter, since a worker that imports the module makes its own. Below 0, unlike a broadcast's.
    return Resource(factory, -int.from_bytes(os.urandom(8)) // 2)


class Resources:
    """The resources that one process has entered. It owns the tasks that enter and leave them."""

    def __init__(self, dropped: Callable[[int], None] | None = None) -> None:
        # Only the driver, which has the originals, can tell that one has been dropped.
        self._dropped = dropped
        self._watched: set[int] = set()
        self._leaving: set[asyncio.Task[None]] = set()
        self.values: dict[int, Any] = {}
        self._entering: dict[int, Once[None]] = {}
        self._stacks: dict[int, AsyncExitStack] = {}
        self._threads = threading.RLock()

    async def enter(self, resource: Resource[Any]) -> None:
        if resource.id not in self.values:
            await self._entering.setdefault(resource.id, Once()).run(lambda: self._enter(resource))

    async def _enter(self, resource: Resource[Any]) -> None:
        manager = resource.factory()
        if isinstance(manager, AbstractAsyncContextManager):
            self.values[resource.id] = await self._stack_of(resource).enter_async_context(manager)
        else:
            self._keep(resource, manager)

    def enter_plain(self, resource: Resource[Any]) -> None:
        with self._threads:
            if resource.id not in self.values:
                self._keep(resource, resource.factory())

    def _keep(self, resource: Resource[Any], manager: object) -> None:
        if isinstance(manager, AbstractContextManager):
            self.values[resource.id] = self._stack_of(resource).enter_context(manager)
        elif isinstance(manager, AbstractAsyncContextManager):
            raise RuntimeError("this resource is async and is not open here yet; use `await resource.get()`")
        else:
            raise TypeError(
                f"a resource's factory must return a context manager, not {type(manager).__name__}; "
                "wrap it in contextlib.nullcontext or contextlib.closing"
            )

    def _stack_of(self, resource: Resource[Any]) -> AsyncExitStack:
        self.release_when_dropped(resource)
        return self._stacks.setdefault(resource.id, AsyncExitStack())

    def release_when_dropped(self, resource: Resource[Any]) -> None:
        if self._dropped is not None and resource.id not in self._watched:
            self._watched.add(resource.id)
            weakref.finalize(resource, self._dropped, resource.id).atexit = False

    def release(self, resource_id: int) -> None:
        self._watched.discard(resource_id)
        self._entering.pop(resource_id, None)
        self._leaving.add(task := asyncio.create_task(self._leave(resource_id)))
        task.add_done_callback(self._leaving.discard)

    async def _leave(self, resource_id: int) -> None:
        try:
            await self._stacks.pop(resource_id, AsyncExitStack()).aclose()
        except Exception:
            log.exception("closing a resource failed")
        self.values.pop(resource_id, None)

    async def close(self) -> None:
        await wait_shielded(*self._leaving)
        for resource_id in reversed(list(self._stacks)):
            await self._leave(resource_id)

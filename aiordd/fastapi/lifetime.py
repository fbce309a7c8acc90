"""The app's one Context: starting it, finding it, and closing it."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from starlette.applications import Starlette
from starlette.requests import HTTPConnection

from aiordd.context import Context
from aiordd.core.errors import ContextError
from aiordd.executors.base import Executor

Running: TypeAlias = AbstractAsyncContextManager[dict[str, Any]]


class ContextOptions(TypedDict, total=False):
    """The keywords of `Context`."""

    workers: int | None
    executor: Literal["processes", "inline"] | Executor
    memory: int | str
    max_result_size: int | str
    scratch_dir: str | os.PathLike[str] | None
    storage_options: Mapping[str, Any] | None
    seed: int | None
    progress: bool | None
    optimize: bool


@overload
def lifespan(app: Starlette, /, **options: Unpack[ContextOptions]) -> Running: ...
@overload
def lifespan(**options: Unpack[ContextOptions]) -> Callable[[Starlette], Running]: ...
def lifespan(
    app: Starlette | None = None, /, **options: Unpack[ContextOptions]
) -> Running | Callable[[Starlette], Running]:
    """Keeps a Context in `app.state.aiordd` while the app runs. `options` are the Context's.

    Write `FastAPI(lifespan=lifespan)`, `FastAPI(lifespan=lifespan(workers=2))`, or, in a lifespan of your
    own, `async with lifespan(app):`. Progress bars are off unless asked for.

    >>> from fastapi import FastAPI
    >>> from aiordd.fastapi import lifespan
    >>> app = FastAPI()
    >>> async with lifespan(app, workers=1):
    ...     await app.state.aiordd.range(4).sum()
    6
    """
    if unknown := sorted(options.keys() - ContextOptions.__annotations__.keys()):
        raise TypeError(
            f"{unknown[0]}= is not an option; they are {', '.join(ContextOptions.__annotations__)}"
        )
    if app is None:
        return partial(lifespan, **options)
    if not isinstance(app, Starlette):
        raise TypeError(f"lifespan takes the app, then keyword options; not {type(app).__name__}")
    options.setdefault("progress", False)
    return _running(app, Context(**options))


@asynccontextmanager
async def _running(app: Starlette, context: Context) -> AsyncIterator[dict[str, Any]]:
    async with context:
        app.state.aiordd = context
        try:
            # Mounted apps have a state of their own, but share what the lifespan yields.
            yield {"aiordd": context}
        finally:
            del app.state.aiordd


def context_of(connection: HTTPConnection) -> Context:
    context = getattr(connection.app.state, "aiordd", None) or getattr(connection.state, "aiordd", None)
    if not isinstance(context, Context):
        raise ContextError(
            "this app has no running Context. Make it with FastAPI(lifespan=aiordd.fastapi.lifespan), "
            "and in tests enter the client: `with TestClient(app) as client:`"
        )
    return context

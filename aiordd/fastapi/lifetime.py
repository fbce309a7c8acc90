"""The app's one Context: starting it, finding it, and closing it."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeAlias, overload

from starlette.applications import Starlette
from starlette.requests import HTTPConnection

from aiordd.context import Context
from aiordd.core.errors import ContextError

Running: TypeAlias = AbstractAsyncContextManager[dict[str, Any]]


@overload
def lifespan(app: Starlette, /, **options: Any) -> Running: ...
@overload
def lifespan(**options: Any) -> Callable[[Starlette], Running]: ...
def lifespan(app: Starlette | None = None, /, **options: Any) -> Running | Callable[[Starlette], Running]:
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
    if app is None:
        return partial(lifespan, **options)
    if not isinstance(app, Starlette):
        raise TypeError(f"lifespan takes the app, then keyword options; not {type(app).__name__}")
    return _running(app, Context(**{"progress": False, **options}))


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

"""ContextDep: the app's Context, with the handler's jobs tied to its request."""

from collections.abc import AsyncIterator
from typing import Annotated, TypeAlias

from fastapi import Depends, HTTPException, Request
from starlette.requests import HTTPConnection

from aiordd.context import Context
from aiordd.core.errors import JobCancelledError
from aiordd.fastapi.inbox import CLIENT_LEFT, Inbox
from aiordd.fastapi.lifetime import context_of
from aiordd.fastapi.routes import route_name


async def _name_jobs(connection: HTTPConnection) -> AsyncIterator[str]:
    """Lasts through a streamed response and background tasks."""
    name = route_name(connection)
    with context_of(connection).job_group(name) as group:
        try:
            yield name
        finally:
            # Starlette leaves a response's generator to the garbage collector when the client goes.
            for stream in list(group._streams):
                await stream._stop_if_abandoned()
            if isinstance(connection, Request):
                await Inbox.of(connection.scope, connection.receive).aclose()


async def _cancel_on_disconnect(
    connection: HTTPConnection, name: Annotated[str, Depends(_name_jobs)]
) -> AsyncIterator[None]:
    """Ends with the handler: a server reports a finished response as a disconnect too."""
    if not isinstance(connection, Request):
        yield
        return
    inbox = Inbox.of(connection.scope, connection.receive)
    connection._receive = inbox.receive
    with context_of(connection).job_group(name) as group:
        try:
            async with inbox.on_disconnect(group.cancel):
                yield
        except Exception as error:
            _, other_errors = ExceptionGroup("", [error]).split(JobCancelledError)
            if group.cancelled and other_errors is None:
                raise HTTPException(CLIENT_LEFT, "the client disconnected") from None
            raise


# A plain function in between, so that the app's own `yield` dependencies may use ContextDep.
async def _context(
    connection: HTTPConnection, _: Annotated[None, Depends(_cancel_on_disconnect, scope="function")]
) -> Context:
    return context_of(connection)


ContextDep: TypeAlias = Annotated[Context, Depends(_context)]

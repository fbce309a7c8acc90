"""The life of the gateway process."""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
import traceback
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from aiordd.core.errors import redact
from aiordd.core.lifetimes import TaskOwner
from aiordd.executors import wire
from aiordd.executors.ray.gateway import Request

_KNOCK_SECONDS = 5.0


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[list[Any]]:
    received = wire.unpacker()
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            received.feed(data)
            for message in received:
                yield message


def _connect(request: Request) -> Any:
    if request.address != "auto":  # Ray would try a closed port for many minutes.
        parts = urlsplit("//" + request.address.removeprefix("ray://"))
        socket.create_connection((parts.hostname, parts.port or 0), _KNOCK_SECONDS).close()
    from aiordd.executors.ray.driver import RayDriver

    return RayDriver(request)


async def _orphaned() -> None:
    # The driver's forked children may keep its end of the socket open.
    parent = os.getppid()
    while os.getppid() == parent:
        await asyncio.sleep(0.5)


async def _serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 20)
    incoming, tasks, broken = _messages(reader), TaskOwner(), asyncio.Event()
    await tasks.open()
    connecting = asyncio.ensure_future(asyncio.to_thread(_connect, pickle.loads(*await anext(incoming))))

    async def answer(call_id: int | None, method: str, arguments: list[Any]) -> None:
        result = failure = driver = None
        try:
            driver = await asyncio.shield(connecting)
            result = await getattr(driver, method)(*arguments)
        except Exception as error:
            # Ray's errors hold whole tracebacks, which end with the cause.
            failure = redact(str(error).strip().rpartition("\n")[2]).rstrip(".") or type(error).__name__
            if driver is None or not isinstance(error, driver.actor_errors):
                writer.write(wire.pack([None, None, failure]))
                broken.set()
        if call_id is not None and not writer.is_closing():
            writer.write(wire.pack([call_id, result, failure]))

    async def listen() -> None:
        async for call in incoming:
            tasks.start(answer, *call)

    await asyncio.wait(map(tasks.start, (listen, broken.wait, _orphaned)), return_when="FIRST_COMPLETED")
    await tasks.close()
    if connecting.done() and connecting.exception() is None:
        await connecting.result().close()


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    del sys.argv[1:]
    try:
        asyncio.new_event_loop().run_until_complete(_serve(connection))
    except Exception:
        traceback.print_exc()
    # A thread may still be inside a call to Ray that will never return.
    os._exit(0)

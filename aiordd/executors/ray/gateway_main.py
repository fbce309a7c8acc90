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

from aiordd.core.lifetimes import TaskOwner
from aiordd.executors import wire
from aiordd.executors.ray import messages

_KNOCK_SECONDS = 5.0


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[list[Any]]:
    received = wire.unpacker()
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            received.feed(data)
            for message in received:
                yield message


def _knock(address: str) -> None:
    """Ray would try a closed port for many minutes."""
    if address != "auto":
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), _KNOCK_SECONDS).close()


async def _orphaned() -> None:
    # The driver's forked children may keep its end of the socket open.
    parent = os.getppid()
    while os.getppid() == parent:
        await asyncio.sleep(0.5)


async def _serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 20)
    incoming = _messages(reader)
    request: messages.Request = pickle.loads(*await anext(incoming))
    driver = None

    async def drive() -> None:
        nonlocal driver
        try:
            await asyncio.to_thread(_knock, request.address)
            from aiordd.executors.ray.driver import RayDriver

            connecting = RayDriver(request, writer)
            await connecting.connect()
            driver = connecting
            await driver.watch()
        except Exception as error:
            writer.write(wire.pack([messages.FAILED, messages.last_line(error)]))

    async def listen() -> None:
        async for message in incoming:
            if driver is not None:
                driver.forward(*message)

    tasks = TaskOwner()
    await tasks.open()
    await asyncio.wait(map(tasks.start, (drive, listen, _orphaned)), return_when=asyncio.FIRST_COMPLETED)
    await tasks.close()
    if driver is not None:
        await driver.close()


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

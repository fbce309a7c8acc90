"""A service that counts page views, and pushes the top pages of the last five seconds over a WebSocket.

From this folder, after `pip install '../..[fastapi]' uvicorn websockets`:

    uvicorn live_counts:app
    python -m websockets ws://127.0.0.1:8000/counts
    curl -X POST 'http://127.0.0.1:8000/views?page=/home'
"""

import asyncio
import logging
from contextlib import asynccontextmanager, suppress
from operator import add
from typing import Annotated

from fastapi import FastAPI, Query, WebSocket, WebSocketDisconnect

import aiordd.fastapi

# If the feed falls behind, this fills, and requests wait.
views = asyncio.Queue(maxsize=10_000)
# One for each client, with the latest counts that it has not been sent.
outboxes = set()


async def page_views():
    while True:
        yield await views.get()


async def count_views(ctx):
    """One feed serves all clients, and waits for none of them."""
    try:
        async with ctx.from_generators([page_views]).set_name("views").windows(5, every=1) as windows:
            async for window in windows:
                counts = window.records.map(lambda page: (page, 1)).reduce_by_key(add)
                top = dict(await counts.top(10, key=lambda count: count[1]))
                for outbox in outboxes:
                    if outbox.full():
                        outbox.get_nowait()
                    outbox.put_nowait({"start": window.start, "end": window.end, "counts": top})
    except Exception:
        logging.exception("counting has stopped")


@asynccontextmanager
async def lifespan(app):
    async with aiordd.fastapi.lifespan(app), asyncio.TaskGroup() as tasks:
        counting = tasks.create_task(count_views(app.state.aiordd))
        yield
        counting.cancel()


app = FastAPI(lifespan=lifespan)


@app.post("/views", status_code=202)
async def add_view(page: Annotated[str, Query(max_length=200)]):
    await views.put(page)


@app.websocket("/counts")
async def push_counts(socket: WebSocket):
    outbox = asyncio.Queue(maxsize=1)

    async def send():
        with suppress(WebSocketDisconnect):
            while True:
                await socket.send_json(await outbox.get())

    outboxes.add(outbox)
    try:
        await socket.accept()
        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(send())
            # While there is nothing to send, only reading shows that the client has left.
            while (await socket.receive())["type"] != "websocket.disconnect":
                pass
            sending.cancel()
    finally:
        outboxes.discard(outbox)

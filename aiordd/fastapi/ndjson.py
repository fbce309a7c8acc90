"""An RDD as a streamed response."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

import anyio
import msgspec
from fastapi.encoders import jsonable_encoder
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from aiordd.fastapi.inbox import CLIENT_LEFT, Inbox
from aiordd.rdd import RDD

_RECORDS_PER_CHUNK = 512
# Not JSON, so that parsers stop at it. Some middleware and proxies end a broken response as if it were whole.
_BROKEN_OFF = b"error: the job failed, and this response is incomplete\n"
_encode_lines = msgspec.json.Encoder(enc_hook=jsonable_encoder).encode_lines


class NDJSONResponse(StreamingResponse):
    """Sends one line of JSON for each record. A slow client slows the job, and one who leaves stops it.

    The status waits for the first record, so an early failure gives an ordinary error response. A later one
    sends a line that is not JSON and breaks the connection, so the client cannot take a part for the whole.

    >>> from aiordd.fastapi import ContextDep, NDJSONResponse
    >>> async def squares(ctx: ContextDep):
    ...     return NDJSONResponse(ctx.range(1000).map(lambda n: {"square": n * n}))
    """

    media_type = "application/x-ndjson"

    def __init__(
        self,
        rdd: RDD[Any],
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
        *,
        ordered: bool = True,
    ) -> None:
        if not isinstance(rdd, RDD):
            raise TypeError(f"NDJSONResponse takes an RDD with no action on it, not {type(rdd).__name__}")
        self._records = rdd.stream(ordered=ordered)
        self._begun = False
        super().__init__(self._chunks(), status_code, headers, background=background)

    async def _chunks(self) -> AsyncIterator[bytes]:
        while True:
            try:
                batch = await self._records._next_batch()
            except StopAsyncIteration:
                return
            for start in range(0, len(batch), _RECORDS_PER_CHUNK):
                yield _encode_lines(batch[start : start + _RECORDS_PER_CHUNK])
                await asyncio.sleep(0)  # Sending to a fast client never waits.

    async def _send_all(self, send: Send, inbox: Inbox) -> None:
        chunks = aiter(self.body_iterator)
        chunk = await anext(chunks, None)
        self._begun = True
        inbox.answered()
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while chunk is not None:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            try:
                chunk = await anext(chunks, None)
            except Exception:
                await send({"type": "http.response.body", "body": _BROKEN_OFF, "more_body": True})
                raise

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inbox, sending = Inbox.of(scope, receive), anyio.CancelScope()
        async with aclosing(inbox), self._records, inbox.on_disconnect(sending.cancel):
            with sending:
                await self._send_all(send, inbox)
        if not sending.cancelled_caught:
            await send({"type": "http.response.body", "body": b"", "more_body": False})
        elif not self._begun:
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)
        if self.background is not None:
            await self.background()

"""An RDD as a streamed response."""

import asyncio
import codecs
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

import anyio
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from aiordd.fastapi.inbox import CLIENT_LEFT, Inbox
from aiordd.fastapi.json_values import encode_lines
from aiordd.formats.csv.chunks import CsvEncoder
from aiordd.nodes.io.csv_chunks import CsvChunks
from aiordd.nodes.io.uploads import plain_name
from aiordd.rdd import RDD

_RECORDS_PER_CHUNK = 512
_BROKEN_OFF = b"error: the job failed, and this response is incomplete\n"


class _JobResponse(StreamingResponse):
    """Sends what `_chunks` makes of a job's batches, and stops the job when the client leaves."""

    # What parsers stop at. Some middleware and proxies end a broken response as if it were whole.
    _broken_off: bytes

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
            raise TypeError(
                f"{type(self).__name__} takes an RDD with no action on it, not {type(rdd).__name__}"
            )
        self._records = self._prepared(rdd).stream(ordered=ordered)
        self._begun = False
        super().__init__(self._chunks(), status_code, headers, background=background)

    def _prepared(self, rdd: RDD[Any]) -> RDD[Any]:
        return rdd

    def _chunks(self) -> AsyncIterator[bytes]:
        raise NotImplementedError

    async def _next_batch(self) -> Sequence[Any] | None:
        try:
            return await self._records._next_batch()
        except StopAsyncIteration:
            return None

    async def _send_all(self, send: Send, inbox: Inbox) -> None:
        chunks = aiter(self.body_iterator)
        chunk = await anext(chunks, None)
        self._begun = True
        inbox.answered()
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while chunk is not None:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)  # Sending to a fast client never waits.
            try:
                chunk = await anext(chunks, None)
            except Exception:
                await send({"type": "http.response.body", "body": self._broken_off, "more_body": True})
                raise

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inbox, sending = Inbox.of(scope, receive), anyio.CancelScope()
        send = partial(_send_unless_left, send, sending)
        async with aclosing(inbox), self._records, inbox.on_disconnect(sending.cancel):
            with sending:
                await self._send_all(send, inbox)
        if not sending.cancelled_caught:
            await send({"type": "http.response.body", "body": b"", "more_body": False})
        elif not self._begun:
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)
        if self.background is not None:
            await self.background()


async def _send_unless_left(send: Send, sending: anyio.CancelScope, message: Message) -> None:
    try:
        await send(message)
    except OSError:  # How a server says, from ASGI 2.4 on, that the client has left.
        sending.cancel()


class NDJSONResponse(_JobResponse):
    """Sends one line of JSON for each record. A slow client slows the job, and one who leaves stops it.

    The status waits for the first record, so an early failure gives an ordinary error response. A later one
    sends a line that is not JSON and breaks the connection, so the client cannot take a part for the whole.

    >>> from aiordd.fastapi import ContextDep, NDJSONResponse
    >>> async def squares(ctx: ContextDep):
    ...     return NDJSONResponse(ctx.range(1000).map(lambda n: {"square": n * n}))
    """

    media_type = "application/x-ndjson"
    _broken_off = _BROKEN_OFF

    async def _chunks(self) -> AsyncIterator[bytes]:
        while (batch := await self._next_batch()) is not None:
            for start in range(0, len(batch), _RECORDS_PER_CHUNK):
                yield encode_lines(batch[start : start + _RECORDS_PER_CHUNK])


class CSVResponse(_JobResponse):
    """Sends dicts, tuples or lists as CSV for a spreadsheet. It streams and fails as NDJSONResponse does.

    The header is `columns`, or else the first record's keys. Text that a spreadsheet would take for a formula
    gets an apostrophe before it, unless `formulas` is "keep". With `filename`, a browser saves it so.

    >>> from aiordd.fastapi import ContextDep, CSVResponse
    >>> async def squares(ctx: ContextDep):
    ...     return CSVResponse(ctx.range(1000).map(lambda n: {"square": n * n}), filename="squares.csv")
    """

    media_type = "text/csv"
    _broken_off = b'"' + _BROKEN_OFF

    def __init__(
        self,
        rdd: RDD[Any],
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
        *,
        filename: str | None = None,
        columns: Sequence[str] | None = None,
        delimiter: str = ",",
        formulas: Literal["escape", "keep"] = "escape",
        ordered: bool = True,
    ) -> None:
        self._encoder = CsvEncoder(columns, delimiter, formulas)
        super().__init__(rdd, status_code, headers, background, ordered=ordered)
        if filename is not None:
            self.headers["content-disposition"] = _attachment(plain_name(filename) or "download.csv")

    def _prepared(self, rdd: RDD[Any]) -> RDD[Any]:
        node = CsvChunks(rdd.node, self._encoder)
        node.node_state.name = rdd.name
        return rdd._rdd_of(node)

    async def _chunks(self) -> AsyncIterator[bytes]:
        encoder, batch = self._encoder, await self._next_batch()
        names = encoder.names_from(batch[0] if batch else None)
        # Without the mark, Excel reads UTF-8 as the local code page.
        opening = codecs.BOM_UTF8 + encoder.header(names)
        if batch is None:
            yield opening
        while batch is not None:
            for chunk in batch:
                yield opening + encoder.under(names, chunk)
                opening = b""
            batch = await self._next_batch()


def _attachment(name: str) -> str:
    simple = re.sub(r"[^\w .()-]", "_", name, flags=re.ASCII)
    exact = "" if simple == name else f"; filename*=UTF-8''{quote(name, safe='')}"
    return f'attachment; filename="{simple}"{exact}'

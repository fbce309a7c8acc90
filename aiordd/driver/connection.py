"""The driver's side of the conversation with one worker."""

import logging
import os
import sys
from typing import Any, Protocol

from aiordd.core.errors import WorkerLostError
from aiordd.executors import wire
from aiordd.executors.base import Link, Message


class _Attempt(Protocol):
    def serve(self, stream: wire.Outgoing, request: wire.Read | wire.Skip) -> None: ...

    def fail(self, error: BaseException) -> BaseException: ...


class Crash(WorkerLostError):
    def __init__(self, reason: str, at_fault: bool) -> None:
        super().__init__(f"a worker {reason}")
        self.reason = reason
        self.at_fault = at_fault


def _configuration() -> wire.Configure:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = "/"
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}
    return wire.Configure([*map(str, sys.path)], folder, {"": logging.root.level} | levels)


class Connection(wire.Peer):
    """Passes one worker's requests to the attempts that they belong to, and its death to all of them."""

    def __init__(self, link: Link) -> None:
        super().__init__(link.send)
        self.link = link
        self.attempts: dict[int, _Attempt] = {}
        self.gone: str | None = None
        self._configured: wire.Configure | None = None

    def open(self, attempt: _Attempt, request: Any, window: int) -> wire.Incoming:
        if self.gone is not None:
            raise Crash(self.gone, at_fault=False)
        if not self.link.in_process and (now := _configuration()) != self._configured:
            self._configured = now
            self.send(now)
        stream = wire.Incoming(self, request, window)
        self.attempts[stream.id] = attempt
        stream.ended.add_done_callback(lambda _: self.attempts.pop(stream.id))
        return stream

    def serve(self, stream: wire.Outgoing, request: Any) -> None:
        asked = wire.named(request)
        self.attempts[asked.task].serve(stream, asked) if asked.task in self.attempts else stream.end()

    def on_other(self, message: Message) -> None:
        if isinstance(message, wire.Print):
            print(message.text, end="", file=getattr(sys, message.file), flush=True)
        elif isinstance(message, wire.Log):
            record = logging.makeLogRecord(message.record)
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)

    def lost(self, reason: str, culprit: int | None) -> None:
        self.gone = reason
        guilty = self.attempts.get(culprit or 0)
        for stream in list(self.incoming.values()):
            attempt = self.attempts[stream.id]
            stream.end(attempt.fail(Crash(reason, at_fault=culprit is None or attempt is guilty)))

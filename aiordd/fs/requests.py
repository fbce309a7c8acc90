"""Makes requests to a file system: many at a time, and again after an error that may pass."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_AT_ONCE = 16
_ATTEMPTS, _FIRST_WAIT, _LONGEST_WAIT = 7, 0.1, 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since they are those of Python, aiohttp, requests and botocore, which need not be installed.
_PASSING_ERRORS = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError"),
    *("Timeout", "ChunkedEncodingError", "HTTPClientError", "IncompleteReadError"),
}
_LASTING_ERRORS = {"SSLError"}


async def for_each(function: Callable[[T], Coroutine[Any, Any, U]], items: Sequence[T]) -> list[U]:
    """The results in order. After a failure, calls under way end and no more start."""
    remaining = enumerate(items)
    results: dict[int, U] = {}
    failures: list[Exception] = []

    async def work() -> None:
        try:
            while not failures and (numbered := next(remaining, None)):
                results[numbered[0]] = await function(numbered[1])
        except Exception as error:
            failures.append(error)

    await asyncio.gather(*(work() for _ in range(min(_AT_ONCE, len(items)))))
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(results))]


async def retried(request: Callable[[], Awaitable[T]]) -> T:
    """For a request that is harmless to make twice."""
    backoff = Backoff()
    while True:
        try:
            return await request()
        except Exception as error:
            await backoff.wait_or_raise(error)


class Backoff:
    """Counts the failures of one request."""

    def __init__(self) -> None:
        self._failures = 0

    async def wait_or_raise(self, error: Exception) -> None:
        import random

        self._failures += 1
        cause = next(filter(_may_pass, _causes(error)), None)
        if cause is None or self._failures >= _ATTEMPTS:
            raise error
        if (seconds := _retry_after(cause)) is None:
            # Not the shared generator, whose numbers a seeded program expects to have to itself.
            seconds = _FIRST_WAIT * 2**self._failures * random.SystemRandom().uniform(0.25, 0.5)
        if seconds > _LONGEST_WAIT:
            raise OSError(f"the server asks for a wait of {seconds:.0f} s, which is too long: {error}")
        await asyncio.sleep(seconds)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reply_of(error: BaseException) -> Any:
    """The errors of requests hold the reply. Those of aiohttp have its attributes."""
    return getattr(error, "response", error)


def _may_pass(error: BaseException) -> bool:
    reply, kinds = _reply_of(error), {kind.__name__ for kind in type(error).__mro__}
    status = getattr(reply, "status", None) or getattr(reply, "status_code", None)
    return status in _PASSING_STATUSES or bool(kinds & _PASSING_ERRORS and not kinds & _LASTING_ERRORS)


def _retry_after(error: BaseException) -> float | None:
    from email.utils import parsedate_to_datetime

    value = (getattr(_reply_of(error), "headers", None) or {}).get("Retry-After", "")
    with suppress(ValueError):
        return float(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    return None

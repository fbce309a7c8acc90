"""Makes many requests to a file system, a few at a time."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_AT_ONCE = 16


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

"""Conversions between async streams of records and of batches."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from time import perf_counter
from typing import TypeAlias, TypeVar

from aiordd.core.lifetimes import close_quietly, stop
from aiordd.core.pacing import SLICE
from aiordd.core.refill import RefillGuard

T = TypeVar("T")

Batches: TypeAlias = AsyncGenerator[Sequence[T], None]

BATCH_RECORDS = 4096


async def unbatched(batches: Batches[T]) -> AsyncGenerator[T, None]:
    async with aclosing(batches):
        async for batch in batches:
            for record in batch:
                yield record


async def batched(records: AsyncIterable[T]) -> Batches[T]:
    """Gathers records for at most one slice, so that none waits for a source that has gone quiet.

    The source runs in a task of its own, where it may hold a cancel scope across its `yield`.
    """
    loop = asyncio.get_running_loop()
    pending: list[T] = []
    wanted, ready = asyncio.Event(), asyncio.Event()
    limit = 1

    async def pump() -> None:
        guard = RefillGuard()
        deadline = 0.0
        try:
            async for record in records:
                if guard.probes > 0:
                    guard.after(record)
                if not pending:
                    deadline = perf_counter() + SLICE
                    loop.call_later(SLICE, ready.set)
                pending.append(record)
                if len(pending) >= limit or perf_counter() > deadline or not wanted.is_set():
                    wanted.clear()
                    ready.set()
                    await wanted.wait()
                    guard.spot_check()
                if guard.probes > 0:
                    guard.before(record)
        finally:
            await close_quietly(records)

    pumping = asyncio.create_task(pump())
    pumping.add_done_callback(lambda _: ready.set())
    try:
        while pending or not pumping.done():
            if not pending:
                ready.clear()
                wanted.set()
                await ready.wait()
            if pending:
                wanted.clear()
                batch = pending.copy()
                pending.clear()
                limit = min(2 * limit, BATCH_RECORDS)
                yield batch
        pumping.result()
    finally:
        await stop(pumping)


def batched_from(method: str, records: AsyncIterable[T]) -> Batches[T]:
    """`batched`, for what a user's `method` returned, which may be no async generator."""
    if not hasattr(records, "__aiter__"):
        getattr(records, "close", bool)()
        raise TypeError(f"{method} must be an `async def` that yields records")
    return batched(records)


async def detached(batches: Batches[T]) -> Batches[T]:
    """Pulls each batch on a fresh stack, so that lineage of any depth stays under the recursion limit."""

    async def pull() -> Sequence[T] | None:
        return await anext(batches, None)

    try:
        while (batch := await asyncio.create_task(pull())) is not None:
            yield batch
    finally:
        await asyncio.create_task(close_quietly(batches))

"""Conversions between async streams of records and of batches."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from time import perf_counter
from typing import TypeAlias, TypeVar

from aiordd.core.batches.refill import RefillGuard
from aiordd.core.batches.sharing import SCALARS
from aiordd.core.batches.stalls import Overflow, Stalls
from aiordd.core.lifetimes import close_quietly, stop
from aiordd.core.pacing import SLICE

T = TypeVar("T")

Batches: TypeAlias = AsyncGenerator[Sequence[T], None]

BATCH_RECORDS = 4096
# Reading the clock costs more than a quick source spends on a record.
_MOST_UNTIMED = 16


async def unbatched(batches: Batches[T]) -> AsyncGenerator[T, None]:
    async with aclosing(batches):
        async for batch in batches:
            for record in batch:
                yield record


async def batched(records: AsyncIterable[T], stalls: Stalls | None = None) -> Batches[T]:
    """Gathers records for at most one slice, so that none waits for a source that has gone quiet.

    The source runs in a task of its own, where it may hold a cancel scope across its `yield`. With
    `stalls`, it may hold something that its reader needs.
    """
    loop = asyncio.get_running_loop()
    pending: list[T] = []
    overflow = None if stalls is None else Overflow(stalls)
    guard = RefillGuard()
    wanted, ready = asyncio.Event(), asyncio.Event()
    # `look_at` is the length of `pending` at which the pump next asks whether to go on.
    limit, look_at, parked = 1, 0, False

    def take_pending() -> list[T]:
        nonlocal look_at
        look_at = 0
        guard.verify()
        batch = pending.copy()
        pending.clear()
        if not parked:
            guard.resume()
        return batch

    async def pump() -> None:
        nonlocal look_at, parked
        deadline, note = 0.0, guard.note
        try:
            async for record in records:
                pending.append(record if type(record) in SCALARS else note(record))
                if (count := len(pending)) < look_at:
                    continue
                if count == 1:
                    deadline = perf_counter() + SLICE
                    loop.call_later(SLICE, ready.set)
                look_at = min(count + min(count // 8, _MOST_UNTIMED), limit)
                if perf_counter() > deadline or (not overflow and (count >= limit or not wanted.is_set())):
                    wanted.clear()
                    ready.set()
                    parked = True
                    if stalls is None or overflow is None:
                        await wanted.wait()
                    elif not await stalls.wait(wanted):
                        overflow.add(take_pending())
                    parked = False
                    guard.resume()
            if stalls is not None and overflow:
                stalls.generator_finished()
        finally:
            await close_quietly(records)

    pumping = asyncio.create_task(pump())
    pumping.add_done_callback(lambda _: ready.set())
    try:
        while pending or overflow or not pumping.done():
            if not (pending or overflow):
                ready.clear()
                wanted.set()
                await ready.wait()
            if pending or overflow:
                wanted.clear()
                limit, look_at = min(2 * limit, BATCH_RECORDS), 0
                if stalls is not None:
                    stalls.progress()
                yield overflow.take() if overflow else take_pending()
        pumping.result()
        guard.finish()
    finally:
        await stop(pumping)


def batched_from(method: str, records: AsyncIterable[T], stalls: Stalls | None = None) -> Batches[T]:
    """`batched`, for what a user's `method` returned, which may be no async generator."""
    if not hasattr(records, "__aiter__"):
        getattr(records, "close", bool)()
        raise TypeError(f"{method} must be an `async def` that yields records")
    return batched(records, stalls)


async def detached(batches: Batches[T]) -> Batches[T]:
    """Pulls each batch on a fresh stack, so that lineage of any depth stays under the recursion limit."""

    async def pull() -> Sequence[T] | None:
        return await anext(batches, None)

    try:
        while (batch := await asyncio.create_task(pull())) is not None:
            yield batch
    finally:
        await asyncio.create_task(close_quietly(batches))

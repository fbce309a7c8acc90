"""Steps whose function takes a whole partition: plain, async, or in a thread."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from itertools import islice
from typing import Any

from greenlet import getcurrent, greenlet

from aiordd.compiler.fused_loop import refuse_awaitable
from aiordd.core.arguments import is_async
from aiordd.core.batches.lazy_groups import read_now
from aiordd.core.batches.refill import RefillGuard
from aiordd.core.batches.streams import BATCH_RECORDS, Batches, batched
from aiordd.core.errors import as_failure
from aiordd.core.lifetimes import close_quietly, stop
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.readings import Reading
from aiordd.core.task import TaskContext
from aiordd.nodes.calls.step_options import Place, place_of
from aiordd.nodes.calls.threads import Threads
from aiordd.nodes.unary import Unary


class MapPartitions(Unary[Any]):
    """Calls `function(records)`, or `function(index, records)`. With `discards`, it gives nothing."""

    mixes_files = True

    def __init__(
        self,
        parent: Node[Any],
        function: Callable[..., Any],
        *,
        keeps_keys: bool = False,
        indexed: bool = False,
        discards: bool = False,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.place = place_of(function, on, concurrency)
        super().__init__(parent, keeps_keys=keeps_keys, on="workers" if self.place == "workers" else "loop")
        self.surely_placed = False
        self.function = function
        self.indexed = indexed
        self.discards = discards
        self.is_async = is_async(function) or (concurrency is not None and on is None)
        self.width = self.max_width = concurrency or 0

    @property
    def indeterminate(self) -> bool:
        return self.on == "loop" or self.is_async

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        def call(records: Any) -> Any:
            return self.function(split.index, records) if self.indexed else self.function(records)

        guard = RefillGuard()

        def outputs(records: Iterator[Any]) -> Iterable[Any]:
            result = call(records)
            refuse_awaitable(result)
            guard.source = records
            return self._iterable(result)

        if self.is_async:
            return batched(self._async_outputs(call, self.parent.iterator(split, task)), task.stalls)
        source, reading = self.parent.batches(split, task), task.reading(self.parent, split)
        return (
            batched(_in_thread(outputs, source, reading, guard), task.stalls)
            if self.place == "threads"
            else _bridge(outputs, source, reading, guard, task)
        )

    def _iterable(self, result: Any) -> Iterable[Any]:
        if self.discards and not inspect.isgenerator(result):
            return ()
        if result is None:
            raise TypeError("a map_partitions function returned None; it must return or yield records")
        return (None for _ in result if False) if self.discards else result

    async def _async_outputs(
        self, call: Callable[[Any], Any], records: AsyncGenerator[Any, None]
    ) -> AsyncGenerator[Any, None]:
        async with aclosing(records):
            result = call(records)
            if inspect.isawaitable(result):
                result = await result
            elif not hasattr(result, "__aiter__"):
                raise TypeError(
                    f"a step given concurrency= returned {type(result).__name__!r}, not an awaitable or an "
                    'async generator. Drop concurrency= for CPU work, or add on="threads" if it blocks.'
                )
            if not hasattr(result, "__aiter__"):
                for record in self._iterable(result):
                    yield record
                return
            try:
                async for record in result:
                    if not self.discards:
                        yield record
            finally:
                await close_quietly(result)


async def _bridge(
    outputs: Callable[[Iterator[Any]], Iterable[Any]],
    source: Batches[Any],
    reading: Reading,
    guard: RefillGuard,
    task: TaskContext,
) -> Batches[Any]:
    """Runs a plain function over an async source. In a greenlet it can wait, and still get signals."""
    clock, batch = task.clock, []

    def wait(for_input: bool) -> Any:
        return getcurrent().parent.switch(for_input)  # type: ignore[union-attr]

    def records() -> Iterator[Any]:
        while (incoming := wait(True)) is not None:
            for record in reading.each(incoming):
                yield record
                if clock.due:
                    wait(False)

    def run() -> None:
        limit = 1
        made = outputs(records())
        # A list is complete, so nothing can change it.
        for record in made if type(made) is list else map(guard.note, made):
            batch.append(record)
            if len(batch) >= limit or clock.due:
                limit = min(8 * limit, BATCH_RECORDS)
                wait(False)

    function = greenlet(run)
    function.gr_context = contextvars.copy_context()

    def resume(how: Callable[..., Any], *arguments: Any) -> Any:
        function.parent = getcurrent()
        clock.due = False
        with task.user_code:
            try:
                return how(*arguments)
            except (StopIteration, SystemExit) as error:
                raise as_failure(error) from error

    def take() -> list[Any]:
        guard.verify()
        ready = batch.copy()
        batch.clear()
        return ready

    try:
        incoming: tuple[Any, ...] = ()
        while not function.dead:
            try:
                wants_input = resume(function.switch, *incoming)
            except Exception:
                yield take()  # The reader may need only the records before the one that failed.
                raise
            yield take()
            incoming = (await anext(source, None) if wants_input else None,)
            guard.resume()
        guard.finish()
    finally:
        try:
            if function:
                resume(function.throw)
        finally:
            await close_quietly(source)


async def _in_thread(
    outputs: Callable[[Iterator[Any]], Iterable[Any]],
    source: Batches[Any],
    reading: Reading,
    guard: RefillGuard,
) -> AsyncGenerator[Any, None]:
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    pulls: list[asyncio.Task[Any]] = []
    closed = False

    async def pull() -> Iterator[Any] | None:
        if closed:
            raise asyncio.CancelledError
        pulls[:] = [asyncio.current_task()]  # type: ignore[list-item]
        batch = await anext(source, None)
        # On the loop, or the batch would count as used until the thread woke.
        return None if batch is None else reading.each(batch)

    def records() -> Iterator[Any]:
        while (
            batch := context.copy().run(asyncio.run_coroutine_threadsafe, pull(), loop).result()
        ) is not None:
            yield from batch

    threads = Threads(1)
    with threads:
        results = None
        try:
            results = await threads.run(lambda: iter(outputs(records())))
            # In the thread, where a lazy group can wait for its input.
            results = (read_now(record, guard.source) for record in results)
            while some := await threads.run(list, islice(results, 1)):
                yield some[0]
        finally:
            closed = True
            await stop(*pulls)
            await close_quietly(source)

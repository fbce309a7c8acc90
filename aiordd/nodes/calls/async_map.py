"""A step whose calls overlap: async functions, thread steps, and any step with retries or `on_error`.

Calls are made by runners. A runner is a task that holds a permit and takes record after record, since a task
for each call would cost more than many calls do. It gives the permit back when it has nothing to do, or
when someone is waiting; a generator keeps it to its end. Calls run ahead of the reader by at most one window.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, nullcontext
from time import perf_counter
from typing import Any

from aiordd.compiler.effects import may_edit
from aiordd.compiler.fused_loop import refuse_awaitable
from aiordd.compiler.python_loop import StepKind
from aiordd.core.batches.columns import items_of
from aiordd.core.batches.pairs import as_pair
from aiordd.core.batches.refill import RefillGuard
from aiordd.core.batches.sharing import SCALARS
from aiordd.core.batches.stalls import Overflow
from aiordd.core.batches.streams import Batches
from aiordd.core.errors import as_failure
from aiordd.core.lifetimes import stop
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.pacing import SLICE
from aiordd.core.task import TaskContext
from aiordd.nodes.calls.invoke import Caller, MixUpError, Threads
from aiordd.nodes.calls.step_options import CallPlan, StepOptions, plan_calls
from aiordd.nodes.narrow.steps import Step, keeps_its_keys
from aiordd.nodes.unary import Unary

_MAX_WIDTH = 256
# How much a generator may yield before it waits for the reader, and how much if it may yet be retried.
_AHEAD = 32
_HELD_BACK = 1024


def make_step(
    parent: Node[Any], kind: StepKind, function: Callable[[Any], Any], options: StepOptions, keeps_keys: bool
) -> "Step | Calls":
    plan = plan_calls(function, options)
    if plan is None:
        return Step(parent, kind, function, keeps_keys)
    return Calls(parent, kind, function, plan, keeps_keys)


class Calls(Unary[Any]):
    """The node of such a step. Its partitions share its threads and limits, and each has a `CallPool`."""

    takes_batches = False

    def __init__(
        self,
        parent: Node[Any],
        kind: StepKind,
        function: Callable[[Any], Any],
        plan: CallPlan,
        keeps_keys: bool,
    ) -> None:
        on = "workers" if plan.place == "workers" else "loop"
        super().__init__(parent, keeps_keys=keeps_keys or keeps_its_keys(kind), on=on)
        self.surely_placed &= keeps_its_keys(kind)
        self.kind = kind
        self.function = function
        self.plan = plan
        self.place = plan.place
        self.threads = Threads(plan.concurrency) if plan.place == "threads" else None
        self.width = min(plan.concurrency, _MAX_WIDTH) if on == "loop" else 0

    @property
    def indeterminate(self) -> bool:
        return self.on == "loop" or self.plan.awaits != "never"

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        with self.threads or nullcontext():
            pool = CallPool(self, task)
            dispatching = asyncio.create_task(pool.dispatch(self.parent.batches(split, task)))
            try:
                while (batch := await pool.next_batch()) is not None:
                    yield batch
            finally:
                await pool.close(dispatching)


class _Outputs(list[Any]):
    """What a call gave, if that is not exactly one record."""

    growing = False
    overflow: Overflow | None = None


class CallPool:
    """Makes one partition's calls, and gives their results in batches. It owns the tasks that call."""

    def __init__(self, step: Calls, task: TaskContext) -> None:
        self._plan = plan = step.plan
        self._kind, self._takes_batches = step.kind, step.takes_batches
        self._task = task
        self._caller = Caller(step.function, plan, task, step.threads)
        self._permits = self._caller.permits
        self._guard = RefillGuard()
        self._edits = may_edit(step.function)
        self._held = 0
        self._window = max(4 * plan.concurrency, 32) if step.indeterminate else 1024
        self._records: deque[Any] = deque()
        self._results: dict[int, Any] = {}
        self._runners: set[asyncio.Task[None]] = set()
        # Counts of calls: begun, passed on to the reader, and allowed by the window.
        self._started = self._delivered = 0
        self._allowed = self._window
        self._exhausted = self._closed = False
        self._error: BaseException | None = None
        self._source_error: Exception | None = None
        self._has_results, self._has_room = asyncio.Event(), asyncio.Event()
        # For each generator that waits for the reader, by its outputs.
        self._drained: dict[int, asyncio.Event] = {}
        # When the slice of this turn of the loop ends; 0 if no runner has run in this turn.
        self._turn = 0.0

    async def dispatch(self, source: Batches[Any]) -> None:
        try:
            async with aclosing(source):
                async for batch in source:
                    self._records.extend(batch)
                    while self._records:
                        if self._may_start():
                            await self._start_runner()
                        else:
                            self._has_room.clear()
                            await self._has_room.wait()
        except Exception as error:
            self._source_error = error  # The reader may need only the records that came before it.
        except BaseException as error:
            self._fail(error)
        self._exhausted = True
        self._has_results.set()

    def _may_start(self) -> bool:
        return (
            bool(self._records)
            and self._started < self._allowed
            and len(self._runners) < self._plan.concurrency
        )

    async def _start_runner(self) -> None:
        await self._acquire()
        if self._may_start():
            self._runners.add(asyncio.create_task(self._run_calls(self._started, self._records.popleft())))
            self._started += 1
            await self._task.pause()
        else:
            self._release()

    async def _acquire(self) -> None:
        for taken, permits in enumerate(self._permits):
            try:
                await permits.acquire(self._task.stalls)
            except asyncio.CancelledError:
                for earlier in self._permits[:taken]:
                    earlier.release()
                raise
        self._held += 1
        self._task.metrics.calls_in_flight += 1

    def _release(self) -> None:
        self._held -= 1
        self._task.metrics.calls_in_flight -= 1
        for permits in self._permits:
            permits.release()

    def _fail(self, error: BaseException) -> None:
        if self._error is None and not self._closed:
            self._error = as_failure(error)
            self._allowed = 0
            self._has_results.set()

    async def _run_calls(self, number: int, record: Any) -> None:
        plan, call, records, results = self._plan, self._caller.call, self._records, self._results
        announce, queues = self._has_results.set, [permits.waiters for permits in self._permits]
        # The first call always takes the careful way, which checks what it returns.
        bare = self._kind == "map" and not plan.retries and plan.policy.raises
        try:
            while True:
                turn = self._turn or self._begin_turn()
                if bare and number:
                    result = await call(record)
                    results[number] = result if type(result) in SCALARS else self._noted(result)
                else:
                    results[number] = await self._call_with_care(number, record)
                announce()
                if turn != self._turn or perf_counter() > turn:
                    if any(queues):
                        break
                    if turn == self._turn:
                        await asyncio.sleep(0)
                if not records or self._started >= self._allowed:
                    break
                number, record = self._started, records.popleft()
                self._started += 1
            self._release()
        except BaseException as error:
            # Its permit, if it has one, goes back in `close`.
            self._fail(error)
        finally:
            self._runners.discard(asyncio.current_task())
            self._has_room.set()

    def _noted(self, record: Any) -> Any:
        return self._guard.note(record) if self._edits else record

    def _begin_turn(self) -> float:
        """Calls may finish without ever waiting. All runners then share one slice a turn of the loop."""
        asyncio.get_running_loop().call_soon(setattr, self, "_turn", 0.0)
        self._turn = perf_counter() + SLICE
        return self._turn

    async def _call_with_care(self, number: int, record: Any) -> _Outputs:
        kind, outputs = self._kind, _Outputs()
        keyed, argument = kind.endswith("_values"), record
        if keyed:
            key, argument = as_pair(record)
        failures = 0
        while True:
            try:
                result = await self._caller.call(argument)
                if self._takes_batches:
                    result = items_of(result)
                if not kind.startswith("flat_map"):
                    _refuse_stream(result)
                    if kind != "foreach" and (kind != "filter" or result):
                        given = record if kind == "filter" else (key, result) if keyed else result
                        outputs.append(self._noted(given))
                elif type(result) in (list, tuple):
                    outputs.extend(map(self._noted, [(key, item) for item in result] if keyed else result))
                else:
                    async with aclosing(self._caller.items(result)) as items:
                        async for item in items:
                            outputs.append(self._guard.note((key, item) if keyed else item))
                            await self._offer(number, outputs)
                    if outputs.overflow:
                        self._task.stalls.generator_finished()
                break
            except MixUpError:
                raise
            except Exception as error:
                failures += 1
                if self._plan.place == "threads" and isinstance(error, TimeoutError):
                    # The thread that runs on has taken over this runner's permit.
                    self._release()
                    await self._acquire()
                if not outputs.growing:
                    outputs.clear()
                    if await self._caller.backs_off(error, failures):
                        continue
                await self._task.skip(self._plan.policy, record, error)
                break
        outputs.growing = False
        return outputs

    async def _offer(self, number: int, outputs: _Outputs) -> None:
        """Passes on what a generator has yielded so far. That cannot be taken back for a retry."""
        if (
            not outputs.growing
            and len(outputs) < _HELD_BACK
            and (self._plan.retries or not self._plan.policy.raises)
        ):
            return
        outputs.growing = True
        self._results[number] = outputs
        self._has_results.set()
        if len(outputs) >= _AHEAD:
            await self._wait_for_reader(outputs)
        elif perf_counter() > (self._turn or self._begin_turn()):
            await asyncio.sleep(0)

    async def _wait_for_reader(self, outputs: _Outputs) -> None:
        stalls = self._task.stalls

        def holds_others_up() -> bool:
            return any(job is not stalls for permits in self._permits for job in permits.waiting_jobs)

        drained = self._drained[id(outputs)] = asyncio.Event()
        if not await stalls.wait(drained, holds_others_up):
            self._guard.verify()
            self._guard.resume()
            if outputs.overflow is None:
                outputs.overflow = Overflow(stalls)
            outputs.overflow.add(outputs)
            outputs.clear()
        self._drained.pop(id(outputs), None)

    def _take(self) -> list[Any]:
        results, batch = self._results, []
        ordered = self._plan.ordered
        for number in range(self._delivered, self._started) if ordered else list(results):
            if number not in results:
                break
            result = results[number]
            if type(result) is not _Outputs:
                batch.append(result)
            elif result.overflow:
                batch += result.overflow.take()
                break
            else:
                batch += result
                result.clear()
                if drained := self._drained.get(id(result)):
                    drained.set()
                if result.growing:
                    if ordered:
                        break
                    continue
            del results[number]
            self._delivered += 1
            self._task.metrics.records_processed += 1
        return batch

    async def next_batch(self) -> list[Any] | None:
        while True:
            # The reader is back for more, so what it was given no longer counts against the window.
            if self._error is None and self._allowed != self._delivered + self._window:
                self._allowed = self._delivered + self._window
                self._has_room.set()
            before = self._delivered
            if batch := self._take():
                self._task.stalls.progress()
                self._guard.verify()
                self._guard.resume()
                return batch
            if self._error is not None:
                raise self._error
            if self._exhausted and self._delivered == self._started:
                if self._source_error is not None:
                    raise as_failure(self._source_error)
                self._guard.finish()
                return None
            if self._delivered == before:
                self._has_results.clear()
                await self._has_results.wait()

    async def close(self, dispatching: asyncio.Task[None]) -> None:
        self._closed = True
        self._allowed = 0
        try:
            await stop(dispatching, *self._runners)
        finally:
            while self._held:
                self._release()


def _refuse_stream(result: object) -> None:
    try:
        refuse_awaitable(result)
    except TypeError:
        raise MixUpError(
            f"the step's function gave {type(result).__name__!r}. Await it in the function; "
            "or, if it yields several records, use flat_map."
        ) from None

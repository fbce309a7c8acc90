"""A step whose calls overlap: async functions, thread steps, and any step with retries, `on_error` or a memo.

Calls are made by runners. A runner is a task that holds a permit and takes record after record, since a task
for each call would cost more than many calls do. It gives the permit back when it has nothing to do, or
when someone is waiting; a generator keeps it to its end. Calls run ahead of the reader by at most one window.
With a memo there are more runners than calls, and only one that finds no result takes a call's permit.
"""

import asyncio
import inspect
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, nullcontext
from functools import partial
from operator import itemgetter
from time import perf_counter
from typing import Any

from aiordd.compiler.effects import may_edit
from aiordd.compiler.python_loop import StepKind
from aiordd.core.batches.pairs import as_pair
from aiordd.core.batches.sharing import SCALARS
from aiordd.core.batches.stalls import Overflow
from aiordd.core.batches.streams import Batches
from aiordd.core.errors import as_failure
from aiordd.core.lifetimes import stop
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.pacing import SLICE
from aiordd.core.task import Metrics, TaskContext
from aiordd.nodes.calls.invoke import (
    Call,
    Caller,
    Generated,
    GeneratorCounts,
    HeldPermits,
    ends_the_job,
    refuse_stream,
)
from aiordd.nodes.calls.limit import Permits, RetryAfter, refusal_in
from aiordd.nodes.calls.step_options import CallPlan, StepOptions, plan_calls
from aiordd.nodes.calls.threads import Threads
from aiordd.nodes.narrow.steps import Step, keeps_its_keys
from aiordd.nodes.unary import Unary

_MAX_WIDTH = 256
# How much a generator may yield before it waits for the reader.
_AHEAD = 32
# How many more runners a step with a memo has, so that look-ups go to its file together.
_LOOK_UPS = 128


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
        self.most_runners = plan.concurrency + (_LOOK_UPS if plan.memo else 0)
        self.runner_permits = Permits(self.most_runners) if plan.memo else None
        self.may_subscribe = kind.startswith("flat_map") and self.indeterminate and not self.takes_batches
        self.generators = GeneratorCounts(inspect.isasyncgenfunction(function))

    @property
    def indeterminate(self) -> bool:
        return self.on == "loop" or self.plan.awaits != "never"

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        with self.threads or nullcontext():
            pool = CallPool(self, split, task)
            task.reading(self.parent, split).unused = pool.unfinished
            if self.may_subscribe:
                task.reading(self, split).queued_after = pool.queued_after
            dispatching = asyncio.create_task(pool.dispatch(self.parent.batches(split, task)))
            try:
                while (batch := await pool.next_batch()) is not None:
                    yield batch
            finally:
                task.record_files.in_hand = None
                await pool.close(dispatching)


class _Outputs(list[Any]):
    """What a call gave, if that is not exactly one record."""

    growing = False
    overflow: Overflow | None = None


class CallPool:
    """Makes one partition's calls, and gives their results in batches. It owns the tasks that call."""

    def __init__(self, step: Calls, split: Partition, task: TaskContext) -> None:
        self._generators = step.generators
        self._plan = plan = step.plan
        self._kind, self._most_runners = step.kind, step.most_runners
        self._task, self._origin, self._index = task, step.node_state.origin, split.index
        kind = "map_batches" if step.takes_batches else step.kind.removesuffix("_values")
        self._caller = Caller(step.function, kind, plan, task, step.threads, step.generators)
        self._permits = self._caller.permits
        if step.runner_permits is not None:
            self._permits = HeldPermits([step.runner_permits], task.stalls, Metrics())
        self._guard = self._caller.guard
        # A memo gives copies.
        self._edits = not plan.memo and may_edit(step.function)
        self._window = max(4 * plan.concurrency, 32) if step.indeterminate else 1024
        self._records: deque[Any] = deque()
        self._results: dict[int, Any] = {}
        self._runners: set[asyncio.Task[None]] = set()
        # Counts of calls: begun, passed on to the reader, and allowed by the window.
        self._started = self._delivered = 0
        self._allowed = self._window
        # For each run of records from one file: the number of its first, and the file if that is known.
        self._files: list[tuple[int, str | None]] = [(0, None)]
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
                    if (path := self._task.record_files.in_hand) != self._files[-1][1]:
                        self._files.append((self._started, path))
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

    def unfinished(self) -> int:
        return len(self._records) + self._started - self._delivered

    def queued_after(self) -> int | None:
        caller = self._caller
        if not self._generators.any_seen or caller.own_limit.paused_for or caller.shared_limit.paused_for:
            return None
        if self._plan.ordered and self._started > self._delivered and self.unfinished() > 1:
            return self._delivered
        return self._generators.ended if self._records or caller.holding_back else None

    def _may_start(self) -> bool:
        return (
            bool(self._records) and self._started < self._allowed and len(self._runners) < self._most_runners
        )

    async def _start_runner(self) -> None:
        await self._permits.acquire()
        if self._may_start():
            self._runners.add(asyncio.create_task(self._run_calls(self._started, self._records.popleft())))
            self._started += 1
            await self._task.pause()
        else:
            self._permits.release()

    def _fail(self, error: BaseException) -> None:
        if self._error is None and not self._closed:
            self._error = as_failure(error)
            self._allowed, self._caller.has_failed = 0, True
            self._has_results.set()

    async def _run_calls(self, number: int, record: Any) -> None:
        caller, records, results = self._caller, self._records, self._results
        attempt, own, shared = caller.attempt, caller.own_limit, caller.shared_limit
        loan = caller.lend_permit() if self._permits is caller.permits else None
        announce, queues = self._has_results.set, [permits.waiters for permits in self._permits.sources]
        # The first call always takes the careful way, which checks what it returns.
        bare = self._kind == "map" and caller.is_simple
        try:
            while True:
                turn = self._turn or self._begin_turn()
                is_paused = own._resumes or shared._resumes
                if bare and number and not is_paused:
                    try:
                        result = await attempt(record)
                        results[number] = result if type(result) in SCALARS else self._noted(result)
                    except Exception as error:
                        if not (refusal := refusal_in(error)):
                            raise
                        results[number] = await self._call_again(number, record, refusal)
                else:
                    call = attempt if caller.is_simple and not is_paused else caller.call
                    results[number] = await self._call_with_care(number, record, call)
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
        except BaseException as error:
            self._task.record_files.in_hand, _ = self._file_of(number)
            self._task.attach_call_site(failure := as_failure(error), self._origin, self._index)
            self._fail(failure)
        finally:
            if loan is not None:
                loan.end()
            # After a failure too, since the reader may first wait for calls that need this permit.
            self._permits.release()
            self._runners.discard(asyncio.current_task())
            self._has_room.set()

    def _file_of(self, number: int) -> tuple[str | None, int]:
        """A record's file, and the number up to which the calls that have begun are of that file too."""
        after = bisect_right(self._files, number, key=itemgetter(0))
        return self._files[after - 1][1], self._files[after][0] if after < len(self._files) else self._started

    def _noted(self, record: Any) -> Any:
        return self._guard.note(record) if self._edits else record

    def _begin_turn(self) -> float:
        """Calls may finish without ever waiting. All runners then share one slice a turn of the loop."""
        asyncio.get_running_loop().call_soon(setattr, self, "_turn", 0.0)
        self._turn = perf_counter() + SLICE
        return self._turn

    async def _call_again(self, number: int, record: Any, refusal: RetryAfter) -> _Outputs:
        self._caller.pause(refusal)
        return await self._call_with_care(number, record, partial(self._caller.retried, pauses=1))

    async def _call_with_care(self, number: int, record: Any, call: Call) -> _Outputs:
        kind, outputs = self._kind, _Outputs()
        keyed, argument = kind.endswith("_values"), record
        if keyed:
            key, argument = as_pair(record)
        try:
            result = await call(argument)
            if not kind.startswith("flat_map"):
                refuse_stream(result)
                if kind != "foreach" and (kind != "filter" or result):
                    given = record if kind == "filter" else (key, result) if keyed else result
                    outputs.append(self._noted(given))
            elif type(result) in (list, tuple):
                outputs.extend(map(self._noted, [(key, item) for item in result] if keyed else result))
            else:
                first, rest = result if type(result) is Generated else ((), self._caller.items(result))
                outputs += [(key, item) for item in first] if keyed else first
                if rest is not None:
                    async with aclosing(rest) as items:
                        if first:
                            await self._offer(number, outputs)
                        async for item in items:
                            outputs.append(self._guard.note((key, item) if keyed else item))
                            await self._offer(number, outputs)
                    if outputs.overflow:
                        self._task.stalls.generator_finished()
        except Exception as error:
            if ends_the_job(error):
                raise
            if (refusal := refusal_in(error)) and outputs.growing:
                self._caller.pause(refusal)
                error.add_note("aiordd: a generator is not retried once its items have been passed on")
            elif refusal and call is self._caller.attempt:
                return await self._call_again(number, record, refusal)
            await self._task.skip(self._plan.policy, record, error)
        outputs.growing = False
        self._generators.ended += 1
        return outputs

    async def _offer(self, number: int, outputs: _Outputs) -> None:
        """Passes on what a generator has yielded so far. That cannot be taken back for a retry."""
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
            return any(job is not stalls for permits in self._permits.sources for job in permits.waiting_jobs)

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
        path, end = self._file_of(self._delivered)
        self._task.record_files.in_hand = path if ordered else None
        for number in range(self._delivered, end) if ordered else list(results):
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
            self._permits.release_all()
            self._caller.close()

"""Reads a source's partitions together, and hands over each window when it has closed."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable
from time import monotonic_ns, time_ns
from typing import Any, NamedTuple

from aiordd.actions.windows.feed_job import FeedJob
from aiordd.actions.windows.panes import Panes
from aiordd.actions.windows.starvation import Starvation, waits_for_stages
from aiordd.actions.windows.watermarks import Watermarks
from aiordd.core.errors import as_failure, attach_call_site
from aiordd.core.lifetimes import finish, stop
from aiordd.core.node import Node
from aiordd.driver.action import Action
from aiordd.driver.active_jobs import Outlet
from aiordd.nodes.windows.assign import Assigned, AssignWindows
from aiordd.nodes.windows.records import WindowRecords
from aiordd.nodes.windows.times import FOREVER, SECOND, TimeKind, as_kind, mixed_kinds
from aiordd.storage.codec import decode
from aiordd.watching.info import FeedInfo

_MOST_WAITING = 32


class FeedOptions(NamedTuple):
    idle: int
    on_late: Callable[[Any], object] | None
    # Makes what the reader gets from a window's start, end and records.
    wrap: Callable[[Any, Any, Node[Any]], Any]


class Feed:
    """One task does all of a feed's work in turn, so whenever it waits, the sources soon do too."""

    def __init__(self, action: Action, node: AssignWindows, outlet: Outlet, options: FeedOptions) -> None:
        self._action, self._node, self._outlet, self._options = action, node, outlet, options
        self._windowing, self._by_arrival = node.windowing, node.function is None
        self._panes = Panes(action.env)
        self._job: FeedJob | None = None
        self._starvation, self._waited, self._next_check = Starvation(options.idle), 0, 0
        self._kind: TimeKind | None = None
        self._watermark = -FOREVER
        self._first_open = self._windowing.first_open(-FOREVER)
        # Of the windows that were last put in the outlet.
        self._sizes: deque[int] = deque(maxlen=_MOST_WAITING)
        self._info = FeedInfo(node.windowing.size / SECOND, node.windowing.every / SECOND)
        assert action.scope.watch is not None
        self._id = action.scope.watch.feed_started(self._info)

    async def run(self) -> None:
        self._action.expect(may_stop_early=True)
        inlet, scope = Outlet(), self._action.scope
        partitions = len(await self._action.partitions(self._node))
        scope.stalls.is_wanted = lambda: inlet.is_asked
        self._watermarks = Watermarks(partitions, self._options.idle, self._may_be_quiet)
        self._info._waiting = self._outlet.batches.__len__
        reading = asyncio.create_task(self._read(inlet))
        reading.add_done_callback(inlet.notify)
        try:
            while inlet.batches or not reading.done():
                if inlet.batches:
                    inlet.notify()
                    for assigned in inlet.batches.popleft():
                        await self._add(assigned)
                        await scope.env.pacer.pause()
                else:
                    await self._wait_for(inlet)
                self._watermarks.tick()
                await self._advance()
            reading.result()
            await self._close_up_to(self._windowing.first_open(8 * FOREVER))
        finally:
            self._info._waiting = int
            self._panes.clear()  # A failure's traceback holds this feed.
            await finish(stop(reading))

    async def _read(self, inlet: Outlet) -> None:
        # Planning may run a sort's sample, which must be watched too.
        self._job = job = FeedJob(self._action.scope, await self._action.plan(self._node), inlet)
        try:
            await job.run()
        finally:
            self._job = None
            job.close()

    def _may_be_quiet(self, partition: int) -> bool:
        return self._job is not None and self._job.may_be_quiet(partition)

    def _check_waits(self) -> None:
        # With endless lateness, no window closes before all generators have ended.
        if self._waited >= self._next_check and self._windowing.lateness < FOREVER:
            self._next_check = self._waited + self._watermarks.interval
            waits = waits_for_stages(self._action.scope.stages(), self._action.env.stages.finished)
            self._starvation.check([*waits, *(self._job.waits() if self._job else ())], self._waited)

    async def _wait_for(self, inlet: Outlet) -> None:
        wait = self._watermarks.interval
        if self._by_arrival and (window := self._panes.next_window) is not None:
            wait = min(wait, self._windowing.end(window) - time_ns() // 1000)
        timer = asyncio.get_running_loop().call_later(wait / SECOND, inlet.notify)
        began = monotonic_ns()
        try:
            await inlet.ask()
        finally:
            timer.cancel()
        self._waited += (monotonic_ns() - began) // 1000
        self._check_waits()

    async def _add(self, assigned: Assigned) -> None:
        partition, newest, kind, first, last, frame, records = assigned
        windowing = self._windowing
        self._watermarks.report(partition, newest)
        if not records:
            return
        if kind != (known := self._kind or kind):
            raise mixed_kinds(known, kind, self._node.node_state.origin)
        self._kind = kind
        self._info.records += records
        if self._by_arrival:
            await self._advance()
            first, last = windowing.first(self._watermark), windowing.last(self._watermark)
        elif windowing.first_open(newest) > self._first_open:
            await self._advance()
        if first < self._first_open and first <= last:
            await self._late(assigned)
            first = self._first_open
        if first <= last:
            await self._panes.add(first, last, partition, frame)

    async def _late(self, assigned: Assigned) -> None:
        self._info.late += assigned.records
        origin, on_late = self._node.node_state.origin, self._options.on_late
        try:
            if on_late is None:
                end = self._windowing.end(assigned.first)
                raise ValueError(
                    f"a record came late to {origin}: the feed was {(self._watermark - end) / SECOND:g} s "
                    f"past {as_kind(end, assigned.kind)}, the end of its window. Raise lateness= (or idle=, "
                    "if its partition had been quiet), or pass on_late= to take such records."
                )
            for record in decode(assigned.frame):
                if inspect.isawaitable(outcome := on_late(record)):
                    await outcome
                await self._action.env.pacer.pause()
        except Exception as error:
            failure = as_failure(error)
            attach_call_site(failure, origin, assigned.partition, None)
            raise failure from failure.__cause__

    async def _advance(self) -> None:
        reached = time_ns() // 1000 if self._by_arrival else self._watermarks.current()
        if reached > self._watermark and self._kind is not None:
            self._watermark = reached
            if reached < FOREVER:
                self._info.watermark = reached / SECOND
            await self._close_up_to(self._windowing.first_open(reached))

    async def _close_up_to(self, first_open: int) -> None:
        self._first_open = first_open
        env, waiting = self._action.env, self._outlet.batches
        while (window := self._panes.next_window) is not None and window < first_open:
            while waiting and (
                len(waiting) >= _MOST_WAITING or sum([*self._sizes][-len(waiting) :]) > env.settings.memory
            ):
                await self._outlet.changed()
            await self._hand_over(window)
            await env.pacer.pause()

    async def _hand_over(self, window: int) -> None:
        assert self._kind is not None
        blocks = await self._panes.take(window)
        records = WindowRecords(blocks, self._node.parent, self._id, self._action.env.default_parallelism)
        records.node_state.origin = self._node.node_state.origin
        start, end = self._windowing.start(window), self._windowing.end(window)
        self._outlet.batches.append(
            [self._options.wrap(as_kind(start, self._kind), as_kind(end, self._kind), records)]
        )
        self._outlet.notify()
        self._sizes.append(records.size)
        self._info.windows += 1

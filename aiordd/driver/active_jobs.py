"""Where a job's result goes: into lists, or through a stream to a reader."""

from __future__ import annotations

import asyncio
import sys
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

from aiordd.core.errors import DataLostError, ResultTooLargeError
from aiordd.core.lifetimes import finish, wait_shielded
from aiordd.core.node import Node
from aiordd.driver.scope import ActionScope
from aiordd.driver.tasks.task_attempt import AttemptContext
from aiordd.driver.tasks.task_spec import TaskSpec, task_spec
from aiordd.planner.plan import PhysicalStage, StageKind
from aiordd.scheduler.graph import Job, Stage, TaskRequirements
from aiordd.storage.workspace import STREAMED, pack_cuts

Accept = Callable[[Sequence[Any]], Awaitable[None]]


class ActiveJob(Job):
    """One stage whose records come to the driver. It asks the scheduler for them, and waits."""

    def __init__(self, scope: ActionScope, stage: PhysicalStage, partitions: Sequence[int]) -> None:
        super().__init__(Stage(stage.id, len(partitions), self._requirements_of))
        self.scope = scope
        self.node = stage.root
        self.partitions = partitions
        self.outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Its attempts that the scheduler has stopped, and that are still winding down.
        self.stopping: set[asyncio.Task[None]] = set()

    def _requirements_of(self, index: int, job: Job) -> TaskRequirements:
        return self.task_spec(self.stage.id, "result", self.node, index)

    def task_spec(self, stage_id: int, kind: StageKind, last: Node[Any], index: int) -> TaskRequirements:
        env = self.scope.env
        return task_spec(*self.scope.stage(stage_id, kind, last), index, env.stages, len(env.connections))

    async def run(self) -> None:
        env = self.scope.env
        env.state.add_job(self)
        try:
            if self.partitions:
                self.start()
                env.advance()
                await self.outcome
        finally:
            self.outcome.cancel()
            if not self.outcome.cancelled():
                self.outcome.exception()
            env.state.end_job(self)
            env.advance()
            if self.stopping:  # Even if a job that has failed is cancelled meanwhile.
                await finish(wait_shielded(*self.stopping))

    def abort(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def close(self) -> None:
        """The scheduler's objects form cycles, which must not keep the RDD and its records alive."""
        self.stage.tasks.clear()
        del self.scope, self.node

    def start(self) -> None:
        raise NotImplementedError

    def receiver(self, attempt: AttemptContext) -> Accept:
        raise NotImplementedError

    def deliver(self, partition: int) -> None:
        raise NotImplementedError

    def retract(self, partition: int) -> None:
        raise NotImplementedError


def _rough_size(record: Any, depth: int = 3) -> int:
    """About a record's pickled size, for results that were made on the loop and never pickled."""
    if isinstance(record, dict | list | tuple | set) and record and depth:
        members = list(islice(record.values() if isinstance(record, dict) else record, 8))
        return sum(_rough_size(member, depth - 1) for member in members) * len(record) // len(members)
    return max(sys.getsizeof(record) - 24, 2)


class CollectJob(ActiveJob):
    """Gathers batches. It stops, and shortens `partitions`, once the first few hold `enough` records."""

    def __init__(
        self, scope: ActionScope, stage: PhysicalStage, partitions: Sequence[int], enough: int
    ) -> None:
        super().__init__(scope, stage, partitions)
        self._enough, self._received = enough, 0
        self._reads_schemas = stage.kind == "schema"
        self.batches: dict[int, list[Sequence[Any]]] = {}
        self._sizes: dict[int, int] = {}
        self._pending = set(partitions)

    def start(self) -> None:
        for partition in self.partitions:
            self.scope.env.state.request(self, partition)

    def receiver(self, attempt: AttemptContext) -> Accept:
        partition, scope, root = attempt.partition_id, self.scope, self.node
        self.retract(partition)
        batches = self.batches[partition] = []

        async def accept(batch: Sequence[Any]) -> None:
            if self._reads_schemas:  # That is no result, and has a limit of its own.
                size = 0
            elif root.on == "workers":
                size = len(attempt.streams[0].frame)
            else:
                sample = batch[:: len(batch) // 4 + 1]
                size = sum(map(_rough_size, sample)) * len(batch) // len(sample)
            self._sizes[partition] = self._sizes.get(partition, 0) + size
            scope.result_size += size
            if scope.result_size > (limit := scope.env.settings.max_result_size):
                raise ResultTooLargeError(
                    f"the result is over max_result_size ({limit:,} bytes). Read it piece by piece with "
                    "rdd.stream(), save it to files, or raise Context(max_result_size=...)."
                )
            batches.append(batch)
            self._received += len(batch)

        return accept

    def deliver(self, partition: int) -> None:
        self._pending.discard(partition)
        if self._received >= self._enough:
            whole = list(takewhile(lambda index: index not in self._pending, self.partitions))
            if sum(len(batch) for index in whole for batch in self.batches[index]) >= self._enough:
                self.partitions, self._pending = whole, set()
        if not self._pending and not self.outcome.done():
            self.outcome.set_result(None)

    def retract(self, partition: int) -> None:
        self._pending.add(partition)
        self.scope.result_size -= self._sizes.pop(partition, 0)

    def close(self) -> None:
        super().close()
        self.batches = {}


class Outlet:
    """The few batches between a streamed job and its reader.

    Not one of anyio's memory streams, which lose an item if `asyncio.timeout` ends a read just as it comes.
    """

    def __init__(self) -> None:
        self.batches: deque[Sequence[Any]] = deque()
        self._changed = asyncio.Event()
        # Whether the reader is waiting for a batch.
        self.is_asked = False

    def notify(self, _: object = None) -> None:
        self._changed.set()
        self._changed.clear()

    async def ask(self) -> None:
        """`changed`, for a reader that is waiting for records."""
        self.is_asked = True
        try:
            await self.changed()
        finally:
            self.is_asked = False

    async def changed(self) -> None:
        await self._changed.wait()


@dataclass
class _Passed:
    """What a reader has been given of one partition, by which a second run is known to begin the same."""

    cuts: array[int] = field(default_factory=lambda: array("L"))
    checksum: int = 0


class StreamJob(ActiveJob):
    """Asks for a few partitions ahead of the reader. Those always run, or one could block an earlier one."""

    def __init__(
        self,
        scope: ActionScope,
        stage: PhysicalStage,
        partitions: Sequence[int],
        outlet: Outlet,
        ordered: bool,
    ) -> None:
        super().__init__(scope, stage, partitions)
        self._outlet = outlet
        self._ordered = ordered
        self._width = 1
        self._requested = self._planned = self._head = 0
        self._complete: set[int] = set()
        self._passed: dict[int, _Passed] = {}
        self._unconfirmed: set[int] = set()
        self._endless: set[int] = set()
        # The open partitions that count against `_width`, and the node that set it, if one did.
        self._counted: set[int] = set()
        self._bounded_by: Node[Any] | None = None
        # Partitions wait on these and not on the outlet, where each batch would wake them all.
        self._is_head: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._turn = asyncio.Lock()

    def _requirements_of(self, index: int, job: Job) -> TaskRequirements:
        needed = super()._requirements_of(index, job)
        if needed.endless:
            self._endless.add(index)
        elif index == self._planned:
            # More than there are workers makes an executor that has room ask for others.
            workers, room = len(self.scope.env.connections) or 1, self.scope.env.executor.room
            self._width = needed.width or max(workers, min(2 * workers, room))
            assert isinstance(needed, TaskSpec)
            if needed.bounded_by is not self._bounded_by:
                self._bounded_by, self._counted = needed.bounded_by, set()
            self._counted.add(index)
        self._planned = max(self._planned, index + 1)
        needed.width, needed.may_wait = sys.maxsize, False
        self.scope.env.soon(self.start)
        return needed

    def start(self) -> None:
        ahead = self._requested - self._head - len(self._endless) if self._ordered else len(self._counted)
        has_room = ahead < self._width and not self.outcome.done()
        # One at a time, since the next may be of another source, which allows fewer at once.
        if has_room and self._planned == self._requested < len(self.partitions):
            self._requested += 1
            self.scope.env.state.request(self, self._planned)

    def receiver(self, attempt: AttemptContext) -> Accept:
        partition, outlet = attempt.partition_id, self._outlet
        # Records that no worker sends come from a source that cannot differ, or else from calls.
        comparable = not attempt.spec.indeterminate and attempt.ends_in_worker
        if not comparable:
            self.retract(partition)
        repeated = checksum = 0
        if (earlier := self._passed.get(partition)) is not None:
            repeated, attempt.cuts = len(earlier.cuts), pack_cuts({STREAMED: earlier.cuts.tolist()})
            self._unconfirmed.add(partition)

        async def accept(batch: Sequence[Any]) -> None:
            nonlocal repeated, checksum
            if comparable:
                checksum = zlib.crc32(attempt.streams[0].frame, checksum)
            if repeated:
                repeated -= 1
                if not repeated and checksum != self._passed[partition].checksum:
                    self.retract(partition)
                elif not repeated:
                    self._unconfirmed.discard(partition)
                return
            if self._ordered and partition != self._head:
                await self._is_head[partition].wait()
            async with self._turn:
                if not self.outcome.done():
                    passed = self._passed.get(partition) or self._passed.setdefault(partition, _Passed())
                    if comparable:
                        passed.cuts.append(len(batch))
                        passed.checksum = checksum
                    self.scope.stalls.progress()
                    outlet.batches.append(batch)
                    outlet.notify()
                while outlet.batches:
                    await outlet.changed()

        return accept

    def deliver(self, partition: int) -> None:
        if partition in self._unconfirmed:
            self.retract(partition)
        self._endless.discard(partition)
        self._counted.discard(partition)
        self._complete.add(partition)
        while self._head in self._complete:
            self._head += 1
        if self._head in self._is_head:
            self._is_head.pop(self._head).set()
        if self._head == len(self.partitions) and not self.outcome.done():
            self.outcome.set_result(None)
        self._outlet.notify()
        self.start()

    def retract(self, partition: int) -> None:
        if partition in self._passed or partition < self._head:
            self.abort(
                DataLostError(
                    f"a fault undid partition {partition} after some of it was streamed, and its steps "
                    "may now give other records. Start the stream again, or use collect(), which recovers."
                )
            )
        self._complete.discard(partition)

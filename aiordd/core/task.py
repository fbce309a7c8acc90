"""What a running task knows about itself, and how it opens a node."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar

from aiordd.core.batches.batch import Batch
from aiordd.core.batches.stalls import Stalls
from aiordd.core.batches.streams import Batches, detached
from aiordd.core.errors import CallSite, attach_call_site, log
from aiordd.core.lifetimes import close_quietly
from aiordd.core.node_state import NodeState, Partition
from aiordd.core.pacing import Pacer, Ticker
from aiordd.core.readings import Reading, Readings
from aiordd.core.record_files import RecordFiles
from aiordd.core.skipping import ErrorPolicy

G = TypeVar("G")

_DEEP_STACK = 200


class _HasState(Protocol):
    node_state: NodeState


class InputFile(NamedTuple):
    """The part of a file that a task is reading."""

    path: str
    start: int
    length: int


@dataclass(slots=True)
class Metrics:
    """Counters of one task attempt. Reads count sources, caches and shuffles alike."""

    records_read: int = 0
    bytes_read: int = 0
    # Records taken through a run of steps. Unlike reads, it moves with every call.
    records_processed: int = 0
    records_written: int = 0
    bytes_written: int = 0
    bytes_spilled: int = 0
    retries: int = 0
    skipped: int = 0
    calls_in_flight: int = 0
    memo_hits: int = 0
    # The calls that wait out a RetryAfter, and by how long this task's RetryAfters have paused a limit.
    calls_paused: int = 0
    seconds_paused: float = 0


counts_of = attrgetter(*(counter.name for counter in fields(Metrics)))


@dataclass(slots=True)
class AccumulatorUpdates:
    """What was added to accumulators during one reading of one partition of a node."""

    node_id: int
    index: int
    whole: bool = False
    # Set by a node that may stop before its parent's end.
    stops_early: bool = False
    # Keyed by accumulator and by step, since fused steps share a reading.
    values: dict[tuple[int, int], Any] = field(default_factory=dict)


current_task: ContextVar[TaskContext | None] = ContextVar("aiordd_task", default=None)
current_updates: ContextVar[AccumulatorUpdates | None] = ContextVar("aiordd_tally", default=None)


class TaskContext:
    """One attempt at one partition: `task` in a node, and `TaskContext.get()` in any function.

    It has `stage_id`, `partition_id`, `attempt` (from 0), `input_file` and `metrics`.
    """

    stalls: Stalls
    # As the plan says: the steps, by id, that join their reader's loop; and whether speed-ups are on.
    fused: Container[int] = ()
    optimize = False
    # Whether a join in its stage skips the shuffle, so that the rows come in another order.
    unplaced = False
    # Whether any of its functions may edit a record, and then the `SharedObjects` of its frames.
    may_edit = False
    shared_objects: Any = None
    # The worker's budget in bytes. The driver has none.
    memory = sys.maxsize

    def __init__(self, stage_id: int, partition_id: int, attempt: int, pacer: Pacer, resources: Any):
        self.stage_id = stage_id
        self.partition_id = partition_id
        self.attempt = attempt
        self._input_file: InputFile | None = None
        self.record_files = RecordFiles()
        self.metrics = Metrics()
        self.readings = Readings(self.metrics)
        self.pacer = pacer
        self.clock: Pacer | Ticker = pacer
        self.resources = resources
        self.updates: list[AccumulatorUpdates] = []
        # Entered around plain user code, which a worker must be able to interrupt.
        self.user_code: AbstractContextManager[None] = nullcontext()
        self._callbacks: list[Callable[..., object]] = []
        self._generators: dict[int, object] = {}

    @staticmethod
    def get() -> TaskContext | None:
        """The running task, or None outside one."""
        return current_task.get()

    @property
    def input_file(self) -> InputFile | None:
        """The part of a file that the task is reading. That may be ahead of an async step's record."""
        return self._input_file

    @input_file.setter
    def input_file(self, part: InputFile) -> None:
        self._input_file = part
        self.record_files.arrive(part.path)

    def on_complete(self, callback: Callable[[], object]) -> None:
        """Calls `callback`, plain or async, when the task succeeds, fails or is cancelled; last first."""
        self._callbacks.append(callback)

    async def pause(self) -> None:
        """Lets other work run if this task's time slice is over. Call it between pieces of long work."""
        if self.pacer.due:
            await self.pacer.pause()

    async def skip(self, policy: ErrorPolicy, record: object, error: Exception) -> None:
        """Applies `on_error` to a failed record: returns if it may be dropped, and raises if not."""
        raise NotImplementedError

    def read_shuffle(self, dependency: Any, index: int) -> Batches[tuple[Any, Any]]:
        raise TypeError('a node that reads a shuffle runs in a worker; remove its on = "loop"')

    def attach_call_site(self, error: BaseException, origin: CallSite, index: int) -> None:
        attach_call_site(error, origin, index, self.record_files.in_hand)

    def locate(self, node: Any, split: Partition) -> Batches[Any]:
        """The batches of a partition, from wherever they are: here, a cache or another process."""
        raise NotImplementedError

    def open(self, node: _HasState, split: Partition, *, any_form: bool | type = False) -> Batches[Any]:
        """Gives sequences of records or, with `any_form`, each `Batch`, or each of that class, as it is."""
        batches = self._supervise(node, split, Batch if any_form is True else any_form or ())
        return self.own(detached(batches) if _stack_is_deep() else batches)

    def reading(self, node: _HasState, split: Partition) -> Reading:
        """Where a source, and a reader that is slow to use a batch, say how far they have got."""
        return self.readings[node.node_state.id, split.index]

    def own(self, generator: G) -> G:
        """Closes `generator` when the task ends, in case its reader does not."""
        self._generators[id(generator)] = generator
        return generator

    async def _supervise(
        self, node: _HasState, split: Partition, kept_forms: type | tuple[()]
    ) -> Batches[Any]:
        updates = AccumulatorUpdates(node.node_state.id, split.index)
        readings = self.readings
        reading = readings[updates.node_id, updates.index]
        source = self.locate(node, split)
        if getattr(node, "mixes_files", False):
            source = self.record_files.mixed(source)
        try:
            while True:
                token = current_updates.set(updates)
                try:
                    batch = await anext(source, None)
                finally:
                    current_updates.reset(token)
                if batch is None:
                    updates.whole = not updates.stops_early
                    reading.made = 1
                    if self.shared_objects is not None:
                        self.shared_objects.verify()
                    return
                reading.latest = len(batch)
                reading.given += reading.latest
                as_it_is = isinstance(batch, kept_forms) or not (reading.latest and isinstance(batch, Batch))
                for records in (batch,) if as_it_is else batch.as_lists(self.clock):  # type: ignore[attr-defined]
                    if records:
                        earlier = readings.hand_over(reading, len(records))
                        yield records
                        readings.resume(earlier)
                        reading.held = 0
                    del records
                    await self.pause()
                del batch
        except Exception as error:
            self.attach_call_site(error, node.node_state.origin, split.index)
            raise
        finally:
            await close_quietly(source)
            if updates.values:
                self.updates.append(updates)

    async def complete(self) -> None:
        """Closes what is still open and runs the completion callbacks."""
        for generator in list(self._generators.values()):
            await close_quietly(generator)
        self._generators.clear()
        for reading in self.readings.values():
            # They lead back to this task, and the cycle would keep records alive.
            reading.unused = reading.queued_after = None
        while self._callbacks:
            try:
                if inspect.isawaitable(outcome := self._callbacks.pop()()):
                    await outcome
            except Exception:
                log.exception("a completion callback failed")


def _stack_is_deep() -> bool:
    try:
        sys._getframe(_DEEP_STACK)
    except ValueError:
        return False
    return True

"""What a running task knows about itself, and how it opens a node."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from aiordd.core.batches import Batches, detached
from aiordd.core.errors import Origin, blame, log
from aiordd.core.lifetimes import close_quietly
from aiordd.core.pacing import Pacer, Ticker
from aiordd.core.pairs import without_columns
from aiordd.core.sharing import SharedRows, own_copy
from aiordd.core.stalls import Stalls

if TYPE_CHECKING:
    from aiordd.core.dependency import ShuffleDependency
    from aiordd.core.node import Node, Partition
    from aiordd.core.skipping import ErrorPolicy
    from aiordd.shipping.resource import Resources
    from aiordd.storage.workspace import Workspace

T = TypeVar("T")
G = TypeVar("G")

_DEEP_STACK = 200
_ROWS_AT_ONCE = 1024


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


@dataclass(slots=True)
class Tally:
    """What was added to accumulators during one reading of one partition of a node."""

    node_id: int
    index: int
    whole: bool = False
    # Keyed by accumulator and by step, since fused steps share a reading.
    values: dict[tuple[int, int], Any] = field(default_factory=dict)


current_task: ContextVar[TaskContext | None] = ContextVar("aiordd_task", default=None)
current_tally: ContextVar[Tally | None] = ContextVar("aiordd_tally", default=None)


class TaskContext:
    """One attempt at one partition: `task` in a node, and `TaskContext.get()` in any function.

    It has `stage_id`, `partition_id`, `attempt` (from 0), `input_file` and `metrics`.
    """

    in_worker = False
    workspace: Workspace  # Only in workers.
    stalls: Stalls

    def __init__(self, stage_id: int, partition_id: int, attempt: int, pacer: Pacer, resources: Resources):
        self.stage_id = stage_id
        self.partition_id = partition_id
        self.attempt = attempt
        self.input_file: InputFile | None = None
        self.metrics = Metrics()
        self.pacer = pacer
        self.clock: Pacer | Ticker = pacer
        self.resources = resources
        self.tallies: list[Tally] = []
        # Entered around plain user code, which a worker must be able to interrupt.
        self.user_code: AbstractContextManager[None] = nullcontext()
        self._callbacks: list[Callable[..., object]] = []
        self._generators: dict[int, object] = {}

    @staticmethod
    def get() -> TaskContext | None:
        """The running task, or None outside one."""
        return current_task.get()

    def on_complete(self, callback: Callable[[], object]) -> None:
        """Calls `callback`, plain or async, when the task succeeds, fails or is cancelled; last first."""
        self._callbacks.append(callback)

    async def pause(self) -> None:
        """Lets other work run if this task's time slice is over. Call it between pieces of long work."""
        if self.pacer.due:
            await self.pacer.pause()

    def in_slices(self, rows: Iterable[T]) -> Iterator[list[T]]:
        """For rows that are made as they are read, and may be large. A time slice bounds each batch."""
        batch, clock = [], self.clock
        for row in rows:
            batch.append(row)
            if clock.due or len(batch) >= _ROWS_AT_ONCE:
                clock.due = False
                yield batch
                batch = []
        if batch:
            yield batch

    async def skip(self, policy: ErrorPolicy, record: object, error: Exception) -> None:
        """Applies `on_error` to a failed record: returns if it may be dropped, and raises if not."""
        raise NotImplementedError

    def read_shuffle(self, dependency: ShuffleDependency, index: int) -> Batches[tuple[Any, Any]]:
        raise TypeError('a node that reads a shuffle runs in a worker; remove its on = "loop"')

    def blame(self, error: BaseException, origin: Origin, index: int) -> None:
        blame(error, origin, index, self.input_file.path if self.input_file else None)

    def locate(self, node: Node[T], split: Partition) -> Batches[T]:
        """The batches of a partition, from wherever they are: here, a cache or another process."""
        raise NotImplementedError

    def open(self, node: Node[T], split: Partition, *, takes_columns: bool = False) -> Batches[T]:
        batches = self._supervise(node, split, takes_columns)
        return self.own(detached(batches) if _stack_is_deep() else batches)

    def own(self, generator: G) -> G:
        """Closes `generator` when the task ends, in case its reader does not."""
        self._generators[id(generator)] = generator
        return generator

    async def _supervise(self, node: Node[T], split: Partition, takes_columns: bool) -> Batches[T]:
        tally = Tally(node.ledger.id, split.index)
        source = self.locate(node, split)
        try:
            while True:
                token = current_tally.set(tally)
                try:
                    batch = await anext(source, None)
                finally:
                    current_tally.reset(token)
                if batch is None:
                    tally.whole = node.reads_all
                    return
                if type(batch) is SharedRows and not takes_columns:
                    for copies in self.in_slices(map(own_copy, batch)):
                        yield copies
                        await self.pause()
                elif batch:
                    yield batch if takes_columns else without_columns(batch)
                del batch
                await self.pause()
        except Exception as error:
            self.blame(error, node.ledger.origin, split.index)
            raise
        finally:
            await close_quietly(source)
            if tally.values:
                self.tallies.append(tally)

    async def complete(self) -> None:
        """Closes what is still open and runs the completion callbacks."""
        for generator in list(self._generators.values()):
            await close_quietly(generator)
        self._generators.clear()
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

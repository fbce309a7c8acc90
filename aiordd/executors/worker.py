"""The task runner. It is the same in a process, on a cluster and inline; only `send` and the store differ."""

import asyncio
import contextvars
import importlib
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import aclosing, suppress
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from aiordd.compiler.effects import node_may_edit
from aiordd.core.batches.stalls import Stalls
from aiordd.core.batches.streams import Batches
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.errors import CallSite, GivenBackError, ShippingError, as_failure
from aiordd.core.lifetimes import Once, stop
from aiordd.core.node import Node
from aiordd.core.node_state import NodeState, Partition
from aiordd.core.pacing import SLICE, Pacer, Ticker
from aiordd.core.skipping import ErrorPolicy
from aiordd.core.task import TaskContext, counts_of, current_task
from aiordd.executors import wire
from aiordd.executors.base import Message
from aiordd.nodes.io.cache import CachedBlocks
from aiordd.shipping import module_state
from aiordd.shipping.exceptions import pack_error
from aiordd.shipping.module_state import ModuleState
from aiordd.shipping.pickling import dumps
from aiordd.shipping.resource import Resources
from aiordd.shipping.serialized_node import Unpacking, unpack, unpacking
from aiordd.shuffle.reader import read_shuffle
from aiordd.storage.blocks import Block, BlockStore
from aiordd.storage.codec import Framer
from aiordd.storage.memory import MemoryPool
from aiordd.storage.workspace import STREAMED, Workspace, unpack_cuts

# How a node of a task arrives: pickled, pickled in a block, as cached blocks, or as a stream from the loop.
PICKLED, IN_BLOCK, CACHED, ON_LOOP = range(4)
# The flags are 64-bit slots that a worker's process shares with its parent: the stream whose plain code is
# running (0 for none), whether it is ready, and then streams to stop.
FLAG_BYTES = 4096
RUNNING, READY = range(2)
# Ignored by default, so it cannot kill a worker that is still starting.
STOP_SIGNAL = signal.SIGURG

_PROGRESS_SECONDS = 0.2
_LONGEST_WAIT = 0.05

Turn = asyncio.Task[bool]

# From Python 3.14 on, the current task belongs to the thread, so another loop cannot start one beside it.
_swap_task = getattr(asyncio.tasks, "_swap_current_task", lambda loop, task: None)


def stop_slot(stream_id: int) -> int:
    return 2 + stream_id % (FLAG_BYTES // 8 - 2)


class TaskDescription(NamedTuple):
    """A request to compute one partition of the last of `nodes`."""

    stage_id: int
    partition_id: int
    attempt: int
    split_index: int
    output_name: str
    # Parents first: an id, how it arrives, and what goes with that.
    nodes: list[Any]
    # A pickled dict of the partitions that say more than their index.
    splits: bytes
    # For each shuffle or cached partition: its id, the index, one of its segments, and the blocks.
    inputs: list[Any]
    # For each large value: its id, its block, and whether it is a broadcast.
    broadcasts: list[Any]
    # Names the job's slot, or is 0. A task that is `early` waits for the one before it in that line.
    line: int
    early: bool
    # The frames of the run that this one repeats; see `Framer`.
    cuts: bytes
    # Both pickled, and may be empty. A large `ModuleState` is given by the id of its block.
    module_state: bytes | int
    decimal_context: bytes
    fused: list[int]
    optimize: bool
    unplaced: bool


class TaskReport(NamedTuple):
    """What a worker says about a task, now and then and at its end."""

    # The fields of its `Metrics`.
    counts: Sequence[int]
    # At the end, any accumulator updates, pickled.
    updates: bytes | None
    # From `Readings.positions` and `Workspace.blocks_read`.
    positions: Sequence[Any]
    blocks_read: Sequence[float]
    # At the end, the time since it began, which may be well after it was sent.
    seconds: float | None


class _OnLoop(Node[Any]):
    """Takes the place of a node that runs in the driver."""

    window = 1

    def compute_batches(self, split: Partition, task: Any) -> Batches[Any]:
        request = wire.Read(task.stream.id, self.node_state.id, split.index)
        batches: Batches[Any] = task.ask(request, self.window)
        return batches


class _UserCode:
    """Shows the driver whose code is running, and hides this loop so that the code can run its own."""

    __slots__ = ("_flags", "_loop", "_stream_id", "_task", "module_state")

    def __init__(self, flags: MutableSequence[int], stream_id: int) -> None:
        self._flags = flags
        self._stream_id = stream_id
        self._loop = asyncio.get_running_loop()
        self.module_state: ModuleState = {}

    def __enter__(self) -> None:
        if self.module_state:
            module_state.apply(self.module_state)
        self._task = _swap_task(self._loop, None)
        asyncio._set_running_loop(None)
        self._flags[RUNNING] = self._stream_id

    def __exit__(self, *exc_info: object) -> None:
        self._flags[RUNNING] = 0
        asyncio._set_running_loop(self._loop)
        _swap_task(self._loop, self._task)
        self._task = None  # Its context leads back here, and the cycle would keep the job's values alive.


class WorkerTask(TaskContext):
    """The `TaskContext` of an attempt in a worker. It reaches the driver only through `ask`."""

    user_code: _UserCode

    def __init__(self, worker: "Worker", stream: wire.Outgoing, description: TaskDescription) -> None:
        super().__init__(*description[:3], worker.pacer, worker.resources)
        self.stream = stream
        self.interrupted = False
        self._began, self._is_whole_task = perf_counter(), bool(description.line)
        self.clock = worker.ticker
        self.user_code = _UserCode(worker.flags, stream.id)
        self.splits: dict[tuple[int, int], Partition] = {}
        self._worker = worker
        self.fused, self.optimize = description.fused, description.optimize
        self.unplaced = description.unplaced
        self.memory = worker.memory_pool.size
        inputs = {(source, segment): blocks for source, _, segment, blocks in description.inputs}
        segments: dict[tuple[int, int], list[int]] = {}
        for source, index, segment, _ in description.inputs:
            segments.setdefault((source, index), []).append(segment)
        name, cuts = description.output_name, unpack_cuts(description.cuts)
        self.workspace = Workspace(
            worker.store, worker.memory_pool, self.metrics, name, inputs, segments, cuts
        )
        self.stalls = Stalls(self.workspace.spill_file, lambda: stream.is_wanted)
        self.on_complete(self.workspace.close)

    def adopt(self, state: ModuleState) -> None:
        self.user_code.module_state = state
        module_state.apply(state)

    async def pause(self) -> None:
        await super().pause()
        if state := self.user_code.module_state:  # For async functions, which run outside `user_code`.
            module_state.apply(state)

    def locate(self, node: Node[Any], split: Partition) -> Batches[Any]:
        return node.compute_batches(self.splits.get((node.node_state.id, split.index), split), self)

    def read_shuffle(self, dependency: ShuffleDependency, index: int) -> Batches[Any]:
        return read_shuffle(dependency, index, self)

    async def ask(self, request: wire.Read | wire.Skip, window: int) -> Batches[Any]:
        stream = wire.Incoming(self._worker, wire.tagged(request), window)
        async with aclosing(stream.batches(self)) as batches:
            async for batch in batches:
                yield batch

    async def skip(self, policy: ErrorPolicy, record: object, error: Exception) -> None:
        if policy.raises:
            raise error
        try:
            packed = dumps(record)
        except ShippingError:
            packed = dumps(repr(record))
        request = wire.Skip(self.stream.id, policy.id, packed, pack_error(error))
        async with aclosing(self.ask(request, 1)) as answer:
            await anext(answer, None)

    def show_progress_later(self) -> None:
        self.progress_timer = asyncio.get_running_loop().call_later(_PROGRESS_SECONDS, self._show_progress)

    def _show_progress(self) -> None:
        self._worker.send(wire.Progress(self.stream.id, self.report(final=False)))
        self.show_progress_later()

    def report(self, *, final: bool) -> TaskReport:
        counts = counts_of(self.metrics)
        if not final:
            return TaskReport(counts, None, self.readings.positions(), self.workspace.blocks_read(), None)
        # The driver may still be using the last node's records, unless they were all that the task is for.
        last = () if self._is_whole_task else self.readings.positions()[:1]
        updates = dumps(self.updates) if self.updates else None
        return TaskReport(counts, updates, last, (1, 1), perf_counter() - self._began)


class Worker(wire.Peer):
    """Owns one task for each stream that the driver opens, and the memory and resources that they share."""

    def __init__(
        self, send: Callable[[Message], None], store: BlockStore, memory: int, flags: MutableSequence[int]
    ) -> None:
        super().__init__(send)
        self.store = store
        self.flags = flags
        # The rest is for frames in flight, and for what the allocator keeps.
        self.memory_pool = MemoryPool(memory * 3 // 4)
        self.pacer = Pacer()
        self.ticker = Ticker()
        self.resources = Resources()
        self._broadcasts: dict[int, Any] = {}
        self._loading: dict[int, Once[None]] = {}
        self._tasks: dict[int, WorkerTask] = {}
        self._last_in_line: WeakValueDictionary[int, Turn] = WeakValueDictionary()

    def serve(self, stream: wire.Outgoing, request: Any) -> None:
        description = TaskDescription(*request)
        ahead = self._last_in_line.get(description.line) if description.early else None
        task = stream.start(self._run_after(ahead, stream, description), contextvars.Context())
        if description.line:
            self._last_in_line[description.line] = task

    def on_other(self, message: Message) -> None:
        match message:
            case wire.Forget(resource_id) if resource_id < 0:
                self.resources.release(resource_id)
            case wire.Forget(broadcast_id):
                self._broadcasts.pop(broadcast_id, None)
                self._loading.pop(broadcast_id, None)
            case wire.State(stream, pickled) if stream in self._tasks:
                self._tasks[stream].user_code.module_state = pickle.loads(pickled)
            case wire.Configure(path, folder, log_levels):
                sys.path[:] = path
                importlib.invalidate_caches()
                if folder is not None:
                    with suppress(OSError):
                        os.chdir(folder)
                for name, level in log_levels.items():
                    logging.getLogger(name).setLevel(level)

    async def close(self) -> None:
        streams = list(self.outgoing.values())
        for stream in streams:
            stream.closed = True
        await stop(*(stream.task for stream in streams if stream.task))
        await self.resources.close()
        self.ticker.close()

    async def _run_after(
        self, ahead: Turn | None, stream: wire.Outgoing, description: TaskDescription
    ) -> bool:
        """Says whether the task succeeded. It is given back if the one ahead is slow, or fails."""
        if ahead is not None and not ahead.done():
            await asyncio.wait([ahead], timeout=_LONGEST_WAIT)
        if ahead is not None and not (ahead.done() and not ahead.cancelled() and ahead.result()):
            stream.error = pack_error(GivenBackError())
            return False
        del ahead
        await self._run(stream, description)
        # Now, since the next task may begin in this turn of the loop, and hold it for long.
        assert stream.task is not None
        stream.task.remove_done_callback(stream.end)
        stream.end()
        return stream.error is None

    async def _run(self, stream: wire.Outgoing, description: TaskDescription) -> None:
        task = self._tasks[stream.id] = WorkerTask(self, stream, description)
        current_task.set(task)
        task.show_progress_later()
        try:
            with self.ticker.ticking():
                try:
                    root = await self._load(task, description)
                    if not description.early:  # Or a line of them would add up to one long slice.
                        self.pacer.restart()
                    # The driver must be able to read each frame within a slice.
                    framer = Framer(seconds=SLICE / 2, cuts=task.workspace.earlier_cuts.get(STREAMED, ()))
                    batches = task.open(root, Partition(description.split_index))
                    await stream.send_all(batches, task, framer, may_hold=bool(description.line))
                finally:
                    try:
                        await task.complete()
                    except asyncio.CancelledError:  # It was ending already, and callbacks may be left.
                        await task.complete()
                        raise
                    stream.report = task.report(final=True)
            stream.error = None
        except BaseException as error:
            if not (isinstance(error, asyncio.CancelledError) and (stream.closed or task.interrupted)):
                stream.error = pack_error(as_failure(error))
        finally:
            task.progress_timer.cancel()
            del self._tasks[stream.id]

    async def _read_block(self, block: Any) -> bytes:
        async with aclosing(self.store.read_all([(Block(*block), 0)])) as frames:
            return b"".join([frame async for frame in frames if frame is not None])

    async def _load(self, task: WorkerTask, description: TaskDescription) -> Node[Any]:
        found = Unpacking(values=self._broadcasts)
        unpacking.set(found)
        blocks = {}
        for broadcast_id, block, is_broadcast in description.broadcasts:
            blocks[broadcast_id] = block
            if is_broadcast and broadcast_id not in self._broadcasts:

                async def load(broadcast_id: int = broadcast_id) -> None:
                    self._broadcasts[broadcast_id] = unpack(await self._read_block(blocks[broadcast_id]))

                await self._loading.setdefault(broadcast_id, Once()).run(load)
        if state := description.module_state:
            task.adopt(self._broadcasts[state] if isinstance(state, int) else pickle.loads(state))
        if description.decimal_context:
            import decimal

            decimal.setcontext(pickle.loads(description.decimal_context))
        node: Node[Any]
        for found.node_id, arrival, payload in description.nodes:
            assert found.node_id is not None
            if arrival in (PICKLED, IN_BLOCK):
                node = unpack(payload if arrival == PICKLED else await self._read_block(blocks[payload]))
            else:
                node = object.__new__(CachedBlocks if arrival == CACHED else _OnLoop)
                origin, window = payload
                vars(node).update(node_state=NodeState(found.node_id, CallSite(*origin)), window=window)
            found.nodes[found.node_id] = node
        found.node_id = None
        task.may_edit = any(node_may_edit(it) for it in found.nodes.values() if not isinstance(it, _OnLoop))
        task.splits = unpack(description.splits) if description.splits else {}
        for resource in found.resources:
            await self.resources.enter(resource)
        return node

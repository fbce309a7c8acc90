"""One attempt at one task, seen from the driver.

Every attempt starts here, on the loop, by opening its last node. A node that belongs in a worker is opened
as a stream from the attempt's worker, which in turn opens the loop's nodes as streams from here. So the
segments of a partition stay on one worker, and succeed or fail together.
"""

import asyncio
import contextvars
import pickle
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import compress
from operator import add
from typing import Any

from aiordd.compiler.effects import node_may_edit
from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import traits
from aiordd.core.errors import _CALL_SITE, AiorddError, as_failure, attach_call_site
from aiordd.core.lifetimes import stop
from aiordd.core.lineage import parents_first, partitions_of
from aiordd.core.node import Node
from aiordd.core.node_state import Partition, new_id
from aiordd.core.pacing import SLICE
from aiordd.core.readings import Position
from aiordd.core.skipping import ErrorPolicy, policies
from aiordd.core.task import (
    AccumulatorUpdates,
    Metrics,
    TaskContext,
    counts_of,
    current_task,
    current_updates,
)
from aiordd.driver.connection import Connection
from aiordd.driver.scope import ActionScope
from aiordd.driver.tasks.only_file import only_file
from aiordd.driver.tasks.task_progress import task_progress
from aiordd.driver.tasks.task_spec import PartitionId, TaskSpec
from aiordd.executors import wire, worker
from aiordd.scheduler.graph import Stage, Task, TaskAttempt
from aiordd.shipping.exceptions import pack_error, unpack_error
from aiordd.shipping.pickling import dumps
from aiordd.shipping.serialized_node import BroadcastBlock, SerializedNode, serialize_node
from aiordd.storage.blocks import Block
from aiordd.storage.codec import Framer

# Frames that a stream may send ahead of its reader, unless making them costs calls.
_WINDOW = 8
# A stopped attempt waits a second for its worker to confirm it, but never behind another job's long call.
_LOOK_SECONDS = 0.025
_CONFIRM_LOOKS = 40


class AttemptContext(TaskContext):
    """The `TaskContext` of an attempt in the driver. It owns the tasks that serve its worker's requests."""

    def __init__(self, attempt: TaskAttempt, scope: ActionScope) -> None:
        env, task = scope.env, attempt.task
        super().__init__(task.stage.id, task.index, attempt.number, env.pacer, env.resources)
        assert isinstance(attempt.requirements, TaskSpec)
        self.spec = spec = attempt.requirements
        self.output_name = str(new_id())
        self.connection: Connection = env.connections[attempt.worker.id]
        self.streams: list[wire.Incoming] = []
        self.skipped: list[ErrorPolicy] = []
        self.may_edit = any(node_may_edit(node) for node in spec.nodes.values() if node.on != "workers")
        self._line = abs(attempt.job.stage.id) if spec.may_wait else 0
        self.takes_turns, self.early = not spec.width, attempt.early
        self._env = env
        self._skips = scope.skips
        self._surroundings = scope.surroundings
        self.stalls = scope.stalls
        self.cuts: bytes = task.lost.cuts if task.lost else b""
        self._state: SerializedNode | None = None
        self._serving: set[asyncio.Task[None]] = set()
        self._last_reports: list[worker.TaskReport] = []
        self._failure: BaseException | None = None
        self._passed_on: BaseException | None = None
        self._main: asyncio.Task[Any] | None = None
        self._context = contextvars.Context()
        # The blocks as they are now. One that is replaced later must not be taken for its successor.
        self._inputs: dict[PartitionId, list[tuple[int, int, int, list[Block]]]] = {}
        for partition, stages in spec.shuffles.items():
            self._inputs[partition] = [
                (shuffle_id, partition[1], n, _blocks_for(stage, n))
                for shuffle_id, (stage, segments) in stages.items()
                for n in segments
            ]
        for partition, cached in spec.cached.items():
            self._inputs[partition] = [
                (*partition, partition[1], [cached.output.block] if cached.output.filled[0] else [])
            ]

    async def execute(self, accept: Callable[[Sequence[Any]], Awaitable[None]]) -> None:
        current_task.set(self)
        current_updates.set(None)
        self._context = contextvars.copy_context()
        self._main = asyncio.current_task()
        try:
            async with aclosing(self.open(self.spec.stage.root, Partition(self.partition_id))) as batches:
                async for batch in batches:
                    await accept(batch)
        except wire.InputFailedError:
            if self._passed_on is None:
                raise
        except asyncio.CancelledError:
            if self._failure is None:
                raise
        finally:
            self._main = None
            try:
                await self._wind_down()
            except asyncio.CancelledError:  # It was ending already, and what is left must still be done.
                await self._wind_down()
                raise
            self._last_reports = self._reports()
        failure = self._passed_on if self._failure is None else self._failure
        self._failure = self._passed_on = None
        if failure is not None:
            raise failure

    @property
    def ends_in_worker(self) -> bool:
        root = self.spec.stage.root
        return root.on == "workers" or (root.node_state.id, self.partition_id) in self.spec.cached

    def fail(self, error: BaseException) -> BaseException:
        """Ends the whole attempt with `error`, which no segment in between can then swallow or copy."""
        if self._failure is None and self._main is not None:
            self._failure = error
            self._main.cancel()
        return asyncio.CancelledError()

    async def _wind_down(self) -> None:
        for stream in self.streams:
            stream.close()
        await stop(*self._serving)
        await self.complete()
        for _ in range(_CONFIRM_LOOKS):
            if not (unconfirmed := [stream.ended for stream in self.streams if not stream.ended.done()]):
                return
            _, unconfirmed_still = await asyncio.wait(unconfirmed, timeout=_LOOK_SECONDS)
            if unconfirmed_still and self.connection.link.busy_elsewhere([s.id for s in self.streams]):
                return

    def uncount_skips(self) -> None:
        """The attempt that replaces this one will meet the same records."""
        self._skips.counts.subtract(self.skipped)

    def close(self, *, failed: bool) -> None:
        """Lets go of the lineage, and of any block that an attempt which `failed` may have left."""
        del self.spec, self._context
        if failed:
            remove = partial(self._env.executor.remove, self.connection.link.store, [self.output_name])
            for stream in self.streams[:1]:
                stream.ended.add_done_callback(lambda _: remove())

    def source_of(self, block_name: str) -> Task | None:
        """The task whose current block has this name."""
        stages = [stage for stages in self.spec.shuffles.values() for stage, _ in stages.values()]
        tasks = [*self.spec.cached.values(), *(task for stage in stages for task in stage.tasks.values())]
        return next((task for task in tasks if task.output and task.output.block.name == block_name), None)

    def all_metrics(self) -> Metrics:
        counts: Any = counts_of(self.metrics)
        for report in self._reports():
            counts = map(add, counts, report.counts)
        return Metrics(*counts)

    def all_updates(self) -> list[AccumulatorUpdates]:
        updates = self.updates.copy()
        for report in self._reports():
            if report.updates:
                updates += pickle.loads(report.updates)
        return updates

    def progress(self) -> float:
        return task_progress(self.spec, self.readings.positions(), self._reports())

    def positions(self) -> list[tuple[PartitionId, Position]]:
        """Here, and as the worker last reported them."""
        reported = (it for report in self._reports() for it in report.positions)
        return [*self.readings.positions(), *((tuple(at), Position(*fields)) for at, fields in reported)]

    def seconds_in_worker(self) -> float | None:
        """For a task that runs wholly there: its time, without any wait behind other tasks."""
        reports = self._reports() if self.spec.may_wait else ()
        return reports[0].seconds if len(reports) == 1 else None

    def only_file(self) -> str | None:
        return only_file(self.spec.stage.root, self.partition_id)

    def name_only_file(self, error: BaseException) -> None:
        match vars(error).get(_CALL_SITE):
            case origin, partition, None:
                vars(error)[_CALL_SITE] = origin, partition, self.only_file()

    def _reports(self) -> list[worker.TaskReport]:
        return self._last_reports or [worker.TaskReport._make(it.report) for it in self.streams if it.report]

    def locate(self, node: Node[Any], split: Partition) -> Batches[Any]:
        partition = (node.node_state.id, split.index)
        if partition not in self.spec.reads:
            raise AiorddError(
                f"a node read partition {split.index} of a parent, but its dependencies do not say so"
            )
        if node.on == "workers" or partition in self.spec.cached:
            return self._from_worker(partition)
        return node.compute_batches(partitions_of(node)[split.index], self)

    async def skip(self, policy: ErrorPolicy, record: object, error: Exception) -> None:
        if policy.raises:
            raise error
        self.skipped.append(policy)
        await self._skips.allow(policy, record, error)
        self.metrics.skipped += 1

    async def _from_worker(self, partition: PartitionId) -> Batches[Any]:
        stream = self.connection.open(self, await self._description(partition), _WINDOW)
        self.streams.append(stream)
        async with aclosing(stream.batches(self)) as batches:
            async for batch in batches:
                yield batch

    async def _description(self, last: PartitionId) -> worker.TaskDescription:
        """Describes the part of the task from `last` back to blocks, sources and the loop."""
        spec = self.spec
        parents: dict[int, dict[int, Node[Any]]] = {}
        stand_ins: dict[int, int] = {}
        splits = {}
        inputs: list[Any] = []
        pending, seen = [last], {last}
        while pending:
            node_id, index = partition = pending.pop()
            node = spec.nodes[node_id]
            read = parents.setdefault(node_id, {})
            if partition not in spec.cached and node.on == "loop":
                stand_ins[node_id] = worker.ON_LOOP
                continue
            inputs += self._inputs.get(partition, ())
            if partition in spec.cached:
                stand_ins[node_id] = worker.CACHED
                continue
            if (
                node.node_state.partitions
                and type(split := node.node_state.partitions[index]) is not Partition
            ):
                splits[partition] = split
            read.update((parent_id, spec.nodes[parent_id]) for parent_id, _ in spec.reads[partition])
            pending += set(spec.reads[partition]) - seen
            seen.update(spec.reads[partition])

        root = spec.nodes[last[0]]
        nodes: list[Any] = []
        broadcasts: dict[BroadcastBlock, bool] = {}
        for node in parents_first(root, lambda child: parents[child.node_state.id].values()):
            node_state = node.node_state
            if node_state.id in stand_ins:
                window = 1 if node.indeterminate else _WINDOW
                nodes.append([node_state.id, stand_ins[node_state.id], [node_state.origin, window]])
                continue
            await self._env.executor.admit(node, self.connection.link)
            serialized = serialize_node(node)
            broadcasts.update(dict.fromkeys(serialized.broadcasts, True))
            if (broadcast := serialized.as_broadcast) is None:
                nodes.append([node_state.id, worker.PICKLED, serialized.data])
            else:
                nodes.append([node_state.id, worker.IN_BLOCK, broadcast.id])
                broadcasts[broadcast] = False
        packed = SerializedNode.of(splits, root.node_state.origin) if splits else SerializedNode(b"", [])
        broadcasts.update(dict.fromkeys(packed.broadcasts, True))
        self._state = state = self._surroundings.module_state()
        if state.as_broadcast is not None:
            broadcasts[state.as_broadcast] = True
        placed = [
            [broadcast.id, await self._env.broadcasts.place(broadcast), shared]
            for broadcast, shared in broadcasts.items()
        ]
        is_last = root is spec.stage.root
        return worker.TaskDescription(
            stage_id=self.stage_id,
            partition_id=self.partition_id,
            attempt=self.attempt,
            split_index=last[1],
            output_name=self.output_name,
            nodes=nodes,
            splits=packed.data,
            inputs=inputs,
            broadcasts=placed,
            line=self._line if is_last else 0,
            early=self.early,
            cuts=self.cuts if is_last else b"",
            module_state=state.as_broadcast.id if state.as_broadcast else state.data,
            decimal_context=self._surroundings.decimal_context,
            fused=list(spec.fused.intersection(parents)),
            optimize=self._env.settings.optimize,
            unplaced=bool(spec.stage.unplaced),
        )

    def _frame(self, records: Sequence[Any]) -> bytes:
        """Records may be of a class that the worker has not been told about."""
        frame = dumps(records)
        if (state := self._surroundings.module_state()) is not self._state:
            self._state = state
            for stream in self.streams:
                self.connection.send(wire.State(stream.id, state.data))
        return frame

    def serve(self, stream: wire.Outgoing, request: wire.Read | wire.Skip) -> None:
        if self._main is None:
            stream.end()
            return
        task = stream.start(self._answer(stream, request), self._context.copy())
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _answer(self, stream: wire.Outgoing, request: wire.Read | wire.Skip) -> None:
        try:
            if isinstance(request, wire.Read):
                batches = self.open(self.spec.nodes[request.node_id], Partition(request.split_index))
                await stream.send_all(batches, self, Framer(self._frame, SLICE / 2))
            else:
                policy, error = policies[request.policy_id], unpack_error(request.error)
                assert isinstance(error, Exception)
                attach_call_site(error, policy.origin, self.partition_id, None)  # The worker may be ahead.
                try:
                    await self.skip(policy, pickle.loads(request.record), error)
                except Exception as refusal:
                    attach_call_site(refusal, policy.origin, self.partition_id, None)
                    raise
            stream.error = None
        except BaseException as error:
            nodes = self.spec.nodes.values() if self._main and isinstance(error, Exception) else ()
            if any(traits(node).drains for node in nodes):
                # The failure follows the records before it, which a live source cannot give again.
                self._passed_on = error if self._passed_on is None else self._passed_on
                stream.error = pack_error(wire.InputFailedError("an earlier step has failed"))
            elif not (isinstance(error, asyncio.CancelledError) and (stream.closed or self._main is None)):
                self.fail(as_failure(error))


def _blocks_for(stage: Stage, segment: int) -> list[Block]:
    if stage.barrier.output is None:
        outputs = [stage.tasks[index].output for index in range(stage.size)]
        stage.barrier.output = (
            [output.block for output in outputs],
            b"".join(output.filled for output in outputs),
        )
    blocks, filled = stage.barrier.output
    return list(compress(blocks, filled[segment :: len(filled) // len(blocks)])) if blocks else []

"""One run of one task, seen from the service.

Every run starts here, on the loop, by opening its last node. A node that belongs in a worker is opened
as a stream from the run's worker, which in turn opens the loop's nodes as streams from here. So the
segments of a partition stay on one worker, and succeed or fail together.
"""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import pickle
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

from aiordd.core.batches import Batches
from aiordd.core.errors import AiorddError, as_failure
from aiordd.core.lifetimes import stop
from aiordd.core.lineage import parents_first, partitions_of
from aiordd.core.node import Node, Partition, new_id
from aiordd.core.pacing import SLICE
from aiordd.core.skipping import ErrorPolicy, policies
from aiordd.core.task import Metrics, Tally, TaskContext, current_tally, current_task
from aiordd.executors import wire, worker
from aiordd.scheduler.connection import Connection
from aiordd.scheduler.graph import Run, Stage, Task
from aiordd.scheduler.stages import Piece, Recipe
from aiordd.shipping.exceptions import unpack_error
from aiordd.shipping.parcel import Blob, Parcel, pack_node
from aiordd.shipping.pickling import dumps
from aiordd.storage.blocks import Block
from aiordd.storage.codec import Framer

if TYPE_CHECKING:
    from aiordd.scheduler.action import Action
    from aiordd.scheduler.runner import Runner

# Frames that a stream may send ahead of its reader, unless making them costs calls.
_WINDOW = 8
# A stopped run waits a second for its worker to confirm it, but never behind another job's long call.
_LOOK_SECONDS = 0.025
_CONFIRM_LOOKS = 40
_COUNTERS = [field.name for field in dataclasses.fields(Metrics)]


class Attempt(TaskContext):
    def __init__(self, runner: Runner, run: Run, action: Action) -> None:
        super().__init__(run.task.stage.id, run.task.index, run.attempt, runner.pacer, runner.resources)
        assert isinstance(run.plan, Recipe)
        self.recipe = recipe = run.plan
        self.output_name = str(new_id())
        self.connection: Connection = runner.connections[run.worker.id]
        self.streams: list[wire.Incoming] = []
        self.skipped: list[ErrorPolicy] = []
        self._line = run.job.stage.id if recipe.may_wait else 0
        self._early = run.early
        self._runner = runner
        self._skips = action.skips
        self._surroundings = action.surroundings
        self.stalls = action.stalls
        self.cuts: bytes = run.task.lost.cuts if run.task.lost else b""
        self._state: Parcel | None = None
        self._serving: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._main: asyncio.Task[Any] | None = None
        self._context = contextvars.Context()
        # The blocks as they are now. One that is replaced later must not be taken for its successor.
        self._inputs: dict[Piece, list[tuple[int, int, list[Block]]]] = {}
        for piece, stages in recipe.shuffles.items():
            self._inputs[piece] = [
                (stage.id, n, _blocks_for(stage, n)) for stage, segments in stages for n in segments
            ]
        for piece, task in recipe.cached.items():
            self._inputs[piece] = [(*piece, [task.output.block] if task.output.filled[0] else [])]

    async def execute(self, accept: Callable[[Sequence[Any]], Awaitable[None]]) -> None:
        current_task.set(self)
        current_tally.set(None)
        self._context = contextvars.copy_context()
        self._main = asyncio.current_task()
        try:
            async with aclosing(self.open(self.recipe.root, Partition(self.partition_id))) as batches:
                async for batch in batches:
                    await accept(batch)
        except asyncio.CancelledError:
            if self._failure is None:
                raise
        finally:
            self._main = None
            await self._wind_down()
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    @property
    def ends_in_worker(self) -> bool:
        root = self.recipe.root
        return root.on == "workers" or (root.ledger.id, self.partition_id) in self.recipe.cached

    def fail(self, error: BaseException) -> BaseException:
        """Ends the whole run with `error`, which no segment in between can then swallow or copy."""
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
        """The run that replaces this one will meet the same records."""
        self._skips.counts.subtract(self.skipped)

    def dissolve(self, *, failed: bool) -> None:
        """Lets go of the lineage, and of any block that a run which `failed` may have left."""
        del self.recipe, self._context
        if failed:
            remove = partial(self._runner.executor.remove, self.connection.link.store, [self.output_name])
            for stream in self.streams[:1]:
                stream.ended.add_done_callback(lambda _: remove())

    def source_of(self, block_name: str) -> Task | None:
        """The task whose current block has this name."""
        stages = [stage for stages in self.recipe.shuffles.values() for stage, _ in stages]
        tasks = [*self.recipe.cached.values(), *(task for stage in stages for task in stage.tasks.values())]
        return next((task for task in tasks if task.output and task.output.block.name == block_name), None)

    def all_metrics(self) -> Metrics:
        own = [getattr(self.metrics, name) for name in _COUNTERS]
        return Metrics(*map(sum, zip(own, *(s.report[0] for s in self.streams if s.report), strict=True)))

    def all_tallies(self) -> list[Tally]:
        packed = [stream.report[1] for stream in self.streams if stream.report and stream.report[1]]
        return [*self.tallies, *(tally for data in packed for tally in pickle.loads(data))]

    def locate(self, node: Node[Any], split: Partition) -> Batches[Any]:
        piece = (node.ledger.id, split.index)
        if piece not in self.recipe.reads:
            raise AiorddError(
                f"a node read partition {split.index} of a parent, but its dependencies do not say so"
            )
        if node.on == "workers" or piece in self.recipe.cached:
            return self._from_worker(piece)
        return node.compute_batches(partitions_of(node)[split.index], self)

    async def skip(self, policy: ErrorPolicy, record: object, error: Exception) -> None:
        if policy.raises:
            raise error
        self.skipped.append(policy)
        await self._skips.allow(policy, record, error)
        self.metrics.skipped += 1

    async def _from_worker(self, piece: Piece) -> Batches[Any]:
        stream = self.connection.open(self, list(await self._assignment(piece)), _WINDOW)
        self.streams.append(stream)
        async with aclosing(stream.batches(self)) as batches:
            async for batch in batches:
                yield batch

    async def _assignment(self, last: Piece) -> worker.Assignment:
        """Describes the part of the recipe from `last` back to blocks, sources and the loop."""
        recipe = self.recipe
        parents: dict[int, dict[int, Node[Any]]] = {}
        stand_ins: dict[int, int] = {}
        splits = {}
        inputs: list[Any] = []
        pending, seen = [last], {last}
        while pending:
            node_id, index = piece = pending.pop()
            node = recipe.nodes[node_id]
            read = parents.setdefault(node_id, {})
            if piece not in recipe.cached and node.on == "loop":
                stand_ins[node_id] = worker.ON_LOOP
                continue
            inputs += self._inputs.get(piece, ())
            if piece in recipe.cached:
                stand_ins[node_id] = worker.CACHED
                continue
            if node.ledger.partitions and type(split := node.ledger.partitions[index]) is not Partition:
                splits[piece] = split
            read.update((parent_id, recipe.nodes[parent_id]) for parent_id, _ in recipe.reads[piece])
            pending += set(recipe.reads[piece]) - seen
            seen.update(recipe.reads[piece])

        root = recipe.nodes[last[0]]
        nodes: list[Any] = []
        blobs: dict[Blob, bool] = {}
        for node in parents_first(root, lambda child: parents[child.ledger.id].values()):
            ledger = node.ledger
            if ledger.id in stand_ins:
                window = 1 if node.indeterminate else _WINDOW
                nodes.append([ledger.id, stand_ins[ledger.id], [ledger.origin, window]])
                continue
            parcel = pack_node(node)
            blobs.update(dict.fromkeys(parcel.blobs, True))
            if (blob := parcel.as_blob) is None:
                nodes.append([ledger.id, worker.PICKLED, parcel.data])
            else:
                nodes.append([ledger.id, worker.IN_BLOB, blob.id])
                blobs[blob] = False
        packed = Parcel.of(splits, root.ledger.origin) if splits else Parcel(b"", [])
        blobs.update(dict.fromkeys(packed.blobs, True))
        self._state = state = self._surroundings.module_state()
        if state.as_blob is not None:
            blobs[state.as_blob] = True
        placed = [[blob.id, await self._runner.blobs.place(blob), shared] for blob, shared in blobs.items()]
        identity = (self.stage_id, self.partition_id, self.attempt, last[1], self.output_name)
        line, cuts = (self._line, self.cuts) if root is recipe.root else (0, b"")
        surroundings = state.as_blob.id if state.as_blob else state.data, self._surroundings.decimal_context
        return worker.Assignment(
            *identity, nodes, packed.data, inputs, placed, line, self._early, cuts, *surroundings
        )

    def _frame(self, records: Sequence[Any]) -> bytes:
        """Records may be of a class that the worker has not been told about."""
        frame = dumps(records)
        if (state := self._surroundings.module_state()) is not self._state:
            self._state = state
            for stream in self.streams:
                self.connection.send([wire.STATE, stream.id, state.data])
        return frame

    def serve(self, stream: wire.Outgoing, kind: int, *fields: Any) -> None:
        if self._main is None:
            stream.end()
            return
        task = stream.start(self._answer(stream, kind, *fields), self._context.copy())
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _answer(self, stream: wire.Outgoing, kind: int, *fields: Any) -> None:
        try:
            if kind == worker.READ:
                batches = self.open(self.recipe.nodes[fields[0]], Partition(fields[1]))
                await stream.send_all(batches, self, Framer(self._frame, SLICE / 2))
            else:
                error = unpack_error(fields[2])
                assert isinstance(error, Exception)
                self.blame(error, policies[fields[0]].origin, self.partition_id)
                await self.skip(policies[fields[0]], pickle.loads(fields[1]), error)
            stream.error = None
        except BaseException as error:
            if not (isinstance(error, asyncio.CancelledError) and (stream.closed or self._main is None)):
                self.fail(as_failure(error))


def _blocks_for(stage: Stage, segment: int) -> list[Block]:
    if stage.whole.output is None:
        outputs = [stage.tasks[index].output for index in range(stage.size)]
        stage.whole.output = (
            [output.block for output in outputs],
            b"".join(output.filled for output in outputs),
        )
    blocks, filled = stage.whole.output
    return list(compress(blocks, filled[segment :: len(filled) // len(blocks)])) if blocks else []

"""Plain narrow steps. A run of them is fused with whatever consumes it."""

import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from aiordd.compiler.effects import may_edit
from aiordd.compiler.fused_loop import FusedLoop, FusedStep, Sink
from aiordd.compiler.python_loop import StepKind
from aiordd.core.batches.arrays import Array, NeedsRowsError, has_union
from aiordd.core.batches.columns import items_of
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.builtin_node import scanned, traits
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.scan import Scan
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary

if TYPE_CHECKING:
    from aiordd.compiler.columns.steps import ColumnSteps


class Step(Unary[Any]):
    fuses = True
    takes_batches = False

    def __init__(
        self, parent: Node[Any], kind: StepKind, function: Callable[[Any], Any], keeps_keys: bool = False
    ) -> None:
        super().__init__(parent, keeps_keys=keeps_keys or keeps_its_keys(kind))
        self.surely_placed &= keeps_its_keys(kind)
        self.kind = kind
        self.function = function

    def fused(self, optimize: bool, fields: frozenset[str] | None = None) -> FusedStep:
        """`fields` are all that later steps read of a JSON value."""
        function = self.called()
        if function is json.loads and optimize:
            from aiordd.formats.json_lines import json_parser

            function = json_parser(fields)
        return FusedStep(self.kind, function, self.node_state.origin, may_edit(self.function))

    def called(self) -> Callable[[Any], Any]:
        return partial(_calling_on_a_batch, self.function) if self.takes_batches else self.function

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        return records_of(self.parent, split, task, self)


def _calling_on_a_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    return items_of(function(batch))


def keeps_its_keys(kind: StepKind) -> bool:
    return kind in ("filter", "map_values", "flat_map_values")


class Passing(list[Vector]):
    """A `ColumnSink` that only holds vectors for its reader, who empties it after each time slice."""

    def __init__(self, checked: Callable[[Array], Array] = lambda rows: rows) -> None:
        self._checked = checked

    async def take(self, rows: Array) -> None:
        self.append(Vector(self._checked(rows)))

    async def flush(self) -> None:
        pass


async def records_of(
    node: Node[Any], split: Partition, task: TaskContext, last: Step | None = None, counts: bool = False
) -> Batches[Any]:
    records: list[Any] = []
    vectors = Passing()
    sink = Sink("records", records, columns=vectors, counts=counts)
    async with aclosing(feed(node, split, task, sink, last)) as slices:
        async for _ in slices:
            batch = vectors.pop() if vectors else records.copy()
            records.clear()
            yield batch


def column_steps(steps: Sequence[Step], counts: bool) -> "ColumnSteps":
    from aiordd.compiler.columns.steps import ColumnSteps  # Late, for a quick start.

    return ColumnSteps([(step.kind, step.called()) for step in steps], {} if counts else None)


class _Run:
    """One task's run of steps: kernels as far as a batch allows, and from there the Python loop."""

    def __init__(self, steps: Sequence[Step], sink: Sink, task: TaskContext, index: int) -> None:
        self._steps, self._sink, self._task, self._index = steps, sink, task, index
        self._kernels: ColumnSteps | None = None
        # By the step at which they start.
        self.loops: dict[int, FusedLoop] = {}

    def kernels(self) -> "ColumnSteps":
        if self._kernels is None:
            with self._task.user_code:  # Which shows the module state that the functions would see.
                self._kernels = column_steps(self._steps, self._sink.counts)
        return self._kernels

    def scan(self) -> Scan:
        sink = self._sink
        scan = self.kernels().scan(sink.columns is not None and sink.kind != "records")
        # A reader of a few records should not wait for an import.
        return scan._replace(as_columns=False) if sink.limit else scan

    def loop(self, start: int) -> FusedLoop:
        if start not in self.loops:
            fields = (
                [it.fields if it.kind == "json" else None for it in self._kernels.steps]
                if self._kernels
                else [None] * len(self._steps)
            )
            steps = [
                step.fused(self._task.optimize, own)
                for step, own in zip(self._steps[start:], fields[start:], strict=True)
            ]
            self.loops[start] = FusedLoop(steps, self._sink, self._task, self._index)
        return self.loops[start]

    async def on_columns(self, batch: Vector) -> tuple[int, Sequence[Any]]:
        """How many steps the batch has been through, and its records unless the sink has taken them."""
        rows, task = batch.array, self._task
        if self._steps and has_union(rows.type):
            return 0, batch
        for position in range(len(self._steps)):
            kernels = self.kernels()
            with task.user_code:
                result = kernels.apply(position, rows)
            if result is None:
                return position, Vector(rows)
            task.metrics.records_processed += 0 if position else len(rows)
            if not len(rows := result):
                return position, ()
            await task.pause()
        if self._sink.columns is not None:
            with suppress(NeedsRowsError):
                await self._sink.columns.take(rows)
                return len(self._steps), ()
        return len(self._steps), Vector(rows)


async def feed(
    node: Node[Any], split: Partition, task: TaskContext, sink: Sink, last: Step | None = None
) -> AsyncGenerator[None, None]:
    """Pours a partition of `node` through `last` into `sink`, and yields after each time slice."""
    steps = [] if last is None else [last]
    while isinstance(node, Step) and node.node_state.id in task.fused:
        steps.append(node)
        node = node.parent
    run = _Run(steps[::-1], sink, task, split.index)
    if task.optimize and traits(node).takes_scans:
        node = scanned(node, run.scan())
    # A reader that may want only a few records gets them before much more is computed.
    lead = 1 if sink.kind == "records" else 0
    async with aclosing(task.open(node, split, any_form=True)) as batches:
        async for batch in batches:
            start = 0
            if isinstance(batch, Vector) and task.optimize:
                start, batch = await run.on_columns(batch)
            if not batch:
                yield
                continue
            if sink.columns is not None:
                await sink.columns.flush()
            loop = run.loop(start)
            for records in batch.as_lists() if isinstance(batch, Vector) else [batch]:
                while records:
                    part, records = (
                        (records[:lead], records[lead:]) if 0 < lead < len(records) else (records, ())
                    )
                    lead = lead * 8 if lead < 512 else 0
                    for _ in loop.slices(part):
                        yield
                        await task.pause()
                    if sink.limit and len(sink.state) >= sink.limit:
                        loop.finish()
                        return
            del batch, part  # So that the next batch is made in the same memory, which is still in the cache.
    for loop in run.loops.values():
        loop.finish()

"""A stable sort of any size. It sorts short runs and merges them, so that no step outlasts a slice."""

from collections.abc import AsyncIterator
from typing import Any

from aiordd.core.batches.pairs import RECORD_OVERHEAD, Pairs
from aiordd.core.batches.streams import Batches
from aiordd.core.dependency import KeyOrdering
from aiordd.core.partitioner import ordering_keys, refuse_nan
from aiordd.core.task import TaskContext
from aiordd.shuffle.runs import Rows, SpilledRun, few_enough, first, in_chunks, merge
from aiordd.storage.memory import MemoryReservation
from aiordd.storage.workspace import Workspace

_RUN_ROWS = 32768


async def sort(incoming: AsyncIterator[Pairs], ordering: KeyOrdering, task: TaskContext) -> Batches[Any]:
    descending = not ordering.ascending
    held: list[Rows] = []
    spilled: list[SpilledRun] = []
    rows: Rows = []
    file = None

    def end_run() -> None:
        with ordering_keys():
            held.append(sorted(rows, key=first, reverse=descending))
        rows.clear()

    with MemoryReservation(Workspace.of(task).memory_pool) as reservation:
        async for pairs in incoming:
            columns = [pairs.keys, pairs.values]
            if ordering.key is not None:
                with task.user_code:
                    columns.insert(0, [ordering.key(key) for key in pairs.keys])
            refuse_nan(columns[0])
            rows += zip(*columns, strict=True)
            if len(rows) >= _RUN_ROWS:
                end_run()
            if reservation.must_spill(pairs.size + len(pairs.keys) * RECORD_OVERHEAD):
                end_run()
                file = file or Workspace.of(task).spill_file()
                spilled.append(await SpilledRun(file).write(merge([*map(in_chunks, held)], descending), task))
                held.clear()
                reservation.spilled()
        end_run()
        spilled = await few_enough(spilled, task, descending)
        for merged in merge([*map(iter, spilled), *map(in_chunks, held)], descending):
            yield merged if ordering.key is None else [row[1:] for row in merged]

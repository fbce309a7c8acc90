"""A stable sort of any size. It sorts short runs and merges them, so that no step outlasts a slice."""

from collections.abc import AsyncIterator
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import KeyOrdering
from aiordd.core.partitioner import ordering_keys, refuse_nan
from aiordd.core.task import TaskContext
from aiordd.shuffle.pieces import Piece
from aiordd.shuffle.runs import Rows, SpilledRun, few_enough, first, merge, pieces_of
from aiordd.storage.memory import RECORD_OVERHEAD, Holding

_RUN_ROWS = 32768


async def sort(pieces: AsyncIterator[Piece], ordering: KeyOrdering, task: TaskContext) -> Batches[Any]:
    descending = not ordering.ascending
    held: list[Rows] = []
    spilled: list[SpilledRun] = []
    rows: Rows = []
    file = None

    def end_run() -> None:
        with ordering_keys():
            held.append(sorted(rows, key=first, reverse=descending))
        rows.clear()

    with Holding(task.workspace.budget) as holding:
        async for piece in pieces:
            columns = [piece.keys, piece.values]
            if ordering.key is not None:
                with task.user_code:
                    columns.insert(0, [ordering.key(key) for key in piece.keys])
            if ordering.key is not None or not piece.textual:
                refuse_nan(columns[0])
            rows += zip(*columns, strict=True)
            if len(rows) >= _RUN_ROWS:
                end_run()
            if holding.must_spill(piece.size + len(piece.keys) * RECORD_OVERHEAD):
                end_run()
                file = file or task.workspace.spill_file()
                spilled.append(await SpilledRun(file).write(merge([*map(pieces_of, held)], descending), task))
                held.clear()
                holding.spilled()
        end_run()
        spilled = await few_enough(spilled, task, descending)
        for merged in merge([*map(iter, spilled), *map(pieces_of, held)], descending):
            yield merged if ordering.key is None else [row[1:] for row in merged]

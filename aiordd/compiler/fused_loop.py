"""Runs a generated loop over batches, one time slice at a time, and explains its failures."""

import asyncio
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import length_hint
from types import FunctionType, TracebackType
from typing import Any, NamedTuple, NoReturn, Protocol

from aiordd.compiler.analysis import analyse
from aiordd.compiler.expressions import can_be_inlined
from aiordd.compiler.python_loop import LINES_PER_SLOT, Care, SinkKind, StepKind, build_loop
from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.refill import RefillGuard
from aiordd.core.batches.sharing import SharedRows, own_copy
from aiordd.core.errors import CallSite, as_failure
from aiordd.core.keys import count_keys, unusable_key
from aiordd.core.task import TaskContext

NOTHING: Any = object()

# Reading a function's source pays only in a task that is not tiny.
_INLINE_AFTER = 2000
_SETTLED = {int, str, bytes, float, list, tuple, dict, set, range, itertools.product}


class FusedStep(NamedTuple):
    kind: StepKind
    function: Callable[[Any], Any]
    origin: CallSite
    # Whether the function may edit an object.
    edits: bool


class ColumnSink(Protocol):
    """Takes a sink's records while they are Arrow arrays."""

    async def take(self, rows: Any) -> None:
        """Raises `NeedsRowsError`, having kept none of them, if they must take the loop."""

    async def flush(self) -> None:
        """Called before records take the loop, which come after those that it has taken."""


@dataclass(eq=False)
class Sink:
    """Where records end up: a list, a `ShufflePartitioner`, a dict of combined values, or `[total]`."""

    kind: SinkKind
    state: Any
    # Merges two things, and then, if there is one, makes a combiner of a value.
    functions: Sequence[Callable[..., Any]] = ()
    limit: int = 0
    # While it is set, batches that begin go there instead.
    detour: "Sink | None" = None
    columns: ColumnSink | None = None
    # Whether the records are only counted.
    counts: bool = False


def refuse_awaitable(result: object) -> bool:
    if type(result) not in _SETTLED and (inspect.isawaitable(result) or inspect.isasyncgen(result)):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"a plain step returned {type(result).__name__!r}, which nothing would await. "
            "Make the function an `async def`, or give the step concurrency=."
        )
    return False


def _iterable(result: Any) -> Any:
    refuse_awaitable(result)
    return result


class FusedLoop:
    """One task's run of steps. It compiles anew when the batches' form or the sink changes."""

    def __init__(self, steps: Sequence[FusedStep], sink: Sink, task: TaskContext, index: int) -> None:
        self._steps = steps
        self._sink = sink
        self._task = task
        self._index = index
        self._edits = any(step.edits for step in steps)
        self.guard = RefillGuard()
        self._seen = 0
        # Keys that the loop has left for the standard library to count.
        self._counted: list[Any] = []
        self._form: tuple[Sink, bool, bool, Care] | None = None

    def _build(self, sink: Sink, inline: bool, paired: bool, care: Care) -> None:
        self._functions = [*(step.function for step in self._steps), *sink.functions]
        kinds = [step.kind for step in self._steps]
        kind = "fold" if sink.kind == "reduce" and sink.state[0] is not NOTHING else sink.kind
        arities = [1] * len(kinds) + [2, 1]
        trees = [
            analyse(function, arity, reads_source=inline) if self._task.optimize else None
            for function, arity in zip(self._functions, arities, strict=False)
        ]
        trees = [tree if tree and can_be_inlined(tree) else None for tree in trees]
        # A merge is not made for every record, so it must be one expression.
        trees[len(kinds) :] = [None if tree and tree.assignments else tree for tree in trees[len(kinds) :]]
        built = build_loop(kinds, kind, self._functions, trees, paired=paired, care=care)
        self._loop, self._arguments, self._program = built

    def slices(self, batch: Sequence[Any]) -> Iterator[None]:
        """Feeds `batch` to the sink, yielding whenever the time slice is over, and at the end."""
        self._seen += (count := len(batch))
        records = unread = iter(
            batch.keys if type(batch) is Pairs else batch.rows if type(batch) is SharedRows else batch
        )
        care: Care = "guard" if self._edits else None
        if type(batch) is Pairs:
            records = zip(unread, batch.values, strict=True)
        elif type(batch) is SharedRows and self._edits:
            records = map(own_copy, unread)
        elif type(batch) is SharedRows:  # Steps that only read mostly make new records, which need no copy.
            care = "copy"
        sink = self._sink.detour or self._sink
        if (form := (sink, self._seen > _INLINE_AFTER, type(batch) is Pairs, care)) != self._form:
            self._form = form
            self._build(*form)
        ticker, user_code, left = self._task.clock, self._task.user_code, count if self._steps else 0
        helpers = (NOTHING, _SETTLED, _iterable, refuse_awaitable, self._failed, self.guard, self._counted)
        running = self._loop(ticker, sink.state, sink.limit, *helpers, *self._arguments, records)
        while True:
            ticker.due = False
            try:
                with user_code:
                    finished = next(running, True)
                    if self._counted:
                        count_keys(sink.state, self._counted)
            except Exception:
                if sink.kind == "records":  # Its reader may need only those before the one that failed.
                    self._verify(self.guard.verify)
                    yield
                raise
            if left:
                self._task.metrics.records_processed += left - (left := length_hint(unread))
            self._verify(self.guard.verify)
            yield
            self.guard.resume()
            if finished:
                return

    def finish(self) -> None:
        self._verify(self.guard.finish)

    def _verify(self, check: Callable[[], None]) -> None:
        try:
            check()
        except ValueError as error:
            editor = next(step for step in self._steps[::-1] if step.edits)
            self._task.attach_call_site(error, editor.origin, self._index)
            raise

    def _failed(self, error: BaseException) -> NoReturn:
        entry = error.__traceback__
        assert entry is not None
        slot, line = divmod(entry.tb_lineno, LINES_PER_SLOT)
        failure: BaseException = error
        if slot:
            step = slot - 1
            error.with_traceback(_frame_of(self._functions[step], line, entry.tb_next))
        else:
            step = self._program.lines[line]
            if step == len(self._steps) and entry.tb_next is None and "unhashable" in str(error):
                failure = _unhashable(entry.tb_frame.f_locals.get(self._program.key_variable)) or error
        if not isinstance(failure, asyncio.CancelledError):
            failure = as_failure(failure)
        if step < len(self._steps):
            self._task.attach_call_site(failure, self._steps[step].origin, self._index)
        raise failure from failure.__cause__


def _unhashable(key: object) -> TypeError | None:
    try:
        hash(key)
    except TypeError as error:
        return unusable_key(type(key), f"is not hashable ({error})")
    return None


def _frame_of(function: Any, line: int, rest: TracebackType | None) -> TracebackType:
    """The traceback entry that an inlined function would have had."""
    code = function.__code__
    stand_in = (lambda: sys._getframe()).__code__.replace(co_filename=code.co_filename, co_name=code.co_name)
    return TracebackType(rest, FunctionType(stand_in, {"sys": sys})(), -1, line)

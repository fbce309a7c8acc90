"""A total that tasks add to, and that counts each partition of each step once."""

from __future__ import annotations

import copy
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from aiordd.core.arguments import plain_functions
from aiordd.core.node import Node
from aiordd.core.node_state import new_id
from aiordd.core.task import AccumulatorUpdates, current_updates
from aiordd.shipping.serialized_node import unpacking

T = TypeVar("T")

_originals: weakref.WeakValueDictionary[int, Accumulator[Any]] = weakref.WeakValueDictionary()
# Thread steps add at the same time. Re-entrant, as the collector may settle a step in mid-add.
_adding = threading.RLock()


class Accumulator(Generic[T]):
    """Made by `ctx.accumulator`. Functions call `add` or use `+=`; the driver reads `value`."""

    def __init__(self, zero: T, merge: Callable[[T, T], T] = operator.add) -> None:
        plain_functions(merge=merge)
        self._id = new_id()
        self._merge = merge
        # With the step that holds this copy; 0 stands for whichever node is running.
        self._key = (self._id, 0)
        self._total = copy.deepcopy(zero)
        # For each step, the partitions counted, and the sums of those that `take` read only in part.
        self._counted: dict[int, set[int]] = {}
        self._partial: dict[int, dict[int, T]] = {}
        _originals[self._id] = self

    def add(self, term: T) -> None:
        """Adds `term`. What a task adds shows in `value` once that task has succeeded."""
        with _adding:
            if current_updates.get() is None:
                self._total = self._merge(self._total, term)
            else:
                self._add_in_task(term)

    def _add_in_task(self, term: T) -> None:
        if (updates := current_updates.get()) is None:
            raise RuntimeError(
                "in a worker, add to an accumulator from the step itself, not from a new thread"
            )
        values, key = updates.values, self._key
        values[key] = self._merge(values[key], term) if key in values else copy.deepcopy(term)

    def __iadd__(self, term: T) -> Self:
        self.add(term)
        return self

    @property
    def value(self) -> T:
        """The total so far. Only the driver can read it."""
        if _originals.get(self._id) is not self:
            raise RuntimeError("a worker can only add to an accumulator; read its value in the service")
        partial = [term for terms in list(self._partial.values()) for term in terms.values()]
        return functools.reduce(self._merge, partial, copy.deepcopy(self._total))

    def _count(self, step: Node[Any], index: int, term: T, whole: bool) -> None:
        step_id = step.node_state.id
        if step_id not in self._counted:
            self._counted[step_id], self._partial[step_id] = set(), {}
            weakref.finalize(step, _settle, self._id, step_id)
        if index in self._counted[step_id]:
            return
        if whole:
            self._counted[step_id].add(index)
            self._partial[step_id].pop(index, None)
            self._total = self._merge(self._total, term)
        else:
            self._partial[step_id][index] = term

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkersCopy, (self._id, self._merge)

    def __repr__(self) -> str:
        return f"<Accumulator {self._id}>"


class _WorkersCopy(Accumulator[Any]):
    def __init__(self, accumulator_id: int, merge: Callable[[Any, Any], Any]) -> None:
        self._id, self._merge = accumulator_id, merge
        self._key = (accumulator_id, unpacking.get().node_id or 0)

    add = Accumulator._add_in_task


def _settle(accumulator_id: int, step_id: int) -> None:
    if (accumulator := _originals.get(accumulator_id)) is not None:
        with _adding:
            del accumulator._counted[step_id]
            terms = accumulator._partial.pop(step_id).values()
            accumulator._total = functools.reduce(accumulator._merge, terms, accumulator._total)


def commit(readings: Iterable[AccumulatorUpdates], steps: Mapping[int, Node[Any]]) -> None:
    """Counts what a task that succeeded has added."""
    with _adding:
        for updates in readings:
            for (accumulator_id, step_id), term in updates.values.items():
                if (accumulator := _originals.get(accumulator_id)) is not None:
                    accumulator._count(steps[step_id or updates.node_id], updates.index, term, updates.whole)

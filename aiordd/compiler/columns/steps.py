"""A run of plain steps, compiled for columns, and what it needs of its source."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from aiordd.compiler.columns.demand import Demand, demand_on, either, fields_of
from aiordd.compiler.columns.evaluation import evaluate, truths_of
from aiordd.compiler.columns.json_fields import decode_lines
from aiordd.compiler.columns.kernels import KERNELS
from aiordd.compiler.columns.lowering import (
    FORMS,
    WHOLE_JSON,
    distinct_parts,
    lower,
    member,
    obstacle,
    opaque,
)
from aiordd.compiler.columns.pruning import is_never_true
from aiordd.compiler.expressions import Expression, Operation, Variable, constant
from aiordd.compiler.python_loop import StepKind
from aiordd.core.batches.arrays import Array, NeedsRowsError, from_numpy, is_dict, pa, struct_of
from aiordd.core.scan import Bounds, Scan

_RECORD = Variable("argument", "record")


class ColumnStep(NamedTuple):
    kind: Literal["map", "filter", "flat_map", "json"]
    tree: Expression
    # Why it stays in Python.
    obstacle: str | None
    # Of a "json" step or a filter: the only fields that later steps read.
    fields: frozenset[str] | None = None

    def apply(self, rows: Array) -> Array:
        if self.kind == "json":
            assert self.fields is not None
            return decode_lines(rows, self.fields)
        if self.kind == "filter":
            kept = truths_of(self.tree, _RECORD, rows)
            if self.fields is not None and is_dict(rows.type) and not rows.null_count:
                later = [field for field in rows.type if field.name in self.fields]
                rows = struct_of(later, [rows.field(field.name) for field in later], len(rows))
            return rows if kept.all() else rows.filter(from_numpy(kept))
        return evaluate(self.tree, _RECORD, rows, flattened=self.kind == "flat_map")


def _tree(kind: StepKind, function: Any) -> Expression:
    """Each kind of step is a `map`, `filter` or `flat_map` of some expression."""
    pair = Operation("Unpack", (_RECORD,), 2)
    key, value, item = member(pair, 0), member(pair, 1), Variable("local", "item")
    match kind:
        case "keys" | "values":
            return key if kind == "keys" else value
        case "key_by":
            return Operation("Tuple", (lower(function, _RECORD), _RECORD))
        case "map_values":
            return Operation("Tuple", (key, lower(function, value, may_edit=True)))
        case "flat_map_values":
            each = lower(function, value), item, constant(True), Operation("Tuple", (key, item))
            return Operation("Then", (key, Operation("Each", each)))
        case "foreach":
            return opaque("it is called for its effect", lower(function, _RECORD))
    return lower(function, _RECORD, may_edit=kind != "filter")


class ColumnSteps:
    """It belongs to one task, and `explain()` makes one to see what tasks will do."""

    def __init__(self, steps: Sequence[tuple[StepKind, Any]], wanted: Demand) -> None:
        self.steps: list[ColumnStep] = []
        for kind, function in reversed(steps):
            tree = _tree(kind, function)
            if kind == "map" and _is_json(tree) and (fields := fields_of(wanted)) is not None:
                step = ColumnStep("json", tree, None, fields)
            elif kind == "filter":
                step = ColumnStep("filter", tree, obstacle(tree), fields_of(wanted))
            else:
                step = ColumnStep("flat_map" if "flat" in kind else "map", tree, obstacle(tree))
            self.steps.insert(0, step)
            own = demand_on(_RECORD, tree, wanted if step.kind == "map" else None)
            wanted = either(own, wanted) if kind == "filter" else own
        self.fields = fields_of(wanted)
        # How many batches in a row each step has failed on, and how many have come since.
        self._failures, self._waited = [0] * len(steps), [0] * len(steps)

    @property
    def compiled(self) -> int:
        """How many steps, from the first, have kernels."""
        return len(list(takewhile(lambda step: step.obstacle is None, self.steps)))

    def scan(self, sink_gains: bool) -> Scan:
        """Rows are worth making into arrays if they stay so up to the sink, and it or the steps gain."""
        steps_gain = self.steps and all(it.kind == "json" or _has_kernels(it.tree) for it in self.steps)
        is_wanted = bool(sink_gains or steps_gain) and self.compiled == len(self.steps)
        parts_lines = any(step.kind in ("flat_map", "json") for step in self.steps)
        has_filter = self.compiled and self.steps[0].kind == "filter"
        return Scan(self.fields, is_wanted or None, self._excludes if has_filter else None, parts_lines)

    def _excludes(self, bounds: Mapping[str, Bounds]) -> bool:
        filters = takewhile(lambda step: step.kind == "filter", self.steps[: self.compiled])
        return any(is_never_true(step.tree, _RECORD, bounds) for step in filters)

    def apply(self, position: int, rows: Array) -> Array | None:
        """None if this batch must take the Python loop. A step that keeps failing is seldom tried."""
        self._waited[position] += 1
        if self.steps[position].obstacle or self._waited[position] < 2 ** self._failures[position] // 4:
            return None
        self._waited[position] = 0
        try:
            result = self.steps[position].apply(rows)
        except (NeedsRowsError, pa.ArrowException):
            self._failures[position] += 1
            return None
        self._failures[position] = 0
        return result


def _has_kernels(tree: Expression) -> bool:
    """Calling Python for each value of an array is slower than the Python loop, unless values repeat."""
    names = {part.operator for part in distinct_parts(tree) if isinstance(part, Operation)}
    return names <= {*FORMS, *KERNELS}


def _is_json(tree: Expression) -> bool:
    return isinstance(tree, Operation) and tree.detail == WHOLE_JSON and tree.operands[0] is _RECORD

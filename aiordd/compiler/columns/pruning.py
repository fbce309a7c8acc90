"""Tells from the bounds of some rows' fields that a filter keeps none of them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiordd.compiler.columns.demand import demand_on, fields_of
from aiordd.compiler.columns.evaluation import truths_of, value_of
from aiordd.compiler.columns.lowering import path_of
from aiordd.compiler.columns.pure import is_plain_value
from aiordd.compiler.expressions import Expression, Operation
from aiordd.core.batches.arrays import NeedsRowsError
from aiordd.core.batches.conversion import from_python
from aiordd.core.scan import Bounds

_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def is_never_true(tree: Expression, record: Expression, bounds: Mapping[str, Bounds]) -> bool:
    fields = fields_of(demand_on(record, tree, None))
    if fields and all(name in bounds and bounds[name].is_exact for name in fields):
        with suppress(NeedsRowsError):
            return not truths_of(tree, record, from_python([{name: bounds[name].low for name in fields}]))[0]
    if not isinstance(tree, Operation):
        return False
    if tree.operator in ("And", "Or", "Then"):
        parts = tree.operands[-1:] if tree.operator == "Then" else tree.operands
        return (all if tree.operator == "Or" else any)(is_never_true(it, record, bounds) for it in parts)
    if tree.operator not in (*_MIRRORED, "contains"):
        return False
    test, (field, other) = tree.operator, tree.operands
    if (path := path_of(field)) is None or path[0] is not record:
        test, field, other, path = _MIRRORED.get(test, "in"), other, field, path_of(other)
    if path is None or path[0] is not record or len(path) != 2 or path[1] not in bounds:
        return False
    if demand_on(record, other, None) != {}:
        return False
    # Values that cannot be compared are the filter's to report.
    with suppress(NeedsRowsError, TypeError, ArithmeticError):
        value = value_of(other)
        if test == "in" and type(value) in (tuple, list, set, frozenset, dict):
            return all(_rules_out("eq", bounds[path[1]], each) for each in value)
        return _rules_out(test, bounds[path[1]], value)
    return False


def _rules_out(test: str, bounds: Bounds, value: Any) -> bool:
    low, high = bounds.low, bounds.high
    if test == "eq":
        return is_plain_value(value) and bool(value < low or value > high)
    if bounds.has_none or test not in _MIRRORED:
        return False
    return bool({"lt": low >= value, "le": low > value, "gt": high <= value, "ge": high < value}[test])

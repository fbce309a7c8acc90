"""Recognises functions that merge by sums, minima and maxima, or by tuples and dicts of them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from aiordd.compiler.columns.evaluation import evaluate
from aiordd.compiler.columns.lowering import distinct_parts, lower, member, obstacle, path_of
from aiordd.compiler.expressions import Constant, Expression, Operation, Variable, constant
from aiordd.core.batches.arrays import Array, NeedsRowsError, require
from aiordd.core.batches.conversion import to_python
from aiordd.core.dependency import StartingFrom

_TOTAL, _VALUE = Variable("argument", "total"), Variable("argument", "value")


class Extreme(NamedTuple):
    """Keeps the value whose member at `path` is largest, or smallest."""

    path: tuple[Any, ...]
    largest: bool
    last_of_equals: bool


class Members(NamedTuple):
    """Merges a tuple, whose keys are its positions, or a dict, member by member."""

    merges: "dict[Any, MergeRule]"


MergeRule: TypeAlias = Literal["sum", "first", "last"] | Extreme | Members


class Reduction(NamedTuple):
    """Each value is made into a total of its own, by `start`, and totals are then merged."""

    function: Callable[[Any, Any], Any]
    merge: MergeRule
    start: Expression

    def totals(self, values: Array) -> Array:
        totals = evaluate(self.start, _VALUE, values)
        try:  # All rows have one shape, so one call tells whether the function takes it.
            self.function(to_python(totals[:1])[0], to_python(values[:1])[0])
        except Exception as error:
            raise NeedsRowsError from error
        return totals


def picks_by_order(merge: MergeRule) -> bool:
    """Whether it keeps one of several different values because of where that came."""
    if isinstance(merge, Members):
        return any(map(picks_by_order, merge.merges.values()))
    return bool(merge.path) if isinstance(merge, Extreme) else merge != "sum"


def reduction_of(function: Any, create: Any = None) -> Reduction | None:
    """`create` makes a total of the first value. Without it, that value is the total."""
    tree = lower(function, _TOTAL, _VALUE)
    zero = create.zero if isinstance(create, StartingFrom) and create.add is function else _TOTAL
    start: Expression = _VALUE
    if create is not None:
        start = lower(create, _VALUE) if zero is _TOTAL else lower(function, constant(zero), _VALUE)

    def agrees(path: tuple[Any, ...], merge: MergeRule, given: Expression) -> bool:
        """Whether merging `given` is the same as merging the member at `path` of what `start` makes."""
        if zero is _TOTAL:
            return _is_same(given, _member_at(start, path))
        if merge == "sum":
            return bool(functools.reduce(operator.getitem, path, zero) == 0)
        return not (isinstance(merge, Extreme) and merge.last_of_equals)

    try:
        require(obstacle(tree) is None and obstacle(start) is None)
        return Reduction(function, _merge_of(tree, (), agrees), start)
    except (NeedsRowsError, LookupError, TypeError):
        return None


def _result(tree: Expression) -> Expression:
    """Without the assignments before it, none of which may fail for only some values."""
    while isinstance(tree, Operation) and tree.operator == "Then":
        *earlier, tree = tree.operands
        used = set(map(id, distinct_parts(tree)))
        require(all(id(part) in used or path_of(part) or isinstance(part, Constant) for part in earlier))
    return tree


def _members(tree: Expression) -> dict[Any, Expression] | None:
    match tree:
        case Operation("Tuple", members):
            return dict(enumerate(members))
        case Operation("Dict", parts):
            keys = [key.value for key in parts[::2] if isinstance(key, Constant) and key.kind is str]
            require(2 * len(set(keys)) == len(parts))
            return dict(zip(keys, parts[1::2], strict=True))
    return None


def _member_at(tree: Expression, path: tuple[Any, ...]) -> Expression:
    for key in path:
        members = _members(tree := _result(tree))
        tree = member(tree, key) if members is None else members[key]
    return _result(tree)


def _is_same(first: Expression, second: Expression) -> bool:
    return (path_of(first) or first) == (path_of(second) or second)


def _merge_of(tree: Expression, path: tuple[Any, ...], agrees: Callable[..., bool]) -> MergeRule:
    tree, own = _result(tree), (_TOTAL, *path)
    if members := _members(tree):
        return Members({key: _merge_of(part, (*path, key), agrees) for key, part in members.items()})
    merge: MergeRule = "last"
    match tree:
        case _ if path_of(tree) == own:
            return "first"
        case Operation("add", (left, right)) if own in (path_of(left), path_of(right)):
            merge, tree = "sum", right if path_of(left) == own else left
        case Operation("IfExp", (Operation("lt" | "le" | "gt" | "ge" as test, (left, right)), yes, no)) if (
            own in (path_of(yes), path_of(no))
        ):
            keeps_if_true = path_of(yes) == own
            is_left = (path_of(left) or ())[: len(own)] == own
            (mine, theirs), tree = (left, right) if is_left else (right, left), no if keeps_if_true else yes
            inner = (path_of(mine) or ())[len(own) :]
            require(path_of(mine) == (*own, *inner) and _is_same(theirs, _member_at(tree, inner)))
            largest = (test in ("gt", "ge")) == (is_left == keeps_if_true)
            merge = Extreme(inner, largest, last_of_equals=(test in ("le", "ge")) != keeps_if_true)
    require(not any(part is _TOTAL for part in distinct_parts(tree)) and agrees(path, merge, _result(tree)))
    return merge

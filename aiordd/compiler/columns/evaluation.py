"""Evaluates a lowered tree on a batch of rows at once, or raises `NeedsRowsError`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

from aiordd.compiler.columns.kernels import KERNELS
from aiordd.compiler.columns.kernels.containers import filtered_lists
from aiordd.compiler.columns.kernels.operands import Operand
from aiordd.compiler.columns.lowering import Captured
from aiordd.compiler.columns.pure import CONTAINERS, is_plain_value
from aiordd.compiler.expressions import Constant, Expression, Operation, constant
from aiordd.core.batches.arrays import (
    Array,
    NeedsRowsError,
    Numbers,
    as_numpy,
    dict_of,
    from_numpy,
    is_dict,
    is_tuple,
    lists_of,
    may_be_absent,
    np,
    offsets_of,
    pa,
    pc,
    repeated,
    require,
    spread,
    take,
    tuple_of,
    types_in,
    widened,
    widened_throughout,
)
from aiordd.core.batches.conversion import from_python, to_python

_VALUES_AT_ONCE = 4096


def evaluate(tree: Expression, argument: Expression, rows: Array, flattened: bool = False) -> Array:
    """The value of `tree` for each of `rows`; or, `flattened`, the items of all those values."""
    scope = _Scope(len(rows), {id(argument): rows}, set())
    try:
        result = scope.array(scope.value(tree))
        result = as_lists(result).flatten() if flattened else result
    except pa.ArrowException as error:
        raise NeedsRowsError from error
    require(not scope.shared or scope.shared.isdisjoint(_mutable_types(result)))
    return result


def truths_of(tree: Expression, argument: Expression, rows: Array) -> Numbers:
    return _Scope(len(rows), {id(argument): rows}, set()).truths(tree)


def value_of(tree: Expression) -> Any:
    """Of a tree that needs no record."""
    value = _Scope(1, {}, set()).value(tree)
    require(isinstance(value, Constant))
    return value.value


def unpacked_members(values: Array, count: int) -> list[Array]:
    require(not values.null_count)
    if is_tuple(values.type):
        require(values.type.num_fields == count)
    else:
        require(pa.types.is_list(values.type) and (np.diff(offsets_of(values)) == count).all() and count)
    return [KERNELS["getitem"](values, constant(n)) for n in range(count)]


def as_lists(values: Array) -> Array:
    """What a loop over each value would get."""
    require(not (values := widened(values)).null_count)
    if is_tuple(values.type):
        return _interleaved(values.flatten())
    require(pa.types.is_list(values.type))
    return values


def _interleaved(members: Sequence[Array]) -> Array:
    width, count = len(members), len(members[0])
    positions = np.arange(width * count).reshape(width, count).T.ravel()
    return lists_of(np.full(count, width), take(pa.concat_arrays(_of_one_type(members)), positions))


def _of_one_type(arrays: Sequence[Array]) -> list[Array]:
    """None fits any type, and an empty list any type of list."""
    arrays = list(map(widened, arrays))
    kinds = {array.type for array in arrays}
    inner = (part for array in arrays for part in types_in(array.type) if pa.types.is_struct(part))
    require(not any(may_be_absent(field) for part in inner for field in part))
    if len(kinds) > 1:
        arrays = list(map(widened_throughout, arrays))
        kinds = {array.type for array in arrays} - {pa.null()}
    if len(kinds) > 1 and all(map(pa.types.is_list, kinds)):
        kinds.discard(pa.list_(pa.null()))
    kind = kinds.pop()
    require(not kinds)
    return [
        it if it.type == kind else pa.nulls(len(it), kind) if it.type == pa.null() else it.cast(kind)
        for it in arrays
    ]


def _mutable_types(array: Array) -> set[object]:
    """A dict by its keys, and any list as None: a value keeps these when its array is converted."""
    kinds = (kind for kind in types_in(array.type) if pa.types.is_nested(kind) and not is_tuple(kind))
    return {tuple(kind.names) if is_dict(kind) else None for kind in kinds}


def _has_nan(array: Array) -> bool:
    if pa.types.is_struct(kind := array.type):
        return any(map(_has_nan, array.flatten()))
    if pa.types.is_nested(kind):
        return _has_nan(array.values)
    return pa.types.is_floating(kind) and bool(pc.any(pc.is_nan(array)).as_py())


def _called(name: str, function: Callable[..., Any], operands: Sequence[Operand]) -> Array:
    first, *others = (it for it in operands if not isinstance(it, Constant))
    if (
        not others
        and pa.types.is_dictionary(first.type)
        and not first.null_count
        and len(first.dictionary) < len(first)
    ):
        with suppress(NeedsRowsError):  # A value that fails may be in no row.
            distinct = _called(name, function, [first.dictionary if it is first else it for it in operands])
            return repeated(distinct, as_numpy(first.indices))
    operands = [it if isinstance(it, Constant) else widened(it) for it in operands]
    if kernel := KERNELS.get(name):
        # A TypeError is for arguments that the kernel does not take.
        with suppress(NeedsRowsError, TypeError, pa.ArrowException):
            return kernel(*operands)
    arrays = [it for it in operands if not isinstance(it, Constant)]
    # In a container, a NaN equals itself but not its copy.
    if any(
        it.kind in CONTAINERS if isinstance(it, Constant) else pa.types.is_nested(it.type) for it in operands
    ):
        require(not any(map(_has_nan, arrays)))
    # Such a value may be of any size; see `pure.GROWING`.
    require(
        name != "mul"
        or all(
            it.kind in (int, float, bool) if isinstance(it, Constant) else pa.types.is_primitive(it.type)
            for it in operands
        )
    )
    if len(arrays) == 1 and arrays[0].type in (
        pa.string(),
        pa.int64(),
        pa.float64(),
        pa.date32(),
        pa.bool_(),
    ):
        encoded = arrays[0].dictionary_encode(null_encoding="encode")
        distinct = [it if isinstance(it, Constant) else encoded.dictionary for it in operands]
        return repeated(_by_value(function, distinct, len(encoded.dictionary)), as_numpy(encoded.indices))
    return _by_value(function, operands, len(arrays[0]))


def _by_value(function: Callable[..., Any], operands: Sequence[Operand], count: int) -> Array:
    results: list[Any] = []
    try:
        for start in range(0, count, _VALUES_AT_ONCE):
            some = slice(start, start + _VALUES_AT_ONCE)
            results += map(
                function,
                *(repeat(it.value) if isinstance(it, Constant) else to_python(it[some]) for it in operands),
            )
    except Exception as error:  # The Python loop raises it, after the records before it.
        raise NeedsRowsError from error
    require(len(results) == count)  # A StopIteration would have ended `map`.
    return from_python(results)


class _Scope:
    """The values found so far for some rows: a batch's, or those at `positions` in an `outer` scope."""

    def __init__(
        self,
        count: int,
        known: dict[int, Operand],
        shared: set[object],
        outer: "_Scope | None" = None,
        positions: Numbers = None,
    ) -> None:
        self._count, self._known, self._outer, self._positions = count, known, outer, positions
        # Types of the dicts and lists that Python would hold in several places. Columns would copy them,
        # and a later edit could tell, so the result must have none.
        self.shared = shared
        # Whether a branch may be tried on all rows, and whether that is being done; see `_where`.
        self._may_guess: bool = outer is None or outer._may_guess
        self._is_guessing: bool = outer is not None and outer._is_guessing

    def _found(self, tree: Expression) -> Operand | None:
        if id(tree) not in self._known and self._outer and (outer := self._outer._found(tree)) is not None:
            if not isinstance(outer, Constant):
                outer = repeated(outer, self._positions)
                if (np.diff(self._positions) == 0).any():
                    self.shared |= _mutable_types(outer)
            self._known[id(tree)] = outer
        return self._known.get(id(tree))

    def value(self, tree: Expression) -> Operand:
        if isinstance(tree, Constant):
            return tree
        if (found := self._found(tree)) is None:
            if not isinstance(tree, Operation):  # The record, in `value_of`.
                raise NeedsRowsError
            found = self._known[id(tree)] = self._operation(tree)
        return found

    def array(self, value: Operand) -> Array:
        if not isinstance(value, Constant):
            return value
        one = from_python([value.value])
        if type(value) is Captured or value.value != []:  # Each `[]` in a function is a new list.
            self.shared |= _mutable_types(one)
        if value.kind in (int, float):
            return from_numpy(np.full(self._count, value.value))
        return repeated(one, np.zeros(self._count, "int32"))

    def truths(self, tree: Expression) -> Numbers:
        """Where only the truth counts, the sides of `and` and `or` may differ in type."""
        if isinstance(tree, Operation) and tree.operator in ("And", "Or"):
            first, second = tree.operands
            undecided = (known := self.truths(first)) == (tree.operator == "And")
            if not undecided.any():
                return known
            tested = as_numpy(self._where(undecided, lambda scope: from_numpy(scope.truths(second))))
            return known & tested if tree.operator == "And" else known | tested
        if isinstance(tree, Operation) and tree.operator == "Then":
            return [*map(self.value, tree.operands[:-1]), self.truths(tree.operands[-1])][-1]
        value = self.value(tree)
        return (
            np.full(self._count, bool(value.value))
            if isinstance(value, Constant)
            else as_numpy(_called("bool", bool, [value]))
        )

    def _where(self, needed: Numbers, compute: "Callable[[_Scope], Array]") -> Array:
        """Right in the rows that are `needed`. Doing all rows is quicker, unless the others fail.

        Only the outermost such guess is taken back, or the time would double with each nested branch.
        """
        if (count := int(np.count_nonzero(needed))) == self._count:
            return compute(self)
        if guesses := self._may_guess and count > self._count // 4:
            if self._is_guessing:
                return compute(self)
            self._is_guessing = True
            try:
                with suppress(NeedsRowsError, pa.ArrowException):
                    return compute(self)
            finally:
                self._is_guessing = False
        inner = _Scope(count, {}, self.shared, self, np.flatnonzero(needed))
        inner._may_guess &= not guesses
        return spread(compute(inner), needed)

    def _choice(self, test: Numbers, first: Expression, second: Expression) -> Operand:
        if test.all() or not test.any():
            return self.value(first if test[0] else second)
        sides = self._value_where(test, first), self._value_where(~test, second)
        return pc.if_else(from_numpy(test), *_of_one_type(sides))

    def _value_where(self, needed: Numbers, tree: Expression) -> Array:
        return self._where(needed, lambda scope: scope.array(scope.value(tree)))

    def _operation(self, tree: Operation) -> Operand:
        detail: Any = tree.detail
        match tree.operator, tree.operands:
            case "Then", parts:
                return [*map(self.value, parts)][-1]
            case "IfExp", (test, first, second):
                return self._choice(self.truths(test), first, second)
            case "And" | "Or", (first, second):
                test = self.truths(first)
                return self._choice(test if tree.operator == "Or" else ~test, first, second)
            case "not_", (operand,):
                return from_numpy(~self.truths(operand))
            case "Unpack", (operand,):
                return tuple_of(unpacked_members(widened(self.array(self.value(operand))), detail))
            case "Each", (items, item, test, element):
                return self._each(as_lists(self.array(self.value(items))), item, test, element)
            case "EachField", (whole, *parts):
                return self._each_field(self.array(self.value(whole)), *parts)
            case "Dict", parts:
                return self._dict(list(map(self.value, parts)), detail)
        operands = list(map(self.value, tree.operands))
        if all(isinstance(operand, Constant) for operand in operands):
            return _folded(tree, [operand.value for operand in operands])
        if tree.operator in ("Tuple", "List"):
            members = self._apart(list(map(self.array, operands)))
            return tuple_of(members) if tree.operator == "Tuple" else _interleaved(members)
        result = _called(tree.operator, detail, operands)
        # Python may have taken the result from a captured container, or put an operand in it twice.
        if tree.operator == "add" or any(
            isinstance(it, Constant) and it.kind in CONTAINERS for it in operands
        ):
            self.shared |= _mutable_types(result)
        return result

    def _apart(self, members: list[Array]) -> list[Array]:
        """Two members of one type may be one object."""
        counts = Counter(kind for member in members for kind in _mutable_types(member))
        self.shared.update(kind for kind, count in counts.items() if count > 1)
        return members

    def _dict(self, parts: list[Operand], spreads: Sequence[bool]) -> Array:
        members: dict[Any, Array] = {}
        values = self._apart(list(map(self.array, parts[1::2])))
        for key, value, is_spread in zip(parts[::2], values, spreads, strict=True):
            if is_spread:
                require(
                    is_dict(value.type) and not value.null_count and not any(map(may_be_absent, value.type))
                )
                members.update(zip((field.name for field in value.type), value.flatten(), strict=True))
            else:
                require(isinstance(key, Constant) and key.kind is str)
                members[key.value] = value
        return dict_of(members)

    def _each_field(self, rows: Array, *parts: Expression) -> Array:
        """Every row must keep the same fields."""
        require(is_dict(rows.type) and not rows.null_count and not any(map(may_be_absent, rows.type)))
        name, item, test, *elements = parts
        made: list[Operand] = []
        for field, column in zip(rows.type, rows.flatten(), strict=True):
            known = {id(name): constant(field.name), id(item): column}
            inner = _Scope(self._count, known, self.shared, self, np.arange(self._count))
            if (kept := inner.truths(test)).any():
                require(kept.all())
                made += map(inner.value, elements)
        return self._dict(made, [False] * (len(made) // 2))

    def _each(self, lists: Array, item: Expression, test: Expression, element: Expression) -> Array:
        offsets, items = offsets_of(lists) - offsets_of(lists)[0], lists.flatten()
        nothing = lists_of(np.zeros(self._count, "int32"), pa.nulls(0))
        if not len(items):
            return nothing
        owners = np.repeat(np.arange(self._count), np.diff(offsets))
        inner = _Scope(len(items), {id(item): items}, self.shared, self, owners)
        if not (kept := inner.truths(test)).any():
            return nothing
        elements = inner._value_where(kept, element)
        return lists_of(np.diff(offsets), elements) if kept.all() else filtered_lists(offsets, elements, kept)


def _folded(tree: Operation, values: list[Any]) -> Constant:
    if tree.operator in ("Tuple", "List"):
        return constant(tuple(values) if tree.operator == "Tuple" else values)
    require(
        tree.operator != "mul" or not any(isinstance(value, (str, bytes, *CONTAINERS)) for value in values)
    )
    try:
        value = tree.detail(*values)  # type: ignore[operator]
    except Exception as error:
        raise NeedsRowsError from error
    require(is_plain_value(value))
    return Captured(value, type(value))

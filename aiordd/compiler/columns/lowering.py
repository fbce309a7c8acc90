"""Resolves a function's names: captured values become constants, and helpers and locals are written out.

In the tree that results, an operation's `detail` is the Python function that defines it, and a value that is
used twice is one object. The exceptions are those in `FORMS`. Nothing here imports pyarrow.
"""

import builtins
import functools
import inspect
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

from aiordd.compiler.analysis import analyse
from aiordd.compiler.columns import pure
from aiordd.compiler.expressions import (
    COMPREHENSIONS,
    Constant,
    Expression,
    Operation,
    Variable,
    constant,
    sets_a_field,
    walk,
)
from aiordd.core.batches.sharing import SCALARS

# "Then" evaluates all its operands, for their errors, and gives the last. "Unpack" checks a length and gives
# a tuple. "Each" is a comprehension: its items, their variable, a condition and the element. "EachField" is
# one over a dict's items, with two variables and two elements. "Opaque" is what cannot run on columns; its
# `detail` says why.
FORMS = (
    "Then",
    "Unpack",
    "Each",
    "EachField",
    "Opaque",
    "And",
    "Or",
    "not_",
    "IfExp",
    "Tuple",
    "List",
    "Dict",
)
WHOLE_JSON = "it needs the whole of each JSON value"
_DEEPEST_HELPER = 4
# Evaluating a tree takes up to six frames of the stack for each level.
_DEEPEST_TREE = 100
_MOST_OPERATIONS = 2000
_MOST_UNROLLED = 64
# What these make of a generator, they make of a list of its items.
_CONSUMERS = (any, all, sum, min, max, sorted, list, tuple)
_CONVERSIONS: dict[object, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Captured(Constant):
    """A constant that is not written in the function, and so might be changed by an opaque call."""


def opaque(reason: str, *operands: Expression) -> Operation:
    return Operation("Opaque", operands, reason)


def member(tree: Expression, key: object) -> Expression:
    return Operation("getitem", (tree, constant(key)), operator.getitem)


def path_of(tree: Expression) -> tuple[Any, ...] | None:
    """A variable and then keys, if `tree` only takes a member of a member of it."""
    match tree:
        case Variable():
            return (tree,)
        case Operation("Unpack", (whole,)):
            return path_of(whole)
        case Operation("getitem", (whole, Constant(key, kind))) if kind in (int, str) and (
            path := path_of(whole)
        ):
            return *path, key
    return None


def distinct_parts(tree: Expression) -> list[Expression]:
    """Each part once, after its operands."""
    return list(_visited(tree, {}).values())


def _visited(tree: Expression, seen: dict[int, Expression]) -> dict[int, Expression]:
    if id(tree) not in seen:
        for operand in tree.operands if isinstance(tree, Operation) else ():
            _visited(operand, seen)
        seen[id(tree)] = tree
    return seen


def obstacle(tree: Expression) -> str | None:
    """Why `tree` cannot run on columns."""
    parts = distinct_parts(tree)
    for part in parts:
        if isinstance(part, Operation) and part.operator == "Opaque":
            return str(part.detail)
    for part in parts:
        if isinstance(part, Constant) and not pure.is_plain_value(part.value):
            return f"it uses a {'long ' * (part.kind in (str, bytes))}{part.kind.__name__}"
    return None


def lower(function: Any, *arguments: Expression, may_edit: bool = False) -> Expression:
    """With `may_edit`, nothing but the function sees its arguments again."""
    with suppress(RecursionError):
        tree = _Lowering(arguments if may_edit else ()).call(function, arguments, {})
        if _depth_of(tree) <= _DEEPEST_TREE:
            return tree
    return opaque("it is too long", *arguments)


def _depth_of(tree: Expression) -> int:
    depths: dict[int, int] = {}
    for part in distinct_parts(tree):
        operands = part.operands if isinstance(part, Operation) else ()
        depths[id(part)] = 1 + max((depths[id(operand)] for operand in operands), default=0)
    return depths[id(tree)]


def _name_of(function: Any) -> str:
    name = function.name if type(function) is pure.Method else getattr(function, "__name__", None)
    return str(name or type(function).__name__)


def _updated(dicts: Sequence[Expression], fields: Mapping[str, Expression]) -> Expression:
    """A new dict, as `{**first, **second, "name": value}` makes it."""
    items = [*((None, it) for it in dicts), *fields.items()]
    parts = tuple(part for key, value in items for part in (constant(key), value))
    return Operation("Dict", parts, tuple(key is None for key, _ in items))


def _applied(function: Any, operands: Sequence[Expression]) -> Expression:
    if (name := pure.kernel_name(function)) is None:
        return opaque(f"it calls {_name_of(function)}", *operands)
    match name, operands:
        case "min" | "max", (first, second):
            is_better = _applied(operator.lt if name == "min" else operator.gt, (second, first))
            return Operation("IfExp", (is_better, second, first))
        case "or_", (left, Operation("Dict") as right) if path_of(left):
            return _updated([left, right], {})
        case "is_not", _:
            return _applied(operator.not_, [_applied(operator.is_, operands)])
        case "is_", _ if not any(
            isinstance(it, Constant) and it.kind in (bool, type(None)) for it in operands
        ):
            return opaque("it compares by identity", *operands)
        case "neg", (Constant(number, kind),) if kind in (int, float):
            return constant(-number)
        case "getitem", (Constant(table, kind), Constant(key, key_kind)) if (kind, key_kind) == (
            dict,
            str,
        ) and key in table:
            return Captured(table[key], type(table[key]))
        case _, (_, size, *_) if name in pure.GROWING:
            if not (
                isinstance(size, Constant)
                and size.kind in (int, float)
                and abs(size.value) <= pure.LONGEST_CONSTANT
            ):
                return opaque(f"{name.lstrip('.')} may give very large values", *operands)
    return Operation(name, tuple(operands), function)


def _attribute(owner: Expression, name: str) -> Expression:
    if isinstance(owner, Constant):
        if isinstance(owner.value, type) and pure.kernel_name(known := getattr(owner.value, name, None)):
            return constant(known)
        found = inspect.getattr_static(owner.value, name, _attribute)
        # A property or a method would run the class's own code.
        is_stored = owner.kind is ModuleType or not hasattr(type(found), "__get__")
        is_usual = (
            owner.kind in (ModuleType, type, SimpleNamespace)
            or inspect.getattr_static(owner.kind, "__getattribute__") is object.__getattribute__
        )
        if found is not _attribute and is_stored and is_usual:
            return Captured(found, type(found))
    if name in pure.ATTRIBUTES:
        return Operation("." + name, (owner,), operator.attrgetter(name))
    return opaque(f"it reads the attribute {name}", owner)


class _Lowering:
    def __init__(self, editable: Sequence[Expression]) -> None:
        self._editable = editable
        self._depth = self._operations = 0

    def call(self, function: Any, given: Sequence[Expression], named: Mapping[str, Expression]) -> Expression:
        everything = *given, *named.values()
        if type(function) is functools.partial:
            bound = {name: Captured(value, type(value)) for name, value in function.keywords.items()}
            return self.call(
                function.func, [*(Captured(it, type(it)) for it in function.args), *given], {**bound, **named}
            )
        if function is json.loads and len(given) == len(everything) == 1:
            return opaque(WHOLE_JSON, *everything)
        if type(function) is operator.itemgetter and len(given) == len(everything) == 1:
            members = tuple(member(given[0], key) for key in function.__reduce__()[1])
            return members[0] if len(members) == 1 else Operation("Tuple", members)
        is_copy = function is dict or (
            type(function) is pure.Method and function.name == "copy" and not named
        )
        if is_copy and everything and len(given) <= 1 and all(map(path_of, given)):
            return _updated(given, named)
        if type(function) is FunctionType:
            return self._inlined(function, given, named)
        plain = _applied(function, given)
        if not named:
            return plain
        values = {name: it.value for name, it in named.items() if isinstance(it, Constant)}
        is_simple = len(values) == len(named) and all(map(pure.is_plain_value, values.values()))
        if not (is_simple and pure.kernel_name(function) not in (None, *pure.GROWING)):
            return opaque(f"it calls {_name_of(function)}", *everything)
        return Operation("", tuple(given), functools.partial(function, **values))

    def _inlined(
        self, function: FunctionType, given: Sequence[Expression], named: Mapping[str, Expression]
    ) -> Expression:
        everything = *given, *named.values()
        tree = analyse(function, function.__code__.co_argcount, reads_source=True)
        if tree is None or self._depth >= _DEEPEST_HELPER:
            what = f"its helper {function.__name__}" if self._depth else "it"
            return opaque(f"{what} is more than assignments and returns, or has no source", *everything)
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(*given, **named)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            outer = {name: cell.cell_contents for name, cell in cells}
        except (TypeError, ValueError):
            return opaque(f"it calls {function.__name__}", *everything)
        names: dict[str, Expression] = dict(bound.arguments)
        for name, parameter in bound.signature.parameters.items():
            names.setdefault(name, Captured(parameter.default, type(parameter.default)))
        scopes = {"cell": outer, "global": function.__globals__, "builtin": vars(builtins)}
        # Arguments are evaluated even if the helper does not use them.
        first: list[Expression] = [it for it in everything if isinstance(it, Operation)]
        self._depth += 1
        for assignment in tree.assignments:
            *targets, value = assignment.operands
            first.append(value := self._lowered(value, names, scopes))
            if sets_a_field(assignment):
                first.append(self._with_field(targets[0], value, names, everything))
                continue
            for target in targets:
                first += _bind(target, value, names)
        result = self._lowered(tree.result, names, scopes)
        self._depth -= 1
        return Operation("Then", (*first, result)) if first else result

    def _with_field(
        self, target: Any, value: Expression, names: dict[str, Expression], given: Sequence[Expression]
    ) -> Expression:
        """Setting a field is as making a new dict, if nothing else holds the old one."""
        name, key = target.operands[0].name, target.operands[1].value
        old = names.get(name)
        if any(old is it for it in given):
            is_own = self._depth == 1 and any(old is it for it in self._editable)
        else:
            is_own = isinstance(old, Operation) and old.operator == "Dict"
        others = [value, *(it for other, it in names.items() if other != name)]
        if old is None or not is_own or any(_may_hold(it, old) for it in others):
            return opaque("it edits a dict that may be held elsewhere", value, *names.values())
        names[name] = _updated([old], {key: value})
        return names[name]

    def _lowered(
        self, tree: Expression, names: dict[str, Expression], scopes: Mapping[str, Mapping[str, Any]]
    ) -> Expression:
        if isinstance(tree, Constant):
            return tree
        if isinstance(tree, Variable):
            if tree.name in names:
                return names[tree.name]
            if tree.name not in (scope := scopes.get(tree.scope, {})):
                return opaque(f"{tree.name} is not set")
            return Captured(scope[tree.name], type(scope[tree.name]))
        if (operations := self._operations + 1) > _MOST_OPERATIONS:
            raise RecursionError
        self._operations = operations
        detail: Any = tree.detail
        if tree.operator == "GeneratorExp":  # It may run after the names have changed.
            return opaque("it keeps a generator expression", *names.values())
        if tree.operator in COMPREHENSIONS:
            return self._comprehension(tree, dict(names), scopes)
        if tree.operator == "Call":
            return self._call(tree, lambda part: self._lowered(part, names, scopes))
        operands = tuple(self._lowered(operand, names, scopes) for operand in tree.operands)
        match tree.operator:
            case "Attribute":
                return _attribute(operands[0], detail)
            case "Compare":
                tests = tuple(map(_compared, detail, operands, operands[1:]))
                return _chained("And", tests)
            case "And" | "Or":
                return _chained(tree.operator, operands)
            case "FormattedValue":
                value = _applied(_CONVERSIONS[detail], operands[:1]) if detail > 0 else operands[0]
                return _applied(format, (value, *operands[1:]))
            case "JoinedStr":
                return functools.reduce(lambda *two: _applied(operator.add, two), operands or [constant("")])
            case "Slice" | "Set" if all(isinstance(it, Constant) and it.kind in SCALARS for it in operands):
                values = [it.value for it in operands if isinstance(it, Constant)]
                return constant(slice(*values) if tree.operator == "Slice" else set(values))
            case name if name in FORMS and not _has_star(tree):
                return Operation(name, operands, detail)
            case name if name in pure.OPERATORS:
                return _applied(pure.OPERATORS[name], operands)
        return opaque(f"it has a {tree.operator.lower()} expression", *operands)

    def _call(self, tree: Operation, lowered: Callable[[Expression], Expression]) -> Expression:
        callee, keywords = tree.operands[0], cast("tuple[Any, ...]", tree.detail)
        match tree.operands:
            case _, Operation("GeneratorExp", parts, counts) if not keywords and _consumes(callee, lowered):
                items = lowered(Operation("ListComp", parts, counts))
                match lowered(callee), items:
                    case Constant(test), Operation("List", members) if test is any or test is all:
                        truths = [_applied(bool, [it]) for it in members]
                        return _chained("Or" if test is any else "And", truths)
                operands = [items]
            case _:
                operands = list(map(lowered, tree.operands[1:]))
        count = len(operands) - len(keywords)
        given, named = operands[:count], dict(zip(keywords, operands[count:], strict=True))
        if None in keywords or _has_star(tree):
            return opaque("it spreads the arguments of a call", lowered(callee), *operands)
        if isinstance(callee, Operation) and callee.operator == "Attribute":
            owner, name = lowered(callee.operands[0]), str(callee.detail)
            if not isinstance(function := _attribute(owner, name), Constant):
                return self.call(pure.Method(name), [owner, *given], named)
        elif not isinstance(function := lowered(callee), Constant):
            return opaque("it calls a value", function, *operands)
        return self.call(function.value, given, named)

    def _comprehension(
        self, tree: Operation, names: dict[str, Expression], scopes: Mapping[str, Mapping[str, Any]]
    ) -> Expression:
        """It is written out if its items are known, and otherwise loops over a dict's fields or a list."""

        def passes(conditions: Sequence[Expression]) -> Expression:
            return _chained(
                "And", [self._lowered(it, names, scopes) for it in conditions] or [constant(True)]
            )

        is_dict = tree.operator == "DictComp"
        element, parts = Operation("Tuple", tree.operands[: 1 + is_dict]), tree.operands[1 + is_dict :]
        match parts:
            case Variable(_, name), items if known := _known_items(self._lowered(items, names, scopes)):
                made = [
                    self._lowered(part, names | {name: it}, scopes)
                    for it in known
                    for part in element.operands
                ]
                return (
                    Operation("Dict", tuple(made), (False,) * len(known))
                    if is_dict
                    else Operation("List", tuple(made))
                )
            case Operation("Tuple", (Variable(_, first), Variable(_, second))), Operation(
                "Call", (Operation("Attribute", (owner,), "items"),)
            ), *conditions if is_dict and len(cast("Sequence[int]", tree.detail)) == 1:
                whole = self._lowered(owner, names, scopes)
                names |= {
                    first: (key := Variable("local", "key")),
                    second: (item := Variable("local", "item")),
                }
                test, made = passes(conditions), [self._lowered(it, names, scopes) for it in element.operands]
                return Operation("EachField", (whole, key, item, test, *made))
        loops = []
        for count in cast("tuple[int, ...]", tree.detail):
            (target, items, *conditions), parts = parts[: count + 2], parts[count + 2 :]
            item, items = Variable("local", "item"), self._lowered(items, names, scopes)
            checks = _bind(target, item, names)
            loops.append((items, item, Operation("Then", (*checks, passes(conditions)))))
        result = self._lowered(element if is_dict else element.operands[0], names, scopes)
        for loop in reversed(loops):
            result = Operation("Each", (*loop, result))
        if is_dict:
            return opaque("its dict's keys are not known", result)
        return result if len(loops) == 1 else opaque("it has nested loops", result)


def _consumes(callee: Expression, lowered: Callable[[Expression], Expression]) -> bool:
    if isinstance(callee, Operation) and callee.operator == "Attribute":
        owner = lowered(callee.operands[0])
        return callee.detail == "join" and isinstance(owner, Constant) and owner.kind is str
    function = lowered(callee)
    return isinstance(function, Constant) and any(function.value is it for it in _CONSUMERS)


def _known_items(items: Expression) -> Sequence[Expression]:
    """If they are few and all constants, so that a loop over them can be written out."""
    found: Sequence[Expression] = ()
    if isinstance(items, Operation) and items.operator == "Tuple":
        found = items.operands
    elif isinstance(items, Operation) and items.operator == "List":
        # As `Captured`, since an opaque call may have changed it.
        found = [Captured(*it) if isinstance(it, Constant) else it for it in items.operands]
    elif isinstance(items, Constant) and items.kind in (tuple, list):
        found = [Captured(it, type(it)) for it in items.value[: _MOST_UNROLLED + 1]]
    are_known = all(isinstance(it, Constant) and it.kind in SCALARS for it in found)
    return found if are_known and len(found) <= _MOST_UNROLLED else ()


def _may_hold(tree: Expression, whole: Expression) -> bool:
    """Whether `tree` does more with `whole` than read its fields."""
    if tree is whole or not isinstance(tree, Operation):
        return tree is whole
    users = (it for it in distinct_parts(tree) if isinstance(it, Operation))
    return any(
        operand is whole for it in users for operand in it.operands[it.operator in ("getitem", ".get") :]
    )


def _has_star(tree: Operation) -> bool:
    return any(isinstance(part, Operation) and part.operator == "Starred" for part in tree.operands)


def _chained(name: str, operands: Sequence[Expression]) -> Expression:
    return Operation(name, (operands[0], _chained(name, operands[1:]))) if operands[1:] else operands[0]


def _compared(name: str, left: Expression, right: Expression) -> Expression:
    if name in ("NotIn", "IsNot"):
        return _applied(operator.not_, [_compared(name.replace("Not", ""), left, right)])
    return _applied(pure.OPERATORS[name], (right, left) if name == "In" else (left, right))


def _bind(target: Expression, value: Expression, names: dict[str, Expression]) -> list[Expression]:
    """Returns the checks that the assignment makes."""
    if isinstance(target, Variable):
        names[target.name] = value
        return []
    assert isinstance(target, Operation)
    if target.operator not in ("Tuple", "List"):
        refused = opaque("it unpacks with a star", value)
        names.update((part.name, refused) for part in walk(target) if isinstance(part, Variable))
        return [refused]
    whole = Operation("Unpack", (value,), len(target.operands))
    inner = (_bind(part, member(whole, n), names) for n, part in enumerate(target.operands))
    return [whole, *(check for checks in inner for check in checks)]

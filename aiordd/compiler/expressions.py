"""The expression tree: what a simple function does, in a form that any back end can compile."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

Scope: TypeAlias = Literal["argument", "local", "cell", "global", "builtin", "loop"]


class Constant(NamedTuple):
    value: Any
    # So that 1, 1.0 and True are different constants.
    kind: type


class Variable(NamedTuple):
    """A name in the function, or, with the scope "loop", one that a back end has made."""

    scope: Scope
    name: str


class Operation(NamedTuple):
    """`operator` is the name that Python's `ast` has for it, such as "Add", "Subscript" or "Call"."""

    operator: str
    operands: tuple["Expression", ...]
    # An attribute's name, a call's keywords, a comparison's operators, or an f-string's conversion.
    detail: Hashable = None
    # Its first and last line in the function's file, for tracebacks.
    lines: tuple[int, int] | None = None


Expression: TypeAlias = Constant | Variable | Operation

COMPREHENSIONS = ("ListComp", "DictComp", "GeneratorExp")


class Function(NamedTuple):
    parameters: tuple[Variable, ...]
    # Each is an "Assign" of its last operand to the others.
    assignments: tuple[Operation, ...]
    result: Expression


def constant(value: Any) -> Constant:
    return Constant(value, type(value))


def walk(*trees: Expression) -> Iterator[Expression]:
    for tree in trees:
        yield tree
        if isinstance(tree, Operation):
            yield from walk(*tree.operands)


def can_be_inlined(function: Function) -> bool:
    """Not with a comprehension, whose scope would be lost, nor if it sets a field."""
    operations = (it for it in walk(*function.assignments, function.result) if isinstance(it, Operation))
    return not any(it.operator in COMPREHENSIONS or sets_a_field(it) for it in operations)


def sets_a_field(tree: Operation) -> bool:
    return tree.operator == "Assign" and getattr(tree.operands[0], "operator", None) == "Subscript"


def _is_starred(tree: Expression) -> bool:
    return isinstance(tree, Operation) and tree.operator == "Starred"


def as_members(tree: Expression) -> tuple[Expression, Expression] | None:
    """The two members of a pair that is written out."""
    match tree:
        case Operation("Tuple", (first, second)) if not any(map(_is_starred, (first, second))):
            return first, second
    return None


def substitute(tree: Expression, values: Mapping[Expression, Expression]) -> Expression:
    """`tree` with `values` for its variables. A pair given there is not made where only a member is used."""
    if not isinstance(tree, Operation):
        return values.get(tree, tree)
    match tree:
        case Operation("Subscript", (Variable() as pair, Constant(0 | 1 as index, kind))) if kind in (
            int,
            bool,
        ):
            if pair in values and (members := as_members(values[pair])):
                return members[index]
    return tree._replace(operands=tuple(substitute(operand, values) for operand in tree.operands))

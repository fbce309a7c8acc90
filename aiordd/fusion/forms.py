"""How a fused loop applies a function: by a call, as an operator, or by taking in its body."""

import ast
import builtins
import operator
from dataclasses import dataclass
from itertools import permutations
from typing import Any, TypeAlias

from aiordd.fusion.inlining import Body, body_of

_SUM = "{0} + {1}"
_OPERATORS: dict[Any, str] = {
    operator.add: _SUM,
    operator.mul: "{0} * {1}",
    operator.or_: "{0} | {1}",
    operator.and_: "{0} & {1}",
    min: "{1} if {1} < {0} else {0}",
    max: "{1} if {1} > {0} else {0}",
}


@dataclass(frozen=True)
class Inlined:
    body: Body
    parameters: tuple[str, ...]
    local_names: tuple[str, ...]
    cells: tuple[str, ...]
    module_names: tuple[str, ...]
    builtin_names: tuple[str, ...]


# How a function is applied: by a call (None), as an operator's template, or as its own expression.
Form: TypeAlias = Inlined | str | None


def form_of(function: Any, arity: int, inline: bool, in_sink: bool) -> Form:
    if arity == 2 and (template := next((t for f, t in _OPERATORS.items() if f is function), None)):
        return template
    if arity == 1 and type(function) is operator.itemgetter:
        items = function.__reduce__()[1]
        return f"{{0}}[{items[0]}]" if len(items) == 1 and type(items[0]) is int else None
    if not inline or (body := body_of(function, arity)) is None or (in_sink and body.assignments):
        return None
    code = function.__code__
    names = {
        node.id
        for tree in (*body.assignments, body.result)
        for node in ast.walk(tree)
        if isinstance(node, ast.Name)
    }
    outer = sorted(names.difference(code.co_varnames, code.co_freevars))
    in_module = tuple(name for name in outer if name in function.__globals__)
    built_in = tuple(name for name in outer if name not in in_module)
    if not all(hasattr(builtins, name) for name in built_in):
        return None
    return Inlined(
        body, code.co_varnames[:arity], code.co_varnames[arity:], code.co_freevars, in_module, built_in
    )


def returns_first(form: Form) -> bool:
    return isinstance(form, Inlined) and getattr(form.body.result, "id", None) == form.parameters[0]


def adds(form: Form) -> bool:
    if not isinstance(form, Inlined):
        return form == _SUM
    return ast.unparse(form.body.result) in (_SUM.format(*names) for names in permutations(form.parameters))


def simple_constant(tree: ast.expr) -> str | None:
    is_simple = isinstance(tree, ast.Constant) and (tree.value is None or tree.value in (0, 1))
    return ast.unparse(tree) if is_simple else None


def paired_with(form: Form) -> str | None:
    """The constant, if all that a function does is to put one beside its argument."""
    match form:
        case Inlined(Body((), ast.Tuple([ast.Name(name), second])), (parameter,)) if name == parameter:
            return simple_constant(second)
    return None

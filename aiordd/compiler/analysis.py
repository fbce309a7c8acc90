"""Turns a function into an expression tree, if what it does is known for certain."""

import ast
import builtins
import functools
import operator
from collections.abc import Mapping
from types import CodeType
from typing import Any

from aiordd.compiler.expressions import Expression, Function, Operation, Scope, Variable, constant, walk
from aiordd.compiler.source import Body, body_of, loop_names
from aiordd.shipping.functions import names_in

_A, _B = Variable("argument", "a"), Variable("argument", "b")
_OF_TWO: list[tuple[Any, Expression]] = [
    (operator.add, Operation("Add", (_A, _B))),
    (operator.mul, Operation("Mult", (_A, _B))),
    (operator.or_, Operation("BitOr", (_A, _B))),
    (operator.and_, Operation("BitAnd", (_A, _B))),
    (min, Operation("IfExp", (Operation("Compare", (_B, _A), ("Lt",)), _B, _A))),
    (max, Operation("IfExp", (Operation("Compare", (_B, _A), ("Gt",)), _B, _A))),
]


def analyse(function: Any, arity: int, *, reads_source: bool) -> Function | None:
    """Without `reads_source`, only the standard library's operators are known, which costs nothing."""
    if arity == 2 and (result := next((tree for known, tree in _OF_TWO if known is function), None)):
        return Function((_A, _B), (), result)
    if arity == 1 and type(function) is operator.itemgetter:
        match function.__reduce__()[1]:
            case (item,) if type(item) in (int, str):
                return Function((_A,), (), Operation("Subscript", (_A, constant(item))))
    if not reads_source or (body := body_of(function, arity)) is None:
        return None
    code = function.__code__
    return _function(body, code, frozenset(function.__globals__.keys() & names_in(code)))


@functools.lru_cache(maxsize=512)
def _function(body: Body, code: CodeType, in_module: frozenset[str]) -> Function | None:
    scopes: dict[str, Scope] = dict.fromkeys(in_module, "global")
    scopes |= dict.fromkeys(code.co_freevars, "cell")
    scopes |= dict.fromkeys(code.co_varnames + code.co_cellvars, "local")
    scopes |= dict.fromkeys(code.co_varnames[: code.co_argcount], "argument")
    parameters = tuple(Variable("argument", name) for name in code.co_varnames[: code.co_argcount])
    function = Function(
        parameters, tuple(_operation(a, scopes) for a in body.assignments), _tree(body.result, scopes)
    )
    variables = (tree for tree in walk(*function.assignments, function.result) if isinstance(tree, Variable))
    return function if all(v.scope != "builtin" or hasattr(builtins, v.name) for v in variables) else None


def _tree(node: ast.AST | None, scopes: Mapping[str, Scope]) -> Expression:
    if node is None or isinstance(node, ast.Constant):
        return constant(node and node.value)
    if isinstance(node, ast.Name):
        return Variable(scopes.get(node.id, "builtin"), node.id)
    return _operation(node, scopes)


def _operation(node: Any, scopes: Mapping[str, Scope]) -> Operation:
    name = type(getattr(node, "op", node)).__name__
    detail: Any = None
    children: list[Any] = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    match node:
        case ast.Attribute():
            detail = node.attr
        case ast.Compare():
            detail = tuple(type(comparison).__name__ for comparison in node.ops)
        case ast.Call():
            detail = tuple(keyword.arg for keyword in node.keywords)
            children += [keyword.value for keyword in node.keywords]
        case ast.Dict():
            # Keys and values in turn; `detail` says which values are spread with `**`, and have no key.
            detail = tuple(key is None for key in node.keys)
            children = [part for pair in zip(node.keys, node.values, strict=True) for part in pair]
        case ast.ListComp() | ast.DictComp() | ast.GeneratorExp():
            # The element, or the key and the value, and then each loop's target, items and conditions.
            detail = tuple(len(loop.ifs) for loop in node.generators)
            children += [part for loop in node.generators for part in (loop.target, loop.iter, *loop.ifs)]
            scopes = {**dict.fromkeys(loop_names(node), "local"), **scopes}
        case ast.Slice():
            children = [node.lower, node.upper, node.step]
        case ast.FormattedValue():
            detail = node.conversion
    return Operation(
        name, tuple(_tree(child, scopes) for child in children), detail, (node.lineno, node.end_lineno)
    )

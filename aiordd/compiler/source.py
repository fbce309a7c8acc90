"""Finds the body of a simple function, from which its expression tree is made.

The source is only a guess at what the function does. It is used if it compiles to the function's own
bytecode, and holds nothing whose meaning depends on having a frame of its own.
"""

import ast
import functools
import linecache
from collections.abc import Iterator
from itertools import count, takewhile
from types import CodeType, FunctionType
from typing import NamedTuple

from aiordd.shipping.functions import names_in

_PLAIN_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.IfExp, ast.Compare, ast.Call, ast.keyword, ast.Starred),
    *(ast.Dict, ast.Set, ast.List, ast.Tuple, ast.JoinedStr, ast.FormattedValue, ast.Constant),
    *(ast.Attribute, ast.Subscript, ast.Slice, ast.Name, ast.Load),
    *(ast.ListComp, ast.DictComp, ast.GeneratorExp, ast.comprehension, ast.Store),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)
_TARGET_NODES = (ast.Name, ast.Tuple, ast.List, ast.Starred, ast.Store)
_FRAME_NAMES = frozenset(
    {"locals", "vars", "globals", "dir", "eval", "exec", "super", "breakpoint", "__class__"}
    | {"_getframe", "currentframe", "stack", "query", "extract_stack", "format_stack", "print_stack"}
)
_VARIADIC_OR_SUSPENDING = 0x04 | 0x08 | 0x20 | 0x80 | 0x200
# Each `if` nests the expression deeper, and may repeat what follows it.
_MOST_CHOICES = 32

Definition = ast.Lambda | ast.FunctionDef


@functools.lru_cache(maxsize=16)
def _definitions(file: str) -> dict[int, list[Definition]]:
    found: dict[int, list[Definition]] = {}
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            found.setdefault(node.lineno, []).append(node)
    return found


class Body(NamedTuple):
    """Assignments to local names or to their fields, and then the result."""

    assignments: tuple[ast.Assign, ...]
    result: ast.expr


def _body(definition: Definition, code: CodeType) -> Body | None:
    if isinstance(definition, ast.Lambda):
        return Body((), definition.body) if _is_plain(definition.body, set()) else None
    statements = definition.body[ast.get_docstring(definition) is not None :]
    leading = list(takewhile(lambda statement: isinstance(statement, ast.Assign), statements))
    # A name read before it is set would see the last record's value.
    local = {*code.co_varnames, *code.co_cellvars}.difference(code.co_varnames[: code.co_argcount])
    unset = set(local)
    assignments = []
    for statement in leading:
        if not isinstance(statement, ast.Assign) or not _is_plain(statement.value, unset):
            return None
        match statement.targets:
            case [ast.Subscript(ast.Name(name), ast.Constant(str()))] if name not in unset:
                assignments.append(statement)
                continue
        targets = [node for target in statement.targets for node in ast.walk(target)]
        names = {node.id for node in targets if isinstance(node, ast.Name)}
        if not all(isinstance(node, _TARGET_NODES) for node in targets):
            return None
        if not names <= local:
            return None
        unset -= names
        assignments.append(statement)
    result = _returned(statements[len(leading) :], count())
    return Body(tuple(assignments), result) if result and _is_plain(result, unset) else None


def _returned(statements: list[ast.stmt], choices: Iterator[int]) -> ast.expr | None:
    """Statements that only choose what to return, as one expression."""
    match statements:
        case []:
            return ast.Constant(None)
        case [ast.Return(value), *_]:
            return value or ast.Constant(None)
        case [ast.If(test, body, otherwise) as choice, *rest] if next(choices) < _MOST_CHOICES:
            first, second = _returned(body + rest, choices), _returned(otherwise + rest, choices)
            return first and second and ast.copy_location(ast.IfExp(test, first, second), choice)
    return None


def loop_names(expression: ast.AST) -> set[str]:
    """The names that its comprehensions set."""
    names = (node for node in ast.walk(expression) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _is_plain(expression: ast.expr, unset: set[str]) -> bool:
    unset = unset - loop_names(expression)
    return all(
        isinstance(node, _PLAIN_NODES) and getattr(node, "id", None) not in unset
        for node in ast.walk(expression)
    )


def _compiles_to(definition: Definition, code: CodeType, imported: str) -> bool:
    statement = definition if isinstance(definition, ast.FunctionDef) else ast.Expr(definition)
    module = ast.parse(f"{imported}\ndef outer({', '.join(code.co_freevars)}): pass")
    outer = module.body[-1]
    assert isinstance(outer, ast.FunctionDef)
    outer.body = [statement]
    compiled = compile(ast.fix_missing_locations(module), "", "exec", dont_inherit=True)
    (enclosing,) = (constant for constant in compiled.co_consts if isinstance(constant, CodeType))
    return any(
        isinstance(candidate, CodeType) and _essence(candidate) == _essence(code)
        for candidate in enclosing.co_consts
    )


def _essence(code: CodeType) -> object:
    # repr tells 1 from 1.0 and True, which are equal.
    constants = [
        _essence(c)
        if isinstance(c, CodeType)
        else sorted(map(repr, c))
        if isinstance(c, frozenset)
        else repr(c)
        for c in code.co_consts
    ]
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars


@functools.lru_cache(maxsize=512)
def _verified_body(code: CodeType, file: str, modules: tuple[str, ...]) -> Body | None:
    if code.co_flags & _VARIADIC_OR_SUSPENDING or code.co_kwonlyargcount:
        return None
    if _FRAME_NAMES.intersection([*names_in(code), *code.co_freevars]):
        return None
    for definition in _definitions(file).get(code.co_firstlineno, ()):
        if (body := _body(definition, code)) is None:
            continue
        # The compiler calls a method differently when it knows that the name was imported.
        for imported in {"", "\n".join(f"import {name}" for name in modules)}:
            if _compiles_to(definition, code, imported):
                return body
    return None


def body_of(function: object, arity: int) -> Body | None:
    """What `function` does, or None if that is not known for certain."""
    if type(function) is not FunctionType or function.__code__.co_argcount != arity:
        return None
    code = function.__code__
    modules = tuple(name for name in names_in(code) if isinstance(function.__globals__.get(name), type(ast)))
    return _verified_body(code, code.co_filename, modules)

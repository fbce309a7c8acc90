"""Finds the expression that a simple function returns, so that a fused loop can do without the call.

The source is only a guess at what the function does. It is used if it compiles to the function's own
bytecode, and holds nothing whose meaning depends on having a frame of its own.
"""

import ast
import copy
import functools
import linecache
from types import CodeType, FunctionType

_PLAIN_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.IfExp, ast.Compare, ast.Call, ast.keyword, ast.Starred),
    *(ast.Dict, ast.Set, ast.List, ast.Tuple, ast.JoinedStr, ast.FormattedValue, ast.Constant),
    *(ast.Attribute, ast.Subscript, ast.Slice, ast.Name, ast.Load),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)
_FRAME_NAMES = frozenset(
    {"locals", "vars", "globals", "dir", "eval", "exec", "super", "breakpoint", "__class__"}
    | {"_getframe", "currentframe", "stack", "query", "extract_stack", "format_stack", "print_stack"}
)
_VARIADIC_OR_SUSPENDING = 0x04 | 0x08 | 0x20 | 0x80 | 0x200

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


def _returned(definition: Definition) -> ast.expr | None:
    if isinstance(definition, ast.Lambda):
        return definition.body
    body = definition.body[1:] if ast.get_docstring(definition) is not None else definition.body
    return body[0].value if len(body) == 1 and isinstance(body[0], ast.Return) else None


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
    constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else repr(c) for c in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars


@functools.lru_cache(maxsize=512)
def _expression(code: CodeType, file: str, modules: tuple[str, ...]) -> ast.expr | None:
    if code.co_flags & _VARIADIC_OR_SUSPENDING or code.co_kwonlyargcount:
        return None
    if _FRAME_NAMES.intersection(code.co_names + code.co_freevars):
        return None
    for definition in _definitions(file).get(code.co_firstlineno, ()):
        body = _returned(definition)
        if body is None or not all(isinstance(node, _PLAIN_NODES) for node in ast.walk(body)):
            continue
        # The compiler calls a method differently when it knows that the name was imported.
        for imported in {"", "\n".join(f"import {name}" for name in modules)}:
            if _compiles_to(definition, code, imported):
                return body
    return None


def expression_of(function: object, arity: int) -> ast.expr | None:
    """What `function` returns, or None if that is not known for certain. The tree is shared: copy it."""
    if type(function) is not FunctionType or function.__code__.co_argcount != arity:
        return None
    code = function.__code__
    modules = tuple(name for name in code.co_names if isinstance(function.__globals__.get(name), type(ast)))
    return _expression(code, code.co_filename, modules)


def substitute(body: ast.expr, names: dict[str, str], line_offset: int) -> ast.expr:
    """A copy of `body` in which each name is replaced by the source given for it."""

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            replacement = ast.parse(names[node.id], mode="eval").body
            for part in ast.walk(replacement):
                ast.copy_location(part, node)
            return replacement

    copied: ast.expr = Substitution().visit(copy.deepcopy(body))
    return ast.increment_lineno(copied, line_offset)

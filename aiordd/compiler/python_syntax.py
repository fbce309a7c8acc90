"""The Python back end's first half: an expression tree as Python's own syntax tree."""

import ast
from typing import Any, cast

from aiordd.compiler.expressions import Constant, Expression, Operation, Variable


def to_syntax(tree: Expression, line_offset: int, stores: bool = False) -> Any:
    """Variables must all be the loop's by now. A part with lines keeps them, moved by `line_offset`."""
    if isinstance(tree, Constant):
        return ast.Constant(tree.value)
    context = ast.Store() if stores else ast.Load()
    if isinstance(tree, Variable):
        return ast.Name(tree.name, context)
    targets = len(tree.operands) - 1 if tree.operator == "Assign" else len(tree.operands) * stores
    node = _node(
        tree, [to_syntax(part, line_offset, n < targets) for n, part in enumerate(tree.operands)], context
    )
    if tree.lines is not None:
        node.lineno, node.end_lineno = (line + line_offset for line in tree.lines)
        node.col_offset = node.end_col_offset = 0
    return node


def _node(tree: Operation, parts: list[Any], context: ast.expr_context) -> Any:
    kind, detail = getattr(ast, tree.operator), cast(Any, tree.detail)
    if issubclass(kind, ast.operator):
        return ast.BinOp(parts[0], kind(), parts[1])
    if issubclass(kind, ast.unaryop):
        return ast.UnaryOp(kind(), parts[0])
    if issubclass(kind, ast.boolop):
        return ast.BoolOp(kind(), parts)
    match tree.operator:
        case "Assign":
            return kind(parts[:-1], parts[-1])
        case "Attribute":
            return kind(parts[0], detail, context)
        case "Compare":
            return kind(parts[0], [getattr(ast, name)() for name in detail], parts[1:])
        case "Call":
            named = len(parts) - len(detail or ())
            return kind(parts[0], parts[1:named], list(map(ast.keyword, detail or (), parts[named:])))
        case "Dict":
            return kind(
                [None if spread else key for key, spread in zip(parts[::2], detail, strict=True)], parts[1::2]
            )
        case "FormattedValue":
            return kind(parts[0], detail, *parts[1:])
        case "Tuple" | "List":
            return kind(parts, context)
        case "Set" | "JoinedStr":
            return kind(parts)
        case "Subscript" | "Starred":
            return kind(*parts, context)
    return kind(*parts)

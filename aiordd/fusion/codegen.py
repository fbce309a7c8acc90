"""Generates one loop that takes each record through a run of plain steps and into a sink."""

import ast
import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, Literal, TypeAlias

from aiordd.core.pairs import as_pair
from aiordd.fusion.inlining import Body, body_of, substitute

StepKind: TypeAlias = Literal[
    "map", "filter", "flat_map", "map_values", "flat_map_values", "foreach", "key_by", "keys", "values"
]
SinkKind: TypeAlias = Literal["records", "take", "rows", "combine", "combine_first", "reduce"]

LOOP_FILE = "<fused steps>"
# An inlined expression keeps its own line number, plus this much for each slot up to its own.
LINES_PER_SLOT = 1_000_000

_OPERATORS: dict[Any, str] = {
    operator.add: "{0} + {1}",
    operator.mul: "{0} * {1}",
    operator.or_: "{0} | {1}",
    operator.and_: "{0} & {1}",
    min: "{1} if {1} < {0} else {0}",
    max: "{1} if {1} > {0} else {0}",
}


@dataclass(frozen=True)
class _Inlined:
    body: Body
    parameters: tuple[str, ...]
    local_names: tuple[str, ...]
    cells: tuple[str, ...]
    module_names: tuple[str, ...]
    builtin_names: tuple[str, ...]


# How a function is applied: by a call (None), as an operator's template, or as its own expression.
_Form: TypeAlias = _Inlined | str | None


@dataclass(frozen=True)
class _Program:
    template: FunctionType
    # For each line of the loop, the step that it belongs to.
    lines: list[int]


def _form(function: Any, arity: int, inline: bool, in_sink: bool) -> _Form:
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
    return _Inlined(
        body, code.co_varnames[:arity], code.co_varnames[arity:], code.co_freevars, in_module, built_in
    )


class _Writer:
    """Writes the loop's source. The current record is in one variable, or in two if it is a pair."""

    def __init__(self, forms: Sequence[_Form]) -> None:
        self.forms = forms
        self.source: list[str] = []
        self.lines: list[int] = []
        self.expressions: dict[str, ast.expr] = {}
        self.statements: dict[str, ast.stmt] = {}
        self.cells: list[str] = []
        self.depth = 3
        self.step = 0
        self.record: str | tuple[str, str] = "x"

    def line(self, text: str) -> None:
        self.source.append(" " * self.depth + text)
        self.lines.append(self.step)

    def loop(self, variable: str, iterable: str) -> None:
        self.line(f"for {variable} in {iterable}:")
        self.depth += 1
        self.line("if tick.due: yield")

    def call(self, slot: int, *arguments: str) -> str:
        form = self.forms[slot]
        if form is None:
            return f"f{slot}({', '.join(arguments)})"
        if isinstance(form, str):
            return f"({form.format(*arguments)})"
        names = dict(zip(form.parameters, arguments, strict=True))
        names |= {name: f"c{slot}_{name}" for name in form.cells}
        names |= {name: f"g{slot}[{name!r}]" for name in form.module_names}
        names |= {name: f"b_{name}" for name in form.builtin_names}
        self.cells += [f"c{slot}_{name}" for name in form.cells]
        names |= {name: f"l{slot}_{name}" for name in form.local_names}
        offset = (slot + 1) * LINES_PER_SLOT
        for number, assignment in enumerate(form.body.assignments):
            self.statements[f"s{slot}_{number}"] = substitute(assignment, names, offset)
            self.line(f"s{slot}_{number}")
        self.expressions[f"e{slot}"] = substitute(form.body.result, names, offset)
        return f"e{slot}"

    def whole(self) -> str:
        if isinstance(self.record, tuple):
            self.line(f"p{self.step} = ({self.record[0]}, {self.record[1]})")
            self.record = f"p{self.step}"
        return self.record

    def pair(self) -> tuple[str, str]:
        if isinstance(self.record, str):
            key, value = f"key{self.step}", f"value{self.step}"
            record = self.record
            self.line(f"try: {key}, {value} = {record} if type({record}) is tuple else as_pair({record})")
            self.line(f"except ValueError: as_pair({record})")
            self.record = key, value
        return self.record

    def apply(self, kind: StepKind) -> None:
        i = self.step
        if kind in ("keys", "values"):
            self.record = self.pair()[kind == "values"]
            return
        if kind == "map" and isinstance(self.record, tuple) and self.forms[i] in ("{0}[0]", "{0}[1]"):
            self.record = self.record[self.forms[i] == "{0}[1]"]
            return
        key, argument = self.pair() if kind.endswith("_values") else (None, self.whole())
        result = self.call(i, argument)
        body = self.expressions.get(f"e{i}")
        if kind == "filter":
            if isinstance(body, ast.Compare):
                self.line(f"if not {result}: continue")
            else:
                self.line(f"keep = {result}")
                self.line("if keep is not True:")
                self.line(" if not keep: continue")
                self.line(" if type(keep) not in settled: refuse_awaitable(keep)")
            return
        if kind == "map" and isinstance(body, ast.Tuple) and _is_pair(body):
            self.line(f"k{i}, v{i} = {result}")
            self.record = f"k{i}", f"v{i}"
            return
        self.line(f"x{i} = {result}")
        if kind.startswith("flat_map"):
            self.loop(f"y{i}", f"x{i} if type(x{i}) in settled else iterate(x{i}, {i})")
            self.record = f"y{i}" if key is None else (key, f"y{i}")
            return
        if kind == "foreach":
            self.line(f"if x{i} is not None: refuse_awaitable(x{i})")
            self.line("continue")
        elif body is None or isinstance(body, ast.Call | ast.IfExp | ast.BoolOp):
            self.line(f"if unchecked{i}: unchecked{i} = refuse_awaitable(x{i})")
        self.record = (f"x{i}", argument) if kind == "key_by" else f"x{i}" if key is None else (key, f"x{i}")

    def sink(self, kind: SinkKind) -> None:
        slot = self.step
        if kind == "rows":
            key, value = self.pair()
            self.line(f"state.append({key}); state.append({value})")
        elif kind in ("combine", "combine_first"):
            key, value = self.pair()
            created = value if kind == "combine_first" else self.call(slot + 1, value)
            if kind == "combine_first" and _returns_first(self.forms[slot]):
                self.line(f"state.setdefault({key}, {value})")
                return
            self.line(f"old = state.get({key}, nothing)")
            self.line(f"state[{key}] = {created} if old is nothing else {self.call(slot, 'old', value)}")
        elif kind == "reduce":
            record = self.whole()
            self.line(f"total = {record} if total is nothing else {self.call(slot, 'total', record)}")
        else:
            self.line(f"state.append({self.whole()})")
            if kind == "take":
                self.line("if len(state) >= limit: return")


def _returns_first(form: _Form) -> bool:
    return isinstance(form, _Inlined) and getattr(form.body.result, "id", None) == form.parameters[0]


def _is_pair(body: ast.Tuple) -> bool:
    return len(body.elts) == 2 and not any(isinstance(item, ast.Starred) for item in body.elts)


@functools.lru_cache(maxsize=256)
def _program(kinds: tuple[StepKind, ...], sink: SinkKind, forms: tuple[_Form, ...]) -> _Program:
    writer = _Writer(forms)
    writer.loop("x", "batch")
    for writer.step, kind in enumerate(kinds):
        writer.apply(kind)
    writer.step = len(kinds)
    writer.sink(sink)
    fixed = ["tick", "state", "limit", "nothing", "settled", "iterate", "refuse_awaitable", "failed"]
    fixed += [f"{letter}{slot}" for slot in range(len(forms)) for letter in "fg"]
    inlined = [form for form in forms if isinstance(form, _Inlined)]
    built_in = {name for form in inlined for name in form.builtin_names}
    # Defaults, since a local is the fastest kind of variable.
    defaults = [f"b_{name}={name}" for name in built_in] + ["type=type", "list=list", "len=len"]
    head = [
        f"def enclosing({', '.join(dict.fromkeys(writer.cells))}):",
        f" def loop({', '.join(fixed)}, batch, {', '.join(defaults)}):",
        "  " + "".join(f"unchecked{i} = " for i in range(len(kinds))) + "unchecked = True",
        "  total = state[0]" if sink == "reduce" else "  pass",
        "  try:",
    ]
    tail = ["  except GeneratorExit: raise", "  except BaseException as error: failed(error)"]
    tail += ["  state[0] = total"] * (sink == "reduce") + [" return loop"]

    class Placing(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return writer.expressions.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> ast.AST:
            return writer.statements.get(getattr(node.value, "id", "")) or self.generic_visit(node)

    tree = Placing().visit(ast.parse("\n".join(head + writer.source + tail)))
    namespace: dict[str, Any] = {"as_pair": as_pair}
    exec(compile(tree, LOOP_FILE, "exec", dont_inherit=True), namespace)
    template = namespace["enclosing"](*dict.fromkeys(writer.cells))
    return _Program(template, [0] * (len(head) + 1) + writer.lines)


def build_loop(
    kinds: Sequence[StepKind], sink: SinkKind, functions: Sequence[Any], arities: Sequence[int], inline: bool
) -> tuple[Callable[..., Any], list[Any], list[int]]:
    """The loop, the arguments that stand for `functions`, and what each of the loop's lines belongs to."""
    forms = tuple(
        _form(function, arities[slot], inline, slot >= len(kinds)) for slot, function in enumerate(functions)
    )
    program = _program(tuple(kinds), sink, forms)
    cells: dict[str, CellType] = {}
    arguments: list[Any] = []
    for slot, (function, form) in enumerate(zip(functions, forms, strict=True)):
        arguments += [function, getattr(function, "__globals__", None)]
        if isinstance(form, _Inlined):
            names = (f"c{slot}_{name}" for name in form.cells)
            cells.update(zip(names, function.__closure__ or (), strict=True))
    template = program.template
    closure = tuple(cells[name] for name in template.__code__.co_freevars)
    loop = FunctionType(template.__code__, template.__globals__, "loop", template.__defaults__, closure)
    return loop, arguments, program.lines

"""Generates one loop that takes each record through a run of plain steps and into a sink."""

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, Literal, TypeAlias

from aiordd.core.keys import PLAIN_HASH, count_keys
from aiordd.core.pairs import as_pair
from aiordd.core.sharing import SCALARS, own_copy
from aiordd.fusion.forms import Form, Inlined, adds, form_of, paired_with, returns_first, simple_constant
from aiordd.fusion.inlining import is_pair, only_takes_apart, substitute

StepKind: TypeAlias = Literal[
    "map", "filter", "flat_map", "map_values", "flat_map_values", "foreach", "key_by", "keys", "values"
]
SinkKind: TypeAlias = Literal[
    "records", "take", "rows", "dealt", "combine", "combine_first", "reduce", "fold"
]
# What a mutable record needs on its way to the sink: nothing, a `RefillGuard`, or a copy of its own.
Care: TypeAlias = Literal["guard", "copy"] | None

LOOP_FILE = "<fused steps>"
# An inlined expression keeps its own line number, plus this much for each slot up to its own.
LINES_PER_SLOT = 1_000_000

# A list up to this long is passed on in one step, and this many keys are counted in one.
_AT_ONCE = 1024


@dataclass(frozen=True)
class Program:
    template: FunctionType
    # For each line of the loop, the step that it belongs to.
    lines: list[int]
    key_variable: str


class _Writer:
    """Writes the loop's source. The current record is in one variable, or in two if it is a pair."""

    def __init__(self, forms: Sequence[Form], care: Care) -> None:
        self.care = care
        self.forms = forms
        self.source: list[str] = []
        self.lines: list[int] = []
        self.expressions: dict[str, ast.expr] = {}
        self.statements: dict[str, ast.stmt] = {}
        self.cells: list[str] = []
        # What is set once, before the loop.
        self.constants: dict[str, str] = {}
        self.pauses: list[int] = []
        self.counts = False
        self.depth = 3
        self.step = 0
        self.record: str | tuple[str, str] = "x"

    def line(self, text: str) -> None:
        self.source.append(" " * self.depth + text)
        self.lines.append(self.step)

    def loop(self, variable: str, iterable: str) -> None:
        self.line(f"for {variable} in {iterable}:")
        self.depth += 1
        self.pauses.append(len(self.source))
        self.line("if tick.due: yield")

    def append(self, target: str, item: str, then: str = "") -> None:
        """A `flat_map` whose list would only be copied, item by item, hands it over whole."""
        step = self.lines[self.pauses[-1]]
        if self.pauses[-1] == len(self.source) - 1 and item == f"y{step}":
            indent = " " * (self.depth - 1)
            whole = [f"if type(x{step}) is list and len(x{step}) <= {_AT_ONCE}:", f" {target} += x{step}"]
            whole += [f" {then}", " continue"]
            self.source[-2:-2] = [indent + text for text in whole]
            self.lines[-2:-2] = [self.step] * len(whole)
            self.pauses[-1] += len(whole)
        self.line(f"{target}.append({item})")

    def count(self, key: str) -> None:
        """Adding up ones is counting, which the standard library does in C."""
        self.counts = True
        self.constants["keys"] = "[]"
        self.append("keys", key, f"if len(keys) > {_AT_ONCE}: count_keys(state, keys)")
        for pause in self.pauses:
            self.source[pause] = self.source[pause].replace("yield", "count_keys(state, keys); yield")
            self.lines[pause] = self.step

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

    def argument(self, kind: StepKind) -> str:
        form = self.forms[self.step]
        in_parts = isinstance(form, Inlined) and only_takes_apart(form.body, form.parameters[0])
        if in_parts and isinstance(self.record, tuple) and kind != "key_by":
            return ", ".join(self.record)
        return self.whole()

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
        key, argument = self.pair() if kind.endswith("_values") else (None, self.argument(kind))
        if kind == "map" and (constant := paired_with(self.forms[i])) is not None:
            self.constants[f"v{i}"] = constant
            self.record = argument, f"v{i}"
            return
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
        if kind == "map" and is_pair(body):
            if (constant := simple_constant(body.elts[1])) is None:
                self.line(f"k{i}, v{i} = {result}")
            else:
                self.expressions[result], self.constants[f"v{i}"] = body.elts[0], constant
                self.line(f"k{i} = {result}")
            self.record = f"k{i}", f"v{i}"
            return
        self.line(f"x{i} = {result}")
        if kind.startswith("flat_map"):
            self.loop(f"y{i}", f"x{i} if type(x{i}) in settled else iterate(x{i})")
            self.record = f"y{i}" if key is None else (key, f"y{i}")
            return
        if kind == "foreach":
            self.line(f"if x{i} is not None: refuse_awaitable(x{i})")
            self.line("continue")
        elif body is None or isinstance(body, ast.Call | ast.IfExp | ast.BoolOp):
            self.line(f"if unchecked{i}: unchecked{i} = refuse_awaitable(x{i})")
        self.record = (f"x{i}", argument) if kind == "key_by" else f"x{i}" if key is None else (key, f"x{i}")

    def sink(self, kind: SinkKind) -> None:
        merges = kind in ("combine", "combine_first", "reduce", "fold")
        # A key is hashable, and so is taken to be immutable.
        keyed = kind in ("rows", "dealt", "combine", "combine_first")
        held = [] if not self.care else self.pair()[1:] if keyed else self.parts()
        mutable = [f"type({name}) not in scalars" for name in held if name not in self.constants]
        if mutable:
            # Under new names, since a `flat_map` uses the old ones again for its next item.
            fresh = [f"own{position}" for position in range(len(held))]
            names, given = ", ".join(fresh), ", ".join(held)
            treat = "own_copy" if self.care == "copy" else "guard.note"
            self.line(f"noted = {' or '.join(mutable)}")
            self.line(f"if noted: {names} = {treat}(({given}))")
            self.line(f"else: {names} = {given}")
            self.record = (
                (self.pair()[0], fresh[0]) if keyed else (fresh[0], fresh[1]) if fresh[1:] else fresh[0]
            )
        self._store(kind)
        # A merge may edit what it was given, so only what the steps do between two merges counts.
        if mutable and merges and self.care == "guard":
            self.line("if noted: guard.forget(); guard.resume()")

    def parts(self) -> Sequence[str]:
        return self.record if isinstance(self.record, tuple) else [self.record]

    def _store(self, kind: SinkKind) -> None:
        slot = self.step
        if kind == "rows":
            key, value = self.pair()
            self.line(f"state.append({key}); state.append({value})")
        elif kind == "dealt":
            key, value = self.pair()
            self.constants |= {"buckets, lane": "state.buckets, state.lane", "ways": "len(buckets)"}
            self.line(f"if type({key}) is lane: rows = buckets[{PLAIN_HASH.format(key)} % ways]")
            self.line("else: rows, lane = state.others, None")
            self.line(f"rows.append({key}); rows.append({value})")
        elif kind in ("combine", "combine_first"):
            key, value = self.pair()
            if kind == "combine_first" and self.constants.get(value) == "1" and adds(self.forms[slot]):
                self.count(key)
                return
            created = value if kind == "combine_first" else self.call(slot + 1, value)
            if kind == "combine_first" and returns_first(self.forms[slot]):
                self.line(f"state.setdefault({key}, {value})")
                return
            self.line(f"old = state.get({key}, nothing)")
            self.line(f"state[{key}] = {created} if old is nothing else {self.call(slot, 'old', value)}")
        elif kind == "reduce":
            record = self.whole()
            self.line(f"total = {record} if total is nothing else {self.call(slot, 'total', record)}")
        elif kind == "fold":
            self.line(f"total = {self.call(slot, 'total', self.whole())}")
        elif kind == "take":
            self.line(f"state.append({self.whole()})")
            self.line("if len(state) >= limit: return")
        else:
            self.append("state", self.whole())


@functools.lru_cache(maxsize=256)
def _program(
    kinds: tuple[StepKind, ...], sink: SinkKind, forms: tuple[Form, ...], paired: bool, care: Care
) -> Program:
    writer = _Writer(forms, care)
    writer.record = ("k", "v") if paired else "x"
    writer.loop("k, v" if paired else "x", "batch")
    for writer.step, kind in enumerate(kinds):
        writer.apply(kind)
    writer.step = len(kinds)
    writer.sink(sink)
    if writer.counts:
        writer.depth = 3
        writer.line("count_keys(state, keys)")
    fixed = ["tick", "state", "limit", "nothing", "settled", "iterate", "refuse_awaitable", "failed", "guard"]
    fixed += [f"{letter}{slot}" for slot in range(len(forms)) for letter in "fg"]
    inlined = [form for form in forms if isinstance(form, Inlined)]
    built_in = {name for form in inlined for name in form.builtin_names}
    # Defaults, since a local is the fastest kind of variable.
    defaults = [f"b_{name}={name}" for name in built_in] + ["type=type", "list=list", "len=len", "hash=hash"]
    defaults.append("scalars=scalars")
    has_total = sink in ("reduce", "fold")
    head = [
        f"def enclosing({', '.join(dict.fromkeys(writer.cells))}):",
        f" def loop({', '.join(fixed)}, batch, {', '.join(defaults)}):",
        "  " + "".join(f"unchecked{i} = " for i in range(len(kinds))) + "unchecked = True",
        "  total = state[0]" if has_total else "  pass",
        *(f"  {name} = {value}" for name, value in writer.constants.items()),
        "  try:",
    ]
    tail = ["  except GeneratorExit: raise", "  except BaseException as error: failed(error)"]
    tail += ["  state[0] = total"] * has_total + [" return loop"]

    class Placing(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return writer.expressions.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> ast.AST:
            return writer.statements.get(getattr(node.value, "id", "")) or self.generic_visit(node)

    tree = Placing().visit(ast.parse("\n".join(head + writer.source + tail)))
    namespace: dict[str, Any] = {"as_pair": as_pair, "count_keys": count_keys}
    namespace |= {"own_copy": own_copy, "scalars": SCALARS}
    exec(compile(tree, LOOP_FILE, "exec", dont_inherit=True), namespace)
    template = namespace["enclosing"](*dict.fromkeys(writer.cells))
    return Program(template, [0] * (len(head) + 1) + writer.lines, writer.record[0])


def build_loop(
    kinds: Sequence[StepKind],
    sink: SinkKind,
    functions: Sequence[Any],
    *,
    inline: bool,
    paired: bool,
    care: Care,
) -> tuple[Callable[..., Any], list[Any], Program]:
    """The loop, the arguments that stand for `functions`, and what explains the loop's failures."""
    arities = [1] * len(kinds) + [2, 1]
    forms = tuple(
        form_of(function, arities[slot], inline, slot >= len(kinds))
        for slot, function in enumerate(functions)
    )
    program = _program(tuple(kinds), sink, forms, paired, care)
    cells: dict[str, CellType] = {}
    arguments: list[Any] = []
    for slot, (function, form) in enumerate(zip(functions, forms, strict=True)):
        arguments += [function, getattr(function, "__globals__", None)]
        if isinstance(form, Inlined):
            names = (f"c{slot}_{name}" for name in form.cells)
            cells.update(zip(names, function.__closure__ or (), strict=True))
    template = program.template
    closure = tuple(cells[name] for name in template.__code__.co_freevars)
    loop = FunctionType(template.__code__, template.__globals__, "loop", template.__defaults__, closure)
    return loop, arguments, program

"""The Python back end: one loop that takes each record through a run of plain steps and into a sink."""

import ast
import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, Literal, TypeAlias

from aiordd.compiler.expressions import (
    Constant,
    Expression,
    Function,
    Operation,
    Variable,
    as_members,
    constant,
    substitute,
    walk,
)
from aiordd.compiler.python_syntax import to_syntax
from aiordd.core.batches.pairs import as_pair
from aiordd.core.batches.sharing import SCALARS, own_copy
from aiordd.core.keys import PLAIN_HASH, count_keys

StepKind: TypeAlias = Literal[
    "map", "filter", "flat_map", "map_values", "flat_map_values", "foreach", "key_by", "keys", "values"
]
SinkKind: TypeAlias = Literal[
    "records", "take", "flat_pairs", "buckets", "combine", "combine_first", "reduce", "fold"
]
# What a mutable record needs on its way to the sink: nothing, a `RefillGuard`, or a copy of its own.
Care: TypeAlias = Literal["guard", "copy"] | None

LOOP_FILE = "<fused steps>"
# A slot is a step's or a sink's function. Its inlined code keeps its lines, plus this much for each slot.
LINES_PER_SLOT = 1_000_000

# A list up to this long is passed on in one step, and this many keys are counted in one.
_AT_ONCE = 1024
# Operations that may give whatever a function returns, and so an awaitable.
_OPEN_ENDED = ("Call", "IfExp", "And", "Or")


@dataclass(frozen=True)
class Program:
    template: FunctionType
    # For each line of the loop, the step that it belongs to.
    lines: list[int]
    key_variable: str


def _variable(name: str) -> Variable:
    return Variable("loop", name)


class _LoopWriter:
    """Only ever adds lines. The current record is in one variable, or in two if it is a pair."""

    def __init__(self, functions: Sequence[Function | None], paired: bool) -> None:
        self.functions = functions
        self.source: list[str] = []
        self.lines: list[int] = []
        # The syntax that each placeholder in `source` stands for.
        self.inlined: dict[str, Any] = {}
        # What is set once, before the loop.
        self.hoisted: dict[str, Any] = {}
        self.cells: dict[str, None] = {}
        self.depth, self.step = 3, 0
        self.record: tuple[str, ...] = ("k", "v") if paired else ("x",)
        # A `for` that is written with its first line, since a sink may take its list whole instead.
        self.opening: tuple[str, str, int] | None = None
        self.loop(", ".join(self.record), "batch")

    def open_loop(self) -> None:
        if self.opening is not None:
            (item, items, step), self.opening, now = self.opening, None, self.step
            self.step = step
            self.loop(item, f"{items} if type({items}) in settled else iterable({items})")
            self.step = now

    def line(self, text: str) -> None:
        self.open_loop()
        self.source.append(" " * self.depth + text)
        self.lines.append(self.step)

    def loop(self, item: str, items: str) -> None:
        self.line(f"for {item} in {items}:")
        self.depth += 1
        self.line("if tick.due: yield")

    def text(self, tree: Expression, slot: int) -> str:
        if isinstance(tree, Variable):
            return tree.name
        name = f"inlined{len(self.inlined)}"
        self.inlined[name] = to_syntax(tree, (slot + 1) * LINES_PER_SLOT)
        return name

    def named(self, tree: Expression, name: str) -> str:
        """A variable that holds the value of `tree`."""
        if isinstance(tree, Variable) and tree.name not in self.cells:
            return tree.name
        if isinstance(tree, Constant):
            self.hoisted[name] = tree.value
        else:
            self.line(f"{name} = {self.text(tree, self.step)}")
        return name

    def call(self, slot: int, *arguments: Sequence[str]) -> Expression:
        """Writes a function's assignments, and returns its result."""
        given = [
            Operation("Tuple", tuple(map(_variable, it))) if it[1:] else _variable(it[0]) for it in arguments
        ]
        if (function := self.functions[slot]) is None:
            return Operation("Call", (_variable(f"f{slot}"), *given))
        values: dict[Expression, Expression] = {
            tree: self._in_loop(tree, slot)
            for tree in walk(*function.assignments, function.result)
            if isinstance(tree, Variable)
        }
        values.update(zip(function.parameters, given, strict=True))
        trees = [substitute(tree, values) for tree in (*function.assignments, function.result)]
        if len(arguments[0]) > 1 and sum(tree is given[0] for tree in walk(*trees)) > 1:
            return self.call(slot, [self.whole()])  # So that the pair is made only once.
        for assignment in trees[:-1]:
            self.line(self.text(assignment, slot))
        return trees[-1]

    def _in_loop(self, variable: Variable, slot: int) -> Expression:
        if variable.scope == "global":  # Read afresh each time, since a helper may change it.
            return Operation("Subscript", (_variable(f"g{slot}"), constant(variable.name)))
        name = f"{variable.scope}{slot}_{variable.name}"
        if variable.scope == "builtin":
            self.hoisted[name] = getattr(builtins, variable.name)
        elif variable.scope == "cell":
            self.cells[name] = None
        return _variable(name)

    def whole(self) -> str:
        if len(self.record) > 1:
            self.line(f"p{self.step} = ({', '.join(self.record)})")
            self.record = (f"p{self.step}",)
        return self.record[0]

    def pair(self) -> tuple[str, str]:
        if len(self.record) == 1:
            (record,), self.record = self.record, (f"key{self.step}", f"value{self.step}")
            self.line(
                f"try: {', '.join(self.record)} = {record} if type({record}) is tuple else as_pair({record})"
            )
            self.line(f"except ValueError: as_pair({record})")
        return self.record[0], self.record[1]

    def apply(self, kind: StepKind) -> None:
        i = self.step
        if kind in ("keys", "values"):
            self.record = (self.pair()[kind == "values"],)
            return
        key = self.pair()[:1] if kind.endswith("_values") else ()
        if kind == "key_by":
            self.whole()
        result = self.call(i, self.record[len(key) :])
        if kind == "filter":
            self._filter(result)
        elif kind == "map" and (members := as_members(result)):
            self.record = self.named(members[0], f"k{i}"), self.named(members[1], f"v{i}")
        elif kind.startswith("flat_map"):
            items = self.named(result, f"x{i}")
            self.open_loop()
            self.opening = f"y{i}", items, i
            self.record = *key, f"y{i}"
        elif kind == "foreach":
            name = self.named(result, f"x{i}")
            self.line(f"if {name} is not None: refuse_awaitable({name})")
            self.line("continue")
        else:
            name = self.named(result, f"x{i}")
            if isinstance(result, Operation) and result.operator in _OPEN_ENDED:
                self.hoisted[f"unchecked{i}"] = True
                self.line(f"if unchecked{i}: unchecked{i} = refuse_awaitable({name})")
            self.record = (name, *self.record) if kind == "key_by" else (*key, name)

    def _filter(self, result: Expression) -> None:
        if isinstance(result, Operation) and result.operator == "Compare":
            self.line(f"if not {self.text(result, self.step)}: continue")
            return
        self.line(f"keep = {self.text(result, self.step)}")
        self.line("if keep is not True:")
        self.line(" if not keep: continue")
        self.line(" if type(keep) not in settled: refuse_awaitable(keep)")

    def sink(self, kind: SinkKind, care: Care) -> None:
        # A key is hashable, and so is taken to be immutable.
        key = self.pair()[:1] if kind in ("flat_pairs", "buckets", "combine", "combine_first") else ()
        held = self.record[len(key) :]
        mutable = [f"type({name}) not in scalars" for name in held if care and name not in self.hoisted]
        if mutable:
            # Under new names, since a `flat_map` uses the old ones again for its next item.
            self.record = *key, *(f"own{position}" for position in range(len(held)))
            names, given = ", ".join(self.record[len(key) :]), ", ".join(held)
            self.line(f"noted = {' or '.join(mutable)}")
            self.line(f"if noted: {names} = {'own_copy' if care == 'copy' else 'guard.note'}(({given}))")
            self.line(f"else: {names} = {given}")
        if kind in ("combine", "combine_first", "reduce", "fold"):
            self._merge(kind)
            # A merge may edit what it was given, so only what the steps do between two merges counts.
            if mutable and care == "guard":
                self.line("if noted: guard.forget(); guard.resume()")
        else:
            self._store(kind)

    def _store(self, kind: SinkKind) -> None:
        if kind == "records":
            self._append("state", self.whole(), "pass")
        elif kind == "take":
            self.line(f"state.append({self.whole()})")
            self.line("if len(state) >= limit: return")
        elif kind == "flat_pairs":
            self.line("state.append({}); state.append({})".format(*self.record))
        else:
            key, value = self.record
            self.line(f"if type({key}) is key_type: flat = buckets[{PLAIN_HASH.format(key)} % ways]")
            self.line("else: flat, key_type = state.others, None")
            self.line(f"flat.append({key}); flat.append({value})")

    def _append(self, target: str, item: str, then: str) -> None:
        """A `flat_map` whose list would only be copied, item by item, hands it over whole."""
        if (opening := self.opening) is not None and opening[0] == item:
            self.opening, items = None, opening[1]
            self.line(f"if type({items}) is list and len({items}) <= {_AT_ONCE}:")
            for text in (f"{target} += {items}", then, "continue"):
                self.line(" " + text)
            self.opening = opening
        self.line(f"{target}.append({item})")

    def _merge(self, kind: SinkKind) -> None:
        slot = self.step
        if kind in ("reduce", "fold"):
            record = self.whole()
            merged = self.text(self.call(slot, ["total"], [record]), slot)
            self.line(
                f"total = {merged}"
                if kind == "fold"
                else f"total = {record} if total is nothing else {merged}"
            )
            return
        key, value = self.record
        merged_tree, old, new = self.call(slot, ["old"], [value]), _variable("old"), _variable(value)
        adds = merged_tree[:2] in (("Add", (old, new)), ("Add", (new, old)))
        if kind == "combine_first" and adds and constant(self.hoisted.get(value)) == constant(1):
            # Adding up ones is counting, which the standard library does in C.
            self._append("counted", key, f"if len(counted) > {_AT_ONCE}: count_keys(state, counted)")
        elif kind == "combine_first" and merged_tree == old:
            self.line(f"state.setdefault({key}, {value})")
        else:
            first = value if kind == "combine_first" else self.text(self.call(slot + 1, [value]), slot + 1)
            self.line(f"old = state.get({key}, nothing)")
            self.line(f"state[{key}] = {first} if old is nothing else {self.text(merged_tree, slot)}")


@functools.lru_cache(maxsize=256)
def _program(
    kinds: tuple[StepKind, ...],
    sink: SinkKind,
    functions: tuple[Function | None, ...],
    paired: bool,
    care: Care,
) -> Program:
    writer = _LoopWriter(functions, paired)
    for writer.step, kind in enumerate(kinds):
        writer.apply(kind)
    writer.step = len(kinds)
    writer.sink(sink, care)
    given = [
        "tick",
        "state",
        "limit",
        "nothing",
        "settled",
        "iterable",
        "refuse_awaitable",
        "failed",
        "guard",
    ]
    given += ["counted", *(f"{letter}{slot}" for slot in range(len(functions)) for letter in "fg"), "batch"]
    # As defaults, since a local is the fastest kind of variable.
    defaults = {"type": type, "list": list, "len": len, "hash": hash, "scalars": SCALARS, **writer.hoisted}
    has_total = sink in ("reduce", "fold")
    head = [
        f"def enclosing({', '.join(writer.cells)}):",
        f" def loop({', '.join(given)}, {', '.join(f'{name}={name}' for name in defaults)}):",
        *["  total = state[0]"] * has_total,
        *["  buckets, key_type, ways = state.buckets, state.key_type, len(state.buckets)"]
        * (sink == "buckets"),
        "  try:",
    ]
    tail = ["  except GeneratorExit: raise", "  except BaseException as error: failed(error)"]
    tail += ["  state[0] = total"] * has_total + [" return loop"]

    class Placing(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return writer.inlined.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            return (
                self.generic_visit(node) if not isinstance(node.value, ast.Name) else self.visit(node.value)
            )

    tree = ast.fix_missing_locations(Placing().visit(ast.parse("\n".join(head + writer.source + tail))))
    namespace: dict[str, Any] = {
        "as_pair": as_pair,
        "count_keys": count_keys,
        "own_copy": own_copy,
        **defaults,
    }
    exec(compile(tree, LOOP_FILE, "exec", dont_inherit=True), namespace)
    return Program(
        namespace["enclosing"](*writer.cells), [0] * (len(head) + 1) + writer.lines, writer.record[0]
    )


def build_loop(
    kinds: Sequence[StepKind],
    sink: SinkKind,
    functions: Sequence[Any],
    trees: Sequence[Function | None],
    *,
    paired: bool,
    care: Care,
) -> tuple[Callable[..., Any], list[Any], Program]:
    """The loop, the arguments that stand for `functions`, and what explains the loop's failures."""
    program = _program(tuple(kinds), sink, tuple(trees), paired, care)
    cells: dict[str, CellType] = {}
    arguments: list[Any] = []
    for slot, function in enumerate(functions):
        arguments += [function, getattr(function, "__globals__", None)]
        if type(function) is FunctionType:
            names = (f"cell{slot}_{name}" for name in function.__code__.co_freevars)
            cells.update(zip(names, function.__closure__ or (), strict=True))
    template = program.template
    closure = tuple(cells[name] for name in template.__code__.co_freevars)
    loop = FunctionType(template.__code__, template.__globals__, "loop", template.__defaults__, closure)
    return loop, arguments, program

"""Digests of datasets, functions and values that come out the same in another process.

A pickle will not do: it holds line numbers, ids and the order of sets, and a step that runs on the
loop may hold clients that cannot be pickled at all. Such live objects count by their type alone.

Digests are stored, so none holds the name of one of aiordd's modules, classes or private attributes.
"""

import argparse
import dis
import functools
import hashlib
import io
import pickle
import random
import struct
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from aiordd.actions.statistics import Stats
from aiordd.core.application import is_application
from aiordd.core.batches.columns import Columns
from aiordd.core.dependency import Aggregator, KeyOrdering, ShuffleDependency
from aiordd.core.lineage import parents_of
from aiordd.core.node import Dependency, Node
from aiordd.core.pacing import Pacer
from aiordd.core.partitioner import HashPartitioner, RangePartitioner
from aiordd.formats.checkpoints import NO_SITE, travels
from aiordd.formats.input import FileSplit
from aiordd.formats.text import TextInputFormat
from aiordd.fs.filesystems import File
from aiordd.nodes.io.checkpointed import CheckpointNode
from aiordd.nodes.io.file_partitions import FilePartition
from aiordd.nodes.io.files import FilesNode
from aiordd.shipping.broadcast import Broadcast
from aiordd.shipping.functions import names_in
from aiordd.shipping.resource import Resource

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
# Their state says what is running, not what will be computed.
_LIVE = frozenset({"asyncio", "anyio", "logging"})
# A live object in one of these must not hide the settings beside it.
_CONTAINERS = (dict, list, tuple, deque, SimpleNamespace, argparse.Namespace)
# Python and libraries keep caches in a class under these names.
_CACHES = ("__annotate", "_abc_", "_value2member_map_")
_DATA_AT_ONCE = 256


class _DataPickler(pickle.Pickler):
    """Refuses all but scalars, lists, tuples and dicts."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 3)  # A later protocol would take sets, whose order differs between runs.
        self.fast = True  # Whether equal values are one object is an accident.

    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError


def is_engines(kind: type | FunctionType) -> bool:
    return str(kind.__module__).partition(".")[0] == "aiordd"


class Digest:
    """Sums up what it is given in `hex`. It notes file `sources`, and the user's `classes` and `own_nodes`.

    A node counts as the call that made it: the method's name and `NodeState.arguments`, parents included.
    """

    def __init__(self, known: Iterable[Node[Any]] = ()) -> None:
        self._hash = hashlib.sha256()
        # Holds the objects too, so that their ids are not used again.
        self._seen: dict[int, tuple[int, object]] = {id(n): (i, n) for i, n in enumerate(known)}
        self._pacer = Pacer()
        self._origin = NO_SITE
        # The names in the application's code, and its modules with the names already taken from each.
        self._names: set[str] = set()
        self._modules: dict[ModuleType, set[str]] = {}
        self.sources: list[FilesNode[Any] | CheckpointNode[Any]] = []
        self.classes: list[type] = []
        self.own_nodes: list[Node[Any]] = []

    @property
    def hex(self) -> str:
        return self._hash.hexdigest()[:32]

    async def add(self, *values: object) -> None:
        end = object()
        stack: list[Iterator[object]] = [chain(values, self._module_settings())]
        while stack:
            if (value := next(stack[-1], end)) is end:
                stack.pop()
                self._hash.update(b")")
            elif type(value) in _SCALARS:
                self._hash.update(pickle.dumps(value, 5))
            elif id(value := _past_helpers(value)) in self._seen:
                self._hash.update(b"@%d;" % self._seen[id(value)][0])
            else:
                kind = type(value)
                if kind is not tuple:  # Whether equal tuples are one object is an accident.
                    self._seen[id(value)] = len(self._seen), value
                self._hash.update(f"({'' if is_engines(kind) else kind.__qualname__}:".encode())
                stack.append(iter(self._parts(value)))
            await self._pacer.pause()

    def _parts(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind in (list, tuple):
            return _in_bulk(value)
        if kind is dict:
            return _in_bulk(chain.from_iterable(value.copy().items()))
        if kind in (set, frozenset):
            return _in_any_order(list(value))
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, Node):
            return self._node(value)
        if isinstance(value, ModuleType):
            if self._is_own(value):
                self._modules[value] = set()
            return ["aiordd" if value.__name__.startswith("aiordd.") else value.__name__]
        if is_engines(kind):
            return _settings(value)
        if (parts := _wrapped(value)) is not None:
            return parts
        is_own = self._is_own(sys.modules.get(kind.__module__)) or any(map(is_engines, kind.__mro__))
        return [kind, *_state(value)] if is_own or self._is_data(value) else ()

    def _node(self, node: Node[Any]) -> Iterator[object]:
        if isinstance(node, FilesNode | CheckpointNode):
            self.sources.append(node)
        if isinstance(node, CheckpointNode):
            self.classes += node.classes
        if not is_engines(type(node)):
            self.own_nodes.append(node)
        outer, self._origin = self._origin, node.node_state.origin
        arguments = node.node_state.arguments
        yield self._origin.name if is_engines(type(node)) else None
        yield from parents_of(node) if arguments is None else arguments
        # The outermost stays, for the modules' settings that come last.
        self._origin = outer if outer.file else self._origin

    def _function(self, function: FunctionType) -> Iterator[object]:
        code = function.__code__
        if is_engines(function):
            yield function.__name__
            return
        if is_application(code.co_filename, self._origin.file):
            self._names |= names_in(code)
            yield _instructions(code)
            yield vars(function)
            known = function.__globals__
            yield from (known[name] for name in sorted(_globals_in(code)) if name in known)
        else:
            yield f"{function.__module__}.{function.__qualname__}"
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:
                yield None

    def _class(self, kind: type) -> Iterator[object]:
        if is_engines(kind):
            return
        yield f"{kind.__module__}.{kind.__qualname__}"
        if self._is_own(sys.modules.get(kind.__module__)):
            self.classes.append(kind)
            yield from kind.__bases__
            for name, member in sorted(vars(kind).items()):
                special = name.startswith("__") and name != "__pydantic_fields__"
                if not name.startswith(_CACHES) and (type(member) is FunctionType or not special):
                    yield from (name, member)

    def _module_settings(self) -> Iterator[object]:
        """What any of the code may read from the application's modules, however it came by them."""
        found = True
        while found:  # A setting may be a function that names more.
            found = False
            for module, taken in list(self._modules.items()):
                members = vars(module).copy()
                by_string = self._names & {"getattr", "vars", "__dict__"}
                for name in sorted(members.keys() - taken):
                    if not name.startswith("__") and (by_string or name in self._names):
                        found = True
                        taken.add(name)
                        yield from (name, members[name])

    def _is_own(self, module: ModuleType | None) -> bool:
        return module is not None and (
            module.__name__ == "__main__" or is_application(vars(module).get("__file__"), self._origin.file)
        )

    def _is_data(self, value: object) -> bool:
        """Whether a library's object counts by its state."""
        if isinstance(value, _CONTAINERS):
            return True
        # The generators behind `random.choice` and `numpy.random.rand` start anew in every process.
        shared = vars(random)["_inst"], getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        if type(value).__module__.partition(".")[0] in _LIVE or any(value is each for each in shared):
            return False
        return travels(value, self._origin)


def _past_helpers(value: object) -> object:
    """A node that the engine added by itself stands for its parent."""
    while isinstance(value, Node) and value.node_state.arguments is None and is_engines(type(value)):
        if len(parents := parents_of(value)) != 1:
            break
        value = parents[0]
    return value


def _settings(value: Any) -> list[object]:
    """What shapes the records in those of aiordd's objects that a user can hold."""
    match value:
        case Broadcast():
            return value._versions()
        case Resource():
            return [value.factory]
        case File():
            return [value.path, value.size, repr(value.version)]
        case FileSplit():
            return [value.file, value.start, value.length]
        case FilePartition():
            return [*value.splits]
        case TextInputFormat():
            return [value._encoding, value._errors, value._delimiter]
        case HashPartitioner():
            return [value.num_partitions, value.function]
        case RangePartitioner():
            return [value.num_partitions, value.bounds, value.ascending, value.key]
        case Aggregator():
            return [value.create_combiner, value.merge_value, value.merge_combiners]
        case KeyOrdering():
            return [value.ascending, value.key]
        case ShuffleDependency():
            combining = value.aggregator, value.map_side_combine
            return [value.parent, value.partitioner, *combining, value.key_ordering, value.serializer]
        case Dependency():
            return [value.parent, *(getattr(value, n, 0) for n in ("in_start", "out_start", "length"))]
        case Columns():
            return [*value.__reduce__()[1]]
        case Stats():
            return [value.count, value.mean, value.variance, value.min, value.max]
    # An RDD, whose class cannot be imported here.
    return [value.node] if isinstance(getattr(value, "node", None), Node) else []


def _wrapped(value: Any) -> list[object] | None:
    """What matters in the kinds of object that only carry something else."""
    match value:
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case staticmethod() | classmethod() | functools._lru_cache_wrapper():
            return [value.__wrapped__]
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case Enum():
            return [type(value), value.name, value.value]
        case struct.Struct():
            return [value.format]
        case set() | frozenset():
            return [type(value), set(value), getattr(value, "__dict__", None)]
    return None


def _in_bulk(values: Iterable[object]) -> Iterator[object]:
    """Runs of plain data as one pickle each, which is many times faster than visiting them."""
    remaining = iter(values)
    while run := list(islice(remaining, _DATA_AT_ONCE)):
        file = io.BytesIO()
        with suppress(pickle.PicklingError, RecursionError, ValueError):  # The last two are for cycles.
            if len(run) > 16:
                _DataPickler(file).dump(run)
                run = [file.getvalue()]
        yield from run


def _in_any_order(members: list[object]) -> Iterator[object]:
    """Scalars are summed, since sorting a large set would stall the loop."""
    total, others = 0, []
    for start in range(0, len(members), _DATA_AT_ONCE):
        for member in members[start : start + _DATA_AT_ONCE]:
            if type(member) in _SCALARS:
                total += int.from_bytes(hashlib.sha256(pickle.dumps(member, 5)).digest())
            else:
                others.append(member)
        yield None
    yield total
    yield from sorted(others, key=repr)


def _instructions(code: CodeType) -> str:
    constants = [
        _instructions(c) if type(c) is CodeType else sorted(map(ascii, c)) if type(c) is frozenset else c
        for c in code.co_consts
    ]
    facts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _globals_in(code: CodeType) -> set[str]:
    """Not every name, or `match.start()` would bring in a script's `start = time.time()`."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    named = {op.argval for op in dis.get_instructions(code) if op.opname in loads}
    return named.union(*(_globals_in(inner) for inner in code.co_consts if type(inner) is CodeType))


def _state(value: Any) -> list[object]:
    if isinstance(value, TextInputFormat | ShuffleDependency):  # A subclass, which has private attributes.
        private = vars(TextInputFormat(delimiter=";")).keys() | {"id"}
        return [*_settings(value), {name: part for name, part in vars(value).items() if name not in private}]
    try:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # It is live, but may hold settings.
        return [getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]

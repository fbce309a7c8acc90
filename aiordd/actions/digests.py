"""Digests of functions and values that come out the same in another process.

A pickle will not do: it holds line numbers, ids and the order of sets, and a step that runs on the
loop may hold clients that cannot be pickled at all. Such live objects count by their type alone.
"""

import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from aiordd.core.errors import Origin, ShippingError
from aiordd.core.lineage import dependencies_of
from aiordd.core.node import Node
from aiordd.core.pacing import Pacer
from aiordd.core.skipping import ErrorPolicy
from aiordd.formats.input import FileSplit
from aiordd.nodes.limit import Limit
from aiordd.nodes.step_options import CallPlan
from aiordd.shipping.broadcast import Broadcast
from aiordd.shipping.functions import is_application, names_in
from aiordd.shipping.parcel import Parcel
from aiordd.shipping.resource import Resource
from aiordd.storage.addresses import Address
from aiordd.storage.filesystems import File

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_PLANS = ("aiordd.core", "aiordd.nodes", "aiordd.formats", "aiordd.shuffle")
_LIVE = ("aiordd.", "asyncio.", "anyio.", "logging")
# Attributes of the engine's objects that differ between runs, and do not shape the records.
_INCIDENTAL = frozenset(
    {"ledger", "id", "packed", "writer", "dependencies", "width", "max_width", "_parallelism"}
    | {"frames", "_frames", "_framer", "_pickled"}
)
_DATA_AT_ONCE = 256


class _DataPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError  # It is not asked about built-in scalars and containers.


class Digest:
    """Sums up what it is given in `hex`, and notes the application's `code` and `classes` on the way."""

    def __init__(self, lineage: Sequence[Node[Any]] = ()) -> None:
        self._positions = {node.ledger.id: position for position, node in enumerate(lineage)}
        self._hash = hashlib.sha256()
        # Holds the objects too, so that their ids are not used again.
        self._seen: dict[int, tuple[int, object]] = {}
        self._pacer = Pacer()
        self._origin = Origin("checkpoint", "", 0)
        self.code: set[str] = set()
        self.classes: list[type] = []

    @property
    def hex(self) -> str:
        return self._hash.hexdigest()[:32]

    async def add_node(self, node: Node[Any]) -> None:
        self._origin = node.ledger.origin
        await self.add(type(node), *_attributes(node), *dependencies_of(node))

    async def add(self, *values: object) -> None:
        end = object()
        stack: list[Iterator[object]] = [iter(values)]
        while stack:
            if (value := next(stack[-1], end)) is end:
                stack.pop()
                self._hash.update(b")")
            elif type(value) in _SCALARS:
                self._hash.update(pickle.dumps(value, 5))
            elif id(value) in self._seen:
                self._hash.update(b"@%d;" % self._seen[id(value)][0])
            else:
                if type(value) is not tuple:  # Whether equal tuples are one object is an accident.
                    self._seen[id(value)] = len(self._seen), value
                self._hash.update(f"({type(value).__qualname__}:".encode())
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
            return [self._positions.get(value.ledger.id)]
        if (parts := _wrapped(value)) is not None:
            return parts
        if kind.__module__.startswith(_PLANS):
            return [tuple(value)] if isinstance(value, tuple) else _attributes(value)
        if self._is_own(sys.modules.get(kind.__module__)):
            return [kind, *_state(value)]
        if kind.__module__.startswith(_LIVE):
            return ()
        try:
            parcel = Parcel.of(value, self._origin)
        except ShippingError:
            return ()
        return [parcel.data, *(blob.data for blob in parcel.blobs)]

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, names = function.__code__, sorted(names_in(function.__code__))
        held = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:
                held.append(None)
        if is_application(code.co_filename, self._origin.file):
            self.code.add(instructions := _instructions(code))
            yield instructions
            held += [function.__globals__[name] for name in names if name in function.__globals__]
        else:
            yield f"{function.__module__}.{function.__qualname__}"
        modules = set()
        for value in held:  # It grows, to take in `config.TABLE`.
            if type(value) is ModuleType and value not in modules and self._is_own(value):
                modules.add(value)
                held += [vars(value)[name] for name in names if name in vars(value)]
            yield value

    def _class(self, kind: type) -> Iterator[object]:
        yield f"{kind.__module__}.{kind.__qualname__}"
        if self._is_own(sys.modules.get(kind.__module__)):
            self.classes.append(kind)
            yield from kind.__bases__
            for name, member in sorted(vars(kind).items()):
                # Python and libraries keep caches under special names.
                if type(member) is FunctionType or not name.startswith(("__", "_abc_")):
                    yield from (name, member)

    def _is_own(self, module: ModuleType | None) -> bool:
        return module is not None and (
            module.__name__ == "__main__" or is_application(vars(module).get("__file__"), self._origin.file)
        )


def _attributes(value: object) -> list[object]:
    skipped = _INCIDENTAL if type(value).__module__.startswith(_PLANS) else {"ledger", "dependencies"}
    state = getattr(value, "__dict__", {})
    return [part for name in sorted(state.keys() - skipped) for part in (name, state[name])]


def _wrapped(value: Any) -> list[object] | None:
    """What matters in the kinds of object that only carry something else."""
    match value:
        case ModuleType():
            return [value.__name__]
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
        case Broadcast():
            return [value.value]
        case Resource():
            return [value.factory]
        case File():
            return [value.path, value.size, repr(value.version)]
        case FileSplit():
            return [value.file, value.start, value.length]
        case Address():
            return [str(value)]
        case CallPlan():
            return [value.ordered]
        case ErrorPolicy() | Limit() | Origin():
            return []
    return None


def _in_bulk(values: Iterable[object]) -> Iterator[object]:
    """Runs of plain data as one pickle each, which is many times faster than visiting them."""
    remaining = iter(values)
    while run := list(islice(remaining, _DATA_AT_ONCE)):
        file = io.BytesIO()
        try:
            if len(run) > 16 and not {set, frozenset} & set(map(type, run)):
                _DataPickler(file, 5).dump(run)
                run = [file.getvalue()]
        except (pickle.PicklingError, RecursionError):
            pass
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


def _state(value: object) -> list[object]:
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # It is live, but may hold settings.
        return _attributes(value)
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]

"""Pickles functions and nodes with the state that the service has."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import pickle
import struct
import sys
import sysconfig
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from aiordd.core.errors import PACKAGE_FOLDER, Origin, ShippingError, log
from aiordd.core.node import Node, new_id
from aiordd.shipping.pickling import ClassSafePickler

if TYPE_CHECKING:
    from aiordd.shipping.resource import Resource

_LARGE_CAPTURE = 1 << 20
_CACHED_FUNCTION = type(functools.cache(len))


class Blob:
    """Bytes that reach workers as a block, once, rather than with every task."""

    def __init__(self, data: bytes, needs: list[Blob]) -> None:
        self.id = new_id()
        self.data = data
        self.needs = needs


@dataclass
class Unpacking:
    """What the references inside parcels resolve to, in one task."""

    nodes: dict[int, Node[Any]] = field(default_factory=dict)
    # Broadcast values that the worker holds, by blob.
    values: dict[int, Any] = field(default_factory=dict)
    resources: list[Resource[Any]] = field(default_factory=list)
    node_id: int | None = None


unpacking: ContextVar[Unpacking] = ContextVar("aiordd_unpacking")


class _Absent(Node[Any]):
    """Stands for a node that this task does not read, such as the parent of a shuffle."""

    def compute(self, split: Any, task: Any) -> Any:
        raise ShippingError("a node read a parent that is not among its narrow `dependencies`")


_ABSENT = _Absent()


def _node(node_id: int) -> Node[Any]:
    return unpacking.get().nodes.get(node_id, _ABSENT)


@functools.cache
def _is_application(file: str | None) -> bool:
    if not file or file.startswith(("<frozen", PACKAGE_FOLDER)) or file.endswith(".so"):
        return False
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return not installed and not file.startswith(sysconfig.get_path("stdlib") + "/")


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _module_view(name: str) -> ModuleType:
    view = ModuleType(name)
    vars(view)["__getattr__"] = lambda attribute: getattr(importlib.import_module(name), attribute)
    return view


class _ModuleCopy:
    """The attributes of one of the application's modules that functions name, as in `config.TABLE`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.attributes: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _module_view, (self.name,), self.attributes


def _copy_modules(namespace: dict[str, Any], names: set[str], copies: dict[str, _ModuleCopy]) -> None:
    for name, value in namespace.items():
        if type(value) is ModuleType and _is_application(vars(value).get("__file__")):
            if value.__name__ not in copies:
                copy = copies[value.__name__] = _ModuleCopy(value.__name__)
                copy.attributes = {key: item for key, item in vars(value).items() if key in names}
                _copy_modules(copy.attributes, names, copies)
            namespace[name] = copies[value.__name__]


def _closure_with_module_copies(function: FunctionType) -> tuple[CellType, ...] | None:
    """For a module that an enclosing function imported."""

    def copied(cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # The cell is empty.
            if type(cell.cell_contents) is ModuleType:
                held = {"module": cell.cell_contents}
                _copy_modules(held, _names_in(function.__code__), {})
                return CellType(held["module"])
        return cell

    return function.__closure__ and tuple(map(copied, function.__closure__))


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _ParcelPickler(ClassSafePickler):
    refreshes_classes = True

    def __init__(self, file: io.BytesIO, root: object = None) -> None:
        super().__init__(file)
        self.root = root
        self._cells: dict[int, CellType] = {}
        self.blobs: list[Blob] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Node) and obj is not self.root:
            return _node, (obj.ledger.id,)
        if isinstance(obj, Blob):
            self.blobs += [*obj.needs, obj]
            return int, (obj.id,)
        if isinstance(obj, FunctionType) and _is_application(obj.__code__.co_filename):
            make, (*arguments, empty_cells), state, *rest = self._dynamic_function_reduce(obj)
            _copy_modules(state[1]["__globals__"], _names_in(obj.__code__), {})
            state[1]["__closure__"] = _closure_with_module_copies(obj)
            # Functions that share a variable must still share it in the worker.
            shared = map(self._cells.setdefault, map(id, obj.__closure__ or ()), empty_cells or ())
            return make, (*arguments, empty_cells and tuple(shared)), state, *rest
        if type(obj) is struct.Struct:  # A common global, and only a format.
            return struct.Struct, (obj.format,)
        if isinstance(obj, _CACHED_FUNCTION):
            code = getattr(obj.__wrapped__, "__code__", None)
            if code is not None and _is_application(code.co_filename):
                return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


@dataclass
class Parcel:
    """A pickled object, and the broadcasts that it mentions. Other nodes are only referred to."""

    data: bytes
    blobs: list[Blob]

    @classmethod
    def of(cls, obj: object, origin: Origin) -> Parcel:
        file = io.BytesIO()
        pickler = _ParcelPickler(file, obj)
        try:
            pickler.dump(obj)
        except Exception as error:
            variable, value = _culprit(obj)
            raise ShippingError(
                f"{origin} cannot be sent to a worker: {variable} is a {type(value).__name__}, "
                f'which cannot be pickled ({error}). Run the step in the service, with on="threads", '
                'on="loop" or as an `async def`; or let each worker make its own with aiordd.resource.'
            ) from error
        return cls(file.getvalue(), pickler.blobs)

    @functools.cached_property
    def as_blob(self) -> Blob | None:
        return Blob(self.data, []) if len(self.data) > _LARGE_CAPTURE // 8 else None


def pack_node(node: Node[Any]) -> Parcel:
    """Pickles a node at its first use, and never again."""
    ledger = node.ledger
    if ledger.parcel is None:
        ledger.parcel = Parcel.of(node, ledger.origin)
        if (size := len(ledger.parcel.data)) > _LARGE_CAPTURE:
            log.warning(
                "%s captures %.1f MB, which every task unpickles; ctx.broadcast does that once a worker",
                ledger.origin,
                size / 2**20,
            )
    return ledger.parcel


def _members(obj: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, FunctionType):
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            yield name, cell.cell_contents
        names = _names_in(obj.__code__)
        for name in names & obj.__globals__.keys():
            value = obj.__globals__[name]
            if isinstance(value, ModuleType) and _is_application(vars(value).get("__file__")):
                yield from ((f"{name}.{key}", vars(value)[key]) for key in names & vars(value).keys())
            yield name, value
        positional = obj.__code__.co_varnames[: obj.__code__.co_argcount]
        yield from zip(reversed(positional), reversed(obj.__defaults__ or ()), strict=False)
        yield from (obj.__kwdefaults__ or {}).items()
    elif isinstance(obj, MethodType):
        yield "self", obj.__self__
    elif isinstance(obj, functools.partial):
        yield from [(path, obj.func), *obj.keywords.items(), *((f"{path}.args", arg) for arg in obj.args)]
    elif isinstance(obj, dict | list | tuple):
        yield from ((f"{path}[...]", item) for item in (obj.values() if isinstance(obj, dict) else obj))
    elif isinstance(obj, Node) or not _is_library_object(obj):
        for name, value in getattr(obj, "__dict__", {}).items():
            yield f"{path}.{name}" if path else name, value


def _is_library_object(obj: object) -> bool:
    file = getattr(sys.modules.get(type(obj).__module__), "__file__", None)
    ours = type(obj).__module__.startswith("aiordd.core")
    return not (ours or type(obj).__module__ == "__main__" or _is_application(file))


def _travels(obj: object) -> bool:
    try:
        _ParcelPickler(io.BytesIO()).dump(obj)
    except Exception:
        return False
    return True


def _culprit(obj: object) -> tuple[str, object]:
    """Follows what cannot be pickled as far as the user's own names go."""
    path, seen = "", {id(obj)}
    while True:
        for name, member in _members(obj, path):
            if id(member) not in seen and not _travels(member):
                seen.add(id(member))
                path, obj = name, member
                break
        else:
            return f"`{path}`" if path else "the value", obj


def unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except ModuleNotFoundError as error:
        raise ShippingError(
            f"a worker cannot import {error.name!r}, which the job needs. Make it importable from sys.path; "
            "on a cluster, install it on every node or send it with RayExecutor(runtime_env=...)."
        ) from error

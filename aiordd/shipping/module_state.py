"""Brings a worker's copies of the application's modules up to date with the driver's.

A function travels with the globals that it names. But a class goes by name, so that its records are the
same everywhere, and its methods would see their module as it was at import. So each job takes along what
those methods read: their modules' globals, and the attributes of their classes.
"""

import contextlib
import dis
import enum
import functools
import importlib
import os
import pickle
import sys
import time
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

from aiordd.core.application import is_application, is_application_class
from aiordd.core.batches.sharing import is_unchanging
from aiordd.core.errors import CallSite, ShippingError
from aiordd.shipping import sentinels
from aiordd.shipping.functions import DYNAMIC_NAMES, imports_in, names_in
from aiordd.shipping.serialized_node import SerializedNode

# A module's name and then attributes; or, for a class that goes by value, "" and its name.
Path: TypeAlias = tuple[str, ...]
# A pickled value for each path. For a module itself: how often it was reloaded, and when its file changed.
ModuleState: TypeAlias = dict[Path, bytes]

_STARTED = time.time()
_DEEPEST = 4

_loads: dict[str, tuple[object, int, bytes]] = {}
_applied: ModuleState = {}
_current: ModuleState = {}


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> set[str]:
    used = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return used.union(*(_globals_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _functions_in(member: Any) -> Iterator[FunctionType]:
    """The function itself, and those that a property or a decorator wraps."""
    pending, seen = [member], set()
    while pending:
        if id(member := pending.pop()) in seen:
            continue
        seen.add(id(member))
        if type(member) is FunctionType:
            yield member
            with contextlib.suppress(ValueError):  # A cell is empty.
                pending += [cell.cell_contents for cell in member.__closure__ or ()]
        elif isinstance(member, staticmethod | classmethod | functools._lru_cache_wrapper):
            pending.append(member.__wrapped__)
        elif isinstance(member, property):
            pending += [member.fget, member.fset]
        elif isinstance(member, functools.cached_property | functools.partialmethod):
            pending.append(member.func)


def _load_of(module: ModuleType) -> bytes:
    spec, count, stamp = _loads.get(module.__name__, (None, 0, b""))
    if not stamp or spec is not module.__spec__:  # A reload makes a new one.
        changed = 0.0
        with contextlib.suppress(OSError):
            changed = os.path.getmtime(module.__file__ or "")
        stamp = pickle.dumps((count + 1, changed))
        _loads[module.__name__] = module.__spec__, count + 1, stamp
    return stamp


class _Survey:
    def __init__(self, origin: CallSite) -> None:
        self._origin = origin
        self._seen: dict[int, object] = {}
        self._visited: set[Path] = set()
        self.state: ModuleState = {}

    def _is_own(self, module: object) -> bool:
        file = getattr(module, "__file__", None)
        return (
            type(module) is ModuleType
            and module.__name__ != "__main__"
            and is_application(file, self._origin.file)
        )

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def add(self, reached: Any) -> None:
        if not self._is_new(reached):
            return
        if self._is_own(reached):
            self._attributes(
                reached, vars(reached).keys() - {name for name in vars(reached) if name[:2] == "__"}
            )
        elif isinstance(reached, type) and is_application_class(reached, self._origin.file):
            self._class(reached)

    def _class(self, kind: type) -> None:
        members = dict(vars(kind))
        methods = [
            function
            for member in members.values()
            for function in _functions_in(member)
            if is_application(function.__code__.co_filename, self._origin.file)
        ]
        path = (kind.__module__, *kind.__qualname__.split("."))
        if not self._is_own(sys.modules.get(path[0])) or _at(path) is not kind:
            if methods:  # It goes by value, but with a record only once.
                self._value(("", *path, str(id(kind))), kind)
            return
        self.state[path[:1]] = _load_of(sys.modules[path[0]])
        for base in kind.__bases__:
            self.add(base)
        names = set().union(*(names_in(method.__code__) for method in methods))
        for method in methods:
            self._function(method)
        for name, member in members.items():
            if type(member) is FunctionType and member.__name__ != name and name[:2] != "__":
                self._value((*path, name), member)
            elif (
                name[:2] != "__" and not hasattr(type(member), "__get__") and not issubclass(kind, enum.Enum)
            ):
                # Libraries keep their own bookkeeping on classes, which is not the application's state.
                is_data = type(member).__module__ == "builtins" or is_unchanging(type(member))
                if name in names or (
                    name[0] != "_" and (is_data or is_application_class(type(member), self._origin.file))
                ):
                    self._value((*path, name), member)

    def _function(self, function: FunctionType) -> None:
        module, code = sys.modules.get(function.__globals__.get("__name__", "")), function.__code__
        if module is None or not self._is_own(module) or not self._is_new(function):
            return
        names, own = names_in(code), _globals_in(code) & vars(module).keys()
        self._attributes(module, own)
        pending = [*(vars(module)[name] for name in own), *map(sys.modules.get, imports_in(code))]
        pending += [module] * ("globals" in names)
        others = set()
        other: Any
        while pending:
            if self._is_own(other := pending.pop()) and other not in others:
                others.add(other)
                used = names & vars(other).keys()
                self._attributes(other, used) if names.isdisjoint(DYNAMIC_NAMES) else self.add(other)
                pending += [vars(other)[name] for name in used]

    def _attributes(self, module: ModuleType, names: Iterable[str]) -> None:
        self.state[module.__name__,] = _load_of(module)
        for name in sorted(names):
            value = vars(module)[name]
            if (path := (module.__name__, name)) in self._visited or name[:2] == "__":
                continue
            self._visited.add(path)
            functions = list(_functions_in(value))
            if isinstance(value, type) and value.__name__ == name:
                self.add(value)
            elif functions and getattr(value, "__name__", None) == name:
                for function in functions:
                    self._function(function)
            else:
                self._value(path, value)

    def _value(self, path: Path, value: Any) -> None:
        if sentinels.is_sentinel(value):
            sentinels.register(value)
        if type(value) is ModuleType or type(value).__name__ == "Resource":
            return
        try:
            serialized = SerializedNode.of(value, self._origin)
        except ShippingError:
            serialized = None
        # A worker keeps its own lock, client or random generator, but takes the settings beside them.
        if serialized is not None and not serialized.broadcasts and not (serialized.draws and path[0]):
            self.state[path] = serialized.data
            for reached in serialized.reach:
                self.add(reached)
        elif path[0] and len(path) < _DEEPEST and is_application_class(type(value), self._origin.file):
            self.add(type(value))
            for name, member in list(getattr(value, "__dict__", {}).items()):
                self._value((*path, name), member)


def survey(reach: Iterable[Any], origin: CallSite) -> ModuleState:
    """The state that the given classes and modules can read, with each module before its attributes."""
    found = _Survey(origin)
    for reached in reach:
        found.add(reached)
    return dict(sorted(found.state.items(), key=lambda entry: (len(entry[0]) > 1, entry[0])))


def _at(path: Path) -> Any:
    return functools.reduce(
        lambda owner, name: getattr(owner, name, None), path[1:], sys.modules.get(path[0])
    )


def apply(state: ModuleState) -> None:
    """Called whenever a task's code resumes, since jobs that share a worker may have different settings."""
    global _current
    if state is _current:
        return
    _current = state
    for path, data in state.items():
        if _applied.get(path) != data:
            if len(path) == 1:
                _load(path[0], data)
            else:
                _set(path, data)


def _load(name: str, data: bytes) -> None:
    count, changed = pickle.loads(data)
    known = _applied.get((name,))
    if known is not None and pickle.loads(known)[0] > count:
        return
    if name not in sys.modules:
        with contextlib.suppress(ImportError):  # A job that needs it will say so.
            importlib.import_module(name)
    elif known is not None or changed > _STARTED:
        importlib.reload(sys.modules[name])
        for path in [path for path in _applied if path[0] == name]:
            del _applied[path]
    _applied[name,] = data


def _set(path: Path, data: bytes) -> None:
    owner = _at(path[:-1])
    if path[0] and owner is None:
        return
    value = pickle.loads(data)
    # What the import made is kept if it is the same, since others may hold that very object.
    if path[0] and (path in _applied or not _is_like(getattr(owner, path[-1], path), value)):
        (setattr if isinstance(owner, type | ModuleType) else object.__setattr__)(owner, path[-1], value)
    _applied[path] = data


def _is_like(own: object, value: object) -> bool:
    try:
        return pickle.dumps(own) == pickle.dumps(value)
    except Exception:
        return False

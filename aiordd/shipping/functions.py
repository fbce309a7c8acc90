"""Pickles the application's own functions by value, with copies of the globals that they name."""

import contextlib
import dis
import functools
import importlib
import io
import linecache
import struct
import sys
import zlib
from collections.abc import Callable
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from aiordd.core.application import is_application, is_application_class
from aiordd.shipping import randomness, sentinels
from aiordd.shipping.pickling import ClassSafePickler

_CACHED_FUNCTION = type(functools.cache(len))
# With one of these, a function may read any of a module's attributes.
DYNAMIC_NAMES = frozenset({"getattr", "vars", "globals", "attrgetter", "__dict__"})


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> set[str]:
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


@functools.lru_cache(maxsize=1024)
def attributes_in(code: CodeType) -> set[str]:
    """The names that `code` uses after a dot."""
    used = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    return used.union(*(attributes_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@functools.lru_cache(maxsize=1024)
def imports_in(code: CodeType) -> set[str]:
    """What the `import` statements in `code` may name, `from package import module` included."""
    found, package = set(), ""
    for op in dis.get_instructions(code):
        if op.opname == "IMPORT_NAME":
            found.add(package := op.argval)
        elif op.opname == "IMPORT_FROM":
            found.add(f"{package}.{op.argval}")
    return found.union(*(imports_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _module_view(name: str) -> ModuleType:
    view = ModuleType(name)
    vars(view)["__getattr__"] = lambda attribute: getattr(importlib.import_module(name), attribute)
    return view


def _same(value: object) -> object:
    return value


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickles:
    """Pickles as the given call, and then gets the given attributes."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _with_source(file: str, cell: Any, make: Callable[..., Any], *arguments: Any) -> Any:
    linecache.cache[file] = cell
    return make(*arguments)


class FunctionPickler(ClassSafePickler):
    refreshes_classes = True

    def __init__(self, file: io.BytesIO, caller_file: str) -> None:
        super().__init__(file)
        # The application's classes and modules that go by name, and so without their state.
        self.reach: set[Any] = set()
        self.draws = False
        self._code = 0
        self._generators: dict[int, _Pickles] = {}
        self._caller_file = caller_file
        self._cells: dict[int, CellType] = {}
        self._views: dict[str, _Pickles] = {}

    def position(self) -> int:
        """How far along its lineage the step is."""
        return 0

    def _is_own_module(self, value: object) -> bool:
        return type(value) is ModuleType and is_application(vars(value).get("__file__"), self._caller_file)

    def _named(self, value: Any) -> Any:
        """What travels for a value that a function names, as opposed to one inside another object."""
        if randomness.is_generator(value):
            self.draws = True
            reduced = randomness.reduce(value, self._code + self.position())
            return self._generators.setdefault(id(value), _Pickles(*reduced))
        if sentinels.is_sentinel(value):
            sentinels.register(value)
        return value

    def _with_module_copied(self, value: Any, names: set[str], copies: dict[str, _Pickles]) -> Any:
        """Gives an application's module the attributes that a function names, as in `config.TABLE`."""
        if not self._is_own_module(value):
            return self._named(value)
        if not names.isdisjoint(DYNAMIC_NAMES):
            self.reach.add(value)
        name = value.__name__
        if name not in copies:
            # One view for all the functions, each of which adds what it needs.
            view = self._views.setdefault(name, _Pickles(_module_view, (name,)))
            attributes: dict[str, Any] = {}
            copies[name] = _Pickles(_same, (view,), attributes)
            for key in names & vars(value).keys():
                attributes[key] = self._with_module_copied(vars(value)[key], names, copies)
        return copies[name]

    def _by_value(self, function: FunctionType) -> tuple[Any, ...]:
        make, (*arguments, empty_cells), state, *rest = self._dynamic_function_reduce(function)
        names, slots, cells = attributes_in(function.__code__), state[1], function.__closure__ or ()
        all_names = names_in(function.__code__)
        self.draws |= not all_names.isdisjoint(randomness.DRAWING_NAMES)
        self._code = zlib.crc32(function.__code__.co_code, self._code)
        names = names | (all_names & DYNAMIC_NAMES)
        self.reach.update(filter(self._is_own_module, map(sys.modules.get, imports_in(function.__code__))))
        slots["__defaults__"] = function.__defaults__ and tuple(map(self._named, function.__defaults__))
        if function.__kwdefaults__:
            slots["__kwdefaults__"] = {key: self._named(it) for key, it in function.__kwdefaults__.items()}

        def copied(cell: CellType) -> CellType:
            with contextlib.suppress(ValueError):  # The cell is empty.
                return CellType(self._with_module_copied(cell.cell_contents, names, {}))
            return cell

        for name, value in slots["__globals__"].items():
            slots["__globals__"][name] = self._with_module_copied(value, names, {})
        slots["__closure__"] = tuple(map(copied, cells)) or None
        # Functions that share a variable must still share it in the worker.
        shared = tuple(map(self._cells.setdefault, map(id, cells), empty_cells or ()))
        arguments.append(shared or None)
        # A notebook's cell is in no file, and a worker compiles a function only if it has its source.
        match linecache.cache.get(file := function.__code__.co_filename):
            case (_, None, list(), _) as cell:
                return _with_source, (file, cell, make, *arguments), state, *rest
        return make, tuple(arguments), state, *rest

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType) and is_application(obj.__code__.co_filename, self._caller_file):
            return self._by_value(obj)
        if type(obj) is struct.Struct:  # A common global, and only a format.
            return struct.Struct, (obj.format,)
        if isinstance(obj, _CACHED_FUNCTION):
            code = getattr(obj.__wrapped__, "__code__", None)
            if code is not None and is_application(code.co_filename, self._caller_file):
                return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, MethodType | BuiltinMethodType) or type(obj).__name__.startswith(
            "cython_function"
        ):
            if randomness.is_generator(owner := getattr(obj, "__self__", None)):
                return getattr, (self._named(owner), obj.__name__)
        elif type(obj) is functools.partial and any(
            map(randomness.is_generator, [*obj.args, *obj.keywords.values()])
        ):
            keywords = {key: self._named(value) for key, value in obj.keywords.items()}
            return (
                functools.partial,
                (obj.func,),
                (obj.func, tuple(map(self._named, obj.args)), keywords, None),
            )
        self.draws |= randomness.is_generator(obj)
        reduced = super().reducer_override(obj)
        is_own_class = isinstance(obj, type) and is_application_class(obj, self._caller_file)
        if (is_own_class and reduced is NotImplemented) or self._is_own_module(obj):
            self.reach.add(obj)
        return reduced

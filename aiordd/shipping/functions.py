"""Pickles the application's own functions by value, with copies of the globals that they name."""

import contextlib
import dis
import functools
import importlib
import io
import re
import struct
import sysconfig
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from aiordd.core.errors import PACKAGE_FOLDER
from aiordd.shipping.pickling import ClassSafePickler

_CACHED_FUNCTION = type(functools.cache(len))
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")


@functools.cache
def is_application(file: str | None, caller_file: str) -> bool:
    """Whether `file` is neither Python's nor a library's. The package that wrote the step is no library."""
    if not file or file.startswith(("<frozen", PACKAGE_FOLDER)) or file.endswith(".so"):
        return False
    if package := _INSTALLED.match(file):
        callers = _INSTALLED.match(caller_file)
        return callers is not None and callers[0] == package[0]
    return not file.startswith(sysconfig.get_path("stdlib") + "/")


def names_in(code: CodeType) -> set[str]:
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


@functools.lru_cache(maxsize=1024)
def attributes_in(code: CodeType) -> set[str]:
    """The names that `code` uses after a dot."""
    used = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    return used.union(*(attributes_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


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


class FunctionPickler(ClassSafePickler):
    refreshes_classes = True

    def __init__(self, file: io.BytesIO, caller_file: str) -> None:
        super().__init__(file)
        self._caller_file = caller_file
        self._cells: dict[int, CellType] = {}
        self._views: dict[str, _Pickles] = {}

    def _with_module_copied(self, value: Any, names: set[str], copies: dict[str, _Pickles]) -> Any:
        """Gives an application's module the attributes that a function names, as in `config.TABLE`."""
        if type(value) is not ModuleType or not is_application(
            vars(value).get("__file__"), self._caller_file
        ):
            return value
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

        def copied(cell: CellType) -> CellType:
            with contextlib.suppress(ValueError):  # The cell is empty.
                return CellType(self._with_module_copied(cell.cell_contents, names, {}))
            return cell

        for name, value in slots["__globals__"].items():
            slots["__globals__"][name] = self._with_module_copied(value, names, {})
        slots["__closure__"] = tuple(map(copied, cells)) or None
        # Functions that share a variable must still share it in the worker.
        shared = tuple(map(self._cells.setdefault, map(id, cells), empty_cells or ()))
        return make, (*arguments, shared or None), state, *rest

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType) and is_application(obj.__code__.co_filename, self._caller_file):
            return self._by_value(obj)
        if type(obj) is struct.Struct:  # A common global, and only a format.
            return struct.Struct, (obj.format,)
        if isinstance(obj, _CACHED_FUNCTION):
            code = getattr(obj.__wrapped__, "__code__", None)
            if code is not None and is_application(code.co_filename, self._caller_file):
                return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)

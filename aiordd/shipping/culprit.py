"""Finds the variable that keeps something from being pickled."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from aiordd.core.application import is_application
from aiordd.core.node import Node
from aiordd.shipping.functions import attributes_in, names_in


def _members(obj: Any, path: str, caller_file: str) -> Iterator[tuple[str, Any]]:
    def is_own(module: object) -> bool:
        return is_application(getattr(module, "__file__", None), caller_file)

    if isinstance(obj, FunctionType):
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            if cell != type(cell)():
                yield name, cell.cell_contents
        names = names_in(obj.__code__)
        for name in names & obj.__globals__.keys():
            value = obj.__globals__[name]
            if isinstance(value, ModuleType) and is_own(value):
                used = attributes_in(obj.__code__) & vars(value).keys()
                yield from ((f"{name}.{key}", vars(value)[key]) for key in used)
            yield name, value
        positional = obj.__code__.co_varnames[: obj.__code__.co_argcount]
        yield from zip(reversed(positional), reversed(obj.__defaults__ or ()), strict=False)
        yield from (obj.__kwdefaults__ or {}).items()
    elif isinstance(obj, MethodType):
        yield from [("self", obj.__self__), (path, obj.__func__)]
    elif isinstance(obj, functools.partial):
        yield from [(path, obj.func), *obj.keywords.items(), *((f"{path}.args", arg) for arg in obj.args)]
    elif isinstance(obj, dict | list | tuple):
        yield from ((f"{path}[...]", item) for item in (obj.values() if isinstance(obj, dict) else obj))
    elif (
        isinstance(obj, Node)
        or (module := type(obj).__module__).startswith(("aiordd.core", "__main__"))
        or is_own(sys.modules.get(module))
    ):
        for name, value in getattr(obj, "__dict__", {}).items():
            yield f"{path}.{name}" if path else name, value


def culprit(obj: object, travels: Callable[[object], bool], caller_file: str) -> tuple[str, object]:
    """Follows what cannot be pickled as far as the user's own names go."""
    path, seen = "", {id(obj)}
    while True:
        for name, member in _members(obj, path, caller_file):
            if id(member) not in seen and not travels(member):
                seen.add(id(member))
                path, obj = name, member
                break
        else:
            return f"`{path}`" if path else "the value", obj

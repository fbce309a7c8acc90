"""Tells an edit of a memo's function from another function. That guards the name, and is no part of any key.

A function is known by its qualified name and its file, and so is each that it wraps or captures. What is
left to decide is whether another file is the same one moved, and whether other code is the same one edited.
"""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

from aiordd.core.application import is_application


class Definition(NamedTuple):
    """Memos store these fields."""

    name: str
    module: str
    file: str
    # Checksums: of its code, and of all in its file that have its name. None of those if that is unknown.
    code: int
    namesakes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} in {self.file or self.module}"


# The step's function is under "", and each that it captures under the path of variables that leads there.
Identity: TypeAlias = dict[str, Definition]


def identity_of(function: Any, route: str = "", outer: tuple[Any, ...] = ()) -> Identity:
    outer += (function,)
    function = function if inspect.ismethod(function) else _unwrapped(function)
    inner: dict[Any, Any] = {}
    if isinstance(function, partial):
        found = identity_of(function.func, route, outer)
        inner = dict([*enumerate(function.args), *function.keywords.items()])
    else:
        found = {route: _definition(function)}
    if isinstance(function, FunctionType):
        inner = _captured(function)
    for variable, value in inner.items():
        if (inspect.isroutine(value) or isinstance(value, partial)) and value not in outer:
            found |= identity_of(value, f"{route}.{variable}", outer)
    return found


def _unwrapped(function: Any) -> Any:
    """A proxy for remote calls has every attribute that it is asked for."""
    return inspect.unwrap(function, stop=lambda each: "__wrapped__" not in getattr(each, "__dict__", ()))


def _captured(function: FunctionType) -> dict[Any, Any]:
    code = function.__code__
    values = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]))  # noqa: B905
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet assigned.
            values[variable] = cell.cell_contents
    return values | (function.__kwdefaults__ or {})


def _definition(function: Any) -> Definition:
    if inspect.ismethod(function):
        owner = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
        name = f"{owner.__qualname__}.{getattr(function, '__name__', '')}"
    else:
        owner = function if isinstance(getattr(function, "__qualname__", None), str) else type(function)
        name = owner.__qualname__
    module = str(getattr(owner, "__module__", None))
    scope = getattr(owner, "__globals__", None) or getattr(sys.modules.get(module), "__dict__", {})
    file = os.path.abspath(scope["__file__"]) if scope.get("__file__") else ""
    if module in ("__main__", "__mp_main__"):
        module = getattr(scope.get("__spec__"), "name", None) or Path(file).stem or module
    called = type(function).__call__ if owner is type(function) else function
    if not isinstance(code := getattr(_unwrapped(called), "__code__", None), CodeType):
        return Definition(name, module, file, 0, ())
    return Definition(name, module, file, _checksum(code), _namesakes(file, code))


@lru_cache(maxsize=256)
def _namesakes(file: str, code: CodeType) -> tuple[int, ...]:
    with suppress(OSError, SyntaxError, ValueError):
        source = Path(file).read_bytes()
        if source.count(b"lambda" if code.co_name == "<lambda>" else f"def {code.co_name}".encode()) == 1:
            return (_checksum(code),)  # The usual case, which need not be compiled.
        every = _codes_in(compile(source, file, "exec", dont_inherit=True))
        found = tuple(_checksum(each) for each in every if each.co_qualname == code.co_qualname)
        if _checksum(code) in found:  # Or else the file has changed since it was loaded.
            return found
    return ()


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _checksum(code: CodeType) -> int:
    return crc32(_text(code).encode())


def _text(part: object) -> str:
    """Code without its place in a file."""
    if isinstance(part, CodeType):
        return _text((part.co_code, part.co_consts, part.co_names, part.co_freevars))
    if isinstance(part, frozenset):
        return ascii(sorted(map(_text, part)))
    return ascii([*map(_text, part)] if isinstance(part, tuple) else part)


def difference(old: Identity, new: Identity) -> str | None:
    """None if `new` is the same function, perhaps edited or moved."""
    shared = sorted(old.keys() & new.keys())
    for route in shared:
        if not _is_same(old[route], new[route]):
            is_namesake = str(old[route]) == str(new[route])
            return f"{old[route]}, not of {'another of that name there' if is_namesake else new[route]}"
    # Only an edit explains that it captures more functions, or fewer.
    if (others := old.keys() ^ new.keys()) and all(old[route].code == new[route].code for route in shared):
        return f"{old['']} {'with' if (route := min(others)) in old else 'without'} {(old | new)[route]}"
    return None


def _is_same(old: Definition, new: Definition) -> bool:
    if old.name != new.name or (old.file != new.file and old.module != new.module):
        return False
    if old.code == new.code:
        return True
    with suppress(OSError):  # A file that has moved is no longer there, but each Python has its libraries.
        if is_application(old.file, "") and not os.path.samefile(old.file, new.file):
            return False
    if not (old.namesakes and new.namesakes):
        return not new.name.endswith("<lambda>")
    # An edit puts new code in the place of the old.
    gone = [code for code in old.namesakes if code not in new.namesakes]
    added = [code for code in new.namesakes if code not in old.namesakes]
    return (old.code, new.code) in zip(gone, added, strict=False)

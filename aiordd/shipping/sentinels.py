"""Keeps a sentinel, such as `MISSING = object()`, one object in each process however often it travels."""

import functools
import os
import sys
from typing import Any

from aiordd.core.classes import by_class

# Both ways: by id, an object and its token; by token, the object.
tokens: dict[int, tuple[object, bytes]] = {}
_objects: dict[bytes, object] = {}
_sweep_at = 256

_DESCRIBING = {"__repr__", "__str__", "__bool__"}


@by_class
def _has_no_behaviour(kind: Any) -> bool:
    methods = {name for base in kind.__mro__[:-1] for name, member in vars(base).items() if callable(member)}
    return methods <= _DESCRIBING and kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())


def is_sentinel(value: object) -> bool:
    """Whether a value that a function names is good for nothing but `is`."""
    return _has_no_behaviour(type(value)) and not getattr(value, "__dict__", None)


def register(value: object) -> None:
    if id(value) not in tokens:
        _remember(value, os.urandom(16))


def reduce(value: object) -> tuple[Any, ...]:
    register(value)
    return _arrived, (tokens[id(value)][1], type(value), _home_of(tokens[id(value)][1]))


@functools.lru_cache(maxsize=1024)
def _home_of(token: bytes) -> tuple[str, str] | None:
    """A module that holds it, since that module makes one of its own in each process."""
    value = _objects[token]
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if module_name != "__main__" and id(value) in map(id, list(names.values())):
            return module_name, next(name for name, member in list(names.items()) if member is value)
    return None


def _arrived(token: bytes, kind: type, home: tuple[str, str] | None) -> object:
    if token not in _objects:
        value = None
        if home is not None:
            try:
                __import__(home[0])
                value = vars(sys.modules[home[0]]).get(home[1])
            except ImportError:
                pass
        _remember(value if type(value) is kind else object.__new__(kind), token)
    return _objects[token]


def _remember(value: object, token: bytes) -> None:
    global _sweep_at
    if len(_objects) >= _sweep_at:
        _forget_unused()
        _sweep_at = 2 * len(_objects) + 256
    tokens.setdefault(id(value), (value, token))
    _objects[token] = value


def _forget_unused() -> None:
    """A bare object takes no weak reference. If only these tables hold one, nobody can miss it."""
    unused = object()
    tokens[id(unused)], _objects[b""] = (unused, b""), unused
    del unused
    counts = {token: sys.getrefcount(value) for token, value in _objects.items()}
    for token in [token for token, count in counts.items() if count <= counts[b""]]:
        tokens.pop(id(_objects.pop(token)), None)

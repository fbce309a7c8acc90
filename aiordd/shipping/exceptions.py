"""Carries an exception to another process with its type, attributes, traceback and causes.

What cannot be pickled is replaced by something that prints as it did. So a message neither changes
nor comes to show what the original hid, such as a request's credentials.
"""

import functools
import pickle
import traceback
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from types import MemberDescriptorType
from typing import Any, TypeVar

from tblib import Traceback

from aiordd.core.batches.sharing import SCALARS
from aiordd.core.errors import RemoteError
from aiordd.shipping.pickling import dumps

T = TypeVar("T")

# A container that lies deeper, or is longer, is not searched for what can travel.
_DEEPEST, _LONGEST = 8, 1000

# The ids of the values that hold the one at hand.
_Path = tuple[int, ...]


def _texts(value: object) -> list[str]:
    """Its `str` and `repr`. Neither replaces the other, which may show more."""
    texts = [f"<unprintable {type(value).__name__}>"] * 2
    for index, show in enumerate((str, repr)):
        with suppress(Exception):
            texts[index] = show(value)
    return texts


def _printable(value: T) -> T:
    """`value`, unless printing it raises."""
    str(value), repr(value)
    return value


class _Text:
    __slots__ = ()  # So that it mixes with any class of error.
    _aiordd_texts: list[str]

    def __str__(self) -> str:
        return self._aiordd_texts[0]

    def __repr__(self) -> str:
        return self._aiordd_texts[1]


def _shown_as(texts: list[str], value: T, **fields: object) -> T:
    vars(value).update(fields, _aiordd_texts=texts)
    return value


class _List(_Text, list[Any]):
    pass


class _Mapping(_Text, UserDict[Any, Any]):
    pass


class _StandIn(_Text, nullcontext[None]):
    """Remembers what its original answers, such as a socket's address, and repeats that once pickled.

    It can be entered, as a lock can.
    """

    def __init__(self, original: object = None, path: _Path = ()) -> None:
        super().__init__()
        self._original, self._path = original, path
        # Plain fields, such as a response's status, are kept without being asked for.
        self._answers: dict[str, Any] = {}
        with suppress(Exception):
            self._answers = {k: v for k, v in vars(original).items() if type(v) in SCALARS and k[0] != "_"}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_original": None}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._answer(name, lambda: getattr(self._original, name))

    def __call__(self, *args: Any) -> Any:
        return self._answer(repr(args), lambda: self._original(*args))  # type: ignore[operator]

    def _answer(self, question: str, ask: Callable[[], object]) -> Any:
        if question not in self._answers:
            if self._original is None:
                raise AttributeError(f"{question} belongs to an object that could not leave its process")
            self._answers[question] = _portable(ask(), self._path)
        return self._answers[question]


class _InnerError(_StandIn):
    """Arrives as the error that it stands for."""

    def __init__(self, error: BaseException, path: _Path, chain: list[Any]) -> None:
        super().__init__(error, path)
        self._aiordd_texts, self._chain = _texts(error), chain

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack_error, (self._chain,)


def _pickled(value: object) -> bytes:
    """Empty, and so impossible to load, if `value` cannot be pickled."""
    try:
        return dumps(value)
    except Exception:
        return b""


def _survives(value: object) -> bool:
    try:
        pickle.loads(_pickled(value))
    except Exception:
        return False
    return True


def _portable(value: Any, path: _Path) -> Any:
    """`value`, or as much of it as can be pickled."""
    may_open = id(value) not in path and len(path) < _DEEPEST
    path = (*path, id(value))
    if isinstance(value, BaseException) and may_open:
        return _InnerError(value, path, [_pack_link(value, path)])
    if _survives(value):
        return value
    with suppress(Exception):
        if may_open and len(value) <= _LONGEST and _survives(salvaged := _salvaged(value, path)):
            return salvaged
    return _shown_as(_texts(value), _StandIn(value, path))


def _salvaged(value: Any, path: _Path) -> Any:
    if isinstance(value, Mapping):
        # A read-only view's copy keeps its ways, such as ignoring the case of a header's name.
        items = getattr(value, "copy", lambda: value)()
        if not _survives(items):
            items = {_portable(key, path): _portable(item, path) for key, item in value.items()}
        return items if type(value) is dict else _shown_as(_texts(value), _Mapping(), data=items)
    parts = (_portable(part, path) for part in value)
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(parts)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), parts)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return _shown_as(_texts(value), _List(parts))
    return value


def _slots(kind: type) -> dict[str, Any]:
    """Of the built-in errors, only OSError has fields that its arguments or its pickle may lack."""
    return {
        name: slot
        for cls in reversed(kind.__mro__)
        if cls is OSError or cls.__module__ != "builtins"
        for name, slot in vars(cls).items()
        if isinstance(slot, MemberDescriptorType)
    }


def _attributes(error: BaseException) -> dict[str, Any]:
    found = dict(vars(error))
    for name, slot in _slots(type(error)).items():
        with suppress(AttributeError):
            # An OSError reads an unset field as None, and would print one that is set to None.
            if (value := slot.__get__(error)) is not None or slot.__objclass__ is not OSError:
                found[name] = value
    return found


def _with_attributes(error: BaseException, attributes: dict[str, Any]) -> BaseException:
    slots = _slots(type(error))
    for name, value in attributes.items():
        with suppress(AttributeError, TypeError):  # An extension's field may be read-only.
            slots[name].__set__(error, value) if name in slots else vars(error).update({name: value})
    return error


def _rebuild(kind: type[BaseException], args: Sequence[Any]) -> BaseException:
    # Not kind(*args): an `__init__` with arguments of its own fails, or builds its message twice.
    base = next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")
    error: BaseException = base.__new__(kind, *args)
    with suppress(TypeError):  # A subclass may have other arguments than its base takes.
        base.__init__(error, *args)  # type: ignore[misc]
    return error


def _pack_values(values: Iterable[object]) -> list[list[bytes]]:
    """Each with its text, for a process that lacks its class."""
    return [[_pickled(value), dumps(_shown_as(_texts(value), _StandIn()))] for value in values]


def _unpack_value(packed: list[bytes], check: Callable[[Any], Any] = lambda value: value) -> Any:
    try:
        return check(pickle.loads(packed[0]))
    except Exception:
        return pickle.loads(packed[1])


def _pack_link(error: BaseException, path: _Path) -> list[Any]:
    kind = type(error)
    # Pickled, since msgpack refuses text with lone surrogates.
    summary = dumps([f"{kind.__module__}.{kind.__qualname__}", *_texts(error)])
    if isinstance(error, BaseExceptionGroup):
        args = [error.message, [_InnerError(e, path, pack_error(e, path)) for e in error.exceptions]]
    else:
        args = [_portable(arg, path) for arg in error.args]
    attributes = {name: _portable(value, path) for name, value in _attributes(error).items()}
    own = b"" if kind.__reduce__ in (BaseException.__reduce__, OSError.__reduce__) else _pickled(error)
    with suppress(Exception):
        # Printing a copy teaches the stand-ins what will be asked of them.
        message, _ = _texts(_with_attributes(_rebuild(kind, args), attributes))
        if own and message == str(error) != str(pickle.loads(own)):  # urllib3's pickles drop the message.
            own = b""
    body = [_pickled(kind), own, _pack_values(args), list(attributes), _pack_values(attributes.values())]
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return [summary, body, frames[-100:], error.__cause__ is not None]


def pack_error(link: BaseException | None, path: _Path = ()) -> list[Any]:
    """An error and its chain of causes, in types that msgpack takes."""
    chain: list[Any] = []
    seen = set(path)
    while link is not None and (not chain or id(link) not in seen):
        seen.add(id(link))
        chain.append(_pack_link(link, (*path, id(link))))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def _traceback(frames: list[Any]) -> Any:
    packed = None
    for file, name, line in reversed(frames):
        frame = {"f_globals": {}, "f_code": {"co_filename": file, "co_name": name}, "f_lineno": line}
        packed = {"tb_frame": frame, "tb_lineno": line, "tb_next": packed}
    return packed and Traceback.from_dict(packed).as_traceback()


@functools.lru_cache(maxsize=256)
def _with_fixed_text(kind: type[BaseException]) -> type[BaseException]:
    """The last resort for an error that cannot print itself: a subclass of the same name."""
    return type(
        kind.__name__, (_Text, kind), {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    )


def _unpack_body(summary: bytes, cls: bytes, own: bytes, args: Any, names: Any, values: Any) -> BaseException:
    name, *texts = pickle.loads(summary)
    args = [_unpack_value(arg, _printable) for arg in args]
    attributes = dict(zip(names, map(_unpack_value, values), strict=True))
    ways: list[Callable[[Any], BaseException]] = [
        lambda _: pickle.loads(own),
        lambda kind: _rebuild(kind, args),
        lambda kind: _shown_as(texts, _rebuild(_with_fixed_text(kind), args)),
    ]
    for make in ways:
        with suppress(Exception):
            if isinstance(error := make(kind := pickle.loads(cls)), kind):
                return _printable(_with_attributes(error, attributes))
    return _with_attributes(RemoteError(f"{name}: {texts[0]}"), attributes)


def unpack_error(chain: list[Any]) -> BaseException:
    inner: BaseException | None = None
    for summary, body, frames, has_cause in reversed(chain):
        error = _unpack_body(summary, *body)
        BaseException.__setattr__(error, "__cause__" if has_cause else "__context__", inner)
        inner = error.with_traceback(_traceback(frames))
    assert inner is not None
    return inner

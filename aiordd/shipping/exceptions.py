"""Carries an exception to another process with its type, attributes, traceback and causes."""

import contextlib
import pickle
import traceback
from typing import Any

from tblib import Traceback

from aiordd.core.errors import RemoteError
from aiordd.shipping.pickling import dumps


def _survives(value: object) -> bool:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return False
    return True


def _rebuild(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    # Not kind(*args): an `__init__` with arguments of its own fails, or builds its message twice.
    base = next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")
    error: BaseException = base.__new__(kind, *args)
    base.__init__(error, *args)  # type: ignore[misc]
    return error


def _body(error: BaseException) -> bytes:
    if isinstance(error, BaseExceptionGroup):
        return dumps((_rebuild_group, (error.message, [pack_error(part) for part in error.exceptions])))
    reduced: Any = error.__reduce__()
    if type(error).__reduce__ not in (BaseException.__reduce__, OSError.__reduce__) and _survives(error):
        return dumps((pickle.loads, (dumps(error),)))
    args = reduced[1] if isinstance(error, OSError) else error.args
    return dumps((_rebuild, (type(error), tuple(arg if _survives(arg) else repr(arg) for arg in args))))


def _rebuild_group(message: str, parts: list[Any]) -> BaseException:
    return BaseExceptionGroup(message, [unpack_error(part) for part in parts])


def pack_error(error: BaseException) -> list[Any]:
    """The error and its chain of causes, in types that msgpack takes."""
    chain: list[Any] = []
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        try:
            body = _body(link)
        except Exception:
            body = b""
        frames = [
            (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
            for frame, line in traceback.walk_tb(link.__traceback__)
        ]
        attributes = {name: dumps(value) for name, value in vars(link).items() if _survives(value)}
        summary = traceback.format_exception_only(link)[0].strip()
        chain.append([body, attributes, summary, frames[-100:], link.__cause__ is not None])
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def _traceback(frames: list[Any]) -> Any:
    packed = None
    for file, name, line in reversed(frames):
        frame = {"f_globals": {}, "f_code": {"co_filename": file, "co_name": name}, "f_lineno": line}
        packed = {"tb_frame": frame, "tb_lineno": line, "tb_next": packed}
    return packed and Traceback.from_dict(packed).as_traceback()


def unpack_error(chain: list[Any]) -> BaseException:
    inner: BaseException | None = None
    for body, attributes, summary, frames, has_cause in reversed(chain):
        try:
            make, args = pickle.loads(body)
            error: BaseException = make(*args)
        except Exception:
            error = RemoteError(summary)
        for name, value in attributes.items():
            with contextlib.suppress(Exception):
                vars(error)[name] = pickle.loads(value)
        BaseException.__setattr__(error, "__cause__" if has_cause else "__context__", inner)
        inner = error.with_traceback(_traceback(frames))
    assert inner is not None
    return inner

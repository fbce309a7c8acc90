"""Annotations of functions and classes that go by value, from Python 3.14 on.

That Python evaluates an annotation when it is first read, so one may name what is imported only for
type checkers. Such a name travels as a forward reference.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

REDUCERS: dict[type, Callable[[Any], Any]] = {}

if sys.version_info >= (3, 14):
    from annotationlib import Format, ForwardRef, get_annotations

    # Without the globals of its module, which it holds.
    REDUCERS[ForwardRef] = lambda reference: (ForwardRef, (reference.__forward_arg__,))

    def with_annotations_read(function: FunctionType) -> FunctionType:
        """The function, or a copy if reading its `__annotations__` raises."""
        try:
            function.__annotations__  # noqa: B018
        except Exception:
            copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
            for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
                setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
            copy.__annotations__ = get_annotations(function, format=Format.FORWARDREF)
            return copy
        return function

    def add_annotations(kind: type, attributes: dict[str, Any]) -> None:
        """cloudpickle sends a class's annotations only if they happen to have been read."""
        attributes.pop("__annotations_cache__", None)
        if found := get_annotations(kind, format=Format.FORWARDREF):
            attributes["__annotations__"] = found

else:

    def with_annotations_read(function: FunctionType) -> FunctionType:
        return function

    def add_annotations(kind: type, attributes: dict[str, Any]) -> None:
        pass

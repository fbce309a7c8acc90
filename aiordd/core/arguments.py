"""Checks that make a bad argument fail on the line where it is written."""

import inspect
import numbers
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def whole_number(name: str, value: Any, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return number


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return float(value)


def byte_size(name: str, value: int | str) -> int:
    """Reads a count of bytes, or text such as "512MB". Units are powers of 1,024."""
    if not isinstance(value, str):
        return whole_number(name, value)
    match = _SIZE.fullmatch(value.strip())
    if match is None:
        raise ValueError(f'{name} must be a number of bytes or a size such as "512MB", not {value!r}')
    return whole_number(name, int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())))


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling `function` is known to give a coroutine or an async generator."""
    while isinstance(function, partial):
        function = function.func
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


def any_function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")


def plain_functions(**functions: Any) -> None:
    for name, value in functions.items():
        any_function(name, value)
        if is_async(value):
            raise TypeError(f"{name} must be a plain function here; do the async work in a map before it")

"""Turns rows into dicts. A dict display is over twice as fast as `dict(zip(names, row))`."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=64)
def _converter(width: int) -> Callable[..., list[dict[str, Any]]]:
    # Only the width shapes the code; the names are its arguments.
    names, values = (", ".join(f"{letter}{n}" for n in range(width)) for letter in "kv")
    items = ", ".join(f"k{n}: v{n}" for n in range(width))
    converter: Callable[..., list[dict[str, Any]]] = eval(
        f"lambda rows, {names}: [{{{items}}} for [{values}] in rows]"
    )
    return converter


def as_dicts(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
    """A row of another length than `names` is a ValueError."""
    return _converter(len(names))(rows, *names)

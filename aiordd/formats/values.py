"""Finds what a format would silently change in nested records, a level at a time rather than a value."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple


class Level(NamedTuple):
    """All the values at one depth, their types, and the types of the keys of the dicts among them."""

    values: Sequence[Any]
    kinds: set[type]
    key_kinds: set[type]

    def of_kind(self, base: type | tuple[type, ...]) -> Sequence[Any]:
        wanted = {kind for kind in self.kinds if issubclass(kind, base)}
        if wanted == self.kinds:
            return self.values
        return [value for value in self.values if type(value) in wanted] if wanted else ()


def levels(values: Sequence[Any]) -> Iterator[Level]:
    """`values` must hold no cycle; encode them first."""
    while values:
        level = Level(values, set(map(type, values)), set())
        dicts = level.of_kind(dict)
        level.key_kinds.update(map(type, chain.from_iterable(dicts)))
        yield level
        values = list(chain.from_iterable(chain(map(dict.values, dicts), level.of_kind((list, tuple)))))

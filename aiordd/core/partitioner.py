"""Which partition a key belongs to."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, filterfalse, repeat
from operator import attrgetter, index, mod, sub
from typing import Any

from aiordd.core.arguments import plain_functions, whole_number
from aiordd.core.keys import compared_fields, has_nan, is_plain, portable_hashes


class Partitioner:
    """Subclasses define `get_partition`, and `__eq__` if equal ones should join without a shuffle."""

    def __init__(self, num_partitions: int) -> None:
        self.num_partitions = whole_number("num_partitions", num_partitions)

    def get_partition(self, key: Any) -> int:
        """The partition of `key`, from 0 up to `num_partitions`. It runs in workers."""
        raise NotImplementedError(f"{type(self).__name__} must define get_partition")

    def get_partitions(self, keys: Sequence[Any]) -> Iterable[int]:
        """`get_partition` for a batch of keys."""
        found = [index(self.get_partition(key)) for key in keys]
        for extreme in (min(found, default=0), max(found, default=0)):
            if not 0 <= extreme < self.num_partitions:
                raise ValueError(
                    f"{type(self).__name__}.get_partition returned {extreme}; "
                    f"it must be from 0 to {self.num_partitions - 1}"
                )
        return found

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_partitions})"


class _BatchPartitioner(Partitioner):
    def _place(self, keys: Sequence[Any]) -> Iterable[int]:
        raise NotImplementedError

    def get_partition(self, key: Any) -> int:
        return next(iter(self._place([key])))

    def get_partitions(self, keys: Sequence[Any]) -> Iterable[int]:
        if type(self).get_partition is _BatchPartitioner.get_partition:
            return self._place(keys)
        return super().get_partitions(keys)


class HashPartitioner(_BatchPartitioner):
    """Places a key by its hash, or by `function(key)`, modulo the number of partitions.

    The hash depends on the context's seed, so it is meaningful only in that context's workers.
    """

    def __init__(self, num_partitions: int, function: Callable[[Any], int] | None = None) -> None:
        super().__init__(num_partitions)
        if function is not None:
            plain_functions(partition_func=function)
        self.function = function

    def _place(self, keys: Sequence[Any]) -> Iterable[int]:
        function = self.function
        if function is hash:  # The bare built-in differs between workers for None and NaN.
            function = None
        hashes = portable_hashes(keys) if function is None else [index(function(key)) for key in keys]
        return map(mod, hashes, repeat(self.num_partitions))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return self.num_partitions


class RangePartitioner(_BatchPartitioner):
    """Places keys, or `key(key)`, between sorted `bounds`; a key equal to a bound falls below it.

    Without `bounds`, the first shuffle that uses it samples them from its input.
    """

    def __init__(
        self,
        num_partitions: int,
        bounds: Sequence[Any] | None = None,
        *,
        ascending: bool = True,
        key: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(num_partitions)
        if bounds is not None and len(bounds) >= num_partitions:
            raise ValueError(f"{num_partitions} partitions take at most {num_partitions - 1} bounds")
        self.bounds = [] if num_partitions == 1 else None if bounds is None else sorted(bounds)
        self.ascending = ascending
        self.key = key

    def _place(self, keys: Sequence[Any]) -> Iterable[int]:
        if self.bounds is None:
            raise ValueError("this RangePartitioner has no bounds yet; pass bounds=, or run its shuffle")
        if self.key is not None:
            keys = [self.key(key) for key in keys]
        with ordering_keys():
            found = list(map(bisect_left, repeat(self.bounds), keys))
        return found if self.ascending else map(sub, repeat(len(self.bounds)), found)


@contextmanager
def ordering_keys() -> Iterator[None]:
    """Explains a failed comparison of keys."""
    try:
        yield
    except TypeError as error:
        raise TypeError(
            f"the keys cannot be ordered: {error}. Sort by a function that gives keys of one type."
        ) from error


def refuse_nan(keys: Sequence[Any]) -> None:
    """A NaN compares false both ways, so it would silently leave other keys out of order."""
    kinds: set[Any] = set(map(type, keys))
    for kind in filterfalse(is_plain, kinds):
        some = keys if len(kinds) == 1 else [key for key in keys if type(key) is kind]
        if issubclass(kind, tuple | list):
            refuse_nan(list(chain.from_iterable(some)))
        elif has_nan(kind, some):
            raise ValueError(
                "the keys cannot be ordered: one is NaN, NaT or NA. Filter those out, or map them to a value."
            )
        elif _orders_by_fields(kind):
            for name in compared_fields(kind) or ():
                refuse_nan(list(map(attrgetter(name), some)))


def _orders_by_fields(kind: Any) -> bool:
    """Whether dataclasses or attrs wrote its `__lt__`."""
    file = getattr(getattr(kind.__lt__, "__code__", None), "co_filename", "")
    return file == "<string>" or file.endswith("attr/_make.py")

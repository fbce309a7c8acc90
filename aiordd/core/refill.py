"""Catches a generator that refills one object and yields it again.

Records wait in batches, so such a generator would silently give copies of its last record. Checking
costs two pickles a record, so once several records have shared nothing, only one in each batch is checked.
"""

import pickle
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_PROBES = 256
# Two records that share nothing say more than two that share something unchanged.
_UNSHARED_WEIGHT = 32
_WIDTH = 32
SPOT_CHECK_EVERY = 1024


def _mutable_parts(record: Any, depth: int = 2) -> set[int]:
    if type(record) in SCALARS:
        return set()
    parts = set() if isinstance(record, tuple) else {id(record)}
    members = record if isinstance(record, tuple | list | dict) else getattr(record, "__dict__", ())
    if depth and len(members) <= _WIDTH:
        for member in members.values() if hasattr(members, "values") else members:
            parts |= _mutable_parts(member, depth - 1)
    return parts


def _picture(record: object) -> bytes | None:
    try:
        return pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
    except Exception:
        # What cannot be pickled is compared by its text instead.
        return repr(record).encode(errors="replace") if isinstance(record, dict | list | tuple) else None


class RefillGuard:
    """Call `before` just before resuming a generator, and `after` with what it yields next."""

    def __init__(self) -> None:
        self.probes = _PROBES
        self._last: object = None
        self._parts: set[int] = set()
        self._picture: bytes | None = None

    def before(self, record: object) -> None:
        self._last = record
        self._parts = _mutable_parts(record)
        self._picture = _picture(record) if self._parts else None

    def after(self, record: object) -> None:
        if not self._parts & _mutable_parts(record):
            self.probes -= _UNSHARED_WEIGHT
        elif _picture(self._last) == self._picture:
            self.probes -= 1
        else:
            raise ValueError(
                f"a generator reuses one {type(record).__name__}: it changed a record that it had already "
                "yielded, and yielded it again. Yield a new object, or a copy, each time."
            )
        self._last, self._parts = None, set()

    def spot_check(self) -> None:
        """Has the next two records compared, since reuse may begin late."""
        self.probes = max(self.probes, 1)

    def watch(self, records: Iterable[T]) -> Iterator[T]:
        iterator = iter(records)
        started = False
        for record in iterator:
            if started:
                self.after(record)
            yield record
            if started := self.probes > 0:
                self.before(record)
            else:
                yield from islice(iterator, SPOT_CHECK_EVERY)
                self.spot_check()

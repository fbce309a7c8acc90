"""What counts as a (key, value) pair, and batches of pairs."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

# These unpack into two things too, but never into a key and its value.
_NEVER_PAIRS = (str, bytes, bytearray, Mapping, Set)


class Pairs(Sequence[tuple[Any, Any]]):
    """A batch held as two columns, from which a fused loop takes pairs without making tuples of them."""

    __slots__ = ("firsts", "seconds")

    def __init__(self, firsts: Sequence[Any], seconds: Sequence[Any]) -> None:
        self.firsts, self.seconds = firsts, seconds

    def __len__(self) -> int:
        return len(self.firsts)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.firsts, self.seconds, strict=True)

    def __getitem__(self, index: Any) -> Any:
        pair = self.firsts[index], self.seconds[index]
        return list(zip(*pair, strict=True)) if isinstance(index, slice) else pair


def without_columns(batch: Sequence[Any]) -> Sequence[Any]:
    return list(batch) if type(batch) is Pairs else batch


def as_pair(record: Any) -> tuple[Any, Any]:
    kind = type(record)
    if kind is tuple or kind is list or not isinstance(record, _NEVER_PAIRS):
        try:
            key, value = record
        except (TypeError, ValueError):
            pass
        else:
            return key, value
    length = f" of {len(record)}" if isinstance(record, tuple | list) else ""
    raise TypeError(
        f"this step needs (key, value) pairs, but a record is a {kind.__name__}{length}. "
        "Make pairs first, with map or key_by."
    ) from None

"""What counts as a (key, value) pair, and batches of pairs."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from aiordd.core.batches.batch import Batch
from aiordd.core.batches.conversion import to_python
from aiordd.core.batches.vector import Vector

# These unpack into two things too, but never into a key and its value.
_NEVER_PAIRS = (str, bytes, bytearray, Mapping, Set)
# A record's cost in Python objects, beyond its pickled bytes.
RECORD_OVERHEAD = 72


@dataclass(slots=True, eq=False)
class Pairs(Batch[tuple[Any, Any]]):
    """Keys and values as two columns: the form in which pairs cross a shuffle and reach a fused loop."""

    keys: Sequence[Any]
    values: Sequence[Any]
    # Roughly what they take in memory, where that is known.
    size: int = 0
    # Which input of a cogroup they come from.
    side: int = 0
    # Each pair's place in the input, once a spill has parted it from its neighbours.
    order: Sequence[int] = ()

    @classmethod
    def of_flat(cls, items: list[Any], frame_size: int = 0) -> "Pairs":
        """From keys and values in turn, as frames and a fused loop's buffers hold them."""
        return cls(items[::2], items[1::2], frame_size + len(items) // 2 * RECORD_OVERHEAD)

    def flat(self) -> list[Any]:
        items = [None] * (2 * len(self.keys))
        items[::2], items[1::2] = self.keys, self.values
        return items

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.keys, self.values, strict=True)

    def __getitem__(self, index: Any) -> Any:
        pair = self.keys[index], self.values[index]
        return Pairs(*pair) if isinstance(index, slice) else pair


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


def as_pairs(batch: Pairs | Vector) -> Iterator[Pairs]:
    """A vector holds tuples of two."""
    if isinstance(batch, Pairs):
        yield batch
        return
    for some in (piece.array for piece in batch.in_pieces()):
        keys, values = map(to_python, some.flatten())
        yield Pairs(keys, values, some.nbytes + len(some) * RECORD_OVERHEAD)

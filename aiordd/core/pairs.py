"""What counts as a (key, value) pair."""

from collections.abc import Mapping, Set
from typing import Any

# These unpack into two things too, but never into a key and its value.
_NEVER_PAIRS = (str, bytes, bytearray, Mapping, Set)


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

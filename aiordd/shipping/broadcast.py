"""A read-only value that each worker receives once."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from aiordd.core.errors import Origin
from aiordd.shipping.parcel import Blob, Parcel, unpacking

T_co = TypeVar("T_co", covariant=True)


class Broadcast(Generic[T_co]):
    """Made by `ctx.broadcast`. Functions read `value`; workers free it when the last reference goes."""

    def __init__(self, value: T_co) -> None:
        self.value = value
        parcel = Parcel.of(value, Origin.of_caller("broadcast"))
        self._blob: Blob | int = Blob(parcel.data, parcel.blobs, parcel.reach)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._blob,)

    def __repr__(self) -> str:
        return f"<Broadcast of {type(self.value).__name__}>"


def _received(blob_id: int) -> Broadcast[Any]:
    broadcast: Broadcast[Any] = Broadcast.__new__(Broadcast)
    broadcast.value = unpacking.get().values[blob_id]
    broadcast._blob = blob_id
    return broadcast

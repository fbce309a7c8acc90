"""A read-only value that each worker receives once."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from aiordd.core.errors import CallSite
from aiordd.shipping.serialized_node import BroadcastBlock, SerializedNode, unpacking

T_co = TypeVar("T_co", covariant=True)


class Broadcast(Generic[T_co]):
    """Made by `ctx.broadcast`. Functions read `value`; workers free it when the last reference goes."""

    def __init__(self, value: T_co) -> None:
        self.value = value
        self._origin = CallSite.of_caller("broadcast")
        serialized = SerializedNode.of(value, self._origin)
        self._block: BroadcastBlock | int = BroadcastBlock(
            serialized.data, serialized.broadcasts, serialized.reach
        )

    def _versions(self) -> list[object]:
        """The value, and the bytes that workers get if it has been edited since."""
        if (
            isinstance(self._block, int)
            or SerializedNode.of(self.value, self._origin).data == self._block.data
        ):
            return [self.value]
        return [self.value, self._block.data]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._block,)

    def __repr__(self) -> str:
        return f"<Broadcast of {type(self.value).__name__}>"


def _received(broadcast_id: int) -> Broadcast[Any]:
    broadcast: Broadcast[Any] = Broadcast.__new__(Broadcast)
    broadcast.value = unpacking.get().values[broadcast_id]
    broadcast._block = broadcast_id
    return broadcast

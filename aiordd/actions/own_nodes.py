"""What a user's own node counts as in a fingerprint.

Listing a node runs its `prepare` and `get_partitions`, which may set attributes. A used node counts as it was
before that only if a digest shows that nothing has changed since. Otherwise it counts as it is now, with its
partitions, which is never the same as a node that has not been used.
"""

import copy
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from aiordd.actions.digests import Digest, is_engines
from aiordd.core.lineage import dependencies_of, parents_first, parents_of
from aiordd.core.node import Node
from aiordd.shipping.broadcast import Broadcast

# What a node's `prepare` may fill in place.
_FILLED = (list, dict, set)
# A job that may never be followed by a checkpoint spends no more than this on a digest.
_MOST_BYTES = 256 * 1024


class _StateDigest(Digest):
    """Of one node's values, for this process alone. It raises MemoryError after `most_bytes` of them."""

    def __init__(self, node: Node[Any], most_bytes: int) -> None:
        super().__init__()
        self._origin, self._left = node.node_state.origin, most_bytes

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, Node):
            yield value.node_state.id
            return
        for part in [value.value] if isinstance(value, Broadcast) else super()._parts(value):
            self._left -= sys.getsizeof(part)
            if self._left < 0:
                raise MemoryError
            yield part


class _Listing:
    """Notes one node's state on each side of its listing."""

    def __init__(self) -> None:
        self.most_bytes = _MOST_BYTES
        self.after: str | None = None
        self._under_way = 0

    @asynccontextmanager
    async def __call__(self, node: Node[Any]) -> AsyncIterator[None]:
        if not self._under_way:  # Several actions may be listing it.
            _note(node)
        self._under_way += 1
        try:
            yield
            self.after = self.after or await self._digest(node)
        finally:
            self._under_way -= 1

    async def refresh(self, node: Node[Any]) -> None:
        self.most_bytes = sys.maxsize
        if not self._under_way and (self.after is None or self.after != await self._digest(node)):
            _note(node)

    async def _digest(self, node: Node[Any]) -> str | None:
        digest = _StateDigest(node, self.most_bytes)
        try:
            # The values from before too, since the user may still edit one that the node has let go of.
            before = (node.node_state.arguments or ())[1:]
            await digest.add((before, attributes(node), *dependencies_of(node)))
        except Exception:  # The user's objects may fail in any way, and the job does not need this.
            return None
        return digest.hex


def _listing_of(node: Node[Any]) -> _Listing:
    state = node.node_state
    if not isinstance(state.around_listing, _Listing):
        state.around_listing = _Listing()
    return state.around_listing


def watch(root: Node[Any]) -> None:
    """Called for a user's node before any job can use it."""
    for node in parents_first(root, lambda node: () if is_engines(type(node)) else parents_of(node)):
        if not is_engines(type(node)):
            _listing_of(node)


async def refresh(node: Node[Any]) -> None:
    """Makes the node's `arguments` say what it would compute now."""
    await _listing_of(node).refresh(node)


def _note(node: Node[Any]) -> None:
    state = node.node_state
    listed = () if state.partitions is None else (list(state.partitions),)
    state.arguments = type(node), attributes(node), *dependencies_of(node), *listed


def attributes(node: Node[Any]) -> dict[str, object]:
    skipped = {"node_state", "dependencies"}
    # A parent read back from a checkpoint may have lost its partitioner.
    if any(node.partitioner is parent.partitioner for parent in parents_of(node)):
        skipped.add("partitioner")
    values = {name: vars(node)[name] for name in sorted(vars(node).keys() - skipped)}
    return {name: copy.copy(v) if isinstance(v, _FILLED) else v for name, v in values.items()}

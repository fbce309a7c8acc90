"""Pickled nodes and values, with references to other nodes and to broadcasts."""

from __future__ import annotations

import functools
import io
import pickle
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.errors import CallSite, ShippingError, log
from aiordd.core.lineage import parents_first
from aiordd.core.node import Node
from aiordd.core.node_state import new_id
from aiordd.shipping.culprit import culprit
from aiordd.shipping.functions import FunctionPickler

_LARGE_CAPTURE = 1 << 20


class BroadcastBlock:
    """Bytes that reach workers as a block, once, rather than with every task."""

    def __init__(self, data: bytes, needs: list[BroadcastBlock], reach: frozenset[Any] = frozenset()) -> None:
        self.id = new_id()
        self.data = data
        self.needs = needs
        self.reach = reach


@dataclass
class Unpacking:
    """What the references inside serialized nodes resolve to, in one task."""

    nodes: dict[int, Node[Any]] = field(default_factory=dict)
    # Broadcast values that the worker holds, by id.
    values: dict[int, Any] = field(default_factory=dict)
    resources: list[Any] = field(default_factory=list)
    node_id: int | None = None


unpacking: ContextVar[Unpacking] = ContextVar("aiordd_unpacking")


class _Absent(Node[Any]):
    """Stands for a node that this task does not read, such as the parent of a shuffle."""

    def compute(self, split: Any, task: Any) -> Any:
        raise ShippingError("a node read a parent that is not among its narrow `dependencies`")


_ABSENT = _Absent()


def _node(node_id: int) -> Node[Any]:
    return unpacking.get().nodes.get(node_id, _ABSENT)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _NodePickler(FunctionPickler):
    def __init__(self, file: io.BytesIO, origin: CallSite, root: object = None) -> None:
        super().__init__(file, origin.file)
        self.root = root
        self.broadcasts: list[BroadcastBlock] = []

    def position(self) -> int:
        return len(parents_first(self.root)) if isinstance(self.root, Node) else 0

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Node):
            if obj is not self.root:
                return _node, (obj.node_state.id,)
            if isinstance(obj, BuiltinNode):  # Its state has the call site, which `Node.__new__` would seek.
                return _blank, (type(obj),), obj.__getstate__()
        elif isinstance(obj, BroadcastBlock):
            self.broadcasts += [*obj.needs, obj]
            self.reach |= obj.reach
            return int, (obj.id,)
        if obj is _node or obj is _blank:
            return NotImplemented
        if (obj if isinstance(obj, type) else type(obj)).__module__.startswith("aiordd."):
            if type(obj).__name__ == "Resource":
                self.reach.add(obj)
            return NotImplemented  # Known to be importable, which cloudpickle takes long to find out.
        return super().reducer_override(obj)


@dataclass
class SerializedNode:
    """A pickled object, and the broadcasts that it mentions. Other nodes are only referred to."""

    data: bytes
    broadcasts: list[BroadcastBlock]
    # As in `FunctionPickler`.
    reach: frozenset[Any] = frozenset()
    draws: bool = False

    @classmethod
    def of(cls, obj: object, origin: CallSite) -> SerializedNode:
        file = io.BytesIO()
        pickler = _NodePickler(file, origin, obj)
        try:
            pickler.dump(obj)
        except Exception as error:
            variable, value = culprit(obj, functools.partial(_travels, origin), origin.file)
            raise ShippingError(
                f"{origin} cannot be sent to a worker: {variable} is a {type(value).__name__}, "
                f'which cannot be pickled ({error}). Run the step in the service, with on="threads", '
                'on="loop" or as an `async def`; or let each worker make its own with aiordd.resource.'
            ) from error
        return cls(file.getvalue(), pickler.broadcasts, frozenset(pickler.reach), pickler.draws)

    @functools.cached_property
    def as_broadcast(self) -> BroadcastBlock | None:
        return BroadcastBlock(self.data, []) if len(self.data) > _LARGE_CAPTURE // 8 else None


def serialize_node(node: Node[Any]) -> SerializedNode:
    """Pickles a node at its first use, and never again."""
    state = node.node_state
    serialized: SerializedNode = state.serialized or SerializedNode.of(node, state.origin)
    if state.serialized is None and len(serialized.data) > _LARGE_CAPTURE:
        message = "%s captures %.1f MB, which every task unpickles; ctx.broadcast does that once a worker"
        log.warning(message, state.origin, len(serialized.data) / 2**20)
    state.serialized = serialized
    return serialized


def _travels(origin: CallSite, obj: object) -> bool:
    try:
        _NodePickler(io.BytesIO(), origin).dump(obj)
    except Exception:
        return False
    return True


def unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except ModuleNotFoundError as error:
        raise ShippingError(
            f"a worker cannot import {error.name!r}, which the job needs. Make it importable from sys.path; "
            "on a cluster, install it on every node or send it with RayExecutor(runtime_env=...)."
        ) from error

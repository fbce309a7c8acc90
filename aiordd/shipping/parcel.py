"""Parcels: pickled nodes and values, with references to other nodes and to broadcasts."""

from __future__ import annotations

import functools
import io
import pickle
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiordd.core.errors import Origin, ShippingError, log
from aiordd.core.lineage import parents_first
from aiordd.core.node import Node, new_id
from aiordd.shipping.culprit import culprit
from aiordd.shipping.functions import FunctionPickler

if TYPE_CHECKING:
    from aiordd.shipping.resource import Resource

_LARGE_CAPTURE = 1 << 20


class Blob:
    """Bytes that reach workers as a block, once, rather than with every task."""

    def __init__(self, data: bytes, needs: list[Blob], reach: frozenset[Any] = frozenset()) -> None:
        self.id = new_id()
        self.data = data
        self.needs = needs
        self.reach = reach


@dataclass
class Unpacking:
    """What the references inside parcels resolve to, in one task."""

    nodes: dict[int, Node[Any]] = field(default_factory=dict)
    # Broadcast values that the worker holds, by blob.
    values: dict[int, Any] = field(default_factory=dict)
    resources: list[Resource[Any]] = field(default_factory=list)
    node_id: int | None = None


unpacking: ContextVar[Unpacking] = ContextVar("aiordd_unpacking")


class _Absent(Node[Any]):
    """Stands for a node that this task does not read, such as the parent of a shuffle."""

    def compute(self, split: Any, task: Any) -> Any:
        raise ShippingError("a node read a parent that is not among its narrow `dependencies`")


_ABSENT = _Absent()


def _node(node_id: int) -> Node[Any]:
    return unpacking.get().nodes.get(node_id, _ABSENT)


class _ParcelPickler(FunctionPickler):
    def __init__(self, file: io.BytesIO, origin: Origin, root: object = None) -> None:
        super().__init__(file, origin.file)
        self.root = root
        self.blobs: list[Blob] = []

    def position(self) -> int:
        return len(parents_first(self.root)) if isinstance(self.root, Node) else 0

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Node) and obj is not self.root:
            return _node, (obj.ledger.id,)
        if isinstance(obj, Blob):
            self.blobs += [*obj.needs, obj]
            self.reach |= obj.reach
            return int, (obj.id,)
        if (obj if isinstance(obj, type) else type(obj)).__module__.startswith("aiordd."):
            if type(obj).__name__ == "Resource":
                self.reach.add(obj)
            return NotImplemented  # Known to be importable, which cloudpickle takes long to find out.
        return super().reducer_override(obj)


@dataclass
class Parcel:
    """A pickled object, and the broadcasts that it mentions. Other nodes are only referred to."""

    data: bytes
    blobs: list[Blob]
    # As in `FunctionPickler`.
    reach: frozenset[Any] = frozenset()
    draws: bool = False

    @classmethod
    def of(cls, obj: object, origin: Origin) -> Parcel:
        file = io.BytesIO()
        pickler = _ParcelPickler(file, origin, obj)
        try:
            pickler.dump(obj)
        except Exception as error:
            variable, value = culprit(obj, functools.partial(_travels, origin), origin.file)
            raise ShippingError(
                f"{origin} cannot be sent to a worker: {variable} is a {type(value).__name__}, "
                f'which cannot be pickled ({error}). Run the step in the service, with on="threads", '
                'on="loop" or as an `async def`; or let each worker make its own with aiordd.resource.'
            ) from error
        return cls(file.getvalue(), pickler.blobs, frozenset(pickler.reach), pickler.draws)

    @functools.cached_property
    def as_blob(self) -> Blob | None:
        return Blob(self.data, []) if len(self.data) > _LARGE_CAPTURE // 8 else None


def pack_node(node: Node[Any]) -> Parcel:
    """Pickles a node at its first use, and never again."""
    ledger = node.ledger
    if ledger.parcel is None:
        ledger.parcel = Parcel.of(node, ledger.origin)
        if (size := len(ledger.parcel.data)) > _LARGE_CAPTURE:
            log.warning(
                "%s captures %.1f MB, which every task unpickles; ctx.broadcast does that once a worker",
                ledger.origin,
                size / 2**20,
            )
    return ledger.parcel


def _travels(origin: Origin, obj: object) -> bool:
    try:
        _ParcelPickler(io.BytesIO(), origin).dump(obj)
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

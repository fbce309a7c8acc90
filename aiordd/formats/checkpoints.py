"""Pickle files whose records keep their classes from one run of a program to the next.

A class that cannot be imported, such as one of `__main__`, is pickled by value, and the next run would
load a look-alike whose records equal none of its own. So a checkpoint names the class as well.
"""

import io
import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any

from aiordd.core.errors import Origin, ShippingError
from aiordd.formats.pickles import PickleInputFormat, PickleOutputFormat
from aiordd.shipping.parcel import Parcel
from aiordd.shipping.pickling import RecordPickler

# The largest record that a SequenceFile can hold: what could be saved can be read back.
_ANY_RECORD = 1 << 31

_Classes = dict[tuple[str, str], type]


def named_class(name: tuple[str, str], definition: bytes) -> Any:
    """Stored checkpoints call this, so it cannot move."""
    return pickle.loads(definition)


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__name__


class _NamingPickler(RecordPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and not _can_be_imported(obj):
            return named_class, (_name_of(obj), RecordPickler.pickled(obj))
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    classes: _Classes

    def find_class(self, module: str, name: str) -> Any:
        classes = self.classes
        if (module, name) == (__name__, named_class.__name__):
            return lambda key, definition: classes.get(key) or named_class(key, definition)
        return classes.get((module, name)) or super().find_class(module, name)


class CheckpointOutputFormat(PickleOutputFormat):
    def dumps_by_value(self, records: list[Any]) -> bytes:
        return _NamingPickler.pickled(records)


class CheckpointInputFormat(PickleInputFormat):
    """Records whose class has the name of one of `classes` get that class."""

    def __init__(self, classes: Sequence[type]) -> None:
        super().__init__(_ANY_RECORD)
        uses = Counter(map(_name_of, classes))
        self._classes = {
            _name_of(kind): kind
            for kind in classes
            if uses[_name_of(kind)] == 1 and not _can_be_imported(kind) and _travels(kind)
        }

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.classes = self._classes
        return unpickler.load()


def _can_be_imported(kind: type) -> bool:
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return kind.__module__ != "__main__"


def _travels(kind: type) -> bool:
    try:
        Parcel.of(kind, Origin("checkpoint", "", 0))
    except ShippingError:
        return False
    return True

"""Pickles records. Exact types survive, and a class that travels by value comes home as itself."""

import dataclasses
import functools
import io
import marshal
import pickle
import pkgutil
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import cloudpickle

from aiordd.core.batches.sharing import SCALARS
from aiordd.core.errors import ShippingError
from aiordd.shipping import annotations, sentinels

# Classes that cannot be imported, such as those of `__main__`, by where they were defined.
_native: WeakSet[type] = WeakSet()
_foreign: WeakSet[type] = WeakSet()
_definitions: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()


class _RecordClasses(WeakSet[type]):
    """The classes of all records that have been pickled here."""

    # Its length would not change if one class died as another came.
    additions = 0

    def add(self, item: type) -> None:
        self.additions += item not in self
        super().add(item)


record_classes = _RecordClasses()


def _fill_class(cls: type, packed: tuple[Callable[[type, Any], None], Any, bool]) -> None:
    # cloudpickle alone would overwrite the driver's own class with the copy that a worker returns.
    fill, state, refresh = packed
    if cls not in _native and (refresh or cls not in _foreign):
        _foreign.add(cls)
        fill(cls, state)


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    # cloudpickle's own way drops the file's name, which tracebacks need.
    return marshal.loads, (marshal.dumps(code),)


_REDUCERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    CodeType: _reduce_code,
    # A copy would be taken for the default of each field that has none.
    type(dataclasses.MISSING): lambda _: (getattr, (dataclasses, "MISSING")),
    **annotations.REDUCERS,
}


class ClassSafePickler(cloudpickle.Pickler):  # type: ignore[misc]
    refreshes_classes = False

    def __init__(self, file: io.BytesIO) -> None:
        # A dict, since cloudpickle's ChainMap costs a Python call and an exception for each object.
        own, registered = cloudpickle.Pickler.dispatch_table.maps
        self.dispatch_table = {**registered, **own, **_REDUCERS}
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        return super()._dynamic_function_reduce(annotations.with_annotations_read(function))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is object or id(obj) in sentinels.tokens:
            return sentinels.reduce(obj)
        if isinstance(obj, type) and (obj.__module__, obj.__name__) == ("builtins", "MonthDayNano"):
            return pkgutil.resolve_name, ("pyarrow:MonthDayNano",)  # It does not say where it lives.
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) == 6:
            if obj not in _foreign:
                _native.add(obj)
            make, args, state, _, _, fill = reduced
            annotations.add_annotations(obj, state[0])
            return make, args, (fill, state, self.refreshes_classes), None, None, _fill_class
        return reduced

    @classmethod
    def pickled(cls, obj: object) -> bytes:
        file = io.BytesIO()
        cls(file).dump(obj)
        return file.getvalue()


@functools.lru_cache(maxsize=256)
def _load_class(definition: bytes) -> Any:
    return pickle.loads(definition)


class RecordPickler(ClassSafePickler):
    """Defines a class once, not again for each of the thousands of frames that hold its records."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, (type, FunctionType)):
            is_sentinel = type(obj) is object or id(obj) in sentinels.tokens
            return sentinels.reduce(obj) if is_sentinel else NotImplemented
        if isinstance(obj, type):
            if obj.__module__.startswith("aiordd."):
                return NotImplemented
            record_classes.add(obj)
        if isinstance(obj, type) and obj in _definitions:
            return _load_class, (_definitions[obj],)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) == 6:
            _definitions[obj] = ClassSafePickler.pickled(obj)
            return _load_class, (_definitions[obj],)
        return reduced


def dumps(records: object) -> bytes:
    if type(records) is list and len(records) < 256 and SCALARS.issuperset(map(type, records)):
        return pickle.dumps(records, pickle.HIGHEST_PROTOCOL)  # Making a pickler would cost more.
    try:
        return RecordPickler.pickled(records)
    except (TypeError, pickle.PicklingError) as error:
        way_out = (
            "Await it instead: make the step an `async def`, or give it concurrency=."
            if "coroutine" in str(error)
            else "Turn it into plain data in the step that makes it."
        )
        raise ShippingError(f"a record cannot travel between processes: {error}. {way_out}") from error

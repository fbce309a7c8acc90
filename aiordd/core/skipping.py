"""The `on_error` and `max_errors` options, shared by steps and readers."""

import itertools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from aiordd.core.arguments import whole_number
from aiordd.core.errors import CallSite

OnError: TypeAlias = Literal["raise", "skip"] | Callable[[Any, Exception], object]

_ids = itertools.count()
policies: "WeakValueDictionary[int, ErrorPolicy]" = WeakValueDictionary()


class ErrorPolicy:
    """Pass it to `await task.skip(policy, record, error)`. Its callback never leaves the driver."""

    def __init__(self, on_error: OnError = "raise", max_errors: int | None = None) -> None:
        if not callable(on_error) and on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise", "skip" or a function, not {on_error!r}')
        if on_error == "skip" and max_errors is None:
            raise ValueError('on_error="skip" needs max_errors=, so that an outage cannot drop every record')
        if on_error == "raise" and max_errors is not None:
            raise ValueError('max_errors applies only with on_error="skip" or a callback')
        self.id = next(_ids)
        self.raises = on_error == "raise"
        self.callback = on_error if callable(on_error) else None
        self.max_errors = None if max_errors is None else whole_number("max_errors", max_errors, minimum=0)
        self.origin = CallSite.of_caller("a step")
        policies[self.id] = self

    def __getstate__(self) -> dict[str, object]:
        return {"id": self.id, "raises": self.raises}

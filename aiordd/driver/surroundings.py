"""The state of the driver that a job's functions see in the workers, beyond what they name themselves."""

import pickle
from typing import Any

from aiordd.core.errors import CallSite
from aiordd.core.imports import if_imported
from aiordd.shipping.module_state import survey
from aiordd.shipping.pickling import record_classes
from aiordd.shipping.serialized_node import SerializedNode

_NONE = SerializedNode(b"", [])


class Surroundings:
    def __init__(self, origin: CallSite, in_process: bool) -> None:
        self._origin = origin
        self._in_process = in_process
        self._reach: frozenset[Any] = frozenset()
        self._surveyed: object = None
        self._state = _NONE
        self.decimal_context = _decimal_context()

    def extend(self, reach: frozenset[Any]) -> None:
        self._reach |= reach

    def module_state(self) -> SerializedNode:
        """It is taken once, unless more classes come to light."""
        if not self._in_process and self._surveyed != (now := (len(self._reach), record_classes.additions)):
            self._surveyed = now
            state = survey([*self._reach, *record_classes], self._origin)
            if state and (data := pickle.dumps(state)) != self._state.data:
                self._state = SerializedNode(data, [])
        return self._state


def _decimal_context() -> bytes:
    """Empty unless the caller has changed it, so that workers need not import `decimal`."""
    if (decimal := if_imported("decimal")) is None:
        return b""
    context = decimal.getcontext()
    traps = {decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow}
    settings = context.prec, context.rounding, context.Emin, context.Emax, context.capitals, context.clamp
    is_default = settings == (28, decimal.ROUND_HALF_EVEN, -999_999, 999_999, 1, 0)
    return (
        b"" if is_default and traps == {t for t, on in context.traps.items() if on} else pickle.dumps(context)
    )

"""The one way in which a batch can be other than a plain sequence of records."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from aiordd.core.pacing import Pacer, Ticker

T_co = TypeVar("T_co", covariant=True)


class Batch(Sequence[T_co]):
    """Records in a form that some readers use as it is, such as columns. Any other reader gets lists.

    Iterating gives the records, and a slice has the same form.
    """

    __slots__ = ()

    def as_lists(self, clock: Pacer | Ticker) -> Iterable[list[T_co]]:
        return [list(self)]

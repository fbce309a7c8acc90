"""What the steps after a source need of it. A source may give more, but never less."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# The least input that repays importing pyarrow within a few jobs, and the least that repays a kernel's call.
WORTH_COLUMNS, WORTH_A_CALL = 2 * 2**20, 16 * 1024


class Bounds(NamedTuple):
    """All of a field's values in some rows, but for None and NaN, lie from `low` to `high`."""

    low: Any
    high: Any
    has_none: bool = False
    # Whether every row has the value `low`.
    is_exact: bool = False


class Scan(NamedTuple):
    # The fields of each dict that are read. None for all.
    fields: frozenset[str] | None = None
    # Whether kernels wait for the records. None if that is not known.
    as_columns: bool | None = None
    # Whether the first filters would drop all rows that lie within the given bounds.
    excludes: Callable[[Mapping[str, Bounds]], bool] | None = None
    # Whether a step takes each line apart, into words or a few JSON fields.
    parts_lines: bool = False

    def wants(self, field: str) -> bool:
        return self.fields is None or field in self.fields

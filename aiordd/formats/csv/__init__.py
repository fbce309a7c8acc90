"""CSV."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

# By a column's name or, without a header, its position.
Converters: TypeAlias = Mapping[Any, Callable[[str], Any]]

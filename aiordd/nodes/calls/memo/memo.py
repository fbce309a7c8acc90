"""A memo as the user names it, and the one function that it is for."""

import os
from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Any

from aiordd.core.arguments import any_function, is_async
from aiordd.core.task import TaskContext

if TYPE_CHECKING:
    from aiordd.nodes.calls.memo.entries import Entries
    from aiordd.nodes.calls.memo.functions import Identity


class Memo:
    """Keeps each finished call's result in a SQLite file, so that no run makes that call again.

    Give it to a step as `memo=`. `name` is your version of the call: change it when the old results no longer
    hold. Calls are the same if their records are, or `key(record)` is. The file holds pickles: trust it.

    A name is for one function. With `adopt`, another may take it over, such as one that you have renamed.

    >>> paid = []
    >>> async def geocode(city):
    ...     paid.append(city)
    ...     return city.upper()
    >>> places = ctx.parallelize(["oslo", "oslo"]).map(geocode, memo=aiordd.Memo("calls.db", "geocode-v1"))
    >>> await places.collect(), await places.collect(), paid
    (['OSLO', 'OSLO'], ['OSLO', 'OSLO'], ['oslo'])
    """

    _function: "Identity"

    def __init__(
        self,
        path: str | os.PathLike[str],
        name: str,
        *,
        key: Callable[[Any], object] | None = None,
        adopt: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(
                f'name must be text that says which call this is, such as "geocode-v1", not {name!r}'
            )
        if (text := os.fspath(path)) in ("", ":memory:") or "://" in text:
            raise ValueError("a Memo's path must name a file on this machine's disk")
        if key is not None:
            any_function("key", key)
            if is_async(key):
                raise TypeError("key must be a plain function, not an async one")
        self.path = os.path.realpath(os.path.expanduser(text))
        self.name = name
        self.key = key
        self.adopt = adopt

    def __repr__(self) -> str:
        return f"Memo({self.path!r}, {self.name!r})"

    def _claim(self, function: Callable[..., Any]) -> "Memo":
        """A copy that knows its function, which a worker's copy of the function might not show."""
        from aiordd.nodes.calls.memo.functions import identity_of  # Late, for a quick start.

        claimed = copy(self)
        claimed._function = identity_of(function)
        return claimed

    def _open(self, kind: str, task: TaskContext) -> "Entries":
        from aiordd.nodes.calls.memo.entries import Entries, SharedFile

        file = SharedFile.acquire(self.path, self.name, self._function, self.adopt)
        task.on_complete(file.release)
        return Entries(file, kind, self.key)

"""The method of an RDD that cuts it into windows of time. It imports the feed late, for a quick start."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from aiordd.actions.streaming import WindowStream
from aiordd.core.arguments import any_function, plain_functions
from aiordd.rdd.sinks import Sinks

if TYPE_CHECKING:
    from datetime import datetime, timedelta

    from aiordd.rdd import RDD

T_co = TypeVar("T_co", covariant=True)


class Window(NamedTuple, Generic[T_co]):
    """The records whose times are at least `start` and before `end`, as an RDD.

    The bounds are datetimes if the records' times are, and otherwise seconds since 1970.
    """

    start: Any
    end: Any
    records: RDD[T_co]


class Windows(Sinks[T_co]):
    def windows(
        self,
        size: float | timedelta,
        *,
        every: float | timedelta | None = None,
        time: Callable[[T_co], float | datetime] | None = None,
        lateness: float | timedelta = 0,
        on_late: Callable[[T_co], object] | None = None,
        idle: float | timedelta = 10,
    ) -> WindowStream[Window[T_co]]:
        """Reads this RDD, which may be endless, and gives each window of `size` seconds when it closes.

        Windows come in order, and empty ones are left out. One starts at each multiple of `every`, which is
        `size` by default. Without `time`, a record's time is its arrival, and windows close on the clock.

        With `time`, a window closes once every partition has passed its end plus `lateness`, has ended, or
        has been quiet for `idle`. A record that comes after that is a ValueError, unless `on_late` takes it.

        >>> async with ctx.parallelize([3, 5, 14, 31]).windows(10, time=lambda n: n) as windows:
        ...     [(window.start, await window.records.collect()) async for window in windows]
        [(0, [3, 5]), (10, [14]), (30, [31])]
        """
        from aiordd.actions.windows.feed import Feed, FeedOptions
        from aiordd.nodes.windows.assign import AssignWindows
        from aiordd.nodes.windows.times import Windowing, duration

        windowing = Windowing(
            duration("size", size),
            duration("every", size if every is None else every),
            duration("lateness", lateness, may_be_zero=True, may_be_endless=True),
        )
        if time is not None:
            plain_functions(time=time)
        elif windowing.lateness or on_late is not None:
            raise ValueError("lateness and on_late need time=; a record timed by its arrival is never late")
        if on_late is not None:
            any_function("on_late", on_late)
        options = FeedOptions(
            duration("idle", idle, may_be_endless=True),
            on_late,
            lambda start, end, records: Window(start, end, self._rdd_of(records)),
        )
        node = AssignWindows(self.node, windowing, time)
        return WindowStream(
            self._driver,
            lambda action, outlet: Feed(action, node, outlet, options).run(),
            node.node_state.origin,
            self.name,
        )

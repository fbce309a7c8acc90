"""Times and durations as whole microseconds, in which a window's bounds are exact."""

import math
import numbers
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, TypeAlias

from aiordd.core.errors import CallSite

SECOND = 1_000_000
# Further than any two times are apart.
FOREVER = 10**19

TimeKind: TypeAlias = Literal["numbers", "naive datetimes", "aware datetimes"]

_MICROSECOND = timedelta(microseconds=1)
_EPOCHS = {"naive datetimes": datetime(1970, 1, 1), "aware datetimes": datetime(1970, 1, 1, tzinfo=UTC)}
_EARLIEST, _LATEST = ((datetime(year, 1, 1) - datetime(1970, 1, 1)) // _MICROSECOND for year in (2, 9999))


class Windowing(NamedTuple):
    """Window number `n` is the half-open span of `size` that starts `n * every` after the epoch."""

    size: int
    every: int
    lateness: int

    def first(self, time: int) -> int:
        """The first window that ends after `time`."""
        return (time - self.size) // self.every + 1

    def last(self, time: int) -> int:
        """The last window that starts by `time`."""
        return time // self.every

    def first_open(self, watermark: int) -> int:
        return self.first(watermark - self.lateness)

    def start(self, window: int) -> int:
        return window * self.every

    def end(self, window: int) -> int:
        return window * self.every + self.size


def duration(name: str, value: Any, *, may_be_zero: bool = False, may_be_endless: bool = False) -> int:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}")
    if may_be_endless and seconds == math.inf:
        return 4 * FOREVER
    if not (0 if may_be_zero else 1) <= float(seconds) * SECOND <= _LATEST:
        least = "0" if may_be_zero else "a microsecond"
        raise ValueError(f"{name} must be between {least} and 8,000 years, not {value!r}")
    return round(float(seconds) * SECOND)


def kind_of(time: Any) -> TimeKind:
    if not isinstance(time, datetime):
        return "numbers"
    return "naive datetimes" if time.tzinfo is None else "aware datetimes"


def in_microseconds(times: Sequence[Any], kind: TimeKind, step: CallSite) -> list[int]:
    """Rounds down. `kind` is that of the times before these."""
    try:
        if kind != "numbers":
            epoch = _EPOCHS[kind]
            whole = [(time - epoch) // _MICROSECOND for time in times]
        elif (types := set(map(type, times))) == {int}:
            whole = [time * SECOND for time in times]
        elif bool not in types and all(issubclass(each, numbers.Number) for each in types):
            # Not `floor`, since the float 0.3 is a little less than 0.3 and must not fall before it.
            whole = [n - (n / 1e6 > time) for time in map(float, times) for n in [round(time * 1e6)]]
        else:
            raise TypeError
        # pandas' NaT has become NaN, which only the sum is sure to show.
        if min(whole) >= _EARLIEST and max(whole) <= _LATEST and type(sum(whole)) is int:
            return whole
    except (TypeError, ValueError, OverflowError):
        pass
    if len(times) > 1:
        return [in_microseconds([time], kind, step)[0] for time in times]
    raise _unusable(times[0], kind, step)


def _unusable(time: Any, kind: TimeKind, step: CallSite) -> Exception:
    if isinstance(time, bool) or not isinstance(time, numbers.Number | datetime):
        return TypeError(
            f"{step} got {'None' if time is None else f'a {type(time).__name__}'} for a record's time. "
            "`time` must return a number of seconds or a datetime; parse the value, or filter the record out."
        )
    if kind_of(time) != kind and time == time:
        return mixed_kinds(kind, kind_of(time), step)
    return ValueError(
        f"{step} got {time!r} for a record's time, which is no moment between the years 2 and 9998. "
        "A number counts seconds since 1970, so divide milliseconds by 1000."
    )


def mixed_kinds(one: TimeKind, other: TimeKind, step: CallSite) -> TypeError:
    return TypeError(f"{step} got both {one} and {other} for its records' times; `time` must give one kind")


def as_kind(time: int, kind: TimeKind) -> Any:
    if kind == "numbers":
        return time / SECOND if time % SECOND else time // SECOND
    return _EPOCHS[kind] + time * _MICROSECOND

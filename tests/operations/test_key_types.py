"""Keys of every usual type group as in a plain dict, though each worker makes them at its own addresses."""

import collections
import dataclasses
import datetime
import enum
import ipaddress
import pathlib
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from operator import add

import attrs
import numpy as np
import pandas as pd
import pydantic
import pytest


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


class Tag(str):
    def __hash__(self):
        return hash((type(self), str(self)))


class Caseless(str):
    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


class Cents(int):
    def __hash__(self):
        return hash((None, int(self)))


class Route(tuple):
    def __hash__(self):
        return hash((Route, *self))


class Boxed:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == getattr(other, "value", other)

    def __hash__(self):
        return hash(self.value)


class ByAddress:
    def __eq__(self, other):
        return type(other) is ByAddress

    def __hash__(self):
        return id(ByAddress)


@dataclasses.dataclass(frozen=True)
class Plain:
    first: object
    second: object = None


@dataclasses.dataclass(frozen=True)
class WithList:
    first: object
    notes: list = dataclasses.field(default_factory=list, hash=False)


@attrs.frozen(cache_hash=True)
class Attrs:
    first: object
    second: object = None


class Model(pydantic.BaseModel, frozen=True):
    first: object
    second: object = None


Point = collections.namedtuple("Point", "x y")


def keys():
    day = datetime.datetime(2020, 1, 2)
    return [
        *(None, (), True, 1, 1.0, 2.5, 1j, Decimal("2.5"), Fraction(5, 2), "a", b"a", int, list[int]),
        *(range(0), range(1), range(5), frozenset({None}), Point(1, None), (1, None), re.compile("a")),
        *(Permission.READ & Permission.WRITE, Permission.READ, Permission.READ | Permission.WRITE),
        *(day, day.date(), day.time(), day.replace(tzinfo=datetime.UTC), datetime.timedelta(1), datetime.UTC),
        *(uuid.UUID(int=1), pathlib.PurePosixPath("a"), collections.UserString("a")),
        *map(ipaddress.ip_address, ["::1", "10.0.0.1"]),
        *map(ipaddress.ip_interface, ["::1/64", "10.0.0.1/8"]),
        *map(ipaddress.ip_network, ["::/64", "10.0.0.0/8"]),
        *(np.int8(1), np.float32(2.5), np.bool_(True), np.str_("a"), np.bytes_(b"a"), np.complex64(1j)),
        *(np.datetime64("2021-01-02T00:00:01"), np.timedelta64(3, "s"), np.dtype("int8"), np.dtype("U3")),
        *(pd.Timestamp(day), pd.Timestamp(1, tz="UTC"), pd.Timedelta(days=1), pd.Period("2020-01", "M")),
        *(pd.Interval(0, 1), pd.DateOffset(days=2), pd.offsets.MonthEnd(), pd.CategoricalDtype()),
        *(Tag("a"), Tag("b"), Caseless("A"), Caseless("a"), Cents(1), Route([1]), ByAddress()),
        *(Boxed(1), Boxed("a"), Boxed((1, None)), Boxed(2.5), Boxed(None), Boxed(Plain(7).first)),
        *(Plain(1), WithList(1), Attrs(1), Attrs(1.0), Model(first=1), Model(first=None)),
    ]


HOLDERS = {
    "alone": lambda key: key,
    "tuple": lambda key: (key, "x"),
    "dataclass": Plain,
    "attrs": Attrs,
    "pydantic": lambda key: Model(first=key),
}


@pytest.mark.parametrize("holder", HOLDERS)
async def test_keys_group_as_in_a_dict(ctx, holder):
    def pairs(_):
        return [(HOLDERS[holder](key), position) for position, key in enumerate(keys())]

    expected = {}
    for key, position in pairs(0) * 4:
        expected.setdefault(key, []).append(position)
    rdd = ctx.range(4, num_slices=4).flat_map(pairs)
    assert sorted(await rdd.group_by_key(31).values().collect()) == sorted(expected.values())
    assert sorted(await rdd.reduce_by_key(add, 31).values().collect()) == sorted(map(sum, expected.values()))


@pytest.mark.parametrize("make", [Plain, Attrs, lambda n: Model(first=n), lambda n: Tag(str(n))])
async def test_keys_of_record_classes_are_spread(ctx, make):
    assert min(await ctx.range(400).map(make).distinct(4).glom().map(len).collect()) > 50


@pytest.mark.parametrize("missing", [pd.NaT, pd.NA, np.datetime64("NaT", "s")], ids=repr)
async def test_missing_values_are_treated_as_nan_is(ctx, missing):
    values = ctx.parallelize([missing, 1, missing, float("nan"), (missing, 1), (missing, 1)], 3)
    assert sorted(await values.map(lambda key: (key, 1)).reduce_by_key(add).values().collect()) == [1, 2, 3]
    assert await ctx.parallelize([1, missing, 3]).histogram(2) == ([1, 2, 3], [1, 1])
    times = ctx.parallelize([pd.Timestamp(2), missing, pd.Timestamp(1)], 1)
    for job in (
        times.max,
        times.sort_by(lambda time: time).collect,
        times.sort_by(lambda time: (1, time)).collect,
    ):
        with pytest.raises(ValueError, match="NaN"):
            await job()


async def test_nan_in_an_ordered_dataclass_is_refused(ctx):
    @dataclasses.dataclass(order=True)
    class Score:
        value: float

    with pytest.raises(ValueError, match="NaN"):
        await ctx.parallelize([Score(1.0), Score(float("nan")), Score(3.0)]).max()


async def test_a_false_promise_of_partitioning_is_found_out(ctx):
    moved = ctx.range(40).key_by(int).partition_by(4).map(lambda pair: (pair[0] % 3, 1), True)
    for rdd in (moved.reduce_by_key(add), moved.group_by_key(), moved.map_values(str).join(moved)):
        with pytest.raises(ValueError, match="preserves_partitioning"):
            await rdd.count()
    assert len(await moved.lookup(0)) == 14

"""The answer is Python's answer: equal keys meet, values keep their types, and edits stay private."""

import collections
import dataclasses
import datetime
import enum
import ipaddress
import math
import pathlib
import uuid
from decimal import Decimal
from fractions import Fraction
from operator import add

import numpy as np
import pytest

NAN = float("nan")


class Colour(enum.Enum):
    RED = 1


class Level(enum.IntEnum):
    LOW = 1


class Letter(enum.StrEnum):
    A = "a"


@dataclasses.dataclass(frozen=True)
class User:
    name: object
    team: object = None


Point = collections.namedtuple("Point", "x y")


class Account:
    """On some Pythons its hash holds the address of None."""

    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return isinstance(other, Account) and self.number == other.number

    def __hash__(self):
        return hash((self.number, None))


class Handle:
    pass


async def sizes_of_groups(pairs):
    return await pairs.group_by_key(7).values().map(len).collect()


async def sizes_of_joins(pairs):
    return [math.isqrt(await pairs.join(pairs, 7).count())]


async def sizes_of_distinct(pairs):
    return [await pairs.count() / await pairs.keys().distinct(7).count()]


async def sizes_by_key(pairs):
    return list((await pairs.count_by_key()).values())


async def sizes_reduced(pairs):
    return await pairs.reduce_by_key(add, 7).values().collect()


async def sizes_reduced_in_place(pairs):
    return await pairs.partition_by(7).reduce_by_key(add).values().collect()


async def sizes_reduced_locally(pairs):
    return list((await pairs.reduce_by_key_locally(add)).values())


WAYS_TO_MEET = [
    sizes_of_groups,
    sizes_of_joins,
    sizes_of_distinct,
    sizes_by_key,
    sizes_reduced,
    sizes_reduced_in_place,
    sizes_reduced_locally,
]
UTC_NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
EQUAL_KEYS = {
    "ones": [1, 1.0, True, np.int64(1), np.float32(1), Decimal(1), Fraction(1), 1 + 0j, Level.LOW],
    "zeros": [0, -0.0, False, Decimal("0.00")],
    "large": [2**70, float(2**70), Decimal(2**70)],
    "text": ["a", Letter.A, np.str_("a"), collections.UserString("a")],
    "tuples": [(1, None), (1.0, None), Point(True, None)],
    "frozensets": [frozenset([1, None]), frozenset([None, 1.0])],
    "dataclasses": [User(1), User(1.0), User(True)],
    "instants": [UTC_NOON, UTC_NOON.astimezone(datetime.timezone(datetime.timedelta(hours=3)))],
    "nans": [NAN, -NAN, np.float64("nan"), np.float32("nan"), Decimal("nan")],
    "nans in tuples": [("a", (NAN,)), ("a", (float("nan"),)), Point("a", (np.float64("nan"),))],
    "nans in dataclasses": [User(NAN), User(float("nan"))],
}


@pytest.mark.parametrize("keys", EQUAL_KEYS.values(), ids=EQUAL_KEYS)
async def test_equal_keys_meet(ctx, keys):
    pairs = ctx.parallelize([(key, 1) for key in keys], len(keys))
    for sizes in WAYS_TO_MEET:
        assert await sizes(pairs) == [len(keys)], sizes.__name__
    assert await pairs.partition_by(7).lookup(keys[-1]) == [1] * len(keys)


def assorted_keys():
    return [
        None,
        ("u", None),
        ((None,), ()),
        datetime.date(2020, 2, 29),
        datetime.timedelta(days=1),
        Colour.RED,
        User("ann"),
        User(User("ann"), (None,)),
        Account(3),
        (Account(3), 1),
        uuid.UUID(int=7),
        pathlib.PurePosixPath("a/b"),
        ipaddress.ip_address("127.0.0.1"),
        int,
        User,
        range(3),
        b"bytes",
        "\ud800",
    ]


async def test_keys_made_in_different_workers_meet_and_keep_their_type(ctx):
    pairs = ctx.range(6, num_slices=6).flat_map(lambda _: [(key, 1) for key in assorted_keys()])
    for totals in (pairs.reduce_by_key(add, 5), pairs.group_by_key(5).map_values(sum)):
        rows = await totals.collect()
        assert len(rows) == len(assorted_keys())
        assert {(key, type(key), n) for key, n in rows} == {(key, type(key), 6) for key in assorted_keys()}


async def test_the_first_of_equal_keys_is_kept(ctx):
    pairs = ctx.parallelize([(1.0, 1), (1, 1), (True, 1)], 3)
    assert repr(await pairs.reduce_by_key(add).collect()) == "[(1.0, 3)]"
    assert repr(await pairs.keys().distinct().collect()) == "[1.0]"


async def test_unequal_keys_stay_apart(ctx):
    keys = [-1, -2, "a", b"a", None, 0x6E6F6E65, NAN, (NAN, 1), (NAN, 2), User(NAN, 1), User(NAN, 2), (), ""]
    assert await ctx.parallelize(keys * 2, 3).distinct().count() == len(keys)


@pytest.mark.parametrize("partitions", [1, 3])
async def test_all_nans_are_one_key(ctx, partitions):
    numbers = ctx.parallelize([float("nan"), 5.0, float("nan")], partitions)
    pairs = numbers.map(lambda n: (n, 1))
    assert repr(await pairs.count_by_key()) == repr(await numbers.count_by_value()) == "{nan: 2, 5.0: 1}"
    assert repr(await pairs.collect_as_map()) == "{nan: 1, 5.0: 1}"
    assert await numbers.subtract(ctx.parallelize([NAN])).collect() == [5.0]
    assert repr(await numbers.intersection(ctx.parallelize([NAN])).collect()) == "[nan]"
    assert repr(await pairs.sample_by_key(False, {NAN: 1, 5.0: 0}).keys().collect()) == "[nan, nan]"


async def test_collect_as_map_keeps_the_order_and_the_last_value_among_odd_pairs(ctx):
    pairs = [(n % 7, n) for n in range(3000)]
    pairs += [
        ("a", 1),
        (NAN, 1),
        (0, "x"),
        (float("nan"), 2),
        ("b", 1),
        (NAN, 3),
        *pairs[1:7] * 200,
        ["c", 1],
    ]
    found = await ctx.parallelize(pairs, 1).collect_as_map()
    assert repr(found) == "{0: 'x', 1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 6, 'a': 1, nan: 3, 'b': 1, 'c': 1}"


KEYED = {
    "partition_by": lambda pairs: pairs.partition_by(2).collect(),
    "reduce_by_key": lambda pairs: pairs.reduce_by_key(add).collect(),
    "fold_by_key": lambda pairs: pairs.fold_by_key(0, add, 1).collect(),
    "group_by_key": lambda pairs: pairs.group_by_key().collect(),
    "own partition function": lambda pairs: pairs.group_by_key(2, lambda key: 0).collect(),
    "join": lambda pairs: pairs.join(pairs).collect(),
    "subtract_by_key": lambda pairs: pairs.subtract_by_key(pairs).collect(),
    "count_by_key": lambda pairs: pairs.count_by_key(),
    "collect_as_map": lambda pairs: pairs.collect_as_map(),
    "reduce_by_key_locally": lambda pairs: pairs.reduce_by_key_locally(add),
}
ON_WHOLE_RECORDS = {
    "distinct": lambda pairs: pairs.keys().distinct().collect(),
    "count_by_value": lambda pairs: pairs.keys().count_by_value(),
    "count_approx_distinct": lambda pairs: pairs.keys().count_approx_distinct(),
}


@pytest.mark.parametrize(
    ("key", "named"),
    [([1], "list"), ({}, "dict"), ((1, [2]), "list"), (Handle(), "Handle"), (User(Handle()), "Handle")],
)
async def test_an_unusable_key_is_named(ctx, key, named):
    pairs = ctx.parallelize([("fine", 1), (key, 1)], 1)
    for run in (KEYED | ON_WHOLE_RECORDS).values():
        with pytest.raises(TypeError, match="cannot be a key") as caught:
            await run(pairs)
        assert named in str(caught.value)


NEEDING_PAIRS = KEYED | {
    "keys": lambda pairs: pairs.keys().collect(),
    "values": lambda pairs: pairs.values().collect(),
    "map_values": lambda pairs: pairs.map_values(str).collect(),
    "map_values on the loop": lambda pairs: pairs.map_values(str, on="loop").collect(),
    "flat_map_values": lambda pairs: pairs.flat_map_values(str).collect(),
    "sort_by_key": lambda pairs: pairs.sort_by_key().collect(),
    "sample_by_key": lambda pairs: pairs.sample_by_key(False, {"a": 1}).collect(),
    "lookup": lambda pairs: pairs.lookup("a"),
}


@pytest.mark.parametrize("run", NEEDING_PAIRS.values(), ids=NEEDING_PAIRS)
async def test_a_record_that_is_not_a_pair_is_named(ctx, run):
    for record in (7, ("a", 1, 2), None, "word", "to", b"be", {"id": 1, "n": 2}, {1, 2}):
        with pytest.raises(TypeError, match=r"needs \(key, value\) pairs.*key_by"):
            await run(ctx.parallelize([("a", 1), record], 1))


async def test_lists_serve_as_pairs(ctx):
    assert await ctx.parallelize([["a", 1], ["a", 2]]).reduce_by_key(add).collect() == [("a", 3)]


VALUES = [
    ((1, 2), [3, (4,)]),
    2**64,
    -(2**63) - 1,
    uuid.UUID(int=1),
    collections.Counter("aab"),
    collections.OrderedDict(a=(1,)),
    bytearray(b"x"),
    b"x",
    {(1, 2): {3}, None: frozenset([4])},
    Point(1, [2]),
    True,
    -0.0,
    "\ud800",
    Level.LOW,
    Decimal("1.10"),
    np.float32(1.5),
    np.arange(3, dtype=np.int8),
    UTC_NOON,
    None,
    (),
]
JOURNEYS = {
    "collect": lambda pairs: pairs,
    "cache": lambda pairs: pairs.cache(),
    "loop": lambda pairs: pairs.map(tuple).map(tuple, on="loop").map(tuple),
    "partition_by": lambda pairs: pairs.partition_by(3),
    "repartition": lambda pairs: pairs.repartition(3),
    "reduce_by_key": lambda pairs: pairs.reduce_by_key(max),
    "group_by_key": lambda pairs: pairs.group_by_key().flat_map_values(list),
    "join": lambda pairs: pairs.join(pairs).map_values(lambda both: both[1]),
    "sort_by_key": lambda pairs: pairs.sort_by_key(),
}


@pytest.mark.parametrize("journey", JOURNEYS.values(), ids=JOURNEYS)
async def test_values_keep_their_types_at_every_depth(ctx, journey):
    rows = await journey(ctx.parallelize(enumerate(VALUES), 3)).collect()
    rows.sort(key=lambda row: row[0])
    assert [(type(value), repr(value)) for _, value in rows] == [(type(v), repr(v)) for v in VALUES]


async def test_classes_that_cannot_be_imported_come_home_as_themselves(ctx):
    class Suit(enum.Enum):
        CLUBS = 1

    @dataclasses.dataclass(frozen=True)
    class Card:
        suit: Suit

    pairs = ctx.range(4, num_slices=4).map(lambda _: (Suit.CLUBS, Card(Suit.CLUBS)))
    [(suit, cards)] = await pairs.group_by_key().collect()
    assert suit is Suit.CLUBS
    assert cards == [Card(Suit.CLUBS)] * 4
    assert await pairs.values().distinct().collect() == [Card(Suit.CLUBS)]


def extend(values, more):
    values.extend(more)
    return values


@pytest.mark.parametrize("make_zero", [list, collections.deque])
async def test_each_key_starts_from_its_own_zero(ctx, make_zero):
    zero = make_zero()
    pairs = ctx.parallelize([("a", [1]), ("b", [2]), ("a", [3]), ("b", [4])], 2)
    folded = await pairs.fold_by_key(zero, extend).map_values(list).collect_as_map()
    assert folded == {"a": [1, 3], "b": [2, 4]}
    assert list(await pairs.values().fold(zero, extend)) == [1, 2, 3, 4]
    assert not zero


async def test_a_nested_zero_is_copied_deeply_and_when_it_is_given(ctx):
    def note(state, value):
        state[0].append(value)
        return state

    zero = ([],)
    lists = ctx.parallelize([("a", 1), ("b", 2)], 1).aggregate_by_key(zero, note, add)
    zero[0].append("later")
    assert await lists.collect_as_map() == {"a": ([1],), "b": ([2],)}


def bump(row):
    row["n"] += 1
    return row


@pytest.mark.parametrize("on", ["workers", "loop", "threads"])
@pytest.mark.parametrize("size", [1, 200_000])
async def test_edits_reach_neither_a_cache_nor_the_callers_input(ctx, on, size):
    rows = [{"n": 0, "padding": bytes(size)}]
    for source in (ctx.parallelize(rows), ctx.parallelize(rows).cache()):
        for _ in range(3):
            assert await source.map(bump, on=on).map(lambda row: row["n"]).collect() == [1]
        bump((await source.collect())[0])
        assert (await source.first())["n"] == 0
    assert rows[0]["n"] == 0


async def test_edits_do_not_reach_a_shuffle_or_another_branch(ctx):
    groups = ctx.parallelize([("a", 1)]).group_by_key()
    for _ in range(2):
        assert await groups.map_values(lambda values: extend(values, [2])).collect() == [("a", [1, 2])]
    rows = ctx.parallelize([{"n": 0}], 1)
    assert await rows.map(bump).zip(rows).collect() == [({"n": 1}, {"n": 0})]


async def test_later_changes_to_the_callers_list_do_not_show(ctx):
    numbers = [1, 2]
    rdd = ctx.parallelize(numbers)
    numbers.append(3)
    assert await rdd.collect() == [1, 2]

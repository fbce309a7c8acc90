"""No result depends on where a batch ends: not for shared objects, refilled ones, or lazy groups."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

import aiordd


def refilled(count):
    row = {}
    for row["n"] in range(count):
        yield row


async def refilled_async(count):
    for row in refilled(count):
        yield row


def refilled_inside_pairs(count):
    return (("key", row) for row in refilled(count))


REFILLERS = {
    "flat_map": lambda ctx: ctx.parallelize([3]).flat_map(refilled),
    "flat_map on the loop": lambda ctx: ctx.parallelize([3]).flat_map(refilled, on="loop"),
    "flat_map in threads": lambda ctx: ctx.parallelize([3]).flat_map(refilled, on="threads"),
    "flat_map with retries": lambda ctx: ctx.parallelize([3]).flat_map(refilled, retries=1),
    "async flat_map": lambda ctx: ctx.parallelize([3]).flat_map(refilled_async),
    "flat_map_values": lambda ctx: ctx.parallelize([(0, 3)]).flat_map_values(refilled).values(),
    "inside pairs": lambda ctx: ctx.parallelize([3]).flat_map(refilled_inside_pairs).values(),
    "map_partitions": lambda ctx: ctx.range(1, num_slices=1).map_partitions(lambda _: refilled(3)),
    "from_generators": lambda ctx: ctx.from_generators([lambda: refilled_async(3)]),
}


@pytest.mark.parametrize("make", REFILLERS.values(), ids=REFILLERS)
async def test_a_refilled_object_never_gives_copies_of_the_last(ctx, make):
    try:
        rows = await make(ctx).map(dict).collect()
    except ValueError as error:
        assert "reuses one" in str(error)
    else:
        assert rows == [{"n": 0}, {"n": 1}, {"n": 2}]


async def test_reuse_that_begins_late_is_caught(ctx):
    def late(*_):
        yield from ({"n": n} for n in range(5000))
        row = {}
        for row["n"] in range(9000):
            yield row

    async def async_late(*_):
        for row in late():
            yield row

    one = ctx.range(1, num_slices=1)
    for rdd in (
        one.flat_map(late),
        one.map_partitions(late),
        one.flat_map(async_late),
        ctx.from_generators([async_late]),
    ):
        with pytest.raises(ValueError, match="reuses one dict"):
            await rdd.count()


async def test_parallelize_never_gives_copies_of_a_generators_last_record(ctx):
    with pytest.raises(ValueError, match="reuses one dict"):
        ctx.parallelize(refilled(3))


async def test_a_generator_may_share_what_it_does_not_change(ctx):
    def rows(count):
        header = {"source": "a"}
        return ((header, n) for n in range(count))

    assert await ctx.parallelize([500]).flat_map(rows).values().collect() == list(range(500))


@dataclasses.dataclass
class Row:
    n: int


class Bag:
    n = 0


def filler(kind):
    """A function that refills one object, and one that reads the number in it."""
    thing = {"dict": {}, "list": [0] * 500, "array": np.zeros(3), "dataclass": Row(0), "object": Bag()}[kind]

    def fill(n):
        setattr(thing, "n", n) if kind in ("dataclass", "object") else thing.__setitem__(0, n)
        return thing

    return fill


@pytest.mark.parametrize("kind", ["dict", "list", "array", "dataclass", "object"])
@pytest.mark.parametrize("options", [{}, {"on": "loop"}, {"retries": 1}], ids=str)
@pytest.mark.parametrize("count", [2, 4, 5000])
async def test_a_map_that_refills_one_object_is_refused_every_time(ctx, kind, options, count):
    fill = filler(kind)
    for step in (fill, lambda n: {"nested": (n, fill(n))}):
        with pytest.raises(ValueError, match="reuses one"):
            await ctx.range(count, num_slices=1).map(step, **options).collect()


@dataclasses.dataclass
class Refiller:
    row: dict

    @property
    def refilled(self):
        self.row["n"] += 1
        return self.row


async def test_a_property_that_refills_is_refused(ctx):
    rows = ctx.parallelize([{"n": 0}], 1).flat_map(lambda row: [row] * 5)
    with pytest.raises(ValueError, match="reuses one dict"):
        await rows.map(lambda row: Refiller(row).refilled).collect()


async def test_a_dict_that_is_refilled_with_an_array_is_refused(ctx):
    def rows():
        yield (row := {"n": 0})
        row["n"] = np.zeros(3)

    with pytest.raises(ValueError, match="reuses one dict"):
        ctx.parallelize(rows())


async def test_a_refill_is_refused_before_every_kind_of_sink(ctx):
    pairs = ctx.range(9, num_slices=1).key_by(lambda n: n % 2).map_values(filler("dict"))
    for job in (
        pairs.group_by_key().collect,
        pairs.sort_by_key().collect,
        pairs.reduce_by_key(lambda a, b: a).collect,
        lambda: pairs.take(3),
        lambda: pairs.reduce(lambda a, b: a),
    ):
        with pytest.raises(ValueError, match="reuses one dict"):
            await job()


async def test_one_reuse_in_the_middle_of_many_records_is_caught(ctx):
    def rows(_):
        for n in range(20_000):
            row = {"n": n}
            yield row
            if n == 13_333:
                row["n"] = -1
                yield row

    one = ctx.range(1, num_slices=1)
    for rdd in (one.flat_map(rows), one.map_partitions(rows), one.flat_map(rows, on="loop")):
        with pytest.raises(ValueError, match="reuses one dict"):
            await rdd.count()


async def test_later_steps_may_edit_what_they_are_given(ctx):
    table = {n: str(n) for n in range(50_000)}

    def make(records):
        for n in records:
            yield {"n": n, "table": table}

    async def mark(row):
        row["seen"] = True
        return row

    async def rows():
        for n in range(3000):
            yield {"n": n}

    assert await ctx.range(30_000).map_partitions(make).map(lambda row: row.pop("n")).sum() == sum(
        range(30_000)
    )
    assert await ctx.from_generators([rows]).map(mark).map(mark).map(len).sum() == 6000


def merged(both):
    order, item = both
    order.update(item)
    order["items"].append(item["price"])
    return order


@pytest.mark.parametrize("on", ["workers", "loop"])
@pytest.mark.parametrize(
    "through", [lambda rdd: rdd, lambda rdd: rdd.repartition(1), lambda rdd: rdd.cache()]
)
async def test_each_row_of_a_join_or_product_has_its_own_objects(ctx, tmp_path, on, through):
    orders = ctx.parallelize([(1, {"items": []})], 1)
    items = ctx.parallelize([(1, {"price": price}) for price in (10, 20, 30)], 1)
    ways = [
        orders.join(items).values(),
        items.join(orders).map(lambda row: row[1][::-1]),
        orders.values().cartesian(items.values()),
    ]
    for number, rows in enumerate(ways):
        await (
            through(rows).map(merged, on=on).coalesce(1).save_as_json_lines(folder := tmp_path / str(number))
        )
        saved = map(json.loads, (folder / "part-00000.jsonl").read_text().splitlines())
        assert list(saved) == [{"items": [price], "price": price} for price in (10, 20, 30)]


async def test_each_draw_with_replacement_is_its_own_object(ctx):
    pairs = ctx.parallelize([("a", [])], 1)
    for rdd in (pairs.sample(True, 30, 1), pairs.sample_by_key(True, {"a": 30}, 1)):
        assert set(await rdd.values().map(lambda seen: seen.append(1) or len(seen)).collect()) == {1}
    assert len({id(seen) for _, seen in await pairs.take_sample(True, 5, 1)}) == 5


def tens(n):
    return n // 10


def in_tens(records):
    records = iter(records)
    for first in records:
        yield tens(first), itertools.chain([first], itertools.islice(records, 9))


GROUPERS = {
    "groupby": lambda records: itertools.groupby(records, tens),
    "wrapped": lambda records: ((key, (n for n in group)) for key, group in itertools.groupby(records, tens)),
    "islice": in_tens,
}


@pytest.mark.parametrize("group", GROUPERS.values(), ids=GROUPERS)
async def test_lazy_groups_keep_their_records(ctx, group):
    numbers = ctx.range(1000, num_slices=2)
    for groups in (
        numbers.map_partitions(group),
        numbers.map_partitions(group, on="threads"),
        numbers.glom().flat_map(group),
        numbers.glom().flat_map(group).repartition(2),
        numbers.glom().flat_map(group, on="threads"),
    ):
        assert await groups.map_values(lambda some: len(list(some))).values().collect() == [10] * 100


@pytest.mark.parametrize("hold", [lambda it: {0: it}, lambda it: [it], lambda it: ({0: it},)], ids=range(3))
async def test_a_lazy_group_may_be_inside_a_dict_or_a_list(ctx, hold):
    def size(held):
        return size(held[0]) if isinstance(held, dict | list | tuple) else len(list(held))

    groups = ctx.range(1000, num_slices=2).map_partitions(
        lambda records: (hold(group) for _, group in itertools.groupby(records, tens))
    )
    assert await groups.map(size).collect() == [10] * 100


@pytest.fixture(scope="module")
async def spilled():
    async with aiordd.Context(workers=1, memory="1MB") as small:
        yield small.range(60_000).map(lambda n: (0, {"n": n, "tags": []})).group_by_key(1).values()


def edit_in_passing(rows):
    for row in rows:
        row["tags"].append("seen")


def edit_afterwards(rows):
    for tags in [row["tags"] for row in rows]:
        tags.append("seen")


def edit_by_index(rows):
    for i in range(len(rows) // 2):
        rows[i]["tags"].append("seen")
        rows[~i]["tags"] = ["seen"]


@pytest.mark.parametrize("edit", [edit_in_passing, edit_afterwards, edit_by_index])
async def test_edits_to_a_spilled_group_are_kept(spilled, edit):
    def edited(rows):
        edit(rows)
        return isinstance(rows, list), sum(row["tags"] == ["seen"] for row in rows)

    assert await spilled.map(edited).collect() == [(False, 60_000)]


async def test_a_spilled_group_is_read_once_by_a_loop_over_its_indexes(spilled):
    def same_object_each_time(rows):
        return all(rows[i] is rows[i] and rows[i : i + 1][0]["n"] == i for i in range(len(rows)))

    assert await spilled.map(same_object_each_time).collect() == [True]
    with pytest.raises(AttributeError, match=r"spilled.*list\(group\)"):
        await spilled.foreach(lambda rows: rows.sort())


async def test_take_does_not_fail_on_a_record_that_it_does_not_need(ctx):
    async def same(n):
        return n

    inverses = ctx.range(-4, 40, num_slices=1).map(lambda n: 12 // n)
    for rdd in (inverses.zip_with_unique_id().keys(), inverses.map_partitions(iter), inverses.map(same)):
        assert await rdd.take(4) == [-3, -4, -6, -12]
    assert await ctx.range(-2, 6, num_slices=8).map(lambda n: 12 // max(-n, 0)).take(2) == [6, 12]

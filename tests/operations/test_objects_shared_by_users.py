"""An edit to an object that several records hold does not depend on which of them travelled together."""

import dataclasses
import operator

import pytest


@dataclasses.dataclass
class Order:
    visits: list


def visit(order):
    visits = order.visits if isinstance(order, Order) else order["inner"]["visits"]
    visits.append(1)
    return len(visits)


async def visit_later(order):
    return visit(order)


def exploded(ctx, make):
    return ctx.range(300, num_slices=2).map(make).flat_map(lambda order: [(n, order) for n in range(7)])


ROUTES = {
    "shuffle": lambda pairs: pairs.partition_by(2).values().map(visit),
    "groups": lambda pairs: pairs.group_by_key(1).values().flat_map(lambda some: list(map(visit, some))),
    "sort": lambda pairs: pairs.sort_by_key().values().map_partitions(lambda some: map(visit, some)),
    "cache": lambda pairs: pairs.cache().values().map(visit),
    "loop": lambda pairs: pairs.values().map(visit_later),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize(
    "make", [lambda _: {"inner": {"visits": []}}, lambda _: Order([])], ids=["dict", "class"]
)
async def test_each_record_gets_its_own(ctx, route, make):
    assert await route(exploded(ctx, make)).count_by_value() == {1: 2100}


async def test_a_collection_of_one_object_and_a_reducer_that_edits(ctx):
    pairs = ctx.parallelize([(n % 50, one) for one in [[0]] for n in range(5000)], 2)
    assert await pairs.reduce_by_key(operator.iadd).values().map(len).count_by_value() == {100: 50}


async def test_an_object_that_one_record_holds_twice_stays_one(ctx):
    twice = ctx.parallelize([(one, one) for one in ({"inner": {"visits": []}} for _ in range(9))])
    assert await twice.map(lambda both: visit(both[0]) + visit(both[1])).collect() == [3] * 9


async def test_a_large_object_is_not_copied_and_must_not_be_edited(ctx):
    table = {"inner": {"visits": []}, "names": list(range(50_000))}
    records = ctx.parallelize([table] * 20_000, 2)
    assert await records.map_partitions(lambda some: (len(it["names"]) for it in some)).sum() == 10**9
    with pytest.raises(ValueError, match="several records hold"):
        await records.map(visit).sum()

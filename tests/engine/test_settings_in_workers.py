"""Methods, sentinels, decimals and random generators behave in a worker as they would in the service."""

import asyncio
import decimal
import gc
import importlib
import random
import sys
import textwrap
from functools import partial
from random import random as draw

import numpy as np
import pytest

SOURCE = """
    import dataclasses, threading

    RATE, MISSING = 1, object()

    class Client:
        def __init__(self):
            self.lock, self.rate = threading.Lock(), 1

    client = Client()

    def rate():
        return RATE

    class Pricer:
        factor = 1

        def price(self, n):
            return n * RATE

        def through_helper(self, n):
            return n * rate()

        def scaled(self, n):
            return n * self.factor

        def by_client(self, n):
            return n * client.rate

        def constant(self, n):
            return n * 1

        def find(self, n, default=MISSING):
            return default

    @dataclasses.dataclass
    class Order:
        n: int

        @property
        def total(self):
            return self.n * RATE
"""


@pytest.fixture
def pricing(tmp_path, monkeypatch):
    name = f"pricing_{tmp_path.name[-12:]}_{random.getrandbits(32)}"
    (tmp_path / f"{name}.py").write_text(textwrap.dedent(SOURCE))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


async def test_methods_see_settings_made_at_start_up(pctx, pricing):
    pricer, one, name = pricing.Pricer(), pctx.parallelize([1, 1]), "RATE"

    for rate in (5, 6):
        pricing.RATE = pricing.Pricer.factor = pricing.client.rate = rate
        shared = pctx.broadcast(pricer)
        for rdd in (
            one.map(lambda n: pricer.price(n)),
            one.map(lambda n: pricer.through_helper(n)),
            one.map(pricer.scaled),
            one.map(lambda n: pricer.by_client(n)),
            one.map(lambda n, shared=shared: shared.value.price(n)),
            one.map(lambda _: getattr(pricing, name)),
            one.map(pricing.Order).repartition(2).map(lambda order: order.total),
        ):
            assert await rdd.collect() == [rate, rate]


@pytest.mark.parametrize("source", ["few", "many", "async step"])
async def test_a_class_that_only_records_bring_sees_the_settings(pctx, pricing, source):
    async def make_order(n):
        return pricing.Order(n)

    pricing.RATE = 5
    orders = {
        "few": lambda: pctx.parallelize([pricing.Order(1)] * 3),
        "many": lambda: pctx.parallelize([pricing.Order(1) for _ in range(9000)]),
        "async step": lambda: pctx.parallelize([1] * 9).map(make_order),
    }[source]()
    assert await orders.map(lambda order: order.total).distinct().collect() == [5]


async def test_a_new_class_is_noticed_as_an_old_one_dies(pctx, pricing):
    gc.collect()
    kinds = [type("Passing", (), {})]
    assert await pctx.parallelize([kinds[0]()]).count() == 1

    async def make_order(n):
        kinds.clear()
        gc.collect()
        return pricing.Order(n)

    pricing.RATE = 5
    assert await pctx.range(1, 2, num_slices=1).map(make_order).map(lambda order: order.total).collect() == [
        5
    ]


async def test_jobs_that_share_a_worker_keep_their_own_settings(pctx, pricing):
    pricer = pricing.Pricer()
    pricing.RATE = 5
    async with pctx.range(400_000).map(lambda _: pricer.price(1)).stream() as fives:
        seen = {await anext(fives)}
        pricing.RATE = 6
        sixes = asyncio.ensure_future(pctx.range(400_000).map(lambda _: pricer.price(1)).distinct().collect())
        seen.update([five async for five in fives])
    assert (seen, await sixes) == ({5}, [6])


async def test_a_reloaded_module_is_reloaded_in_the_workers(pctx, pricing):
    assert await pctx.parallelize([1, 1]).map(lambda n: pricing.Pricer().constant(n)).collect() == [1, 1]
    with open(pricing.__file__, "w") as file:
        file.write(textwrap.dedent(SOURCE).replace("n * 1", "n * 500"))
    importlib.reload(pricing)
    assert await pctx.parallelize([1, 1]).map(lambda n: pricing.Pricer().constant(n)).collect() == [500, 500]


class Absent:
    def __repr__(self):
        return "<absent>"


@pytest.mark.parametrize("missing", [object(), Absent()], ids=["object", "instance"])
@pytest.mark.parametrize(
    "between", [lambda rdd: rdd, lambda rdd: rdd.repartition(3), lambda rdd: rdd.map(lambda n: n, on="loop")]
)
async def test_a_sentinel_is_one_object_everywhere(ctx, missing, between):
    marked = between(ctx.range(6).map(lambda n: missing if n % 2 else n))
    assert sorted(await marked.filter(lambda n: n is not missing).collect()) == [0, 2, 4]
    assert sum(n is missing for n in await marked.collect()) == 3
    assert await ctx.parallelize([1, missing]).filter(lambda n: n is not missing).collect() == [1]


async def test_a_modules_sentinel_is_the_one_that_its_methods_give(pctx, pricing):
    found = pctx.range(4).map(pricing.Pricer().find).repartition(2)
    assert await found.filter(lambda value: value is not pricing.MISSING).collect() == []
    assert await found.first() is pricing.MISSING


@pytest.mark.parametrize("on", ["workers", "threads"])
async def test_decimals_are_rounded_as_the_caller_rounds_them(ctx, on):
    rounded = ctx.parallelize([decimal.Decimal("2.5")]).map(lambda n: n.quantize(1), on=on)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        assert await rounded.collect() == [3]
    assert await rounded.collect() == [2]


def drawing(kind):
    own, modern, legacy = random.Random(1), np.random.default_rng(1), np.random.RandomState(1)
    rand, system = np.random.rand, random.SystemRandom()
    return {
        "from random import random": lambda _: draw(),
        "from numpy.random import rand": lambda _: rand(),
        "SystemRandom": lambda _: system.random(),
        "Random": lambda _: own.random(),
        "default_rng": lambda _: modern.random(),
        "RandomState": lambda _: legacy.rand(),
        "a default": lambda _, rng=own: rng.random(),
        "a partial": partial(lambda rng, _: rng.random(), modern),
        "a method": partial(modern.uniform, high=1000),
    }[kind]


UNSEEDED = ["from random import random", "from numpy.random import rand", "SystemRandom"]
SEEDED = ["Random", "default_rng", "RandomState", "a default", "a partial", "a method"]


@pytest.mark.parametrize("kind", UNSEEDED + SEEDED)
async def test_each_partition_and_step_draws_its_own_numbers(ctx, kind):
    def drawn():
        step = drawing(kind)
        first = ctx.parallelize([(0, 0)] * 80, 8).map_values(step)
        return first.map(lambda pair: (pair[1], 0)).map_values(step).flat_map(list).collect()

    numbers = await drawn()
    assert len(set(numbers)) == 160
    assert (await drawn() == numbers) == (kind in SEEDED)


async def test_a_generator_inside_another_object_travels_as_it_is(ctx):
    model = {"rng": random.Random(1)}
    assert (
        await ctx.range(2).map(lambda _: model["rng"].random()).collect() == [random.Random(1).random()] * 2
    )

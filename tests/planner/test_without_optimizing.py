"""`Context(optimize=False)` turns off every optional rule, and gives the same answers."""

import random
from collections import Counter
from operator import add

import pipelines
import pytest


async def check_both(contexts, seed, **options):
    answers = []
    for ctx in contexts:
        rng = random.Random(seed)
        pipeline = pipelines.random_pipeline(ctx, rng, **options)
        records = await pipeline.rdd.collect()
        answers.append(records if pipeline.knows >= pipelines.ORDER else Counter(records))
    assert answers[0] == answers[1], f"seed {seed}: {pipeline}"
    assert "fused" not in await pipeline.rdd.explain()
    await pipelines.check_records(pipeline)
    return pipeline, rng


@pytest.mark.parametrize("batch", range(4))
async def test_small_pipelines(inline_ctx, plain_ctx, batch):
    for seed in range(20 * batch, 20 * batch + 20):
        await pipelines.check_action(*await check_both([inline_ctx, plain_ctx], seed))


@pytest.mark.parametrize("seed", range(10))
async def test_pipelines_long_enough_to_be_inlined(inline_ctx, plain_ctx, seed):
    await check_both([inline_ctx, plain_ctx], seed, steps=3, size=20_000)


WIDE = {
    "reduce_by_key": lambda pairs: pairs.map_values(str).reduce_by_key(add, 1),
    "group_by_key": lambda pairs: pairs.group_by_key(2),
    "distinct": lambda pairs: pairs.keys().distinct(1),
    "join": lambda pairs: pairs.join(pairs.filter(lambda pair: pair[1] % 3 == 0), 1),
    "sort_by_key": lambda pairs: pairs.sort_by_key(False, 2),
}


@pytest.mark.parametrize("operation", WIDE)
async def test_shuffles_large_enough_for_segments(inline_ctx, plain_ctx, operation):
    def build(ctx):
        return WIDE[operation](ctx.range(80_000, num_slices=2).key_by(lambda n: n * 7919 % 30_011))

    settle = list if operation == "sort_by_key" else sorted
    assert settle(await build(inline_ctx).collect()) == settle(await build(plain_ctx).collect())


async def test_nothing_is_fused_and_no_shuffle_is_skipped_or_packed(inline_ctx, plain_ctx):
    async def features(ctx):
        placed = ctx.range(10).key_by(str).map(tuple).partition_by(2)
        rdds = [placed.partition_by(2), placed.reduce_by_key(add, 2), placed.join(placed, 2)]
        rdds.append(ctx.range(3000, num_slices=200).key_by(str).group_by_key(250))
        return [(plan.count("Stage"), "fused" in plan) for plan in [await rdd.explain() for rdd in rdds]]

    assert await features(plain_ctx) == [(3, False), (3, False), (4, False), (2, False)]
    assert (await features(inline_ctx))[:3] == [(2, True)] * 3

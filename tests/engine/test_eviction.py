"""What a full cache drops, and what it keeps."""

import os

import pytest

import aiordd


@pytest.fixture(scope="module")
async def small():
    async with aiordd.Context(workers=1, memory="8MB", progress=False) as context:
        yield context


def large(ctx, level):
    """1.5 MB that differ each time they are computed. Two fit in the small context's cache."""
    return ctx.range(1, num_slices=1).map(lambda _: os.urandom(1_500_000)).persist(level)


async def mark(rdd):
    return await rdd.map(lambda data: data[:16]).first()


async def test_the_least_recently_used_partition_goes_first_and_is_computed_again(small):
    a, b, c = (large(small, "memory") for _ in range(3))
    first_a, first_b = await mark(a), await mark(b)
    assert await mark(a) == first_a
    first_c = await mark(c)
    assert (await mark(a), await mark(c)) == (first_a, first_c)
    assert await mark(b) != first_b


@pytest.mark.parametrize("level", ["memory_and_disk", "disk"])
async def test_what_may_go_to_disk_is_never_evicted(small, level):
    rdds = [large(small, level) for _ in range(4)]
    assert [await mark(rdd) for rdd in rdds] == [await mark(rdd) for rdd in rdds]


async def test_an_rdd_larger_than_the_cache_still_gives_its_answer(small):
    blocks = small.range(8, num_slices=8).map(lambda n: bytes([n]) * 1_000_000).cache()
    for _ in range(2):
        assert await blocks.map(lambda block: block[0]).collect() == list(range(8))

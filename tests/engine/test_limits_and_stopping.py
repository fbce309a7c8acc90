"""A Limit is a true bound and never a deadlock, and work that nobody reads stops quietly."""

import asyncio
import contextlib
import gc
import itertools
import os
import threading
from functools import partial

import pytest
from probes import note, notes, until

import aiordd

ROWS = 20_000


class Pool:
    def __init__(self):
        self.connections = asyncio.Semaphore(4)
        self.open = self.most_open = 0

    async def cursor(self, table):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            async with self.connections:
                for n in range(ROWS):
                    yield table, n
        finally:
            self.open -= 1

    async def write(self, rows):
        async with self.connections:
            await asyncio.sleep(0)
            return [len(rows)]


@pytest.mark.parametrize("ordered", [True, False])
async def test_cursors_under_a_limit_the_size_of_their_pool_finish(pctx, ordered):
    pool = Pool()
    rows = pctx.range(16).flat_map(pool.cursor, limit=aiordd.Limit(concurrency=4), ordered=ordered)
    expected = list(itertools.product(range(16), range(ROWS)))
    found = [row async for row in rows]
    assert (found if ordered else sorted(found)) == expected
    assert pool.most_open == 4


@pytest.mark.parametrize("source", ["flat_map", "from_generators", "map_partitions"])
@pytest.mark.parametrize("writer_is_limited", [True, False])
async def test_a_writer_on_the_pool_of_the_cursors_finishes(pctx, source, writer_is_limited):
    pool, limit = Pool(), aiordd.Limit(concurrency=4)

    async def cursors(tables):
        async for table in tables:
            async with contextlib.aclosing(pool.cursor(table)) as rows:
                async for row in rows:
                    yield row

    rows = {
        "flat_map": pctx.range(8).flat_map(pool.cursor, limit=limit),
        "from_generators": pctx.from_generators([partial(pool.cursor, table) for table in range(8)]),
        "map_partitions": pctx.range(8, num_slices=8).map_partitions(cursors, concurrency=8),
    }[source]
    written = rows.map_batches(pool.write, 100, limit=limit if writer_is_limited else None)
    assert await written.sum() == 8 * ROWS


async def test_a_paused_reader_holds_back_its_source_but_no_other_job(pctx):
    pool, limit, made = Pool(), aiordd.Limit(concurrency=1), itertools.count()

    async def endless():
        while True:
            yield next(made)

    async with (
        pctx.from_generators([endless]).stream() as feed,
        pctx.range(1).flat_map(pool.cursor, limit=limit).stream() as paused,
    ):
        await anext(feed), await anext(paused)
        assert await pctx.range(1).flat_map(pool.cursor, limit=limit).count() == ROWS
        assert next(made) < 100
        assert [n async for _, n in paused] == list(range(1, ROWS))


@pytest.mark.parametrize("stopped_by", ["cancelling", "timeout"])
async def test_a_thread_that_runs_on_still_counts_against_its_limit(pctx, stopped_by):
    limit, release, started = aiordd.Limit(concurrency=2), threading.Event(), []

    def blocking(n):
        started.append(n)
        release.wait(20)

    options = {"timeout": 0.01, "retries": 3} if stopped_by == "timeout" else {}
    for _ in range(4):
        job = asyncio.ensure_future(pctx.range(8).foreach(blocking, on="threads", limit=limit, **options))
        await until(lambda: len(started) >= 2)
        await asyncio.sleep(0.15)
        job.cancel()
        await asyncio.wait([job])
    at_once = len(started)
    release.set()
    assert at_once == 2
    assert await pctx.range(8).map(abs, on="threads", limit=limit).count() == 8


def endless_feeds(ctx, count):
    async def feed(name):
        while True:
            await asyncio.sleep(0.001)
            yield name

    return ctx.union([ctx.from_generators([partial(feed, name)]) for name in range(count)])


async def test_every_endless_source_of_a_union_is_read(pctx):
    seen = set()

    async def see(name):
        seen.add(name)

    async with (
        asyncio.timeout(20),
        (endless_feeds(pctx, 3) + pctx.range(3, 9, num_slices=6)).map(int).stream(ordered=False) as names,
    ):
        async for name in names:
            seen.add(name)
            if len(seen) == 9:
                break
    job = asyncio.ensure_future(endless_feeds(pctx, 30).foreach(see))
    await until(lambda: len(seen) == 30)
    job.cancel()
    await asyncio.wait([job])


@pytest.mark.parametrize("between", [lambda rdd: rdd, lambda rdd: rdd.map(int)])
async def test_a_timeout_lets_a_source_clean_up_and_logs_nothing(pctx, caplog, between):
    cleaned = []

    async def rows():
        try:
            for n in itertools.count():
                await asyncio.sleep(0)
                yield n
        finally:
            await asyncio.sleep(0.02)
            cleaned.append(True)

    async def same(n):
        return n

    for _ in range(5):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await between(pctx.from_generators([rows])).map(same).sum()
    assert (caplog.messages, cleaned) == ([], [True] * 5)


async def test_a_resource_is_closed_once_it_is_dropped(pctx, tmp_path):
    @contextlib.contextmanager
    def connect():
        note(tmp_path / "opened", os.getpid())
        yield
        note(tmp_path / "closed", os.getpid())

    async def use(connection):
        await pctx.range(2).map(lambda _: connection.value).map(lambda _: connection.value, on="loop").count()

    await use(aiordd.resource(connect))
    gc.collect()
    assert str(os.getpid()) in notes(tmp_path / "opened")
    await until(lambda: sorted(notes(tmp_path / "closed")) == sorted(notes(tmp_path / "opened")))

"""Async steps, and what a service's loop feels while jobs run."""

import asyncio
import csv
import io
import os
import shutil
import time
import zlib
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.engines import AIORDD, DASK, DASK_CLUSTER, PYSPARK, start_nothing
from benchmarks.model import Count, Engine, Scratch, Suite, Workload
from benchmarks.probe import note, timed
from benchmarks.suites import core
from benchmarks.suites.latency import tiny_dask, tiny_rdd

CONCURRENCY = 200
FINE_TICK = 0.001
# Ends the work of a peer that cannot cancel it.
SPIN_SECONDS = 4


def fingerprint(records):
    return len(records), hash(tuple(records))


def async_map(name, about, calls, delay):
    async def call(number):
        await asyncio.sleep(delay)
        return number

    def rdd(ctx, count):
        return ctx.range(count).map(call, concurrency=CONCURRENCY).collect()

    async def streamable(count):
        from streamable import stream

        return [result async for result in stream(range(count)).map(call, concurrency=CONCURRENCY)]

    async def pool(count):
        results = [None] * count
        pending = enumerate(range(count))

        async def work():
            for index, number in pending:
                results[index] = await call(number)

        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
        return results

    jobs = {"rdd": rdd, "streamable": streamable, "pool": pool}
    return Workload(name, [Count(calls)], jobs, about, answer=fingerprint, without={"pyspark": "none"})


async def look_up(number):
    await asyncio.sleep(0)
    return {"id": number, "name": f"customer {number}", "score": number / 7}


def with_memo(ctx, path, numbers):
    import aiordd

    return ctx.parallelize(numbers).map(look_up, memo=aiordd.Memo(path, "look-up"))


@dataclass(frozen=True)
class StoredMemo:
    """A copy of a memo that has the results of that many negative numbers."""

    keys: Count

    def prepare(self, setting):
        count = self.keys.prepare(setting)
        if not (original := setting.cache / f"memo-{count}.db").exists():
            asyncio.run(self._fill(unfinished := original.with_suffix(".unfinished"), count))
            unfinished.rename(original)
        copy = shutil.copy(original, setting.scratch)
        os.sync()
        return copy

    async def _fill(self, path, count):
        import aiordd

        async with aiordd.Context(executor="inline", progress=False) as ctx:
            await with_memo(ctx, path, range(-count, 0)).count()


def memo(name, about, file, hits):
    async def rdd(ctx, path, count):
        numbers = range(-count, 0) if hits else range(count)
        if hits and not os.path.exists(path):
            await with_memo(ctx, path, numbers).count()
        started = time.perf_counter()
        with timed():
            await with_memo(ctx, path, numbers).count()
        note("a second", count / (time.perf_counter() - started))
        assert ctx.jobs[-1].metrics.memo_hits == hits * count
        return count

    inputs = [file, Count(50_000)]
    return Workload(name, inputs, {"rdd": rdd}, about, tick=FINE_TICK, without={"pyspark": "none"})


def sale(number):
    return {
        "id": number,
        "customer": f"customer {number % 1000}",
        "city": "Oslo, Norway" if number % 10 == 0 else "Bergen",
        "quantity": number % 7,
        "price": number % 9973 / 100,
    }


async def received(response):
    """Calls the response as a server would, without a socket."""
    chunks = []

    async def send(message):
        chunks.append(message.get("body", b""))

    await response({"type": "http", "asgi": {"spec_version": "2.4"}}, asyncio.Event().wait, send)
    return chunks


def csv_rdd(ctx, count):
    from aiordd.fastapi import CSVResponse

    return received(CSVResponse(ctx.range(count).map(sale)))


def csv_by_hand(rows_in_a_chunk, count):
    from starlette.responses import StreamingResponse

    async def chunks():
        writer = csv.DictWriter(text := io.StringIO(), list(sale(0)), lineterminator="\n")
        writer.writeheader()
        for start in range(0, count, rows_in_a_chunk):
            writer.writerows(map(sale, range(start, min(start + rows_in_a_chunk, count))))
            yield text.getvalue()
            text.seek(0)
            text.truncate()

    return received(StreamingResponse(chunks()))


def csv_download(name, rows_in_a_chunk):
    return Workload(
        name,
        [Count(500_000)],
        {"rdd": csv_rdd, "by_hand": partial(csv_by_hand, rows_in_a_chunk)},
        f"500,000 rows as a response; by hand, {rows_in_a_chunk:,} in a chunk",
        answer=lambda chunks: zlib.crc32(b"".join(chunks).decode("utf-8-sig").encode()),
        without={"pyspark": "none"},
    )


def to_pair(number):
    return f"key{number}", number


COLLECT = Workload(
    "collect",
    [Count(1_000_000)],
    about="1M pairs",
    limit=10,
    answer=lambda pairs: (pairs[0], pairs[-1], fingerprint([pair[1] for pair in pairs])),
    tick=FINE_TICK,
    jobs={
        "rdd": lambda ctx, count: ctx.range(count).map(to_pair).collect(),
        "dask": lambda bags, count: bags.range(count).map(to_pair).compute(),
    },
)

SHUFFLE_LAG = replace(
    core.JOIN,
    name="shuffle_lag",
    about="the loop's p99 lag in a join",
    compare="lag p99 ms",
    tick=FINE_TICK,
    repeats=1,
    without={"dask-cluster": "not run"},
)


def short_call(folder, until, partition):
    """Use a core for 0.1 ms, and leave a sign of life now and then."""
    started = time.time()
    if started < until:
        while time.time() < started + 0.0001:
            pass
        if int(started * 10_000) % 10 == 0:
            Path(folder, str(partition)).touch()


def short_calls_rdd(ctx, call):
    cores = ctx.default_parallelism
    calls = SPIN_SECONDS * 10_000
    return ctx.range(cores * calls).map(lambda number: call(number // calls)).count(), cores


def short_calls_dask(bags, call):
    calls = SPIN_SECONDS * 10_000
    work = bags.range(bags.workers * calls).map(lambda number: call(number // calls))
    return bags.result(work.count()), bags.workers


def spin(call, until, partition):
    while time.time() < until:
        call(partition)


def spinning_rdd(ctx, call):
    cores = ctx.default_parallelism
    return ctx.range(cores).map(partial(spin, call, time.time() + SPIN_SECONDS)).count(), cores


def spinning_dask(bags, call):
    work = bags.range(bags.workers).map(partial(spin, call, time.time() + SPIN_SECONDS))
    return bags.result(work.count()), bags.workers


def last_sign_of_life(folder):
    return max(path.stat().st_mtime for path in Path(folder).iterdir())


@asynccontextmanager
async def every_core_busy(engine, start_work, folder):
    """Yield the task of a job once it runs on all cores. On leaving, cancel it and wait for quiet."""
    Path(folder).mkdir()
    work, cores = start_work(engine, partial(short_call, folder, time.time() + SPIN_SECONDS))
    task = asyncio.ensure_future(work)
    while len(list(Path(folder).iterdir())) < cores:
        if task.done():
            task.result()
            raise RuntimeError("the job ended before it had filled every core")
        await asyncio.sleep(0.01)
    yield task
    await cancel(task)
    while time.time() - last_sign_of_life(folder) < 0.2:
        await asyncio.sleep(0.05)


async def cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def beside_batch(start_work, tiny_job):
    async def run(engine, folder):
        async with every_core_busy(engine, start_work, folder):
            # The margin keeps every sample inside the batch job's run.
            enough = time.time() + SPIN_SECONDS / 8
            while time.time() < enough:
                with timed():
                    answer = await tiny_job(engine)
                await asyncio.sleep(0.01)
        return answer

    return run


def after_cancel(start_work, tiny_job):
    async def run(engine, folder):
        async with every_core_busy(engine, start_work, folder) as task:
            cancelled = time.time()
            with timed():
                await cancel(task)
                answer = await tiny_job(engine)
        note("spun on for ms", max(0, last_sign_of_life(folder) - cancelled) * 1000)
        return answer

    return run


BESIDE_BATCH = Workload(
    "beside_batch",
    [Scratch()],
    about=f"a tiny job while {SPIN_SECONDS} s of short calls fill every core",
    jobs={"rdd": beside_batch(short_calls_rdd, tiny_rdd), "dask": beside_batch(short_calls_dask, tiny_dask)},
    repeats=1,
)

CANCEL = Workload(
    "cancel",
    [Scratch()],
    about=f"from cancelling a {SPIN_SECONDS} s spin to the end of the next job",
    jobs={"rdd": after_cancel(spinning_rdd, tiny_rdd), "dask": after_cancel(spinning_dask, tiny_dask)},
    repeats=1,
)

SUITE = Suite(
    "Inside a service. PySpark and Dask run in a thread. All but Dask's pool are told of a cancellation.",
    [
        async_map("map_overhead", "200,000 ordered calls of sleep(0), 200 at a time", 200_000, 0),
        async_map("map_20ms", "20,000 calls of 20 ms, 200 at a time", 20_000, 0.02),
        memo("memo_new", "50,000 new results, 16 calls at a time", Scratch(), hits=False),
        memo("memo_hits", "50,000 hits", Scratch(), hits=True),
        memo("memo_new_1m", "the same with 1M keys stored", StoredMemo(Count(1_000_000)), hits=False),
        memo("memo_hits_1m", "the same with 1M keys stored", StoredMemo(Count(1_000_000)), hits=True),
        csv_download("csv_by_row", 1),
        csv_download("csv_by_chunk", 1000),
        COLLECT,
        SHUFFLE_LAG,
        BESIDE_BATCH,
        CANCEL,
    ],
    subject=AIORDD,
    peers=[PYSPARK, DASK, DASK_CLUSTER, Engine("streamable", "streamable", start_nothing)],
    references=[Engine("pool", "pool", start_nothing), Engine("by-hand", "by_hand", start_nothing)],
    repeats=2,
)

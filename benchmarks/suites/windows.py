"""Live feeds: how many events they count, how soon a window is handed over, and whether they grow."""

import asyncio
import itertools
import json
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial
from operator import add

from benchmarks import bytewax_counts
from benchmarks.engines import AIORDD, start_nothing
from benchmarks.model import Count, Engine, Suite, Workload
from benchmarks.probe import note, timed
from benchmarks.suites.bounded import footprint

SOURCES = 2
SIZE, LATENESS = timedelta(seconds=60), timedelta(seconds=5)
START = datetime(2027, 1, 1, tzinfo=UTC)


def events(count, per_window, source):
    """Each page is in one source, since Bytewax keeps a watermark for each key."""
    return [
        {"at": (START + SIZE * n / per_window).isoformat(), "page": f"/pages/{n % 100}", "user": n % 9973}
        for n in range(source, count, SOURCES)
    ]


def lines(*arguments):
    return [json.dumps(event) for event in events(*arguments)]


def time_of(event):
    return datetime.fromisoformat(event["at"])


def page_of(event):
    return event["page"]


async def one_by_one(records):
    for record in records:
        yield record


def count_pages(window):
    return window.records.map(lambda event: (page_of(event), 1)).reduce_by_key(add).collect()


def counting(name, about, make, parse, per_window):
    def sources(count):
        return [partial(make, count, per_window, source) for source in range(SOURCES)]

    async def with_rdd(ctx, count):
        feed = ctx.from_generators([partial(one_by_one, source()) for source in sources(count)])
        counts = {}
        with timed():
            parsed = feed.map(parse) if parse else feed
            async with parsed.windows(SIZE, time=time_of, lateness=LATENESS) as windows:
                async for window in windows:
                    counts |= {(window.start, page): n for page, n in await count_pages(window)}
        return counts

    def with_bytewax(run, count):
        return run(sources(count), parse, time_of, page_of, SIZE, LATENESS)

    async def by_hand(count):
        counts, made = Counter(), [source() for source in sources(count)]
        with timed():
            for records in made:
                async for record in one_by_one(records):
                    event = parse(record) if parse else record
                    counts[(time_of(event) - START) // SIZE, page_of(event)] += 1
        return {(START + window * SIZE, page): n for (window, page), n in counts.items()}

    jobs = {"rdd": with_rdd, "bytewax": with_bytewax, "loop": by_hand}
    return Workload(name, [Count(500_000)], jobs, about)


def handing_over(name, about, by_arrival):
    """A window of arrivals closes at its end, and any other when the source gives a record past that."""
    size, per_millisecond = 0.1, 50

    async def run(ctx, count):
        passed, delays = {}, []

        async def ticks():
            while True:
                now = time.time()
                passed.setdefault(int(now * 10), now)
                for n in range(per_millisecond):
                    yield {"at": now, "page": f"/pages/{n}"}
                await asyncio.sleep(0.001)

        feed = ctx.from_generators([ticks]).filter(page_of)
        async with feed.windows(size, time=None if by_arrival else lambda event: event["at"]) as windows:
            while len(delays) < count:
                window = await anext(windows)
                closed = window.end if by_arrival else passed.get(round(window.end * 10), window.end)
                delays.append((time.time() - closed) * 1000)
                await count_pages(window)
        note("median delay ms", sorted(delays)[count // 2])
        note("longest delay ms", max(delays))
        return count

    return Workload(
        name, [Count(100, grows=False)], {"rdd": run}, about, compare="longest delay ms", repeats=1
    )


async def soak(ctx, count):
    async def endless():
        for n in itertools.count():
            yield {"at": n, "page": f"/pages/{n % 10}"}

    total = 0
    async with ctx.from_generators([endless]).filter(page_of).windows(100, time=lambda e: e["at"]) as windows:
        for when, tenths in (("early", 1), ("halfway", 4), ("final", 5)):
            for _ in range(count * tenths // 10):
                total += sum(n for _, n in await count_pages(await anext(windows)))
            for figure, value in (await footprint()).items():
                note(f"{when} {figure}", value)
    assert total == 100 * count
    return total


SUITE = Suite(
    "Windows over sources on the loop. Counts are those of the usual size.",
    [
        counting("json_counts", "500k JSON lines by page, 10,000 to a window", lines, json.loads, 10_000),
        counting("dict_counts", "the same, already parsed", events, None, 10_000),
        counting("small_windows", "the same, 500 to a window", events, None, 500),
        handing_over("arrival_delay", "from closing to the reader, 100 windows by arrival", True),
        handing_over("event_delay", "the same, by the events' times", False),
        Workload("many_windows", [Count(10_000)], {"rdd": soak}, "10,000 windows", fresh=True, repeats=1),
    ],
    subject=AIORDD,
    peers=[
        Engine("bytewax", "bytewax", bytewax_counts.start_alone, blocking=True),
        Engine("bytewax-cluster", "bytewax", bytewax_counts.start_cluster, blocking=True),
    ],
    references=[Engine("loop", "loop", start_nothing)],
    limit=120,
)

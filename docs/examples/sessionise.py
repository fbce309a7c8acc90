"""Cuts each user's events into visits: python sessionise.py LOG_FILE

The log is JSON lines such as {"user": "ann", "time": "2027-01-04T09:00:00Z"}, in any order.
"""

import asyncio
import sys
from datetime import datetime, timedelta

import aiordd

IDLE = timedelta(minutes=30)


def visits(events):
    """Turns events, sorted by user and time, into (user, start, end, count). It holds one visit at a time."""
    visit = None
    for (user, time), _ in events:
        if visit and user == visit[0] and time - visit[2] <= IDLE:
            visit = (user, visit[1], time, visit[3] + 1)
            continue
        if visit:
            yield visit
        visit = (user, time, time, 1)
    if visit:
        yield visit


async def main(path):
    async with aiordd.Context() as ctx:
        events = ctx.json_lines(path).map(lambda e: ((e["user"], datetime.fromisoformat(e["time"])), None))
        # Placed by user but sorted by user and time, so that the shuffle does the sorting.
        ordered = events.repartition_and_sort_within_partitions(partition_func=lambda key: hash(key[0]))
        async for user, start, end, count in ordered.map_partitions(visits):
            print(user, start.isoformat(), end - start, count)


asyncio.run(main(*sys.argv[1:]))

"""Finds K centres among points, given one to a line as numbers: python kmeans.py POINTS_FILE K"""

import asyncio
import math
import sys
from operator import add

import aiordd

MOST_ROUNDS = 100


def nearest(point, centres):
    return min(centres, key=lambda centre: math.dist(point, centre))


def pool(a, b):
    return tuple(map(add, a[0], b[0])), a[1] + b[1]


async def first_centres(points, k):
    """Starts each centre as far from the others as it can be."""
    centres = [await points.first()]
    for _ in range(k - 1):
        centres.append(await points.max(lambda point: math.dist(point, nearest(point, centres))))
    return centres


async def moved(points, centres):
    assigned = points.map(lambda point: (nearest(point, centres), (point, 1)))
    totals = await assigned.reduce_by_key_locally(pool)
    return sorted(tuple(x / count for x in total) for total, count in totals.values())


async def main(path, k):
    async with aiordd.Context() as ctx:
        # Every round reads the points, so they are parsed once and cached.
        points = ctx.text_file(path).map(lambda line: tuple(map(float, line.split()))).filter(bool).cache()
        centres = await first_centres(points, int(k))
        for _ in range(MOST_ROUNDS):
            previous, centres = centres, await moved(points, centres)
            if centres == previous:
                break
    for centre in centres:
        print(*(f"{x:.3f}" for x in centre))


asyncio.run(main(*sys.argv[1:]))

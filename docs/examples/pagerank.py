"""Ranks pages from lines of "source target": python pagerank.py LINKS_FILE"""

import asyncio
import sys
from operator import add

import aiordd

DAMPING = 0.85
TOLERANCE = 1e-6


def shares(row):
    _, (targets, rank) = row
    return [(target, rank / len(targets)) for target in targets]


async def step(links, ranks, pages):
    joined = links.join(ranks)
    # A page with no links gives its rank to every page.
    stranded = await joined.values().filter(lambda row: not row[0]).values().sum()
    base = (1 - DAMPING + DAMPING * stranded) / pages
    received = joined.flat_map(shares).reduce_by_key(add, links.partitioner)
    return links.left_outer_join(received).map_values(lambda row: base + DAMPING * (row[1] or 0)).cache()


async def pagerank(edges):
    # The ranks keep the links' partitioner, so none of the joins shuffles.
    targets = edges.map(lambda edge: (edge[1], None))
    links = edges.cogroup(targets).map_values(lambda sides: sorted(set(sides[0]))).cache()
    pages = await links.count()
    ranks = links.map_values(lambda _: 1 / pages)
    change = pages
    while change > TOLERANCE:
        previous, ranks = ranks, await step(links, ranks, pages)
        change = await ranks.join(previous).values().map(lambda both: abs(both[0] - both[1])).sum()
        previous.unpersist()
    return ranks


async def main(path):
    async with aiordd.Context() as ctx:
        ranks = await pagerank(ctx.text_file(path).map(str.split).filter(bool))
        for page, rank in await ranks.take_ordered(10, key=lambda row: (-row[1], row[0])):
            print(f"{rank:.4f} {page}")


asyncio.run(main(*sys.argv[1:]))

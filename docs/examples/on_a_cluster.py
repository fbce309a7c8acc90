"""Prints the commonest words of some text files: python on_a_cluster.py HOST:PORT PATH_OR_URL"""

import asyncio
import sys
from operator import add

import aiordd


async def main(address, path):
    async with aiordd.Context(executor=aiordd.RayExecutor(address)) as ctx:
        counts = ctx.text_file(path).flat_map(str.split).map(lambda word: (word, 1)).reduce_by_key(add)
        for word, count in await counts.top(10, key=lambda pair: pair[1]):
            print(count, word)


asyncio.run(main(*sys.argv[1:]))

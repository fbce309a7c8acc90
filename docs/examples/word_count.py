"""Counts the words of the given files, folders or globs; by default, of Python's own standard library."""

import asyncio
import sys
import sysconfig
import time
from operator import add

import aiordd


async def main(paths):
    async with aiordd.Context() as ctx:
        began = time.perf_counter()
        counts = (
            ctx.text_file(paths)
            .flat_map(lambda line: line.lower().split())
            .map(lambda word: (word, 1))
            .reduce_by_key(add)
        )
        for word, count in await counts.top(10, key=lambda pair: pair[1]):
            print(f"{count:>10,}  {word}")
        total, seconds = await counts.values().sum(), time.perf_counter() - began
        print(f"{total:,} words in {seconds:.2f} s on {ctx.default_parallelism} worker processes")


try:
    asyncio.run(main(sys.argv[1:] or f"{sysconfig.get_path('stdlib')}/*.py"))
except (OSError, ValueError) as error:
    sys.exit(str(error))

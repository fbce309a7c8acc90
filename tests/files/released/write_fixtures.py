"""Wrote the folders beside it, run with aiordd at commit bdc5bac. They must never be written again."""

import asyncio
import dataclasses
from operator import add

import aiordd


@dataclasses.dataclass(frozen=True, repr=False)
class Point:
    x: int
    y: int


async def main():
    async with aiordd.Context(workers=2, seed=1) as ctx:
        pairs = ctx.range(12, num_slices=3).map(lambda n: (f"key {n % 4}", n))
        await pairs.reduce_by_key(add, 3).checkpoint("checkpoint_v1")
        await ctx.range(4, num_slices=2).map(lambda n: Point(n, -n)).checkpoint("checkpoint_v1_classes")
        rows = ctx.range(4, num_slices=2).map(lambda n: {"id": n, "name": f"é{n}"})
        await rows.map(lambda row: row["name"]).save_as_text_file("text", "gzip")
        await rows.save_as_json_lines("json_lines")
        await rows.save_as_msgpack_file("msgpack")
        await rows.save_as_parquet_file("parquet")
        await rows.save_as_pickle_file("pickle")
        await ctx.range(4, num_slices=2).map(lambda n: Point(n, -n)).save_as_pickle_file("pickle_classes")
        await rows.map(lambda row: (row["name"], row["id"])).save_as_sequence_file("sequence", "deflate")


asyncio.run(main())

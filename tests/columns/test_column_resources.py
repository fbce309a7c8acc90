"""Jobs on columns keep the promises about memory, faults and imports."""

import gc
import operator
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from engine.probes import until

import aiordd

COUNT = 2_200_000


def keyed(ctx, keys):
    return ctx.range(COUNT, num_slices=3).map(lambda n: (n * 7919 % keys, n))


async def test_a_group_that_does_not_fit_as_an_array_is_spilled_as_rows():
    async with aiordd.Context(workers=2, memory="32MB", progress=False) as ctx:
        hot = keyed(ctx, 10**6).map(lambda pair: (pair[0] if pair[1] % 4 == 0 else 0, pair[1]))
        assert await hot.group_by_key().map(lambda group: sum(group[1])).sum() == sum(range(COUNT))
        assert sum(stage.metrics.bytes_spilled for stage in ctx.jobs[0].stages)


async def test_rare_keys_that_skip_the_map_side_are_merged_in_order(pctx):
    keys = COUNT // 2
    last = keyed(pctx, keys).reduce_by_key(lambda a, b: b, 8)
    assert await last.values().sum() == sum(range(keys, COUNT))


async def test_a_row_that_needs_python_does_not_overtake_the_others(pctx):
    odd = pctx.range(COUNT, num_slices=1).map(lambda n: (n % 3, n if n != 1_000_000 else 2**70))
    assert await odd.reduce_by_key(lambda a, b: b).collect_as_map() == {
        n % 3: n for n in range(COUNT - 3, COUNT)
    }
    assert await odd.reduce_by_key(operator.add).values().sum() == sum(range(COUNT)) - 1_000_000 + 2**70
    assert await odd.group_by_key().map(lambda group: group[1].index(max(group[1]))).min() == 333_333


@pytest.mark.parametrize("step", ["sort_by_key", "group_by_key", "cache"])
async def test_blocks_that_are_made_again_are_the_same(tmp_path, step):
    """Or else a stream that has begun would fail."""
    async with aiordd.Context(workers=2, scratch_dir=tmp_path, progress=False) as ctx:
        mixed = keyed(ctx, 1000).map(lambda pair: (f"k{pair[0]}", pair[1] if pair[1] != 900_000 else 0.5))
        rdd = getattr(mixed, step)().filter(
            lambda pair: pair[0] in ("k0", "k1", "k998", "k7") or pair[0] < "k2"
        )
        expected, found = await rdd.count(), 0
        async for _ in rdd.stream():
            for block in [path for path in tmp_path.rglob("*") if path.is_file()] if not found else ():
                if block.stat().st_size > 10_000:
                    block.unlink()
            found += 1
        assert found == expected


@pytest.mark.parametrize(
    "grow",
    [
        lambda rows: rows.map(lambda row: row["text"][:1] * 100_000),
        lambda rows: rows.flat_map(lambda row: [row["text"] for _ in row["text"].split()]),
    ],
)
async def test_a_step_that_makes_large_values_does_not_make_a_column_of_them(grow):
    async with aiordd.Context(workers=1, progress=False) as ctx:
        rows = ctx.from_arrow(pa.table({"text": ["a " * 20_000] + ["b"] * 8000}), 1)
        assert await grow(rows).map(len).sum() > 800_000_000
        # Not `ru_maxrss`, which a worker inherits from this process.
        status = await ctx.range(1).map(lambda _: Path("/proc/self/status").read_text()).first()
        assert int(status.partition("VmHWM:")[2].split()[0]) < 500_000


IMPORTS = """
import asyncio, operator, sys, aiordd

def loaded(_):
    return [name for name in ("pyarrow", "pandas") if name in sys.modules]

async def main():
    async with aiordd.Context(workers=1, progress=False) as ctx:
        await ctx.range(100_000).map(lambda n: (n % 7, n)).reduce_by_key(operator.add).collect()
        await ctx.range(2_200_000).map(lambda n: n + 1).take(1)
        print(await ctx.range(1).map(loaded).first())
        pairs = ctx.range(2_200_000).map(lambda n: (f"k{n % 7:03}", n / 2))
        await pairs.reduce_by_key(max).sort_by_key().collect()
        print(await ctx.range(1).map(loaded).first(), loaded(0))

asyncio.run(main())
"""


def test_only_a_worker_with_a_large_job_imports_pyarrow_and_none_imports_pandas(tmp_path):
    (script := tmp_path / "job.py").write_text(IMPORTS)
    assert subprocess.check_output([sys.executable, script], text=True) == "[]\n['pyarrow'] []\n"


async def test_long_text_that_repeats_is_decoded_a_little_at_a_time(tmp_path):
    texts = pa.array([letter * 3000 for letter in "abcde"]).take([n % 5 for n in range(131_072)])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    del texts

    def held(batch):
        return [pa.default_memory_pool().max_memory()]

    async with aiordd.Context(workers=1, progress=False) as ctx:
        rows = ctx.parquet_file(tmp_path)
        assert await rows.map(lambda row: len(row["text"] + row["text"])).sum() == 131_072 * 6000
        assert await ctx.range(1).flat_map(held).first() < 100 * 2**20


async def test_blocks_go_with_their_rdd_without_the_garbage_collector(tmp_path):
    def large_files():
        return [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 1000]

    async with aiordd.Context(workers=2, scratch_dir=tmp_path, progress=False) as ctx:
        gc.disable()
        try:
            rdd = (
                keyed(ctx, 1000)
                .join(ctx.parallelize([(n, n) for n in range(999)]))
                .values()
                .reduce_by_key(max)
            )
            assert await rdd.count() > 2_000_000 and large_files()
            del rdd
            await until(lambda: not large_files())
        finally:
            gc.enable()


async def test_whole_numbers_that_skip_the_map_side_do_not_overtake_floats(pctx):
    keys = 2**18
    pairs = pctx.range(COUNT, num_slices=1).map(lambda n: (n % keys, 1e16 if keys <= n < keys + 2**16 else 1))
    # Each 1 that is added after the float is lost in its rounding.
    assert await pairs.reduce_by_key(operator.add, 8).values().max() == 1e16

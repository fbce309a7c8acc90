"""Data larger than memory, a long life, and the cost of doing nothing."""

import asyncio
import gc
import os
import tempfile
from collections import Counter
from functools import partial
from operator import add
from pathlib import Path

import psutil

from benchmarks import data
from benchmarks.engines import AIORDD, DASK, DASK_CLUSTER, PYSPARK
from benchmarks.memory import family, resident_mib
from benchmarks.model import Count, Scratch, Suite, Workload
from benchmarks.probe import note, timed
from benchmarks.suites.common import key_span, whole_span
from benchmarks.suites.latency import last_digit, tiny_dask, tiny_rdd

SOAK_CLIENTS = 8


def parse_wide(line):
    key, payload = line.split(",")
    return key, payload


def weigh_payloads(pair):
    return len(pair[1]) * sum(ord(payload[0]) for payload in pair[1])


def spilling(name, job, **more):
    def rdd(ctx, left, right):
        return job(ctx.text_file(left).map(parse_wide), ctx.text_file(right).map(parse_wide))

    inputs = [data.left_gigabyte, data.right_gigabyte]
    about = "2 GB in rows of 1 kB, with 128 MB a worker"
    return Workload(name, inputs, {"rdd": rdd}, about, fresh=True, options={"memory": "128MB"}, **more)


def id_sum(batch):
    return [sum(batch["id"].to_pylist())]


def with_shard(count, batch):
    import pyarrow

    return batch.append_column("shard", pyarrow.array(batch["id"].to_numpy() % count))


async def checked_save(ctx, rows, source, path, keys=None):
    """The number of folders written. No peer runs these, so the rows are compared with the source's."""
    with timed():
        await rows.save_as_parquet_file(path, partition_by=keys)
    saved, given = [
        await ctx.parquet_file(each, columns=["id"]).map_batches(id_sum, 65_536, format="arrow").sum()
        for each in (path, source)
    ]
    if saved != given:
        raise AssertionError(f"the saved ids add up to {saved}, and the source's to {given}")
    return sum(entry.is_dir() for entry in Path(path).iterdir())


def copy_table(ctx, source, path):
    rows = ctx.parquet_file(source).map_batches(partial(with_shard, 10), 10_000, format="arrow")
    return checked_save(ctx, rows, source, path)


def partition_table(ctx, source, path):
    return checked_save(ctx, ctx.parquet_file(source), source, path, ["country"])


async def save_many_folders(ctx, source, count, path):
    rows = ctx.parquet_file(source).map_batches(partial(with_shard, count), 10_000, format="arrow")
    if (folders := await checked_save(ctx, rows, source, path, ["shard"])) != count:
        raise AssertionError(f"{folders} folders were written, not {count}")
    return folders


def table_save(name, job, inputs, about):
    return Workload(
        name,
        [*inputs, Scratch()],
        {"rdd": job},
        f"{about}, with 128 MB a worker",
        compare="largest worker MiB",
        fresh=True,
        options={"memory": "128MB"},
        without={"pyspark": "not run"},
        limit=300,
    )


async def footprint():
    """What the process tree holds once garbage has had time to go."""
    gc.collect()
    await asyncio.sleep(0.5)
    members = family(psutil.Process())
    return {
        "MiB": sum(map(resident_mib, members)),
        "descriptors": sum(process.num_fds() for process in members),
        "scratch files": sum(len(files) for _, _, files in os.walk(tempfile.gettempdir())),
    }


async def small_job(ctx, number):
    """Of every twenty jobs one fails, and one is cancelled."""
    pairs = ctx.range(100).map(last_digit)
    if number % 20 == 0:
        try:
            await pairs.reduce_by_key(add).map(lambda pair: pair[1] / 0).collect()
        except ZeroDivisionError:
            return "failed"
    elif number % 20 == 10:
        job = asyncio.ensure_future(pairs.reduce_by_key(add).collect())
        await asyncio.sleep(number % 7 / 2000)
        job.cancel()
        await asyncio.wait([job])
        if job.cancelled() or len(job.result()) == 10:
            return "cancelled"
    elif await pairs.reduce_by_key(add).values().sum() == 4950:
        return "finished"
    raise AssertionError(f"job {number} gave a wrong answer")


async def soak(ctx, count):
    outcomes = Counter()

    async def client(numbers):
        for number in numbers:
            outcome = await small_job(ctx, number)
            outcomes[outcome] += 1

    async def run(numbers):
        await asyncio.gather(*(client(numbers) for _ in range(SOAK_CLIENTS)))
        return await footprint()

    early = await run(iter(range(count // 10)))
    late = await run(iter(range(count // 10, count)))
    for figure in early:
        note(f"early {figure}", early[figure])
        note(f"final {figure}", late[figure])
    return dict(outcomes)


def idle(tiny_job):
    async def run(engine):
        answer = await tiny_job(engine)
        note("idle MiB", (await footprint())["MiB"])
        note("idle MiB without the driver", sum(map(resident_mib, family(psutil.Process())[1:])))
        return answer

    return run


SUITE = Suite(
    "Memory, in a new process for each run. Counts are those of the usual size.",
    [
        spilling(
            "sort_2gb",
            lambda left, right: (left + right).sort_by_key().map_partitions(key_span).collect(),
            answer=whole_span,
        ),
        spilling("group_2gb", lambda left, right: (left + right).group_by_key().map(weigh_payloads).sum()),
        spilling("join_2gb", lambda left, right: left.join(right).map(weigh_payloads).sum()),
        table_save(
            "copy_table_2gb", copy_table, [data.wide_table], "Parquet in rows of 1 kB, by Arrow batch"
        ),
        table_save("partition_table_2gb", partition_table, [data.wide_table], "the same into 12 folders"),
        table_save(
            "many_folders",
            save_many_folders,
            [data.parquet_sales, Count(10_000, grows=False)],
            "3M rows into 10,000 folders",
        ),
        Workload(
            "soak",
            [Count(50_000)],
            {"rdd": soak},
            "50,000 small jobs, some failing and some cancelled",
            fresh=True,
            without={"pyspark": "not run"},
            limit=600,
        ),
        Workload(
            "idle",
            [],
            {"rdd": idle(tiny_rdd), "dask": idle(tiny_dask)},
            "all processes after one tiny job",
            compare="idle MiB",
            fresh=True,
        ),
    ],
    subject=AIORDD,
    peers=[PYSPARK, DASK],
    references=[DASK_CLUSTER],
    repeats=1,
    limit=90,
)

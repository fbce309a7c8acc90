"""Data larger than memory, a long life, and the cost of doing nothing."""

import asyncio
import gc
import os
import tempfile
from collections import Counter
from operator import add

import psutil

from benchmarks import data
from benchmarks.engines import AIORDD, DASK, DASK_CLUSTER, PYSPARK
from benchmarks.memory import family, resident_mib
from benchmarks.model import Count, Suite, Workload
from benchmarks.probe import note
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

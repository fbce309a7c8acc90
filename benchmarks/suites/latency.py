"""What a small job costs, warm and from nothing."""

from operator import add

from benchmarks.bags import sum_by_key
from benchmarks.engines import AIORDD, DASK, DASK_CLUSTER, PYSPARK
from benchmarks.model import Count, Suite, Workload
from benchmarks.probe import timed

RECORDS = list(range(1000))


def last_digit(number):
    return number % 10, number


async def tiny_rdd(ctx):
    return dict(await ctx.parallelize(RECORDS).map(last_digit).reduce_by_key(add).collect())


async def tiny_dask(bags):
    return dict(await bags.result(sum_by_key(bags.sequence(RECORDS).map(last_digit))))


def repeatedly(job):
    async def run(engine, times):
        for _ in range(times):
            with timed():
                answer = await job(engine)
        return answer

    return run


TINY_JOB = Workload(
    "tiny_job",
    [Count(20, grows=False)],
    about="two stages over 1,000 records, median of 20",
    jobs={"rdd": repeatedly(tiny_rdd), "dask": repeatedly(tiny_dask)},
)

FIRST_RESULT = Workload(
    "first_result",
    [],
    about="the same job, from the start of the process",
    cold=True,
    jobs={"rdd": tiny_rdd, "dask": tiny_dask},
)

SUITE = Suite(
    "Small jobs.", [TINY_JOB, FIRST_RESULT], subject=AIORDD, peers=[PYSPARK, DASK], references=[DASK_CLUSTER]
)

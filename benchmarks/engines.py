"""How each engine starts. All stay on loopback, and each is imported only in its own process."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, nullcontext

from benchmarks.bags import Bags
from benchmarks.model import Engine
from benchmarks.spark import SparkContext


def start_aiordd(workers, **options):
    import aiordd

    return aiordd.Context(workers=workers, progress=False, **options)


@asynccontextmanager
async def start_pyspark(workers, memory="512MB"):
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    import pyspark

    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.local.dir": os.environ["TMPDIR"],
        "spark.python.worker.memory": memory.lower().removesuffix("b"),
        "spark.python.unix.domain.socket.enabled": "true",
        "spark.scheduler.mode": "FAIR",
    }
    configuration = pyspark.SparkConf().setAll(list(settings.items()))
    with pyspark.SparkContext(f"local[{workers}]", "benchmarks", conf=configuration) as context:
        yield SparkContext(context)


@asynccontextmanager
async def start_dask_cluster(workers):
    """The scheduler that a service would share between requests. Slower than the pool on one machine."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        yield Bags(client, workers)


@asynccontextmanager
async def start_dask_pool(workers):
    """Bag's default scheduler, on a pool that stays warm between jobs."""
    import dask.multiprocessing

    os.environ["PYTHONHASHSEED"] = "1"  # Its workers must agree on where a key goes.
    with (
        ProcessPoolExecutor(workers, dask.multiprocessing.get_context()) as pool,
        # By default it hands tasks out six at a time, which leaves cores idle.
        dask.config.set(scheduler="processes", pool=pool, chunksize=1),
    ):
        yield Bags(None, workers)


def connect_duckdb(**settings):
    """A connection that never downloads an extension."""
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config=offline | settings)
    connection.execute("SET enable_progress_bar = false")
    return connection


@asynccontextmanager
async def start_duckdb(workers):
    with connect_duckdb(threads=workers) as connection:
        yield connection


def start_nothing(workers):
    return nullcontext()


AIORDD = Engine("aiordd", "rdd", start_aiordd)
PYSPARK = Engine("pyspark", "rdd", start_pyspark)
DASK = Engine("dask", "dask", start_dask_pool, blocking=True)
DASK_CLUSTER = Engine("dask-cluster", "dask", start_dask_cluster, blocking=True)
DUCKDB = Engine("duckdb", "sql", start_duckdb, blocking=True)
LOOP = Engine("loop", "loop", start_nothing, blocking=True)

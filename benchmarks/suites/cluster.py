"""The same jobs on a Ray cluster of two nodes, both on this machine."""

import json
import os
import tempfile
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from heapq import nlargest
from pathlib import Path

import psutil

from benchmarks import data
from benchmarks.engines import AIORDD, start_aiordd
from benchmarks.memory import resident_mib
from benchmarks.model import Engine, Suite, Workload
from benchmarks.probe import note
from benchmarks.suites import core
from benchmarks.suites.bounded import parse_wide, weigh_payloads
from benchmarks.suites.common import key_span, parse_pair

NODES = 2
OBJECT_STORE_BYTES = 2**30


def keep_ray_offline():
    """By default Ray asks cloud metadata services, posts usage reports and listens on the outward address."""
    home = tempfile.mkdtemp()
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ |= {
        "HOME": home,
        "RAY_TMPDIR": tempfile.gettempdir(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


@contextmanager
def cluster_address(workers):
    keep_ray_offline()
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": max(1, workers // NODES), "object_store_memory": OBJECT_STORE_BYTES}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        for _ in range(NODES - 1):
            cluster.add_node(**node)
        yield cluster.address
    finally:
        ray.shutdown()
        cluster.shutdown()


@asynccontextmanager
async def start_aiordd_on_ray(workers):
    with cluster_address(workers) as address:
        import aiordd

        async with start_aiordd(workers, executor=aiordd.RayExecutor(address=address)) as ctx:
            yield ctx


@asynccontextmanager
async def start_ray_data(workers):
    with cluster_address(workers) as address:
        import ray
        import ray.data

        ray.init(address=address)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray.data


# Ray Data's rows are dicts, so each shared function is wrapped to take and give one.


def row(pair):
    return {"key": pair[0], "value": pair[1]}


def sums(rows):
    return [(each["key"], each["sum(value)"]) for each in rows.groupby("key").sum("value").take_all()]


def word_count(ray_data, path):
    words = ray_data.read_text(path).flat_map(
        lambda line: [row(core.with_one(word)) for word in core.split_words(line["text"])]
    )
    return nlargest(100, sums(words), core.by_value)


def json_logs(ray_data, path):
    events = ray_data.read_text(path).map(lambda line: json.loads(line["text"]))
    return sums(events.filter(core.is_purchase).map(lambda event: row(core.country_cents(event))))


def sort(ray_data, path):
    rows = ray_data.read_text(path).map(lambda line: row(parse_pair(line["text"]))).sort("key")
    batches = rows.iter_batches(batch_size=None)
    return [span for batch in batches for span in key_span(zip(batch["key"], batch["value"], strict=True))]


def also_on_ray_data(workload, job):
    return replace(workload, jobs=workload.jobs | {"ray-data": job})


def shuffle_gigabyte(ctx, path):
    note("driver MiB before", resident_mib(psutil.Process()))
    return ctx.text_file(path).map(parse_wide).group_by_key().map(weigh_payloads).sum()


SUITE = Suite(
    "On a Ray cluster of two nodes, beside Ray Data and the process executor.",
    [
        also_on_ray_data(core.WORD_COUNT, word_count),
        also_on_ray_data(core.JSON_LOGS, json_logs),
        also_on_ray_data(core.SORT, sort),
        Workload(
            "shuffle_1gb",
            [data.left_gigabyte],
            {"rdd": shuffle_gigabyte},
            "group_by_key; the details give the driver's memory before it and at its peak",
            without={"ray-data": "not run"},
        ),
    ],
    subject=Engine("aiordd-ray", "rdd", start_aiordd_on_ray),
    peers=[Engine("ray-data", "ray-data", start_ray_data, blocking=True)],
    references=[AIORDD],
    repeats=1,
)

"""Nodes that join and leave, and a connection that breaks."""

import asyncio
import os
import time
from operator import add

import psutil
import pytest
from cluster.placing import context_on, node_name, on_nodes
from engine.probes import note, notes, until

import aiordd

pytestmark = pytest.mark.heavy


def blocked_after(log):
    def blocked(_):
        note(log, os.getpid())
        time.sleep(1000)

    return blocked


async def until_used(ctx, name):
    async with asyncio.timeout(60):
        while True:
            try:
                if name in await ctx.range(2, num_slices=2).map(node_name).collect():
                    return
            except aiordd.WorkerLostError:
                pass
            await asyncio.sleep(0.1)


async def test_a_node_joins_and_is_removed_in_mid_shuffle(own_cluster, tmp_path):
    def pairs(index):
        note(tmp_path / "maps", node_name())
        return ((number, (index + offset.value, os.urandom(1000))) for number in range(8000))

    def held_up(pair):
        if not (tmp_path / "removed").exists():
            note(tmp_path / "reducing", node_name())
        while not (tmp_path / "removed").exists():
            time.sleep(0.01)
        return pair[0] % 3, pair[1][0]

    own_cluster.add("head")
    async with context_on(own_cluster) as ctx:
        own_cluster.add("other")
        await until_used(ctx, "other")
        # Broadcasts go to each node in turn, so one of the two is lost.
        offset, factor = ctx.broadcast(1), ctx.broadcast(2)
        cached = on_nodes(ctx, "head", "other").map(lambda index: index * factor.value).cache()
        assert await cached.collect() == [0, 2]
        shuffled = on_nodes(ctx, "head", "other", "head", "other").flat_map(pairs).partition_by(4)
        job = asyncio.ensure_future(shuffled.map(held_up).reduce_by_key(add).collect())
        await until(lambda: len(notes(tmp_path / "reducing")) == 2)
        own_cluster.remove("other")
        (tmp_path / "removed").touch()
        assert dict(await job) == {key: 10 * len(range(key, 8000, 3)) for key in range(3)}
        assert notes(tmp_path / "maps")[4:] == ["head", "head"]
        assert await cached.collect() == [0, 2]


async def test_jobs_fail_while_there_is_no_worker_and_run_once_there_is(own_cluster):
    own_cluster.add("head", cpus=0)
    with pytest.raises(ConnectionError, match=r"no node .* has a CPU"):
        await context_on(own_cluster).__aenter__()
    own_cluster.add("first")
    async with context_on(own_cluster, workers=1, timeout=10) as ctx:
        own_cluster.remove("first")
        with pytest.raises(aiordd.WorkerLostError, match="no worker for 10 seconds"):
            await ctx.range(1).map(lambda _: time.sleep(1000)).collect()
        own_cluster.add("second")
        await until_used(ctx, "second")


async def test_the_service_outlives_rays_driver_and_joins_again(cluster, tmp_path):
    others = set(psutil.Process().children())
    async with context_on(cluster) as ctx:
        (gateway,) = set(psutil.Process().children()) - others
        shuffled = ctx.range(10).repartition(2)
        assert await shuffled.sum() == 45
        job = asyncio.ensure_future(ctx.range(1).map(blocked_after(tmp_path / "log")).collect())
        await until(lambda: notes(tmp_path / "log"))
        gateway.kill()
        with pytest.raises(aiordd.WorkerLostError, match="connection to the Ray cluster is lost"):
            await job
        await until_used(ctx, "other")
        assert await shuffled.sum() == 45
        await until(lambda: not psutil.pid_exists(int(notes(tmp_path / "log")[0])))


async def test_losing_the_head_fails_the_job_and_not_the_service(own_cluster, tmp_path):
    own_cluster.add("head")
    async with context_on(own_cluster, timeout=10) as ctx:
        job = asyncio.ensure_future(ctx.range(1).map(blocked_after(tmp_path / "log")).collect())
        await until(lambda: notes(tmp_path / "log"))
        own_cluster.remove("head")
        with pytest.raises(aiordd.WorkerLostError, match="jobs can run again once a node is back"):
            await job

"""Nodes that join and leave, and a connection that breaks."""

import asyncio
import os
import signal
import time
from operator import add

import psutil
import pytest
from cluster.placing import all_at_once, context_on, node_name, on_nodes
from engine.probes import first_time, is_gone, note, notes, until

import aiordd

pytestmark = pytest.mark.heavy


def blocked_after(log):
    def blocked(record):
        """Only the first time."""
        note(log, os.getpid())
        time.sleep(1000 if len(notes(log)) == 1 else 0)
        return record

    return blocked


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
        await all_at_once(ctx, 2)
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
    async with context_on(own_cluster, timeout=20) as ctx:
        with pytest.raises(aiordd.WorkerLostError, match=r"no worker with \{'CPU': 1.0\} within timeout=20 "):
            await ctx.range(1).count()
        own_cluster.add("late")
        assert await all_at_once(ctx, 1) == ["late"]


async def test_the_service_outlives_rays_driver_and_joins_again(cluster, tmp_path):
    others = set(psutil.Process().children())
    async with context_on(cluster) as ctx:
        (gateway,) = set(psutil.Process().children()) - others
        factor = ctx.broadcast(1)
        shuffled = ctx.range(10).map(lambda number: number * factor.value).repartition(2)
        assert await shuffled.sum() == 45
        job = asyncio.ensure_future(ctx.range(1).map(blocked_after(tmp_path / "log")).collect())
        await until(lambda: notes(tmp_path / "log"))
        gateway.kill()
        assert await job == [0]
        assert await shuffled.sum() == 45
        await until(lambda: is_gone(int(notes(tmp_path / "log")[0])))


async def test_a_worker_whose_actor_dies_is_replaced_and_its_blocks_are_kept(cluster, tmp_path):
    def mapped(number):
        note(tmp_path / "maps", number)
        return number, number

    def kill_actor_once(pair):
        if first_time(tmp_path / "killed"):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)
        return pair

    async with context_on(cluster, workers=1) as ctx:
        assert await ctx.range(1).map(mapped).partition_by(1).map(kill_actor_once).collect() == [(0, 0)]
    assert notes(tmp_path / "maps") == ["0"]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("from_outside", [False, True])
async def test_losing_the_head_fails_the_job_and_not_the_service(own_cluster, tmp_path, from_outside):
    own_cluster.add("head", serves_clients=from_outside)
    # Ray takes over half a minute to say that a client's server did not start, which is then tried again.
    async with context_on(own_cluster, timeout=100 if from_outside else 20) as ctx:
        job = asyncio.ensure_future(ctx.range(1).map(blocked_after(tmp_path / "log")).collect())
        await until(lambda: notes(tmp_path / "log"))
        own_cluster.remove("head")
        with pytest.raises(aiordd.WorkerLostError, match="Ray"):
            await job

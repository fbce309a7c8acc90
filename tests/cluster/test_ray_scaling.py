"""What Ray's autoscaler sees of a context, and how contexts share a cluster. Nodes are added by hand."""

import asyncio
import math
import os
import time
from operator import add

import pytest
from cluster.placing import all_at_once, context_on, node_name
from engine.probes import is_gone, note, notes, until

pytestmark = pytest.mark.heavy

CPU = {"CPU": 1}


async def test_the_cluster_can_grow_from_no_cpu_and_shrink_again(own_cluster):
    own_cluster.add("head", cpus=0)
    async with context_on(own_cluster, workers=3, idle_timeout=1) as ctx:
        assert not own_cluster.living_actors()
        cancelled = asyncio.ensure_future(ctx.range(100, num_slices=100).count())
        await until(lambda: own_cluster.pending() == [CPU] * 3)
        cancelled.cancel()
        await until(lambda: not own_cluster.pending())

        job = asyncio.ensure_future(all_at_once(ctx, 2))
        await until(lambda: own_cluster.pending() == [CPU] * 2)
        own_cluster.add("first")
        await until(lambda: own_cluster.pending() == [CPU] and "first" not in own_cluster.idle_nodes())
        own_cluster.add("second")
        assert sorted(await job) == ["first", "second"]
        await until(lambda: own_cluster.idle_nodes() >= {"first", "second"})
        assert not own_cluster.living_actors()
        assert own_cluster.scratch("first") == own_cluster.scratch("second") == []


async def test_with_no_limit_requests_run_only_a_little_ahead_of_the_workers(cluster, tmp_path):
    def held_up(number):
        note(tmp_path / "running", number)
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)

    async with context_on(cluster) as ctx:
        job = asyncio.ensure_future(ctx.range(100, num_slices=100).foreach(held_up))
        try:
            await until(lambda: len(notes(tmp_path / "running")) >= 2 and len(cluster.pending()) >= 2, 90)
            # Twice as many as have joined, of which one may be sharing a CPU after a slow start.
            assert len(cluster.pending()) <= 4
        finally:
            (tmp_path / "seen").touch()
        await job


async def test_blocks_keep_their_node_but_no_cpu_and_a_broadcast_keeps_neither(own_cluster, tmp_path):
    def pair(number):
        note(tmp_path / "maps", number)
        return "total", number + offset.value

    own_cluster.add("head", cpus=0)
    own_cluster.add("node")
    async with context_on(own_cluster, workers=1, idle_timeout=0.5) as ctx:
        offset = ctx.broadcast(10)
        totals = ctx.range(2, num_slices=2).map(pair).reduce_by_key(add)
        assert await totals.collect() == [("total", 21)]
        await until(lambda: len(own_cluster.living_actors()) == 1)
        assert "node" not in own_cluster.idle_nodes()
        assert await totals.collect() == [("total", 21)]
        assert notes(tmp_path / "maps") == ["0", "1"]

        del totals
        await until(lambda: "node" in own_cluster.idle_nodes() and not own_cluster.living_actors())
        own_cluster.remove("node")
        own_cluster.add("next")
        once = ctx.from_generators([one_number]).map(lambda number: number + offset.value)
        assert await once.collect() == [11]


async def one_number():
    yield 1


async def test_workers_ask_for_the_resources_that_the_user_names(own_cluster):
    own_cluster.add("head")
    wanted = {"GPU": 1, "licence": 0.5}
    async with context_on(own_cluster, resources=wanted) as ctx:
        job = asyncio.ensure_future(
            all_at_once(ctx, 2, lambda: (node_name(), os.environ["CUDA_VISIBLE_DEVICES"]))
        )
        await until(lambda: own_cluster.pending() == [CPU | wanted] * 2)
        own_cluster.add("gpus", cpus=2, num_gpus=2, resources={"licence": 1})
        assert sorted(await job) == [("gpus", "0"), ("gpus", "1")]


async def test_a_context_makes_progress_while_another_holds_every_cpu(cluster, tmp_path):
    def held_up():
        note(tmp_path / "running", node_name())
        while not (tmp_path / "done").exists():
            time.sleep(0.01)

    async with context_on(cluster, workers=1, idle_timeout=math.inf) as second:
        async with context_on(cluster, workers=2) as first:
            long_job = asyncio.ensure_future(all_at_once(first, 2, held_up))
            await until(lambda: len(notes(tmp_path / "running")) == 2, 60)
            (sharing,) = await all_at_once(second, 1, os.getpid)
            await until(lambda: cluster.pending() == [CPU])
            (tmp_path / "done").touch()
            await long_job
        await until(lambda: is_gone(sharing), 60)
        assert await second.range(4).sum() == 6


async def test_a_worker_is_kept_while_its_task_runs_only_in_the_service(cluster):
    async def slowly():
        await asyncio.sleep(2)
        yield 1

    async with context_on(cluster, workers=1, idle_timeout=0.3) as ctx:
        assert await ctx.from_generators([slowly]).map(lambda number: -number).collect() == [-1]


async def test_a_stream_asks_for_more_workers(cluster):
    def slowly(_):
        time.sleep(0.05)
        return node_name()

    seen = set()
    async with context_on(cluster) as ctx:
        assert await ctx.range(1, num_slices=1).count() == 1
        async with ctx.range(2000, num_slices=2000).map(slowly).stream() as names:
            async for name in names:
                seen.add(name)
                if len(seen) == 2:
                    break
    assert seen == {"head", "other"}


async def test_windows_keep_their_records_while_there_is_no_worker(own_cluster):
    def has_no_worker():
        return not any("worker" in name for name in own_cluster.living_actors())

    own_cluster.add("head")
    totals = []
    async with context_on(own_cluster, idle_timeout=0.3) as ctx:
        numbers = ctx.range(30, num_slices=1)
        async with numbers.windows(10, time=lambda number: number) as windows:
            async for window in windows:
                await until(has_no_worker)
                await asyncio.sleep(1)  # An empty store would go meanwhile.
                totals.append(await window.records.sum())
    assert totals == [45, 145, 245]

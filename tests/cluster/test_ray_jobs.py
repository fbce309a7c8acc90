"""Placement, blocks, cancellation and paths, on the shared cluster."""

import asyncio
import logging
import os
import time

import psutil
import pytest
from cluster.placing import node_name, on_nodes
from engine.probes import die, first_time, note, notes, until

import aiordd

pytestmark = pytest.mark.heavy


async def test_the_default_parallelism_is_the_number_of_workers_that_fit(ray_ctx):
    assert ray_ctx.default_parallelism == 2
    assert sorted(await ray_ctx.range(2).map(node_name).collect()) == ["head", "other"]


@pytest.mark.parametrize("hosts", [["head"] * 4, ["other"] * 4, ["other", "other", "head", "other"]])
async def test_tasks_run_on_their_preferred_node(ray_ctx, hosts):
    assert await on_nodes(ray_ctx, *hosts).map(node_name).collect() == hosts


async def test_a_task_stops_waiting_for_a_busy_node(ray_ctx, tmp_path):
    def meet(index):
        note(tmp_path / "log", index)
        while len(notes(tmp_path / "log")) < 2:
            time.sleep(0.01)
        return node_name()

    assert await on_nodes(ray_ctx, "other", "other").map(meet).collect() == ["other", "head"]


async def test_a_cached_partition_is_read_where_it_is(ray_ctx):
    made_on = ray_ctx.range(8, num_slices=8).map(node_name).cache()
    first = await made_on.collect()
    assert await made_on.map(lambda name: (name, node_name())).collect() == list(
        zip(first, first, strict=True)
    )


@pytest.mark.parametrize(("maps", "records", "size"), [(1100, 1, 1), (4, 3000, 1000), (2, 3, 3 << 20)])
async def test_a_reducer_reads_every_node_in_map_order(ray_ctx, maps, records, size):
    def padded(index):
        return ((0, (index, number, os.urandom(size))) for number in range(records))

    shuffled = ray_ctx.range(maps, num_slices=maps).flat_map(padded).partition_by(1).values()
    assert await shuffled.map(lambda value: (*value[:2], len(value[2]))).collect() == [
        (index, number, size) for index in range(maps) for number in range(records)
    ]


async def test_blocks_stay_out_of_the_service_and_go_with_their_rdd(ray_ctx, cluster):
    def stored():
        return {name: set(cluster.blocks(name)) for name in ("head", "other")}

    before, received = stored(), psutil.Process().memory_info().rss
    sources = on_nodes(ray_ctx, "head", "other")
    shuffled = sources.flat_map(lambda _: ((n, os.urandom(10_000)) for n in range(5000))).partition_by(2)
    assert await shuffled.values().map(len).sum() == 100_000_000
    assert psutil.Process().memory_info().rss - received < 20_000_000
    made = [block for name, blocks in stored().items() for block in blocks - before[name]]
    assert [block.stat().st_size // 10_000_000 for block in made] == [5, 5]
    assert len({block.parent for block in made}) == 2
    del shuffled
    await until(lambda: not any(block.exists() for block in made))


async def test_a_broadcast_reaches_every_node(ray_ctx):
    data = os.urandom(5 << 20)
    shared = ray_ctx.broadcast(data)
    assert await on_nodes(ray_ctx, "head", "other").map(lambda _: shared.value).collect() == [data, data]


@pytest.mark.parametrize("damage", [os.remove, lambda block: block.write_bytes(b"x" * block.stat().st_size)])
async def test_a_block_that_another_node_cannot_serve_is_made_again(ray_ctx, cluster, damage):
    before = set(cluster.blocks("other"))
    shuffled = on_nodes(ray_ctx, "other").map(lambda _: ("key", "value")).partition_by(1)
    await shuffled.count()
    (block,) = set(cluster.blocks("other")) - before
    damage(block)
    read = on_nodes(ray_ctx, "head").map(node_name).zip(shuffled)
    assert await read.collect() == [("head", ("key", "value"))]


async def test_finished_blocks_outlive_their_worker(ray_ctx, tmp_path):
    def mapped(index):
        note(tmp_path / "maps", index)
        return index, index

    def crash_once(pair):
        return die() if first_time(tmp_path / "crashed") else pair

    shuffled = on_nodes(ray_ctx, "head", "other").map(mapped).partition_by(2)
    assert sorted(await shuffled.map(crash_once).collect()) == [(0, 0), (1, 1)]
    assert sorted(notes(tmp_path / "maps")) == ["0", "1"]


@pytest.mark.parametrize(
    ("block", "survives"), [(lambda: time.sleep(1000), True), (lambda: sum(range(10**14)), False)]
)
async def test_cancelling_stops_remote_work(ray_ctx, tmp_path, block, survives):
    def blocked(_):
        note(tmp_path / "log", os.getpid())
        block()

    job = asyncio.ensure_future(on_nodes(ray_ctx, "other").map(blocked).collect())
    await until(lambda: notes(tmp_path / "log"))
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    (pid,) = map(int, notes(tmp_path / "log"))
    await until(lambda: survives or not psutil.pid_exists(pid))
    assert (pid in await ray_ctx.range(2).map(lambda _: os.getpid()).collect()) == survives


async def test_async_steps_run_in_the_service_unless_sent_to_workers(ray_ctx):
    async def place(_):
        return os.environ.get("NODE", "service")

    sources = on_nodes(ray_ctx, "head", "other")
    assert await sources.map(place).collect() == ["service", "service"]
    assert await sources.map(place, on="workers").collect() == ["head", "other"]


async def test_errors_prints_and_logs_come_home(ray_ctx, capsys, caplog):
    def noisy(_):
        for _ in range(200):
            print("x" * 100_000)
        logging.getLogger("shop").warning("odd name: \udc80")
        raise KeyError("missing")

    with pytest.raises(KeyError, match="missing"):
        await on_nodes(ray_ctx, "other").map(noisy).collect()
    assert len(capsys.readouterr().out) == 200 * 100_001
    assert caplog.messages == ["odd name: \udc80"]


async def test_a_folder_that_every_node_sees_is_read_and_written(ray_ctx, tmp_path):
    await ray_ctx.range(4).save_as_text_file(tmp_path / "out")
    assert await ray_ctx.text_file(tmp_path / "out" / "part-*").collect() == ["0", "1", "2", "3"]


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a path that differs between processes")
async def test_a_path_that_nodes_cannot_see_is_refused(ray_ctx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("line")
    for name in ("in.txt", "*.txt"):
        with pytest.raises(FileNotFoundError, match=r"does not see it.*every node mounts"):
            await ray_ctx.text_file(f"/proc/self/cwd/{name}").collect()
    with pytest.raises(FileNotFoundError, match="/proc/self/cwd/out is on this machine"):
        await ray_ctx.range(2).save_as_text_file("/proc/self/cwd/out")
    assert os.listdir(tmp_path) == ["in.txt"]


async def test_a_task_that_always_crashes_fails_the_job(ray_ctx):
    with pytest.raises(aiordd.WorkerLostError, match="SIGKILL"):
        await ray_ctx.range(1, num_slices=1).map(lambda _: die()).collect()
    assert await ray_ctx.range(4).sum() == 6

"""The stages that `explain()` shows are the stages that the next `collect()` runs."""

import os
import random
import re
from typing import NamedTuple

import pipelines
import pytest

KINDS = {
    "writes a shuffle": "shuffle",
    "its shuffle is reused": "shuffle",
    "fills a cache": "cache",
    "its cache is reused": "cache",
    "samples keys": "sample",
    "counts records": "count",
    "gives the result": "result",
}


class Stage(NamedTuple):
    kind: str
    partitions: int
    parents: list[int]
    reused: bool
    tasks: int
    steps: list[str]


def explained(text):
    stages = []
    for line in text.splitlines():
        if line.startswith(" "):
            stages[-1].steps.append(" ".join(line.split()))
            continue
        line = re.sub(r"(?<=\d),(?=\d)", "", line)
        (kind,) = (kind for words, kind in KINDS.items() if words in line)
        partitions, reused = int(re.search(r"(\d+) partition", line)[1]), "does not run" in line
        tasks = 0 if reused else partitions - sum(map(int, re.findall(r"\((\d+) reused", line)))
        stages.append(
            Stage(kind, partitions, [*map(int, re.findall(r"stage (\d+)", line))], reused, tasks, [])
        )
    return stages


def shown(step):
    line = f"{os.path.basename(step.origin.file)}:{step.origin.line}"
    return " ".join(f"{step} {line} {step.on}{', fused' * step.fused}".split())


async def collect_as_explained(ctx, rdd, name=None):
    """Returns the stages, having checked them against the job and the tasks that started."""
    events = ctx.events(buffer=100_000)
    expected = explained(await rdd.explain())
    await rdd.collect()
    events.close()
    happened, job = [event async for event in events], ctx.jobs[-1]
    assert [event.job for event in happened if event.kind == "job_started"] == [job], name
    started = {(e.task.stage_id, e.task.partition) for e in happened if e.kind == "task_started"}
    numbers = {stage.id: number for number, stage in enumerate(job.stages, 1)}
    assert {stage_id for stage_id, _ in started} <= set(numbers), name
    ran = [
        Stage(
            stage.kind,
            stage.partitions,
            [numbers[parent] for parent in stage.parents],
            stage.state == "reused",
            sum(stage_id == stage.id for stage_id, _ in started),
            [*map(shown, stage.steps)],
        )
        for stage in job.stages
    ]
    assert ran == expected, name
    return ran


def outline(stages):
    return [(stage.kind, stage.tasks, stage.parents) for stage in stages]


@pytest.mark.parametrize("batch", range(4))
async def test_random_pipelines_run_as_explained(ctx, batch):
    for seed in range(25 * batch, 25 * batch + 25):
        pipeline = pipelines.random_pipeline(ctx, random.Random(seed))
        if re.search(r"cartesian \S+, 0 partitions", await pipeline.rdd.to_debug_string()):
            continue  # No task reads the other side, so the job skips its stages.
        for action in ("first", "second"):
            await collect_as_explained(ctx, pipeline.rdd, f"seed {seed}, {action} action: {pipeline}")


async def test_many_small_maps_show_the_stage_that_partitions_them(ctx):
    groups = ctx.range(3000, num_slices=200).key_by(lambda n: n % 70).group_by_key(250)
    stages = await collect_as_explained(ctx, groups)
    assert outline(stages) == [("cache", 200, []), ("shuffle", 2, [1]), ("result", 250, [2])]
    await collect_as_explained(ctx, groups)


async def test_a_sorts_sample_is_a_stage_of_its_job(ctx):
    ordered = ctx.range(100, num_slices=4).sort_by(lambda n: -n, True, 3)
    assert outline(await collect_as_explained(ctx, ordered)) == [
        ("cache", 4, []),
        ("sample", 4, [1]),
        ("shuffle", 4, [2, 1]),
        ("result", 3, [3]),
    ]
    again = await collect_as_explained(ctx, ordered)
    assert [stage.kind for stage in again if not stage.reused] == ["result"]


async def test_numbering_counts_all_partitions_but_the_last_and_only_once(ctx):
    numbered = ctx.range(100, num_slices=4).map(str).zip_with_index()
    assert outline(await collect_as_explained(ctx, numbered)) == [("count", 3, []), ("result", 4, [1])]
    assert outline(await collect_as_explained(ctx, numbered)) == [("result", 4, [])]


async def test_an_async_step_read_twice_is_a_stage_of_each_job(ctx):
    async def fetch(n):
        return n

    fetched = ctx.range(10, num_slices=2).map(fetch)
    both = fetched + fetched.map(str)
    for _ in range(2):
        assert outline(await collect_as_explained(ctx, both)) == [("cache", 2, []), ("result", 4, [1])]


async def test_a_cache_that_is_partly_full_runs_only_the_rest(ctx):
    cached = ctx.range(10, num_slices=4).map(str).cache()
    await ctx.run_job(cached, list, [2])
    assert outline(await collect_as_explained(ctx, cached)) == [("cache", 3, []), ("result", 4, [1])]

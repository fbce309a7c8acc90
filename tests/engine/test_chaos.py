"""Random pipelines on real workers, while workers are killed, blocks damaged and neighbours cancelled.

For a long run: AIORDD_CHAOS_FAULTS=1000 make test ARGS="-k chaos --timeout 0".
"""

import asyncio
import contextlib
import gc
import os
import random

import psutil
from pipelines import check_action, check_records, random_pipeline
from probes import blocks, until

import aiordd

FAULTS = int(os.environ.get("AIORDD_CHAOS_FAULTS", "45"))
# One fewer than the attempts that a task has, so that every job must come through.
FAULTS_A_ROUND = 3
MAY_DIFFER = {
    "mapped_async",
    "sorted_at_random",
    "split_after_an_unsteady_step",
    "numbered_after_an_unsteady_step",
}


async def kill_a_worker(ctx, rng, workers, scratch):
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        rng.choice(workers()).kill()
        return True


async def damage_a_block(ctx, rng, workers, scratch):
    with contextlib.suppress(FileNotFoundError, IndexError, ValueError):
        path = rng.choice(blocks(scratch))
        size = path.stat().st_size
        with path.open("r+b") as file:
            file.seek(rng.randrange(size))
            rng.choice([path.unlink, file.truncate, lambda: file.write(b"\xa5\x5a\xa5")])()
        return True


async def cancel_a_neighbour(ctx, rng, workers, scratch):
    def spin(n):
        while True:
            pass

    endless = ctx.range(10**12)
    neighbour = asyncio.ensure_future(
        rng.choice([endless.map(spin), endless.key_by(str).group_by_key()]).count()
    )
    await asyncio.sleep(rng.random() * 0.01)
    neighbour.cancel()
    await asyncio.wait([neighbour])
    return neighbour.cancelled()


async def test_faults_change_no_answer_and_leave_nothing(tmp_path):
    others, tasks, rng, faults = set(psutil.Process().children()), asyncio.all_tasks(), random.Random(0), 0

    def workers():
        return sorted(set(psutil.Process().children()) - others, key=lambda process: process.pid)

    async def one_round(ctx):
        nonlocal faults
        pipeline, over = random_pipeline(ctx, rng, steps=6, size=200), False

        async def check_again_and_again(seed):
            actions = random.Random(seed)
            try:
                while not over:
                    await check_records(pipeline)
                    try:
                        await check_action(pipeline, actions)
                    except aiordd.DataLostError as error:
                        if "streamed" not in str(error):
                            raise
                await check_records(pipeline)
            except aiordd.DataLostError as error:
                # The promised error, if a fault has hit the kept records of a step that may differ.
                if not (
                    "sample, split or numbering" in str(error) and MAY_DIFFER.intersection(pipeline.steps)
                ):
                    raise

        checking = [asyncio.ensure_future(check_again_and_again(rng.random())) for _ in range(2)]
        for _ in range(FAULTS_A_ROUND):
            await asyncio.sleep(rng.random() * 0.03)
            fault = rng.choice([kill_a_worker, damage_a_block, damage_a_block, cancel_a_neighbour])
            faults += bool(await fault(ctx, rng, workers, tmp_path))
        over = True
        async with asyncio.timeout(60):
            await asyncio.gather(*checking)

    async with aiordd.Context(workers=2, scratch_dir=tmp_path, memory="1MB") as ctx:
        while faults < FAULTS:
            await one_round(ctx)
        await until(lambda: gc.collect() >= 0 and not blocks(tmp_path))
    assert not workers()
    assert not list(tmp_path.iterdir())
    assert asyncio.all_tasks() <= tasks

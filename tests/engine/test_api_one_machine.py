"""Operations that are watched through this machine's files and processes, or need a Context of their own."""

import asyncio
import gc
import importlib
import os
import sys
import textwrap
import uuid
from operator import add

import psutil
import pytest

import aiordd


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_piped_command_and_its_children_die_on_cancellation(ctx, tmp_path):
    pids = tmp_path / "pids"
    command = ["sh", "-c", 'sleep 60 & echo $$ $! > "$0.new"; mv "$0.new" "$0"; wait', pids]
    job = asyncio.create_task(ctx.range(1, num_slices=1).pipe(command).collect())
    await until(pids.exists)
    job.cancel()
    await asyncio.wait([job])
    await until(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()))


async def test_a_piped_command_dies_once_take_has_enough(ctx):
    pid = await ctx.range(1, num_slices=1).pipe(["sh", "-c", "echo $$; exec sleep 60"]).first()
    await until(lambda: is_gone(int(pid)))


async def test_a_piped_command_is_told_its_input_file(ctx, tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b c.txt"]
    for path in paths:
        path.write_text("line\n")
    command = ["sh", "-c", 'echo "$map_input_file|$mapreduce_map_input_file"']
    assert await ctx.text_file(paths).map(str).pipe(command).collect() == [f"{p}|{p}" for p in paths]


async def test_tasks_and_errors_name_the_input_file(ctx, tmp_path):
    path = tmp_path / "numbers.txt"
    path.write_text("1\ntwo\n")
    lines = ctx.text_file(path, 1)
    assert await lines.map(lambda _: aiordd.TaskContext.get().input_file).first() == (str(path), 0, 6)
    with pytest.raises(ValueError, match="invalid literal") as caught:
        await lines.map(int).sum()
    assert f"input file {path}" in caught.value.__notes__[0]


async def test_callbacks_run_in_workers_and_their_errors_fail_nothing(ctx, tmp_path):
    def register(n):
        task = aiordd.TaskContext.get()
        task.on_complete((tmp_path / str(n)).touch)
        task.on_complete(lambda: 1 / 0)

    await ctx.range(2).foreach(register)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


async def test_a_broadcast_is_unpickled_once_a_worker_and_freed_when_dropped(pctx, tmp_path):
    class Witness:
        def __init__(self, folder):
            self.folder = folder

        def __setstate__(self, state):
            self.folder, self.mark = state["folder"], state["folder"] / uuid.uuid4().hex
            self.mark.touch()

        def __del__(self):
            if hasattr(self, "mark"):
                self.mark.unlink()

    async def marks_seen(shared):
        marks = pctx.range(8, num_slices=8).map(lambda _: shared.value.mark.name)
        return {*await marks.collect(), *await marks.collect()}

    shared = pctx.broadcast(Witness(tmp_path))
    marks = await marks_seen(shared)
    assert marks == set(os.listdir(tmp_path))
    assert len(marks) <= 2
    del shared
    gc.collect()
    await until(lambda: not os.listdir(tmp_path))


@pytest.fixture(scope="module")
async def small():
    async with aiordd.Context(workers=1, memory="8MB", progress=False) as context:
        yield context


def large(ctx, level):
    """1.5 MB that differ each time they are computed. Two fit in the small context's cache."""
    return ctx.range(1, num_slices=1).map(lambda _: os.urandom(1_500_000)).persist(level)


async def mark(rdd):
    return await rdd.map(lambda data: data[:16]).first()


async def test_the_least_recently_used_partition_goes_first_and_is_computed_again(small):
    a, b, c = (large(small, "memory") for _ in range(3))
    first_a, first_b = await mark(a), await mark(b)
    assert await mark(a) == first_a
    first_c = await mark(c)
    assert (await mark(a), await mark(c)) == (first_a, first_c)
    assert await mark(b) != first_b


@pytest.mark.parametrize("level", ["memory_and_disk", "disk"])
async def test_what_may_go_to_disk_is_never_evicted(small, level):
    rdds = [large(small, level) for _ in range(4)]
    assert [await mark(rdd) for rdd in rdds] == [await mark(rdd) for rdd in rdds]


async def test_an_rdd_larger_than_the_cache_still_gives_its_answer(small):
    blocks = small.range(8, num_slices=8).map(lambda n: bytes([n]) * 1_000_000).cache()
    for _ in range(2):
        assert await blocks.map(lambda block: block[0]).collect() == list(range(8))


async def test_all_nans_are_one_key_when_spilling():
    def nans_and_spill(rows):
        totals = [total for key, total in rows if key != key]
        return [(totals, aiordd.TaskContext.get().metrics.bytes_spilled > 0)]

    async with aiordd.Context(workers=1, memory="256KB", progress=False) as ctx:
        pairs = ctx.range(30_000, num_slices=2).map(lambda n: (float("nan") if n % 3 == 0 else n, 1))
        for totals in (pairs.reduce_by_key(add, 1), pairs.group_by_key(1).map_values(len)):
            assert await totals.map_partitions(nans_and_spill).collect() == [([10_000], True)]


async def test_a_seed_fixes_where_keys_go():
    async def layout(seed):
        async with aiordd.Context(workers=1, seed=seed, progress=False) as ctx:
            return await ctx.range(40).key_by(lambda n: (str(n), None)).partition_by(4).glom().collect()

    first, again, other = await asyncio.gather(layout(1), layout(1), layout(2))
    assert first == again != other


async def test_rdds_of_two_contexts_do_not_mix(pctx, inline_ctx):
    with pytest.raises(ValueError, match="different contexts"):
        pctx.range(1).union(inline_ctx.range(1))


async def test_functions_see_an_application_modules_state_and_its_classes_attributes(tmp_path, monkeypatch):
    (tmp_path / "shop_settings.py").write_text("RATES = {}\nclass Defaults:\n    currency = 'EUR'\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("shop_settings")
    monkeypatch.setitem(globals(), "shop_settings", settings)
    settings.RATES["tea"], settings.Defaults.currency = 2, "GBP"

    def through_a_global(item):
        return shop_settings.RATES[item], shop_settings.Defaults.currency  # noqa: F821

    def through_a_closure(item):
        return settings.RATES[item], settings.Defaults.currency

    async with aiordd.Context(workers=1, progress=False) as ctx:
        for function in (through_a_global, through_a_closure):
            assert await ctx.parallelize(["tea"]).map(function).collect() == [(2, "GBP")]


async def test_a_scripts_own_classes_come_home_as_themselves(tmp_path):
    script = """
        import asyncio, dataclasses, enum
        import aiordd

        class Suit(enum.Enum):
            CLUBS = 1
            HEARTS = 2

        @dataclasses.dataclass(frozen=True)
        class Card:
            suit: Suit
            owner: str | None = None

        class Foul(Exception):
            pass

        def foul(card):
            raise Foul(card)

        async def main():
            async with aiordd.Context(workers=2) as ctx:
                cards = ctx.range(8, num_slices=4).map(lambda n: Card(Suit(n % 2 + 1)))
                groups = dict(await cards.group_by(lambda card: card.suit).collect())
                print(all(any(key is suit for key in groups) for suit in Suit))
                print(await cards.distinct().count(), groups[Suit.CLUBS] == [Card(Suit.CLUBS)] * 4)
                try:
                    await cards.map(foul).first()
                except Foul as error:
                    print(error.args == (Card(Suit.CLUBS),))

        asyncio.run(main())
    """
    path = tmp_path / "cards.py"
    path.write_text(textwrap.dedent(script))
    process = await asyncio.create_subprocess_exec(sys.executable, path, stdout=asyncio.subprocess.PIPE)
    assert (await process.communicate())[0].split() == [b"True", b"2", b"True", b"True"]

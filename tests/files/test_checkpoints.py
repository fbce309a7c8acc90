import asyncio
import dataclasses
import decimal
import enum
import json
import math
import shutil
import subprocess
import sys
import threading
from functools import partial
from operator import add, itemgetter, mul
from types import ModuleType, SimpleNamespace

import pytest

import aiordd
from aiordd.formats import FileFormatError, UnfinishedOutputError


def failing_last(log, switch, last):
    """Logs its partitions. While `switch` exists, the last fails once the rest are staged."""

    async def step(records):
        index = aiordd.TaskContext.get().partition_id
        log.append(index)
        if index == last and switch.exists():
            while len(list(switch.parent.glob("saved/_temporary/**/*.finished"))) < last:
                await asyncio.sleep(0.005)
            raise KeyError("interrupted")
        async for record in records:
            yield record

    return step


async def test_lineage_is_cut_and_the_partitioner_kept(ctx, write, tmp_path):
    source = write("words", "a\nb\na\n")
    counts = ctx.text_file(source).map(lambda word: (word, 1)).reduce_by_key(add, 3)
    saved = await counts.checkpoint(tmp_path / "saved")
    source.unlink()
    assert not saved.node.dependencies
    assert saved.partitioner == counts.partitioner
    assert await saved.glom().collect() == await counts.glom().collect()
    assert sorted(await saved.join(counts).collect()) == [("a", (2, 2)), ("b", (1, 1))]
    assert sorted(await ctx.pickle_file(tmp_path / "saved").collect()) == [("a", 2), ("b", 1)]
    with pytest.raises(FileExistsError, match="resume=True"):
        await counts.checkpoint(tmp_path / "saved")


@pytest.mark.parametrize("edited", [False, True])
async def test_resume_computes_only_what_is_missing(write, tmp_path, edited):
    source, switch, log = write("numbers", "1\n2\n3\n4\n5\n6\n"), write("switch", ""), []

    async def run():
        async with aiordd.Context(workers=2, executor="inline") as ctx:
            rdd = ctx.text_file(source, 3).map_partitions(failing_last(log, switch, 2))
            return await (await rdd.checkpoint(tmp_path / "saved", resume=True)).collect()

    with pytest.raises(KeyError):
        await run()
    switch.unlink()
    log.clear()
    if edited:
        write("numbers", "9\n2\n3\n4\n5\n6\n")
    for computed in ([0, 1, 2] if edited else [2], []):
        assert await run() == list("923456" if edited else "123456")
        assert sorted(log) == computed
        log.clear()


@pytest.mark.parametrize(("second_seed", "computed"), [(1, [3]), (2, [0, 1, 2, 3])])
async def test_resume_after_a_shuffle_needs_the_same_placement(write, tmp_path, second_seed, computed):
    switch, log = write("switch", ""), []
    pairs = [(f"key {n}", n) for n in range(100)]

    async def run(seed):
        async with aiordd.Context(workers=1, seed=seed) as ctx:
            rdd = ctx.parallelize(pairs, 2).reduce_by_key(add, 4).map_partitions(failing_last(log, switch, 3))
            return await (await rdd.checkpoint(tmp_path / "saved", resume=True)).collect()

    with pytest.raises(KeyError):
        await run(1)
    switch.unlink()
    log.clear()
    assert sorted(await run(second_seed)) == sorted(pairs)
    assert sorted(log) == computed


async def test_the_partitioner_is_dropped_when_keys_would_go_elsewhere(tmp_path):
    kept = []
    for seed in (1, 1, 2):
        async with aiordd.Context(workers=1, seed=seed) as ctx:
            rdd = ctx.parallelize([(str(n), n) for n in range(20)]).partition_by(4)
            saved = await rdd.checkpoint(tmp_path, resume=True)
            assert await saved.join(rdd).count() == 20
            kept.append(saved.partitioner is not None)
    assert kept == [True, True, False]


def with_fields(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("name", "damage", "error", "message"),
    [
        ("part-00001", lambda path: path.unlink(), UnfinishedOutputError, "lacks part-00001"),
        ("_SUCCESS", lambda path: path.unlink(), UnfinishedOutputError, "lacks _SUCCESS"),
        ("part-00001", lambda path: path.write_bytes(b""), FileFormatError, "part-00001 is damaged"),
        ("_checkpoint.json", lambda path: path.write_text("{"), FileFormatError, "manifest"),
        ("_checkpoint.json", with_fields(version=3), FileFormatError, "version 3"),
        ("_checkpoint.json", with_fields(partitions=1), FileFormatError, "number of partitions"),
        ("_checkpoint.json", with_fields(files=None), FileFormatError, "'files'"),
    ],
)
async def test_a_damaged_or_newer_checkpoint_is_refused(inline_ctx, tmp_path, name, damage, error, message):
    rdd = inline_ctx.parallelize(range(4), 2)
    await rdd.checkpoint(tmp_path)
    damage(tmp_path / name)
    with pytest.raises(error, match=message):
        await rdd.checkpoint(tmp_path, resume=True)
    with pytest.raises(error, match=message):
        await inline_ctx.checkpoint_file(tmp_path).collect()


async def test_checkpoint_file_is_lazy_and_keeps_the_partitions(ctx, tmp_path):
    opened = ctx.checkpoint_file(tmp_path / "saved")
    await ctx.range(2, num_slices=70).checkpoint(tmp_path / "saved")
    assert await opened.glom().collect() == await ctx.range(2, num_slices=70).glom().collect()
    await ctx.empty_rdd().checkpoint(tmp_path / "empty")
    assert await ctx.checkpoint_file(tmp_path / "empty").get_num_partitions() == 0


async def test_checkpoint_file_opens_nothing_but_a_whole_checkpoint(inline_ctx, write, tmp_path):
    rdd = inline_ctx.range(4, num_slices=2)
    with pytest.raises(KeyError):
        await rdd.map_partitions(failing_last([], write("switch", ""), 1)).checkpoint(tmp_path / "saved")
    await rdd.save_as_pickle_file(tmp_path / "pickles")
    for name, error, message in [
        ("saved", UnfinishedOutputError, "not whole.*resume=True"),
        ("pickles", FileFormatError, "not a checkpoint"),
        ("switch", FileFormatError, "not a checkpoint"),
        ("absent", FileNotFoundError, "no checkpoint"),
    ]:
        with pytest.raises(error, match=message):
            await inline_ctx.checkpoint_file(tmp_path / name).collect()


@pytest.mark.parametrize("beside", ["object", lambda: "needs more than pickle"])
async def test_a_sentinel_cannot_be_checkpointed(ctx, tmp_path, beside):
    missing = object()
    await ctx.range(2).map(lambda n: [beside, object]).checkpoint(tmp_path / "fine")
    with pytest.raises(aiordd.ShippingError, match=r"bare object\(\).*Enum"):
        await ctx.range(2).map(lambda n: [beside, {n: missing}]).checkpoint(tmp_path / "saved")


PROGRAM = """
import asyncio, dataclasses, os, pathlib, sys, threading, aiordd
STOP, TABLE = {"a", "b", "c", "d"}, {"step": 1}
@dataclasses.dataclass(frozen=True)
class Point:
    n: int
class Client:
    def __init__(self):
        self.lock, self.offset = threading.Lock(), 0
def helper(n):
    return n + TABLE["step"] if n not in STOP else n in {"x", "y", "z"}
async def main():
    client = Client()
    async def fetch(records):
        index = aiordd.TaskContext.get().partition_id
        print(index)
        if index == 1 and os.environ["FAIL"]:
            while not list(pathlib.Path().glob("saved/**/*.finished")):
                await asyncio.sleep(0.005)
            raise KeyError
        async for n in records:
            yield Point(n + client.offset)
    async with aiordd.Context(workers=1, seed=1, scratch_dir=".") as ctx:
        scale = ctx.broadcast(1)
        numbers = ctx.parallelize([3, 1], 2) + ctx.range(2).map(lambda n: 2 * n).coalesce(1)
        numbers = numbers.distinct().sort_by(lambda n: n, True, 2).zip_with_index().keys()
        rdd = numbers.map(lambda n: helper(n) * scale.value).map_partitions(fetch)
        saved = await rdd.checkpoint("saved", resume=True)
        for each in (saved, ctx.checkpoint_file("saved")):
            assert await each.collect() == [Point(n) for n in (1, 2, 3, 4)]
asyncio.run(main())
"""


@pytest.fixture
def run(tmp_path):
    def run(program, *arguments, fail=""):
        (tmp_path / "job.py").write_text(program)
        command = [sys.executable, "job.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env={"FAIL": fail}, capture_output=True, text=True)
        assert done.returncode == bool(fail), done.stderr
        return sorted(done.stdout.split())

    return run


def test_a_new_process_resumes_and_gets_its_own_classes(run):
    assert run(PROGRAM, fail="yes") == ["0", "1"]
    assert run("# Lines move.\n" + PROGRAM) == ["1"]
    assert run(PROGRAM) == []


CHAIN = """
import asyncio, collections, dataclasses, enum, operator, re, sys, time, aiordd
from random import choice
start, WORD = time.time(), re.compile("[a-z]")
NESTED = [(n, {"a", "b", "c"}) for n in range(40)]
TABLE = collections.defaultdict(lambda: 1, stop={"x", "y", "z"})
class Mode(enum.Flag):
    READ, WRITE = 1, 2
@dataclasses.dataclass(frozen=True)
class Row:
    word: str
    mode: Mode
def parse(word):
    return Row(word, Mode.READ | Mode.WRITE), WORD.match(word).start() + choice([len(NESTED)]) * bool(TABLE)
async def same(pair):
    return pair
async def main(workers, acts):
    async with aiordd.Context(workers=int(workers), scratch_dir=".") as ctx:
        seen = ctx.accumulator(0)
        pairs = ctx.parallelize("abca").map(parse).map(same).filter(lambda pair: seen.add(1) or True)
        pairs = pairs.partition_by(3)
        if acts == "acts":
            await pairs.collect()
        first = await pairs.checkpoint("first", resume=True)
        later = first.partition_by(3).reduce_by_key(operator.add).join(first).sort_by(str).zip_with_index()
        if acts == "acts":
            await later.collect()
        jobs = len(ctx.jobs)
        second = await later.keys().checkpoint("second", resume=True)
        print(first.partitioner is not None, len(ctx.jobs) > jobs)
        assert (await second.first()) == (Row("a", Mode(3)), (80, 40))
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("actions", [("acts", "waits"), ("waits", "acts")])
def test_a_chain_resumes_with_another_seed_and_other_workers(run, actions):
    assert run(CHAIN, "1", actions[0]) == ["True", "True"]
    assert run(CHAIN, "2", actions[1]) == ["False", "False"]


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, n):
        return n * self.factor


def defined(source):
    namespace = {}
    exec(source, namespace)
    return namespace["step"]


CHANGES = {
    "code": lambda ctx, k: ctx.parallelize(range(4), 2).map(defined(f"step = lambda n: n * {k}")),
    "helper": lambda ctx, k: ctx.parallelize(range(4), 2).map(
        defined(f"def helper(n): return n * {k}\nstep = lambda n: helper(n)")
    ),
    "global": lambda ctx, k: ctx.parallelize(range(4), 2).map(
        defined(f"T = dict.fromkeys(range(999), {k})\nstep = lambda n: n * T[n]")
    ),
    "closure": lambda ctx, k: ctx.parallelize(range(4), 2).map(lambda n: n * k),
    "default": lambda ctx, k: ctx.parallelize(range(4), 2).map(lambda n, k=k: n * k),
    "partial": lambda ctx, k: ctx.parallelize(range(4), 2).map(partial(mul, k)),
    "built-in method": lambda ctx, k: ctx.parallelize(range(4), 2).map({n: n * k for n in range(4)}.get),
    "object": lambda ctx, k: ctx.parallelize(range(4), 2).map(Scaler(k), on="threads"),
    "broadcast": lambda ctx, k: ctx.parallelize(range(4), 2).map(
        partial(lambda shared, n: n * shared.value, ctx.broadcast(k))
    ),
    "records": lambda ctx, k: ctx.parallelize([n * k for n in range(4)], 2),
    "range": lambda ctx, k: ctx.range(0, 4 * k, k, 2),
    "reducer": lambda ctx, k: (
        ctx.parallelize([(n, v) for n in range(4) for v in (n, 0)])
        .reduce_by_key(lambda a, b: (a + b) * k, 2, lambda key: key // 2)
        .values()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("factor", "computed"), [(2, [1]), (3, [0, 1])])
async def test_resume_takes_only_partitions_of_the_same_work(
    inline_ctx, write, tmp_path, change, factor, computed
):
    switch, log = write("switch", ""), []

    def saving(k):
        rdd = CHANGES[change](inline_ctx, k).map_partitions(failing_last(log, switch, 1))
        return rdd.checkpoint(tmp_path / "saved", resume=True)

    with pytest.raises(KeyError):
        await saving(2)
    switch.unlink()
    log.clear()
    assert sorted(await (await saving(factor)).collect()) == [n * factor for n in range(4)]
    assert sorted(log) == computed
    assert not (tmp_path / "saved/_temporary").exists()


async def test_indexes_after_an_async_step_are_never_resumed(inline_ctx, write, tmp_path):
    switch, log = write("switch", ""), []

    async def available(n):
        return n > 0 or switch.exists()

    def saving():
        rdd = inline_ctx.parallelize(range(4), 2).filter(available).zip_with_index()
        return rdd.map_partitions(failing_last(log, switch, 1)).checkpoint(tmp_path / "saved", resume=True)

    with pytest.raises(KeyError):
        await saving()
    assert not (tmp_path / "saved").exists()
    switch.unlink()
    log.clear()
    assert await (await saving()).collect() == [(1, 0), (2, 1), (3, 2)]


async def test_a_whole_checkpoint_of_other_work_is_refused(inline_ctx, write, tmp_path):
    def saving(step):
        return inline_ctx.text_file(tmp_path / "in").map(step).checkpoint(tmp_path / "saved", resume=True)

    source = write("in", "a\n")
    await saving(lambda line: line.upper())
    with pytest.raises(FileExistsError, match="other steps, code or values"):
        await saving(lambda line: line.lower())
    write("in", "b\n")
    with pytest.raises(FileExistsError, match="other input files"):
        await saving(lambda line: line.upper())
    source.unlink()
    assert await (await saving(lambda line: line.upper())).collect() == ["A"]


@pytest.mark.parametrize("resume", [False, True])
async def test_overlapping_checkpoints_never_mix(inline_ctx, tmp_path, resume):
    gate = asyncio.Event()

    def saving(letter):
        async def step(n):
            if (letter, n) == ("a", 1):
                await gate.wait()
            return letter

        return inline_ctx.parallelize(range(2), 2).map(step).checkpoint(tmp_path, resume=resume)

    slow = asyncio.create_task(saving("a"))
    while not list(tmp_path.rglob("*.finished")):
        await asyncio.sleep(0.005)
    saved = await saving("b")
    gate.set()
    with pytest.raises(FileExistsError, match="finished first"):
        await slow
    assert await saved.collect() == ["b", "b"]
    assert not (tmp_path / "_temporary").exists()


@pytest.mark.parametrize("rebuilt", [False, True])
async def test_resume_goes_by_the_values_that_workers_were_sent(pctx, write, tmp_path, rebuilt):
    switch, log, table = write("switch", ""), [], {"factor": 2}

    def build():
        pairs = pctx.parallelize(range(4), 2).map(lambda n: (n, n * table["factor"]))
        return pairs.sort_by_key(True, 2).values()

    def saving(rdd):
        return rdd.map_partitions(failing_last(log, switch, 1)).checkpoint(tmp_path / "saved", resume=True)

    rdd = build()
    if rebuilt:
        await rdd.count()
        table["factor"] = 3
    with pytest.raises(KeyError):
        await saving(rdd)
    switch.unlink()
    log.clear()
    saved = await saving(build() if rebuilt else rdd)
    assert await saved.collect() == [n * table["factor"] for n in range(4)]
    assert sorted(log) == ([0, 1] if rebuilt else [1])


async def test_records_made_with_earlier_values_are_not_taken_for_the_present_ones(pctx, tmp_path):
    table = {"factor": 2}

    def build():
        return pctx.range(4).map(lambda n: n * table["factor"])

    rdd = build()
    await rdd.count()
    table["factor"] = 3
    if await (await rdd.checkpoint(tmp_path)).collect() != [0, 3, 6, 9]:
        with pytest.raises(FileExistsError, match="checkpoint_file"):
            await build().checkpoint(tmp_path, resume=True)


class Repeated(aiordd.Node):
    def __init__(self, parent, times):
        self.parent, self.times, self.sizes = parent, times, []

    async def prepare(self, run_job):
        self.sizes += map(len, await run_job(self.parent))

    async def get_partitions(self):
        self.listed = await self.parent.get_partitions()
        return self.listed

    async def compute(self, split, task):
        async for record in self.parent.iterator(split, task):
            yield [record] * self.times


class Prefixed(aiordd.TextInputFormat):
    def __init__(self, prefix, delimiter=None):
        super().__init__(delimiter=delimiter)
        self.prefix = prefix


@dataclasses.dataclass
class Reader:
    source: object

    def by_name(self, n):
        return n * self.source.RATE

    def by_string(self, n):
        return n * getattr(self.source, "rate".upper())


def settings(rate):
    module = ModuleType("settings")
    vars(module).update(__file__=__file__, RATE=rate)
    return module


def pricer(rate):
    class Pricer:
        RATE = rate

        def price(self, n):
            return n * self.RATE

    return Pricer()


def set_later(ctx, times):
    rdd = ctx.from_node(Repeated(ctx.range(3).node, 0))
    rdd.node.times = times
    return rdd


def looking_in(other):
    async def look(n):
        return await other.count()

    return look


def pairs(ctx):
    return ctx.parallelize([("a", 1), ("a", 2), ("b", 3)])


# Each is built with k = 1 and k = 2, which must be told apart.
WORK = CHANGES | {
    "built-in": lambda ctx, k: pairs(ctx).reduce_by_key([min, max][k - 1]),
    "method of a type": lambda ctx, k: ctx.parallelize("aB").map([str.upper, str.lower][k - 1]),
    "library function": lambda ctx, k: ctx.range(3).map([math.sin, math.cos][k - 1]),
    "library object": lambda ctx, k: pairs(ctx).map(itemgetter(k - 1)),
    "kind of step": lambda ctx, k: getattr(ctx.range(3), ["map", "filter"][k - 1])(bool),
    "zero value": lambda ctx, k: pairs(ctx).fold_by_key(k, max),
    "slices": lambda ctx, k: ctx.range(3, num_slices=k),
    "partitions": lambda ctx, k: pairs(ctx).group_by_key(k),
    "partitioner": lambda ctx, k: pairs(ctx).partition_by(aiordd.RangePartitioner(2, ascending=k == 1)),
    "distinct": lambda ctx, k: ctx.range(3).distinct(k),
    "order": lambda ctx, k: ctx.range(3).sort_by(str, k == 1),
    "batch size": lambda ctx, k: ctx.range(3).map_batches(list, k),
    "seed": lambda ctx, k: ctx.range(9).sample(False, 0.5, k),
    "fraction": lambda ctx, k: ctx.range(9).sample(False, k / 4),
    "fractions": lambda ctx, k: pairs(ctx).sample_by_key(False, {"a": k / 4, "b": 1}),
    "part of a split": lambda ctx, k: ctx.range(9).random_split([1, 1], 1)[k - 1],
    "command": lambda ctx, k: ctx.range(3).pipe(f"head -n {k + 5}"),
    "other side": lambda ctx, k: ctx.range(3).subtract(ctx.range(k)),
    "kind of join": lambda ctx, k: getattr(pairs(ctx), ["join", "left_outer_join"][k - 1])(pairs(ctx)),
    "class attribute": lambda ctx, k: ctx.range(3).map(pricer(k).price),
    "module setting": lambda ctx, k: ctx.range(3).map(Reader(settings(k)).by_name, on="loop"),
    "getattr": lambda ctx, k: ctx.range(3).map(Reader(settings(k)).by_string, on="loop"),
    "enum": lambda ctx, k: ctx.range(3).map(partial(mul, enum.IntEnum("Rate", {"NOW": k}).NOW), on="loop"),
    "beside a lock": lambda ctx, k: ctx.range(3).map(
        Reader(SimpleNamespace(RATE=k, lock=threading.Lock())).by_name, on="loop"
    ),
    "captured RDD": lambda ctx, k: ctx.range(3).map(looking_in(ctx.range(k))),
    "own node": lambda ctx, k: ctx.from_node(Repeated(Repeated(ctx.range(3).node, k), 1)),
    "own node's parent": lambda ctx, k: ctx.from_node(Repeated(ctx.range(k).node, 1)),
    "own node, set later": set_later,
    "path": lambda ctx, k: ctx.text_file(["in", "absent"][k - 1]),
    "with_path": lambda ctx, k: ctx.text_file("in", with_path=k == 1),
    "text option": lambda ctx, k: ctx.text_file("in", delimiter=str(k)),
    "csv option": lambda ctx, k: ctx.csv_file("in", header=k == 1),
    "json option": lambda ctx, k: ctx.json_lines("in", encoding=["utf-8", "latin-1"][k - 1]),
    "record length": lambda ctx, k: ctx.binary_records("in", k),
    "own format": lambda ctx, k: ctx.hadoop_file("in", Prefixed(k)),
    "own format's base": lambda ctx, k: ctx.hadoop_file("in", Prefixed(0, str(k))),
}


@pytest.mark.parametrize("acted", [False, True])
@pytest.mark.parametrize("build", WORK.values(), ids=WORK)
async def test_a_whole_checkpoint_stands_only_for_the_same_work(
    inline_ctx, write, tmp_path, monkeypatch, build, acted
):
    monkeypatch.chdir(tmp_path)
    write("in", "1\n2\n")
    rdd = build(inline_ctx, 1)
    if acted:
        await rdd.count()
    records = await (await rdd.checkpoint("saved")).collect()
    last_job = inline_ctx.jobs[-1].id
    with pytest.raises(FileExistsError, match=r"other steps, code or values.*checkpoint_file"):
        await build(inline_ctx, 2).checkpoint("saved", resume=True)
    await rdd.checkpoint("saved", resume=True)
    resumed = await build(inline_ctx, 1).checkpoint("saved", resume=True)
    assert inline_ctx.jobs[-1].id == last_job
    assert await resumed.collect() == await inline_ctx.checkpoint_file("saved").collect() == records


async def test_the_decimal_context_is_part_of_the_work(inline_ctx, tmp_path):
    rdd = inline_ctx.parallelize([decimal.Decimal("2.5")]).map(round)
    await rdd.checkpoint(tmp_path)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP), pytest.raises(FileExistsError):
        await rdd.checkpoint(tmp_path, resume=True)
    with decimal.localcontext():
        assert decimal.Decimal(1) / 3  # It raises a flag, which is no setting.
        await rdd.checkpoint(tmp_path, resume=True)


async def test_without_a_seed_a_sample_resumes_and_a_split_does_not(inline_ctx, tmp_path):
    numbers = inline_ctx.range(100)
    first = await numbers.sample(False, 0.5).checkpoint(tmp_path / "sample")
    again = await numbers.sample(False, 0.5).checkpoint(tmp_path / "sample", resume=True)
    assert await again.collect() == await first.collect()
    await numbers.random_split([1, 1])[0].checkpoint(tmp_path / "train")
    with pytest.raises(FileExistsError):
        await numbers.random_split([1, 1])[0].checkpoint(tmp_path / "train", resume=True)


async def test_each_source_is_compared_by_itself(inline_ctx, write, tmp_path):
    async def saved():
        rdd = inline_ctx.text_file(tmp_path / "a") + inline_ctx.text_file([tmp_path / "b", tmp_path / "c"])
        return await (await rdd.checkpoint(tmp_path / "saved", resume=True)).collect()

    a, b, c = write("a/one", "a"), write("b", "b"), write("c", "c")
    await saved()
    a.unlink()
    assert await saved() == ["a", "b", "c"]
    shutil.rmtree(a.parent)
    b.unlink()
    with pytest.raises(FileExistsError, match=r"other input files.*checkpoint_file"):
        await saved()
    c.unlink()
    assert await saved() == ["a", "b", "c"]


async def test_a_file_added_after_the_listing_is_not_taken_as_read(inline_ctx, write, tmp_path):
    rdd = inline_ctx.text_file(write("in/a", "a").parent)
    await rdd.count()
    write("in/b", "b")
    await rdd.checkpoint(tmp_path / "saved")
    with pytest.raises(FileExistsError, match="other input files"):
        await inline_ctx.text_file(tmp_path / "in").checkpoint(tmp_path / "saved", resume=True)


def absent(read, **options):
    return read("/no/such/input", ignore_missing=True, **options)


# Stored checkpoints hold these: if one changes, they no longer resume. No Python function is among them,
# since bytecode differs between versions.
GOLDEN = {
    "509e8be62fb9d3a425456d9768f308ab": lambda ctx: ctx.union(
        [ctx.range(3), ctx.parallelize([0.5] * 20, 2), ctx.empty_rdd()]
    ),
    "dc12af6c2cc7895b1c4dc382ab053439": lambda ctx: (
        ctx.range(9).map(str).filter(len).flat_map(list).map_batches(sorted, 2).glom()
    ),
    "3058b70e4efaa3cf533fdb3ecfb3aa2f": lambda ctx: (
        pairs(ctx).reduce_by_key(add).fold_by_key(0, max, 2).join(pairs(ctx)).values()
    ),
    "f63d8ad93f9d4153a613e4bceed1ad77": lambda ctx: (
        pairs(ctx).partition_by(aiordd.HashPartitioner(2)).cogroup(pairs(ctx)).keys()
    ),
    "a376cb75368024335a7db6de61faeb7e": lambda ctx: (
        ctx.range(9).distinct().subtract(ctx.range(2)).intersection(ctx.range(5))
    ),
    "a2e9a2bc772303c83a56f5e0dce0f960": lambda ctx: (
        ctx.range(9).sort_by(abs).zip_with_index().sort_by_key(False).group_by(len)
    ),
    "0e3e43bdcedf1054edb45797feacfcdc": lambda ctx: (
        ctx.range(9).sample(False, 0.5, 1).random_split([1, 3], 2)[0].repartition(2)
    ),
    "51ead879941fba91834481bad51ff996": lambda ctx: (
        absent(ctx.text_file, delimiter=";") + absent(ctx.csv_file) + absent(ctx.json_lines)
    ),
}


@pytest.mark.parametrize("fingerprint", GOLDEN)
async def test_fingerprints_stay_as_they_are(inline_ctx, tmp_path, fingerprint):
    await GOLDEN[fingerprint](inline_ctx).checkpoint(tmp_path)
    assert json.loads((tmp_path / "_checkpoint.json").read_text())["work"] == fingerprint


async def test_a_broadcast_is_compared_as_workers_got_it(pctx, tmp_path):
    async def checkpointed(sent):
        rates = {"rate": sent}
        shared = pctx.broadcast(rates)
        rates["rate"] = 9
        rdd = pctx.range(1).map(lambda _: shared.value["rate"])
        return await (await rdd.checkpoint(tmp_path, resume=True)).collect()

    assert await checkpointed(1) == await checkpointed(1) == [1]
    for other in (2, 9):
        with pytest.raises(FileExistsError):
            await checkpointed(other)

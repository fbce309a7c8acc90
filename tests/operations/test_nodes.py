"""Users' own nodes, and the five properties."""

import asyncio
import dataclasses
import gc
from operator import add

import pytest

import aiordd


@dataclasses.dataclass(frozen=True)
class Page(aiordd.Partition):
    words: tuple


class Book(aiordd.Node):
    def __init__(self, *pages):
        self.pages = pages
        self.listings = 0

    async def get_partitions(self):
        self.listings += 1
        await asyncio.sleep(0)
        return [Page(index, tuple(page.split())) for index, page in enumerate(self.pages)]

    async def compute(self, split, task):
        for word in split.words:
            yield word


class Child(aiordd.Node):
    def __init__(self, parent):
        self.parent = parent
        self.dependencies = [aiordd.OneToOneDependency(parent)]

    async def get_partitions(self):
        return await self.parent.get_partitions()


class Shouting(Child):
    async def compute(self, split, task):
        async for word in self.parent.iterator(split, task):
            yield word.upper()


async def test_a_node_of_two_methods_works_under_every_kind_of_child(ctx):
    words = ctx.from_node(Book("a b", "", "a"))
    assert await words.glom().collect() == [["a", "b"], [], ["a"]]
    assert await (words + words).coalesce(2).count_by_value() == {"a": 4, "b": 2}
    assert await words.zip(words).cartesian(words).count() == 9
    assert await words.sort_by(str).zip_with_index().collect() == [("a", 0), ("a", 1), ("b", 2)]
    assert await ctx.from_node(Shouting(words.cache().node)).collect() == ["A", "B", "A"]


async def test_partitions_are_listed_once_and_lazily(ctx):
    book = Book("a", "b")
    words = ctx.from_node(book).map(str)
    assert book.listings == 0
    assert await asyncio.gather(words.count(), words.count(), words.get_num_partitions()) == [2, 2, 2]
    assert book.listings == 1


async def test_a_failed_listing_is_tried_again(ctx):
    class Flaky(Book):
        async def get_partitions(self):
            partitions = await super().get_partitions()
            if self.listings == 1:
                raise ConnectionError("not yet")
            return partitions

    words = ctx.from_node(Flaky("a"))
    with pytest.raises(ConnectionError, match="not yet"):
        await words.collect()
    assert await words.collect() == ["a"]


async def test_batches_and_records_stand_in_for_each_other(ctx):
    class Doubling(Child):
        async def compute_batches(self, split, task):
            async for batch in self.parent.batches(split, task):
                yield []
                yield [word * 2 for word in batch]

    assert await ctx.from_node(Shouting(Doubling(Book("a b", "c")))).collect() == ["AA", "BB", "CC"]


async def test_a_node_on_the_loop_uses_live_state(ctx):
    class Draining(Child):
        on = "loop"
        seen = None

        async def compute(self, split, task):
            self.seen = asyncio.get_running_loop()
            async for word in self.parent.iterator(split, task):
                yield word

    node = Draining(Shouting(Book("a", "b")))
    assert await ctx.from_node(node).map(str.lower).collect() == ["a", "b"]
    assert node.seen is asyncio.get_running_loop()


async def test_a_node_may_be_a_dataclass(ctx):
    @dataclasses.dataclass(frozen=True)
    class Repeat(aiordd.Node):
        word: str

        async def get_partitions(self):
            return [aiordd.Partition(0)]

        async def compute(self, split, task):
            yield self.word

    @dataclasses.dataclass
    class Unhashable(aiordd.Node):
        get_partitions, compute, word = Repeat.get_partitions, Repeat.compute, "b"

    rdds = [ctx.from_node(node).cache() for node in (Repeat("a"), Repeat("a"), Unhashable())]
    assert await ctx.union(rdds).collect() == ["a", "a", "b"]


async def test_a_narrow_dependency_may_read_several_partitions(ctx):
    class Neighbours(aiordd.NarrowDependency):
        def get_parents(self, index):
            return [index, index + 1]

    class Windows(aiordd.Node):
        def __init__(self, parent):
            self.dependencies = [Neighbours(parent)]

        async def get_partitions(self):
            self.splits = await self.dependencies[0].parent.get_partitions()
            return self.splits[:-1]

        async def compute(self, split, task):
            [link] = self.dependencies
            splits = [self.splits[index] for index in link.get_parents(split.index)]
            yield [word for each in splits async for word in link.parent.iterator(each, task)]

    assert await ctx.from_node(Windows(Book("a", "b", "c"))).collect() == [["a", "b"], ["b", "c"]]


async def test_a_parent_that_is_only_kept_in_an_attribute_is_found(ctx):
    class Undeclared(Shouting):
        def __init__(self, parent):
            self.parent = parent

    words = ctx.from_node(Book("b", "a")).sort_by(str)
    assert await ctx.from_node(Undeclared(words.node)).collect() == ["A", "B"]


async def test_a_range_dependency(ctx):
    class Tail(aiordd.Node):
        def __init__(self, parent):
            self.parent = parent
            self.dependencies = [aiordd.RangeDependency(parent, 2, 0, 2)]

        async def get_partitions(self):
            return [aiordd.Partition(0), aiordd.Partition(1)]

        def compute(self, split, task):
            return self.parent.iterator(aiordd.Partition(split.index + 2), task)

    assert await ctx.from_node(Tail(Book("a", "b", "c", "d"))).collect() == ["c", "d"]


class Gathering(aiordd.Node):
    def __init__(self, parent, **options):
        self.partitioner = aiordd.HashPartitioner(2, int)
        self.dependencies = [aiordd.ShuffleDependency(parent, self.partitioner, **options)]

    async def get_partitions(self):
        return [aiordd.Partition(0), aiordd.Partition(1)]

    async def compute(self, split, task):
        async for pair in self.dependencies[0].iterator(split, task):
            yield pair


BRACKETS = aiordd.Aggregator(lambda value: f"[{value}", add, lambda a, b: f"{a}]{b}")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[(2, "a"), (0, "b"), (2, "c")], [(1, "d")]]),
        ({"key_ordering": aiordd.KeyOrdering()}, [[(0, "b"), (2, "a"), (2, "c")], [(1, "d")]]),
        ({"aggregator": BRACKETS}, [[(2, "[ac"), (0, "[b")], [(1, "[d")]]),
        (
            {"aggregator": BRACKETS, "map_side_combine": True, "key_ordering": aiordd.KeyOrdering()},
            [[(0, "[b"), (2, "[a][c")], [(1, "[d")]],
        ),
    ],
)
async def test_a_shuffle_dependency(ctx, options, expected):
    pairs = ctx.parallelize([(2, "a"), (0, "b"), (2, "c"), (1, "d")], 2)
    gathered = ctx.from_node(Gathering(pairs.node, **options))
    assert await gathered.glom().collect() == expected
    assert [type(link) for link in gathered.cogroup(gathered).dependencies] == [aiordd.OneToOneDependency] * 2


class Shares(Child):
    """Each number as a share of the total."""

    preparations = 0

    async def prepare(self, run_job):
        self.preparations += 1
        self.total = sum(await run_job(self.parent, sum))

    async def compute(self, split, task):
        async for n in self.parent.iterator(split, task):
            yield n / self.total


async def test_prepare_runs_once(ctx):
    node = Shares(ctx.parallelize([1, 3]).node)
    shares = ctx.from_node(node)
    assert node.preparations == 0
    assert await asyncio.gather(shares.collect(), shares.max()) == [[0.25, 0.75], 0.75]
    assert (await shares.sum(), node.preparations) == (1, 1)


async def test_prepare_survives_its_first_callers_cancellation(ctx):
    started, release = asyncio.Event(), asyncio.Event()

    async def held(n):
        started.set()
        await release.wait()
        return n

    node = Shares(ctx.parallelize([1, 3]).map(held).node)
    first = asyncio.create_task(ctx.from_node(node).collect())
    await started.wait()
    second = asyncio.create_task(ctx.from_node(node).collect())
    await asyncio.sleep(0.01)
    first.cancel()
    await asyncio.wait([first])
    release.set()
    assert (await second, node.preparations) == ([0.25, 0.75], 1)


async def test_a_failed_prepare_is_tried_again(ctx):
    outcomes = [1, ConnectionError("not yet")]

    def flaky(n):
        if isinstance(outcomes[-1], Exception):
            raise outcomes.pop()
        return n

    shares = ctx.from_node(Shares(ctx.parallelize([4], 1).map(flaky, on="loop").node))
    with pytest.raises(ConnectionError):
        await shares.collect()
    assert await shares.collect() == [1]


async def test_every_rdd_shows_the_five_properties(ctx):
    class Shelved(Book):
        async def preferred_locations(self, split):
            return [f"shelf-{split.index}.invalid"]

    words = ctx.from_node(Shelved("a", "b"))
    pairs = words.key_by(len)
    grouped = pairs.group_by_key(3)
    assert await words.get_partitions() == [Page(0, ("a",)), Page(1, ("b",))]
    assert (list(words.dependencies), words.partitioner) == ([], None)
    assert [(type(d), d.parent) for d in pairs.dependencies] == [(aiordd.OneToOneDependency, words.node)]
    assert [(type(d), d.parent) for d in grouped.dependencies] == [(aiordd.ShuffleDependency, pairs.node)]
    assert grouped.partitioner == aiordd.HashPartitioner(3)
    assert await pairs.preferred_locations(aiordd.Partition(1)) == ["shelf-1.invalid"]
    assert await grouped.preferred_locations(aiordd.Partition(1)) == []
    both = words + pairs
    await both.get_partitions()
    assert [list(link.get_parents(3)) for link in both.dependencies] == [[], [1]]


async def test_the_task_context(ctx):
    def describe(_):
        task = aiordd.TaskContext.get()
        return task.stage_id, task.partition_id, task.attempt, task.input_file

    assert aiordd.TaskContext.get() is None
    numbers = ctx.range(2, num_slices=2)
    for on in ("workers", "loop", "threads"):
        assert [row[1:] for row in await numbers.map(describe, on=on).collect()] == [
            (0, 0, None),
            (1, 0, None),
        ]
    stages = numbers.key_by(lambda n: describe(n)[0]).partition_by(1).keys()
    [(before, after)] = set(await stages.map(lambda stage: (stage, describe(0)[0])).collect())
    assert before != after


async def test_metrics_count_what_was_read(ctx):
    def records_read(records):
        return [(len(list(records)), aiordd.TaskContext.get().metrics.records_read)]

    assert await ctx.range(10, num_slices=2).map_partitions(records_read).collect() == [(5, 5)] * 2


@pytest.mark.parametrize("ending", ["success", "failure", "early stop"])
async def test_a_node_is_closed_and_its_callbacks_run_however_it_ends(ctx, ending):
    events = []

    class Reader(Book):
        on = "loop"

        async def compute(self, split, task):
            async def last():
                events.append("registered first")

            task.on_complete(last)
            task.on_complete(lambda: events.append("registered second"))
            try:
                yield "a"
                while ending != "success":
                    yield "b"
            finally:
                events.append("closed")

    words = ctx.from_node(Reader(""))
    if ending == "failure":
        with pytest.raises(ValueError, match="invalid literal"):
            await words.map(int).collect()
    else:
        assert await (words.collect() if ending == "success" else words.take(1)) == ["a"]
    assert events == ["closed", "registered second", "registered first"]


async def test_mistakes_in_a_node_are_named(ctx):
    class NoCompute(aiordd.Node):
        async def get_partitions(self):
            return [aiordd.Partition(0)]

    class Plain(NoCompute):
        def compute(self, split, task):
            yield 1

    class Returning(NoCompute):
        async def compute(self, split, task):
            return [1]

    class Misnumbered(Book):
        async def get_partitions(self):
            return [aiordd.Partition(1)]

    class Misplaced(Book):
        on = "gpu"

    for node, message in [
        (aiordd.Node(), "must define get_partitions"),
        (NoCompute(), "NoCompute must define compute"),
        (Plain(), r"Plain\.compute must be an `async def` that yields"),
        (Returning(), r"Returning\.compute must be an `async def` that yields"),
        (Misnumbered(), "indexed from 0"),
        (Misplaced("a"), r"Misplaced\.on must be"),
    ]:
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
            await ctx.from_node(node).collect()


class ShuffleReader(aiordd.Node):
    def __init__(self, *dependencies):
        self.dependencies = dependencies

    async def get_partitions(self):
        return [aiordd.Partition(0), aiordd.Partition(1)]

    async def compute(self, split, task):
        for dependency in self.dependencies:
            async for pair in dependency.iterator(split, task):
                yield pair


async def test_a_shuffle_may_be_listed_twice_and_read_by_several_nodes(ctx):
    calls = []

    async def call(n):
        calls.append(n)
        return n, n

    shuffle = aiordd.ShuffleDependency(ctx.range(100).map(call).node, aiordd.HashPartitioner(2))
    first, second = ctx.from_node(ShuffleReader(shuffle, shuffle)), ctx.from_node(ShuffleReader(shuffle))
    assert (await first.count(), await second.count()) == (200, 100)
    del first
    gc.collect()
    assert await (second + ctx.from_node(ShuffleReader(shuffle))).count() == 200
    assert len(calls) == 100

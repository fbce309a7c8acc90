"""Functions see the service's state, and their errors come back as the user's own."""

import dataclasses
import errno
import functools
import json
import logging
import socket
import threading
import traceback
from operator import add

import pytest

import aiordd

PRICES = {}
LOCK = threading.Lock()


def price_of(item):
    return PRICES[item]


def with_tax(item):
    return price_of(item) * 2


@functools.cache
def cached_price(item):
    return PRICES[item]


def locked(n):
    with LOCK:
        return n


@pytest.mark.parametrize("function", [price_of, cached_price, functools.partial(price_of)])
async def test_functions_carry_the_globals_that_they_name(ctx, monkeypatch, function):
    for price in (3, 4):
        monkeypatch.setitem(PRICES, "tea", price)
        assert await ctx.parallelize(["tea"]).map(function).collect() == [price]
        assert await ctx.parallelize(["tea"]).map(with_tax).collect() == [2 * price]


async def test_a_step_is_pickled_at_its_first_action(ctx):
    factor = [1]
    scaled = ctx.parallelize([1]).map(lambda n: n * factor[0])
    factor[0] = 2
    assert await scaled.collect() == [2]
    factor[0] = 3
    assert await scaled.collect() == [2]
    assert await scaled.map(lambda n: n * factor[0]).collect() == [6]


async def test_a_worker_changes_only_its_own_copy(ctx):
    seen = []
    await ctx.range(3).foreach(lambda n: seen.append(n))
    assert seen == []


async def test_any_callable_serves(ctx):
    class Scale:
        def __init__(self, by):
            self.by = by

        def __call__(self, n):
            return n * self.by

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    steps = ctx.parallelize([3]).map(factorial).map(Scale(2)).map(Scale(5).__call__).map(str)
    assert await steps.map(json.loads).map("<{}>".format).map(lambda s, end="!": s + end).first() == "<60>!"


async def test_a_large_capture_points_to_broadcast(ctx, caplog):
    table = bytes(2 << 20)
    with caplog.at_level(logging.WARNING, "aiordd"):
        assert await ctx.range(2).map(lambda n: len(table)).collect() == [2 << 20] * 2
    assert ["broadcast" in message for message in caplog.messages] == [True]


async def test_what_cannot_travel_is_named_with_the_ways_out(ctx):
    lock, numbers = threading.Lock(), ctx.range(3)

    class Service:
        def __init__(self, connection):
            self.connection = connection

        def handle(self, n):
            return n

    with socket.socket() as connection:
        for name, rdd in [
            ("`lock`", numbers.map(lambda n: lock.locked())),
            ("`LOCK`", numbers.map(lambda n: locked(n))),
            ("`guard`", numbers.filter(lambda n, guard=lock: n)),
            ("`self.connection`", numbers.map(Service(connection).handle)),
            ("`lock`", numbers.map_partitions(lambda _: [lock.locked()])),
            ("`lock`", numbers.key_by(str).reduce_by_key(lambda a, b: lock)),
            ("`lock`", numbers.key_by(str).partition_by(2, lambda key: lock.locked())),
        ]:
            with pytest.raises(aiordd.ShippingError, match="on=") as caught:
                await rdd.collect()
            assert name in str(caught.value)
    assert await numbers.map(lambda n: lock.locked(), on="threads").collect() == [False] * 3


async def test_an_rdd_or_a_context_inside_a_function_is_named(ctx):
    other = ctx.range(2)
    with pytest.raises(aiordd.ShippingError, match="`other`"):
        await ctx.range(2).map(lambda n: other.name).collect()
    with pytest.raises(aiordd.ShippingError, match="`ctx`"):
        await ctx.range(2).map(lambda n: ctx.default_parallelism).collect()


async def test_a_record_that_cannot_travel_is_named(ctx):
    with pytest.raises(aiordd.ShippingError, match=r"record cannot travel.*generator"):
        await ctx.range(2).map(lambda n: (c for c in "ab")).collect()
    with pytest.raises(aiordd.ShippingError, match=r"record cannot travel.*lock"):
        await ctx.parallelize([threading.Lock()]).count()


async def is_ok(n):
    return False


PLAIN_STEPS = {
    "filter": lambda rdd: rdd.filter(lambda n: is_ok(n)).collect(),
    "map": lambda rdd: rdd.map(lambda n: is_ok(n)).count(),
    "flat_map": lambda rdd: rdd.flat_map(lambda n: is_ok(n)).count(),
    "map_values": lambda rdd: rdd.key_by(str).map_values(lambda n: is_ok(n)).count(),
    "key_by": lambda rdd: rdd.key_by(lambda n: is_ok(n)).count(),
    "map_batches": lambda rdd: rdd.map_batches(lambda n: is_ok(n), 2).count(),
    "map_partitions": lambda rdd: rdd.map_partitions(lambda n: is_ok(n)).count(),
    "foreach": lambda rdd: rdd.foreach(lambda n: is_ok(n)),
    "foreach_partition": lambda rdd: rdd.foreach_partition(lambda n: is_ok(n)),
}


@pytest.mark.parametrize("run", PLAIN_STEPS.values(), ids=PLAIN_STEPS)
async def test_an_awaitable_from_a_plain_step_is_refused(ctx, run):
    with pytest.raises(TypeError, match="concurrency="):
        await run(ctx.range(3))


class EveryOther(aiordd.Partitioner):
    def __init__(self, function):
        super().__init__(2)
        self.function = function

    def get_partition(self, key):
        return self.function(key) % 2


# Every place that calls a user's function, given `f` of one number.
CALLERS = {
    "map": lambda rdd, f: rdd.map(f).collect(),
    "map on the loop": lambda rdd, f: rdd.map(f, on="loop").collect(),
    "map in threads": lambda rdd, f: rdd.map(f, on="threads").collect(),
    "filter": lambda rdd, f: rdd.filter(f).count(),
    "flat_map": lambda rdd, f: rdd.flat_map(lambda n: [f(n)]).collect(),
    "map_partitions": lambda rdd, f: rdd.map_partitions(lambda ns: [f(n) for n in ns]).collect(),
    "before map_partitions": lambda rdd, f: rdd.map(f).map_partitions(list).collect(),
    "before a cache": lambda rdd, f: rdd.map(f).cache().collect(),
    "before a pipe": lambda rdd, f: rdd.map(f).pipe("cat").collect(),
    "before zip_with_index": lambda rdd, f: (rdd.map(f) + rdd).zip_with_index().collect(),
    "reduce_by_key": lambda rdd, f: rdd.map(lambda n: (0, n)).reduce_by_key(lambda a, b: f(b)).collect(),
    "create_combiner": lambda rdd, f: rdd.key_by(str).combine_by_key(f, add, add).collect(),
    "partition_func": lambda rdd, f: rdd.key_by(int).partition_by(2, f).collect(),
    "partitioner": lambda rdd, f: rdd.key_by(int).partition_by(EveryOther(f)).collect(),
    "sort_by": lambda rdd, f: rdd.sort_by(f).collect(),
    "keyfunc": lambda rdd, f: rdd.key_by(int).sort_by_key(True, 2, f).collect(),
    "keyfunc in one partition": lambda rdd, f: rdd.key_by(int).sort_by_key(True, 1, f).collect(),
    "reduce": lambda rdd, f: rdd.reduce(lambda a, b: f(b)),
    "last merge": lambda rdd, f: rdd.aggregate(0, max, lambda a, b: f(2)),
    "local merge": lambda rdd, f: (rdd + rdd).key_by(str).reduce_by_key_locally(lambda a, b: f(b)),
    "top": lambda rdd, f: rdd.top(1, f),
    "top of several": lambda rdd, f: rdd.top(4, f),
    "max": lambda rdd, f: rdd.max(f),
    "take": lambda rdd, f: rdd.map(f).take(4),
    "foreach": lambda rdd, f: rdd.foreach(f),
}


def failing_with(make_error):
    def fail_on_the_third(n):
        if n == 2:
            raise make_error()
        return n

    return fail_on_the_third


@pytest.mark.parametrize("run", CALLERS.values(), ids=CALLERS)
async def test_an_error_is_the_users_own_wherever_it_is_raised(ctx, run):
    numbers = ctx.range(5, num_slices=1)
    for kind in (KeyError, TypeError, ValueError, BrokenPipeError):
        with pytest.raises(kind) as caught:
            await run(numbers, failing_with(functools.partial(kind, "mine")))
        assert (type(caught.value), caught.value.args) == (kind, ("mine",))
        assert "fail_on_the_third" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("run", CALLERS.values(), ids=CALLERS)
async def test_the_end_of_an_iterator_fails_the_job_and_drops_no_rows(ctx, run):
    for kind in (StopIteration, StopAsyncIteration):
        with pytest.raises(RuntimeError, match=kind.__name__):
            await run(ctx.range(5, num_slices=1), failing_with(kind))


async def test_exiting_fails_only_the_job(ctx):
    with pytest.raises(RuntimeError, match="SystemExit"):
        await ctx.range(5).map(failing_with(SystemExit)).collect()
    assert await ctx.range(5).count() == 5


@pytest.mark.parametrize("size", [10, 20_000])
async def test_the_note_names_the_step_its_line_and_the_partition(ctx, size):
    numbers = ctx.range(size, num_slices=2).map(abs)
    inverses = numbers.map(lambda n: 1 / (size - 1 - n))
    with pytest.raises(ZeroDivisionError) as caught:
        await inverses.filter(bool).key_by(round).reduce_by_key(add).collect()
    [note] = caught.value.__notes__
    assert f"map at {__file__}:" in note
    assert "partition 1" in note
    assert "inverses = numbers.map(" in note
    assert traceback.extract_tb(caught.value.__traceback__)[-1].line.startswith("inverses = ")


async def test_errors_in_every_partition_give_one_error(ctx):
    with pytest.raises(ZeroDivisionError):
        await ctx.range(8, num_slices=8).map(lambda n: n / 0).collect()


class RejectedError(Exception):
    def __init__(self, order, *, reason):
        super().__init__(f"order {order}: {reason}")
        self.order, self.lock = order, threading.Lock()


@dataclasses.dataclass
class QuotaError(Exception):
    used: int


ERRORS = {
    "required arguments": (lambda: RejectedError(7, reason="late"), "order"),
    "dataclass": (lambda: QuotaError(used=3), "used"),
    "os": (lambda: FileNotFoundError(errno.ENOENT, "gone", "a.txt"), "filename"),
    "unicode": (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object"),
    "json": (lambda: json.JSONDecodeError("bad", "{x", 1), "pos"),
    "import": (lambda: ModuleNotFoundError("none", name="spam"), "name"),
    "syntax": (lambda: SyntaxError("bad", ("f.py", 3, 1, "x =")), "lineno"),
    "timeout": (lambda: TimeoutError("slow"), "args"),
    "group": (lambda: ExceptionGroup("two", [KeyError(1), ValueError(2)]), "message"),
}


@pytest.mark.parametrize(("make", "attribute"), ERRORS.values(), ids=ERRORS)
async def test_an_error_keeps_its_type_message_and_attributes(ctx, make, attribute):
    expected = make()
    with pytest.raises(type(expected)) as caught:
        await ctx.range(5).map(failing_with(make)).collect()
    assert (type(caught.value), str(caught.value)) == (type(expected), str(expected))
    assert getattr(caught.value, attribute) == getattr(expected, attribute)


async def test_a_local_error_class_and_its_cause_come_home(ctx):
    class UnknownError(Exception):
        pass

    def look_up(key):
        try:
            return {}[key]
        except KeyError as error:
            raise UnknownError(key) from error

    with pytest.raises(UnknownError) as caught:
        await ctx.parallelize(["k"]).map(look_up).collect()
    assert repr(caught.value.__cause__) == "KeyError('k')"


async def test_5000_chained_maps(ctx):
    rdd = ctx.range(3, num_slices=1)
    for _ in range(5000):
        rdd = rdd.map(lambda n: n + 1)
    assert await rdd.collect() == [5000, 5001, 5002]


async def test_5000_chained_unions(ctx):
    rdd = one = ctx.range(1, 2, num_slices=1)
    for _ in range(5000):
        rdd = rdd + one
    assert await rdd.coalesce(2).sum() == 5001


async def test_long_chains_of_steps_that_do_not_fuse(ctx):
    rdd = ctx.range(3, num_slices=1)
    for _ in range(150):
        rdd = rdd.map_partitions(iter).flat_map(lambda n: [n + 1]).coalesce(1) + ctx.empty_rdd()
    assert await rdd.collect() == [150, 151, 152]


async def test_a_long_chain_of_shuffles(ctx):
    rdd = ctx.parallelize([(0, 1)], 1)
    for _ in range(150):
        rdd = rdd.map(lambda pair: (pair[0] + 1, pair[1])).reduce_by_key(add, 1)
    assert await rdd.collect() == [(150, 1)]

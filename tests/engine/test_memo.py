import asyncio
import dataclasses
import datetime
import decimal
import enum
import itertools
import os
import random
import sqlite3
import stat
import subprocess
import sys
import threading
import types
import uuid
from collections import Counter, OrderedDict, namedtuple
from contextlib import closing
from functools import partial
from pathlib import Path

import attrs
import httpx
import psutil
import pydantic
import pytest
import starlette.datastructures
from probes import note, notes, until

import aiordd


class Supplier:
    def __init__(self, answer=lambda record: record):
        self.answer, self.bill = answer, []

    async def __call__(self, record):
        self.bill.append(record)
        await asyncio.sleep(0)
        return self.answer(record)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "memo.db"


@pytest.fixture
def memo(path):
    return aiordd.Memo(path, "v1")


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def test_only_new_records_are_paid_for(ctx, memo, path):
    square = Supplier(lambda n: {"square": n * n, "padding": "x" * 100 * n})
    first = await ctx.range(300).map(square, memo=memo).collect()
    again = await ctx.range(400, num_slices=7).map(square, memo=aiordd.Memo(path, "v1")).collect()
    assert again == [square.answer(n) for n in range(400)]
    assert first == again[:300]
    assert sorted(square.bill) == list(range(400))
    assert ctx.jobs[-1].metrics.memo_hits == 300
    await ctx.range(5).map(square, memo=aiordd.Memo(path, "v2")).collect()
    assert len(square.bill) == 405


async def test_the_file_is_private_and_closed_after_the_job(inline_ctx, tmp_path):
    async def modes(_):
        return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}

    folder = tmp_path / "new"
    seen = await inline_ctx.range(1).map(modes, memo=aiordd.Memo(folder / "m", "v1")).first()
    assert set(seen.values()) == {0o600}
    await until(lambda: not [t for t in threading.enumerate() if t.name.startswith("aiordd-memo")])
    assert os.listdir(folder) == ["m"]
    assert not [file for file in psutil.Process().open_files() if str(folder) in file.path]


async def test_every_kind_of_step(ctx, path):
    async def upto(n):
        bill.append(n)
        for i in range(n * 1000):
            yield {"i": i}

    bill, odd, lock = [], Supplier(lambda n: n % 2 and threading.Lock()), Supplier(lambda _: threading.Lock())
    twice, numbers, pairs = Supplier(lambda n: [n, n]), ctx.range(3), ctx.parallelize([("a", 1), ("b", 1)])
    for _ in range(2):
        assert await numbers.filter(odd, memo=aiordd.Memo(path, "odd")).collect() == [1]
        await numbers.foreach(lock, memo=aiordd.Memo(path, "lock"))
        assert await numbers.flat_map(upto, memo=aiordd.Memo(path, "upto")).count() == 3000
        memo = aiordd.Memo(path, "twice")
        assert await pairs.map_values(twice, memo=memo).collect() == [("a", [1, 1]), ("b", [1, 1])]
        assert await pairs.flat_map_values(twice, memo=memo).keys().collect() == ["a", "a", "b", "b"]
    assert sorted(bill) == sorted(odd.bill) == sorted(lock.bill) == [0, 1, 2]
    assert twice.bill == [1, 1]


async def test_a_foreach_leaves_no_result_for_a_map(inline_ctx, memo):
    await inline_ctx.range(2).foreach(same := Supplier(), memo=memo)
    assert await inline_ctx.range(2).map(same, memo=memo).collect() == [0, 1]


@pytest.mark.parametrize("on", ["workers", "threads", "loop"])
async def test_plain_functions(ctx, path, on):
    def negate(n):
        note(path.with_name("bill"), n)
        return -n

    for _ in range(2):
        assert await ctx.range(50).map(negate, on=on, memo=aiordd.Memo(path, "v1")).sum() == -1225
    assert len(notes(path.with_name("bill"))) == 50


async def test_equal_records_in_flight_share_a_call_and_get_their_own_copies(ctx, path):
    boxed = Supplier(lambda n: [n])
    jobs = [ctx.parallelize([0, 1] * 200, 3).map(boxed, memo=aiordd.Memo(path, "v1")) for _ in range(3)]
    results = await asyncio.gather(*(job.collect() for job in jobs))
    assert results == [[[0], [1]] * 200] * 3
    assert sorted(boxed.bill) == [0, 1]
    assert len(set(map(id, results[0]))) == 400


async def test_a_cancelled_jobs_call_is_taken_over(inline_ctx, memo):
    async def slow_once(n):
        bill.append(n)
        await asyncio.sleep(100 if len(bill) == 1 else 0)
        return n

    bill, step = [], inline_ctx.parallelize([7], 1).map(slow_once, memo=memo)
    first = asyncio.create_task(step.collect())
    await until(lambda: bill)
    second = asyncio.create_task(step.collect())
    await asyncio.sleep(0.02)
    first.cancel()
    assert await second == [7]


async def test_a_hit_spends_no_permit_and_no_rate(ctx, memo):
    await ctx.range(200).map(same := Supplier(), memo=memo).count()
    async with aiordd.Limit(concurrency=1, rate=0.001) as limit:
        assert await ctx.range(200).map(same, memo=memo, limit=limit, rate=0.001).count() == 200


async def test_concurrency_still_bounds_the_calls(ctx, memo):
    async def call(n):
        flying.add(n)
        peaks.append(len(flying))
        await asyncio.sleep(0.002)
        flying.remove(n)

    flying, peaks = set(), []
    await ctx.range(100, num_slices=4).foreach(call, memo=memo, concurrency=3)
    assert max(peaks) == 3


async def test_failures_are_not_kept_and_free_their_permits(ctx, memo):
    limit, inverse = aiordd.Limit(concurrency=1), Supplier(lambda n: 1 // (n % 2))
    step = ctx.range(6, num_slices=1).map(inverse, memo=memo, limit=limit, on_error="skip", max_errors=3)
    assert await step.count() == 3
    with pytest.raises(ZeroDivisionError):
        await ctx.range(1).map(inverse, memo=memo, limit=limit).count()
    inverse.answer, inverse.bill = str, []
    assert await step.collect() == ["0", 1, "2", 1, "4", 1]
    assert inverse.bill == [0, 2, 4]


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: object


@attrs.define
class Spot:
    x: object


class Model(pydantic.BaseModel):
    x: int


Row = namedtuple("Row", "x")
NOON = datetime.datetime(2027, 1, 4, 12)
DIFFERENT = [
    *(1, "1", b"1", 1.0, True, None, "None", Colour.RED, decimal.Decimal(1), [1], (1,), {1}, [[1]], 10**5000),
    *(
        {1: 1},
        {"1": 1},
        {"x": 1},
        Point(1),
        Point("1"),
        Spot(1),
        Model(x=1),
        Row(1),
        ["a,b"],
        ["a", "b"],
        "\ud800",
    ),
    *(NOON, NOON.date(), NOON.time(), NOON.replace(tzinfo=datetime.UTC), uuid.UUID(int=1), Path("1"), [], {}),
]


async def test_records_that_differ_have_different_keys(inline_ctx, memo):
    numbers = itertools.count()
    step = inline_ctx.parallelize(DIFFERENT).map(Supplier(lambda _: next(numbers)), memo=memo)
    assert sorted(first := await step.collect()) == list(range(len(DIFFERENT)))
    assert await step.collect() == first


async def test_the_order_of_dicts_and_sets_does_not_matter(inline_ctx, memo):
    records = [{"a": {"x": 1, "y": 2}, "b": {0, 8}}, OrderedDict(b={8, 0}, a={"y": 2, "x": 1})]
    await inline_ctx.parallelize(records).foreach(supplier := Supplier(), memo=memo)
    assert len(supplier.bill) == 1


async def test_stored_keys_do_not_change(inline_ctx, memo, path):
    await (
        inline_ctx.parallelize([{"b": [1, 2.5, None], "a": ("é", NOON, Point(True))}])
        .map(repr, memo=memo)
        .count()
    )
    assert sql(path, "SELECT hex(key) FROM results") == [("81AD5700433CC2493378C16C81F97D29",)]


async def test_a_record_with_no_form_asks_for_a_key(inline_ctx, memo, path):
    records = inline_ctx.parallelize([{"id": 1, "range": range(n)} for n in range(2)], 1)
    with pytest.raises(aiordd.MemoError, match=r"a range has no form.*key="):
        await records.foreach(supplier := Supplier(), memo=memo, on_error="skip", max_errors=9)
    await records.foreach(supplier, memo=aiordd.Memo(path, "v1", key=lambda record: record["id"]))
    assert len(supplier.bill) == 1


@pytest.mark.parametrize("make", [threading.Lock, object])
async def test_a_result_that_cannot_be_kept_fails_the_job(inline_ctx, memo, make):
    supplier = Supplier(lambda _: [make()])
    with pytest.raises(aiordd.MemoError, match="cannot keep"):
        await inline_ctx.range(1).map(supplier, memo=memo, retries=3, on_error=print).count()
    assert supplier.bill == [0]


async def test_what_was_not_run_or_was_refilled_is_not_kept(inline_ctx, memo, path):
    async def refill(_):
        row = {}
        for row["n"] in range(3):
            yield row

    with pytest.raises(TypeError, match="use flat_map"):
        await inline_ctx.range(1).foreach(refill, memo=memo)
    with pytest.raises(ValueError, match="reuses one dict"):
        await inline_ctx.range(1).flat_map(refill, memo=memo).count()
    assert sql(path, "SELECT * FROM results") == []


async def test_one_name_is_for_one_function_until_another_adopts_it(inline_ctx, memo, path):
    numbers = inline_ctx.range(1)
    for factor in (2, 3):
        await numbers.map(lambda n, factor=factor: n * factor, memo=aiordd.Memo(path, "lambda")).count()
    await numbers.map(abs, memo=memo).count()
    with pytest.raises(aiordd.MemoError, match=r"results of abs in builtins, not of hex.*adopt=True"):
        await numbers.map(abs, memo=memo).map(hex, memo=memo).count()
    assert await numbers.map(hex, memo=aiordd.Memo(path, "v1", adopt=True)).collect() == [0]
    assert await numbers.map(hex, memo=memo).collect() == [0]


def logged(function):
    def wrapper(n):
        return function(n)

    return wrapper


class Pricer:
    def run(self, n):
        return n


class OtherPricer(Pricer):
    pass


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda n: n + 1, lambda n: n - 1),
        (lambda n: n * 1, lambda n: n * 1.0),
        (lambda n: [m + 1 for m in [n]], lambda n: [m + 2 for m in [n]]),
        [lambda n, f=f: f(n) for f in (abs, hex)],
        (logged(abs), logged(hex)),
        (partial(asyncio.to_thread, abs), partial(asyncio.to_thread, hex)),
        (partial(max, 1), partial(min, 1)),
        (partial(max, 1), partial(max, 1, key=abs)),
        (Pricer().run, OtherPricer().run),
    ],
)
async def test_functions_of_one_qualname_are_told_apart(inline_ctx, memo, path, one, other):
    await inline_ctx.range(1).map(one, memo=memo).count()
    with pytest.raises(aiordd.MemoError, match="has the results of"):
        await inline_ctx.range(1).map(other, memo=memo).count()


async def test_a_proxy_for_remote_calls_can_be_the_function(inline_ctx, memo):
    class Proxy:
        def __getattr__(self, name):
            return Proxy()

        def __call__(self, n):
            return n

    assert await inline_ctx.range(3).map(Proxy().price, on="threads", memo=memo).sum() == 3


def defining(*codes, use=0):
    """A module with a `fetch` for each of `codes`, of which it uses one."""
    forms = [code if "lambda" in code else f"0\ndef fetch(n): return {code}" for code in codes]
    return (
        "all = []\n" + "".join(f"fetch = {form}\nall += [fetch]\n" for form in forms) + f"fetch = all[{use}]"
    )


CAPTURING = """
def make(log=print):
    def fetch(n):
        return {}
    return fetch
fetch = make()
"""
WRAPPED = "import functools\n{}\nfetch = functools.wraps(fetch)(lambda n, f=fetch: f(n))"
CALLABLE = "class Fetch:\n    def __call__(self, n): return {}\nfetch = Fetch()"
ONE, TWO, A, B, C, D = defining("1"), defining("2"), *(f"lambda n: {n}" for n in range(1, 5))
# The file and text of each run, whether the first file has gone by the second, and if that is the same call.
RUNS = {
    "an edit": ("a/job", ONE, "a/job", "\n" + TWO, False, True),
    "a move": ("a/job", ONE, "b/job", ONE, True, True),
    "a move and an edit": ("a/job", ONE, "b/job", TWO, True, True),
    "a copy": ("a/job", ONE, "b/job", ONE, False, True),
    "a decorator": ("a/job", ONE, "a/job", WRAPPED.format(ONE), False, True),
    "a new helper": ("a/job", CAPTURING.format(1), "a/job", CAPTURING.format("log(n)"), False, True),
    "an edited lambda": ("a/job", defining(A, B), "a/job", defining(C, B), False, True),
    "edited lambdas": ("a/job", defining(A, B), "b/job", defining(C, D), True, True),
    "another file": ("a/job", ONE, "a/other", TWO, True, False),
    "another file with equal code": ("a/job", ONE, "a/other", ONE, False, False),
    "another decorated file": ("a/job", WRAPPED.format(ONE), "a/other", WRAPPED.format(TWO), False, False),
    "another folder": ("a/job", ONE, "b/job", TWO, False, False),
    "another object": ("a/job", CALLABLE.format(1), "b/job", CALLABLE.format(2), False, False),
    "another def": ("a/job", defining("1", "2"), "a/job", defining("1", "2", use=1), False, False),
    "a new def": ("a/job", ONE, "a/job", defining("1", "2", use=1), False, False),
    "another lambda": ("a/job", defining(A, B), "a/job", defining(C, B, use=1), False, False),
    "another edited lambda": ("a/job", defining(A, B), "a/job", defining(C, D, use=1), False, False),
}


@pytest.mark.parametrize("case", RUNS)
async def test_a_later_run_is_the_same_function_or_is_refused(inline_ctx, memo, tmp_path, monkeypatch, case):
    def run(name, text):
        (file := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
        file.write_text(text)
        monkeypatch.setitem(sys.modules, file.stem, module := types.ModuleType(file.stem))
        module.__file__ = str(file)
        exec(compile(text, file, "exec"), vars(module))
        return inline_ctx.range(1).map(module.fetch, on="loop", memo=memo).collect()

    first, first_text, second, second_text, is_gone, is_same = RUNS[case]
    assert await run(first, first_text) == [1]
    if is_gone:
        (tmp_path / f"{first}.py").unlink()
    if is_same:
        assert await run(second, second_text) == [1]
    else:
        with pytest.raises(aiordd.MemoError, match="has the results of"):
            await run(second, second_text)


def test_two_scripts_are_two_functions(tmp_path):
    def run(name):
        (tmp_path / name).write_text(BACKFILL)
        return subprocess.run([sys.executable, tmp_path / name, tmp_path, "0", "3", "0"], capture_output=True)

    assert int(run("one.py").stdout) == 5
    assert b"one.py, not of call in " in run("other.py").stderr


def test_a_lambda_with_no_source_is_known_by_its_code(path):
    script = """import asyncio, sys, aiordd
async def main():
    async with aiordd.Context(workers=1, executor="inline") as ctx:
        memo = aiordd.Memo(sys.argv[1], "v1")
        await ctx.range(2).map(lambda n: [m in {"a", "b", "c", 1} for m in [n]], memo=memo).count()
        print(ctx.jobs[-1].metrics.memo_hits)
asyncio.run(main())"""
    for run, hits in enumerate([0, 2]):
        command = [sys.executable, "-c", "\n" * run + script, path]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": str(run)})
        assert int(output) == hits
    other = subprocess.run(
        [sys.executable, "-c", script.replace("m in {", "m not in {"), path], capture_output=True
    )
    assert b"has the results of" in other.stderr


class Patch(pydantic.BaseModel):
    email: str | None = None
    _tenant: int = 0


async def test_all_that_a_model_holds_is_in_its_key(inline_ctx, memo):
    patches = [Patch(), Patch(email=None), Patch()]
    patches[2]._tenant = 1
    supplier = Supplier(lambda patch: (patch.model_dump(exclude_unset=True), patch._tenant))
    sent = await inline_ctx.parallelize(patches).map(supplier, memo=memo).collect()
    assert sent == [({}, 0), ({"email": None}, 0), ({}, 1)]


def foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE results (mine)")


DAMAGES = {
    "not a memo": lambda path: path.write_text("id,name\n" * 99),
    "another program": foreign,
    "format 2": lambda path: sql(path, "PRAGMA user_version = 2"),
    "damaged": lambda path: path.write_bytes(path.read_bytes()[:-5000]),
    "checksum": lambda path: path.write_bytes(path.read_bytes().replace(b"right", b"wrong")),
    "is damaged": lambda path: path.write_bytes(b"x"),
}


@pytest.mark.parametrize("cause", DAMAGES)
async def test_a_damaged_or_foreign_file_is_refused_and_left_alone(inline_ctx, memo, path, cause):
    supplier = Supplier(lambda _: "right")
    step = inline_ctx.range(500).map(supplier, memo=memo, on_error="skip", max_errors=500)
    await step.count()
    DAMAGES[cause](path)
    before = path.read_bytes()
    with pytest.raises(aiordd.MemoError, match=cause):
        await step.count()
    assert (path.read_bytes(), len(supplier.bill)) == (before, 500)


async def test_wrong_arguments(inline_ctx, memo, path):
    with pytest.raises(ValueError, match="a result for each record"):
        inline_ctx.range(1).map_batches(list, 5, memo=memo)
    with pytest.raises(ValueError, match="a result for each record"):
        await inline_ctx.range(1).foreach_batch(list, 5, memo=memo)
    with pytest.raises(TypeError, match=r"aiordd\.Memo"):
        inline_ctx.range(1).map(abs, memo=path)
    with pytest.raises(TypeError, match="name must be"):
        aiordd.Memo(path, abs)
    with pytest.raises(ValueError, match="this machine"):
        aiordd.Memo("s3://bucket/memo", "v1")
    with pytest.raises(aiordd.MemoError, match="cannot be used"):
        await inline_ctx.range(1).map(abs, memo=aiordd.Memo(path.parent, "v1")).count()


BACKFILL = """
import asyncio, os, signal, sys, aiordd

folder, first, count, fatal = sys.argv[1], *map(int, sys.argv[2:])
bill = os.open(folder + "/bill", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

async def call(n):
    global fatal
    os.write(bill, b"%d " % n)
    if (fatal := fatal - 1) == 0:
        asyncio.get_running_loop().call_later(n % 7 / 5000, os.kill, os.getpid(), signal.SIGKILL)
    await asyncio.sleep(n % 3 / 1000)
    return n * n

async def main():
    async with aiordd.Context(workers=2, executor="inline", scratch_dir=folder) as ctx:
        numbers = ctx.range(first, first + count, num_slices=5)
        print(await numbers.map(call, concurrency=8, memo=aiordd.Memo(folder + "/memo.db", "v1")).sum())

asyncio.run(main())
"""


def backfill(folder, first, count, fatal=0):
    command = [sys.executable, "-W", "error", "-c", BACKFILL, *map(str, (folder, first, count, fatal))]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


@pytest.mark.parametrize("kills", [8, pytest.param(60, marks=pytest.mark.heavy)])
def test_a_backfill_that_is_killed_repeats_only_its_calls_in_flight(tmp_path, kills):
    rng, count, repeated = random.Random(kills), 300 * kills, 0
    for _ in range(kills):
        with backfill(tmp_path, 0, count, rng.randrange(1, 250)) as process:
            assert process.wait() == -9
        billed = notes(tmp_path / "bill")
        unstored = len(billed) - sql(tmp_path / "memo.db", "SELECT count(*) FROM results")[0][0]
        assert 0 <= unstored - repeated <= 8
        repeated = unstored
    assert int(backfill(tmp_path, 0, count).communicate()[0]) == sum(n * n for n in range(count))
    bill = Counter(notes(tmp_path / "bill"))
    assert (len(bill), bill.total()) == (count, count + repeated)


def test_processes_share_a_file(tmp_path):
    for process in [backfill(tmp_path, first, 500) for first in (0, 500, 1000)]:
        assert process.communicate()[0]
    assert int(backfill(tmp_path, 0, 1500).communicate()[0]) == sum(n * n for n in range(1500))
    assert len(notes(tmp_path / "bill")) == 1500


async def test_a_loop_that_is_never_idle_does_not_starve_the_files_thread(inline_ctx, memo):
    job = asyncio.create_task(inline_ctx.range(500).map(Supplier(), memo=memo).count())
    while not job.done():
        sum(range(50_000))
        await asyncio.sleep(0)
    assert job.result() == 500


async def test_a_failed_job_that_is_cancelled_while_it_cleans_up_closes_the_file(inline_ctx, memo, path):
    async def source():
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            closing.set()
            await may_close.wait()

    closing, may_close = asyncio.Event(), asyncio.Event()
    calls = inline_ctx.from_generators([source]).map(Supplier(), memo=memo)
    job = asyncio.create_task(calls.map(lambda n: 1 / n).count())
    await closing.wait()
    job.cancel()
    await asyncio.sleep(0.05)
    may_close.set()
    await asyncio.wait([job])
    await until(lambda: os.listdir(path.parent) == [path.name])


async def test_an_enum_that_gains_a_member_keeps_its_results_apart(inline_ctx, path):
    supplier = Supplier(lambda size: size.name)
    for names in (["SMALL", "LARGE"], ["SMALL", "MEDIUM", "LARGE"]):
        sizes = inline_ctx.parallelize(enum.Enum("Size", names), 1)
        assert await sizes.map(supplier, memo=aiordd.Memo(path, "v1")).collect() == names


@pytest.mark.parametrize("kind", [starlette.datastructures.QueryParams, httpx.QueryParams])
async def test_a_mapping_that_hides_values_is_no_key(inline_ctx, path, kind):
    queries = inline_ctx.parallelize([kind("tag=red&tag=sale")])
    with pytest.raises(aiordd.MemoError, match=r"several values.*key="):
        await queries.map(Supplier(), memo=aiordd.Memo(path, "v1")).collect()


async def test_a_record_that_waits_for_a_permit_does_not_hold_its_key(inline_ctx, path):
    limit, supplier, memo = aiordd.Limit(concurrency=1), Supplier(), aiordd.Memo(path, "v1")

    def price():
        return inline_ctx.parallelize(["tea"]).map(supplier, limit=limit, memo=memo).collect()

    async def order(_):
        has_permit.set()
        await until(lambda: len([job for job in inline_ctx.jobs if job.state == "running"]) == 2)
        await asyncio.sleep(0.1)
        return await price()

    async def request():
        await has_permit.wait()
        return await price()

    has_permit = asyncio.Event()
    async with asyncio.timeout(30):
        answers = await asyncio.gather(inline_ctx.range(1).map(order, limit=limit).first(), request())
    assert (answers, supplier.bill) == ([["tea"], ["tea"]], ["tea"])


async def test_dead_letters_keep_to_the_steps_limit(inline_ctx, path):
    limit, inside, counts = aiordd.Limit(concurrency=2), set(), []

    async def dead_letter(record, error):
        async with limit:
            inside.add(record)
            await asyncio.sleep(0.005)
            counts.append(len(inside))
            inside.remove(record)

    options = {"limit": limit, "memo": aiordd.Memo(path, "v1"), "on_error": dead_letter}
    assert await inline_ctx.range(20).map(Supplier(lambda _: 1 / 0), **options).collect() == []
    assert (len(counts), max(counts)) == (20, 2)


async def test_no_call_begins_after_one_has_failed(inline_ctx, memo):
    supplier = Supplier(lambda n: 1 / (n - 8))
    with pytest.raises(ZeroDivisionError):
        async for _ in inline_ctx.range(200, num_slices=1).map(supplier, concurrency=1, memo=memo):
            await asyncio.sleep(0.05)
    assert supplier.bill[-1] == 8

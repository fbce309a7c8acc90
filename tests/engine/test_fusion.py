"""Fused and inlined steps must do just what plain calls do. Inlining starts after 2,000 records.

Only the tests in `TestInliningHappens` depend on that threshold.
"""

import functools
import importlib.util
import json
import operator
import random
import sys
import traceback

import pytest

RECORDS = range(-1500, 1500)

LEAVES = [
    "x",
    "x",
    "x",
    "SCALE",
    "offset",
    "3",
    "1.0",
    "True",
    "len(str(x))",
    "math.floor(x / 7)",
    "TABLE[int(x) % 3]",
]
FORMS = [
    "({} + {})",
    "({} * {} % 1009)",
    "({} - {})",
    "({} if {} > {} else -1)",
    "({} and {})",
    "({} or {})",
    "(not {})",
    "({} < {} <= {})",
    "({} in {{1, 2, 3}})",
    "max({}, {})",
    "min(*[{}, {}], key=abs)",
    "len(f'{{{}}}-{{{}!r:>4}}')",
    "({}, {})[1]",
    "dict(x={}, k0={})['x']",
    "helper({})",
    "sum(x * i for i in ({}, {}))",
    "[x for x in ({}, {})][0]",
    "(lambda x, y={}: x + y)({})",
    "((y := {}) + y)",
    "len(locals())",
]
PAIR_STEPS = [
    "('filter', lambda p: p[0] != p[True])",
    "('map', lambda p: (p[1], p[0]))",
    "('map', lambda p: p)",
    "('map', lambda p: (p[-1], len(p)))",
    "('map', swap)",
    "('flat_map', lambda p: [p, (p[0], 2)])",
]
PAIR_ENDS = ["('map', lambda p: p[0] - p[1])", "('flat_map', lambda p: [p[1], p[0]])", "('flat_map', list)"]
HEAD = """
import math
SCALE, TABLE = 5, {0: 1, 1: 2.5, 2: -4}
def helper(x):
    'Its docstring.'
    return x - 1
def swap(p):
    k, v = p
    return v, k
def make(offset):
    steps = []
"""


def expression(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    return rng.choice(FORMS).format(*(expression(rng, rng.randrange(depth)) for _ in range(3)))


def load(path, source):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def random_steps(rng, path):
    lines = []
    for _ in range(rng.randrange(1, 5)):
        a, b = (expression(rng, 2).replace("f'", 'f"').replace("}')", '}")') for _ in range(2))
        second = rng.choice([b, "1", "1.0", "True", "0"])
        lines += rng.choice(
            [
                [f"('map', lambda x: {a})"],
                [f"('filter', lambda x: {a})"],
                [f"('flat_map', lambda x: [{a}, {b}])"],
                [f"('map', lambda x: ({a}, {b})), ('map_values', lambda x: {a}), ('map', sum)"],
                [
                    f"('map', lambda x: ({rng.choice([a, 'x'])}, {second}))",
                    *rng.sample(PAIR_STEPS, rng.randrange(3)),
                    rng.choice(PAIR_ENDS),
                ],
            ]
        )
    body = "".join(f"    steps += [{line}]\n" for line in lines)
    return load(path, HEAD + body + "    return steps\n").make(rng.randrange(9))


def plainly(kind, function, records):
    return {
        "map": lambda: [function(x) for x in records],
        "filter": lambda: [x for x in records if function(x)],
        "flat_map": lambda: [y for x in records for y in function(x)],
        "map_values": lambda: [(key, function(x)) for key, x in records],
    }[kind]()


async def test_random_expressions_agree_with_plain_calls(inline_ctx, tmp_path):
    checked = 0
    for seed in range(120):
        try:
            steps = random_steps(random.Random(seed), tmp_path / f"steps_{seed}.py")
        except SyntaxError:  # Quotes nested in an f-string, or := in a comprehension's iterable.
            continue
        rdd, expected = inline_ctx.parallelize(RECORDS, 1), RECORDS
        for kind, function in steps:
            rdd, expected = getattr(rdd, kind)(function), plainly(kind, function, expected)
        assert repr(await rdd.collect()) == repr(expected), seed
        checked += 1
    assert checked > 75


def caller_file():
    return sys._getframe(1).f_code.co_filename


async def test_source_that_no_longer_matches_is_not_used(ctx, tmp_path):
    path = tmp_path / "edited.py"
    for old, new in [("x + 1", "x + 2"), ("x * 1", "x * 1.0"), ("x + 1", "x +")]:
        function = load(path := path.with_stem(path.stem + "_"), f"f = lambda x: {old}\n").f
        path.write_text(f"f = lambda x: {new}\n")
        assert repr(await ctx.parallelize(RECORDS, 1).map(function).collect()) == repr(
            [*map(function, RECORDS)]
        )


def parse(n):
    head, *rest = str(n), n, 2
    n2 = twice = rest[0] * 2
    return head, n2 + twice, caller_file()


def rebinds_its_argument(n):
    n = n + 1
    return n % 2


def reads_before_setting(n):
    early = late if n == 1000 else 0  # noqa: F821
    late = n
    return early + late


async def test_functions_of_several_assignments(ctx):
    numbers = ctx.parallelize(RECORDS, 1)
    parsed = await numbers.map(parse).collect()
    assert [row[:2] for row in parsed] == [(str(n), 4 * n) for n in RECORDS]
    assert await numbers.filter(rebinds_its_argument).collect() == list(RECORDS[::2])
    assert await numbers.map(lambda n: (n, -n)).map(operator.itemgetter(1)).sum() == -sum(RECORDS)
    with pytest.raises(UnboundLocalError):
        await numbers.map(reads_before_setting).count()


COUNTER = 0


def bump():
    global COUNTER
    COUNTER += 1


async def test_variables_that_change_meanwhile_are_read_afresh(ctx):
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    rows = await ctx.parallelize(RECORDS, 1).map(lambda n: (bump(), count(), COUNTER, calls)[2:]).collect()
    assert rows == [(n, n) for n in range(1, 3001)]


def reciprocal(n):
    return (
        0  # The error is on the next line.
        + 1 / n
    )


async def test_an_inlined_function_keeps_its_place_in_the_traceback(ctx):
    with pytest.raises(ZeroDivisionError) as caught:
        await ctx.range(-9000, 1, num_slices=1).map(lambda n: n + 0).map(reciprocal).map(abs).sum()
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.name, last.line) == (__file__, "reciprocal", "+ 1 / n")
    assert "in map at" in caught.value.__notes__[0]


@pytest.mark.parametrize("merge", [operator.add, operator.mul, operator.or_, operator.and_, min, max])
async def test_inlined_operators_agree_with_their_functions(ctx, merge):
    values = (
        [True, 1, 3, 0, False, 2] if merge in (operator.or_, operator.and_) else [1, 1.0, True, -0.0, 0, 1.0]
    )
    expected = repr(functools.reduce(merge, values))
    assert repr(await ctx.parallelize(values, 1).reduce(merge)) == expected
    assert (
        repr(await ctx.parallelize(values, 1).key_by(lambda _: 0).reduce_by_key(merge).values().first())
        == expected
    )


async def test_mapping_json_loads_gives_what_json_loads_gives(ctx):
    texts = [
        '{"a": [1, 2.0, null], "a": 1e400}',
        "NaN",
        str(2**80),
        '"\\ud800"',
        " -0 ",
        "-0.0",
        b'"\xc3\xa9"',
    ]
    assert repr(await ctx.parallelize(texts).map(json.loads).collect()) == repr([*map(json.loads, texts)])
    with pytest.raises(json.JSONDecodeError):
        await ctx.parallelize(["{"]).map(json.loads).collect()


ONES = [
    lambda word: (word, 1),
    lambda word: (str(word), 1),
    lambda word: (word, 1.0),
    lambda word: (word, True),
]


@pytest.mark.parametrize("pair", ONES)
@pytest.mark.parametrize("merge", [operator.add, lambda a, b: b + a, lambda a, b: b + b])
async def test_adding_up_ones_gives_what_a_dict_gives(ctx, pair, merge):
    def words(n):
        return [n, float(n % 7), True, "a"] * (300 if n == 1000 else 1) if n % 5 else (str(n), n / 2)

    expected = {}
    for key, value in (pair(word) for n in RECORDS for word in words(n)):
        expected[key] = merge(expected[key], value) if key in expected else value
    pairs = ctx.parallelize(RECORDS, 1).flat_map(words).map(pair)
    assert repr(await pairs.reduce_by_key(merge, 1).collect()) == repr(list(expected.items()))


@pytest.mark.parametrize("action", ["count_by_value", "distinct"])
async def test_a_late_unhashable_key_is_named(ctx, action):
    words = ctx.range(9000, num_slices=1).flat_map(lambda n: [n, {n} if n == 8000 else 0])
    with pytest.raises(TypeError, match="a set cannot be a key"):
        await (words.count_by_value() if action == "count_by_value" else words.distinct().count())


class TestInliningHappens:
    """If tuning breaks one of these, lengthen RECORDS, so that the tests above still reach inlined code."""

    async def test_simple_functions_are_inlined_and_others_are_called(self, ctx):
        numbers = ctx.parallelize(RECORDS, 1)
        assert await numbers.map(lambda n: caller_file()).distinct().collect() == ["<fused steps>"]
        called = numbers.map(lambda n: next(caller_file() for _ in "x"))
        assert await called.distinct().collect() == [__file__]

    async def test_a_function_of_several_assignments_is_inlined(self, ctx):
        parsed = await ctx.parallelize(RECORDS, 1).map(parse).collect()
        assert parsed[-1][2] == "<fused steps>"

    async def test_nothing_is_inlined_without_optimizing(self, plain_ctx):
        callers = plain_ctx.parallelize(RECORDS, 1).map(lambda n: caller_file())
        assert await callers.distinct().collect() == [__file__]

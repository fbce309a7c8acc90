import functools
import re
from operator import add
from xml.etree import ElementTree


async def enrich(pair):
    return pair


def tidy(text):
    return [" ".join(re.sub(r"test_plans.py:\d+", "@", line).split()) for line in text.splitlines()]


async def test_explain_shows_stages_places_fusion_and_reuse(ctx):
    words = ctx.parallelize(["a b", "b c"], 2).flat_map(str.split).map(lambda word: (word, 1))
    counts = words.reduce_by_key(add, 3)
    rows = counts.map(enrich).set_name("rows").cache()
    keys = rows.map(tuple, on="threads").keys()
    before = ctx.jobs
    assert tidy(await keys.explain()) == [
        "Stage 1: 2 partitions, writes a shuffle",
        "parallelize @ workers",
        "flat_map(split) @ workers, fused",
        "map(<lambda>) @ workers, fused",
        "reduce_by_key @ workers, fused",
        "Stage 2: 3 partitions, reads stage 1, fills a cache",
        "reduce_by_key @ workers",
        'map(enrich) "rows" @ loop',
        "Stage 3: 3 partitions, reads stage 2, gives the result",
        "map(tuple) @ threads",
        "keys @ workers",
    ]
    assert ctx.jobs == before

    await ctx.run_job(rows, list, [0])
    plan = await keys.explain()
    assert "Stage 1: 2 partitions, does not run: its shuffle is reused" in plan
    assert "fills a cache (1 reused)" in plan
    await keys.count()
    assert (await keys.explain()).startswith("Stage 1: 3 partitions, does not run: its cache is reused")


async def test_explain_starts_no_job_for_a_sort_or_an_index(ctx):
    before = ctx.jobs
    plan = await ctx.range(10).sort_by(lambda n: 1 / 0).zip_with_index().explain()
    assert "zip_with_index" in plan
    assert ctx.jobs == before


async def test_lineage_names_a_shared_parent_once(ctx):
    pairs = ctx.range(4, num_slices=2).key_by(str).persist("disk")
    both = pairs.union(pairs.partition_by(3))
    assert tidy(await both.to_debug_string()) == [
        "[1] union @, 5 partitions, from [3] and [2]",
        "[2] partition_by @, 3 partitions, from shuffle of [3]",
        "[3] key_by(str) @, 2 partitions, persisted (disk), from [4]",
        "[4] range @, 2 partitions",
    ]


async def test_repr_and_drawing_keep_text_as_text_and_hide_credentials(ctx):
    keyed = ctx.range(4).key_by(functools.partial(max, key={"secret": "hunter2"}.get))
    rdd = keyed.partition_by(2).set_name("<b> s3://ann:hunter2@bucket/x").cache()
    assert tidy(repr(rdd)) == [
        '<RDD partition_by "<b> s3://bucket/x" at @, HashPartitioner, persisted (memory)>'
    ]
    page = ElementTree.fromstring(f"<div>{rdd._repr_html_()}</div>")
    texts = list(page.find(".//svg").itertext())
    assert {"Stage 1 · shuffle", "Stage 2 · cache", 'partition_by "<b> s3://bucket/x"'} <= set(texts)
    assert page.find(".//b") is None
    assert "hunter2" not in rdd._repr_html_() + await rdd.explain() + await rdd.to_debug_string()


async def test_deep_lineage_is_described_without_recursion(inline_ctx):
    maps = shuffles = inline_ctx.range(1, num_slices=1).key_by(abs)
    for _ in range(5000):
        maps, shuffles = maps.map(tuple), shuffles.repartition(1)
    assert (await maps.explain()).count("map(tuple)") == 5000
    assert (await shuffles.explain()).count("Stage") == 5001
    assert len((await maps.to_debug_string()).splitlines()) == 5002
    assert len(maps._repr_html_()) < len(shuffles._repr_html_()) < 100_000
    assert await maps.count() == 1
    assert len(inline_ctx.jobs[-1].stages[0].steps) < 50

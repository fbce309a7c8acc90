"""Each rule of the planner: plan in, plan out. These say that a rule fires, so tuning may break them."""

import random
from operator import add

import pipelines
import pytest

import aiordd
from aiordd.core.lineage import parents_first
from aiordd.planner.plan import Facts, PhysicalPlan
from aiordd.planner.planning import RULES, make_plan
from aiordd.planner.rules.add_writers import add_writers
from aiordd.planner.rules.choose_segments import choose_segments
from aiordd.planner.rules.cut_stages import cut_stages
from aiordd.planner.rules.fuse import fuse
from aiordd.planner.rules.keep_unrepeatable import keep_unrepeatable
from aiordd.planner.rules.pack_small_maps import pack_small_maps
from aiordd.planner.rules.sample_ranges import sample_ranges
from aiordd.planner.rules.skip_finished import skip_finished
from aiordd.planner.rules.skip_shuffle import link_by_key, placed_by_key


@pytest.fixture
def ctx(inline_ctx):
    return inline_ctx


def facts(finished=None, drawing=(), shuffles=(), **others):
    return Facts(
        lambda stage_id: (finished or {}).get(stage_id, 0),
        lambda node: node.node_state.id in ids(*drawing),
        dict(shuffles),
        parallelism=2,
        **others,
    )


async def after(rule, rdd, **known):
    """The plan as `rule` leaves it, the rules before it having run."""
    await rdd.get_partitions()
    plan, rules = PhysicalPlan(rdd.node, facts(**known)), [each for each, _ in RULES]
    for each in rules[: rules.index(rule) + 1]:
        plan = each(plan)
    return plan


def ids(*rdds):
    return {rdd.node.node_state.id for rdd in rdds}


def choices(plan, field):
    return [getattr(layout, field) for layout in plan.layouts.values()]


def pairs(ctx, records=10, partitions=2):
    return ctx.range(records, num_slices=partitions).key_by(str)


async def fetch(record):
    return record


async def test_skip_finished_stops_at_a_cache_only_if_it_is_whole(ctx):
    cached = pairs(ctx).cache()
    (cache_id,), top = ids(cached), cached.keys()
    whole = await after(skip_finished, top, finished={cache_id: 2})
    assert (whole.nodes, whole.kept) == ((cached.node, top.node), ids(cached))
    assert len((await after(skip_finished, top, finished={cache_id: 1})).nodes) == 3


async def test_skip_finished_stops_at_a_shuffle_only_if_it_is_whole(ctx):
    placed = pairs(ctx).partition_by(3)
    (shuffle,) = placed.dependencies
    assert list((await after(skip_finished, placed)).layouts) == [shuffle.id]
    await placed.count()
    known = placed.node.node_state.shuffles
    writer = known[shuffle.id].writer.node_state.id
    assert (await after(skip_finished, placed, finished={writer: 2}, shuffles=known)).nodes == (placed.node,)
    partly = await after(skip_finished, placed, finished={writer: 1}, shuffles=known)
    # The blocks that exist have fixed its layout.
    assert (len(partly.nodes), partly.layouts, list(partly.shuffles)) == (3, {}, [shuffle.id])


async def test_keep_unrepeatable_keeps_what_may_differ_only_if_it_is_read_twice(ctx):
    plain = pairs(ctx)
    fetched = plain.map(fetch).map(tuple)
    assert not (await after(keep_unrepeatable, plain + plain)).kept
    assert not (await after(keep_unrepeatable, fetched.keys())).kept
    assert (await after(keep_unrepeatable, plain + plain, drawing=[plain])).kept == ids(plain)
    assert (await after(keep_unrepeatable, fetched, read_again=ids(fetched))).kept == ids(fetched)
    assert (await after(keep_unrepeatable, fetched.cartesian(plain))).kept == ids(fetched)
    twice = await after(keep_unrepeatable, fetched + fetched)
    assert (twice.kept, twice.pinned) == (ids(fetched), set())


async def test_keep_unrepeatable_adds_nothing_after_a_shuffle_or_a_cache(ctx):
    placed, cached = pairs(ctx).map(fetch).partition_by(2), pairs(ctx).map(fetch).cache()
    assert not (await after(keep_unrepeatable, placed.keys() + placed.values())).kept
    keys = cached.keys()
    assert (await after(keep_unrepeatable, keys + keys)).kept == ids(cached)


async def test_keep_unrepeatable_pins_what_is_numbered_if_it_may_differ(ctx):
    assert not (await after(keep_unrepeatable, pairs(ctx).zip_with_index())).kept
    plan = await after(keep_unrepeatable, pairs(ctx).map(fetch).zip_with_index())
    assert len(plan.pinned) == 1
    assert plan.kept == plan.pinned


async def test_sample_ranges_samples_once_for_each_partitioner_without_bounds(ctx):
    assert choices(await after(sample_ranges, pairs(ctx).partition_by(2)), "samples") == [False]
    assert choices(await after(sample_ranges, pairs(ctx).sort_by_key(True, 2)), "samples") == [True]
    joined = pairs(ctx).join(pairs(ctx), aiordd.RangePartitioner(2))
    assert choices(await after(sample_ranges, joined), "samples") == [True, False]


async def test_choose_segments_cuts_large_shuffles_and_both_sides_of_a_join_alike(ctx):
    async def segments(rdd):
        return choices(await after(choose_segments, rdd), "segments_each")

    large = pairs(ctx, 80_000)
    assert await segments(pairs(ctx).group_by_key(2)) == [1]
    assert await segments(large.group_by_key(2)) == await segments(large.sort_by_key(True, 2)) == [2]
    assert await segments(large.join(pairs(ctx), 2)) == [2, 2]
    assert await segments(pairs(ctx, 10**9).group_by_key(2)) == [128]


async def test_choose_segments_leaves_a_users_placement_and_a_side_in_place(ctx):
    large = pairs(ctx, 10**6)
    for rdd in (large.group_by_key(aiordd.HashPartitioner(2, len)), large.join(large.partition_by(2), 2)):
        assert set(choices(await after(choose_segments, rdd), "segments_each")) == {1}


@pytest.mark.parametrize(
    ("records", "maps", "tasks"), [(3000, 200, 2), (3000, 20, 0), (10**9, 200, 0), (3000, 1000, 4)]
)
async def test_pack_small_maps_needs_many_maps_that_are_small(ctx, records, maps, tasks):
    plan = await after(pack_small_maps, pairs(ctx, records, maps).group_by_key(250))
    assert choices(plan, "partitioning_tasks") == [tasks]


async def test_add_writers_builds_what_each_layout_says(ctx):
    async def shuffle_of(rdd):
        (shuffle,) = (await after(add_writers, rdd)).shuffles.values()
        return shuffle

    groups = pairs(ctx, 80_000).group_by_key(2)
    hashed = await shuffle_of(groups)
    assert (hashed.sample, list(hashed.segments(1))) == (None, [1, 3])
    assert (hashed.segmenter.num_partitions, groups.partitioner.num_partitions) == (4, 2)
    ranged = await shuffle_of(pairs(ctx, 80_000).sort_by_key(True, 2))
    assert ranged.sample is not None
    assert list(ranged.segments(1)) == [2, 3]
    packed = await shuffle_of(pairs(ctx, 3000, 200).group_by_key(250))
    assert len(packed.writer.node_state.partitions) == 2


async def test_fuse_joins_plain_steps_but_not_kept_or_async_ones(ctx):
    first = pairs(ctx)
    last = first.map(tuple).cache().map(fetch).map(tuple, on="threads").filter(bool)
    assert (await after(fuse, last)).fused == ids(first, last)


@pytest.mark.parametrize(("step", "longest"), [("map", 64), ("flat_map", 12)])
async def test_fuse_ends_a_loop_that_grows_too_long_or_too_deep(ctx, step, longest):
    rdds = [ctx.range(1)]
    for _ in range(2 * longest):
        rdds.append(getattr(rdds[-1], step)(str))
    assert ids(*rdds[1:]) - (await after(fuse, rdds[-1])).fused == ids(rdds[longest], rdds[-1])


async def test_cut_stages_lists_a_shared_stage_once_and_parents_first(ctx):
    placed = pairs(ctx).partition_by(3)
    cached = placed.keys().cache()
    plan = await after(add_writers, cached + placed.values())
    shuffle, cache, result = cut_stages(plan, "result", 0).stages
    assert (shuffle.kind, shuffle.partitions, shuffle.parents) == ("shuffle", 2, ())
    assert (cache.kind, cache.partitions, cache.parents) == ("cache", 3, (shuffle.id,))
    assert (result.kind, result.partitions, set(result.parents)) == ("result", 6, {shuffle.id, cache.id})
    assert [operator.node for operator in cache.operators] == [placed.node, cached.node]


async def test_skip_shuffle_needs_an_equal_partitioner_and_optimizing(ctx):
    placed = pairs(ctx).partition_by(2).node
    for count, optimize, shuffles in [(2, True, False), (3, True, True), (2, False, True)]:
        wanted = aiordd.HashPartitioner(count)
        links = [link_by_key(placed, wanted, None, optimize)]
        for aggregator in (None, aiordd.Aggregator(int, add, add)):
            links += placed_by_key(placed, wanted, aggregator, None, optimize).dependencies
        assert [isinstance(link, aiordd.ShuffleDependency) for link in links] == [shuffles] * 3


def fields_in(root):
    """Each field of each node, dependency and partitioner, by identity."""
    nodes = parents_first(root)
    links = [link for node in nodes for link in node.dependencies]
    things = [*nodes, *links, *(node.node_state for node in nodes)]
    things += filter(None, [getattr(thing, "partitioner", None) for thing in things])
    return [{name: (id(value), repr(value)) for name, value in vars(thing).items()} for thing in things]


async def test_planning_changes_no_node(ctx):
    for seed in range(60):
        rdd = pipelines.random_pipeline(ctx, random.Random(seed)).rdd
        await rdd.get_partitions()
        before = fields_in(rdd.node)
        make_plan(rdd.node, facts())
        await rdd.explain()
        assert fields_in(rdd.node) == before, seed


async def test_explain_does_not_fix_what_a_step_has_captured(pctx):
    rates = {"tax": 1}
    taxed = pctx.range(1, 3).map(lambda n: (n, n * rates["tax"]))
    rows = taxed.sort_by_key().union(taxed).zip_with_index().keys().values()
    await rows.explain()
    rows._repr_html_()
    rates["tax"] = 10
    assert await rows.collect() == [10, 20, 10, 20]

"""A checkpoint never stands in for a user's own node that was changed, at whatever moment."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import aiordd


class Priced(aiordd.Node):
    def __init__(self, on):
        self.on, self.rate, self.sizes = on, 1, []
        self.skus, self.prices, self.tags = [1], {"a": [1]}, {1}
        self.weights, self.options = np.ones(2), SimpleNamespace(tax=1)

    def set_rate(self, rate):
        self.rate = rate

    async def prepare(self, run_job):
        await asyncio.sleep(0)
        self.sizes.append(len(self.skus))
        self.derived = {"taxes": [self.options.tax]}
        self.options = None

    async def get_partitions(self):
        return [aiordd.Partition(index) for index in range(len(self.prices["a"]))]

    async def compute(self, split, task):
        yield self.rate, self.skus, self.prices, self.tags, self.weights.tolist(), self.sizes, self.derived


BEFORE_USE = {
    "by its own method": lambda node: node.set_rate(2),
    "a new list": lambda node: setattr(node, "skus", [2]),
    "a list": lambda node: node.skus.append(2),
    "a dict": lambda node: node.prices.update(b=[]),
    "a set": lambda node: node.tags.add(2),
    "a list in a dict": lambda node: node.prices["a"].append(2),
    "an array": lambda node: node.weights.fill(2),
    "an equal value of another type": lambda node: node.skus.__setitem__(0, 1.0),
    "a new attribute": lambda node: setattr(node, "extra", 1),
    "a list that prepare fills": lambda node: node.sizes.append(7),
}
CHANGES = {**BEFORE_USE, "a value that prepare made": lambda node: node.derived["taxes"].append(2)}
on_each_side = pytest.mark.parametrize("on", ["workers", "loop"])


async def saved(rdd, path):
    return await (await rdd.checkpoint(path, resume=True)).collect()


async def is_refused(rdd, path):
    with pytest.raises(FileExistsError, match="checkpoint_file"):
        await saved(rdd, path)


@on_each_side
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
async def test_a_used_node_resumes_until_it_is_changed(inline_ctx, tmp_path, on, change):
    rdd = inline_ctx.from_node(Priced(on))
    records = await saved(rdd, tmp_path)
    other = inline_ctx.from_node(Priced(on))
    await asyncio.gather(other.count(), other.count())
    for each in (rdd, other):
        assert await saved(each, tmp_path) == records
        change(each.node)
        await is_refused(each, tmp_path)


@on_each_side
@pytest.mark.parametrize("change", BEFORE_USE.values(), ids=BEFORE_USE)
async def test_a_change_before_the_first_action_counts(inline_ctx, tmp_path, on, change):
    def changed():
        rdd = inline_ctx.from_node(Priced(on))
        change(rdd.node)
        return rdd

    await (used := changed()).count()
    assert await saved(used, tmp_path) == await saved(changed(), tmp_path) == await changed().collect()
    await is_refused(inline_ctx.from_node(Priced(on)), tmp_path)


@on_each_side
@pytest.mark.parametrize("use", ["count", "get_partitions"])
@pytest.mark.parametrize("change", BEFORE_USE.values(), ids=BEFORE_USE)
async def test_what_a_node_saves_after_a_change_is_no_new_nodes_work(inline_ctx, tmp_path, on, use, change):
    rdd = inline_ctx.from_node(Priced(on))
    await getattr(rdd, use)()
    change(rdd.node)
    await saved(rdd, tmp_path)
    await is_refused(inline_ctx.from_node(Priced(on)), tmp_path)
    change(changed := Priced(on))
    await is_refused(inline_ctx.from_node(changed), tmp_path)


async def test_a_value_that_the_node_has_let_go_of_counts(inline_ctx, tmp_path):
    rdd, other = inline_ctx.from_node(Priced("loop")), inline_ctx.from_node(Priced("loop"))
    options = rdd.node.options
    await rdd.count()
    options.tax = other.node.options.tax = 2
    await saved(rdd, tmp_path)
    await is_refused(other, tmp_path)


async def test_a_node_that_a_function_has_captured_counts(inline_ctx, tmp_path):
    prices = inline_ctx.from_node(Priced("loop"))

    async def look(_):
        return await prices.first()

    rdd = inline_ctx.range(1).map(look)
    assert await saved(rdd, tmp_path) == await saved(rdd, tmp_path)
    prices.node.skus.append(2)
    await is_refused(rdd, tmp_path)


@pytest.mark.parametrize("acted", [False, True])
async def test_a_large_node_resumes_in_the_same_program(inline_ctx, tmp_path, acted):
    async def build():
        node = Priced("loop")
        node.table, node.lock = {n: [n] for n in range(10_000)}, threading.Lock()
        rdd = inline_ctx.from_node(node)
        if acted:
            await rdd.count()
        return rdd

    rdd = await build()
    assert await saved(rdd, tmp_path) == await saved(rdd, tmp_path) == await saved(await build(), tmp_path)
    rdd.node.table[9_999].append(1)
    await is_refused(rdd, tmp_path)

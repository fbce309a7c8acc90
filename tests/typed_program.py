"""A user's program, for type checkers to read. Each `type: ignore` marks a mistake that they must catch."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import TypeGuard, assert_type

from fastapi import UploadFile

import aiordd
from aiordd import RDD
from aiordd.fastapi import lifespan


@dataclass(frozen=True)
class Order:
    customer: str
    cents: int


async def fetch(number: int) -> Order:
    return Order("ann", number)


async def fetch_all(numbers: list[int]) -> list[Order]:
    return [await fetch(number) for number in numbers]


async def pages(number: int) -> AsyncIterator[str]:
    yield str(number)


async def ticks() -> AsyncIterator[float]:
    yield 0.5


def lengths(words: Iterator[str]) -> Iterator[int]:
    return map(len, words)


async def lengths_async(words: AsyncIterator[str]) -> AsyncIterator[int]:
    async for word in words:
        yield len(word)


def is_present(word: str | None) -> TypeGuard[str]:
    return word is not None


class Greetings(aiordd.Node[str]):
    async def get_partitions(self) -> list[aiordd.Partition]:
        return [aiordd.Partition(0)]

    async def compute(self, split: aiordd.Partition, task: aiordd.TaskContext) -> AsyncIterator[str]:
        yield "hello"


def steps(ctx: aiordd.Context, maybe: RDD[str | None]) -> None:
    numbers, words = ctx.range(3), ctx.text_file("words.txt")
    assert_type(words, RDD[str])
    assert_type(ctx.parallelize([1.5]), RDD[float])
    assert_type(ctx.from_node(Greetings()), RDD[str])
    assert_type(ctx.from_generators([ticks]), RDD[float])
    assert_type(numbers.map(lambda n: n / 2), RDD[float])
    assert_type(numbers.map(fetch, concurrency=8), RDD[Order])
    assert_type(numbers.map(lambda n: fetch(n), concurrency=8), RDD[Order])
    assert_type(numbers.filter(lambda n: n > 1).cache().set_name("kept"), RDD[int])
    assert_type(maybe.filter(is_present), RDD[str])
    assert_type(words.flat_map(lambda line: line.split()), RDD[str])
    assert_type(numbers.flat_map(pages), RDD[str])
    assert_type(numbers.map_batches(fetch_all, 10), RDD[Order])
    assert_type(words.map_partitions(lengths), RDD[int])
    assert_type(words.map_partitions(lengths_async), RDD[int])
    assert_type(words.map_partitions(lambda some: [max(some)]), RDD[str])
    assert_type(numbers + words, RDD[int | str])
    assert_type(numbers.zip(words), RDD[tuple[int, str]])
    assert_type(words.glom(), RDD[list[str]])
    assert_type(words.distinct().sort_by(len).zip_with_index(), RDD[tuple[str, int]])


def keyed(orders: RDD[Order], names: RDD[tuple[str, bytes]]) -> None:
    cents = orders.map(lambda order: (order.customer, order.cents))
    assert_type(cents.reduce_by_key(add), RDD[tuple[str, int]])
    assert_type(cents.reduce_by_key(lambda a, b: a + b).keys(), RDD[str])
    assert_type(cents.map_values(fetch).values(), RDD[Order])
    assert_type(cents.map_values(lambda n: n / 100), RDD[tuple[str, float]])
    assert_type(cents.group_by_key(), RDD[tuple[str, Sequence[int]]])
    assert_type(orders.key_by(lambda order: order.cents), RDD[tuple[int, Order]])
    assert_type(cents.aggregate_by_key(0.0, lambda total, n: total + n, add), RDD[tuple[str, float]])
    assert_type(cents.join(names), RDD[tuple[str, tuple[int, bytes]]])
    assert_type(cents.left_outer_join(names), RDD[tuple[str, tuple[int, bytes | None]]])
    assert_type(cents.cogroup(names), RDD[tuple[str, tuple[Sequence[int], Sequence[bytes]]]])


async def actions(ctx: aiordd.Context, cents: RDD[tuple[str, int]]) -> None:
    assert_type(await cents.collect(), list[tuple[str, int]])
    assert_type(await cents.top(3, key=lambda pair: pair[1]), list[tuple[str, int]])
    assert_type(await cents.collect_as_map(), dict[str, int])
    assert_type(await cents.lookup("ann"), list[int])
    assert_type(await cents.values().reduce(lambda a, b: a + b), int)
    assert_type(await cents.values().mean(), float)
    assert_type(ctx.broadcast({"a": 1}).value, dict[str, int])
    assert_type(ctx.accumulator(0).value, int)
    async for name in cents.keys():
        assert_type(name, str)
    async with cents.values().stream() as numbers:
        assert_type(await anext(numbers), int)
    async with cents.windows(60, time=lambda pair: pair[1]) as windows:
        assert_type((await anext(windows)).records, RDD[tuple[str, int]])


async def services(ctx: aiordd.Context, upload: UploadFile) -> None:
    with open("orders", "rb") as file:
        assert_type(ctx.text_file([upload, file, "more"]), RDD[str])
    orders = ctx.range(3).map(fetch, memo=aiordd.Memo("calls.db", "v1"), retries=1, retry_on=lambda e: e.args)
    await orders.foreach_batch(lambda batch: assert_type(batch, list[Order]), 10, max_wait=1)
    assert_type(await ctx.submit(orders.collect()), list[Order])
    lifespan(workers=2)


async def mistakes(words: RDD[str]) -> None:
    lifespan(wrkers=2)  # type: ignore
    words.reduce_by_key(add)  # type: ignore
    words.map(fetch)  # type: ignore
    words.map(len, concurrency="many")  # type: ignore
    words.persist("MEMORY_ONLY")  # type: ignore
    await words.mean()  # type: ignore

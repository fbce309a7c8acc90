"""Steps that call the user's function, plain or async, on each record, batch or partition."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeGuard, TypeVar, Unpack, overload

from aiordd.compiler.python_loop import StepKind
from aiordd.core.node import Node
from aiordd.executors.local import LocalExecutor
from aiordd.nodes.calls.async_map import make_step
from aiordd.nodes.calls.batching import batches_of
from aiordd.nodes.calls.map_partitions import MapPartitions
from aiordd.nodes.calls.step_options import Place, StepOptions
from aiordd.nodes.io.tables import Unpacked
from aiordd.rdd.base import T_co
from aiordd.rdd.describing import Describing

if TYPE_CHECKING:
    from aiordd.rdd import RDD

K = TypeVar("K")
U = TypeVar("U")
V = TypeVar("V")

Many: TypeAlias = Iterable[U] | AsyncIterable[U] | Coroutine[Any, Any, Iterable[U]]
AsyncMany: TypeAlias = AsyncIterable[U] | Coroutine[Any, Any, Iterable[U]]


class Steps(Describing[T_co]):
    def _step(self, kind: StepKind, f: Any, options: StepOptions, keeps_keys: bool = False) -> RDD[Any]:
        node = make_step(self.node, kind, f, options, keeps_keys)
        if (
            options.get("memo")
            and node.on == "workers"
            and not isinstance(self._driver.env.executor, LocalExecutor)
        ):
            raise ValueError(
                'a memo is a file on this machine, so on a cluster its step needs on="threads" or "loop"'
            )
        # The other options are left out, so that a checkpoint that failed can resume with better ones.
        return self._wrap(node, f, keeps_keys, options.get("ordered", True))

    def _batch_step(
        self, kind: StepKind, f: Any, size: int, format: str, max_wait: float | None, options: StepOptions
    ) -> Node[Any]:
        if options.get("memo") is not None:
            raise ValueError(
                "memo= keeps a result for each record, and a batch has one for all, which a run with other "
                "batches would pay for again. Make the batches records of their own, and map over them."
            )
        step = make_step(batches_of(self.node, size, format, max_wait), kind, f, options, False)
        step.takes_batches = kind == "flat_map"
        return step

    @overload
    def map(
        self,
        f: Callable[[T_co], Coroutine[Any, Any, U]],
        preserves_partitioning: bool = False,
        **options: Unpack[StepOptions],
    ) -> RDD[U]: ...
    @overload
    def map(
        self, f: Callable[[T_co], U], preserves_partitioning: bool = False, **options: Unpack[StepOptions]
    ) -> RDD[U]: ...
    def map(self, f: Any, preserves_partitioning: bool = False, **options: Unpack[StepOptions]) -> RDD[Any]:
        """Applies `f` to each record: a plain function in the workers, an `async def` on this loop.

        The options are `on`, `concurrency`, `rate`, `limit`, `ordered`, `timeout`, `retries`, `retry_on`,
        `on_error`, `max_errors` and `memo`.

        >>> async def label(n):
        ...     return f"#{n}"
        >>> await ctx.range(3).map(lambda n: n * 10).map(label, concurrency=8).collect()
        ['#0', '#10', '#20']
        """
        return self._step("map", f, options, preserves_partitioning)

    @overload
    def filter(self, f: Callable[[T_co], TypeGuard[U]], **options: Unpack[StepOptions]) -> RDD[U]: ...
    @overload
    def filter(self, f: Callable[[T_co], object], **options: Unpack[StepOptions]) -> RDD[T_co]: ...
    def filter(self, f: Any, **options: Unpack[StepOptions]) -> RDD[Any]:
        """Keeps the records for which `f` is true. It takes `map`'s options.

        >>> await ctx.range(6).filter(lambda n: n % 2).collect()
        [1, 3, 5]
        """
        return self._step("filter", f, options)._typed_like(self)

    def flat_map(
        self,
        f: Callable[[T_co], Many[U]],
        preserves_partitioning: bool = False,
        **options: Unpack[StepOptions],
    ) -> RDD[U]:
        """Gives everything that `f` returns or yields for each record. It takes `map`'s options.

        >>> await ctx.parallelize(["a b", "c"]).flat_map(str.split).collect()
        ['a', 'b', 'c']
        """
        return self._step("flat_map", f, options, preserves_partitioning)

    @overload
    def map_values(
        self: Steps[tuple[K, V]], f: Callable[[V], Coroutine[Any, Any, U]], **options: Unpack[StepOptions]
    ) -> RDD[tuple[K, U]]: ...
    @overload
    def map_values(
        self: Steps[tuple[K, V]], f: Callable[[V], U], **options: Unpack[StepOptions]
    ) -> RDD[tuple[K, U]]: ...
    def map_values(self, f: Any, **options: Unpack[StepOptions]) -> RDD[Any]:
        """`map` on the value of each pair. The partitioner is kept.

        >>> await ctx.parallelize([("a", "xy")]).map_values(len).collect()
        [('a', 2)]
        """
        return self._step("map_values", f, options)

    def flat_map_values(
        self: Steps[tuple[K, V]], f: Callable[[V], Many[U]], **options: Unpack[StepOptions]
    ) -> RDD[tuple[K, U]]:
        """`flat_map` on the value of each pair. The partitioner is kept.

        >>> await ctx.parallelize([("a", "xy")]).flat_map_values(list).collect()
        [('a', 'x'), ('a', 'y')]
        """
        return self._step("flat_map_values", f, options)

    @overload
    def map_batches(
        self,
        f: Callable[[list[T_co]], Many[U]],
        size: int,
        format: Literal["list"] = "list",
        *,
        max_wait: float | None = None,
        **options: Unpack[StepOptions],
    ) -> RDD[U]: ...
    @overload
    def map_batches(
        self,
        f: Callable[[Any], Any],
        size: int,
        format: Literal["list", "arrow"] = "list",
        *,
        max_wait: float | None = None,
        **options: Unpack[StepOptions],
    ) -> RDD[Any]: ...
    def map_batches(
        self,
        f: Any,
        size: int,
        format: str = "list",
        *,
        max_wait: float | None = None,
        **options: Unpack[StepOptions],
    ) -> RDD[Any]:
        """Calls `f` on lists of up to `size` records, and gives all that it returns.

        With `format="arrow"`, `f` gets a `pyarrow.RecordBatch`. Either way, a table or frame that it returns
        stands for its rows. With `max_wait`, a batch also goes once its first record has waited that many
        seconds. It takes `map`'s options but `memo`; they then count, retry and skip whole batches.

        >>> await ctx.range(5, num_slices=1).map_batches(lambda ids: [sum(ids)], 2).collect()
        [1, 5, 4]
        """
        step, as_arrow = self._batch_step("flat_map", f, size, format, max_wait, options), format == "arrow"
        return self._wrap(
            Unpacked(step, as_arrow), f, int(size), options.get("ordered", True), *[format] * as_arrow
        )

    @overload
    def map_partitions(
        self,
        f: Callable[[Iterator[T_co]], Iterable[U]],
        preserves_partitioning: bool = False,
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> RDD[U]: ...
    @overload
    def map_partitions(
        self,
        f: Callable[[AsyncIterator[T_co]], AsyncMany[U]],
        preserves_partitioning: bool = False,
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> RDD[U]: ...
    def map_partitions(
        self,
        f: Any,
        preserves_partitioning: bool = False,
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> RDD[Any]:
        """Calls `f` once for each partition, with an iterator; or with an async iterator if `f` is async.

        `concurrency` is how many partitions run at once.

        >>> await ctx.range(4, num_slices=2).map_partitions(lambda numbers: [sum(numbers)]).collect()
        [1, 5]
        """
        node = MapPartitions(self.node, f, keeps_keys=preserves_partitioning, on=on, concurrency=concurrency)
        return self._wrap(node, f, preserves_partitioning)

    @overload
    def map_partitions_with_index(
        self,
        f: Callable[[int, Iterator[T_co]], Iterable[U]],
        preserves_partitioning: bool = False,
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> RDD[U]: ...
    @overload
    def map_partitions_with_index(
        self,
        f: Callable[[int, AsyncIterator[T_co]], AsyncMany[U]],
        preserves_partitioning: bool = False,
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> RDD[U]: ...
    def map_partitions_with_index(
        self,
        f: Any,
        preserves_partitioning: bool = False,
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> RDD[Any]:
        """`map_partitions`, with the partition's index as the first argument.

        >>> await ctx.range(4, num_slices=2).map_partitions_with_index(lambda i, ns: [(i, max(ns))]).collect()
        [(0, 1), (1, 3)]
        """
        keeps = preserves_partitioning
        node = MapPartitions(self.node, f, keeps_keys=keeps, indexed=True, on=on, concurrency=concurrency)
        return self._wrap(node, f, preserves_partitioning)

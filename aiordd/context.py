"""The Context: the lifetime of the workers, and the sources of RDDs."""

from __future__ import annotations

import builtins
import inspect
import operator
import os
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Never, Self, TypeVar

from aiordd.actions.collecting import collect
from aiordd.core.arguments import any_function, byte_size, whole_number
from aiordd.core.batches.columns import Columns, is_table
from aiordd.core.errors import ContextError
from aiordd.core.lifetimes import finish
from aiordd.core.node import Node
from aiordd.driver.driver import Driver
from aiordd.driver.env import DriverEnv
from aiordd.driver.groups import JobGroup
from aiordd.driver.submissions import Submission, Submissions
from aiordd.executors.base import Executor, Settings
from aiordd.executors.inline import InlineExecutor
from aiordd.executors.local import DEFAULT_MEMORY, LocalExecutor, fitted_to_container
from aiordd.executors.processes import ProcessExecutor
from aiordd.file_sources import FileSources
from aiordd.nodes.calls.map_partitions import MapPartitions
from aiordd.nodes.io.sources import Collection, Empty, Generators, Range
from aiordd.nodes.io.tables import ArrowCollection
from aiordd.nodes.narrow.sampling import fixed_seed
from aiordd.nodes.narrow.union import Union
from aiordd.rdd import RDD
from aiordd.rdd.base import node_of
from aiordd.shipping.accumulator import Accumulator
from aiordd.shipping.broadcast import Broadcast
from aiordd.watching.events import EventStream
from aiordd.watching.info import JobInfo
from aiordd.watching.monitor import Monitor

T = TypeVar("T")
U = TypeVar("U")

_EXECUTORS: dict[str, Callable[[], Executor]] = {"processes": ProcessExecutor, "inline": InlineExecutor}


class Context(FileSources):
    """Starts the workers on entry, and on exit cancels what is running and removes all that it made.

    Make one for a script, or for the life of a service. It belongs to the loop that enters it.

    - `workers`: how many; by default, the cores that this process may use.
    - `executor`: "processes", "inline" (no processes; for debuggers and tests), or a RayExecutor.
    - `memory`: each worker's budget, past which it spills to `scratch_dir` (by default the temporary folder).
      By default it is 512 MB; it and `workers` are lowered to fit a container's memory limit.
    - `max_result_size`: the most that one action may bring into this process, as pickled bytes.
    - `storage_options`: passed to fsspec for every path.
    - `seed`: fixes which partition each key goes to, from run to run. By default it is random.
    - `progress`: whether to show progress bars; by default, in a terminal or a notebook.
    - `optimize`: False turns off every optional speed-up. The answers are the same; use it to check that.

    >>> async with aiordd.Context(workers=1) as small:
    ...     await small.range(4).sum()
    6
    """

    def __init__(
        self,
        *,
        workers: int | None = None,
        executor: Literal["processes", "inline"] | Executor = "processes",
        memory: int | str | None = None,
        max_result_size: int | str = "256MB",
        scratch_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        progress: bool | None = None,
        optimize: bool = True,
    ) -> None:
        if not isinstance(executor, Executor):
            if executor not in _EXECUTORS:
                raise ValueError(f'executor must be "processes", "inline" or a RayExecutor, not {executor!r}')
            executor = _EXECUTORS[executor]()
        workers = None if workers is None else whole_number("workers", workers)
        if memory is None:
            is_local = isinstance(executor, LocalExecutor)
            workers, memory = fitted_to_container(workers) if is_local else (workers, DEFAULT_MEMORY)
        settings = Settings(
            workers=workers,
            memory=byte_size("memory", memory),
            scratch_dir=None if scratch_dir is None else os.fspath(scratch_dir),
            hash_seed=random.Random(fixed_seed(seed)).randrange(1, 2**32),
            max_result_size=byte_size("max_result_size", max_result_size),
            optimize=bool(optimize),
        )
        self._storage_options = dict(storage_options or {})
        self._monitor = Monitor(progress)
        self._driver = Driver(DriverEnv(executor, settings, self._monitor), self._storage_options)
        self._submissions = Submissions(settings.max_result_size)
        self.default_parallelism = self._driver.env.default_parallelism

    async def __aenter__(self) -> Self:
        self._driver.claim_loop()
        try:
            await self._driver.start()
        except BaseException:
            await finish(self._driver.close())
            raise
        self.default_parallelism = self._driver.env.default_parallelism
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await finish(self._close())

    async def _close(self) -> None:
        await self._submissions.close()
        await self._driver.close()

    def __repr__(self) -> str:
        return f"<Context of {self.default_parallelism} workers, {type(self._driver.env.executor).__name__}>"

    def _slices(self, num_slices: int | None) -> int:
        return self.default_parallelism if num_slices is None else whole_number("num_slices", num_slices)

    def _source(self, node: Node[T], *arguments: object) -> RDD[T]:
        node.node_state.arguments = arguments
        return RDD(self._driver, node)

    def from_node(self, node: Node[T]) -> RDD[T]:
        """Wraps your own Node in an RDD.

        >>> class Greeting(aiordd.Node):
        ...     async def get_partitions(self):
        ...         return [aiordd.Partition(0)]
        ...     async def compute(self, split, task):
        ...         yield "hello"
        >>> await ctx.from_node(Greeting()).collect()
        ['hello']
        """
        if not isinstance(node, Node):
            raise TypeError(f"from_node needs an instance of aiordd.Node, not {node!r}")
        from aiordd.actions import own_nodes  # Late, for a quick start.

        own_nodes.watch(node)
        return RDD(self._driver, node)

    def parallelize(self, c: Iterable[T], num_slices: int | None = None) -> RDD[T]:
        """A collection, cut into `num_slices` partitions in order. Jobs see only copies of its records.

        >>> await ctx.parallelize([1, 2, 3], 2).glom().collect()
        [[1], [2, 3]]
        """
        if isinstance(c, AsyncIterator):
            raise TypeError("parallelize takes a collection; an async generator goes in from_generators")
        if is_table(c):
            raise TypeError(
                f"parallelize would take a {type(c).__name__} for its columns; ctx.from_arrow gives its rows"
            )
        count = self._slices(num_slices)
        if isinstance(c, builtins.range):
            numbers: Node[Any] = Range(c, count)
            return self._source(numbers, c, num_slices)
        node = Collection(c, count)
        return self._source(node, node.source.records, num_slices)

    def from_arrow(self, data: Any, num_slices: int | None = None) -> RDD[dict[str, Any]]:
        """The rows, as dicts, of a table or frame of Arrow, pandas, Polars or DuckDB. It is read now.

        >>> import pyarrow
        >>> await ctx.from_arrow(pyarrow.table({"id": [1, 2]})).collect()
        [{'id': 1}, {'id': 2}]
        """
        if not is_table(data):
            raise TypeError(
                f"from_arrow takes a table with __arrow_c_stream__, not {type(data).__name__}; "
                "ctx.parallelize takes a collection"
            )
        rows = Columns.of(data)
        return self._source(ArrowCollection(rows, self._slices(num_slices)), rows, num_slices)

    def range(
        self, start: int, end: int | None = None, step: int = 1, num_slices: int | None = None
    ) -> RDD[int]:
        """The numbers that the built-in `range` gives.

        >>> await ctx.range(1, 10, 4).collect()
        [1, 5, 9]
        """
        numbers = builtins.range(0, start, step) if end is None else builtins.range(start, end, step)
        return self.parallelize(numbers, num_slices)

    def empty_rdd(self) -> RDD[Never]:
        """An RDD with no partitions.

        >>> await ctx.empty_rdd().collect()
        []
        """
        return self._source(Empty())

    def union(self, rdds: Iterable[RDD[T]]) -> RDD[T]:
        """The partitions of all the RDDs, in order.

        >>> await ctx.union([ctx.range(1), ctx.range(2)]).collect()
        [0, 0, 1]
        """
        nodes = [node_of(rdd, self._driver) for rdd in rdds]
        union = Union(nodes)
        union.node_state.typed_like = tuple(nodes)
        return self._source(union, *nodes)

    def from_generators(
        self,
        functions: Iterable[Callable[[], AsyncIterator[T]]],
        *,
        replayable: bool = False,
        concurrency: int | None = None,
    ) -> RDD[T]:
        """One partition for each function, which returns an async generator. They run on this loop.

        Each action calls the functions anew. After a fault they are called again only if `replayable`;
        otherwise the job fails. An action has them all open at once, or at most `concurrency` of them.

        >>> async def ticks():
        ...     while True:
        ...         yield "tick"
        >>> await ctx.from_generators([ticks]).take(2)
        ['tick', 'tick']
        """
        if callable(functions):
            raise TypeError("from_generators takes a list of functions: from_generators([function])")
        listed = list(functions)
        for function in listed:
            any_function("each of from_generators' functions (not yet called)", function)
        node = Generators(listed, replayable)
        if concurrency is not None:
            node.max_width = whole_number("concurrency", concurrency)
        return self._source(node, listed)

    async def run_job(
        self,
        rdd: RDD[T],
        partition_func: Callable[[Iterator[T]], Iterable[U]],
        partitions: Sequence[int] | None = None,
    ) -> list[U]:
        """All that `partition_func` gives for the chosen partitions, in one list.

        >>> await ctx.run_job(ctx.range(6, num_slices=3), lambda numbers: [sum(numbers)], [0, 2])
        [1, 9]
        """
        return await rdd._act(collect, MapPartitions(node_of(rdd, self._driver), partition_func), partitions)

    def submit(self, awaitable: Awaitable[T], name: str | None = None) -> Submission[T]:
        """Runs an action, or a coroutine of yours, in the background. It outlives the request that starts it.

        Its result or error is kept for an hour, for `submission` to find by id.

        >>> ticket = ctx.submit(ctx.range(5).sum(), name="total").id
        >>> await ctx.submission(ticket)
        10
        """
        try:
            self._driver.check_usable()
        except ContextError:
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise
        return self._submissions.start(awaitable, name)

    def submission(self, id: str) -> Submission[Any]:
        """The submission with this id. A KeyError if there is none, or it is no longer kept.

        >>> ctx.submission(ctx.submit(ctx.range(5).sum()).id).state
        'running'
        """
        if id not in self._submissions.by_id:
            raise KeyError("no submission has this id; it may have expired, or be another process's")
        return self._submissions.by_id[id]

    @property
    def submissions(self) -> list[Submission[Any]]:
        """The submissions that are running or kept, oldest first."""
        return list(self._submissions.by_id.values())

    def broadcast(self, value: T) -> Broadcast[T]:
        """Pickles `value` now, and sends it to each worker once. Functions read it as `.value`.

        >>> names = ctx.broadcast({1: "one"})
        >>> await ctx.parallelize([1]).map(lambda n: names.value[n]).collect()
        ['one']
        """
        return Broadcast(value)

    def accumulator(self, zero: T, merge: Callable[[T, T], T] = operator.add) -> Accumulator[T]:
        """A total that functions `add` to. Each partition of each step counts once, whatever is rerun.

        `merge` must be associative and commutative.

        >>> seen = ctx.accumulator(0)
        >>> await ctx.range(5).foreach(lambda n: seen.add(1))
        >>> seen.value
        5
        """
        return Accumulator(zero, merge)

    @property
    def jobs(self) -> list[JobInfo]:
        """The running jobs, the last 100 that ended and the last 20 that failed; oldest first.

        >>> await ctx.range(3).set_name("ids").count()
        3
        >>> job = ctx.jobs[-1]
        >>> job.name, job.state, job.metrics.records_read
        ('ids', 'succeeded', 3)
        """
        return self._monitor.jobs

    def events(self, buffer: int = 1000) -> EventStream:
        """What happens to jobs, stages, tasks and workers from now on, as an async iterator.

        A listener that falls `buffer` events behind loses the oldest, and gets one "events_dropped" instead.

        >>> events = ctx.events()
        >>> await ctx.range(3).count()
        3
        >>> (await anext(events)).kind
        'job_started'
        """
        return self._monitor.events(whole_number("buffer", buffer))

    def job_group(self, name: str) -> JobGroup:
        """Names the jobs started inside a `with` block, and can cancel them together.

        >>> with ctx.job_group("nightly") as group:
        ...     await ctx.range(3).count()
        3
        >>> group.cancel()
        """
        return JobGroup(str(name))

"""Carries out the state machine's commands on the event loop, and tells it what happens."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from aiordd.core.errors import (
    BlockLostError,
    ContextError,
    GivenBackError,
    JobCancelledError,
    Origin,
    action_origin,
    annotate,
    as_failure,
    log,
)
from aiordd.core.lifetimes import abandon, outlast, stop
from aiordd.core.node import Ledger, Node, Partition
from aiordd.core.pacing import Pacer
from aiordd.core.task import current_tally, current_task
from aiordd.executors import wire
from aiordd.executors.base import Executor, Link, Message, Settings
from aiordd.scheduler import machine
from aiordd.scheduler.action import Action
from aiordd.scheduler.attempt import Attempt
from aiordd.scheduler.blobs import Blobs
from aiordd.scheduler.connection import Connection, Crash
from aiordd.scheduler.graph import Run
from aiordd.scheduler.groups import active_groups
from aiordd.scheduler.placement import Worker
from aiordd.scheduler.results import Results
from aiordd.scheduler.stages import Stages
from aiordd.shipping import accumulator
from aiordd.shipping.resource import Resources
from aiordd.watching.monitor import Monitor, TaskWatch

T = TypeVar("T")

LOCALITY_WAIT = 3.0
# From sending to result, so it takes in any wait behind others, and that wait cannot grow.
_QUICK_SECONDS = 0.025


class Runner:
    def __init__(
        self,
        executor: Executor,
        settings: Settings,
        monitor: Monitor,
        default_parallelism: int,
        max_result_size: int,
        storage_options: Mapping[str, Any],
    ) -> None:
        self.executor = executor
        self.settings = settings
        self.monitor = monitor
        self.default_parallelism = default_parallelism
        self.max_result_size = max_result_size
        self.storage_options = storage_options
        self.machine = machine.Machine()
        self.stages = Stages(self.machine, settings.memory // 2, self.soon)
        self.blobs = Blobs(executor, self.soon, self._forget_blob)
        self.connections: dict[str, Connection] = {}
        self.pacer = Pacer()
        self.resources = Resources(partial(self.soon, self._forget_resource))
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._actions: dict[asyncio.Task[Any], Callable[[BaseException], None]] = {}
        self._runs: dict[Run, asyncio.Task[None]] = {}
        self._advancing = False

    # Lifetime.

    def claim_loop(self) -> None:
        if self._loop is not None:
            raise ContextError("a Context can be entered only once; make a new one")
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        await self.executor.start(self.settings, self)
        self.default_parallelism = self.settings.workers or len(self.connections)

    async def close(self) -> None:
        self._closed = True
        actions = dict(self._actions)
        for abort in actions.values():
            abort(JobCancelledError("the Context was closed while the job ran"))
        try:
            await outlast(*actions)
            await stop(*self._runs.values())
            await self.resources.close()
        finally:
            await self.executor.close()
            self.monitor.close()

    @property
    def hash_identity(self) -> str:
        return self.executor.hash_identity

    def check_usable(self) -> None:
        if self._closed:
            raise ContextError("this Context is closed; use it inside its `async with` block")
        if self._loop is None:
            raise ContextError("this Context has not started; use `async with aiordd.Context() as ctx:`")
        if asyncio.get_running_loop() is not self._loop:
            raise ContextError("this Context belongs to another event loop; make one for each loop")

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Context or an RDD cannot be used in a worker; join, broadcast, or use an async step"
        )

    def soon(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls `function` on the loop. Safe from any thread, and from the garbage collector."""

        def call() -> None:
            if not self._closed:
                function(*arguments)
                self.advance()

        if self._loop is not None and not self._closed:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(call, context=contextvars.Context())

    # Actions.

    def begin(
        self,
        body: Callable[[Action], Coroutine[Any, Any, T]],
        *,
        origin: Origin | None = None,
        name: str | None = None,
        is_job: bool = True,
    ) -> asyncio.Task[T]:
        """Runs `body` in a task of the engine's own, which no cancel scope of the caller's can reach."""
        self.check_usable()
        groups = active_groups.get()
        if cancelled := [group for group in groups if group.cancelled]:
            raise cancelled[0]._error()
        origin = origin or Origin.of_caller("job")
        reasons: list[BaseException] = []
        started = False

        def abort(reason: BaseException) -> None:
            if not reasons and started:
                abandon(next(task for task, its in self._actions.items() if its is abort))
            reasons.append(reason)

        async def perform() -> T:
            nonlocal started
            started = True
            action_origin.set(origin)
            current_task.set(None)
            current_tally.set(None)
            watch = (
                self.monitor.job_started(origin, groups[-1].name if groups else None, name)
                if is_job
                else None
            )
            action = Action(self, origin, watch)
            try:
                if reasons:
                    raise reasons[0]
                result = await body(action)
            except BaseException as error:
                failure = reasons[0] if reasons and isinstance(error, asyncio.CancelledError) else error
                annotate(failure)
                if watch is not None:
                    watch.ended(failure)
                if failure is error:
                    raise
                raise failure from None
            finally:
                action.release()
            if watch is not None:
                watch.ended(None)
            return result

        def forget(task: asyncio.Task[T]) -> None:
            if not task.cancelled():
                task.exception()  # A stream's reader may be gone, and never ask.
            del self._actions[task]
            for group in groups:
                group._aborts.discard(abort)

        task = asyncio.ensure_future(perform())
        task.add_done_callback(forget)
        self._actions[task] = abort
        for group in groups:
            group._aborts.add(abort)
        return task

    async def submit(self, body: Callable[[Action], Coroutine[Any, Any, T]], **options: Any) -> T:
        task = self.begin(body, **options)
        try:
            await asyncio.wait([task])
            return task.result()
        finally:
            await stop(task)
            del task  # A failure's traceback holds this frame.

    async def run(self, node: Node[T], partitions: Sequence[int] | None = None) -> list[list[T]]:
        return await self.submit(lambda action: action.gather(node, partitions))

    async def partitions(self, node: Node[Any]) -> Sequence[Partition]:
        return await self.submit(lambda action: action.partitions(node), is_job=False)

    def let_go(self, ledger: Ledger) -> None:
        """Drops a node's cached blocks, unless a running job holds them."""
        self.stages.let_go(ledger)
        self.soon(self.advance)

    # What the executor says.

    def joined(self, link: Link) -> Callable[[Message], None]:
        connection = self.connections[link.id] = Connection(link)
        self.machine.add_worker(Worker(link.id, link.hosts))
        self.stages.cache_bytes = self.settings.memory // 2 * len(self.connections)
        self.monitor.worker_joined(link.id, link.hosts, link.pid)
        self.advance()
        return connection.receive

    def left(self, link: Link, reason: str, culprit: int | None) -> None:
        log.info("worker %s %s", link.id, reason)
        self.machine.remove_worker(link.id)
        self.monitor.worker_left(link.id, reason)
        self.connections.pop(link.id).lost(reason, culprit)

    def store_lost(self, store: str) -> None:
        self.stages.lose_store(store)
        self.advance()

    def _forget_resource(self, resource_id: int) -> None:
        self.resources.release(resource_id)
        self._forget_blob(resource_id)

    def _forget_blob(self, blob_id: int) -> None:
        for connection in self.connections.values():
            connection.send([wire.FORGET, blob_id])

    # What the machine says.

    def advance(self) -> None:
        released: dict[str, list[str]] = {}
        for command in self.machine.advance() if self.machine.has_work else ():
            match command:
                case machine.Launch(run):
                    self._launch(run)
                case machine.Stop(run):
                    self._stop(run)
                case machine.Release(output):
                    released.setdefault(output.block.store, []).append(output.block.name)
                case machine.StartLocalityWait(task):
                    later = asyncio.get_running_loop().call_later
                    later(LOCALITY_WAIT, self.soon, self.machine.locality_wait_over, task)
                case machine.Deliver(Results() as job, partition):
                    job.deliver(partition)
                case machine.Retract(Results() as job, partition):
                    job.retract(partition)
                case machine.Abort(Results() as job, error):
                    job.abort(error)
        for store, names in released.items():
            self.executor.remove(store, names)
        if self.machine.has_work and not self._advancing:
            self._advancing = True
            self.soon(setattr, self, "_advancing", False)

    def _launch(self, run: Run) -> None:
        if run.task.run is not run:
            return
        assert isinstance(run.job, Results)
        action = run.job.action
        attempt = Attempt(self, run, action)
        identity = (attempt.stage_id, attempt.partition_id, run.attempt, run.worker.id)
        watch = action.watch.task_started(*identity, attempt.all_metrics) if action.watch else None
        work = self._execute(run, attempt, watch)
        task = self._runs[run] = asyncio.get_running_loop().create_task(work, context=action.context.copy())
        task.add_done_callback(lambda _: self._runs.pop(run))

    def _stop(self, run: Run) -> None:
        if (task := self._runs.get(run)) is not None:
            # Through the loop, so that it has begun and its clean-up will run.
            asyncio.get_running_loop().call_soon(abandon, task)
            if action := getattr(run.job, "action", None):
                action.stopping.add(task)
                task.add_done_callback(action.stopping.discard)

    async def _execute(self, run: Run, attempt: Attempt, watch: TaskWatch | None) -> None:
        outputs: list[Any] = []
        failure: BaseException | None = None
        began = perf_counter()

        async def keep(batch: Sequence[Any]) -> None:
            outputs.extend(batch)

        try:
            if run.task.run is not run:
                raise asyncio.CancelledError
            results = run.task.stage.job
            await attempt.execute(results.receiver(attempt) if isinstance(results, Results) else keep)
            if run.task.run is run:
                accumulator.commit(attempt.all_tallies(), attempt.recipe.nodes)
            output, quick = outputs[0] if outputs else None, perf_counter() - began < _QUICK_SECONDS
            self.machine.finished(run, output, output and output.checksum, quick=quick)
        except BaseException as error:
            failure = error
            self._report_failure(run, attempt, error)
        try:
            if watch is not None:
                watch.ended(failure)
        finally:
            attempt.dissolve(failed=failure is not None and run.task.stage.job is None)
            # The lineage must not live on in the scheduler's cycles, or in a traceback's.
            del failure, run.plan
            self.advance()

    def _report_failure(self, run: Run, attempt: Attempt, error: BaseException) -> None:
        if isinstance(error, Crash):
            self.machine.crashed(run, error.reason, at_fault=error.at_fault)
        elif isinstance(error, GivenBackError):
            self.machine.given_back(run)
        elif isinstance(error, BlockLostError):
            log.info("block %s is missing or damaged, and will be made again", error)
            self.blobs.lose(error.args[0])
            self.machine.input_lost(run, attempt.source_of(error.args[0]))
        else:
            self.machine.failed(run, as_failure(error))
            return
        attempt.uncount_skips()

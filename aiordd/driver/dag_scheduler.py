"""Carries out the state machine's commands on the event loop, and tells it what happens."""

import asyncio
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from aiordd.core.errors import BlockLostError, GivenBackError, OrderMattersError, as_failure, log
from aiordd.core.lifetimes import abandon, stop
from aiordd.driver.active_jobs import ActiveJob
from aiordd.driver.connection import Connection, Crash
from aiordd.driver.env import DriverEnv
from aiordd.driver.tasks.task_attempt import AttemptContext
from aiordd.executors.base import Link, Message
from aiordd.scheduler.graph import TaskAttempt, WorkerState
from aiordd.scheduler.state import Abort, Deliver, Launch, Release, Retract, StartLocalityWait, Stop
from aiordd.shipping import accumulator
from aiordd.storage.blocks import MapStatus
from aiordd.watching.info import Failure
from aiordd.watching.job_watch import TaskWatch

LOCALITY_WAIT = 3.0
# From sending to result, so it takes in any wait behind others, and that wait cannot grow.
_QUICK_SECONDS = 0.025


class DAGScheduler:
    """Owns one task for each attempt, and hears from the executor. Every decision is `SchedulerState`'s."""

    def __init__(self, env: DriverEnv) -> None:
        self._env, self._state = env, env.state
        self._running: dict[TaskAttempt, asyncio.Task[None]] = {}
        self._workers: dict[str, WorkerState] = {}
        self._advancing = False
        env.advance = self.advance

    async def close(self) -> None:
        await stop(*self._running.values())

    # What the executor says.

    def joined(self, link: Link) -> Callable[[Message], None]:
        env = self._env
        connection = env.connections[link.id] = Connection(link)
        self._workers[link.id] = WorkerState(link.id, link.hosts)
        self._state.add_worker(self._workers[link.id])
        env.stages.cache_bytes = env.settings.memory // 2 * max(len(env.connections), env.executor.room)
        env.monitor.worker_joined(link.id, link.hosts, link.pid)
        env.soon(self.advance)  # Once those that join with it have too.
        return connection.receive

    def left(self, link: Link, reason: str, culprit: int | None) -> None:
        log.info("worker %s %s", link.id, reason)
        self.drain(link)
        del self._workers[link.id]
        self._env.monitor.worker_left(link.id, reason)
        self._env.connections.pop(link.id).lost(reason, culprit)

    def was_idle(self, link: Link) -> bool:
        worker = self._workers[link.id]
        used, worker.used = worker.used, worker.load > 0
        return not used

    def drain(self, link: Link) -> None:
        if link.id in self._state.pool.workers:
            self._state.remove_worker(link.id)

    def no_workers(self, error: Exception) -> None:
        self._state.no_workers(error)
        self.advance()

    def has_blocks(self, store: str) -> bool:
        return any(self._env.stages.stored_in(store))

    def store_lost(self, store: str) -> None:
        self._env.broadcasts.lose_store(store)
        self._env.stages.lose_store(store)
        self.advance()

    # What the state says.

    def advance(self, cause: Failure | None = None) -> None:
        """`cause` is how the task that has just ended failed, for the jobs that this aborts."""
        released: dict[str, list[str]] = {}
        for command in self._state.advance() if self._state.has_work else ():
            match command:
                case Launch(attempt):
                    self._launch(attempt)
                case Stop(attempt):
                    self._stop(attempt)
                case Release(status):
                    released.setdefault(status.block.store, []).append(status.block.name)
                case StartLocalityWait(task):
                    later = asyncio.get_running_loop().call_later
                    later(LOCALITY_WAIT, self._env.soon, self._state.locality_wait_over, task)
                case Deliver(ActiveJob() as job, partition):
                    job.deliver(partition)
                case Retract(ActiveJob() as job, partition):
                    job.retract(partition)
                case Abort(ActiveJob() as job, error):
                    if job.scope.watch is not None:
                        job.scope.watch.cause = cause
                    job.abort(error)
        for store, names in released.items():
            self._env.executor.remove(store, names)
        self._env.executor.demand(self._state.workers_wanted(self._env.default_parallelism))
        if self._state.has_work and not self._advancing:
            self._advancing = True
            self._env.soon(setattr, self, "_advancing", False)

    def _launch(self, attempt: TaskAttempt) -> None:
        if attempt.task.attempt is not attempt:
            return
        assert isinstance(attempt.job, ActiveJob)
        scope = attempt.job.scope
        try:
            context = AttemptContext(attempt, scope)
        except Exception as error:  # A fault of the engine's must fail the job, and not hang it.
            self._state.failed(attempt, error)
            return
        watch = None
        if scope.watch is not None:
            # A job that has since ended may have planned the task.
            scope.watch.planned([context.spec.stage], self._env.stages.finished)
            identity = (context.stage_id, context.partition_id, attempt.number, attempt.worker.id)
            watch = scope.watch.task_sent(*identity, context)
        work = self._execute(attempt, context, watch)
        task = self._running[attempt] = asyncio.create_task(work, context=scope.context.copy())
        task.add_done_callback(lambda _: self._running.pop(attempt))

    def _stop(self, attempt: TaskAttempt) -> None:
        if (task := self._running.get(attempt)) is not None:
            # Through the loop, so that it has begun and its clean-up will run.
            asyncio.get_running_loop().call_soon(abandon, task)
            if isinstance(attempt.job, ActiveJob):
                attempt.job.stopping.add(task)
                task.add_done_callback(attempt.job.stopping.discard)

    async def _execute(self, attempt: TaskAttempt, context: AttemptContext, watch: TaskWatch | None) -> None:
        statuses: list[MapStatus] = []
        failure: BaseException | None = None
        began, job = perf_counter(), attempt.task.stage.job

        async def keep(batch: Sequence[Any]) -> None:
            statuses.extend(batch)

        try:
            if attempt.task.attempt is not attempt:
                raise asyncio.CancelledError
            await context.execute(job.receiver(context) if isinstance(job, ActiveJob) else keep)
            if attempt.task.attempt is attempt:
                accumulator.commit(context.all_updates(), context.spec.nodes)
            status, quick = statuses[0] if statuses else None, perf_counter() - began < _QUICK_SECONDS
            self._state.finished(attempt, status, status and status.checksum, quick=quick)
        except BaseException as error:
            failure = error
            self._report_failure(attempt, context, error)
        cause = None
        try:
            if watch is not None:
                cause = watch.ended(failure, bystander=isinstance(failure, Crash) and not failure.at_fault)
        finally:
            context.close(failed=failure is not None and job is None)
            # The lineage must not live on in the scheduler's cycles, or in a traceback's.
            del failure, attempt.requirements
            self.advance(cause)

    def _report_failure(self, attempt: TaskAttempt, context: AttemptContext, error: BaseException) -> None:
        if isinstance(error, Crash):
            self._state.crashed(attempt, error.reason, at_fault=error.at_fault)
        elif isinstance(error, GivenBackError):
            self._state.given_back(attempt)
        elif isinstance(error, OrderMattersError):
            # Only as its blocks are voided, or the stage would be half done in each way.
            context.spec.stage.root.node_state.order_matters |= self._state.start_over(attempt)
        elif isinstance(error, BlockLostError):
            log.info("block %s is missing or damaged, and will be made again", error)
            self._env.broadcasts.lose(error.args[0])
            self._state.input_lost(attempt, context.source_of(error.args[0]))
        else:
            context.name_only_file(error)
            self._state.failed(attempt, as_failure(error))
            return
        context.uncount_skips()

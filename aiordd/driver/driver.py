"""A context's driver: its lifetime, and the tasks in which actions run."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from aiordd.core.errors import CallSite, ContextError, JobCancelledError, action_origin, annotate
from aiordd.core.lifetimes import TaskOwner, abandon, stop, wait_shielded
from aiordd.core.node import Node
from aiordd.core.node_state import NodeState, Partition
from aiordd.core.task import current_task, current_updates
from aiordd.driver.action import Action
from aiordd.driver.dag_scheduler import DAGScheduler
from aiordd.driver.env import DriverEnv
from aiordd.driver.groups import active_groups
from aiordd.driver.scope import ActionScope
from aiordd.watching.job_watch import JobWatch

T = TypeVar("T")


class Driver:
    """What the facade talks to. It owns one task for each running action, and the executor."""

    def __init__(self, env: DriverEnv, storage_options: Mapping[str, Any]) -> None:
        self.env = env
        self.storage_options = storage_options
        self._scheduler = DAGScheduler(env)
        self._tasks = TaskOwner()
        self._actions: dict[asyncio.Future[Any], Callable[[BaseException], None]] = {}

    def claim_loop(self) -> None:
        if self.env.loop is not None:
            raise ContextError("a Context can be entered only once; make a new one")
        self.env.loop = asyncio.get_running_loop()

    async def start(self) -> None:
        await self.env.executor.start(self.env.settings, self._scheduler)
        await self._tasks.open()
        self.env.default_parallelism = self.env.executor.room or len(self.env.connections)

    async def close(self) -> None:
        self.env.closed = True
        actions = dict(self._actions)
        for abort in actions.values():
            abort(JobCancelledError("the Context was closed while the job ran"))
        try:
            await wait_shielded(*actions)  # Before the group closes, which would cut their clean-up short.
            await self._tasks.close()
            await self._scheduler.close()
            await self.env.resources.close()
        finally:
            await self.env.executor.close()
            self.env.monitor.close()

    @property
    def hash_identity(self) -> str:
        return self.env.executor.hash_identity

    def check_usable(self) -> None:
        if self.env.closed:
            raise ContextError("this Context is closed; use it inside its `async with` block")
        if not self._tasks.is_open:
            raise ContextError("this Context has not started; use `async with aiordd.Context() as ctx:`")
        if asyncio.get_running_loop() is not self.env.loop:
            raise ContextError("this Context belongs to another event loop; make one for each loop")

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Context or an RDD cannot be used in a worker; join, broadcast, or use an async step"
        )

    def begin(
        self,
        body: Callable[[Action], Coroutine[Any, Any, T]],
        *,
        origin: CallSite | None = None,
        name: str | None = None,
        is_job: bool = True,
        awaited: bool = False,
    ) -> asyncio.Future[T]:
        """Runs `body` in a task of the engine's own, which no cancel scope of the caller's can reach."""
        self.check_usable()
        groups = active_groups.get()
        if cancelled := [group for group in groups if group.cancelled]:
            raise cancelled[0]._error()
        origin = origin or CallSite.of_caller("job")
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
            current_updates.set(None)
            monitor, names = self.env.monitor, [group.name for group in groups]
            watch = None
            if is_job:
                watch = JobWatch(monitor, monitor.job_started(origin, names, name, streamed=not awaited))
            scope = ActionScope(self.env, origin, watch)
            try:
                if reasons:
                    raise reasons[0]
                result = await body(Action(scope, self.submit))
            except BaseException as error:
                failure = reasons[0] if reasons and isinstance(error, asyncio.CancelledError) else error
                if watch is not None:
                    watch.ended(failure)
                annotate(failure)
                if failure is error:
                    raise
                raise failure from None
            else:
                if watch is not None:
                    watch.ended(None)  # While the blocks that it counts are still there.
                return result
            finally:
                scope.release()

        def forget(task: asyncio.Future[T]) -> None:
            if not task.cancelled():
                task.exception()  # A stream's reader may be gone, and never ask.
            del self._actions[task]
            for group in groups:
                group._aborts.discard(abort)

        # `submit` outlives its own task, and a place in the group would slow a tiny job.
        task = asyncio.ensure_future(perform()) if awaited else self._tasks.start(perform)
        task.add_done_callback(forget)
        self._actions[task] = abort
        for group in groups:
            group._aborts.add(abort)
        return task

    async def submit(self, body: Callable[[Action], Coroutine[Any, Any, T]], **options: Any) -> T:
        task = self.begin(body, awaited=True, **options)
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

    def release(self, node_state: NodeState) -> None:
        """Drops a node's cached blocks, unless a running job holds them."""
        self.env.stages.release(node_state)
        self.env.soon(self.env.advance)

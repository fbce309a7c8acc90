"""The scheduler's decisions, as a synchronous state machine: events in, commands out.

Policy:
- Demand flows from a job's results to their inputs. A task runs only while something waits for it, so
  finished stages are skipped, jobs share common work, and cancelling one leaves the other's running.
- A user's error fails every job that waits for the task. A crash is retried, up to MAX_ATTEMPTS.
- A lost block is made again when next needed. If its checksum then differs, all that was made from the
  old block is made again too. If its task cannot be replayed, or the block was pinned, the job fails.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

from aiordd.core.errors import DataLostError, WorkerLostError
from aiordd.scheduler.graph import Job, State, Task, TaskAttempt, TaskRequirements, WorkerState
from aiordd.scheduler.placement import Slots, WorkerPool

MAX_ATTEMPTS = 4
# Planning is done a little at a time, for each job in turn, so that the loop stays free.
_PLANS_PER_TURN = 16


class Launch(NamedTuple):
    attempt: TaskAttempt


class Stop(NamedTuple):
    attempt: TaskAttempt


class Deliver(NamedTuple):
    """A partition of the job's result is complete."""

    job: Job
    partition: int


class Retract(NamedTuple):
    """What the job has received of a partition is void, and it will be computed again."""

    job: Job
    partition: int


class Abort(NamedTuple):
    job: Job
    error: BaseException


class Release(NamedTuple):
    output: Any


class StartLocalityWait(NamedTuple):
    task: Task


Command: TypeAlias = Launch | Stop | Deliver | Retract | Abort | Release | StartLocalityWait


class SchedulerState:
    """Decides what runs where. It touches only the objects of `graph.py`: no node, clock or socket."""

    def __init__(self) -> None:
        self.pool = WorkerPool()
        self.jobs: dict[Job, Slots] = {}
        self._stirred: dict[Job, None] = {}
        self._commands: list[Command] = []
        self.rollbacks = 0
        # The tasks that are ready or running: those that take a slot, and those that mostly wait.
        self._slotted: dict[Task, None] = {}
        self._wide: dict[Task, None] = {}

    # Events.

    def add_worker(self, worker: WorkerState) -> None:
        self.pool.add(worker)
        for job, slots in self.jobs.items():
            slots.free(worker)
            self._stirred[job] = None

    def remove_worker(self, worker_id: str) -> None:
        """Its attempts report their own crashes; one that is only on the loop just now may not have any."""
        worker = self.pool.remove(worker_id)
        for slots in self.jobs.values():
            slots.forget(worker)

    def no_workers(self, error: BaseException) -> None:
        for task in [*self._slotted, *self._wide]:
            if task.state is State.READY:
                self._fail(task, error)

    def add_job(self, job: Job) -> None:
        self.jobs[job] = Slots(self.pool, lambda task: task.state is State.READY and task.owner is job)

    def request(self, job: Job, partition: int) -> None:
        if job in self.jobs:
            self._want(job.stage.task(partition), job, job)

    def end_job(self, job: Job) -> None:
        if job not in self.jobs:
            return
        del self.jobs[job]
        self._stirred.pop(job, None)
        for task in job.stage.tasks.values():
            self._unwant(task, job)
        for task in list(job.owned):
            heir = next(self._jobs_waiting_for(task))
            self._own(task, heir)
            if task.state is State.TO_PLAN:
                heir.agenda.append(task)
            elif task.state is State.READY:
                self._queue(task)
        job.agenda.clear()

    def finished(
        self, attempt: TaskAttempt, output: Any, checksum: object = None, *, quick: bool = False
    ) -> None:
        task, streak = attempt.task, attempt.task.stage.streak
        counts = self._conclude(attempt)
        if counts and task.lost is not None and checksum != task.checksum:
            if attempt.requirements.pinned:
                self._fail(task, _differs_from_pinned(task))
                counts = False
            else:
                self._roll_back(task)
        if counts:
            task.stage.streak = streak + 1 if quick else 0
            task.lost, task.checksum = None, checksum
            self._complete(task, output)
        elif output is not None:
            self._commands.append(Release(output))

    def failed(self, attempt: TaskAttempt, error: BaseException) -> None:
        if self._conclude(attempt):
            self._fail(attempt.task, error)

    def given_back(self, attempt: TaskAttempt) -> None:
        """The attempt was sent early, and never began."""
        if self._conclude(attempt):
            attempt.task.attempts -= 1
            self._replan(attempt.task)

    def crashed(self, attempt: TaskAttempt, reason: str, *, at_fault: bool) -> None:
        """The attempt's worker died. If another task brought that about, it costs no attempt."""
        if not self._conclude(attempt):
            return
        task = attempt.task
        task.crashes += at_fault
        if task.crashes < MAX_ATTEMPTS:
            self._retry(task)
        else:
            message = (
                f"the worker computing partition {task.index} {reason}, on each of {MAX_ATTEMPTS} attempts"
            )
            self._fail(task, WorkerLostError(message))

    def input_lost(self, attempt: TaskAttempt, source: Task | None) -> None:
        """The attempt could not read the block of `source`; None if that block has been replaced since."""
        if not self._conclude(attempt):
            return
        task, losses = attempt.task, attempt.job.losses
        blamed = source or task
        losses[blamed] = losses.get(blamed, 0) + 1
        if source is not None:
            self.lose(source)
        if losses[blamed] <= MAX_ATTEMPTS * (1 if source else 16):
            self._retry(task)
        else:
            message = f"a block was missing or damaged each of the {losses[blamed]} times that it was needed"
            self._fail(task, DataLostError(f"{message}; check the scratch disk"))

    def start_over(self, attempt: TaskAttempt) -> bool:
        """The attempt found that its stage must run another way. False if it had been stopped."""
        if attempt.task.attempt is not attempt:
            return False
        for task in list(attempt.task.stage.tasks.values()):
            if task.state in (State.WAITING, State.READY):
                while task.missing:
                    self._unwant(task.missing.popitem()[0], task)
                self._replan(task)
            else:
                self._redo(task)
        return True

    def lose(self, task: Task) -> None:
        if task.state is State.DONE:
            task.lost = task.output
            self.discard(task)

    def discard(self, task: Task) -> None:
        """Lets go of a finished task's block."""
        if task.state is not State.DONE:
            return
        if task.output is not None:
            self._commands.append(Release(task.output))
        task.state, task.output = State.UNWANTED, None
        task.stage.finished -= 1
        barrier = task.stage.barrier
        if barrier.state is State.DONE:
            barrier.state, barrier.output = State.UNWANTED, None
        elif barrier.state is State.WAITING and barrier.owner is not None:
            barrier.missing[task] = None
            self._want(task, barrier, barrier.owner)

    def locality_wait_over(self, task: Task) -> None:
        if task.state is State.READY and task.owner is not None:
            self.jobs[task.owner].queue(task, patient=False)
            self._stirred[task.owner] = None

    # Commands.

    @property
    def has_work(self) -> bool:
        """Whether `advance` should be called again with no new event."""
        return bool(self._stirred or self._commands)

    def workers_wanted(self, parallelism: int) -> int:
        """Tasks that mostly wait can share a worker, so they ask for no more than `parallelism`."""
        return len(self._slotted) + min(len(self._wide), parallelism)

    def advance(self) -> list[Command]:
        stirred, self._stirred = self._stirred, {}
        for job in stirred:
            for _ in range(_PLANS_PER_TURN):
                if not job.agenda:
                    break
                task = job.agenda.popleft()
                if task.state is State.TO_PLAN and task.owner is job:
                    self._plan(task, job)
            while job in self.jobs and (choice := self.jobs[job].choose()):
                self._launch(*choice, job)
            if not job.agenda:
                self._stirred.pop(job, None)
            elif job in self.jobs:
                self._stirred[job] = None
        commands, self._commands = self._commands, []
        return commands

    # Demand.

    def _own(self, task: Task, job: Job | None) -> None:
        if task.owner is not None:
            del task.owner.owned[task]
        task.owner = job
        if job is not None:
            job.owned[task] = None
            self._stirred[job] = None

    def _want(self, task: Task, waiter: Task | Job, job: Job) -> None:
        task.waiters[waiter] = None
        if task.state is State.UNWANTED:
            self._own(task, job)
            self._replan(task)

    def _retire(self, task: Task) -> None:
        self._slotted.pop(task, None)
        self._wide.pop(task, None)

    def _replan(self, task: Task) -> None:
        assert task.owner is not None
        self._retire(task)
        task.state, task.requirements = State.TO_PLAN, None
        task.owner.agenda.append(task)
        self._stirred[task.owner] = None

    def _unwant(self, first: Task, first_waiter: Task | Job) -> None:
        pending = [(first, first_waiter)]
        while pending:
            task, waiter = pending.pop()
            task.waiters.pop(waiter, None)
            if task.waiters or task.state in (State.DONE, State.UNWANTED):
                continue
            self._halt(task)
            self._retire(task)
            pending += [(need, task) for need in task.missing]
            task.missing.clear()
            task.state, task.requirements, task.crashes = State.UNWANTED, None, 0
            self._own(task, None)

    def _jobs_waiting_for(self, task: Task) -> Iterator[Job]:
        pending: list[Task | Job] = [task]
        seen = set(pending)
        while pending:
            if isinstance(waiter := pending.pop(), Job):
                yield waiter
            else:
                pending += [further for further in waiter.waiters if further not in seen]
                seen.update(waiter.waiters)

    def _plan(self, task: Task, job: Job) -> None:
        stage = task.stage
        if task.lost is not None and not task.replayable:
            self._fail(task, _cannot_replay(task))
            return
        try:
            barrier = task is stage.barrier
            task.requirements = (
                TaskRequirements([*map(stage.task, range(stage.size))])
                if barrier
                else stage.requirements_of(task.index, job)
            )
        except Exception as error:
            self._fail(task, error)
            return
        task.state = State.WAITING
        task.missing = {need: None for need in task.requirements.needs if need.state is not State.DONE}
        for need in task.missing:
            self._want(need, task, job)
        if not task.missing:
            self._unblock(task)

    def _unblock(self, task: Task) -> None:
        if task is task.stage.barrier:
            self._complete(task, None)
        else:
            task.state = State.READY
            self._queue(task)

    def _queue(self, task: Task) -> None:
        assert task.owner is not None
        assert task.requirements is not None
        (self._wide if task.requirements.width else self._slotted)[task] = None
        self._stirred[task.owner] = None
        if self.jobs[task.owner].queue(task):
            self._commands.append(StartLocalityWait(task))

    # Running.

    def _launch(self, task: Task, worker: WorkerState, job: Job) -> None:
        needed = task.requirements
        assert needed is not None
        if any(need.state is not State.DONE for need in needed.needs):
            self._replan(task)
            return
        for need in needed.needs:
            need.readers = need.readers or WeakSet()
            need.readers.add(task)
        task.state, task.replayable = State.RUNNING, needed.replayable
        task.attempt = TaskAttempt(task, needed, job, worker, task.attempts)
        task.attempts += 1
        worker.load += 1
        worker.used = True
        self.jobs[job].occupy(task.attempt)
        self._commands.append(Launch(task.attempt))

    def _conclude(self, attempt: TaskAttempt) -> bool:
        """Frees the attempt's slot. False if it had been stopped, so that its outcome does not count."""
        if attempt.task.attempt is not attempt:
            return False
        attempt.task.attempt = None
        attempt.task.stage.streak = 0
        attempt.worker.load -= 1
        if attempt.job in self.jobs:
            self.jobs[attempt.job].vacate(attempt)
            self._stirred[attempt.job] = None
        return True

    def _halt(self, task: Task) -> None:
        if (attempt := task.attempt) is not None:
            self._conclude(attempt)
            self._commands.append(Stop(attempt))

    def _complete(self, task: Task, output: Any) -> None:
        self._retire(task)
        task.state, task.output, task.requirements, task.crashes = State.DONE, output, None, 0
        task.stage.finished += task is not task.stage.barrier
        self._own(task, None)
        waiters, task.waiters = task.waiters, {}
        for waiter in waiters:
            if isinstance(waiter, Job):
                self._commands.append(Deliver(waiter, task.index))
            else:
                del waiter.missing[task]
                if not waiter.missing:
                    self._unblock(waiter)

    def _retry(self, task: Task) -> None:
        if task.replayable:
            self._replan(task)
        else:
            self._fail(task, _cannot_replay(task))

    def _fail(self, task: Task, error: BaseException) -> None:
        for job in list(self._jobs_waiting_for(task)):
            self._commands.append(Abort(job, error))
            self.end_job(job)

    def _roll_back(self, source: Task) -> None:
        """Voids everything made from what `source` gave before, since it has now given something else."""
        self.rollbacks += 1
        pending = [source]
        while pending:
            task = pending.pop()
            readers = [reader for read in (task, task.stage.barrier) for reader in read.readers or ()]
            task.readers = task.stage.barrier.readers = None
            for reader in sorted(readers, key=lambda reader: (reader.stage.id, reader.index)):
                pending.append(reader)
                self._redo(reader)

    def _redo(self, task: Task) -> None:
        """Voids a task that is running or done."""
        job = task.stage.job
        if job in self.jobs:
            assert job is not None
            self._commands.append(Retract(job, task.index))
        if task.state is State.RUNNING:
            self._halt(task)
            self._retry(task)
        elif task.state is State.DONE and (job is None or job in self.jobs):
            self.lose(task)
            if job is not None and not task.replayable:
                self._commands.append(Abort(job, _cannot_replay(task)))
                self.end_job(job)
            elif job is not None:
                self.request(job, task.index)


def _cannot_replay(task: Task) -> DataLostError:
    return DataLostError(
        f"partition {task.index} was lost, and its source cannot be read twice. "
        "If the generators can start over, pass replayable=True to from_generators."
    )


def _differs_from_pinned(task: Task) -> DataLostError:
    return DataLostError(
        f"partition {task.index} of the records behind a sample, split or numbering was lost, and its steps "
        "gave other records when run again. Build the RDD anew, or checkpoint its input."
    )

"""Chooses a worker for each ready task.

Each job has a slot on every worker, and a worker shares its time between the tasks that it has. So a
small job never queues behind a large one. Tasks that mostly wait take no slot: their stage's width
limits them. A task with preferred hosts waits for one of them until the locality wait is over.
While a stage's tasks are so quick that sending one takes about as long as running it, a few are sent
early. They wait their turn in the worker, which gives them back if that does not come soon.
No choice looks at more than a few workers, so the cost of a task does not grow with the cluster.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from operator import attrgetter

from aiordd.scheduler.graph import Stage, Task, TaskAttempt, WorkerState

_CANDIDATES = 16
_MOST_SENT = 16


def _least_loaded(workers: Iterable[WorkerState]) -> WorkerState | None:
    return min(islice(workers, _CANDIDATES), key=attrgetter("load"), default=None)


class WorkerPool:
    """The workers that can take tasks, by id and by host."""

    def __init__(self) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.by_host: defaultdict[str, list[WorkerState]] = defaultdict(list)
        self._rota: deque[WorkerState] = deque()

    def add(self, worker: WorkerState) -> None:
        self.workers[worker.id] = worker
        self._rota.append(worker)
        for host in worker.hosts:
            self.by_host[host].append(worker)

    def remove(self, worker_id: str) -> WorkerState:
        worker = self.workers.pop(worker_id)
        self._rota.remove(worker)
        for host in worker.hosts:
            self.by_host[host].remove(worker)
        return worker

    def useful(self, hosts: Sequence[str]) -> list[str]:
        """The hosts worth waiting for: none if no worker is on them, or if every worker is."""
        counts = {host: len(self.by_host.get(host, ())) for host in hosts}
        return [] if len(self.workers) in counts.values() else [host for host in counts if counts[host]]

    def pick(self, hosts: Sequence[str]) -> WorkerState | None:
        self._rota.rotate(-1)
        return _least_loaded(w for host in hosts for w in self.by_host.get(host, ())) or _least_loaded(
            self._rota
        )


class Slots:
    """One job's ready tasks and free slots. Queues may hold tasks that are no longer ready."""

    def __init__(self, pool: WorkerPool, is_ready: Callable[[Task], bool]) -> None:
        self._pool = pool
        self._is_ready = is_ready
        self._free = dict.fromkeys(pool.workers.values())
        self._sent: Counter[WorkerState] = Counter()
        # Workers that have finished an attempt, and so may have room for an early one.
        self._roomy: dict[WorkerState, None] = {}
        self._anywhere: deque[Task] = deque()
        self._local: defaultdict[str, deque[Task]] = defaultdict(deque)
        # Hosts that may have both a free slot and a task that prefers them.
        self._promising: dict[str, None] = {}
        self._wide: dict[Stage, deque[Task]] = {}
        self._wide_running: Counter[Stage] = Counter()

    def free(self, worker: WorkerState) -> None:
        if self._pool.workers.get(worker.id) is worker:
            self._free[worker] = None
            self._promising.update(dict.fromkeys(host for host in worker.hosts if host in self._local))

    def forget(self, worker: WorkerState) -> None:
        self._free.pop(worker, None)
        self._roomy.pop(worker, None)

    def queue(self, task: Task, *, patient: bool = True) -> bool:
        """Returns whether the task now waits for a preferred host."""
        assert task.requirements is not None
        if task.requirements.width:
            queue = self._wide.setdefault(task.stage, deque())
            queue.appendleft(task) if task.requirements.endless else queue.append(task)
            return False
        preferred = task.requirements.preferred_hosts() if patient else ()
        hosts = self._pool.useful(preferred)
        # With no worker yet, those that join take their own hosts' tasks first.
        for host in hosts if self._pool.workers else preferred:
            self._local[host].append(task)
            self._promising[host] = None
        if not hosts:
            self._anywhere.append(task)
        return bool(hosts)

    def _head(self, queue: deque[Task]) -> Task | None:
        while queue and not self._is_ready(queue[0]):
            queue.popleft()
        return queue[0] if queue else None

    def choose(self) -> tuple[Task, WorkerState] | None:
        """A task that can start now. It stays queued until it stops being ready."""
        while self._promising:
            host = next(reversed(self._promising))
            task = self._head(self._local[host])
            worker = _least_loaded(w for w in self._pool.by_host[host] if w in self._free)
            if task and worker:
                return task, worker
            del self._promising[host]
        if (task := self._head(self._anywhere)) and (worker := self._worker_for(task)):
            return task, worker
        for stage, queue in list(self._wide.items()):
            if (task := self._head(queue)) is None:
                del self._wide[stage]
            elif task.requirements and (
                task.requirements.endless or self._wide_running[stage] < task.requirements.width
            ):
                return (
                    (task, worker)
                    if (worker := self._pool.pick(task.requirements.preferred_hosts()))
                    else None
                )
        return None

    def _worker_for(self, task: Task) -> WorkerState | None:
        if self._free:
            return _least_loaded(reversed(self._free))
        if not (task.requirements and task.requirements.may_wait and self._roomy):
            return None
        # Fewer toward the end, so that the workers finish together.
        share = len(self._anywhere) // (2 * len(self._pool.workers))
        most = min(task.stage.streak // 2, share, _MOST_SENT)
        while self._roomy:
            if self._sent[worker := next(iter(self._roomy))] < most:
                return worker
            del self._roomy[worker]
        return None

    def occupy(self, attempt: TaskAttempt) -> None:
        if attempt.requirements.width:
            self._wide_running[attempt.task.stage] += not attempt.requirements.endless
        else:
            attempt.early = self._sent[attempt.worker] > 0
            self._sent[attempt.worker] += 1
            self._free.pop(attempt.worker, None)

    def vacate(self, attempt: TaskAttempt) -> None:
        if attempt.requirements.width:
            self._wide_running[attempt.task.stage] -= not attempt.requirements.endless
            return
        self._sent[attempt.worker] -= 1
        if not self._sent[attempt.worker]:
            self.free(attempt.worker)
        if self._pool.workers.get(attempt.worker.id) is attempt.worker:
            self._roomy[attempt.worker] = None

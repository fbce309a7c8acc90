"""The scheduler's decisions, tested by feeding it events."""

import random
from collections import Counter

import pytest

from aiordd import DataLostError, WorkerLostError
from aiordd.scheduler.graph import Job, Stage, State, TaskRequirements, WorkerState
from aiordd.scheduler.state import (
    Abort,
    Deliver,
    Launch,
    Release,
    Retract,
    SchedulerState,
    StartLocalityWait,
    Stop,
)


def stage(name, size, *parents, **traits):
    return Stage(
        name, size, lambda index, job: TaskRequirements([parent.barrier for parent in parents], **traits)
    )


class Harness:
    def __init__(self, *hosts):
        self.machine = SchedulerState()
        self.running = {}
        self.seen = []
        for number, host in enumerate(hosts):
            self.machine.add_worker(WorkerState(f"w{number}", [host]))

    def submit(self, last):
        self.machine.add_job(job := Job(last))
        for index in range(last.size):
            self.machine.request(job, index)
        self.settle()
        return job

    def settle(self):
        while self.machine.has_work:
            for command in self.machine.advance():
                self.seen.append(command)
                if isinstance(command, Launch):
                    self.running[f"{command.attempt.task.stage.id}{command.attempt.task.index}"] = (
                        command.attempt
                    )
                elif isinstance(command, Stop):
                    del self.running[f"{command.attempt.task.stage.id}{command.attempt.task.index}"]

    def tell(self, event, name, *arguments, **options):
        getattr(self.machine, event)(self.running.pop(name), *arguments, **options)
        self.settle()

    def finish(self, *names):
        for name in names:
            self.tell("finished", name, name)

    def commands(self, kind):
        return [command for command in self.seen if isinstance(command, kind)]


def test_independent_stages_overlap_and_a_finished_one_is_skipped():
    harness, a, b = Harness("h", "h"), stage("a", 1), stage("b", 1)
    harness.submit(stage("r", 1, a, b))
    assert set(harness.running) == {"a0", "b0"}
    harness.finish("a0", "b0", "r0")
    harness.submit(stage("s", 1, a))
    assert set(harness.running) == {"s0"}


def test_ready_and_running_tasks_want_workers_and_wide_ones_share():
    harness = Harness()
    job = harness.submit(stage("r", 50, stage("a", 3), width=8))
    assert harness.machine.workers_wanted(4) == 3
    harness.machine.add_worker(WorkerState("w"))
    harness.settle()
    harness.finish("a0")
    assert harness.machine.workers_wanted(4) == 2
    harness.finish("a1", "a2")
    assert harness.machine.workers_wanted(4) == 4
    harness.machine.end_job(job)
    assert harness.machine.workers_wanted(4) == 0


def test_the_first_workers_to_join_take_their_own_hosts_tasks():
    harness = Harness()
    harness.submit(Stage("r", 2, lambda index, job: TaskRequirements([], ["ab"[index]])))
    harness.machine.add_worker(WorkerState("w", ["b"]))
    harness.settle()
    assert set(harness.running) == {"r1"}


def test_each_job_has_its_own_slot_on_a_worker():
    harness = Harness("h")
    harness.submit(stage("big", 100))
    harness.submit(stage("small", 1))
    assert set(harness.running) == {"big0", "small0"}


def test_shared_work_outlives_the_job_that_started_it():
    harness, shared = Harness("h"), stage("a", 2)
    first, second = harness.submit(stage("r", 1, shared)), harness.submit(stage("s", 1, shared))
    harness.machine.end_job(first)
    harness.settle()
    harness.finish("a0", "a1", "s0")
    assert harness.commands(Deliver) == [Deliver(second, 0)]
    assert not harness.commands(Stop)


def test_a_late_result_of_a_stopped_run_is_released():
    harness = Harness("h")
    job = harness.submit(stage("r", 1, a := stage("a", 1)))
    run = harness.running["a0"]
    harness.machine.end_job(job)
    harness.machine.finished(run, "late")
    harness.settle()
    assert harness.commands(Release) == [Release("late")]
    assert a.finished == 0


def test_only_crashes_of_a_tasks_own_making_use_up_attempts():
    harness = Harness("h")
    harness.submit(stage("r", 1))
    for at_fault in [False] * 10 + [True] * 3:
        harness.tell("crashed", "r0", "died", at_fault=at_fault)
    assert not harness.commands(Abort)
    harness.tell("crashed", "r0", "died", at_fault=True)
    assert isinstance(harness.commands(Abort)[0].error, WorkerLostError)


@pytest.mark.parametrize(("differs", "rerun"), [(False, {"r1"}), (True, {"r0", "r1"})])
def test_a_lost_block_reruns_its_task_and_if_it_then_differs_its_readers(differs, rerun):
    harness, a = Harness("h", "h"), stage("a", 2)
    harness.submit(stage("r", 2, a))
    harness.finish("a0", "a1", "r0")
    harness.tell("input_lost", "r1", a.task(0))
    assert set(harness.running) == {"a0"}
    harness.tell("finished", "a0", "a0", "other" if differs else None)
    assert set(harness.running) == rerun


def test_a_pinned_block_is_never_replaced_by_another():
    harness, a = Harness("h"), stage("a", 1, pinned=True)
    harness.submit(stage("r", 1, a))
    harness.finish("a0")
    harness.tell("input_lost", "r0", a.task(0))
    harness.tell("finished", "a0", "second", "other")
    assert isinstance(harness.commands(Abort)[0].error, DataLostError)
    assert Release("second") in harness.commands(Release)


def test_a_lost_block_that_cannot_be_replayed_fails_the_job():
    harness, a = Harness("h"), stage("a", 1, replayable=False)
    harness.submit(stage("r", 1, a))
    harness.finish("a0")
    harness.tell("input_lost", "r0", a.task(0))
    assert isinstance(harness.commands(Abort)[0].error, DataLostError)


def test_a_task_waits_for_its_preferred_host_until_the_wait_is_over():
    harness = Harness("near", "far")
    harness.submit(stage("r", 2, hosts=["near"]))
    assert {name: run.worker.id for name, run in harness.running.items()} == {"r0": "w0"}
    harness.machine.locality_wait_over(harness.commands(StartLocalityWait)[1].task)
    harness.settle()
    assert harness.running["r1"].worker.id == "w1"


def test_nothing_waits_for_a_host_with_no_worker():
    harness = Harness("a", "b")
    harness.submit(stage("r", 2, hosts=["elsewhere"]))
    assert len(harness.running) == 2


def finish_quickly(harness, count):
    for _ in range(count):
        harness.tell("finished", next(iter(harness.running)), None, quick=True)


def test_tasks_are_sent_early_only_while_they_are_quick():
    harness = Harness("h", "h")
    harness.submit(stage("r", 500, may_wait=True))
    finish_quickly(harness, 60)
    assert Counter(run.worker.id for run in harness.running.values()) == {"w0": 16, "w1": 16}
    harness.tell("given_back", returned := list(harness.running)[-1])
    harness.finish(*harness.running)
    assert [run.early for run in harness.running.values()] == [False, False]
    while returned not in harness.running:
        finish_quickly(harness, 1)
    assert (harness.running[returned].number, len(harness.running)) == (0, 2)


def test_a_task_that_may_not_wait_is_never_sent_early():
    harness = Harness("h", "h")
    harness.submit(stage("r", 500))
    finish_quickly(harness, 60)
    assert len(harness.running) == 2


class Simulation:
    """An output says which run of each indeterminate task it came from, so that a mixture shows."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.machine = SchedulerState()
        self.stages, self.runs, self.stopped = [], {}, []
        self.results, self.written, self.released = {}, [], []
        self.workers, self.indeterminate = 0, set()
        for _ in range(rng.randint(1, 3)):
            self.add_worker()
        for number in range(rng.randint(0, 5)):
            self.stages.append(self.new_stage(number))

    def add_worker(self):
        self.workers += 1
        self.machine.add_worker(WorkerState(str(self.workers), [self.rng.choice("ab")]))

    def new_stage(self, number):
        rng = self.rng
        parents = [
            (p, rng.random() < 0.7) for p in rng.sample(self.stages, min(len(self.stages), rng.randint(0, 2)))
        ]
        traits = {
            "pinned": rng.random() < 0.05,
            "width": rng.choice([0, 0, 2]),
            "replayable": rng.random() < 0.95,
        }
        traits["may_wait"] = traits == {"pinned": False, "width": 0, "replayable": True}
        hosts = rng.choice([[], ["a"]])
        if rng.random() < 0.3:
            self.indeterminate.add(number)

        def plan(index, job):
            return TaskRequirements(
                [p.barrier if wide else p.task(index % p.size) for p, wide in parents], hosts, **traits
            )

        return Stage(number, rng.randint(1, 3) if rng.random() < 0.95 else 24, plan)

    def submit(self):
        self.machine.add_job(job := Job(self.new_stage(100 + len(self.results))))
        self.results[job] = {}
        for index in range(job.stage.size):
            self.machine.request(job, index)

    @staticmethod
    def merge(versions):
        merged = {}
        for task, attempt in (item for version in versions for item in version.items()):
            assert merged.setdefault(task, attempt) == attempt, (
                "two runs of one indeterminate task were mixed"
            )
        return merged

    def obey(self):
        machine = self.machine
        while machine.has_work:
            complete = []
            for command in machine.advance():
                match command:
                    case Launch(run) if run.task.attempt is run:
                        inputs = [
                            t
                            for n in run.requirements.needs
                            for t in (n.stage.tasks.values() if n.index < 0 else [n])
                        ]
                        version = self.merge(task.output[0] for task in inputs)
                        self.runs[run] = (
                            inputs,
                            version
                            | ({run.task: run.number} if run.task.stage.id in self.indeterminate else {}),
                        )
                    case Stop(run):
                        self.stopped += [run] * bool(self.runs.pop(run, None))
                    case Deliver(job, partition):
                        assert partition not in self.results[job], "a partition was used twice"
                        self.results[job][partition] = job.stage.task(partition).output
                        complete.append(job)
                    case Retract(job, partition):
                        self.results[job].pop(partition, None)
                    case Abort(job, error):
                        assert isinstance(error, DataLostError | WorkerLostError | KeyError), error
                    case Release(output):
                        self.released.append(output[1])
                    case StartLocalityWait(task):
                        machine.locality_wait_over(task)
            for job in complete:
                if job in machine.jobs and len(self.results[job]) == job.stage.size:
                    self.merge(output[0] for output in self.results[job].values())
                    machine.end_job(job)

    def output(self, version):
        self.written.append(len(self.written))
        return version, self.written[-1]

    def fault(self):
        rng, machine = self.rng, self.machine
        kind = rng.randrange(8)
        if kind == 0:
            self.submit()
        elif kind == 1 and machine.jobs:
            machine.end_job(rng.choice(list(machine.jobs)))
        elif kind == 2 and self.stopped:
            machine.finished(self.stopped.pop(), self.output({}))
        elif kind == 3 and self.stages:
            chosen = rng.choice(self.stages)
            machine.lose(chosen.task(rng.randrange(chosen.size)))
        elif kind == 4:
            machine.remove_worker(worker := rng.choice(list(machine.pool.workers)))
            for run in [run for run in self.runs if run.worker.id == worker]:
                del self.runs[run]
                machine.crashed(run, "died", at_fault=rng.random() < 0.5)
            self.add_worker()
        elif kind > 4 and self.runs:
            inputs, _ = self.runs.pop(run := rng.choice(list(self.runs)))
            if run.early:
                machine.given_back(run)
            elif rng.random() < 0.2:
                self.runs[run] = inputs, _  # It is stopped with the rest.
                machine.start_over(run)
            elif inputs and rng.random() < 0.9:
                machine.input_lost(run, rng.choice(inputs))
            else:
                machine.failed(run, KeyError())

    def run(self):
        self.submit()
        for step in range(2000):
            self.obey()
            if step < 30 and self.rng.random() < 0.35:
                self.fault()
            elif self.runs:
                _, version = self.runs.pop(run := self.rng.choice(list(self.runs)))
                self.machine.finished(run, self.output(version), version, quick=True)
            elif step >= 30:
                break
        assert not self.machine.jobs, "a job never ended"
        assert not any(worker.load for worker in self.machine.pool.workers.values())
        assert not self.machine.workers_wanted(1)
        stages = [*self.stages, *(job.stage for job in self.results)]
        tasks = [task for stage in stages for task in stage.tasks.values()]
        assert all(task.state in (State.DONE, State.UNWANTED) and not task.waiters for task in tasks)
        kept = [task.output[1] for task in tasks if task.output]
        assert sorted(kept + self.released) == self.written, "a block leaked, or was released twice"


@pytest.mark.parametrize("first", range(0, 10_000, 2500))
def test_random_graphs_with_losses_late_results_and_cancellations(first):
    for seed in range(first, first + 2500):
        try:
            Simulation(seed).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise

"""The scheduler's own cost for each task, on simulated workers that finish at once."""

from collections import deque
from time import perf_counter

from benchmarks.engines import start_nothing
from benchmarks.model import Count, Engine, Suite, Workload
from benchmarks.probe import note


async def simulate(workers, tasks):
    """Half of the tasks map, and prefer one host of four workers. The rest reduce."""
    from aiordd.scheduler.graph import Job, Stage, TaskRequirements, WorkerState
    from aiordd.scheduler.state import Deliver, Launch, SchedulerState

    machine, hosts, half = SchedulerState(), max(workers // 4, 1), tasks // 2
    for number in range(workers):
        machine.add_worker(WorkerState(str(number), [f"host{number % hosts}"]))
    maps = Stage(0, half, lambda index, job: TaskRequirements(hosts=[f"host{index % hosts}"]))
    job = Job(Stage(1, half, lambda index, job: TaskRequirements([maps.barrier])))
    running, delivered, longest = deque(), 0, 0.0
    started = perf_counter()
    machine.add_job(job)
    for index in range(half):
        machine.request(job, index)
    while delivered < half:
        began = perf_counter()
        if len(running) >= workers or (running and not machine.has_work):
            machine.finished(running.popleft(), "block")
        for command in machine.advance():
            if isinstance(command, Launch):
                running.append(command.attempt)
            delivered += isinstance(command, Deliver)
        longest = max(longest, perf_counter() - began)
    note("per task µs", (perf_counter() - started) / tasks * 1e6)
    note("longest step ms", longest * 1000)
    return delivered


def pool(workers, tasks):
    inputs = [Count(workers, grows=False), Count(tasks)]
    about = f"{workers:,} workers, {tasks:,} tasks"
    return Workload(f"{workers}x{tasks}", inputs, {"machine": simulate}, about, compare="per task µs")


SUITE = Suite(
    "The state machine alone, in µs for each task.",
    [pool(10, 1000), pool(100, 10_000), pool(1000, 10_000), pool(1000, 100_000)],
    subject=Engine("aiordd", "machine", start_nothing),
    repeats=2,
)

"""Runs a suite: warms each engine up, repeats each workload, and checks the answers.

Engines run one after another, since an idle peer still uses CPU.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.model import SIZES
from benchmarks.session import Failed, OverLimit, Session

# Stopping a run costs its engine a restart and its warmth, which a short run is not worth.
SHORTEST_CUTOFF = 5


@dataclass
class Result:
    """One engine on one workload. `state` is ok, over, failed, wrong or absent."""

    state: str = "ok"
    reason: str = ""
    limit: float | None = None
    runs: list[dict[str, float]] = field(default_factory=list)
    answer: Any = None

    def best(self, figure):
        """The figures of the run with the least of `figure`."""
        return min(self.runs, key=lambda run: run[figure])


def agree(one, other):
    """Equality, except that floats may differ by rounding, and that a tuple is as good as a list."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(agree(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(agree, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9)
    return one == other


class SuiteRun:
    """`results[workload name][engine name]` fills as the suite runs."""

    def __init__(self, name, suite, size, options, announce):
        self.name = name
        self.suite = suite
        self.size = size
        self.options = options
        self.engines = [e for e in suite.engines if not options.engines or e.name in options.engines]
        self.workloads = [
            replace(workload, cold=True) if options.cold else workload
            for workload in suite.workloads
            if not options.workloads or workload.name in options.workloads
        ]
        self.results = {workload.name: {} for workload in self.workloads}
        self.title = "-".join([name, size, *(["cold"] if options.cold else [])])
        self._announce = announce

    def run(self):
        groups = [self.engines] if self.suite.interleave else [[engine] for engine in self.engines]
        for group in groups:
            with ExitStack() as stack:
                sessions = [self._session(engine) for engine in group]
                for session in sessions:
                    stack.callback(session.stop)
                for workload in self.workloads:
                    self._measure(workload, sessions)

    def _session(self, engine):
        log = self.options.out / f"{self.title}-{engine.name}.log"
        log.write_text("")
        return Session(self.name, engine, workers=self.options.workers, cache=self.options.data, log=log)

    def _measure(self, workload, sessions):
        results = self.results[workload.name]
        for session in sessions:
            engine = session.engine
            reason = workload.without.get(engine.name, "" if engine.api in workload.jobs else "none")
            results[engine.name] = Result("absent", reason) if reason else Result()
        if not (workload.fresh or workload.cold):
            for session in sessions:
                self._attempt(workload, session, warm_up=True)
        for _ in range(self.options.repeats or workload.repeats or self.suite.repeats):
            for session in sessions:
                self._attempt(workload, session)
            sessions = sessions[::-1]
        for session in sessions:
            self._announce(workload, session.engine, results[session.engine.name])

    def _attempt(self, workload, session, *, warm_up=False):
        results = self.results[workload.name]
        result = results[session.engine.name]
        if result.state != "ok":
            return
        limit = self._limit(workload, session.engine)
        try:
            answer, figures = session.run(workload, SIZES["small" if warm_up else self.size], limit)
        except OverLimit:
            # An earlier run that finished is the better figure, and the fair one.
            if not result.runs:
                result.state, result.limit = "over", limit
            return
        except Failed as failure:
            result.state, result.reason = "failed", str(failure)
            return
        if warm_up:
            return
        for name, other in results.items():
            if other.runs and not agree(answer, other.answer):
                result.state = "wrong"
                result.reason = f"answered {answer!r:.200}, but {name} answered {other.answer!r:.200}"
        result.answer = answer
        result.runs.append(figures)

    def _limit(self, workload, engine):
        limit = self.options.limit or workload.limit or self.suite.limit
        if self.options.cutoff and engine in self.suite.peers:
            for peer in self.suite.peers:
                rival = self.results[workload.name].get(peer.name)
                if peer is not engine and rival and rival.runs:
                    lost = math.ceil(self.options.cutoff * rival.best("seconds")["seconds"])
                    limit = min(limit, max(lost, SHORTEST_CUTOFF))
        return limit

    @property
    def faults(self):
        """A line for each failure and each disagreement."""
        return [
            f"{workload}, {engine}: {result.reason.splitlines()[0]}"
            for workload, results in self.results.items()
            for engine, result in results.items()
            if result.state in ("failed", "wrong")
        ]

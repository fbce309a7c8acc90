"""What a suite is made of: engines, workloads and their inputs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

SIZES = {"small": 0.01, "usual": 1, "large": 10}


@dataclass(frozen=True)
class Setting:
    """What the inputs of one run depend on."""

    scale: float
    workers: int
    cache: Path
    scratch: Path


class Input(Protocol):
    def prepare(self, setting: Setting) -> Any:
        """Return the argument that the job gets. Runs before the clock starts."""


@dataclass(frozen=True)
class Count:
    """A number that follows the size."""

    usual: int
    grows: bool = True

    def prepare(self, setting: Setting) -> int:
        scale = setting.scale if self.grows else min(setting.scale, 1)
        return max(1, round(self.usual * scale))


class Scratch:
    """A path that does not exist yet, and is removed after the run."""

    def prepare(self, setting: Setting) -> str:
        return str(setting.scratch / "output")


@dataclass(frozen=True)
class Engine:
    """`start(workers, **options)` yields the first argument of each job, or None for no argument.

    The engine runs the job that a workload files under `api`. If it is `blocking`, plain functions run
    in a thread, as a service would run them.
    """

    name: str
    api: str
    start: Callable[..., AbstractAsyncContextManager[Any]]
    blocking: bool = False


@dataclass(frozen=True)
class Workload:
    """One question, and a job that answers it for each API that can."""

    name: str
    inputs: Sequence[Input]
    jobs: Mapping[str, Callable[..., Any]]
    about: str = ""
    # Turns a job's result into what must agree between engines, off the clock.
    answer: Callable[[Any], Any] = lambda result: result
    # The figure that the table compares; less is better.
    compare: str = "seconds"
    # Each run gets a new process, and no warm-up. A cold run's time also counts from that process's start.
    fresh: bool = False
    cold: bool = False
    # Keywords for `Engine.start`; they need `fresh`.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Engines that are not run, each with the reason that the table prints.
    without: Mapping[str, str] = field(default_factory=dict)
    repeats: int | None = None
    limit: float | None = None
    # Seconds between probes of the loop. Finer probes cost CPU that the job could use.
    tick: float = 0.01


@dataclass(frozen=True)
class Suite:
    """`subject` is compared with the faster of `peers`, and with each of `references`."""

    about: str
    workloads: Sequence[Workload]
    subject: Engine
    peers: Sequence[Engine] = ()
    references: Sequence[Engine] = ()
    repeats: int = 3
    limit: float = 60
    # Alternate the engines run by run, so that drift hits all alike. Only for engines that idle at no cost.
    interleave: bool = False

    @property
    def engines(self) -> list[Engine]:
        return [self.subject, *self.peers, *self.references]

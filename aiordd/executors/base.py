"""What the scheduler needs from a place where tasks run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from aiordd.storage.blocks import Block

# One of the named tuples in `wire`.
Message: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Settings:
    # None asks for the executor's own choice.
    workers: int | None
    memory: int
    scratch_dir: str | None
    hash_seed: int
    max_result_size: int = 0
    optimize: bool = True


class Link(ABC):
    """The driver's end of one worker. Messages arrive in the order sent, in both directions."""

    id: str
    # What a preferred location may call the worker's machine. With several stores, its store is one.
    hosts: Sequence[str] = ()
    # The store that its blocks are in.
    store: str = ""
    pid: int | None = None
    # Whether the worker is in the driver's own process.
    in_process = False

    @abstractmethod
    def send(self, message: Message) -> None:
        """Never blocks, and never raises. After a `Close`, it uses what force it takes to end the stream."""

    def busy_elsewhere(self, stream_ids: Container[int]) -> bool:
        """Whether the worker is known to be in another stream's call, or still starting."""
        return False


class Listener(Protocol):
    def joined(self, link: Link) -> Callable[[Message], None]:
        """Returns what to call with each of the worker's messages."""

    def left(self, link: Link, reason: str, culprit: int | None) -> None:
        """`culprit` is the stream whose code was running, or None if any may have been."""


class ElasticListener(Listener, Protocol):
    """What an executor needs besides, if its workers and stores come and go."""

    def was_idle(self, link: Link) -> bool:
        """Whether the worker has had no task since the last call."""

    def drain(self, link: Link) -> None:
        """Gives the worker no more tasks."""

    def no_workers(self, error: Exception) -> None:
        """Fails the jobs that wait for a worker."""

    def has_blocks(self, store: str) -> bool:
        """Whether some task's output is in the store."""

    def store_lost(self, store: str) -> None:
        """All of a store's blocks are gone."""


class Executor(ABC):
    """Keeps workers alive and stores their blocks. It reaches the driver only through a `Listener`."""

    # Equal for two executors exactly when their workers hash keys alike.
    hash_identity: str
    # Whether the workers are in the driver's own process, and so already see its state.
    in_process = False
    # If it starts workers on `demand`: `workers`, or else how many there was room for at the start.
    room = 0

    @abstractmethod
    async def start(self, settings: Settings, listener: ElasticListener) -> None:
        """Returns once its workers have joined, ready or not, unless it starts them on `demand`."""

    def demand(self, tasks: int) -> None:  # noqa: B027
        """Hears, after each change, how many workers the ready and running tasks could use."""

    @abstractmethod
    async def close(self) -> None:
        """Ends the workers and removes all blocks. Safe after a `start` that failed."""

    @abstractmethod
    async def put(self, name: str, data: bytes, *, replaceable: bool = False) -> Block:
        """Stores bytes as a block of one segment. A `replaceable` one may go while no task runs."""

    @abstractmethod
    def remove(self, store: str, names: Sequence[str]) -> None:
        """Removes blocks in the background. Some may never have been written."""

    async def admit(self, node: Any, link: Link) -> None:  # noqa: B027
        """Raises if the worker cannot run `node`."""

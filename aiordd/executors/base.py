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

    def store_lost(self, store: str) -> None:
        """All of a store's blocks are gone."""


class Executor(ABC):
    """Keeps workers alive and stores their blocks. It reaches the driver only through a `Listener`."""

    # Equal for two executors exactly when their workers hash keys alike.
    hash_identity: str
    # Whether the workers are in the driver's own process, and so already see its state.
    in_process = False

    @abstractmethod
    async def start(self, settings: Settings, listener: Listener) -> None:
        """Returns once at least one worker has joined. It need not be ready yet."""

    @abstractmethod
    async def close(self) -> None:
        """Ends the workers and removes all blocks. Safe after a `start` that failed."""

    @abstractmethod
    async def put(self, name: str, data: bytes) -> Block:
        """Stores bytes from the driver as a block of one segment."""

    @abstractmethod
    def remove(self, store: str, names: Sequence[str]) -> None:
        """Removes blocks in the background. Some may never have been written."""

    async def admit(self, node: Any) -> None:  # noqa: B027
        """Raises if these workers cannot run `node`, whose partitions are known by now."""

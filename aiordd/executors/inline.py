"""Runs the workers on the driver's own loop, where a debugger can follow. Functions are still pickled."""

import asyncio

from aiordd.executors.base import Link, Listener, Message, Settings
from aiordd.executors.local import LocalExecutor, hash_identity, usable_cores
from aiordd.executors.worker import Worker


class _InlineLink(Link):
    in_process = True

    def __init__(self, executor: "InlineExecutor", number: int, memory: int, listener: Listener) -> None:
        self.id = f"inline-{number}"
        self.hosts = executor.hosts
        self._loop = asyncio.get_running_loop()
        self.worker = Worker(self._reply, executor.store, memory, [0])
        self._receive = listener.joined(self)

    def _reply(self, message: Message) -> None:
        self._loop.call_soon(self._receive, message)

    def send(self, message: Message) -> None:
        self._loop.call_soon(self.worker.receive, message)


class InlineExecutor(LocalExecutor):
    in_process = True

    def __init__(self) -> None:
        self._links: list[_InlineLink] = []

    async def start(self, settings: Settings, listener: Listener) -> None:
        self.hash_identity = f"{hash_identity()}/inline/{hash('aiordd')}"
        self.open_scratch(settings)
        count = settings.workers or usable_cores()
        self._links = [_InlineLink(self, number, settings.memory, listener) for number in range(count)]

    async def close(self) -> None:
        await asyncio.sleep(0)  # Messages on their way arrive first.
        while self._links:
            await self._links.pop().worker.close()
        await super().close()

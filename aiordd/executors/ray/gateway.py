"""The driver's end of the gateway process, through which it calls Ray."""

import asyncio
import pickle
from typing import Any, NamedTuple

from aiordd.core.node_state import new_id
from aiordd.executors.base import Settings
from aiordd.executors.processes import ChildProcess

_BOOT = "from aiordd.executors.ray.gateway_main import main; main()"
_CLOSE_SECONDS = 20.0


class Request(NamedTuple):
    address: str
    runtime_env: dict[str, Any]
    settings: Settings


class CallFailed(Exception):
    """Ray could not make a call, or the actor raised. The text says why."""


class Gateway:
    """Calls the methods of `RayDriver`.

    A call is [id, method, arguments], and its answer [id, result, failure].
    A failure with no id is the gateway's last word.
    """

    def __init__(self, request: Request) -> None:
        self.failure: str | None = None
        self._request = request
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._opened = asyncio.Event()
        self._answered = False

    async def run(self) -> None:
        """Returns once the process is gone."""
        try:
            self._process = ChildProcess("", self._request.settings, _BOOT)
            try:
                await self._process.connect(self._receive)
                self._process.write([pickle.dumps(self._request)])
                self._opened.set()
                self._fail(f"Ray's driver {await self._process.departure()}")
            finally:
                await self._process.close(_CLOSE_SECONDS if self._answered else 0)
        except OSError as error:
            self._fail(str(error))

    def _receive(self, array: list[Any]) -> None:
        call_id, result, failure = array
        if call_id is None:
            self._fail(failure)
        elif (answer := self._answers.pop(call_id, None)) is not None and not answer.done():
            self._answered = True
            answer.set_result((result, failure))

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._opened.set()
        for call_id in list(self._answers):
            self._receive([call_id, None, self.failure])

    def tell(self, method: str, *arguments: Any) -> None:
        """Nobody hears of a failure. Before the gateway is open there is no actor to tell."""
        if self.failure is None and self._opened.is_set():
            self._process.write([None, method, arguments])

    async def call(self, method: str, *arguments: Any) -> Any:
        await self._opened.wait()
        result, failure = None, self.failure
        if failure is None:
            answer = self._answers[call_id := new_id()] = asyncio.get_running_loop().create_future()
            self._process.write([call_id, method, arguments])
            result, failure = await answer
        if failure is not None:
            raise CallFailed(failure)
        return result


class Actor(NamedTuple):
    """A handle to an actor, by its name."""

    gateway: Gateway
    name: str

    async def create(self, kind: str, resources: dict[str, float], node: str | None) -> Any:
        return await self.gateway.call("create", self.name, kind, resources, node)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self.gateway.call("call", self.name, method, *arguments)

    def end(self) -> None:
        self.gateway.tell("end", self.name)

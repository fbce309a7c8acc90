"""Sends each partition through a command, a line to a record."""

import asyncio
import contextlib
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.lifetimes import finish, stop
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary

_STDERR_KEPT = 4096


class PipeError(subprocess.CalledProcessError):
    """A piped command exited with a status other than 0."""

    def __str__(self) -> str:
        return f"{self.cmd[0]} exited with status {self.returncode}: {self.stderr.strip() or '(no stderr)'}"


def _kill_tree(process: Any) -> None:
    # It shares the worker's process group, so that it also dies with the worker.
    import psutil

    if process.returncode is None:
        with contextlib.suppress(psutil.Error):
            command = psutil.Process(process.pid)
            for member in (*command.children(recursive=True), command):
                with contextlib.suppress(psutil.Error):
                    member.kill()


class Piped(Unary[str]):
    """Runs one process for each partition, and owns the tasks that feed it and read its stderr."""

    mixes_files = True

    def __init__(
        self, parent: Node[Any], command: str | Sequence[str], env: Mapping[str, str] | None, check: bool
    ) -> None:
        super().__init__(parent)
        self.command = shlex.split(command) if isinstance(command, str) else [*map(os.fspath, command)]
        if not self.command:
            raise ValueError("pipe needs a command")
        self.env = dict(env or {})
        if not all(isinstance(text, str | os.PathLike) for text in (*self.env, *self.env.values())):
            raise TypeError("the names and values in pipe's env must be strings")
        self.check = check

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[str]:
        import anyio  # Only a worker that runs a command pays for it.

        errors = bytearray()

        async def start() -> Any:
            env = dict(os.environ)
            if task.input_file:
                env["map_input_file"] = env["mapreduce_map_input_file"] = task.input_file.path
            try:
                process = await anyio.open_process(self.command, env=env | self.env)
            except OSError as error:
                error.filename = self.command[0]  # uvloop leaves it out.
                raise
            stack.push_async_exit(process)
            stack.callback(_kill_tree, process)
            return process

        async def send(batch: Sequence[Any]) -> None:
            try:
                while batch:
                    text = "".join([str(record).rstrip("\n") + "\n" for record in batch])
                    try:
                        await process.stdin.send(text.encode())
                    except (anyio.BrokenResourceError, ConnectionError):
                        return  # The command wants no more. The same from upstream is an error.
                    batch = await anext(batches, [])
            except BaseException:
                _kill_tree(process)
                raise
            await process.stdin.aclose()

        async def listen() -> None:
            async for chunk in process.stderr:
                errors[:] = (errors + chunk)[-_STDERR_KEPT:]

        async with contextlib.AsyncExitStack() as stack:
            batches = await stack.enter_async_context(self.read(split, task))
            # The input file is known only once reading has begun.
            first: Sequence[Any] = await anext(batches, [])
            process = await finish(start())  # Or a cancellation would leave its children running.
            sending, listening = asyncio.create_task(send(first)), asyncio.create_task(listen())
            stack.push_async_callback(stop, sending, listening)
            rest = bytearray()
            async for chunk in process.stdout:
                whole, newline, tail = chunk.rpartition(b"\n")
                if newline:
                    try:
                        yield (rest + whole).decode().split("\n")
                    except UnicodeDecodeError as error:
                        yield error.object[: error.start].decode().split("\n")[:-1]
                        raise
                    rest.clear()
                rest += tail
            await listening
            await process.wait()
            if sending.done():
                sending.result()
            if self.check and process.returncode:
                raise PipeError(process.returncode, self.command, stderr=errors.decode(errors="replace"))
            if rest:
                yield [rest.decode()]

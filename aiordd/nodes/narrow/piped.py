"""Sends each partition through a command, a line to a record."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, BinaryIO

from aiordd.core.batches.streams import Batches
from aiordd.core.lifetimes import stop
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary

_STDERR_KEPT = 4096
_READ_BYTES = 1 << 16


class PipeError(subprocess.CalledProcessError):
    """A piped command exited with a status other than 0."""

    def __str__(self) -> str:
        return f"{self.cmd[0]} exited with status {self.returncode}: {self.stderr.strip() or '(no stderr)'}"


async def _when(watch: Any, unwatch: Any, file: BinaryIO) -> None:
    ready = asyncio.Event()
    watch(file.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(file.fileno())


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    loop = asyncio.get_running_loop()
    while (chunk := file.read(_READ_BYTES)) != b"":
        if chunk is None:
            await _when(loop.add_reader, loop.remove_reader, file)
        else:
            yield chunk


async def _write(file: BinaryIO, data: bytes) -> None:
    loop, rest = asyncio.get_running_loop(), memoryview(data)
    while rest := rest[file.write(rest) or 0 :]:
        await _when(loop.add_writer, loop.remove_writer, file)


def _kill_tree(process: "subprocess.Popen[bytes]") -> None:
    # It shares the worker's process group, so that it also dies with the worker.
    import psutil

    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.send_signal(signal.SIGKILL)
    process.kill()
    process.wait()


class Piped(Unary[str]):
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
        async with self.read(split, task) as batches:
            # The input file is known only once reading has begun.
            first: Sequence[Any] = await anext(batches, [])
            names = ("map_input_file", "mapreduce_map_input_file") if task.input_file else ()
            env = {
                **os.environ,
                **{name: task.input_file.path for name in names if task.input_file},
                **self.env,
            }
            pipe = subprocess.PIPE
            with subprocess.Popen(self.command, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=env) as process:
                async with contextlib.aclosing(self._converse(process, first, batches)) as outputs:
                    async for lines in outputs:
                        yield lines

    async def _converse(self, process: Any, first: Sequence[Any], batches: Batches[Any]) -> Batches[str]:
        for file in (process.stdin, process.stdout, process.stderr):
            os.set_blocking(file.fileno(), False)
        errors = bytearray()

        async def send() -> None:
            batch = first
            try:
                with process.stdin:
                    while batch:
                        text = "".join([str(record).rstrip("\n") + "\n" for record in batch])
                        try:
                            await _write(process.stdin, text.encode())
                        except BrokenPipeError:  # The command wants no more. Upstream's own is an error.
                            return
                        batch = await anext(batches, [])
            except Exception:
                _kill_tree(process)
                raise

        async def listen() -> None:
            async for chunk in _chunks(process.stderr):
                errors[:] = (errors + chunk)[-_STDERR_KEPT:]

        sending, listening = asyncio.create_task(send()), asyncio.create_task(listen())
        try:
            rest = bytearray()
            async for chunk in _chunks(process.stdout):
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
            while process.poll() is None:
                await asyncio.sleep(0.001)
            if sending.done():
                sending.result()
            if self.check and process.returncode:
                raise PipeError(process.returncode, self.command, stderr=errors.decode(errors="replace"))
            if rest:
                yield [rest.decode()]
        finally:
            if process.poll() is None:
                _kill_tree(process)
            await stop(sending, listening)

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Starts uvicorn as its own process, on a loopback port."""

    @asynccontextmanager
    async def serve(app, *options, folder=Path(__file__).parent, port=0, **environment):
        home = tmp_path_factory.mktemp("service")
        scratch, log = home / "scratch", home / "log"
        scratch.mkdir()
        with socket.create_server(("127.0.0.1", port)) as listener, log.open("w") as output:
            port = listener.getsockname()[1]
            command = [sys.executable, "-m", "uvicorn", app, "--app-dir", folder, "--fd", listener.fileno()]
            process = subprocess.Popen(
                [*map(str, command), "--timeout-graceful-shutdown", "1", *options],
                pass_fds=[listener.fileno()],
                stdout=output,
                stderr=output,
                env={**os.environ, "TMPDIR": str(scratch), **environment},
            )
        url = f"http://127.0.0.1:{port}"
        try:
            async with httpx.AsyncClient(base_url=url, timeout=30, trust_env=False) as client:
                await client.get("/")
                yield SimpleNamespace(
                    client=client, url=url, port=port, process=process, scratch=scratch, log=log
                )
        finally:
            process.terminate()
            try:
                await asyncio.to_thread(process.wait, 20)
            finally:
                process.kill()

    return serve


@pytest.fixture(scope="session")
def job_in_state():
    """Waits until the dashboard shows the newest job of that name in that state."""

    async def job_in_state(server, name, state):
        async with asyncio.timeout(20):
            while True:
                jobs = (await server.client.get("/jobs/index.json")).json()["jobs"]
                job = next((job for job in jobs if job["name"] == name), None)
                if job and job["state"] == state:
                    return job
                await asyncio.sleep(0.02)

    return job_in_state

"""Installs the package as a user would, into new environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
from files.conftest import s3, s3_server, web  # noqa: F401

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

ROOT = Path(__file__).parent.parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

# Each is the body of an `async def` with a context open.
USES = {
    "fastapi": """
        from aiordd.fastapi import ContextDep, NDJSONResponse, dashboard, lifespan
        from fastapi import FastAPI

        app = FastAPI()
        app.include_router(dashboard(), prefix="/jobs")

        @app.get("/numbers")
        async def numbers(ctx: ContextDep):
            return NDJSONResponse(ctx.range(3))

        async def get(path):
            sent = asyncio.Queue()
            scope = {"type": "http", "method": "GET", "path": path, "headers": [], "query_string": b""}
            await app(scope, asyncio.Queue().get, sent.put)
            return b"".join(sent.get_nowait().get("body", b"") for _ in range(sent.qsize()))

        async with lifespan(app, workers=1):
            assert await get("/numbers") == b"0\\n1\\n2\\n"
            assert b"GET /numbers" in await get("/jobs/")
    """,
    "http": """
        assert await ctx.text_file(servers["web"] + "/ranges/lines.txt").collect() == ["a", "b"]
    """,
    "otel": """
        from opentelemetry import trace

        names = []

        class Tracer(trace.NoOpTracer):
            def start_span(self, name, *args, **kwargs):
                names.append(name)
                return super().start_span(name, *args, **kwargs)

        class Provider(trace.TracerProvider):
            def get_tracer(self, *args, **kwargs):
                return Tracer()

        trace.set_tracer_provider(Provider())
        await ctx.range(3).count()
        assert names == ["aiordd count"]
    """,
    "progress": """
        import contextlib, io, time

        with contextlib.redirect_stderr(io.StringIO()) as screen:
            async with aiordd.Context(workers=1, progress=True) as watched:
                await watched.parallelize([2]).set_name("napping").foreach(time.sleep)
        assert "napping" in screen.getvalue()
    """,
    "ray": """
        from aiordd.executors.ray import driver

        assert not driver.ray.is_initialized()
    """,
    "s3": """
        path, options = servers["s3"] + "/lines", servers["s3_options"]
        await ctx.parallelize(["a", "b"]).save_as_text_file(path, storage_options=options)
        assert await ctx.text_file(path, storage_options=options).collect() == ["a", "b"]
    """,
}
# With Ray there, this would look for a cluster. Nothing asks for `otel`: the application imports it or not.
MISSING = {name: USES[name] for name in USES.keys() - {"otel"}} | {
    "ray": "await aiordd.Context(executor=aiordd.RayExecutor('127.0.0.1:1')).__aenter__()"
}

PROGRAM = """
import asyncio, json, sys
import aiordd

async def main(servers):
    async with aiordd.Context(workers=1) as ctx:
{}

asyncio.run(main(json.loads(sys.argv[1])))
"""


def run(*command, cwd, check=True):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a git repository, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "aiordd", folder / "aiordd")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*settings, "commit", "-m", "Add the package"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", cwd=source)  # By way of the sdist, which checks that too.
    (built,) = source.glob("dist/*-py3-none-any.whl")
    return built


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Gives the Python of a new environment that holds only `requirement`; not even pip or setuptools."""
    tools = tmp_path_factory.mktemp("pip")
    run(sys.executable, "-m", "venv", tools, cwd=tools)
    folders = []

    def install(requirement):
        folders.append(folder := tmp_path_factory.mktemp("environment"))
        run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
        python = folder / "bin" / "python"
        run(tools / "bin" / "pip", "--python", python, "install", "--no-compile", requirement, cwd=folder)
        return python

    yield install
    for folder in folders:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def bare(install, wheel):
    return install(wheel)


@pytest.fixture
def use(web, s3, tmp_path):  # noqa: F811
    web.files["lines.txt"] = b"a\nb\n"
    servers = json.dumps({"web": web.url, "s3": s3.url, "s3_options": s3.options})

    def use(python, body, check=True):
        program = PROGRAM.format(textwrap.indent(textwrap.dedent(body), " " * 8))
        return run(python, "-c", program, servers, cwd=tmp_path, check=check)

    return use


def check_word_count(python, folder):
    (folder / "poem.txt").write_text("To be or not to be\nto\n")
    script = shutil.copy(ROOT / "docs" / "examples" / "word_count.py", folder)
    lines = run(python, script, "poem.txt", cwd=folder).stdout.splitlines()
    assert [line.split() for line in lines[:2]] == [["3", "to"], ["2", "be"]]
    assert lines[-1].startswith("7 words")


def test_the_wheel_counts_words_with_no_extras(bare, tmp_path):
    check_word_count(bare, tmp_path)
    assert list(bare.parent.parent.glob("lib/*/site-packages/aiordd/py.typed"))


def test_the_wheel_saves_a_table_with_no_extras(bare, use):
    body = """
        assert "pyarrow" not in sys.modules
        await ctx.parallelize([{"k": 1, "n": 2}]).save_as_parquet_file("table", partition_by=["k"])
        assert (await ctx.parquet_file("table").to_arrow()).to_pylist() == [{"k": 1, "n": 2}]
    """
    use(bare, body)


def test_a_git_url_counts_words_with_no_extras(install, source, tmp_path):
    check_word_count(install(f"git+{source.as_uri()}"), tmp_path)


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_works_alone(install, wheel, use, extra):
    use(install(f"{wheel}[{extra}]"), USES[extra])


@pytest.mark.parametrize("extra", sorted(MISSING))
def test_a_missing_extra_is_named(bare, use, extra):
    failed = use(bare, MISSING[extra], check=False)
    assert failed.returncode
    assert f"aiordd[{extra}]" in failed.stderr

"""Interpreter options, newer Pythons, signals and shared disks."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from probes import first_time, run_script, start_script

import aiordd

OPTIONS = """
    import asyncio, sys, aiordd

    def options(_):
        flags = sys.flags
        return __debug__, flags.optimize, flags.utf8_mode, flags.dev_mode, sys.get_int_max_str_digits()

    async def main():
        async with aiordd.Context(workers=2) as ctx:
            assert_equal = lambda *values: len(set(values)) == 1 or sys.exit(repr(values))
            assert_equal(options(0), *await ctx.range(2).map(options).collect())
            assert_equal(*await ctx.range(8, num_slices=8).map(lambda _: hash("key")).collect())

    asyncio.run(main())
"""


@pytest.mark.parametrize("options", ["-O -X utf8", "-OO -X utf8=0 -X int_max_str_digits=0", "-I"])
async def test_workers_have_the_drivers_interpreter_options(tmp_path, monkeypatch, options):
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    folder = os.path.dirname(aiordd.__path__[0])
    source = f"\n    import sys; sys.path.insert(0, {folder!r}){OPTIONS}"
    process = await start_script(tmp_path, source, *options.split())
    assert (await process.communicate(), process.returncode) == ((b"", b""), 0)


ANNOTATED = """
    import asyncio, dataclasses, functools, typing, aiordd

    if typing.TYPE_CHECKING:
        from decimal import Decimal

    @dataclasses.dataclass
    class Price:
        amount: UNKNOWN
        parts: list[UNKNOWN] = dataclasses.field(default_factory=list)

    class Plain:
        count: int

    @functools.cache
    def price(amount: UNKNOWN, *, scale=2) -> Price:
        return Price(amount * scale)

    def described(_):
        return typing.get_type_hints(Plain), dataclasses.fields(Price)[0].default is dataclasses.MISSING

    async def main():
        async with aiordd.Context(workers=1) as ctx:
            assert await ctx.range(2).map(price).collect() == [Price(0), Price(2)]
            assert await ctx.range(1).map(described).collect() == [({"count": int}, True)]
            await ctx.range(2).map(price).checkpoint("saved", resume=True)
            print(len(ctx.jobs))

    asyncio.run(main())
"""


async def test_annotations_travel_even_if_imported_only_for_typing(tmp_path):
    source = ANNOTATED.replace("UNKNOWN", "Decimal" if sys.version_info >= (3, 14) else '"Decimal"')
    assert [await run_script(tmp_path, source) for _ in range(2)] == ["3\n", "2\n"]


def test_windows_is_refused_at_import():
    program = "import sys; sys.platform = 'win32'; import aiordd"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: aiordd does not support Windows" in failed.stderr


async def test_a_stopped_worker_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("aiordd.executors.processes._LOOK_FOR_STOP_EVERY", 0.02)

    def stop(n):
        if n < 0 or first_time(tmp_path / "stopped"):
            os.kill(os.getpid(), signal.SIGSTOP)
        return n

    async with aiordd.Context(workers=1) as ctx:
        assert await ctx.range(3).map(stop).collect() == [0, 1, 2]
        with pytest.raises(aiordd.WorkerLostError, match="stopped by SIGSTOP"):
            await ctx.parallelize([-1]).map(stop).collect()


@pytest.mark.parametrize(("kind", "swept"), [("nfs4", False), ("ext4", True)])
async def test_another_machines_scratch_folder_is_swept_only_on_a_local_disk(
    tmp_path, monkeypatch, kind, swept
):
    """Over NFS, a live folder of another host looks unlocked, as these do."""
    mounts = [
        SimpleNamespace(mountpoint=str(path), fstype=k) for path, k in (("/", "ext4"), (tmp_path, kind))
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    async with aiordd.Context(executor="inline", scratch_dir=tmp_path):
        (own,) = tmp_path.iterdir()
    others = [tmp_path / f"aiordd-scratch-{'a' * 12}{machine}" for machine in ("", "-00000000")]
    for folder in (own, *others):
        folder.mkdir()
    async with aiordd.Context(executor="inline", scratch_dir=tmp_path):
        pass
    assert sorted(tmp_path.iterdir()) == ([] if swept else others)


HALF_IMPORTED = """
    import asyncio, importlib, importlib.util, sys, threading, time, aiordd

    begun = threading.Event()

    class Slowly:
        def find_spec(self, name, *_):
            if name == NAME:
                sys.meta_path.remove(self)
                spec = importlib.util.find_spec(name)
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (begun.set(), time.sleep(0.7), execute(module))
                return spec

    async def main():
        async with aiordd.Context(executor="inline", memory="1MB", optimize=False) as ctx:
            spilling = lambda: ctx.range(20_000).map(lambda n: (n, str(n) * 100)).group_by_key(2).count()
            await spilling()
            ballast = b"x" * 50_000_000  # So that a spill also asks the allocators for memory back.
            sys.meta_path.insert(0, Slowly())
            threading.Thread(target=importlib.import_module, args=[NAME]).start()
            assert begun.wait(20)
            print(await spilling())

    asyncio.run(main())
"""


@pytest.mark.parametrize("module", ["pyarrow", "numpy.random", "decimal"])
async def test_a_job_runs_while_another_thread_imports_a_module(tmp_path, module):
    assert await run_script(tmp_path, HALF_IMPORTED.replace("NAME", repr(module))) == "20000\n"

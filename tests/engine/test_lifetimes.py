"""Nothing is left behind, and the host is left as it was."""

import asyncio
import gc
import logging
import os
import signal
import stat
import uuid
import weakref
from operator import add

import psutil
import pytest
import uvloop
from probes import blocks, is_gone, note, notes, run_script, start_script, until, worker_pids

import aiordd


@pytest.fixture
def no_collector():
    """What goes without the cycle collector goes promptly in a real service."""
    gc.disable()
    yield
    gc.enable()


async def test_blocks_go_with_their_rdd(tmp_path, no_collector):
    async def same(record):
        return record

    async with aiordd.Context(workers=2, scratch_dir=tmp_path) as ctx:

        def build():
            table, large = ctx.broadcast({1: 2}), list(range(100_000))
            pairs = ctx.range(100).map(same).map(lambda n: (large[n] % 5, table.value[1])).cache()
            return (
                pairs.reduce_by_key(add).join(pairs).union(pairs.map_values(lambda n: (n, n))).sort_by_key()
            )

        rdd = build()
        assert await rdd.count() == 200
        assert len([record async for record in rdd]) == 200
        assert len(blocks(tmp_path)) > 8
        del rdd
        await until(lambda: not blocks(tmp_path))


async def test_results_are_not_kept_after_their_action(pctx, no_collector):
    class Row:
        pass

    async def make(n):
        return Row()

    rdd = pctx.range(3).map(make)
    row = weakref.ref((await rdd.collect())[0])
    await until(lambda: row() is None)


async def test_failed_and_cancelled_jobs_leave_no_blocks(tmp_path):
    async with aiordd.Context(workers=2, scratch_dir=tmp_path) as ctx:
        with pytest.raises(ZeroDivisionError):
            await ctx.range(-50_000, 1, num_slices=4).key_by(lambda n: 1 / n).group_by_key().count()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await ctx.range(10**12).key_by(str).group_by_key().count()
        await until(lambda: gc.collect() >= 0 and not blocks(tmp_path))


async def test_workers_free_a_dropped_broadcast(pctx, tmp_path):
    class Noisy:
        def __del__(self):
            note(tmp_path / "log", "freed")

    shared = pctx.broadcast(Noisy())
    assert await pctx.range(2).map(lambda n, shared=shared: shared.value is not None).collect() == [True] * 2
    del shared
    await until(lambda: len(notes(tmp_path / "log")) == 3)


BUSY_SCRIPT = """
    import asyncio, os, signal, aiordd

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell job ignores it.

    def work(n):
        os.write(1, b"%d\\n" % os.getpid())
        while n:
            pass
        sum(range(10**14))

    async def main():
        async with aiordd.Context(workers=2, scratch_dir="scratch") as ctx:
            await ctx.range(2).foreach(work)

    try:
        asyncio.run(main())
    except KeyboardInterrupt:
        print("interrupted")
"""


async def test_busy_workers_go_with_a_killed_parent_and_its_scratch_is_swept(tmp_path):
    async with aiordd.Context(workers=1, scratch_dir=tmp_path / "scratch"):
        (live,) = (tmp_path / "scratch").iterdir()
        assert stat.S_IMODE(live.stat().st_mode) == 0o700
        script = await start_script(tmp_path, BUSY_SCRIPT)
        pids = [int(await script.stdout.readline()) for _ in range(2)]
        script.kill()
        await script.communicate()
        await until(lambda: all(map(is_gone, pids)))
        assert len(list(live.parent.iterdir())) == 2
        async with aiordd.Context(workers=1, scratch_dir=live.parent):
            pass
        assert list(live.parent.iterdir()) == [live]


async def test_ctrl_c_ends_a_script_cleanly(tmp_path):
    script = await start_script(tmp_path, BUSY_SCRIPT)
    pids = [int(await script.stdout.readline()) for _ in range(2)]
    script.send_signal(signal.SIGINT)
    assert await script.communicate() == (b"interrupted\n", b"")
    assert all(map(is_gone, pids))
    assert not list((tmp_path / "scratch").iterdir())


async def test_a_script_needs_no_guard_and_the_host_is_untouched(tmp_path):
    source = """
        import asyncio, copyreg, gc, logging, multiprocessing, signal, sys, threading
        import cloudpickle, psutil

        def host():
            handlers = [signal.getsignal(number) for number in signal.Signals]
            loggers = logging.root.handlers + logging.getLogger("aiordd").handlers
            registries = dict(copyreg.dispatch_table), cloudpickle.list_registry_pickle_by_value()
            return handlers, loggers, registries, gc.get_threshold(), gc.isenabled(), sys.getswitchinterval()

        before = host()
        import aiordd
        assert threading.active_count() == 1 and not psutil.Process().children()
        print("body")

        async def main():
            async with aiordd.Context(workers=1) as ctx:
                print(await ctx.range(4).key_by(lambda n: n % 2).group_by_key().count(), flush=True)
                assert host() == before
                everyone = [psutil.Process(), *psutil.Process().children()]
                assert not [port for process in everyone for port in process.net_connections("inet")]

        def run():
            loop = asyncio.new_event_loop()
            loop.run_until_complete(main())
            loop.close()

        sys.stdout.flush()
        daemon = multiprocessing.get_context("fork").Process(target=run, daemon=True)
        for elsewhere in (daemon, threading.Thread(target=run)):
            elsewhere.start()
            elsewhere.join()
        run()
    """
    assert await run_script(tmp_path, source) == "body\n2\n2\n2\n"


async def test_the_asyncio_repl(tmp_path):
    lines = b"""import aiordd, enum
ctx = await aiordd.Context(workers=1, progress=False).__aenter__()
Colour = enum.Enum("Colour", "RED")
print("got", await ctx.range(9000).map(lambda n: Colour.RED).distinct().first() is Colour.RED)
await ctx.__aexit__()
"""
    pipe = asyncio.subprocess.PIPE
    python = psutil.Process().cmdline()[0]
    repl = await asyncio.create_subprocess_exec(python, "-m", "asyncio", stdin=pipe, stdout=pipe, stderr=pipe)
    output, errors = await repl.communicate(lines)
    assert b"got True" in output, errors


@pytest.mark.heavy
def test_a_notebook():
    import nbformat
    from nbclient import NotebookClient

    cells = [
        "import aiordd, enum; ctx = await aiordd.Context(workers=2).__aenter__()",
        "class Colour(enum.Enum):\n    RED = 1",
        "await ctx.range(9000).map(lambda n: Colour.RED).distinct().first() is Colour.RED",
        "await ctx.range(1).foreach(print)",
        "await ctx.__aexit__()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, kernel_name="python3").execute()
    assert notebook.cells[2].outputs[-1]["data"]["text/plain"] == "True"
    assert notebook.cells[3].outputs[0]["text"] == "0\n"


@pytest.mark.parametrize("executor", ["inline", "processes"])
async def test_uvloop(executor):
    async def same(record):
        return record

    async def main():
        async with aiordd.Context(workers=2, executor=executor) as ctx:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    await ctx.range(10**15).map(abs).sum()
            pairs = ctx.range(10_000).map(abs).map(same).pipe("cat").key_by(len).group_by_key()
            return sorted([(key, size) async for key, size in pairs.map_values(len)])

    assert await asyncio.to_thread(uvloop.run, main()) == [(1, 10), (2, 90), (3, 900), (4, 9000)]


async def test_use_before_entering_after_closing_or_from_another_loop_is_a_clear_error():
    ctx = aiordd.Context(workers=1)
    with pytest.raises(aiordd.ContextError, match="async with"):
        await ctx.range(1).count()
    async with ctx:
        pids = await worker_pids(ctx)
        with pytest.raises(aiordd.ContextError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, ctx.range(1).count())
    assert all(map(is_gone, pids))
    with pytest.raises(aiordd.ContextError, match="closed"):
        await ctx.range(1).count()
    with pytest.raises(aiordd.ContextError, match="only once"):
        await ctx.__aenter__()


async def test_what_workers_print_and_log_reaches_the_service(pctx, capsys, caplog):
    def talk(n):
        print("printed", n)
        logging.getLogger("shop").info("logged %s", n)
        logging.getLogger("shop").debug("hidden")

    with caplog.at_level(logging.INFO, "shop"):
        await pctx.range(7, 8).foreach(talk)
    assert capsys.readouterr().out == "printed 7\n"
    assert [(record.name, record.getMessage()) for record in caplog.records if record.name == "shop"] == [
        ("shop", "logged 7")
    ]


async def test_callbacks_run_in_workers_and_their_errors_fail_nothing(ctx, tmp_path):
    def register(n):
        task = aiordd.TaskContext.get()
        task.on_complete((tmp_path / str(n)).touch)
        task.on_complete(lambda: 1 / 0)

    await ctx.range(2).foreach(register)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


async def test_a_broadcast_is_unpickled_once_a_worker_and_freed_when_dropped(pctx, tmp_path):
    class Witness:
        def __init__(self, folder):
            self.folder = folder

        def __setstate__(self, state):
            self.folder, self.mark = state["folder"], state["folder"] / uuid.uuid4().hex
            self.mark.touch()

        def __del__(self):
            if hasattr(self, "mark"):
                self.mark.unlink()

    async def marks_seen(shared):
        marks = pctx.range(8, num_slices=8).map(lambda _: shared.value.mark.name)
        return {*await marks.collect(), *await marks.collect()}

    shared = pctx.broadcast(Witness(tmp_path))
    marks = await marks_seen(shared)
    assert marks == set(os.listdir(tmp_path))
    assert len(marks) <= 2
    del shared
    gc.collect()
    await until(lambda: not os.listdir(tmp_path))

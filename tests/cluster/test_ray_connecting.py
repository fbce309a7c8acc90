"""Joining a cluster, sending it code, and leaving nothing behind."""

import asyncio
import importlib.util
import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from cluster.local_cluster import offline_settings
from cluster.placing import context_on, on_nodes
from engine.probes import is_gone, note, notes, run_script, start_script, until, worker_pids

import aiordd

heavy = pytest.mark.heavy
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "on_a_cluster.py"


@pytest.mark.parametrize("address", ["local", "", "head", "ray://user:secret@127.0.0.1:10001"])
def test_an_address_that_names_no_running_cluster_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT") as caught:
        aiordd.RayExecutor(address)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("options", [{"address": 6379}, {"runtime_env": ["shop"]}, {"timeout": "long"}])
def test_an_argument_of_the_wrong_type_is_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        aiordd.RayExecutor(**options)


async def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"aiordd\[ray\]"):
        await aiordd.Context(executor=aiordd.RayExecutor()).__aenter__()


@heavy
async def test_the_environment_cannot_ask_for_a_new_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match=r"RAY_ADDRESS .* starts no cluster"):
        await aiordd.Context(executor=aiordd.RayExecutor()).__aenter__()


@heavy
@pytest.mark.parametrize(("listens", "reason"), [(False, "refused"), (True, "timeout=3 ")])
async def test_an_unreachable_cluster_is_an_error(tmp_path, monkeypatch, listens, reason):
    for name, value in offline_settings(tmp_path).items():
        monkeypatch.setenv(name, value)
    children = psutil.Process().children()
    with socket.socket() as not_ray:
        not_ray.bind(("127.0.0.1", 0))
        if listens:
            not_ray.listen()
        executor = aiordd.RayExecutor(f"127.0.0.1:{not_ray.getsockname()[1]}", timeout=3)
        with pytest.raises(ConnectionError, match=f"cannot join .*{reason}.*ray start"):
            await aiordd.Context(executor=executor).__aenter__()
    assert psutil.Process().children() == children


@heavy
async def test_nodes_that_cannot_run_workers_say_why(cluster, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConnectionError, match="cannot write to the scratch folder"):
        await context_on(cluster, scratch_dir=tmp_path / "file" / "folder").__aenter__()
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "tblib.py").write_text("raise ImportError('no tblib here')")
    environment = {"working_dir": str(tmp_path / "broken")}
    with pytest.raises(ConnectionError, match=r"no tblib here.*runtime_env="):
        await context_on(cluster, runtime_env=environment).__aenter__()


@heavy
async def test_closing_frees_actors_workers_resources_and_blocks(cluster, tmp_path):
    @contextmanager
    def connection():
        yield
        note(tmp_path / "log", "left")

    def left_over():
        return cluster.living_actors(), {*cluster.scratch("head"), *cluster.scratch("other")}

    actors, folders = left_over()
    resource = aiordd.resource(connection)
    async with context_on(cluster) as ctx:
        pids = await worker_pids(ctx)
        kept = on_nodes(ctx, "head", "other").map(lambda _: resource.value).repartition(2).cache()
        assert await kept.count() == 2
        assert (len(left_over()[0] - actors), len(left_over()[1] - folders)) == (2, 2)
    assert all(map(is_gone, pids))
    assert notes(tmp_path / "log") == ["left", "left"]
    assert left_over()[1] <= folders
    await until(lambda: left_over()[0] <= actors)


@heavy
async def test_an_executor_serves_one_context_at_a_time(cluster):
    executor = aiordd.RayExecutor(cluster.address)
    for _ in range(2):
        async with aiordd.Context(executor=executor, workers=1) as ctx:
            with pytest.raises(aiordd.ContextError, match="in use"):
                await aiordd.Context(executor=executor).__aenter__()
            assert len(set(await ctx.range(8, num_slices=8).map(lambda _: os.getpid()).collect())) == 1


@heavy
async def test_workers_and_blocks_go_when_the_service_is_killed(cluster, tmp_path):
    source = f"""
        import asyncio, os, aiordd

        async def main():
            executor = aiordd.RayExecutor({cluster.address!r})
            async with aiordd.Context(executor=executor, scratch_dir={str(tmp_path / "scratch")!r}) as ctx:
                kept = ctx.range(2).map(lambda _: os.getpid()).cache()
                print(*await kept.collect(), flush=True)
                await ctx.range(10**15).foreach(lambda _: print(end="\\n" * 100))

        asyncio.run(main())
    """
    service = await start_script(tmp_path, source)
    pids = [int(pid) for pid in (await service.stdout.readline()).split()]
    assert len(pids) == len(os.listdir(tmp_path / "scratch")) == 2
    await service.stdout.readline()
    service.kill()
    await service.communicate()
    await until(lambda: all(map(is_gone, pids)) and not os.listdir(tmp_path / "scratch"))


@heavy
async def test_the_service_imports_no_ray_and_keeps_its_signals_and_ports(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    source = """
        import asyncio, signal, sys, psutil, aiordd

        def state():
            handlers = [signal.getsignal(number) for number in signal.Signals]
            return handlers, sys.excepthook, psutil.Process().net_connections("inet")

        async def main():
            before = state()
            async with aiordd.Context(executor=aiordd.RayExecutor()) as ctx:
                print(await ctx.range(4).sum(), state() == before, "ray" in sys.modules)

        asyncio.run(main())
    """
    assert await run_script(tmp_path, source) == "6 True False\n"


@heavy
async def test_an_existing_connection_gives_its_cluster_and_runtime_env(cluster, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "greeting.txt").write_text("hello")
    source = f"""
        import warnings
        warnings.simplefilter("ignore")
        import asyncio, pathlib, aiordd, ray

        async def main():
            async with aiordd.Context(executor=aiordd.RayExecutor()) as ctx:
                print(await ctx.range(2).map(lambda _: pathlib.Path("greeting.txt").read_text()).collect())

        ray.init({cluster.address!r}, runtime_env={{"working_dir": "app"}}, logging_level="ERROR")
        asyncio.run(main())
        print(ray.get(ray.remote(lambda: "still connected").remote()))
    """
    assert await run_script(tmp_path, source) == "['hello', 'hello']\nstill connected\n"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """A module that only this process has: its folder is on no import path."""
    source = "class Order:\n    cents = 250\n\ndef double(number):\n    return 2 * number\n"
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").write_text(source)
    spec = importlib.util.spec_from_file_location("shop", tmp_path / "shop" / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "shop", module)
    spec.loader.exec_module(module)
    return module


@heavy
async def test_functions_travel_and_classes_need_a_runtime_env(ray_ctx, cluster, shop):
    assert await ray_ctx.range(3).map(shop.double).collect() == [0, 2, 4]
    with pytest.raises(aiordd.ShippingError, match=r"'shop'.*RayExecutor\(runtime_env="):
        await ray_ctx.range(2).map(lambda _: shop.Order().cents).collect()
    with pytest.raises(ModuleNotFoundError, match=r"(?s)'shop'.*RayExecutor\(runtime_env="):
        await ray_ctx.parallelize([shop.Order()]).map(lambda order: order.cents).collect()
    async with context_on(cluster, runtime_env={"py_modules": [shop]}) as ctx:
        orders = await on_nodes(ctx, "head", "other").map(lambda _: shop.Order()).collect()
    assert [type(order) for order in orders] == [shop.Order, shop.Order]


@heavy
async def test_the_example(cluster, tmp_path):
    (tmp_path / "words.txt").write_text("to be or\nnot to be\nto")
    command = [sys.executable, EXAMPLE, cluster.address, tmp_path / "words.txt"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert output.decode().splitlines()[:2] == ["3 to", "2 be"]

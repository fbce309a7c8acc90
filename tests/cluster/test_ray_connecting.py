"""Joining a cluster, sending it code, and leaving nothing behind."""

import asyncio
import importlib.util
import json
import os
import socket
import sys
import zipfile
from contextlib import contextmanager
from operator import add
from pathlib import Path

import psutil
import pytest
from cluster.local_cluster import offline_settings
from cluster.placing import all_at_once, context_on, on_nodes
from engine.probes import is_gone, run_script, start_script, until

import aiordd

heavy = pytest.mark.heavy
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "on_a_cluster.py"


@pytest.mark.parametrize("address", ["local", "", "head", "ray://user:secret@127.0.0.1:10001"])
def test_an_address_that_names_no_running_cluster_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT") as caught:
        aiordd.RayExecutor(address)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"address": 6379},
        {"runtime_env": ["shop"]},
        {"timeout": "long"},
        {"idle_timeout": None},
        {"resources": ["GPU"]},
        {"resources": {"GPU": "1"}},
    ],
)
def test_an_argument_of_the_wrong_type_is_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        aiordd.RayExecutor(**options)


@pytest.mark.parametrize("resources", [{"CPU": 0}, {"GPU": -1}, {"GPU": float("inf")}])
def test_a_worker_must_reserve_something(resources):
    with pytest.raises(ValueError, match="resources"):
        aiordd.RayExecutor(resources=resources)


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
@pytest.mark.parametrize("scheme", ["", "ray://"])
@pytest.mark.parametrize(("listens", "reason"), [(False, "refused"), (True, "timeout=3 ")])
async def test_an_unreachable_cluster_is_an_error(tmp_path, monkeypatch, scheme, listens, reason):
    for name, value in offline_settings(tmp_path).items():
        monkeypatch.setenv(name, value)
    children = psutil.Process().children()
    with socket.socket() as not_ray:
        not_ray.bind(("127.0.0.1", 0))
        if listens:
            not_ray.listen()
        executor = aiordd.RayExecutor(f"{scheme}127.0.0.1:{not_ray.getsockname()[1]}", timeout=3)
        with pytest.raises(ConnectionError, match=f"cannot join .*{reason}.*ray start"):
            await aiordd.Context(executor=executor).__aenter__()
    assert psutil.Process().children() == children


@heavy
async def test_nodes_that_cannot_run_workers_say_why(cluster, tmp_path):
    (tmp_path / "file").touch()
    async with context_on(cluster, scratch_dir=tmp_path / "file" / "folder") as ctx:
        with pytest.raises(aiordd.WorkerLostError, match="cannot write to the scratch folder"):
            await ctx.range(1, num_slices=1).count()
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "tblib.py").write_text("raise ImportError('no tblib here')")
    environment = {"working_dir": str(tmp_path / "broken")}
    async with context_on(cluster, runtime_env=environment) as ctx:
        with pytest.raises(aiordd.WorkerLostError, match=r"no tblib here.*runtime_env="):
            await ctx.range(1, num_slices=1).count()


@heavy
async def test_closing_frees_actors_workers_resources_and_blocks(cluster, capsys):
    @contextmanager
    def connection():
        yield
        print("left")

    def left_over():
        return cluster.living_actors(), {*cluster.scratch("head"), *cluster.scratch("other")}

    actors, folders = left_over()
    resource = aiordd.resource(connection)
    async with context_on(cluster) as ctx:
        pids = await all_at_once(ctx, 2, os.getpid)
        kept = on_nodes(ctx, "head", "other").map(lambda _: resource.value).repartition(2).cache()
        assert await kept.count() == 2
        assert (len(left_over()[0] - actors), len(left_over()[1] - folders)) == (4, 2)
    assert all(map(is_gone, pids))
    assert capsys.readouterr().out == "left\nleft\n"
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
                kept = ctx.range(1, num_slices=1).map(lambda _: os.getpid()).cache()
                print(*await kept.collect(), flush=True)
                await ctx.range(10**15, num_slices=1).foreach(lambda _: print(end="\\n" * 100))

        asyncio.run(main())
    """
    service = await start_script(tmp_path, source)
    pids = [int(pid) for pid in (await service.stdout.readline()).split()]
    assert len(pids) == len(os.listdir(tmp_path / "scratch")) == 1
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
async def test_workers_have_the_services_interpreter_options(cluster, tmp_path):
    source = f"""
        import asyncio, sys, aiordd

        async def main():
            async with aiordd.Context(executor=aiordd.RayExecutor({cluster.address!r})) as ctx:
                print(await ctx.range(1).map(lambda _: sys.flags.optimize).collect())

        asyncio.run(main())
    """
    service = await start_script(tmp_path, source, "-O")
    assert await service.communicate() == (b"[1]\n", b"")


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


@heavy
@pytest.mark.parametrize("joins", ["", "import ray; ray.init(logging_level='ERROR')"])
async def test_a_submitted_job_gives_its_runtime_env(cluster, tmp_path, monkeypatch, joins):
    """`ray job submit` starts its script with these two variables."""
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as package:
        package.writestr("app/greeting.txt", "hello")
        package.writestr("app/prices.py", "CENTS = 250")
    environment = {"working_dir": (tmp_path / "app.zip").as_uri(), "env_vars": {"STAGE": "live"}}
    monkeypatch.setenv(
        "RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": environment, "metadata": {}})
    )
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    source = f"""
        import warnings
        warnings.simplefilter("ignore")
        import asyncio, os, pathlib, aiordd

        def look(_):
            import prices
            return pathlib.Path("greeting.txt").read_text(), prices.CENTS, os.environ["STAGE"]

        async def main():
            async with aiordd.Context(executor=aiordd.RayExecutor()) as ctx:
                print(*await ctx.range(1).map(look).first())

        {joins}
        asyncio.run(main())
    """
    assert await run_script(tmp_path, source) == "hello 250 live\n"


@heavy
@pytest.mark.timeout(400)
async def test_a_ray_client_address_runs_jobs_and_leaves_nothing(own_cluster, shop, capfd):
    own_cluster.add("head", serves_clients=True)
    own_cluster.add("other")
    assert own_cluster.address.startswith("ray://")
    async with context_on(own_cluster, runtime_env={"py_modules": [shop]}) as ctx:
        assert sorted(await all_at_once(ctx, 2)) == ["head", "other"]
        padding = ctx.broadcast(bytes(3 << 20))
        pairs = on_nodes(ctx, "head", "other").map(lambda _: (shop.Order().cents, padding.value))
        assert await pairs.reduce_by_key(add).collect() == [(250, bytes(6 << 20))]
    assert own_cluster.scratch("head") == own_cluster.scratch("other") == []
    await until(lambda: not own_cluster.living_actors())
    assert "Traceback" not in capfd.readouterr().err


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

import math
import os
import sys
from contextlib import AsyncExitStack

import pytest
from cluster.local_cluster import local_cluster
from cluster.placing import all_at_once, context_on

import aiordd


@pytest.fixture(scope="session")
async def pctx():
    async with aiordd.Context(workers=2, progress=False) as context:
        yield context


@pytest.fixture(scope="session")
async def inline_ctx():
    async with aiordd.Context(workers=2, executor="inline", progress=False) as context:
        yield context


@pytest.fixture(scope="session")
async def plain_ctx():
    async with aiordd.Context(workers=2, executor="inline", optimize=False, progress=False) as context:
        yield context


@pytest.fixture(scope="session")
def ray_cluster():
    with local_cluster("head", "other") as cluster:
        yield cluster


@pytest.fixture(scope="session")
async def ray_ctx(ray_cluster):
    """It keeps a worker on each node, and leaves the CPUs to other tests' contexts."""
    context = context_on(ray_cluster, resources={"CPU": 0, "seat": 1}, idle_timeout=math.inf)
    async with AsyncExitStack() as stack:
        with ray_cluster.environment():
            await stack.enter_async_context(context)
        await all_at_once(context, 2)
        yield context


def pytest_collection_modifyitems(items):
    """Of the tests that take `ctx`, only the operation suite also runs on the cluster."""

    def on_cluster(item):
        return hasattr(item, "callspec") and item.callspec.params.get("ctx") == "ray_ctx"

    items[:] = [item for item in items if not on_cluster(item) or item.path.parent.name == "operations"]


@pytest.fixture(params=["inline_ctx", "pctx", pytest.param("ray_ctx", marks=pytest.mark.heavy)])
def ctx(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def spark():
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    from pyspark import SparkConf, SparkContext

    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
    }
    context = SparkContext("local[2]", "aiordd-tests", conf=SparkConf().setAll(settings.items()))
    context.setLogLevel("OFF")
    yield context
    context.stop()

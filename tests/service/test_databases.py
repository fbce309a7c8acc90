"""The database guide and example, against a PostgreSQL server that these tests start on loopback."""

import asyncio
import glob
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from operator import add
from pathlib import Path
from types import SimpleNamespace

import asyncpg
import pytest

import aiordd

pytestmark = pytest.mark.heavy

DOCS = Path(__file__).parents[2] / "docs"
ORDERS = [{"id": n, "customer": n % 1500, "cents": n % 97} for n in range(5, 30_000, 3)]
TOTALS = Counter()
for order in ORDERS:
    TOTALS[order["customer"]] += order["cents"]


@pytest.fixture(scope="module")
async def url():
    # Debian keeps the server's programs off the PATH.
    path = os.pathsep.join([os.environ["PATH"], *glob.glob("/usr/lib/postgresql/*/bin")])
    initdb = shutil.which("initdb", path=path)
    assert initdb, "these tests need PostgreSQL's server; on Debian, apt-get install postgresql"
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        how = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        subprocess.run([initdb, "-D", folder, "-U", "test", "-A", "trust", "--no-sync"], check=True, **how)
        postgres = Path(initdb).with_name("postgres")
        command = [postgres, "-D", folder, "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with subprocess.Popen(command, **how) as server:
            try:
                await accepting(url := f"postgresql://test@127.0.0.1:{port}/postgres")
                yield url
            finally:
                server.send_signal(signal.SIGINT)


async def accepting(url):
    async with asyncio.timeout(60):
        while True:
            try:
                return await (await asyncpg.connect(url)).close()
            except (OSError, asyncpg.CannotConnectNowError):
                await asyncio.sleep(0.05)


@pytest.fixture
async def pool(url):
    async with asyncpg.create_pool(url, min_size=1, max_size=5) as pool:
        await pool.execute(
            "drop table if exists orders, totals;"
            "create table orders (id int primary key, customer int, cents int);"
            "create table totals (customer int primary key, cents bigint);"
            "insert into totals values (2, -1)"
        )
        await pool.copy_records_to_table("orders", records=[tuple(order.values()) for order in ORDERS])
        yield pool


@pytest.fixture(scope="module")
def guide():
    blocks = re.findall(
        r"^```python\n(.*?)^```", (DOCS / "databases.md").read_text(), re.MULTILINE | re.DOTALL
    )
    exec("\n".join(blocks), namespace := {"aiordd": aiordd, "__name__": "__main__"})
    return SimpleNamespace(**namespace)


async def connections_go(pool):
    async with asyncio.timeout(20):
        query = "select count(*) from pg_stat_activity where backend_type = 'client backend'"
        while await pool.fetchval(query) > pool.get_size():
            await asyncio.sleep(0.02)


async def test_key_ranges_give_each_row_once_and_their_connections_go_with_the_rdd(pctx, guide, url, pool):
    orders = guide.read_orders(pctx, url, *await pool.fetchrow("select min(id), max(id) from orders"))
    assert await orders.collect() == ORDERS
    del orders
    await connections_go(pool)


async def test_cursors_feed_upserts_on_the_same_pool(pctx, guide, pool):
    customers = range(2, 120, 3)
    pairs = guide.orders_of(pctx, pool, customers).map(lambda order: (order["customer"], order["cents"]))
    for _ in range(2):
        await guide.write_totals(pairs.reduce_by_key(add), pool)
        assert dict(await pool.fetch("select * from totals")) == {n: TOTALS[n] for n in customers}
    assert len(await pairs.take(1)) == 1
    assert pool.get_idle_size() == pool.get_size()


async def test_sqlalchemy_reads_and_upserts(pctx, guide, url, pool):
    await guide.add_up(pctx, url.replace("postgresql:", "postgresql+asyncpg:"), 5, ORDERS[-1]["id"])
    assert dict(await pool.fetch("select * from totals")) == TOTALS
    await connections_go(pool)


async def test_a_database_error_in_a_worker_is_the_drivers_own(pctx, guide, url, pool):
    await pool.execute("drop table orders")
    with pytest.raises(asyncpg.UndefinedTableError, match="orders"):
        await guide.read_orders(pctx, url, 0, 1).count()


def test_the_example_gives_the_same_totals_when_it_runs_again(url):
    for _ in range(2):
        command = [sys.executable, "-W", "error", DOCS / "examples" / "database.py", url]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout == f"1000 customers spent {sum(n % 97 for n in range(1, 100_001))} cents\n"

"""Adds up the orders in PostgreSQL by customer, and upserts the totals.

Run `python database.py postgresql://user@host/scratch` on a database that is yours to write to. It needs
asyncpg. It makes the table `example_orders` if there is none, and fills `example_totals`.
"""

import asyncio
import sys
from operator import add

import asyncpg

import aiordd

KEYS_IN_A_RANGE = 2000
SET_UP = """
create table if not exists example_orders (id bigint primary key, customer int, cents int);
insert into example_orders
    select n, n % 1000, n % 97 from generate_series(1, 100000) n on conflict do nothing;
create table if not exists example_totals (customer int primary key, cents bigint);
"""
UPSERT = "insert into example_totals values ($1, $2) on conflict (customer) do update set cents = $2"


async def main(url):
    worker_pool = aiordd.resource(lambda: asyncpg.create_pool(url, min_size=1, max_size=2))

    async def read_range(start):
        query = "select customer, cents from example_orders where id >= $1 and id < $2"
        return [tuple(row) for row in await worker_pool.value.fetch(query, start, start + KEYS_IN_A_RANGE)]

    async def upsert(totals):
        await pool.executemany(UPSERT, totals)

    async with asyncpg.create_pool(url, min_size=1, max_size=4) as pool, aiordd.Context() as ctx:
        await pool.execute(SET_UP)
        low, high = await pool.fetchrow("select min(id), max(id) from example_orders")
        orders = ctx.range(low, high + 1, KEYS_IN_A_RANGE).flat_map(read_range, on="workers", concurrency=2)
        await orders.reduce_by_key(add).foreach_batch(upsert, 500, concurrency=4)
        customers, cents = await pool.fetchrow("select count(*), sum(cents) from example_totals")
        print(f"{customers} customers spent {cents} cents")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

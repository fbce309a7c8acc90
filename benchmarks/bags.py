"""Dask Bag's sources and idioms, as its jobs need them."""

import asyncio
from operator import add, itemgetter
from pathlib import Path

BLOCK_SIZE = 32 * 2**20


class Bags:
    def __init__(self, client, workers):
        import dask.bag

        self.bag = dask.bag
        self.client = client
        self.workers = workers

    def text(self, folder):
        """Lines, with their line ends. Large files are cut into blocks of the size that Hadoop uses."""
        paths = sorted(Path(folder).iterdir())
        if len(paths) > self.workers:
            options = {"files_per_partition": -(-len(paths) // self.workers)}
        elif paths[0].stat().st_size > BLOCK_SIZE and paths[0].suffix != ".gz":
            options = {"blocksize": BLOCK_SIZE}
        else:
            options = {}
        return self.bag.read_text(list(map(str, paths)), **options)

    def range(self, count, partitions=None):
        return self.bag.range(count, partitions or self.workers)

    def sequence(self, records, partitions=None):
        return self.bag.from_sequence(records, npartitions=partitions or self.workers)

    async def result(self, collection):
        """Compute without blocking the loop, and pass a cancellation on to the cluster, if there is one."""
        if self.client is None:
            return await asyncio.to_thread(collection.compute)
        future = self.client.compute(collection)
        try:
            return await asyncio.to_thread(future.result)
        except asyncio.CancelledError:
            await asyncio.to_thread(future.cancel)
            raise


def add_value(total, pair):
    return total + pair[1]


def sum_by_key(pairs):
    """`foldby` combines within each partition first, which `groupby` does not."""
    return pairs.foldby(itemgetter(0), add_value, 0, add, 0)

"""Ways to put a task on a node, and to see where it ran."""

import os
import tempfile
import time

import aiordd


def node_name(_=None):
    return os.environ["NODE"]


class Preferring(aiordd.Node):
    """One partition for each host, which holds its own index."""

    def __init__(self, hosts):
        self.hosts = hosts

    async def get_partitions(self):
        return [aiordd.Partition(index) for index in range(len(self.hosts))]

    async def preferred_locations(self, split):
        return [self.hosts[split.index]]

    async def compute(self, split, task):
        yield split.index


def on_nodes(ctx, *hosts):
    return ctx.from_node(Preferring(hosts))


async def all_at_once(ctx, count, function=node_name):
    """Calls `function` in `count` tasks that wait for one another, so it takes that many workers."""
    with tempfile.TemporaryDirectory() as folder:

        def meet(index):
            os.mkdir(f"{folder}/{index}")
            while len(os.listdir(folder)) < count:
                time.sleep(0.01)
            return function()

        return await ctx.range(count, num_slices=count).map(meet).collect()


def context_on(cluster, *, workers=None, scratch_dir=None, **options):
    executor = aiordd.RayExecutor(cluster.address, **options)
    return aiordd.Context(executor=executor, workers=workers, scratch_dir=scratch_dir, progress=False)

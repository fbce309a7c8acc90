"""Keyed counts in tumbling windows, in Bytewax: in one process, or in several that talk over loopback."""

import multiprocessing
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial

from benchmarks.probe import note

BATCH = 4096


@asynccontextmanager
async def start_cluster(workers):
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield partial(count, pool.map, workers)


@asynccontextmanager
async def start_alone(workers):
    yield partial(count, map, 1)


def count(spread, processes, *job):
    """Gives counts by window start and key. The time leaves out making the events and connecting."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(processes)]
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    starts, ends, shares = zip(*spread(partial(run_process, addresses, *job), range(processes)), strict=True)
    note("seconds", max(ends) - min(starts))
    return {key: total for share in shares for key, total in share.items()}


def run_process(addresses, sources, parse, time_of, key_of, size, lateness, index):
    from bytewax import inputs, operators, testing
    from bytewax.dataflow import Dataflow
    from bytewax.operators import windowing

    mine = [source() for source in sources[index :: len(addresses)]]
    batches = (events[start : start + BATCH] for start in range(0, len(mine[0]), BATCH) for events in mine)
    started, counts, epoch = [], [], datetime.fromtimestamp(0, UTC)

    class Partition(inputs.StatelessSourcePartition):
        def next_batch(self):
            started.append(time.time())
            return next(batches)

    class Source(inputs.DynamicSource):
        def build(self, *_):
            return Partition()

    flow = Dataflow("counts")
    events = operators.input("events", flow, Source())
    events = operators.map("parse", events, parse) if parse else events
    clock, windower = windowing.EventClock(time_of, lateness), windowing.TumblingWindower(size, epoch)
    windows = windowing.count_window("count", events, clock, windower, key_of)
    operators.output("counts", windows.down, testing.TestingSink(counts))
    if len(addresses) == 1:
        testing.run_main(flow)
    else:
        testing.cluster_main(flow, addresses, index)
    return started[0], time.time(), {(epoch + window * size, key): n for key, (window, n) in counts}

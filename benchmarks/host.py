"""The process that holds one engine and runs the jobs that `session.Session` asks for."""

import asyncio
import gc
import inspect
import sys
import traceback
from functools import partial
from multiprocessing.connection import Connection

from benchmarks import probe, suites


async def run(engine, handle, workload, arguments):
    job = workload.jobs[engine.api]
    call = partial(job, *arguments) if handle is None else partial(job, handle, *arguments)
    if engine.blocking and not inspect.iscoroutinefunction(job):
        call = partial(asyncio.to_thread, call)
    result, figures = await probe.measure(call, workload.tick)
    return {"answer": workload.answer(result), "figures": figures}


async def serve(connection):
    suite_name, engine_name, workers, options = connection.recv()
    suite = suites.load(suite_name)
    engine = next(engine for engine in suite.engines if engine.name == engine_name)
    workloads = {workload.name: workload for workload in suite.workloads}
    async with engine.start(workers, **options) as handle:
        connection.send({})
        while request := await asyncio.to_thread(connection.recv):
            name, arguments = request
            if name is None:
                gc.collect()
                connection.send({})
                continue
            try:
                reply = await run(engine, handle, workloads[name], arguments)
            except Exception as error:
                traceback.print_exc()
                reply = {"error": f"{type(error).__name__}: {error}"}
            connection.send(reply)


if __name__ == "__main__":
    asyncio.run(serve(Connection(int(sys.argv[1]))))

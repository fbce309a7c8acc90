"""PySpark behind aiordd's names, so that an RDD workload is written once for both.

Calls are recorded, and made in a thread when an action is awaited. That keeps the loop as free as
PySpark allows, since even some of its transformations run jobs.
"""

import asyncio
import csv
import json
import re
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

CODECS = {None: None, "gzip": "org.apache.hadoop.io.compress.GzipCodec"}


def camel_case(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name).replace("Rdd", "RDD")


def resolve(argument):
    if isinstance(argument, list) and argument and isinstance(argument[0], Deferred):
        return [each.value for each in argument]
    return argument.value if isinstance(argument, Deferred) else argument


class Deferred:
    """The result of a PySpark call that has not been made yet."""

    def __init__(self, context, evaluate):
        self._context = context
        self._evaluate = evaluate

    @cached_property
    def value(self):
        return self._evaluate()

    def _then(self, function):
        return Deferred(self._context, lambda: function(self.value))

    def __getattr__(self, name):
        def call(*args, **keywords):
            renamed = {camel_case(keyword): value for keyword, value in keywords.items()}
            return self._then(
                lambda target: getattr(target, camel_case(name))(*map(resolve, args), **renamed)
            )

        return call

    def __getitem__(self, index):
        return self._then(lambda items: items[index])

    def __add__(self, other):
        return self.union(other)

    def __await__(self):
        try:
            return (yield from asyncio.to_thread(self._evaluate).__await__())
        except asyncio.CancelledError:
            self._context.cancelAllJobs()
            raise

    def unpersist(self):
        self.value.unpersist()

    async def stats(self):
        counter = await self._then(lambda rdd: rdd.stats())
        return SimpleNamespace(count=counter.count(), mean=counter.mean())

    def save_as_text_file(self, path, compression=None):
        return self._then(lambda rdd: rdd.saveAsTextFile(path, CODECS[compression]))

    # What follows has no RDD method in PySpark, and is what its users write instead.

    def save_as_json_lines(self, path):
        return self.map(json.dumps).save_as_text_file(path)

    def save_as_csv_file(self, path):
        return self._then(lambda rdd: sql(self._context).createDataFrame(rdd).write.csv(path, header=True))

    def save_as_msgpack_file(self, path):
        return self.map_partitions_with_index(partial(write_msgpack, path)).count()

    def save_as_parquet_file(self, path):
        return self._then(lambda rdd: sql(self._context).createDataFrame(rdd).write.parquet(path))


class SparkContext(Deferred):
    def __init__(self, context):
        super().__init__(context, lambda: context)
        self.default_parallelism = context.defaultParallelism
        self.broadcast = context.broadcast
        self.accumulator = context.accumulator

    def json_lines(self, path):
        return self.text_file(path).map(json.loads)

    def csv_file(self, path):
        return self.text_file(path).map_partitions(partial(csv_rows, csv_header(path)))

    def msgpack_file(self, path):
        return self.binary_files(path, self.default_parallelism).values().flat_map(unpack_all)

    def parquet_file(self, path):
        return self._then(lambda context: sql(context).read.parquet(path).rdd.map(lambda row: row.asDict()))


def sql(context):
    from pyspark.sql import SparkSession

    return SparkSession(context)


def csv_header(folder):
    with min(Path(folder).iterdir()).open() as file:
        return file.readline().rstrip()


def csv_rows(header, lines):
    return csv.DictReader((line for line in lines if not line.startswith(header)), header.split(","))


def unpack_all(content):
    import msgpack

    unpacker = msgpack.Unpacker(max_buffer_size=len(content))
    unpacker.feed(content)
    return unpacker


def write_msgpack(folder, index, records):
    import msgpack

    Path(folder).mkdir(exist_ok=True)
    with open(Path(folder, f"part-{index:05}.msgpack"), "wb") as file:
        file.writelines(map(msgpack.Packer().pack, records))
    return []

"""Every reader and writer. Where a peer has no such method, it gets what its users write instead."""

import json
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path

from benchmarks import data
from benchmarks.engines import AIORDD, DASK, PYSPARK
from benchmarks.model import Count, Scratch, Suite, Workload
from benchmarks.probe import timed
from benchmarks.spark import csv_header, csv_rows, unpack_all
from benchmarks.suites import core

WRITTEN = Count(300_000)
cents = itemgetter("cents")
second = itemgetter(1)


def line_length(line):
    return len(line.rstrip())


def content_length(named):
    return len(named[1])


def to_line(number):
    return f"{number} is a line of about the length that a log's lines have, give or take a few words"


def to_pair(number):
    return f"user{number}", number


def bag_text(bags, folder):
    return bags.text(folder)


def bag_json(bags, folder):
    return bags.text(folder).map(json.loads)


def bag_csv(bags, folder):
    header = csv_header(folder)
    return bags.text(folder).map_partitions(lambda lines: csv_rows(header, lines))


def bag_files(read, bags, folder):
    return bags.sequence(sorted(Path(folder).iterdir())).map(lambda path: (str(path), read(path)))


def bag_msgpack(bags, folder):
    return bag_files(Path.read_bytes, bags, folder).map(second).map(unpack_all).flatten()


def bag_parquet(bags, folder):
    import dask.dataframe

    return dask.dataframe.read_parquet(folder).to_bag(format="dict")


def reader(name, dataset, method, weigh, bag=None, arguments=()):
    jobs = {"rdd": lambda ctx, path: getattr(ctx, method)(path, *arguments).map(weigh).sum()}
    if bag:
        jobs["dask"] = lambda bags, path: bag(bags, path).map(weigh).sum().compute()
    return Workload(f"read_{name}", [dataset], jobs)


def reread(name, make, method, weigh):
    """Read a format that only the engines write: each reads its own files."""

    async def rdd(ctx, count, path):
        await getattr(ctx.range(count).map(make), f"save_as_{method}")(path)
        with timed():
            return await getattr(ctx, method)(path).map(weigh).sum()

    return Workload(f"read_{name}", [WRITTEN, Scratch()], {"rdd": rdd})


def writer(name, make, method, weigh, save_bag=None, read_bag=None, **options):
    """The answer is what the engine reads back, off the clock."""

    async def rdd(ctx, count, path):
        with timed():
            await getattr(ctx.range(count).map(make), f"save_as_{method}")(path, **options)
        return await getattr(ctx, method)(path).map(weigh).sum()

    def dask(bags, count, path):
        with timed():
            save_bag(bags.range(count).map(make), path)
        return read_bag(bags, path).map(weigh).sum().compute()

    return Workload(
        f"write_{name}", [WRITTEN, Scratch()], {"rdd": rdd} | ({"dask": dask} if save_bag else {})
    )


def save_text(bag, folder, suffix=".txt"):
    bag.to_textfiles(f"{folder}/*{suffix}")


def save_json(bag, folder):
    save_text(bag.map(json.dumps), folder)


def save_parquet(bag, folder):
    bag.to_dataframe().to_parquet(folder)


SUITE = Suite(
    "Readers of 600k records, or of 1,000 small files; writers, and readers of their output, of 300k.",
    [
        replace(
            core.JSON_LOGS,
            name="json_aggregation",
            about="json_lines, filter, reduce_by_key",
            jobs=core.JSON_LOGS.jobs | {"rdd": lambda ctx, path: core.revenue(ctx.json_lines(path))},
        ),
        reader("text", data.events, "text_file", line_length, bag_text),
        reader("gzip", data.gzipped_events, "text_file", line_length, bag_text),
        reader("small_files", data.small_files, "text_file", line_length, bag_text),
        reader(
            "whole_text",
            data.small_files,
            "whole_text_files",
            content_length,
            partial(bag_files, Path.read_text),
        ),
        reader(
            "binary_files",
            data.small_files,
            "binary_files",
            content_length,
            partial(bag_files, Path.read_bytes),
        ),
        reader(
            "binary_records", data.fixed_records, "binary_records", itemgetter(0), None, [data.RECORD_LENGTH]
        ),
        reader("json", data.events, "json_lines", cents, bag_json),
        reader("csv", data.csv_events, "csv_file", lambda row: int(row["cents"]), bag_csv),
        reader("msgpack", data.msgpack_events, "msgpack_file", cents, bag_msgpack),
        reader("parquet", data.parquet_events, "parquet_file", cents, bag_parquet),
        reread("pickle", data.event, "pickle_file", cents),
        reread("sequence", to_pair, "sequence_file", second),
        writer("text", to_line, "text_file", line_length, save_text, bag_text),
        writer(
            "gzip",
            to_line,
            "text_file",
            line_length,
            partial(save_text, suffix=".gz"),
            bag_text,
            compression="gzip",
        ),
        writer("json", data.event, "json_lines", cents, save_json, bag_json),
        writer("msgpack", data.event, "msgpack_file", cents),
        writer("parquet", data.event, "parquet_file", cents, save_parquet, bag_parquet),
        writer("pickle", data.event, "pickle_file", cents),
        writer("sequence", to_pair, "sequence_file", second),
    ],
    subject=AIORDD,
    peers=[PYSPARK, DASK],
    repeats=3,
    limit=30,
)

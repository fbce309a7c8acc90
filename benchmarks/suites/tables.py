"""Table files in and out. Each job returns the folder that it saved, and the answer is read from there."""

import csv
import io
from functools import partial
from itertools import islice

from benchmarks import data
from benchmarks.engines import AIORDD, DASK, DUCKDB, PYSPARK, connect_duckdb
from benchmarks.model import Count, Scratch, Suite, Workload
from benchmarks.spark import SparkContext

BATCH_ROWS = 65_536
RECORDS = Count(500_000)


def digest(source, folder):
    """The columns' types, the number of rows and a hash of them, whatever the order of either."""
    with connect_duckdb() as connection:
        rows = connection.sql(f"FROM {source.format(folder)}")
        types = dict(sorted(zip(rows.columns, map(str, rows.types), strict=True)))
        columns = ", ".join(f'"{name}"' for name in types)
        return types, *rows.aggregate(f"count(*), sum(hash({columns}))").fetchall()[0]


parquet_digest = partial(digest, "read_parquet('{}/**/*.parquet')")
csv_digest = partial(digest, "read_csv('{}/part-*', header = true, all_varchar = true)")


def to_parquet(name, about, dataset, rows, query, partition_by=None):
    """`rows(ctx, source)` and `query` give the same table. Both engines write a file for each core."""

    async def rdd(ctx, source, path):
        await rows(ctx, source).save_as_parquet_file(path, "snappy", partition_by=partition_by)
        return path

    def sql(connection, source, path):
        layout = f"PARTITION_BY ({', '.join(partition_by)})" if partition_by else "PER_THREAD_OUTPUT"
        connection.execute(
            f"COPY ({query.format(source)}) TO '{path}' (FORMAT parquet, COMPRESSION snappy, {layout})"
        )
        return path

    jobs = {"rdd": rdd, "sql": sql}
    return Workload(name, [dataset, Scratch()], jobs, about, parquet_digest, without={"pyspark": "none"})


def priced(batch):
    import pyarrow.compute as pc

    kept = batch.filter(pc.greater_equal(batch["cents"], 1000))
    return kept.append_column("total", pc.multiply_checked(kept["cents"], kept["quantity"]))


def events(engine, count):
    return engine.range(count).map(data.event)


async def save_csv(ctx, count, path):
    await events(ctx, count).save_as_csv_file(path)
    return path


def save_csv_from_bag(bags, count, path):
    events(bags, count).to_dataframe().to_csv(f"{path}/part-*.csv", index=False)
    return path


def csv_blocks(records):
    """A partition as CSV, in pieces of many lines, since a peer's text writer pays for each piece."""
    records, text = iter(records), io.StringIO()
    writer = csv.DictWriter(text, list(data.event(0)), lineterminator="\n")
    writer.writeheader()
    while some := list(islice(records, 1000)):
        writer.writerows(some)
        yield text.getvalue().removesuffix("\n")
        text.seek(0)
        text.truncate()


async def save_csv_by_hand(ctx, count, path):
    if not isinstance(ctx, SparkContext):
        return await save_csv(ctx, count, path)
    await events(ctx, count).map_partitions(csv_blocks).save_as_text_file(path)
    return path


def save_csv_by_hand_from_bag(bags, count, path):
    events(bags, count).map_partitions(csv_blocks).to_textfiles(f"{path}/part-*")
    return path


SUITE = Suite(
    "Tables of 12 columns, and dicts of 6. Counts are those of the usual size.",
    [
        to_parquet(
            "parquet_copy",
            "3M rows, filtered and given one more column by Arrow batch",
            data.parquet_sales,
            lambda ctx, source: ctx.parquet_file(source).map_batches(priced, BATCH_ROWS, format="arrow"),
            "SELECT *, cents * quantity AS total FROM read_parquet('{}/*') WHERE cents >= 1000",
        ),
        to_parquet(
            "partitioned_save",
            "3M rows into 12 folders",
            data.parquet_sales,
            lambda ctx, source: ctx.parquet_file(source),
            "FROM read_parquet('{}/*')",
            partition_by=["country"],
        ),
        to_parquet(
            "csv_to_parquet",
            "1M rows, all as text",
            data.csv_sales,
            lambda ctx, source: ctx.csv_file(source),
            "FROM read_csv('{}/*', header = true, all_varchar = true)",
        ),
        Workload(
            "save_csv",
            [RECORDS, Scratch()],
            {"rdd": save_csv, "dask": save_csv_from_bag},
            "500k dicts; the peers use their data frames' writers",
            csv_digest,
        ),
        Workload(
            "save_csv_by_hand",
            [RECORDS, Scratch()],
            {"rdd": save_csv_by_hand, "dask": save_csv_by_hand_from_bag},
            "the same; the peers use `csv.DictWriter` and their text writers",
            csv_digest,
        ),
    ],
    subject=AIORDD,
    peers=[PYSPARK, DASK],
    references=[DUCKDB],
    repeats=3,
    limit=120,
)

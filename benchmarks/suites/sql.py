"""Jobs that fit SQL, as plain functions in aiordd and as queries in DuckDB."""

from dataclasses import replace
from datetime import date

from benchmarks import data
from benchmarks.engines import AIORDD, DUCKDB
from benchmarks.model import Suite, Workload
from benchmarks.suites import core
from benchmarks.suites.tables import to_parquet

PAIRS = "read_csv('{}/*', header = false, columns = {{'key': 'VARCHAR', 'value': 'BIGINT'}})"
LINES = "read_csv('{}/*', header = false, delim = '|', columns = {{'line': 'VARCHAR'}})"
EVENTS = "read_ndjson('{}/*', columns = {{'kind': 'VARCHAR', 'country': 'VARCHAR', 'cents': 'BIGINT'}})"


def query(text, shaped=lambda rows: rows):
    return lambda connection, *paths: shaped(connection.execute(text.format(*paths)).fetchall())


def only(rows):
    return rows[0][0]


def with_query(workload, job):
    return replace(workload, jobs={"rdd": workload.jobs["rdd"], "sql": job})


def sorted_span(connection, path):
    """The sorted rows stay in Arrow, so DuckDB is spared the Python loop that checks aiordd's."""
    keys = connection.execute(f"FROM {PAIRS.format(path)} ORDER BY key").to_arrow_table()["key"]
    return [(keys[0].as_py(), keys[-1].as_py(), len(keys), True)]


def report(ctx, path):
    return (
        ctx.parquet_file(path)
        .filter(lambda row: row["day"] >= date(2027, 4, 1) and row["kind"] != "view" and row["shop"] < 400)
        .map(
            lambda row: (
                (row["country"], row["member"]),
                (row["cents"] * row["quantity"], row["quantity"], 1),
            )
        )
        .reduce_by_key(lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2]))
        .collect()
    )


def purchases(ctx, path):
    rows = ctx.csv_file(path).filter(lambda row: row["kind"] == "purchase")
    return rows.map(lambda row: int(row["cents"]) * int(row["quantity"])).sum()


SUITE = Suite(
    "Six of the core jobs, and three on tables of 12 columns. Counts are those of the usual size.",
    [
        with_query(
            core.WORD_COUNT,
            query(
                "SELECT word, count(*) AS n "
                f"FROM (SELECT unnest(string_split(line, ' ')) AS word FROM {LINES}) "
                "GROUP BY word ORDER BY n DESC, word DESC LIMIT 100"
            ),
        ),
        with_query(
            core.JSON_LOGS,
            query(f"SELECT country, sum(cents) FROM {EVENTS} WHERE kind = 'purchase' GROUP BY 1"),
        ),
        with_query(
            core.JOIN,
            query(f"SELECT u.value, sum(o.value) FROM {PAIRS} o JOIN {PAIRS} u USING (key) GROUP BY 1"),
        ),
        with_query(core.SORT, sorted_span),
        with_query(
            core.GROUP,
            query(
                f"SELECT sum(len(v) * list_sum(v)) FROM (SELECT list(value) AS v FROM {PAIRS} GROUP BY key)",
                only,
            ),
        ),
        with_query(core.DISTINCT, query(f"SELECT count(DISTINCT key) FROM {PAIRS}", only)),
        Workload(
            "parquet_report",
            [data.parquet_sales],
            {
                "rdd": report,
                "sql": query(
                    "SELECT (country, member), (sum(cents * quantity), sum(quantity), count(*)) "
                    "FROM read_parquet('{}/*') "
                    "WHERE day >= DATE '2027-04-01' AND kind != 'view' AND shop < 400 "
                    "GROUP BY country, member"
                ),
            },
            "a filter and grouped sums over 7 columns of 3M rows",
            dict,
        ),
        to_parquet(
            "parquet_rewrite",
            "3M rows, given one more column",
            data.parquet_sales,
            lambda ctx, path: ctx.parquet_file(path).map(
                lambda row: {**row, "total": row["cents"] * row["quantity"]}
            ),
            "SELECT * REPLACE (shop::BIGINT AS shop, quantity::BIGINT AS quantity), "
            "cents * quantity AS total "
            "FROM read_parquet('{}/*')",
        ),
        Workload(
            "csv_sum",
            [data.csv_sales],
            {
                "rdd": purchases,
                "sql": query(
                    "SELECT sum(cents * quantity) FROM read_csv('{}/*') WHERE kind = 'purchase'", only
                ),
            },
            "a filtered sum over 1M rows",
        ),
    ],
    subject=AIORDD,
    references=[DUCKDB],
)

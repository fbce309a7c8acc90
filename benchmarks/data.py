"""Seeded data sets. Each is a folder of files, written once and cached."""

import gzip
import inspect
import io
import json
import random
import shutil
import string
import tempfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

from benchmarks.model import Count, Setting

COUNTRIES = ["BR", "CA", "DE", "ES", "FR", "GB", "IN", "JP", "KE", "MX", "NG", "US"]
KINDS = ["view", "view", "click", "click", "purchase"]
RECORD_LENGTH = 100


@dataclass(frozen=True)
class Dataset:
    """`generate(rng, ids, total)` yields the content of the file that holds rows `ids` of `total`."""

    generate: Callable[[random.Random, range, int], Iterable[str | bytes]]
    rows: int
    suffix: str
    rows_per_file: int | None

    def prepare(self, setting: Setting) -> str:
        total = max(setting.workers, Count(self.rows).prepare(setting))
        files = max(1, total // self.rows_per_file) if self.rows_per_file else setting.workers
        name = self.generate.__name__
        version = zlib.crc32(inspect.getsource(self.generate).encode())
        folder = setting.cache / f"{name}-{total}-{files}-{version:08x}"
        if not folder.exists():
            unfinished = folder.with_suffix(".partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            for index in range(files):
                ids = range(total * index // files, total * (index + 1) // files)
                chunks = self.generate(random.Random(f"{name}-{index}"), ids, total)
                with open(unfinished / f"part-{index:05}{self.suffix}", "wb") as file:
                    file.writelines(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
            unfinished.rename(folder)
        return str(folder)


def dataset(rows, suffix=".txt", rows_per_file=None):
    """Declare a data set of `rows` rows at the usual size, by default in one file for each worker."""
    return lambda generate: Dataset(generate, rows, suffix, rows_per_file)


def zipf(population):
    """Cumulative weights under which the n-th item is n times as rare as the first."""
    return list(accumulate(1 / rank for rank in range(1, population + 1)))


def event(number):
    """A shop's log entry, the same for the same number."""
    mixed = number * 2654435761 % 2**32 >> 4
    return {
        "id": number,
        "user": f"user{mixed % 50_021}",
        "kind": KINDS[mixed % 5],
        "country": COUNTRIES[mixed % 12],
        "page": f"/products/{mixed % 997}",
        "cents": mixed % 9973,
    }


@dataset(600_000)
def prose(rng, ids, total):
    """Twelve words a line, from a vocabulary of 50,000."""
    speller = random.Random("vocabulary")
    words = ["".join(speller.choices(string.ascii_lowercase, k=speller.randint(3, 9))) for _ in range(50_000)]
    # Drawing from a weighted sample is several times as fast as weighted draws.
    sample = rng.choices(words, cum_weights=zipf(len(words)), k=min(len(ids) * 12, 1_000_000))
    for _ in ids:
        yield " ".join(rng.choices(sample, k=12)) + "\n"


@dataset(600_000, ".jsonl")
def events(rng, ids, total):
    for number in ids:
        yield json.dumps(event(number)) + "\n"


@dataset(600_000, ".jsonl.gz")
def gzipped_events(rng, ids, total):
    yield gzip.compress("".join(events.generate(rng, ids, total)).encode(), 6, mtime=0)


@dataset(600_000, ".csv")
def csv_events(rng, ids, total):
    yield ",".join(event(0)) + "\n"
    for number in ids:
        yield ",".join(map(str, event(number).values())) + "\n"


@dataset(600_000, ".msgpack")
def msgpack_events(rng, ids, total):
    import msgpack

    return map(msgpack.packb, map(event, ids))


@dataset(600_000, ".parquet")
def parquet_events(rng, ids, total):
    import pyarrow
    import pyarrow.parquet

    buffer = pyarrow.BufferOutputStream()
    table = pyarrow.Table.from_pylist([event(number) for number in ids])
    pyarrow.parquet.write_table(table, buffer, row_group_size=100_000)
    yield buffer.getvalue().to_pybytes()


@dataset(20_000, ".jsonl", rows_per_file=20)
def small_files(rng, ids, total):
    return events.generate(rng, ids, total)


@dataset(600_000, ".bin")
def fixed_records(rng, ids, total):
    for _ in ids:
        yield rng.randbytes(RECORD_LENGTH)


@dataset(1_000_000)
def orders(rng, ids, total):
    """`user,cents`, with five orders a user on average."""
    for _ in ids:
        yield f"user{rng.randrange(total // 5)},{rng.randrange(10_000)}\n"


@dataset(1_000_000)
def skewed_orders(rng, ids, total):
    """As `orders`, but one user has half of them."""
    for _ in ids:
        yield f"user{rng.randrange(total // 5) if rng.random() < 0.5 else 0},{rng.randrange(10_000)}\n"


@dataset(200_000)
def users(rng, ids, total):
    """`user,region`, once for each user."""
    for number in ids:
        yield f"user{number},{rng.randrange(50)}\n"


@dataset(400_000)
def edges(rng, ids, total):
    """`page,page`: ten links from each page, mostly to the first pages."""
    for number in ids:
        yield f"{number // 10},{int(total // 10 * rng.random() ** 2)}\n"


def _wide_rows(rng, ids, total):
    for _ in ids:
        yield f"{rng.randrange(total):09},{rng.randbytes(495).hex()}\n"


@dataset(1_000_000)
def left_gigabyte(rng, ids, total):
    """`key,payload` in rows of 1 kB."""
    return _wide_rows(rng, ids, total)


@dataset(1_000_000)
def right_gigabyte(rng, ids, total):
    return _wide_rows(rng, ids, total)


def _sales_tables(ids):
    """Tables of 100,000 rows. They are made by column, since the large size has 30 million."""
    import numpy
    import pyarrow
    import pyarrow.compute

    def named(prefix, numbers):
        return pyarrow.compute.binary_join_element_wise(prefix, pyarrow.array(numbers).cast("string"), "")

    for start in range(ids.start, ids.stop, 100_000):
        numbers = numpy.arange(start, min(start + 100_000, ids.stop))
        draw = partial(numpy.random.default_rng(start).integers, size=len(numbers))
        seconds = 1_798_761_600 + draw(365 * 86_400)
        yield pyarrow.table(
            {
                "id": numbers,
                "time": (seconds * 1_000_000).astype("datetime64[us]"),
                "day": (seconds // 86_400).astype("datetime64[D]"),
                "user": named("user", draw(50_021)),
                "kind": pyarrow.array(KINDS).take(draw(len(KINDS))),
                "country": pyarrow.array(COUNTRIES).take(draw(len(COUNTRIES))),
                "page": named("/products/", draw(997)),
                "shop": draw(500).astype("int32"),
                "quantity": (1 + draw(9)).astype("int16"),
                "cents": draw(9973),
                "discount": pyarrow.array(draw(40) / 100, mask=draw(4) == 0),
                "member": draw(2) == 0,
            }
        )


def _as_parquet(tables):
    """The bytes of a file with a row group for each table."""
    import pyarrow.parquet

    first = next(tables)
    with tempfile.TemporaryFile() as file:
        with pyarrow.parquet.ParquetWriter(file, first.schema, compression="snappy") as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        file.seek(0)
        yield from iter(partial(file.read, 2**20), b"")


@dataset(3_000_000, ".parquet")
def parquet_sales(rng, ids, total):
    """Twelve columns of eight types, in no order but that of `id`."""
    return _as_parquet(_sales_tables(ids))


@dataset(1_000_000, ".csv")
def csv_sales(rng, ids, total):
    """The columns of `parquet_sales`, with no quotes but in the header and no empty field."""
    import pyarrow.csv

    for index, table in enumerate(_sales_tables(ids)):
        whole = table.set_column(10, "discount", table["discount"].fill_null(0))
        text = io.BytesIO()
        options = pyarrow.csv.WriteOptions(include_header=index == 0, quoting_style="none")
        pyarrow.csv.write_csv(whole, text, options)
        yield text.getvalue()


@dataset(2_000_000, ".parquet")
def wide_table(rng, ids, total):
    """Rows of 1 kB that do not compress, in row groups of 20 MB."""
    import pyarrow

    def table(numbers):
        return pyarrow.table(
            {
                "id": numbers,
                "country": rng.choices(COUNTRIES, k=len(numbers)),
                "payload": [rng.randbytes(990) for _ in numbers],
            }
        )

    return _as_parquet(table(ids[start : start + 20_000]) for start in range(0, len(ids), 20_000))

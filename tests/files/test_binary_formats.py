import datetime
import gzip
import random

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aiordd.formats import FileFormatError


async def test_whole_files(ctx, write):
    text, packed = write("a.txt", "\ufeffx\r\ny"), write("b.gz", gzip.compress(b"z"))
    assert await ctx.whole_text_files([text, packed]).collect() == [(str(text), "x\r\ny"), (str(packed), "z")]
    assert await ctx.binary_files(packed).collect() == [(str(packed), packed.read_bytes())]
    assert await ctx.binary_files(packed, decompress=True).values().collect() == [b"z"]
    with pytest.raises(FileFormatError, match="max_record_size="):
        await ctx.binary_files(text, max_record_size=3).count()


async def test_binary_records_at_every_split(inline_ctx, write):
    data = bytes(range(21))
    for count in range(1, 22):
        assert await inline_ctx.binary_records(write("a", data), 3, count).collect() == [
            data[n : n + 3] for n in range(0, 21, 3)
        ]
        with pytest.raises(FileFormatError, match=r"byte 20: .*record_length"):
            await inline_ctx.binary_records(write("b", data), 4, count).collect()


async def test_msgpack_round_trip(ctx, tmp_path):
    records = [{1: b"x", "a": [None, 1.5]}, "é", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)] * 3000
    await ctx.parallelize(records, 2).save_as_msgpack_file(tmp_path / "out", "zstd")
    assert await ctx.msgpack_file(tmp_path / "out").collect() == records
    for value in ({(1, 2): 3}, {1}, 2**70):
        with pytest.raises(TypeError, match="save_as_pickle_file"):
            await ctx.parallelize([value]).save_as_msgpack_file(tmp_path / "bad")


async def test_damaged_msgpack(inline_ctx, write):
    data = msgpack.packb([1, "abc", {"k": [2]}])
    for content in [*(data[:n] for n in range(1, len(data))), b"\xc1", b"\xdd\x7f\xff\xff\xff"]:
        with pytest.raises(FileFormatError, match=r"a\.msgpack, byte \d+"):
            await inline_ctx.msgpack_file(write("a.msgpack", data + content)).collect()
    with pytest.raises(FileFormatError, match="max_record_size="):
        await inline_ctx.msgpack_file(write("b", msgpack.packb("x" * 1000)), max_record_size=100).collect()


async def test_pickle_keeps_types(ctx, tmp_path):
    records = [(n, {n}, bytearray(b"x"), datetime.date(2020, 1, 1)) for n in range(20_000)]
    await ctx.parallelize(records, 2).save_as_pickle_file(tmp_path / "out", 100)
    assert repr(await ctx.pickle_file(tmp_path / "out", 9).collect()) == repr(records)
    await ctx.parallelize([("a", 1)]).save_as_sequence_file(tmp_path / "pairs")
    with pytest.raises(FileFormatError, match="sequence_file"):
        await ctx.pickle_file(tmp_path / "pairs").collect()


LAYOUTS = [(None, "block"), ("deflate", "record"), ("gzip", "block"), ("bz2", "block"), ("zstd", "block")]


@pytest.mark.parametrize(("compression", "kind"), LAYOUTS)
async def test_sequence_files_give_the_same_pairs_at_every_split(inline_ctx, tmp_path, compression, kind):
    rng = random.Random(1)
    pairs = [(f"é{n}" * rng.choice([0, 1, 50]), rng.randbytes(rng.choice([0, 1500]))) for n in range(700)]
    await inline_ctx.parallelize(pairs, 1).save_as_sequence_file(
        tmp_path / "large", compression, compression_type=kind
    )
    for count in (1, 2, 3, 5, 23):
        parts = await inline_ctx.sequence_file(tmp_path / "large", count).glom().collect()
        assert [pair for part in parts for pair in part] == pairs
    assert sum(map(bool, parts)) > 1
    await inline_ctx.parallelize([(1, 2.5)], 1).save_as_sequence_file(
        tmp_path / "tiny", compression, compression_type=kind
    )
    assert await inline_ctx.sequence_file(tmp_path / "tiny", 1000).collect() == [(1, 2.5)]


@pytest.mark.parametrize("pair", [(True, None), (-(2**63), 0.1), (b"", "")])
async def test_sequence_types(ctx, tmp_path, pair):
    await ctx.parallelize([pair], 2).save_as_sequence_file(tmp_path / "out")
    assert repr(await ctx.sequence_file(tmp_path / "out").collect()) == repr([pair])


@pytest.mark.parametrize(
    "records", [["ab"], [(1, 1), (2, "x")], [(1, 1), (2, None)], [(1, [1])], [(2**64, 1)]]
)
async def test_sequence_files_refuse_what_they_cannot_hold(inline_ctx, tmp_path, records):
    with pytest.raises((TypeError, OverflowError), match="SequenceFile"):
        await inline_ctx.parallelize(records, 1).save_as_sequence_file(tmp_path / "out")


@pytest.mark.parametrize(("compression", "kind"), LAYOUTS[:3])
async def test_mutated_sequence_files_give_a_clear_error(inline_ctx, write, tmp_path, compression, kind):
    pairs = [(f"key {n}", n) for n in range(5)]
    await inline_ctx.parallelize(pairs, 1).save_as_sequence_file(
        tmp_path / "out", compression, compression_type=kind
    )
    data = (tmp_path / "out/part-00000").read_bytes()
    rng, refused = random.Random(2), 0
    for _ in range(150):
        at = rng.randrange(len(data))
        damage = rng.choice(
            [b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff", b"\x88\x7f", b"\x80", rng.randbytes(2)]
        )
        path = write("mutant", data[:at] + damage + rng.choice([b"", data[at + len(damage) :]]))
        try:
            # The format has no checksum, so damage inside a number cannot be seen.
            assert len(await inline_ctx.sequence_file(path, rng.choice([1, 3])).collect()) <= len(pairs)
        except FileFormatError as error:
            assert "mutant, byte " in str(error)
            refused += 1
    assert refused > 120


ROWS = [{"id": n, "name": f"n{n % 7}", "tags": [n], "at": {"x": n / 2}} for n in range(5000)]


async def test_parquet_splits_between_row_groups(ctx, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), path := tmp_path / "a.parquet", row_group_size=500)
    for count in (1, 3, 40):
        parts = await ctx.parquet_file(path, count).glom().collect()
        assert [row for part in parts for row in part] == ROWS
    assert sum(map(bool, parts)) == 10
    assert await ctx.parquet_file(path, 3, columns=["at", "id"]).collect() == [
        {"at": row["at"], "id": row["id"]} for row in ROWS
    ]
    with pytest.raises(FileFormatError, match=r"'nope'.*columns="):
        await ctx.parquet_file(path, columns=["nope"]).collect()


async def test_parquet_output_is_read_by_pyarrow(ctx, tmp_path):
    await ctx.parallelize(ROWS, 4).filter(lambda row: row["id"] > 2000).save_as_parquet_file(tmp_path / "out")
    assert pq.read_table(tmp_path / "out").to_pylist() == ROWS[2001:]


async def test_parquet_keeps_fields_that_the_first_record_lacks(inline_ctx, tmp_path):
    await inline_ctx.parallelize([{"a": None}, {"a": 1, "b": "x"}], 1).save_as_parquet_file(tmp_path / "out")
    assert await inline_ctx.parquet_file(tmp_path / "out").collect() == [
        {"a": None, "b": None},
        {"a": 1, "b": "x"},
    ]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1.5], pa.int64()),
        ([[1.5]], pa.list_(pa.int64())),
        ([{"a": 1, "b": 2}], pa.struct([("a", pa.int64())])),
        (["a", b"b"], None),
        ([1, "a"], None),
        ([datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)], None),
        ([datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)], None),
    ],
)
async def test_parquet_refuses_what_it_would_alter(inline_ctx, tmp_path, values, kind):
    rdd = inline_ctx.parallelize([{"v": value} for value in values], 1)
    with pytest.raises(TypeError, match="schema="):
        await rdd.save_as_parquet_file(tmp_path / "out", schema=kind and pa.schema([("v", kind)]))


async def test_damaged_parquet(inline_ctx, write, tmp_path):
    await inline_ctx.parallelize(ROWS, 1).save_as_parquet_file(tmp_path / "out")
    data = (tmp_path / "out/part-00000.parquet").read_bytes()
    for content in (
        data[:-100],
        b"id\n1\n",
        data[:500] + bytes(50) + data[550:],
        data[:-300] + bytes(292) + data[-8:],
    ):
        with pytest.raises(FileFormatError, match=r"bad\.parquet, byte \d+"):
            await inline_ctx.parquet_file(write("bad.parquet", content)).collect()


@pytest.mark.parametrize(
    "values",
    [
        [datetime.datetime(2020, 1, 1), 5],
        [datetime.date(2020, 1, 1), 5],
        [datetime.timedelta(1), 5],
        [datetime.time(1, tzinfo=datetime.UTC)],
        [{1, 2}],
    ],
)
async def test_parquet_refuses_to_turn_a_value_into_another_kind(inline_ctx, tmp_path, values):
    with pytest.raises(TypeError, match="altered"):
        await inline_ctx.parallelize([{"v": value} for value in values], 1).save_as_parquet_file(tmp_path)

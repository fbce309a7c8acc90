"""PySpark reads our files, and we read its."""

import random

import pytest

pytestmark = pytest.mark.heavy

CODECS = "org.apache.hadoop.io.compress."
PAIRS = [(f"kéy {n}" * (n % 40), n * 10**9) for n in range(6000)]


@pytest.mark.parametrize("codec", [None, "GzipCodec", "BZip2Codec", "DefaultCodec"])
async def test_text(spark, inline_ctx, tmp_path, codec):
    lines = [key for key, _ in PAIRS]
    spark.parallelize(lines, 3).saveAsTextFile(str(tmp_path / "theirs"), codec and CODECS + codec)
    await inline_ctx.parallelize(lines, 3).save_as_text_file(tmp_path / "ours", codec and CODECS + codec)
    assert await inline_ctx.text_file(tmp_path / "theirs").collect() == lines
    assert sorted(spark.textFile(str(tmp_path / "ours")).collect()) == sorted(lines)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 19])
async def test_split_boundaries_agree(spark, inline_ctx, write, count):
    rng = random.Random(count)
    path = write(
        "a.txt", "".join("é" * rng.randint(0, 4) + rng.choice(["\n", "\r\n", "\r"]) for _ in range(60))
    )
    assert (
        await inline_ctx.text_file(path, count).glom().collect()
        == spark.textFile(str(path), count).glom().collect()
    )


@pytest.mark.parametrize("kind", ["RECORD", "BLOCK"])
@pytest.mark.parametrize(
    "codec", [None, "DefaultCodec", "GzipCodec", "BZip2Codec", "SnappyCodec", "Lz4Codec"]
)
async def test_we_read_its_sequence_files(spark, inline_ctx, tmp_path, codec, kind):
    pairs = PAIRS if codec is None or kind == "BLOCK" else PAIRS[:300]
    prefix = "mapreduce.output.fileoutputformat.compress"
    spark.parallelize([(key, n % 1000) for key, n in pairs], 1).saveAsNewAPIHadoopFile(
        str(tmp_path / "out"),
        "org.apache.hadoop.mapreduce.lib.output.SequenceFileOutputFormat",
        conf={prefix: "true", f"{prefix}.codec": CODECS + codec, f"{prefix}.type": kind} if codec else {},
    )
    for count in (1, 9):
        assert await inline_ctx.sequence_file(tmp_path / "out", count).collect() == [
            (key, n % 1000) for key, n in pairs
        ]


@pytest.mark.parametrize(
    ("codec", "kind"), [(None, "block"), ("deflate", "record"), ("gzip", "block"), ("bz2", "block")]
)
async def test_it_reads_our_sequence_files(spark, inline_ctx, tmp_path, codec, kind):
    rdd = inline_ctx.parallelize(PAIRS, 1).union(inline_ctx.parallelize([], 1))
    await rdd.save_as_sequence_file(tmp_path, codec, compression_type=kind)
    assert spark.sequenceFile(str(tmp_path), minSplits=5).collect() == PAIRS


@pytest.mark.parametrize("pair", [(True, 1.5), (None, b"\0\xff"), (-7, "")])
async def test_writables(spark, inline_ctx, tmp_path, pair):
    spark.parallelize([pair], 1).saveAsSequenceFile(str(tmp_path / "theirs"))
    await inline_ctx.parallelize([pair], 1).save_as_sequence_file(tmp_path / "ours")
    assert await inline_ctx.sequence_file(tmp_path / "theirs").collect() == [pair]
    assert spark.sequenceFile(str(tmp_path / "ours")).collect() == [pair]


async def test_we_read_its_csv(spark, inline_ctx, tmp_path):
    from pyspark.sql import SparkSession

    rng = random.Random(0)
    rows = [
        ["".join(rng.choices('\\\\a",\n', k=rng.randint(1, 5))).strip() or "a" for _ in "ab"]
        for _ in range(2000)
    ]
    SparkSession(spark).createDataFrame(rows, "a string, b string").write.csv(
        str(tmp_path / "out"), header=True
    )
    assert [
        list(row.values()) for row in await inline_ctx.csv_file(tmp_path / "out", escape="\\").collect()
    ] == rows


async def test_we_read_what_its_stream_has_committed(spark, inline_ctx, write, tmp_path):
    from pyspark.sql import SparkSession

    for n in range(11):  # The log is compacted after ten batches.
        write(f"in/{n}.json", f'{{"n": {n}, "k": {n % 2}}}')
    source = SparkSession(spark).readStream.schema("n long, k long").option("maxFilesPerTrigger", 1)
    sink = source.json(str(tmp_path / "in")).writeStream.partitionBy("k").trigger(availableNow=True)
    sink.start(
        str(tmp_path / "out"), "parquet", checkpointLocation=str(tmp_path / "state")
    ).awaitTermination()
    write("out/k=1/part-00000-of-a-failed-task.parquet", "PAR1")
    rows = await inline_ctx.parquet_file(tmp_path / "out").sort_by(lambda row: row["n"]).collect()
    assert rows == [{"n": n, "k": n % 2} for n in range(11)]


async def test_pickle_files(spark, inline_ctx, tmp_path):
    records = [(n, {"set": {n}}) for n in range(5000)]
    spark.parallelize(records, 2).saveAsPickleFile(str(tmp_path / "theirs"))
    await inline_ctx.parallelize(records, 1).save_as_pickle_file(tmp_path / "ours")
    assert await inline_ctx.pickle_file(tmp_path / "theirs", 7).collect() == records
    assert spark.pickleFile(str(tmp_path / "ours"), 3).collect() == records

import csv
import gzip
import io
import random
import re
import subprocess
import sys

import pytest

from aiordd.formats import FileFormatError
from aiordd.formats.csv import columns, reader

CLEAN = [{"id": "1", "t": "x, y"}, {"id": "2", "t": "z"}]


async def test_quoted_newlines_at_every_split(ctx, write):
    path = write("a", 'id,t\n1,"x\ny"\n2,z\n')
    for count in range(1, 18):
        assert await ctx.csv_file(path, count).collect() == [{"id": "1", "t": "x\ny"}, {"id": "2", "t": "z"}]


@pytest.mark.parametrize("seed", range(30))
async def test_every_split_size_gives_the_rows_of_the_csv_module(inline_ctx, write, seed):
    rng = random.Random(seed)

    def field():
        if rng.random() < 0.3:
            return rng.choice(["", "a", '5" disk', 'b""', 'c"'])
        return '"' + "".join(rng.choices(["a", ",", "\n", "\r\n", '""'], k=rng.randint(0, 3))) + '"'

    text = "".join(f"{field()},{field()}" + rng.choice(["\n", "\r\n", "\r"]) for _ in range(6))
    text = re.sub(r"(?<![^\r\n]),(?=[\r\n])", ",x", text)  # A bare comma is a blank row.
    expected = list(csv.reader(io.StringIO("h,i\n" + text, newline="")))
    path = write("a", "h,i\n" + text)
    for count in (1, 2, 3, 7, len(text) + 4):
        assert await inline_ctx.csv_file(path, count, header=False, delimiter=",").collect() == expected


@pytest.mark.parametrize(
    "cell", ["plain", "ends in a break\n", "x\n" * 5000], ids=["unquoted", "ambiguous", "long"]
)
async def test_large_files_split(inline_ctx, write, cell):
    rows = [[str(n), cell] for n in range(1_000_000 // (len(cell) + 20))]
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    assert await inline_ctx.csv_file(write("a", buffer.getvalue()), 7, header=False).collect() == rows


async def test_a_huge_quoted_field_is_right_or_an_error(inline_ctx, write):
    cell = ("1," + "x" * 998 + "\n") * 10_000
    path = write("a", f'id,t\n1,"{cell}"\n2,z\n')
    with pytest.raises(FileFormatError, match="splittable=False"):
        await inline_ctx.csv_file(path, 3).collect()
    limit = csv.field_size_limit()
    assert await inline_ctx.csv_file(path, 3, splittable=False).collect() == [
        {"id": "1", "t": cell},
        CLEAN[1],
    ]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff"id","t"\r\n1,"x, y"\r\n2,z',
        "id;t\n1;x, y\n2;z\n",
        "id\tt\n1\tx, y\n2\tz\n",
        'id,t\r1,"x, y"\r2,z\r',
        "sep=|\nid|t\n1|x, y\n2|z\n",
        '\n,\nid,t\n\n1,"x, y"\n,\n , \n""\n2,z\n,,,\n',
        'id,t,,\n1,"x, y",,\n2,z,,\n',
        'id ,t \n1,"x, y"\n2,z\n',
        'id, "t"\n1, "x, y"\n2, z\n',
    ],
)
async def test_files_as_people_save_them(inline_ctx, write, text):
    for count in (1, 100):
        assert await inline_ctx.csv_file(write("a", text), count).collect() == CLEAN


async def test_a_header_far_down(inline_ctx, write):
    path = write("a", "|\n" * 40_000 + "id|t\n1|x, y\n2|z\n")
    assert await inline_ctx.csv_file(path, 3, delimiter="|").collect() == CLEAN


async def test_options(inline_ctx, write):
    text = 'A "title\n\nid|t\n1|x, y\n2|z\n'
    options = {"skip_rows": 1, "delimiter": "|"}
    assert await inline_ctx.csv_file(write("a", text), 30, **options).collect() == CLEAN
    packed = write("a.gz", gzip.compress(text.encode("utf-16")))
    assert await inline_ctx.csv_file(packed, 30, encoding="utf-16", **options).collect() == CLEAN
    assert await inline_ctx.csv_file(write("b", "a;b\n1\n"), header=False).collect() == [["a", "b"], ["1"]]
    assert await inline_ctx.csv_file([write("c", "name\nAda\n"), write("d", "id,t\n")]).collect() == [
        {"name": "Ada"}
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Report\nid,t\n1,x\n", "line 1 .*skip_rows="),
        ("Report\nid;t\n1;x\n", "line 1 .*skip_rows="),
        ("Report, 2024\nid;t\n1;x\n", "line 1 .*skip_rows="),
        ("Report,\nid,t\n1,x\n", "line 2 .*skip_rows="),
        ("id,t,id\n1,2,3\n", "2 columns are named 'id'.*header=False"),
        ("id|t\n1|x\n", "delimiter="),
        ("a,b;c\n1,2;3\n", "could be ',' or ';'"),
        ('id,t\n1,"a\nb"\n2\n', r"line 4 \(byte 13\).*1 fields.*on_error="),
        ('id,t\n1,"a \\"b\\""\n', "line 2 .*escape="),
        ('id,t\n1,"a\\",b"\n', "line 2 .*escape="),
        ('id\tt\n1\t"Hi" she said\n', "line 2 .*quote=None"),
        ('id\tt\n1\t"Hi\n', "line 2 .*quote=None"),
        ('id,t\n1,"a"b\n', "line 2 .*on_error="),
        ('id,t\n1,"a\n2,b\n', "line 2 .*never closed"),
    ],
)
async def test_bad_input_names_file_position_and_option(inline_ctx, write, text, message):
    with pytest.raises(FileFormatError, match=rf"a\.csv, .*{message}"):
        await inline_ctx.csv_file(write("a.csv", text)).collect()


async def test_on_error(ctx, write):
    seen = []
    path = write("a", 'id,t\n1,"x, y"\n3,"a\nb",c\n2,z\n')
    assert await ctx.csv_file(path, on_error=lambda row, _: seen.append(row)).collect() == CLEAN
    assert seen == ['3,"a\nb",c']
    with pytest.raises(FileFormatError, match="never closed"):
        await ctx.csv_file(write("b", 'id,t\n1,"x\n2,z\n3,w\n'), on_error="skip", max_errors=5).collect()


async def test_empty_cells_in_quotes_are_a_row(inline_ctx, write):
    path = write("a", 'n\n""\n\n1\n,,\n""\n')
    for count in (1, 20):
        assert await inline_ctx.csv_file(path, count).collect() == [{"n": ""}, {"n": "1"}, {"n": ""}]
    assert await inline_ctx.csv_file(write("b", '\n""\n1\n'), header=False).collect() == [[""], ["1"]]


async def test_without_a_header_two_delimiters_may_fit(inline_ctx, write):
    with pytest.raises(FileFormatError, match="could be ',' or ';'"):
        await inline_ctx.csv_file(write("a", "1,a;b;c\n"), header=False).collect()
    assert await inline_ctx.csv_file(write("b", '1,"a;b;c"\n'), header=False).collect() == [["1", "a;b;c"]]


async def test_sparks_escapes(inline_ctx, write):
    path = write("a", 'a,b\n"say \\"hi\\",\n\\\\",C:\\dir\n"",x')
    rows = [{"a": 'say "hi",\n\\', "b": "C:\\dir"}, {"a": "", "b": "x"}]
    assert await inline_ctx.csv_file(path, 9, escape="\\").collect() == rows


@pytest.mark.parametrize("times", [1, 20_000])
async def test_outside_quotes_a_backslash_is_plain_text(inline_ctx, write, times):
    path = write(
        "a",
        "a,b\n"
        + "x,y\n" * times
        + r"""\\server,C:\dir\
C:\dir\,"\\\\a\,\\\""
\,\\""",
    )
    rows = [(r"\\server", "C:\\dir\\"), ("C:\\dir\\", r"\\a\,\""), ("\\", r"\\")]
    table = inline_ctx.csv_file(path, escape="\\")
    assert [tuple(row.values()) for row in (await table.collect())[times:]] == rows
    assert await table.map(lambda row: (row["a"], row["b"])).filter(lambda r: r[0] != "x").collect() == rows


@pytest.mark.parametrize(("row", "cause"), [('a\\"b,c', "outside quotes"), ('a,"b\\"', "never closed")])
async def test_escapes_that_spark_would_not_write(inline_ctx, write, row, cause):
    with pytest.raises(FileFormatError, match=f"line 2 .*{cause}"):
        await inline_ctx.csv_file(write("a", f"a,b\n{row}"), escape="\\").collect()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("quote", "escape"), [('"', "\\"), ("'", None), (None, "\\"), (None, None), ("^", "]")]
)
async def test_other_quotes_and_escapes_at_every_split(inline_ctx, write, quote, escape, seed):
    rng, buffer = random.Random(seed), io.StringIO()
    letters = "a\"'\\^]" + ("\t\n\r" if quote or escape else "")
    rows = [[f"{''.join(rng.choices(letters, k=rng.randint(0, 4)))}z" for _ in "ab"] for _ in range(6)]
    quoting = (csv.QUOTE_ALL if escape else csv.QUOTE_MINIMAL) if quote else csv.QUOTE_NONE
    csv.writer(
        buffer, delimiter="\t", quotechar=quote, escapechar=escape, quoting=quoting, doublequote=not escape
    ).writerows([["a", "b"], *rows])
    path = write("a", buffer.getvalue())
    for count in (1, 3, 200):
        found = await inline_ctx.csv_file(path, count, quote=quote, escape=escape).collect()
        assert [list(row.values()) for row in found] == rows


async def test_converters(ctx, write):
    path, seen = write("a", "id,t\n1,x\nten,y\n"), []
    with pytest.raises(FileFormatError, match=r"line 3 .*column 'id'.*'ten'"):
        await ctx.csv_file(path, 1, converters={"id": int}).collect()
    rdd = ctx.csv_file(path, converters={"id": lambda t: int(t)}, on_error=lambda row, _: seen.append(row))
    assert (await rdd.collect(), seen) == ([{"id": 1, "t": "x"}], ["ten,y"])
    assert await ctx.csv_file(path, header=False, converters={0: len, 5: int}).first() == [2, "t"]
    with pytest.raises(FileFormatError, match="column 'ID'"):
        await ctx.csv_file(path, converters={"ID": int}).collect()


@pytest.mark.parametrize(
    "options",
    [{"quote": ""}, {"escape": '"'}, {"delimiter": '"'}, {"converters": {0: int}}, {"converters": {"a": 1}}],
)
async def test_bad_options_fail_at_once(inline_ctx, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))[:-1]):
        inline_ctx.csv_file("a", **options)


@pytest.mark.parametrize("options", [{"quote": None}, {"escape": "\\"}, {"converters": {"a": float}}])
async def test_a_checkpoint_sees_the_options(inline_ctx, write, tmp_path, options):
    path = write("a", "a\n1\n")
    await inline_ctx.csv_file(path).checkpoint(tmp_path / "kept")
    with pytest.raises(Exception, match="of other steps, code or values"):
        await inline_ctx.csv_file(path, **options).checkpoint(tmp_path / "kept", resume=True)


async def test_arrow_gives_the_values_and_errors_of_python(inline_ctx, plain_ctx, write, monkeypatch):
    monkeypatch.setattr(reader, "WORTH_A_CALL", 0)
    monkeypatch.setattr(reader, "_WORTH_AN_IMPORT", 0)
    parse, parsed = columns.columns_in, []
    monkeypatch.setattr(columns, "columns_in", lambda *given: parsed.append(parse(*given)) or parsed[-1])
    usual = ["a", "1", "", " ", "é", "NA", "null", '"x,y"', '"\r\n"', '"\r"', '""', '"a""b"', "\\", "#"]
    odd = ['"', 'a"', '"a"b', ' "a"', "\0", "\ufeff", "\u3000", "\x1c", "\udcff", ",", "\n", "\r"]

    async def outcome(context, path, count, options):
        bad = []
        rdd = context.csv_file(path, count, on_error=lambda *given: bad.append(repr(given)), **options)
        try:
            return await rdd.collect(), sorted(bad)
        except FileFormatError:
            with pytest.raises(FileFormatError) as caught:
                await context.csv_file(path, 1, **options).collect()
            return str(caught.value)

    for seed in range(300):
        rng = random.Random(seed)
        monkeypatch.setattr(reader, "_ARROW_FRAME", rng.choice([7, 30, 1000]))
        width, end = rng.randint(1, 3), rng.choice(["\n", "\r\n", "\r"])
        rows = [[rng.choice(odd if rng.random() < 0.05 else usual) for _ in range(width)] for _ in range(12)]
        text = end.join(map(",".join, ["abc"[:width], *rows])) + rng.choice(["", end])
        path = write(str(seed), text.encode("utf-8", "surrogateescape"))
        options = rng.choice(
            [{}, {}, {"quote": None}, {"escape": "\\"}, {"encoding": "cp1252"}, {"errors": "ignore"}]
        )
        given = path, rng.choice([1, 3]), {"delimiter": ",", **options}
        assert await outcome(inline_ctx, *given) == await outcome(plain_ctx, *given), seed
    assert sum(map(bool, parsed)) > 300


def test_a_small_file_does_not_import_arrow(write):
    script = """
import asyncio, sys, aiordd
async def main():
    async with aiordd.Context(executor="inline", progress=False) as ctx:
        await ctx.csv_file(sys.argv[1]).save_as_csv_file(sys.argv[1] + ".out")
asyncio.run(main())
assert "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, write("a", "a,b\n" + "1,2\n" * 50_000)], check=True)

import csv
import gzip
import io
import random

import pytest

from aiordd.formats import FileFormatError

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
    expected = [row for row in csv.reader(io.StringIO("h,i\n" + text, newline="")) if "".join(row).strip()]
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
        '\n,\nid,t\n\n1,"x, y"\n,\n , \n"",""\n2,z\n,,,\n',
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

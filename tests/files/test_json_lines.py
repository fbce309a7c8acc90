import collections
import datetime
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiordd.core.errors import TooManyErrorsError
from aiordd.formats import FileFormatError
from aiordd.formats.json_lines import json_parser

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
AWKWARD = [
    float("nan"),
    float("-inf"),
    -0.0,
    1e300,
    2**64,
    -(10**40),
    "\ud800",
    "\u2028\n",
    {"a": [None, 1.0]},
]


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(VALUES.map(json.dumps) | st.text('{}[]",:-+.01eE\\u tnNa', max_size=8))
def test_the_parser_agrees_with_json(text):
    def outcome(parse):
        try:
            return repr(parse(text))
        except ValueError as error:
            return repr(error)

    assert outcome(json_parser()) == outcome(json.loads)


async def test_reads_and_writes_all_that_json_writes(ctx, write, tmp_path):
    path = write("a", "".join(json.dumps(value) + "\n" for value in AWKWARD))
    assert repr(await ctx.json_lines(path).collect()) == repr(AWKWARD)
    await ctx.parallelize(AWKWARD, len(AWKWARD)).save_as_json_lines(tmp_path / "out")
    assert repr(await ctx.text_file(tmp_path / "out").map(json.loads).collect()) == repr(AWKWARD)


async def test_bom_blank_lines_and_crlf_at_every_split(inline_ctx, write):
    path = write("a", '\ufeff{"a": "é"}\r\n\r\n  \n[1]\r\n\ufeff2')
    for count in range(1, 32):
        assert await inline_ctx.json_lines(path, count).collect() == [{"a": "é"}, [1], 2]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
async def test_encodings(inline_ctx, write, encoding):
    path = write("a", '"Ã©"\n1\n'.encode(encoding))
    assert await inline_ctx.json_lines(path, encoding=encoding).collect() == ["Ã©", 1]


@pytest.mark.parametrize(
    "bad", ["{oops}", "1 2", "[1,\n2]", '{"cut": "sho', "[" * 100_000], ids=lambda s: s[:8]
)
async def test_a_bad_line_names_file_line_and_option(inline_ctx, write, bad):
    with pytest.raises(FileFormatError, match=r"a\.jsonl, line 3 \(byte 3\): .*on_error="):
        await inline_ctx.json_lines(write("a.jsonl", f"1\n\n{bad}"), 1).collect()


async def test_a_whole_document_points_to_whole_text_files(inline_ctx, write):
    with pytest.raises(FileFormatError, match="whole_text_files"):
        await inline_ctx.json_lines(write("a", json.dumps([1, 2], indent=2))).collect()


async def test_default_stands_in_for_what_json_cannot_hold(ctx, tmp_path):
    rdd = ctx.parallelize([{"on": datetime.date(2020, 1, 2), "all": [b"x", 1.5]}])
    await rdd.save_as_json_lines(tmp_path / "a", default=lambda value: str(value))
    assert await ctx.json_lines(tmp_path / "a").collect() == [{"on": "2020-01-02", "all": ["b'x'", 1.5]}]
    with pytest.raises(TypeError, match="int key"):
        await rdd.save_as_json_lines(tmp_path / "b", default=lambda value: {1: 2})
    with pytest.raises(TypeError, match="default="):
        await rdd.save_as_json_lines(tmp_path / "c")


async def test_key_value_folders(ctx, tmp_path):
    rows = [{"n": 1, "day": 7, "place": "a/b"}, {"n": 2, "day": 8, "place": None}]
    for row in rows:
        await ctx.parallelize([row]).save_as_json_lines(
            tmp_path / "a", partition_by=["day", "place"], append=True
        )
    assert await ctx.json_lines(tmp_path / "a").collect() == rows


async def test_on_error(ctx, write):
    path = write("a", b'1\nbad\n2\n"\xff"\n3\n')
    seen = []
    assert await ctx.json_lines(path, on_error=lambda line, _: seen.append(line)).collect() == [1, 2, 3]
    assert seen == ["bad", '"\ufffd"']
    assert await ctx.json_lines(path, on_error="skip", max_errors=2).count() == 3
    with pytest.raises(TooManyErrorsError):
        await ctx.json_lines(path, on_error="skip", max_errors=1).count()


@pytest.mark.parametrize(
    "value", [b"x", {1: 2}, {None: 1}, {1}, datetime.date(2020, 1, 1), collections.Counter([1])]
)
async def test_writing_refuses_what_it_would_alter(inline_ctx, tmp_path, value):
    with pytest.raises(TypeError, match="JSON"):
        await inline_ctx.parallelize([1, {"deep": [value]}], 1).save_as_json_lines(tmp_path / "out")

"""Random functions of the kinds that compile to kernels, and tables of awkward values for them to read."""

import importlib.util
import math
from datetime import date, datetime, timedelta

import pyarrow as pa

INTS = [0, 1, -1, 2, 3, -7, 10, 127, 2**31, 2**53, 2**53 + 1, -(2**53) - 1, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.5, 2.5, 2.675, 0.1, 3.0, 1e300, -1e-320, 2.0**53, 2.0**63, math.inf, -math.inf]
TEXTS = [
    "",
    "a",
    "b",
    "ab",
    "aaa",
    "a,b",
    " a  b ",
    "A b,C",
    ",",
    "a\x1cb",
    "straße",
    "ΟΔΟΣ",
    "İ",
    "é\xa0x",
    "😀a",
    "a\0",
]
NUMERALS = [
    "0",
    "7",
    "-7",
    "007",
    "-0",
    "+7",
    " 7",
    "1_000",
    "0x10",
    "1.5",
    "-.5",
    "1.",
    "1e3",
    "nan",
    "-",
    "٣",
]
NUMERALS += ["9223372036854775808", "--1", "1-", "1.2.3", ".", "1/2", "0.1234567890123456789"]
DAYS = [date.min, date(1969, 12, 31), date(2000, 2, 29), date(2027, 1, 4), date.max]
TIMES = [datetime.min, datetime(1969, 12, 31, 23, 59, 59, 5), datetime(2027, 1, 4, 12, 30, 1), datetime.max]
TIMES += [datetime(2027, 1, 4, 12, 30, 1, 999_999), datetime(1900, 3, 1)]
SPANS = [
    timedelta(0),
    timedelta(1),
    timedelta(-7),
    timedelta(0, 90),
    timedelta(0, 0, -1),
    timedelta(2, 3, 700),
]
SPANS += [timedelta(microseconds=2**53 + 1), timedelta(2_900_000), timedelta(-(10**8))]

# By name: the kind of value, its column's type, and the values to draw from.
COLUMNS = {
    "i": ("int", pa.int64(), INTS),
    "j": ("int", pa.int64(), INTS[:8]),
    "i8": ("int", pa.int8(), [127, -128, 0, 1, 5]),
    "u64": ("int", pa.uint64(), [0, 3, 2**63, 2**64 - 1]),
    "f": ("float", pa.float64(), [*FLOATS, math.nan]),
    "g": ("float", pa.float64(), FLOATS[:8]),
    "f32": ("float", pa.float32(), [0.1, -0.0, 16777216.0, 3e38, math.nan]),
    "s": ("str", pa.string(), TEXTS),
    "t": ("str", pa.large_string(), TEXTS[:8]),
    "n": ("str", pa.string(), NUMERALS),
    "c": ("str", pa.dictionary(pa.int32(), pa.string()), TEXTS),
    "b": ("bool", pa.bool_(), [True, False]),
    "d": ("date", pa.date32(), DAYS),
    "w": ("time", pa.timestamp("us"), TIMES),
    "ms": ("time", pa.timestamp("ms"), [TIMES[0], TIMES[2]]),
    "ns": ("time", pa.timestamp("ns"), [0, -1000, 1_799_065_801 * 10**9, 1_799_065_801 * 10**9 + 1]),
    "z": ("zoned", pa.timestamp("us", "UTC"), TIMES),
    "zs": ("zoned", pa.timestamp("s", "UTC"), [0, -1, 1_799_065_801]),
    "oslo": ("zoned", pa.timestamp("us", "Europe/Oslo"), [TIMES[2], datetime(2027, 3, 27, 23, 30)]),
    "p": ("span", pa.duration("us"), SPANS),
    "q": ("span", pa.duration("s"), SPANS[:4]),
    "ints": ("ints", pa.list_(pa.int32()), [[], [1], [2, -3], [5, 5, 7], [1, None]]),
    "words": ("words", pa.large_list(pa.string()), [[], ["a"], ["b", "", "é"]]),
    "o": ("dict", pa.struct({"x": pa.int16(), "y": pa.string()}), [{"x": 1, "y": "a"}, {"x": None, "y": ""}]),
}
CONSTANTS = {
    "int": [*map(repr, INTS[:8] + INTS), "LIMIT"],
    "float": [*map(repr, FLOATS[:-2]), "math.inf", "math.nan", "RATES['a']"],
    "str": list(map(repr, TEXTS)),
    "bool": ["True", "False"],
    "date": ["date(2000, 2, 29)"],
    "time": ["datetime(2027, 1, 4, 12, 30, 1)"],
    "zoned": ["datetime(2027, 1, 4, 12, 30, 1, tzinfo=timezone.utc)", "IN_DELHI"],
    "span": ["timedelta(1)", "timedelta(minutes=1)", "timedelta(hours=-1)", "timedelta(0)", "timedelta.max"],
}
_ORDER = ["==", "!=", "<", "<=", ">", ">="]
FORMS = {
    "int": [
        *(f"<int> {sign} <int>" for sign in ["+", "-", "*", "//", "%", "&", "|", "^"]),
        *["-<int>", "abs(<int>)", "~<int>", "<int> ** 2", "<int> << 3", "<int> >> 1", "<bool> + <bool>"],
        *["int(<float>)", "int(<str>)", "int(r['n'])", "int(<bool>)", "round(<float>)", "round(<int>)"],
        *["math.floor(<float>)", "math.ceil(<float>)", "len(<str>)", "len(<ints>)", "len(<words>)"],
        *["sum(<ints>)", "<ints>[0]", "<ints>[-1]", "min(<int>, <int>)", "max(<int>, <int>)", "<dict>['x']"],
        *["<date>.year", "<date>.month", "<date>.weekday()", "<time>.day", "<time>.hour", "<time>.second"],
        *["<time>.minute", "<str>.count(<str>)", "<str>.find('a')", "operator.add(<int>, <int>)"],
        *["<span>.days", "<span>.seconds", "<span> // <span>", "<zoned>.hour", "<zoned>.year", "<date>.hour"],
        *["scaled(<int>)", "scaled(<int>, by=<int>)", "sign(<number>)", "-<bool>", "(<int>, <str>)[0]"],
    ],
    "float": [
        *(f"<float> {sign} <number>" for sign in ["+", "-", "*", "//", "%"]),
        *(f"<number> {sign} <float>" for sign in ["+", "-", "*", "//", "%"]),
        *["<number> / <number>", "-<float>", "abs(<float>)", "float(<number>)", "float(r['n'])"],
        *["round(<float>, 2)", "min(<float>, <float>)", "max(<float>, <number>)", "math.sqrt(<number>)"],
        *["RATES[<str>]", "RATES.get(<str>, 0.5)", "<float> ** 2"],
        *["<span>.total_seconds()", "<span> / <span>"],
    ],
    "str": [
        *(f"<str>.{name}()" for name in ["lower", "upper", "strip", "lstrip", "rstrip", "title"]),
        *["<str> + <str>", "str(<any>)", "<str>.strip(<str>)", "<str>.replace('a', 'é,')", "<str>[0]"],
        *["<str>.replace(<str>, '')", "<str>[1:]", "<str>[:2]", "<str>[1:3]", "<str>[2:1]", "<str>[-2:]"],
        *["<str>[::-1]", "<words>[0]", "<words>[-1]", "'-'.join(<words>)", "<dict>['y']", "<dict>.get('y')"],
        *[
            "f\"{r['i']}:{r['s']}\"",
            "f\"{r['g']:.2f}{r['t']!r}\"",
            "'%s/%s' % (<int>, <str>)",
            "after(<str>)",
        ],
        *(f"<time>.strftime('{it}')" for it in ("%Y-%m", "%d %b %I%p", "%%S %H:%M", "%j %S", "%-d", "é%")),
        *["','.join(w.upper() for w in <words>)", "str(<time> - <time>)", "<zoned>.strftime('%F %H')"],
        *["<str>.rpartition(<str>)[0]", "'|'.join(<str>.partition('a'))", "'|'.join(<str>.rpartition('aa'))"],
        *["<date>.isoformat()", "str.upper(<str>)", "<str>.zfill(4)", "<str>.partition(',')[2]", "<str> * 2"],
    ],
    "bool": [
        *(
            f"<{kind}> {sign} <{kind}>"
            for kind in ["number", "int", "str", "date", "time", "zoned", "span"]
            for sign in _ORDER
        ),
        *["<any> == <any>", "<any> != None", "<int> < <number> <= <int>", "<any> is None", "not <any>"],
        *["<any> is not None", "bool(<any>)", "<bool> & <bool>", "<bool> ^ <bool>", "<bool> is True"],
        *["<str> in <str>", "'a' in <str>", "<any> in (1, 'a', None)", "<str> not in RATES", "'x' in <dict>"],
        *[
            "'z' in <dict>",
            "'i' in r",
            "<str> in <any>",
            "<time> == <zoned>",
            "<time> < <zoned>",
            "<date> == <time>",
        ],
        *["<number> in {0, 3, 2.5}", "<int> in <ints>", "<str>.startswith(<str>)", "<str>.endswith('b')"],
        *["<str>.isdigit()", "<str>.isalpha()", "<str>.isalnum()", "<str>.startswith(('a', 'b'))"],
        *[
            "any(k in <str> for k in FIELDS)",
            "all(<int> // n for n in (1, 0))",
            "any(6 // n for n in <ints>)",
        ],
        *["(<number>, <str>) < (<number>, <str>)", "math.isnan(<number>)", "bool(<any> and <any> or <any>)"],
    ],
    "date": [
        "<time>.date()",
        "<zoned>.date()",
        "<date> + timedelta(days=1)",
        "<span> + <date>",
        "<date> - <span>",
    ],
    "time": [
        "<time>.replace(second=0)",
        "<time> + <span>",
        "<span> + <time>",
        "<time> - <span>",
        "<span> - <time>",
    ],
    "zoned": ["<zoned> + <span>", "<span> + <zoned>", "<zoned> - <span>", "max(<zoned>, <zoned>)"],
    "span": [
        *(f"<{kind}> - <{kind}>" for kind in ["date", "time", "zoned", "span"]),
        *["<span> + <span>", "<time> + <time>", "<time> - <zoned>", "<time> - <date>"],
    ],
    "ints": [
        "list(n + <int> for n in <ints>)",
        "[n * <int> for n in (1, 2)]",
        "[sum(len(w) for w in <words>)]",
        "[<int>, <int>]",
        "[n * <int> for n in <ints>]",
        "[n for n in <ints> if n and <bool>]",
    ],
    "words": [
        *["<str>.split()", "<str>.split(',')", "<str>.split(' ', 1)", "<str>.split(<str>)", "list(<words>)"],
        *[
            "<str>.split(None, 1)",
            "<str>.split(sep=',')",
            "[w + <str> for w in <words> if w]",
            "sorted(<words>)",
        ],
        *["<str>.rsplit(<str>, 1)", "<str>.rsplit('aa', 2)", "<str>.rsplit('aa')", "<str>.rsplit('aa', -1)"],
    ],
    "dict": [
        *["{'x': <int>, 'y': <str>}", "{**<dict>, 'y': <str>}", "{'z': <any>, **<dict>}", "<dict>.copy()"],
        *["<dict> | {'y': <str>}", "dict(<dict>, x=<int>)", "dict(x=<int>, y=<str>)", "dict(<any>)"],
        *[
            "{k: <dict>[k] for k in FIELDS}",
            "{k + '': <any> for k in ('y', 'x', 'y')}",
            "{w: 1 for w in <words>}",
        ],
        *[
            "{k: v for k, v in <dict>.items() if k != 'x'}",
            "{k.upper(): (v, <any>) for k, v in <dict>.items()}",
        ],
        *[
            "{k: v for k, v in r.items() if v is not None and k < 'h'}",
            "{k: k for k, k in <any>.items()}",
        ],
        *["copied_and_set(<dict>, <any>)", "set_x(<dict>, <any>)", "<any>.copy()", "<any> | {'x': 1}"],
    ],
}
_ANY_KIND = [
    "<same> if <any> else <same>",
    "<same> if <bool> else None",
    "<same> or <same>",
    "<same> and <same>",
]
_WHOLES = ["(<any>, <any>)", "{**r, 'new': <any>}", "{'a': <any>, 'b': (<any>,)}", "r.get('nothing', <any>)"]

_PRELUDE = """
import math, operator
from datetime import date, datetime, timedelta, timezone
IN_DELHI = datetime(2027, 1, 4, 18, 0, 1, tzinfo=timezone(timedelta(hours=5.5)))
LIMIT = 3
FIELDS = ["y", "x"]
def copied_and_set(fields, value):
    new = dict(fields)
    new["x"] = value
    new["w"] = new["x"]
    return new
def set_x(fields, value):
    fields["x"] = value
    return fields
RATES = {"a": 1.5, "b": -0.0, "": 2.0}
def scaled(n, by=2):
    return n * by
def sign(n):
    if n > 0:
        return 1
    elif n < 0:
        return -1
    return 0
def after(text):
    first, second = text.split(",")
    return second
"""


def expression(rng, kind, depth):
    if kind in ("any", "number"):
        kind = rng.choice(list(FORMS) if kind == "any" else ["int", "int", "float", "float", "bool"])
    if depth == 0 or rng.random() < 0.15:
        if kind in CONSTANTS and rng.random() < 0.3:
            return f"({rng.choice(CONSTANTS[kind])})"
        return f"r[{rng.choice([name for name, column in COLUMNS.items() if column[0] == kind])!r}]"
    return filled(rng, rng.choice(_ANY_KIND if rng.random() < 0.15 else FORMS[kind]), kind, depth)


def filled(rng, form, same, depth):
    for kind in ["same", "any", "number", *FORMS]:
        while f"<{kind}>" in form:
            form = form.replace(f"<{kind}>", expression(rng, same if kind == "same" else kind, depth - 1), 1)
    return f"({form})"


def functions(rng, count, folder):
    """Each with its source and the step to give it to. They are imported from a file, as users' are."""
    steps, sources = [], []
    for _ in range(count):
        steps.append(step := rng.choice(["map", "map", "map", "filter", "flat_map"]))
        kind, depth = rng.choice(["ints", "words"]) if step == "flat_map" else "any", rng.randint(1, 3)
        is_whole = step == "map" and rng.random() < 0.15
        sources.append(
            filled(rng, rng.choice(_WHOLES), "any", depth) if is_whole else expression(rng, kind, depth)
        )
    path = folder / f"drawn_{rng.getrandbits(48)}.py"
    path.write_text(_PRELUDE + "ALL = [\n" + "".join(f"lambda r: {it},\n" for it in sources) + "]\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return zip(steps, sources, module.ALL, strict=True)


def table(rng, rows):
    columns = {}
    for name, (_, kind, values) in COLUMNS.items():
        # A few values at a time, or some guard would refuse every batch.
        some = rng.sample(values, min(rng.randint(1, 5), len(values))) + [None] * (rng.random() < 0.2)
        columns[name] = pa.array(rng.choices(some, k=rows + 1), kind)
    return pa.table(columns).slice(1)


def in_python(step, function, records):
    if step == "flat_map":
        return [item for record in records for item in function(record)]
    return list((map if step == "map" else filter)(function, records))


def outcome(compute, *arguments):
    try:
        return repr(compute(*arguments))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def without_failures(step, function, rows):
    """One row that fails sends its whole batch to the Python loop."""
    is_fine = [outcome(in_python, step, function, [row]).startswith("[") for row in rows.to_pylist()]
    return rows.filter(pa.array(is_fine, pa.bool_()))

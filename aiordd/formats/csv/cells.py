"""Turns values into the text of CSV cells. It works a column at a time, so that most checks are one scan."""

import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from enum import Enum
from itertools import repeat
from numbers import Number
from os import PathLike
from types import NoneType
from typing import Any, Literal, TypeAlias

Formulas: TypeAlias = Literal["escape", "keep"] | None

_NUMBERS = frozenset({int, float, NoneType})
# By name, so that none need be imported. `bool` is NumPy's.
_OTHER_SCALARS = frozenset({"UUID", "bool", "bool_", "datetime64", "IPv4Address", "IPv6Address"})
_FORMULA = re.compile(
    r"""[\t\r\n]*+ (?: = | [-+@] (?:
        .*? [^\W\d] [\d.]*+ \(                                  # SUM(, but not the 44(0) of a phone number
        | .*? (?:HYPERLINK|WEBSERVICE|IMPORT[A-Z]{3,5}|DDE) \s++ \(
        | [^|]*+ \| .* ! [\w']                                  # cmd|'/c calc'!A0
    ))""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
# Also mere arithmetic, such as -2+3 or +A1, but not a number.
_ANY_FORMULA = re.compile(r"[=@\t\r\n]|[-+](?![0-9.,]*+(?:[eE][-+]?[0-9]+)?\Z)")
# In cells that each follow a zero byte.
_MAY_BE_FORMULA = re.compile(r"\0[-+@=\t\r\n]")


def texts_of(
    column: object, values: Sequence[Any], formulas: Formulas | Literal["escape_all"], special: str = ""
) -> Sequence[str]:
    """Those that hold a `special` character are enclosed in quotes."""
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        texts, joined = _of_numbers(values)
        return _quoted(texts, special.replace(",", ""), joined)
    if kinds <= {bool, NoneType}:
        values = list(map({True: "True", False: "False", None: ""}.__getitem__, values))
    elif kinds <= {date, datetime, NoneType} and not any(
        map(getattr, values, repeat("tzinfo"), repeat(None))
    ):
        values = _of_times(values)
    elif kinds != {str}:
        values = [value if type(value) is str else _text_of(column, value) for value in values]
    joined = "\0" + "\0".join(values)
    if not joined.isascii():
        try:
            joined.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the column {column!r} has text that is not UTF-8: {error.reason}") from None
    if formulas == "keep" or not _MAY_BE_FORMULA.search(joined):
        return _quoted(values, special, joined)
    if formulas is not None:
        is_formula = (_FORMULA if formulas == "escape" else _ANY_FORMULA).match
        values = ["'" + text if is_formula(text) else text for text in values]
    elif formula := next(filter(_FORMULA.match, values), None):
        raise ValueError(
            f"the column {column!r} has the text {formula[:60]!r}, which a spreadsheet would run as a "
            'formula. Pass formulas="escape" to put an apostrophe before such cells, or formulas="keep" to '
            "write them as they are."
        )
    return _quoted(values, special, joined + "'")


def _of_numbers(values: Sequence[int | float | None]) -> tuple[list[str], str]:
    import msgspec

    # Several times faster than `str`, from which it differs only in exponents, NaN and the infinities.
    text = msgspec.json.encode(values).decode()[1:-1]
    if "e" in text or "0.0000" in text or ("n" in text and text.count("n") != values.count(None)):
        text = ",".join(["" if value is None else str(value) for value in values])
    elif "n" in text:
        text = text.replace("null", "")
    return text.split(","), text


def _of_times(values: Sequence[date | None]) -> list[str]:
    import msgspec

    # Ten times as fast as `str`, which has a space for the T.
    return (
        msgspec.json.encode(values)
        .decode()[1:-1]
        .replace("null", "")
        .translate(str.maketrans("T", " ", '"'))
        .split(",")
    )


def _text_of(column: object, value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Enum):
        return _text_of(column, value.value)
    if isinstance(value, str):
        return str.__str__(value)
    kind = type(value).__name__
    if kind in _OTHER_SCALARS or isinstance(value, (date, time, timedelta, Number, PathLike)):
        return str(value)
    raise TypeError(
        f"the column {column!r} has a {kind}, which CSV cannot hold. Convert it to text in a map, as with "
        "json.dumps, or use save_as_parquet_file."
    )


def _quoted(texts: Sequence[str], special: str, joined: str) -> Sequence[str]:
    """`joined` has every character that the texts have."""
    if not (present := [character for character in set(special) if character in joined]):
        return texts
    if (only := "".join(present)) != '"' and len(only) == 1:  # The usual case, at a third of the cost.
        return [f'"{text}"' if only in text else text for text in texts]
    needs_quotes = re.compile(f"[{re.escape(''.join(present))}]").search
    return ['"' + text.replace('"', '""') + '"' if needs_quotes(text) else text for text in texts]

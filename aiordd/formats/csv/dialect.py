"""The characters that divide and enclose fields, and how Python's `csv` module is told of them."""

import csv
import io
import re
from typing import Any, NamedTuple

# Those that a reader looks for when it is given none.
USUAL_DELIMITERS = ",;\t|"

QUOTE_HINT = (
    'If quotes are written as \\", as Spark does, pass escape="\\\\"; if they are plain text, quote=None.'
)


class Dialect(NamedTuple):
    # None until a file has shown it.
    delimiter: str | None
    quote: str | None = '"'
    escape: str | None = None
    # Whether a space follows each delimiter, and is no part of the field.
    spaced: bool = False

    def checked(self) -> "Dialect":
        taken = ["\r", "\n"]
        for name in ("quote", "delimiter", "escape"):
            if (value := getattr(self, name)) is None:
                continue
            if not (isinstance(value, str) and len(value) == 1 and value.isascii()) or value in taken:
                raise ValueError(
                    f"{name} must be one ASCII character that is not a line break, and the delimiter, quote "
                    f"and escape must differ: {value!r}"
                )
            taken.append(value)
        return self

    def reader(self, text: str, strict: bool = True) -> Any:
        if self.escape and self.escape in text:
            # `csv` would drop the backslash of C:\dir, which Spark writes as it is.
            escape, special = re.escape(self.escape), re.escape(f"{self.delimiter}{self.quote or ''}\r\n")
            text = re.sub(
                f"{escape}[{escape}{special}]?", lambda found: found[0].ljust(2, found[0][0]), text
            ) + ("" if text.endswith(("\r", "\n")) else "\n")
        return csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter or ",",
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def quoted_field(self) -> str:
        """A pattern for a field from its opening quote to its closing one."""
        if self.quote is None:
            return "(?!)"
        quote, escape = re.escape(self.quote), re.escape(self.escape or "")
        text, escaped = f"[^{quote}{escape}]*+", escape and f"|{escape}(?s:.)"
        return f"{quote}{text}(?:(?:{quote}{quote}{escaped}){text})*+{quote}"

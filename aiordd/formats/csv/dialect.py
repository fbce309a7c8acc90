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

    @property
    def bare_escape(self) -> str | None:
        """The escape, where it counts outside quotes. Spark writes an unquoted C:\\dir\\ as it is."""
        return None if self.quote else self.escape

    def reader(self, text: str, strict: bool = True) -> Any:
        if self.escape and self.escape in text:
            text = self._with_doubled_quotes(text) if self.quote else self._with_doubled_escapes(text)
        return csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter or ",",
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.bare_escape,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def refuse_bare_escapes(self, text: str) -> None:
        """An escaped quote outside quotes shows a writer that would also double the escape there."""
        if not (self.quote and self.escape and (escaped := self.escape + self.quote) in text):
            return
        if escaped in self._quoted_fields().sub("", text):
            raise csv.Error(f"it has {escaped} outside quotes, where escape= counts only with quote=None")

    def _quoted_fields(self) -> re.Pattern[str]:
        start = rf"(?<![^\r\n{re.escape(self.delimiter or ',')}]){' *+' if self.spaced else ''}"
        return re.compile(f"{start}(?:{self.quoted_field()}|{re.escape(self.quote or '')}(?s:.*))")

    def _with_doubled_quotes(self, text: str) -> str:
        """`csv` would take an escape for one outside quotes too, so it is given none."""
        quote, escape = self.quote or "", self.escape or ""

        def plain(field: re.Match[str]) -> str:
            return escape.join(part.replace(escape + quote, 2 * quote) for part in field[0].split(2 * escape))

        return self._quoted_fields().sub(plain, text)

    def _with_doubled_escapes(self, text: str) -> str:
        """`csv` would drop the backslash of C:\\dir."""
        escape, special = re.escape(self.escape or ""), re.escape(f"{self.delimiter}\r\n")
        text = re.sub(f"{escape}[{escape}{special}]?", lambda found: found[0].ljust(2, found[0][0]), text)
        return text if text.endswith(("\r", "\n")) else text + "\n"

    def quoted_field(self) -> str:
        """A pattern for a field from its opening quote to its closing one."""
        if self.quote is None:
            return "(?!)"
        quote, escape = re.escape(self.quote), re.escape(self.escape or "")
        text, escaped = f"[^{quote}{escape}]*+", escape and f"|{escape}(?s:.)"
        return f"{quote}{text}(?:(?:{quote}{quote}{escaped}){text})*+{quote}"

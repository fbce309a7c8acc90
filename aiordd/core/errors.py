"""The engine's own errors, and the note that says where a user's error happened."""

import linecache
import logging
import os
import re
import sys
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from aiordd.core.urls import without_secrets

log = logging.getLogger("aiordd")

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CALL_SITE = "_aiordd_blame"
_OPTIONS = re.compile(r"storage_options\s*=.*")
# Where a URL ends in a text: at the quote that matches the one before it, or else at a space.
_QUOTED_URL = r"""(['"])(?P<url>(?:\w+::)*\w+://(?:\\.|(?!\1).)*)"""
_BARE_URL = r"\b(?P<url>\w+://\S*)"


class AiorddError(Exception):
    """Base of the errors that the engine raises. A user's own errors are never wrapped in it."""


class ContextError(AiorddError, RuntimeError):
    """A context was used before entering, after closing, or from another loop."""


class JobCancelledError(AiorddError):
    """The job's group was cancelled, or its context closed, while it was awaited."""


class ShippingError(AiorddError, TypeError):
    """A function or record cannot travel between processes."""


class WorkerLostError(AiorddError):
    """A worker died under a task."""


class DataLostError(AiorddError):
    """Output was lost and cannot be made again."""


class ResultTooLargeError(AiorddError):
    """A result passed `max_result_size`."""


class TooManyErrorsError(AiorddError):
    """A step or reader skipped more records than its `max_errors`."""


class RemoteError(AiorddError):
    """Stands in for a worker's exception whose class this process cannot load."""


class OrderMattersError(AiorddError):
    """A stage that skips a join's shuffle met values whose order may matter. Only the scheduler sees this."""


class GivenBackError(AiorddError):
    """A worker did not begin a task that it was sent early. Only the scheduler sees this."""


class BlockLostError(AiorddError):
    """A block is missing or damaged. The scheduler answers by making it again."""


def other_records(reader: str) -> DataLostError:
    return DataLostError(
        f"{reader} reads its input twice, and an earlier step gave other records the second time. "
        'Call persist("disk") on the RDD before it, so that the step runs once.'
    )


def redact(text: str) -> str:
    """Drops the user, password and query string from the URLs in `text`."""
    if "://" not in text:
        return text
    for pattern in (_QUOTED_URL, _BARE_URL):
        text = re.sub(pattern, lambda it: it[0].removesuffix(it["url"]) + without_secrets(it["url"]), text)
    return re.sub(r"(?<=://)[^/\s]*@", "", text)  # One URL may follow another with no space between.


class CallSite(NamedTuple):
    """A call that the user wrote: the method's name, and where."""

    name: str
    file: str
    line: int

    @classmethod
    def of_caller(cls, default_name: str) -> "CallSite":
        name = default_name
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            if not frame.f_code.co_name.startswith(("_", "<")):
                name = frame.f_code.co_name
            frame = frame.f_back
        if frame is None or frame.f_globals.get("__package__") == "asyncio":
            return action_origin.get() or cls(name, "", 0)
        return cls(name, frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        return f"{self.name} at {self.file}:{self.line}" if self.file else self.name


# Stands for the caller inside the engine's own tasks, whose stacks do not lead back to the user.
action_origin: ContextVar[CallSite | None] = ContextVar("aiordd_origin", default=None)


def attach_call_site(error: BaseException, origin: CallSite, partition: int, input_path: str | None) -> None:
    """Remembers where `error` happened. The innermost step gets there first, and wins."""
    vars(error).setdefault(_CALL_SITE, (origin, partition, input_path))


def annotate(error: BaseException) -> None:
    """Turns the blame into a note. It runs in the driver, which alone has a notebook's source."""
    if _CALL_SITE not in vars(error):
        return
    origin, partition, input_path = vars(error).pop(_CALL_SITE)
    note = f"aiordd: in {origin}, partition {partition}"
    if input_path:
        note += f", input file {input_path}"
    if code := linecache.getline(origin.file, origin.line).strip():
        note += f"\n    {redact(_OPTIONS.sub('storage_options=...', code))}"
    # Not add_note, which a frozen dataclass refuses.
    vars(error).setdefault("__notes__", []).append(note)


def as_failure(error: BaseException) -> Exception:
    """Wraps what would otherwise end a loop, a task or the process instead of failing the job."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    failure = RuntimeError(f"a function in the job raised {type(error).__name__}")
    failure.__cause__ = error
    return failure

"""What can be wrong with a file or an output folder."""

from aiordd.core.errors import AiorddError


class FileFormatError(AiorddError, ValueError):
    """A file, or one record in it, is malformed, truncated or too large."""


class FileChangedError(AiorddError, OSError):
    """A file was replaced or cut short after it was listed."""


class UnfinishedOutputError(AiorddError, OSError):
    """A folder holds the work of a save that is still running, or that died."""


def malformed(path: str, offset: int, problem: str, line: int | None = None) -> FileFormatError:
    position = f"byte {offset}" if line is None else f"line {line} (byte {offset})"
    return FileFormatError(f"{path}, {position}: {problem}")


def too_large(path: str, offset: int, limit: int) -> FileFormatError:
    return malformed(
        path, offset, f"a record is larger than {limit:,} bytes. If that is intended, raise max_record_size=."
    )


def changed(path: str) -> FileChangedError:
    return FileChangedError(
        f"{path} was replaced or cut short after it was listed. An RDD lists its files once; "
        "make a new RDD to read them as they are now."
    )

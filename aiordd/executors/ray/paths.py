"""Tells whether two machines see the same thing at a local path."""

import os
from collections.abc import Sequence


def _identity(path: str) -> int | None:
    # The inode's number is the same on every client of a shared file system; the device's is not.
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def identities(paths: Sequence[str]) -> list[int | None]:
    return [_identity(path) for path in paths]


def landmarks(paths: Sequence[str]) -> dict[str, int]:
    """The identity of each path or, for a glob or a missing file, of the nearest folder above it."""
    found = {}
    for path in paths:
        while (identity := _identity(path)) is None:
            path = os.path.dirname(path)
        found[path] = identity
    return found

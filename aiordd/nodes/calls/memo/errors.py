"""What stops a step with a memo, whatever its `retries` and `on_error`."""

from aiordd.core.errors import AiorddError


class MemoError(AiorddError):
    """A memo's file cannot be used, its name is another function's, or it cannot hold a key or a result."""

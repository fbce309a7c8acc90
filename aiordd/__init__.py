"""Spark's RDD model, native to asyncio."""

import importlib
import sys
import typing

if sys.platform == "win32":
    raise ImportError("aiordd does not support Windows. Run it under WSL or in a Linux container.")

if typing.TYPE_CHECKING:
    from aiordd.public import *  # noqa: F403
else:
    # On first use, so that a worker starts without the scheduler, the facade and the file formats.

    def __getattr__(name: str) -> object:
        public = importlib.import_module("aiordd.public")
        globals().update({key: getattr(public, key) for key in ["__all__", *public.__all__]})
        if name not in globals():
            raise AttributeError(f"module 'aiordd' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")

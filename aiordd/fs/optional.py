"""Imports a package that only some formats need."""

import importlib
from typing import Any


def optional_module(name: str, purpose: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{purpose} needs: pip install {package or name.partition('.')[0]}") from error

"""Reaches modules that are too slow to import only in order to ask them a question."""

import importlib
import sys
from typing import Any


def if_imported(name: str) -> Any:
    """The whole module, or None. `sys.modules` also lists one that another thread is half way through."""
    return sys.modules.get(name) and importlib.import_module(name)

"""Tells the application's own code from Python's and from libraries'."""

import functools
import os
import re
import sys

from aiordd.core.errors import PACKAGE_FOLDER

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")
_STANDARD_LIBRARY = os.path.dirname(functools.__file__) + "/"


@functools.cache
def is_application(file: str | None, caller_file: str) -> bool:
    """Whether `file` is neither Python's nor a library's. The package that wrote the step is no library."""
    if not file or file.startswith(("<frozen", PACKAGE_FOLDER)) or file.endswith(".so"):
        return False
    if package := _INSTALLED.match(file):
        callers = _INSTALLED.match(caller_file)
        return callers is not None and callers[0] == package[0]
    return not file.startswith(_STANDARD_LIBRARY)


def is_application_class(kind: type, caller_file: str) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_application(getattr(module, "__file__", None), caller_file)

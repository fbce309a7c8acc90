"""Whether a function may edit an object. One that cannot needs no guard, and no copy of a shared row.

It goes by bytecode, since a function with a loop or no source has no expression tree.
"""

import builtins
import dataclasses
import dis
import functools
import json
import operator
from itertools import pairwise
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from aiordd.core.batches.sharing import SCALARS, is_unchanging

_READERS = (
    *(abs, all, any, bool, bytes, chr, dict, divmod, enumerate, float, frozenset, hash, int, isinstance, len),
    *(list, max, min, ord, range, repr, reversed, round, set, sorted, str, sum, tuple, type, zip, json.loads),
)
_READING_METHODS = frozenset(dir(str)) | {"get", "keys", "values", "items", "copy", "decode"}
_EDITS = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR", "IMPORT_NAME")
_LARGEST_LOOKED_INTO = 256


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType) -> frozenset[tuple[str, str]] | None:
    """Each global that it may call or loop over, with the attribute taken of it. None if it may edit.

    It is empty only for code with no call or loop.
    """
    ops = list(dis.get_instructions(code))
    if any(op.opname in _EDITS or (op.opname == "BINARY_OP" and op.argrepr.endswith("=")) for op in ops):
        return None
    if not any(op.opname.startswith("CALL") or op.opname == "FOR_ITER" for op in ops):
        return frozenset()
    reads = {("len", "")}
    for op, following in pairwise(ops):
        attribute = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
        if op.opname == "LOAD_GLOBAL":
            reads.add((op.argval, attribute))
        elif attribute and attribute not in _READING_METHODS:
            return None
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        if (more := _reads(inner)) is None:
            return None
        reads |= more
    return frozenset(reads)


def may_edit(function: Any, depth: int = 3) -> bool:
    if any(function is reader for reader in _READERS) or type(function) is operator.itemgetter:
        return False
    if type(function) is MethodDescriptorType:
        return function.__name__ not in _READING_METHODS
    if isinstance(function, type) and dataclasses.is_dataclass(function):
        written = getattr(getattr(function.__init__, "__code__", None), "co_filename", "") != "<string>"
        return written or hasattr(function, "__post_init__")
    if type(function) is not FunctionType or not depth:
        return True
    if not (reads := _reads(function.__code__)):
        return reads is None
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A cell is empty.
        return True
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, attribute in reads:
        value = function.__globals__.get(name, getattr(builtins, name, None))
        if isinstance(value, ModuleType):
            value = getattr(value, attribute, value)
        elif attribute and attribute not in _READING_METHODS:
            return True
        held.append(value)
    return any(may_edit(value, depth - 1) if callable(value) else not _is_inert(value) for value in held)


def _is_inert(value: Any) -> bool:
    """Whether nothing in it can be called, or can change by being read."""
    if type(value) in (tuple, list, set, dict) and len(value) <= _LARGEST_LOOKED_INTO:
        return SCALARS.issuperset(map(type, value.values() if type(value) is dict else value))
    return is_unchanging(type(value))

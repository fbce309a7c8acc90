"""Whether a function may edit an object. One that cannot needs no guard, and no copy of a shared row."""

import dis
import functools
import json
import operator
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from aiordd.core.sharing import any_mutable

_READERS = (
    *(abs, all, any, bool, bytes, chr, dict, divmod, enumerate, float, frozenset, hash, int, isinstance, len),
    *(list, max, min, ord, range, repr, reversed, round, set, sorted, str, sum, tuple, type, zip, json.loads),
)
_READER_NAMES = frozenset(reader.__name__ for reader in _READERS)
_READING_METHODS = frozenset(dir(str)) | {"get", "keys", "values", "items", "copy", "decode", "loads"}
_EDITS = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR", "IMPORT_NAME")


@functools.lru_cache(maxsize=1024)
def _callable_names(code: CodeType) -> frozenset[str] | None:
    """The globals that it may call or loop over, and "" if it calls at all. None if it may edit by itself."""
    ops = list(dis.get_instructions(code))
    if any(op.opname in _EDITS or (op.opname == "BINARY_OP" and op.argrepr.endswith("=")) for op in ops):
        return None
    if not any(op.opname.startswith("CALL") or op.opname == "FOR_ITER" for op in ops):
        return frozenset()
    if any(op.opname in ("LOAD_ATTR", "LOAD_METHOD") and op.argval not in _READING_METHODS for op in ops):
        return None
    names = {op.argval for op in ops if op.opname == "LOAD_GLOBAL"} | {""}
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        if (more := _callable_names(inner)) is None:
            return None
        names |= more
    return frozenset(names)


def may_edit(function: Any, depth: int = 3) -> bool:
    if any(function is reader for reader in _READERS) or type(function) is operator.itemgetter:
        return False
    if type(function) is MethodDescriptorType:
        return function.__name__ not in _READING_METHODS
    if type(function) is not FunctionType or not depth:
        return True
    if not (names := _callable_names(function.__code__)):
        return names is None
    if not _READER_NAMES.issuperset(names - function.__globals__.keys() - {""}):
        return True
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A cell is empty.
        return True
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held += [function.__globals__[name] for name in names & function.__globals__.keys()]
    return any(
        may_edit(value, depth - 1)
        if callable(value)
        else type(value) is not ModuleType and any_mutable([value])
        for value in held
    )

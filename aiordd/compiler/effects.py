"""Whether a function may edit an object. One that cannot needs no guard, and no copy of a shared row.

It goes by bytecode, since a function with a loop or no source has no expression tree.
"""

import builtins
import dataclasses
import dis
import functools
import json
import operator
import re
from itertools import pairwise
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from aiordd.core.batches.sharing import SCALARS, is_unchanging
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import StartingFrom
from aiordd.core.node import Node

_READERS = (
    *(filter, map),
    *(abs, all, any, bool, bytes, chr, dict, divmod, enumerate, float, frozenset, hash, int, isinstance, len),
    *(list, max, min, ord, range, repr, reversed, round, set, sorted, str, sum, tuple, type, zip, json.loads),
)
_READING_METHODS = frozenset(dir(str)) | {"get", "keys", "values", "items", "copy", "decode"}
_EDITS = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR", "IMPORT_NAME")
_LARGEST_LOOKED_INTO = 256


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType) -> frozenset[tuple[str, str]] | None:
    """Each global that it may call or loop over, with the attribute taken of it. None if it may edit.

    It is empty only for code with no call or loop. An attribute that is read after the last of those has
    no global beside it.
    """
    ops = list(dis.get_instructions(code))
    if any(op.opname in _EDITS or (op.opname == "BINARY_OP" and op.argrepr.endswith("=")) for op in ops):
        return None
    if not any(op.opname.startswith("CALL") or op.opname == "FOR_ITER" for op in ops):
        return frozenset()
    last = max(op.offset for op in ops if re.search("^CALL|FOR_ITER|BACKWARD", op.opname))
    reads = {("len", "")}
    for op, following in pairwise(ops):
        attribute = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
        if op.opname == "LOAD_GLOBAL":
            reads.add((op.argval, attribute))
        elif attribute and attribute not in _READING_METHODS:
            if following.offset < last:
                return None
            reads.add(("", attribute))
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
    for name, attribute in (read for read in reads if read[0]):
        value = function.__globals__.get(name, getattr(builtins, name, None))
        if isinstance(value, ModuleType):
            value = getattr(value, attribute, value)
        elif attribute and attribute not in _READING_METHODS:
            return True
        held.append(value)
    # Any attribute but a field of a dataclass that it names may be a property.
    fields = {
        name for value in held if dataclasses.is_dataclass(value) for name in value.__dataclass_fields__
    }
    if any(not name and attribute not in fields for name, attribute in reads):
        return True
    return any(may_edit(value, depth - 1) if callable(value) else not _is_inert(value) for value in held)


def node_may_edit(node: Node[Any]) -> bool:
    if not isinstance(node, BuiltinNode):
        return True
    functions = [node.function]
    if merges := node.totals or getattr(getattr(node, "shuffle", node), "aggregator", None):
        create = merges.create_combiner
        functions += create.add if type(create) is StartingFrom else create, merges.merge_value
        functions.append(merges.merge_combiners)
    return any(may_edit(it) for it in functions if it is not None and it is not operator.add)


def _is_inert(value: Any) -> bool:
    """Whether nothing in it can be called, or can change by being read."""
    if type(value) in (tuple, list, set, dict) and len(value) <= _LARGEST_LOOKED_INTO:
        return SCALARS.issuperset(map(type, value.values() if type(value) is dict else value))
    return is_unchanging(type(value))

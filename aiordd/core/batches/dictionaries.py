"""Dictionary columns, such as pandas' categories: each row is an index into a list of values.

Every slice has the whole list, and two chunks of one column may have different lists.
"""

from typing import Any

from aiordd.core.batches.arrays import Array, as_numpy, from_numpy, is_list, np, pa, types_in, with_leaves

# A smaller list costs little to send again, so it keeps its order and the values that no row uses.
_WORTH_TRIMMING = 64 * 1024


def _has_dictionary(kind: Any) -> bool:
    return any(map(pa.types.is_dictionary, types_in(kind)))


def _members(array: Array) -> list[Array]:
    """What the rows of a struct or a list hold, if that includes a dictionary."""
    if not _has_dictionary(kind := array.type):
        return []
    if pa.types.is_struct(kind):
        return [array.field(index) for index in range(kind.num_fields)]
    return [array.flatten()] if is_list(kind) else []


def _dictionaries_in(array: Array) -> list[Array]:
    if pa.types.is_dictionary(array.type):
        return [array]
    return [found for member in _members(array) for found in _dictionaries_in(member)]


def bytes_used(data: Any) -> int:
    """The size of an array or a table, with only its rows' share of each dictionary."""
    if isinstance(data, pa.Table):
        return sum(bytes_used(chunk) for column in data.columns for chunk in column.chunks)
    unused = (
        it.dictionary.nbytes * max(1 - len(it) / (len(it.dictionary) or 1), 0)
        for it in _dictionaries_in(data)
    )
    return int(data.nbytes - sum(unused))


def ordered_bytes(table: Any) -> int:
    """What goes with any slice of the table, however short."""
    chunks = (chunk for column in table.columns for chunk in column.chunks[:1])
    return sum(it.dictionary.nbytes for chunk in chunks for it in _dictionaries_in(chunk) if it.type.ordered)


def trimmed(table: Any) -> Any:
    """The same rows and types, without the unused values of large dictionaries."""
    for index, field in enumerate(table.schema):
        if _has_dictionary(field.type):
            chunks = list(map(_trimmed, table.column(index).chunks))
            table = table.set_column(index, field, pa.chunked_array(chunks, field.type))
    return table


def _trimmed(array: Array) -> Array:
    kind = array.type
    if members := list(map(_trimmed, _members(array))):
        absent = array.is_null() if array.null_count else None
        if pa.types.is_struct(kind):
            return pa.StructArray.from_arrays(members, fields=list(kind), mask=absent)
        if not pa.types.is_fixed_size_list(kind):
            ends = np.cumsum(as_numpy(array.value_lengths().fill_null(0)))
            offsets = from_numpy(np.concatenate([[0], ends])).cast(array.offsets.type)
            return type(array).from_arrays(offsets, members[0], type=kind, mask=absent)
    # Only the whole of an ordered list says how its values compare.
    if pa.types.is_dictionary(kind) and not kind.ordered:
        values = array.dictionary
        if len(values) > len(array) and values.nbytes > _WORTH_TRIMMING:
            used = array.indices.dictionary_encode()
            return pa.DictionaryArray.from_arrays(
                used.indices.cast(kind.index_type), values.take(used.dictionary)
            )
    return array


def unordered(kind: Any) -> Any:
    """For values whose order is no longer known, since Arrow would take that in which they come."""

    def plain(leaf: Any) -> Any:
        return pa.dictionary(leaf.index_type, leaf.value_type) if pa.types.is_dictionary(leaf) else leaf

    return with_leaves(kind, plain)


def reconciled(table: Any) -> Any:
    """The same rows, in types under which each column's chunks can be joined and saved."""
    for index, field in enumerate(table.schema):
        column = table.column(index)
        if column.num_chunks > 1 and _has_dictionary(kind := field.type):
            if unordered(kind) != kind:
                first, *others = [lists for chunk in column.chunks if any(lists := _lists_in(chunk))] or [[]]
                kind = kind if all(lists == first for lists in others) else unordered(kind)
            if (wide := with_leaves(kind, _with_wide_index)) != kind:
                try:
                    column.unify_dictionaries()
                except pa.ArrowException:
                    kind = wide
            if kind != field.type:
                table = table.set_column(index, field.with_type(kind), column.cast(kind))
    return table


def _lists_in(array: Array) -> list[Array]:
    return [found.dictionary for found in _dictionaries_in(array)]


def _with_wide_index(kind: Any) -> Any:
    is_narrow = pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if is_narrow else kind

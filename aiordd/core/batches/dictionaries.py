"""Dictionary columns, such as pandas' categories: each row is an index into a list of values.

Every slice has the whole list, and two chunks of one column may have different lists.
"""

from typing import Any

from aiordd.core.batches.arrays import Array, pa, types_in, with_leaves

# A smaller list costs little to send again, so it keeps its order and the values that no row uses.
_WORTH_TRIMMING = 64 * 1024


def _has_dictionary(kind: Any) -> bool:
    return any(map(pa.types.is_dictionary, types_in(kind)))


def bytes_used(data: Any) -> int:
    """The size of an array or a table, with only its rows' share of each dictionary."""
    if isinstance(data, pa.Table):
        return sum(bytes_used(chunk) for column in data.columns for chunk in column.chunks)
    if pa.types.is_dictionary(data.type):
        values = data.dictionary
        return int(data.indices.nbytes + values.nbytes * min(len(data) / (len(values) or 1), 1))
    if pa.types.is_struct(data.type) and _has_dictionary(data.type):
        return sum(bytes_used(data.field(index)) for index in range(data.type.num_fields))
    return int(data.nbytes)


def trimmed(table: Any) -> Any:
    """The same rows and types, without the unused values of large dictionaries."""
    for index, field in enumerate(table.schema):
        if _has_dictionary(field.type):
            chunks = list(map(_trimmed, table.column(index).chunks))
            table = table.set_column(index, field, pa.chunked_array(chunks, field.type))
    return table


def _trimmed(array: Array) -> Array:
    kind = array.type
    if pa.types.is_struct(kind) and _has_dictionary(kind):
        members = [_trimmed(array.field(index)) for index in range(kind.num_fields)]
        absent = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=absent)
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
    if pa.types.is_dictionary(array.type):
        return [array.dictionary]
    if not _has_dictionary(array.type):
        return []
    members = array.flatten() if pa.types.is_struct(array.type) else [array.values]
    return [values for member in members for values in _lists_in(member)]


def _with_wide_index(kind: Any) -> Any:
    is_narrow = pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if is_narrow else kind

"""One schema for tables whose own differ: it widens where no value is altered, and refuses the rest."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

from aiordd.core.batches.arrays import is_list, pa, types_in, with_member
from aiordd.core.batches.dictionaries import reconciled
from aiordd.formats.arrow.conversion import unfit


def packed(schema: Any) -> bytes:
    """As bytes, which the driver can compare and pass on without importing pyarrow."""
    return bytes(schema.remove_metadata().serialize())


def unpacked(data: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(data))


def widest(schemas: Sequence[Any]) -> Any:
    """Has all the columns, in order of first appearance, each with a type that holds all its values."""
    if all(schema == schemas[0] for schema in schemas):
        return schemas[0]
    types: dict[str, Any] = {}
    for field in chain.from_iterable(schemas):
        types[field.name] = _wider(field.name, types.get(field.name, field.type), field.type)
    return pa.schema(types.items())


def _wider(name: str, first: Any, second: Any) -> Any:
    if first == second:
        return first
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (first, second)]
    if any(map(pa.types.is_decimal, kinds)):  # pyarrow would leave an integer too few digits.
        kinds = [pa.decimal128(20, 0) if pa.types.is_integer(kind) else kind for kind in kinds]
    if all(getattr(kind, "tz", None) for kind in kinds) and kinds[0].tz != kinds[1].tz:
        kinds = [pa.timestamp(kind.unit, "UTC") for kind in kinds]
    try:
        both = [pa.schema([(name, kind)]) for kind in kinds]
        wider = pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        wider = None
    # pyarrow would also turn text into bytes, and decimals into floats.
    for word in ("string", "decimal"):
        if wider is None or any(str(kind).count(word) > str(wider).count(word) for kind in kinds):
            raise unfit(name, f"some are {first}, and some {second}")
    return wider


def beside(earlier: Any, wide: Any) -> Any:
    """The type for new files of a column that has the type `earlier` in files that stay.

    Some readers go by the first file's types, so values must fit those. Only what they lack is added.
    """
    if earlier in (wide, pa.null()):
        return wide
    if pa.types.is_struct(earlier) and pa.types.is_struct(wide):
        known = {field.name: field.type for field in earlier}
        return pa.struct([it.with_type(beside(known.get(it.name, it.type), it.type)) for it in wide])
    if is_list(earlier) and is_list(wide):
        return with_member(earlier, beside(earlier.value_type, wide.value_type))
    # New values may be many, and have no place in its order.
    return pa.dictionary(pa.int32(), earlier.value_type) if pa.types.is_dictionary(earlier) else earlier


def conformed(table: Any, schema: Any) -> Any:
    """`table` in `schema`, with nulls for the columns that it lacks."""
    if table.schema == schema:
        return table
    columns, names = [], set(table.schema.names)
    for field in schema:
        column = table[field.name] if field.name in names else pa.nulls(table.num_rows, field.type)
        try:
            columns.append(column if column.type == field.type else _cast(column, field))
        except pa.ArrowException as error:
            raise unfit(field.name, error) from None
    return pa.table(columns, schema=schema)


def _cast(column: Any, field: Any) -> Any:
    if lost := _field_names(column.type) - _field_names(field.type):  # pyarrow would drop them.
        raise unfit(field.name, f"{field.type} has no field {min(lost)!r}")
    cast = column.cast(field.type)
    # pyarrow's checks let a double be rounded to a narrower float, even to infinity.
    if "float" in str(field.type) and "double" in str(column.type):
        back = cast.cast(column.type)
        if not (back.equals(column) or repr(back.to_pylist()) == repr(column.to_pylist())):
            raise unfit(field.name, f"they would be rounded by becoming {field.type}")
    return cast


def _field_names(kind: Any) -> set[str]:
    return {name for part in types_in(kind) if pa.types.is_struct(part) for name in part.names}


def concatenated(tables: Sequence[Any]) -> Any:
    schema = widest([table.schema for table in tables])
    return reconciled(pa.concat_tables([conformed(table, schema) for table in tables]))


@lru_cache(maxsize=16)
def known_types(*schemas: bytes) -> Any:
    """The types that sources gave their columns. A column on which they conflict is left out."""
    fields: dict[str, list[Any]] = {}
    for field in chain.from_iterable(map(unpacked, schemas)):
        fields.setdefault(field.name, []).append(pa.schema([field]))
    agreed = []
    for some in fields.values():
        with suppress(TypeError):
            agreed.append(widest(some).field(0))
    return pa.schema(agreed)


def checked_schema(schema: Any) -> Any:
    if schema is not None and not isinstance(schema, pa.Schema):
        raise TypeError(f"schema must be a pyarrow.Schema, not {type(schema).__name__}")
    return schema

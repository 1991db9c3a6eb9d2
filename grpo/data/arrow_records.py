"""Marking the records whose nulls may be padding.

An Arrow or Parquet struct gives every object the keys that any object of its column has, with null for those that it
lacked. JSON, and JSON text in a cell, can tell a null from an absent key.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow


class ArrowRecord(dict[str, Any]):
    """A record that knows which of its fields, at any depth, were stored as structs."""

    __slots__ = ("struct_names",)
    struct_names: frozenset[str]


def arrow_records(records: Iterable[dict[str, Any]], schema: "pyarrow.Schema") -> Iterator[dict[str, Any]]:
    """Mark each record with the names of the schema's structs."""
    struct_names = frozenset(name for field in schema for name in _struct_names(field))
    for record in records:
        marked = ArrowRecord(record)
        marked.struct_names = struct_names
        yield marked


def padded_fields(record: dict[str, Any]) -> frozenset[str]:
    """Return the names, in lower case, of the fields inside which a null stands for an absent key."""
    return record.struct_names if isinstance(record, ArrowRecord) else frozenset()


def _struct_names(field: "pyarrow.Field") -> Iterator[str]:
    import pyarrow

    if pyarrow.types.is_struct(field.type):
        yield field.name.strip().lower()
    for place in range(field.type.num_fields):
        yield from _struct_names(field.type.field(place))

"""Explicit schemas for stored dataclasses, so that renaming an attribute never changes a stored key."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

# Plain data that can be serialized as JSON.
type Document = dict[str, Any]

SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})


class StoredRecord:
    """Base class of a dataclass that is written to the store or to a command's JSON output.

    `SCHEMA` maps each stored key to the attribute that holds its value. A released key never changes.
    """

    SCHEMA: ClassVar[Mapping[str, str]]

    def to_document(self) -> Document:
        """Return a copy of the attributes in `SCHEMA` by stored key, with nested records converted too."""
        return {key: _copy_value(getattr(self, attribute)) for key, attribute in self.SCHEMA.items()}

    @classmethod
    def from_document(cls, document: Mapping[str, Any], **attributes: Any) -> Self:
        """Build a record from a copy of `document`. A missing key takes the attribute's default.

        `attributes` supplies those that are stored elsewhere, and overrides those that need converting, such
        as nested records.
        """
        stored = {name: _copy_value(document[key]) for key, name in cls.SCHEMA.items() if key in document}
        return cls(**stored | attributes)


def _copy_value(value: Any) -> Any:
    if isinstance(value, StoredRecord):
        return value.to_document()
    if isinstance(value, dict):
        return {key: _copy_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # A column can hold a million scalars, which need no recursion.
        items = value if SCALAR_TYPES.issuperset(map(type, value)) else map(_copy_value, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return value

"""Typed records: a named tuple with one array for each field, whose first axis counts streams."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Generic, TypeVar, get_type_hints

import numpy as np

from bptt_engine.state.storage import RecordFile

Fields = TypeVar("Fields", bound=tuple)


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


class Record(Generic[Fields]):
    """How a named tuple is stored. Each field is annotated with its item type and its shape for one stream."""

    file: RecordFile
    _key: str

    def __init__(self, kind: type[Fields], sizes: Mapping[str, int], *, derived: bool = False) -> None:
        """`sizes` gives the named lengths. A `derived` record follows from the history, and a rebuild renews it."""
        self.kind, self.derived = kind, derived
        fields: list[tuple[str, Any, tuple[int, ...]]] = []
        for name, hint in _hints(kind).items():
            item, *shape = hint.__metadata__
            fields.append((name, item, tuple(sizes[size] if isinstance(size, str) else size for size in shape)))
        self.dtype = np.dtype(fields)
        self._fields = fields

    def within(self, stored: np.ndarray) -> Fields:
        """Views of this record's fields in what was read from its file."""
        own = stored[self._key]
        return self.kind(*(own[name] for name, _, _ in self._fields))

    def zeros(self, streams: int) -> Fields:
        return self.kind(*(np.zeros((streams, *shape), item) for _, item, shape in self._fields))


def store_together(name: str, *records: Record) -> RecordFile:
    """One file for records that change at the same times, so that they cost one write."""
    file = RecordFile(name, np.dtype([(f"record{index}", record.dtype) for index, record in enumerate(records)]))
    for record, key in zip(records, file.fields, strict=True):
        record.file, record._key = file, key
    return file

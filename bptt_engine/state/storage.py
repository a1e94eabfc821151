"""A learner's durable state is a set of named byte files, written a range at a time.

The engine decides what the bytes mean. A store only has to apply `Changes` atomically and read ranges back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import numpy as np

RECORD_FILE_BYTES = 512 * 1024
WRITE_OVERHEAD_BYTES = 128
"""What a store's journal takes for a write, beside its data."""

Range = tuple[str, int, int | None]
"""File, offset and length; a length of None reads to the end."""
Write = tuple[str, int, bytes]
"""File, offset and data. A write past the end fills the gap with zeros."""


class Storage(Protocol):
    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """Read all ranges as of one moment. What lies past a file's end, or in no file, is left off."""


@dataclass
class Changes:
    """One atomic change: first the deletes, then the writes in order."""

    deletes: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)

    def replace(self, name: str, data: bytes) -> None:
        self.deletes.append(name)
        self.writes.append((name, 0, data))

    def update(self, name: str, stored: bytes, data: bytes) -> None:
        """Replace a file that holds `stored`. If its length stays, only the spans that differ are written."""
        if len(data) != len(stored):
            self.replace(name, data)
            return
        differing = np.flatnonzero(np.frombuffer(stored, np.uint8) != np.frombuffer(data, np.uint8))
        spans = np.split(differing, np.flatnonzero(np.diff(differing) > WRITE_OVERHEAD_BYTES) + 1)
        self.writes += [(name, int(span[0]), data[span[0] : span[-1] + 1]) for span in spans if len(span)]


class MemoryStorage:
    """The files of a learner that runs in-process."""

    def __init__(self, files: dict[str, bytearray] | None = None) -> None:
        self.files = files or {}

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        return [
            bytes(memoryview(self.files.get(name, b""))[offset : None if length is None else offset + length])
            for name, offset, length in ranges
        ]

    def apply(self, changes: Changes) -> None:
        for name in changes.deletes:
            self.files.pop(name, None)
        for name, offset, data in changes.writes:
            file = self.files.setdefault(name, bytearray())
            file.extend(bytes(max(0, offset - len(file))))
            file[offset : offset + len(data)] = data


class RecordFile:
    """An endless array of fixed-size records, all zero until written, spread over numbered files.

    Neighbouring records travel together, so thousands of streams cost a few large reads or writes.
    """

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.dtype = name, dtype
        self.fields = dtype.names or ()
        self.per_file = max(1, RECORD_FILE_BYTES // max(1, dtype.itemsize))

    def ranges(self, indices: np.ndarray) -> list[Range]:
        """What to read for these distinct records; `decode` takes the answers."""
        return [
            (name, offset, (stop - first) * self.dtype.itemsize) for name, offset, first, stop in self._runs(indices)
        ]

    def decode(self, indices: np.ndarray, parts: Sequence[bytes]) -> np.ndarray:
        if not self.dtype.itemsize:
            return np.zeros(len(indices), self.dtype)
        sizes = [(stop - first) * self.dtype.itemsize for _, _, first, stop in self._runs(indices)]
        data = b"".join(part.ljust(size, b"\0") for part, size in zip(parts, sizes, strict=True))
        return np.frombuffer(data, self.dtype).take(np.argsort(np.argsort(indices)))

    def read(self, storage: Storage, indices: np.ndarray) -> np.ndarray:
        return self.decode(indices, storage.read(self.ranges(indices)))

    def writes(self, indices: np.ndarray, records: np.ndarray) -> list[Write]:
        ordered = records if np.all(indices[1:] > indices[:-1]) else records.take(np.argsort(indices))
        return [(name, offset, ordered[first:stop].tobytes()) for name, offset, first, stop in self._runs(indices)]

    def _runs(self, indices: np.ndarray) -> list[tuple[str, int, int, int]]:
        """File, byte offset, and bounds within the sorted indices, of each run of neighbours."""
        if not self.dtype.itemsize:  # As for a part that a model does not have.
            return []
        files, places = np.divmod(np.sort(indices), self.per_file)
        begins = np.ones(len(indices), bool)
        begins[1:] = (files[1:] != files[:-1]) | (places[1:] != places[:-1] + 1)
        edges = np.flatnonzero(begins)
        return [
            (f"{self.name}/{file}", place * self.dtype.itemsize, first, stop)
            for file, place, (first, stop) in zip(
                files[edges].tolist(), places[edges].tolist(), pairwise([*edges.tolist(), len(indices)]), strict=True
            )
        ]

"""A draft's copy of its streams' ledgers. Each is read at most once, and neighbours are written back together."""

import numpy as np

from bptt_engine.state.storage import Changes, RecordFile
from workers.store.connection import Commands
from workers.store.files import Files
from workers.store.roster import NO_SLOT


class Ledgers:
    def __init__(self, files: Files, file: RecordFile) -> None:
        self._files, self._file = files, file
        self._records = np.zeros(0, file.dtype)
        self._known = np.zeros(0, bool)
        self._changed_slots: list[np.ndarray] = []

    @property
    def cached_bytes(self) -> int:
        return self._records.nbytes

    def read(self, slots: np.ndarray) -> np.ndarray:
        """A copy, with an empty ledger for `NO_SLOT`."""
        ledgers = np.zeros(len(slots), self._file.dtype)
        existing = np.flatnonzero(slots != NO_SLOT)
        slots = slots[existing]
        self._make_room(slots)
        if len(unknown := slots[~self._known[slots]]):
            self._records.put(unknown, self._file.read(self._files, unknown))
            self._known[unknown] = True
        ledgers.put(existing, self._records.take(slots))
        return ledgers

    def write(self, slots: np.ndarray, ledgers: np.ndarray) -> None:
        self._make_room(slots)
        self._records.put(slots, ledgers)
        self._known[slots] = True
        self._changed_slots.append(slots)

    def clear(self, slots: np.ndarray) -> None:
        self.write(slots, np.zeros(len(slots), self._file.dtype))

    def flush(self, commands: Commands) -> None:
        if self._changed_slots:
            slots = np.unique(np.concatenate(self._changed_slots))
            writes = self._file.writes(slots, self._records.take(slots))
            commands.change_files(self._files.keys, Changes(writes=writes))
            self._changed_slots = []

    def _make_room(self, slots: np.ndarray) -> None:
        held, needed = len(self._known), int(slots.max(initial=-1)) + 1
        if needed > held:
            size = needed + needed // 4
            records, known = np.zeros(size, self._file.dtype), np.zeros(size, bool)
            # NumPy copies records field by field, many times slower than it copies their bytes.
            records.view(np.uint8)[: self._records.nbytes] = self._records.view(np.uint8)
            known[:held] = self._known
            self._records, self._known = records, known

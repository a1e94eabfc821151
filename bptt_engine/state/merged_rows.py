"""How many rows each kept step is the mean of, so that a late row gets its due weight."""

import numpy as np

from bptt_engine.state.layout import MERGED_ROWS, Layout, merged_rows_file
from bptt_engine.state.storage import Changes, Storage


class MergedRows:
    """Steps are known by their indexes on the grid, which stay as they are when a stream is renumbered."""

    def __init__(self, layout: Layout, storage: Storage) -> None:
        self._storage, self._size, self._columns = storage, layout.kept_steps, layout.averaged
        self._written: dict[str, list[tuple[int, bytes]]] = {}
        """By file, the offsets and counts that are still to be exported, oldest first."""
        self._deleted: dict[str, None] = {}

    def write(self, slot: int, indexes: np.ndarray, counts: np.ndarray) -> None:
        """`indexes` ascend, and any between them had no row. counts: (indexes, columns)"""
        first = max(int(indexes[0]), int(indexes[-1]) + 1 - self._size)
        dense, kept = np.zeros((indexes[-1] + 1 - first, counts.shape[1]), MERGED_ROWS), indexes >= first
        dense[indexes[kept] - first] = counts[kept]
        place = first % self._size
        for column in self._columns:
            self._put(slot, column, place, dense[: self._size - place, column])
            self._put(slot, column, 0, dense[self._size - place :, column])

    def add_one(self, slot: int, column: int, index: int, had_value: bool) -> int:
        """Count one more row of a step, and return how many it has. One whose count is unknown had one."""
        place = index % self._size
        count = max(1, self._read(slot, column, place)) + 1 if had_value else 1
        self._put(slot, column, place, np.array([count], MERGED_ROWS))
        return count

    def _put(self, slot: int, column: int, place: int, counts: np.ndarray) -> None:
        if len(counts):
            runs = self._written.setdefault(merged_rows_file(slot, self._columns[column]), [])
            runs.append((place * MERGED_ROWS.itemsize, counts.tobytes()))

    def _read(self, slot: int, column: int, place: int) -> int:
        name, size = merged_rows_file(slot, self._columns[column]), MERGED_ROWS.itemsize
        for offset, data in reversed(self._written.get(name, [])):
            if 0 <= (start := place * size - offset) < len(data):
                return int.from_bytes(data[start : start + size], "little")
        stored = b"" if name in self._deleted else self._storage.read([(name, place * size, size)])[0]
        return int.from_bytes(stored, "little")

    def forget(self, slots: np.ndarray) -> None:
        for name in [merged_rows_file(slot, column) for column in self._columns.values() for slot in slots.tolist()]:
            self._written.pop(name, None)
            self._deleted[name] = None

    def export(self, changes: Changes) -> None:
        changes.deletes += self._deleted
        changes.writes += [(name, *run) for name, runs in self._written.items() for run in runs]
        self._written, self._deleted = {}, {}

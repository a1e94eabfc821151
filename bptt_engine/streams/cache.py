"""The streams in memory: a bounded cache of their records and recent values, one row each."""

import numpy as np

from bptt_engine.state.layout import Layout
from bptt_engine.state.storage import Changes, RecordFile, Storage
from bptt_engine.streams.history import HistoryWriter

FREE = -1


class StreamCache:
    """Each field of each record file is one array, `cache[name]`, with a row per cached stream."""

    def __init__(
        self, layout: Layout, private: tuple[RecordFile, RecordFile, RecordFile], storage: Storage, budget_bytes: int
    ) -> None:
        self.layout, self.storage = layout, storage
        self._serving, self._training, self._periodic = private
        self.history = HistoryWriter(layout)
        self._files = {file.name: file for file in (layout.head, layout.held, layout.quality, *private)}
        self._arrays = {
            name: np.zeros(0, file.dtype)[name].copy() for file in self._files.values() for name in file.fields
        }
        self._arrays["ring"] = np.zeros((0, layout.width, layout.ring_steps))
        self._arrays["slot"] = np.zeros(0, np.int64)
        self._arrays["last_used"] = np.zeros(0, np.int64)
        self._arrays["stored"] = np.zeros((0, 2), np.int64)  # The steps that have pages in storage: first and stop.
        self._arrays |= {name: np.zeros(0, bool) for name in self._files}  # Whether that record needs writing.
        self._row_of_slot = np.zeros(0, np.int64)
        self._row_bytes = sum(array.itemsize * int(np.prod(array.shape[1:])) for array in self._arrays.values())
        self._most_rows = max(1, budget_bytes // self._row_bytes)
        self._used_rows = self._calls = 0

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def by_lane(self, name: str) -> np.ndarray:
        """A field of shape (rows, lanes, ...) with the first two axes as one."""
        array = self._arrays[name]
        return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])

    def touch(self, file: RecordFile, rows: np.ndarray) -> None:
        """Mark these streams' records as changed."""
        self._arrays[file.name][rows] = True

    def touch_serving(self, rows: np.ndarray) -> None:
        self.touch(self.layout.head, rows)
        self.touch(self._serving, rows)

    def touch_training(self, rows: np.ndarray) -> None:
        self.touch(self._training, rows)

    def touch_periodic(self, rows: np.ndarray) -> None:
        self.touch(self.layout.quality, rows)
        self.touch(self._periodic, rows)

    @property
    def nbytes(self) -> int:
        return self._used_rows * self._row_bytes

    @property
    def over_budget(self) -> bool:
        return self._used_rows > self._most_rows

    @property
    def unexported_bytes(self) -> int:
        records = sum(np.count_nonzero(self[name]) * file.dtype.itemsize for name, file in self._files.items())
        return int(records) + self.history.nbytes

    def rows(self, slots: np.ndarray) -> np.ndarray:
        """The rows of these streams, loading those that are not in memory."""
        if (short := int(slots.max(initial=-1)) + 1 - len(self._row_of_slot)) > 0:
            self._row_of_slot = np.append(self._row_of_slot, np.full(short + len(self._row_of_slot), FREE))
        absent = slots[self._row_of_slot[slots] == FREE]
        if len(absent):
            self._load(absent, self._claim(len(absent)))
        rows = self._row_of_slot[slots]
        self._calls += 1
        self["last_used"][rows] = self._calls
        return rows

    def _claim(self, count: int) -> np.ndarray:
        size, needed = len(self["slot"]), self._used_rows + count
        if needed > size:
            grown = max(needed, min(2 * size, self._most_rows + self._most_rows // 8))
            for name, array in self._arrays.items():
                self._arrays[name] = np.zeros((grown, *array.shape[1:]), array.dtype)
                self._arrays[name][:size] = array
            self["slot"][size:] = FREE
        self._used_rows = needed
        return np.flatnonzero(self["slot"] == FREE)[:count]

    def _load(self, slots: np.ndarray, rows: np.ndarray) -> None:
        layout = self.layout
        for file in self._files.values():
            records = file.read(self.storage, slots)
            for name in file.fields:
                self[name][rows] = records[name]
        self["slot"][rows], self._row_of_slot[slots] = slots, rows
        self["stored"][rows] = np.stack([self["kept_from"][rows], self["steps"][rows]], axis=1)

        rows = rows[self["steps"][rows] > self["sequence_start"][rows]]
        stops = self["steps"][rows]
        firsts = np.maximum(self["sequence_start"][rows], stops - layout.ring_steps)
        for batch in np.array_split(np.arange(len(rows)), -(-len(rows) // 64) or 1):
            spans = list(zip(rows[batch].tolist(), firsts[batch].tolist(), stops[batch].tolist(), strict=True))
            wanted = [layout.history_ranges(self["slot"][row], first, stop) for row, first, stop in spans]
            parts = iter(self.storage.read([part for ranges in wanted for part in ranges]) if spans else ())
            for (row, first, stop), ranges in zip(spans, wanted, strict=True):
                values = layout.decode_history(ranges, [next(parts) for _ in ranges])["actual"]
                self["ring"][row][:, np.arange(first, stop) % layout.ring_steps] = values.T

    def reset_states(self, rows: np.ndarray) -> None:
        """Zero the networks' hidden states, for a new sequence."""
        for name, array in self._arrays.items():
            if name.endswith((".state", ".sensitivity")):
                array[rows] = 0
        self.touch_training(rows)

    def clear(self, rows: np.ndarray) -> None:
        """Make these streams as if they had never been."""
        self.history.forget(self["slot"][rows], self["stored"][rows])
        self["stored"][rows] = 0
        for file in self._files.values():
            for name in file.fields:
                self[name][rows] = 0
            self.touch(file, rows)

    def export(self, changes: Changes) -> None:
        """Add what changed, and then let go of the streams least recently used."""
        rows = np.flatnonzero(self[self.layout.head.name])
        self["kept_from"][rows] = np.maximum(self["kept_from"][rows], self["steps"][rows] - self.layout.kept_steps)
        kept = np.stack([self["kept_from"][rows], self["steps"][rows]], axis=1)
        self.history.export(changes, self["slot"][rows], self["stored"][rows], kept)
        self["stored"][rows] = kept

        for file in self._files.values():
            rows = np.flatnonzero(self[file.name])
            if len(rows):
                rows = rows[np.argsort(self["slot"][rows])]
                records = np.empty(len(rows), file.dtype)
                for name in file.fields:
                    records[name] = self[name].take(rows, axis=0)
                changes.writes += file.writes(self["slot"][rows], records)
            self[file.name][rows] = False

        if self.over_budget:
            used = np.flatnonzero(self["slot"] != FREE)
            # An eighth more than needed, or a full cache would force a commit for every newcomer.
            self._used_rows = self._most_rows - self._most_rows // 8
            evicted = used[np.argsort(self["last_used"][used], kind="stable")[: len(used) - self._used_rows]]
            self._row_of_slot[self["slot"][evicted]] = FREE
            self["slot"][evicted] = FREE

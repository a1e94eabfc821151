"""The recent days and weeks of fine-grained streams."""

import numpy as np

from bptt_engine.intervals import DAY, MICROSECONDS, MINUTE
from bptt_engine.state.storage import Changes, Storage
from bptt_engine.state.watching import CELL, rhythm_file

CELL_TIME = 15 * MINUTE
CELLS_A_DAY = DAY // CELL_TIME
RING_CELLS = 17 * CELLS_A_DAY
"""Two weeks, and the days before them."""
COARSEST_INTERVAL = 5 * MINUTE
"""Monitoring data comes at this one or finer. Fleets of slower meters would pay much room for little."""
FIRST_STEP = 256
"""A short stream needs no week, which would take more room than all its steps."""
NO_PLACE = -1
SPARE_SHARE = 0.25
"""The array of all rings grows by at least this share."""


def has_rhythm(clocks: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Which of these streams have one, once they have so many steps."""
    return (clocks["unit"] == MICROSECONDS) & (clocks["size"] <= COARSEST_INTERVAL) & (steps > FIRST_STEP)


class Rhythms:
    """Those in memory. Cells are placed by their times, so running a stream again, or renumbering it, spoils none."""

    def __init__(self, lanes: int, storage: Storage) -> None:
        self._storage = storage
        self.cells = np.zeros((0, RING_CELLS, lanes), CELL)
        self.changed = np.zeros((0, RING_CELLS), bool)
        self.stream_bytes = RING_CELLS * (lanes * CELL.itemsize + 1)
        self._places: dict[int, int] = {}
        self._free: list[int] = []
        self._unstored: set[int] = set()
        self._deleted: dict[str, None] = {}

    @property
    def nbytes(self) -> int:
        return len(self._places) * self.stream_bytes

    def fetch(self, slots: np.ndarray) -> np.ndarray:
        """These streams' places in `cells`, which last until they are released."""
        if absent := [slot for slot in slots.tolist() if slot not in self._places]:
            self._make_room(len(absent))
            names = list(map(rhythm_file, absent))
            stored = self._storage.read([(name, 0, None) for name in names])
            for slot, name, data in zip(absent, names, stored, strict=True):
                place = self._places[slot] = self._free.pop()
                is_stored = data and name not in self._deleted
                self.cells[place].view(np.uint8).ravel()[:] = np.frombuffer(data, np.uint8) if is_stored else 0
                if not is_stored:
                    self._unstored.add(slot)
        return np.array([self._places[slot] for slot in slots.tolist()], np.int64)

    def _make_room(self, count: int) -> None:
        if (short := count - len(self._free)) <= 0:
            return
        old = len(self.cells)
        size = old + max(short, int(SPARE_SHARE * old))
        cells, changed = np.zeros((size, *self.cells.shape[1:]), CELL), np.zeros((size, RING_CELLS), bool)
        cells[:old], changed[:old] = self.cells, self.changed
        self.cells, self.changed = cells, changed
        self._free += range(old, size)

    def release(self, slots: np.ndarray) -> None:
        """What was not exported is lost."""
        for slot in self._places.keys() & slots.tolist():
            place = self._places.pop(slot)
            self._free.append(place)
            self.changed[place] = False
            self._unstored.discard(slot)

    def forget(self, slots: np.ndarray) -> None:
        self.release(slots)
        self._deleted |= dict.fromkeys(map(rhythm_file, slots.tolist()))

    def export(self, changes: Changes, slots: np.ndarray) -> None:
        """`slots` are the streams that may have changed. A file is first written whole, as a page of history is."""
        changes.deletes += self._deleted
        self._deleted = {}
        held = [(slot, self._places[slot]) for slot in slots.tolist() if slot in self._places] if self._places else []
        for at in np.flatnonzero(self.changed[[place for _, place in held]].any(axis=1)).tolist():
            slot, place = held[at]
            changed = np.flatnonzero(self.changed[place])
            first, last = (0, RING_CELLS - 1) if slot in self._unstored else changed[[0, -1]].tolist()
            cells = self.cells[place, first : last + 1]
            changes.writes.append((rhythm_file(slot), first * cells[0].nbytes, cells.tobytes()))
            self.changed[place] = False
            self._unstored.discard(slot)

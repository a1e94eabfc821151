"""Past windows, kept to be learned again. The budget is the model's, however many streams share it."""

import numpy as np

from bptt_engine.events import spans, starts
from bptt_engine.state.storage import Changes, RecordFile, Storage
from bptt_engine.towers.base import Windows

POOL_BYTES = 32 * 2**20


class _Ring:
    """The newest records of an endless sequence, mirrored in a record file."""

    def __init__(self, file: RecordFile, capacity: int, storage: Storage, count: int) -> None:
        self.file, self.capacity = file, capacity
        self.count = self.exported = count
        self.records = file.read(storage, np.arange(min(count, capacity))) if count else np.zeros(0, file.dtype)

    def append(self, records: np.ndarray) -> None:
        needed = min(self.count + len(records), self.capacity)
        if needed > len(self.records):
            grown = np.zeros(min(2 * needed, self.capacity), self.file.dtype)
            grown.view(np.uint8)[: self.records.nbytes] = self.records.view(np.uint8)  # Bytes copy faster.
            self.records = grown
        self.records[(self.count + np.arange(len(records))) % self.capacity] = records
        self.count += len(records)

    def export(self, changes: Changes) -> None:
        if self.count > self.exported:
            places = np.arange(max(self.exported, self.count - self.capacity), self.count) % self.capacity
            changes.writes += self.file.writes(places, self.records.take(places))
        self.exported = self.count


class ReplayPool:
    """Windows of any length: their rows lie end to end in one ring, and their starting points in another."""

    longest_held: int
    """Steps of the longest window that was ever added."""

    def __init__(
        self, name: str, storage: Storage, *, width: int, margin: int, state_size: int, usual_steps: int, longest: int
    ) -> None:
        self.margin, self._counts_file = margin, f"replay/{name}/counts"
        row = np.dtype([("values", "f8", (width,))])
        window = np.dtype([("first_row", "i8"), ("length", "i8"), ("skip", "i8"), ("state", "f2", (state_size,))])
        usual_rows = usual_steps + margin
        capacity = max(16, POOL_BYTES // (window.itemsize + usual_rows * row.itemsize))
        (stored,) = storage.read([(self._counts_file, 0, None)])
        rows, windows, self.oldest, self.longest_held = np.frombuffer(stored.ljust(32, b"\0"), np.int64).tolist()
        self.rows = _Ring(
            RecordFile(f"replay/{name}/rows", row), max(capacity * usual_rows, longest + margin), storage, rows
        )
        self.windows = _Ring(RecordFile(f"replay/{name}/windows", window), capacity, storage, windows)

    def __len__(self) -> int:
        return self.windows.count - self.oldest

    @property
    def nbytes(self) -> int:
        return self.rows.records.nbytes + self.windows.records.nbytes

    @property
    def unexported_bytes(self) -> int:
        return sum((ring.count - ring.exported) * ring.file.dtype.itemsize for ring in (self.rows, self.windows))

    def add(self, windows: Windows) -> None:
        sizes = windows.lengths + self.margin
        entries = np.empty(len(windows), self.windows.file.dtype)
        entries["first_row"], entries["length"] = self.rows.count + starts(sizes), windows.lengths
        entries["skip"], entries["state"] = windows.skips, np.clip(windows.state, -6e4, 6e4)
        lanes, steps, width = windows.rows.shape
        rows = windows.rows.reshape(-1, width).take(spans(np.arange(lanes) * steps, sizes), axis=0)
        self.rows.append(rows.view(self.rows.file.dtype)[:, 0])
        self.windows.append(entries)
        self.longest_held = max(self.longest_held, int(windows.lengths.max()))

        self.oldest = max(self.oldest, self.windows.count - self.windows.capacity)
        first_rows = self.windows.records["first_row"]
        while len(self) and first_rows[self.oldest % self.windows.capacity] < self.rows.count - self.rows.capacity:
            self.oldest += 1

    def sample(self, count: int, random: np.random.Generator) -> Windows:
        chosen = self.windows.records.take(
            random.integers(self.oldest, self.windows.count, count) % self.windows.capacity
        )
        lengths = chosen["length"].copy()
        # A shorter window is padded with its own last row, which lies past its length and so counts for nothing.
        steps = np.minimum(np.arange(lengths.max() + self.margin), lengths[:, None] + self.margin - 1)
        rows = self.rows.records["values"].take((chosen["first_row"][:, None] + steps) % self.rows.capacity, axis=0)
        return Windows(rows, lengths, chosen["skip"].copy(), chosen["state"].astype(np.float32))

    def export(self, changes: Changes) -> None:
        if self.windows.count > self.windows.exported:
            counts = np.array([self.rows.count, self.windows.count, self.oldest, self.longest_held], np.int64)
            changes.writes.append((self._counts_file, 0, counts.tobytes()))
        self.rows.export(changes)
        self.windows.export(changes)

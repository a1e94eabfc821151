"""Past windows, kept to be learned again. The budget is the model's, however many streams share it."""

from typing import NamedTuple

import numpy as np

from bptt_engine.events import spans, starts
from bptt_engine.models.task import Excerpts
from bptt_engine.sizes import POOL_BYTES
from bptt_engine.state.layout import NO_ORIGINS, UNKNOWN_SLOT, ReplayFiles
from bptt_engine.state.storage import Changes, RecordFile, Storage

LEAST_WINDOWS = 16
LARGEST_STATE = 6e4
"""States are kept in float16."""


class PoolShape(NamedTuple):
    width: int
    margin: int
    state_size: int
    usual_steps: int
    longest_steps: int
    item: np.dtype = np.dtype("f8")
    origins: np.dtype = NO_ORIGINS


class Owners(NamedTuple):
    """Whose each lane's window is."""

    slots: np.ndarray
    stops: np.ndarray
    """The step before which it ends."""


class _Ring:
    """The newest records of an endless sequence, mirrored in a record file."""

    def __init__(self, file: RecordFile, capacity: int, storage: Storage, count: int) -> None:
        self.file, self.capacity = file, capacity
        self.count = self._exported = count
        self.records = file.read(storage, np.arange(min(count, capacity))) if count else np.zeros(0, file.dtype)
        self._erased: list[np.ndarray] = []

    @property
    def unexported_bytes(self) -> int:
        return (self.count - self._exported + sum(map(len, self._erased))) * self.file.dtype.itemsize

    def append(self, records: np.ndarray) -> None:
        needed = min(self.count + len(records), self.capacity)
        if needed > len(self.records):
            grown = np.zeros(min(2 * needed, self.capacity), self.file.dtype)
            grown.view(np.uint8)[: self.records.nbytes] = self.records.view(np.uint8)  # Bytes copy faster.
            self.records = grown
        self.records[(self.count + np.arange(len(records))) % self.capacity] = records
        self.count += len(records)

    def erase(self, numbers: np.ndarray) -> None:
        """Zero those of these records that are still held."""
        places = numbers[numbers >= self.count - self.capacity] % self.capacity
        self.records[places] = 0
        self._erased.append(places)

    def export(self, changes: Changes) -> None:
        places = np.arange(max(self._exported, self.count - self.capacity), self.count) % self.capacity
        if self._erased:
            places = np.unique(np.concatenate([places, *self._erased]))
        if len(places):
            changes.writes += self.file.writes(places, self.records.take(places))
        self._exported, self._erased = self.count, []


class ReplayPool:
    """Windows of any length. Each knows its stream, so that what is deleted or corrected is not learned again."""

    longest_held: int
    """Steps of the longest window that was ever added."""

    def __init__(self, network: str, storage: Storage, shape: PoolShape) -> None:
        self._files = ReplayFiles(network, shape.width, shape.state_size, shape.item, shape.origins)
        self._margin = shape.margin
        usual_steps = shape.usual_steps + shape.margin
        window_bytes = self._files.window_bytes + usual_steps * self._files.steps.dtype.itemsize
        capacity = max(LEAST_WINDOWS, POOL_BYTES // window_bytes)
        (stored,) = storage.read([(self._files.counts, 0, None)])
        steps, windows, self._oldest, self.longest_held = np.frombuffer(stored or bytes(32), np.int64).tolist()
        most_steps = max(capacity * usual_steps, shape.longest_steps + shape.margin)
        self._steps = _Ring(self._files.steps, most_steps, storage, steps)
        self._windows = _Ring(self._files.windows, capacity, storage, windows)
        self._live = self._held()
        """The numbers of the windows that can be replayed, ascending."""

    def __len__(self) -> int:
        return len(self._live)

    @property
    def nbytes(self) -> int:
        return self._steps.records.nbytes + self._windows.records.nbytes

    @property
    def unexported_bytes(self) -> int:
        return self._steps.unexported_bytes + self._windows.unexported_bytes

    def _field(self, name: str, numbers: np.ndarray) -> np.ndarray:
        return self._windows.records[name].take(numbers % self._windows.capacity)

    def _held(self) -> np.ndarray:
        numbers = np.arange(self._oldest, self._windows.count)
        return numbers[self._field("length", numbers) > 0]

    def add(self, excerpts: Excerpts, states: np.ndarray, owners: Owners) -> None:
        (lanes, steps, width), sizes = excerpts.features.shape, excerpts.lengths + self._margin
        windows = np.empty(lanes, self._windows.file.dtype)
        windows["first"] = self._steps.count + starts(sizes)
        windows["length"] = excerpts.lengths
        windows["skip"] = excerpts.skips
        windows["origins"] = excerpts.origins
        windows["state"] = np.clip(states, -LARGEST_STATE, LARGEST_STATE)
        windows["slot"], windows["stop"] = owners
        features = excerpts.features.reshape(-1, width).take(spans(np.arange(lanes) * steps, sizes), axis=0)
        live = np.append(self._live, self._windows.count + np.arange(lanes))
        self._steps.append(features.view(self._steps.file.dtype)[:, 0])
        self._windows.append(windows)
        self.longest_held = max(self.longest_held, int(excerpts.lengths.max()))

        # A window lasts while both rings hold it.
        live = live[np.searchsorted(live, self._windows.count - self._windows.capacity) :]
        firsts, whole = self._windows.records["first"], 0
        while whole < len(live) and firsts[live[whole] % len(firsts)] < self._steps.count - self._steps.capacity:
            whole += 1
        self._live = live[whole:]
        self._oldest = int(self._live[0]) if len(self._live) else self._windows.count

    def sample(self, count: int, random: np.random.Generator) -> tuple[Excerpts, np.ndarray]:
        """Windows drawn at random, and the states that they began from."""
        numbers = self._live[random.integers(len(self._live), size=count)]
        chosen = self._windows.records.take(numbers % self._windows.capacity)
        lengths = chosen["length"].copy()
        # A shorter window is padded with its own last step, which lies past its length and so counts for nothing.
        steps = np.minimum(np.arange(lengths.max() + self._margin), lengths[:, None] + self._margin - 1)
        places = (chosen["first"][:, None] + steps) % self._steps.capacity
        features = self._steps.records["features"].take(places, axis=0)
        excerpts = Excerpts(features, lengths, chosen["skip"].copy(), chosen["origins"])
        return excerpts, chosen["state"].astype(np.float32)

    def forget(self, slots: np.ndarray, after: np.ndarray) -> None:
        """Erase these streams' windows that end past these steps, and any that may be theirs."""
        owners, order = self._field("slot", self._live), np.argsort(slots)
        places = order[np.searchsorted(slots, owners, sorter=order).clip(max=len(slots) - 1)]
        theirs = (slots[places] == owners) & (self._field("stop", self._live) > after[places])
        self._erase(theirs | (owners == UNKNOWN_SLOT))

    def clear(self) -> None:
        self._erase(np.ones(len(self._live), bool))

    def _erase(self, doomed: np.ndarray) -> None:
        firsts, sizes = self._field("first", self._live), self._field("length", self._live) + self._margin
        self._steps.erase(spans(firsts[doomed], sizes[doomed]))
        # Steps that outlast their window have no owner any more, so they may be these streams' too.
        orphans = np.arange(max(0, self._steps.count - self._steps.capacity), firsts.min(initial=self._steps.count))
        stored = self._steps.records["features"].take(orphans % self._steps.capacity, axis=0)
        self._steps.erase(orphans[stored.any(axis=1)])
        self._windows.erase(self._live[doomed])
        self._live = self._live[~doomed]

    def export(self, changes: Changes) -> None:
        if self._windows.unexported_bytes:
            counts = np.array([self._steps.count, self._windows.count, self._oldest, self.longest_held], np.int64)
            changes.writes.append((self._files.counts, 0, counts.tobytes()))
        self._steps.export(changes)
        self._windows.export(changes)

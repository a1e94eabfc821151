"""The streams in memory: a bounded cache of their records and recent values.

A *slot* is a stream's lasting number in its model. `streams` are places in this cache, which last until an export.
"""

from typing import Generic, NamedTuple, Self

import numpy as np

from bptt_engine.events import spans
from bptt_engine.state.history import History, unmuted_values
from bptt_engine.state.layout import CoreSizes, EngineRecords, HiddenState, Layout, NetworkRecords, Sensitivity, Tail
from bptt_engine.state.merged_rows import MergedRows
from bptt_engine.state.mutes import Mutes
from bptt_engine.state.pages import Runs
from bptt_engine.state.records import Fields, Record
from bptt_engine.state.rhythms import Rhythms
from bptt_engine.state.storage import Changes, MemoryStorage, RecordFile, Storage

FREE = -1
LOADED_BYTES_AT_ONCE = 8 * 2**20
"""The most recent values that are read from storage together."""
SPARE_SHARE = 8
"""One part in so many of the budget is kept for the streams of the next call. An eviction frees as much again, or a
full cache would force a commit for every newcomer."""
LEAST_SPARE_BYTES = 2**20


class _CachedFile:
    """The records of one file, and which streams' have changed."""

    def __init__(self, file: RecordFile) -> None:
        self.file = file
        self.records: list[Cached] = []
        self.changed = np.zeros(0, bool)

    def load(self, storage: Storage, slots: np.ndarray, streams: np.ndarray) -> None:
        stored = self.file.read(storage, slots)
        for cached in self.records:
            for array, loaded in zip(cached.unmarked, cached.record.within(stored), strict=True):
                array[streams] = loaded

    def export(self, changes: Changes, slots: np.ndarray) -> None:
        if not len(streams := np.flatnonzero(self.changed)):
            return
        streams = streams[np.argsort(slots[streams])]
        stored = np.zeros(len(streams), self.file.dtype)  # Some types have padding.
        for cached in self.records:
            for array, outgoing in zip(cached.view, cached.record.within(stored), strict=True):
                outgoing[...] = array.take(streams, axis=0)
        changes.writes += self.file.writes(slots[streams], stored)
        self.changed[streams] = False


class Cached(Generic[Fields]):
    """One record of every cached stream."""

    view: Fields
    """Read-only."""
    unmarked: Fields
    """For a kernel that finds out which streams it edits. Call `edit` with those afterwards."""

    def __init__(self, record: Record[Fields], file: _CachedFile) -> None:
        self.record, self._file = record, file
        self._hold(record.zeros(0))

    def edit(self, streams: np.ndarray) -> Fields:
        """The arrays, to be changed for these streams, which the next export will store."""
        self._file.changed[streams] = True
        return self.unmarked

    def reset(self, streams: np.ndarray) -> None:
        for array in self.edit(streams):
            array[streams] = 0

    def copy(self, streams: np.ndarray, source: Self, source_streams: np.ndarray) -> None:
        for array, theirs in zip(self.edit(streams), source.view, strict=True):
            array[streams] = theirs[source_streams]

    def grow(self, size: int) -> None:
        self._hold(self.record.kind(*(_grown(array, size) for array in self.view)))

    def _hold(self, arrays: Fields) -> None:
        self.unmarked = arrays
        self.view = self.record.kind(*(array.view() for array in arrays))
        for array in self.view:
            array.flags.writeable = False


class NetworkState(NamedTuple):
    serving: Cached[HiddenState]
    training: Cached[HiddenState]
    sensitivity: Cached[Sensitivity]


class StreamCache:
    ring: np.ndarray
    """(streams, width, ring_steps): the newest values of the open sequence, step `n` at `n % ring_steps`."""

    def __init__(self, layout: Layout, cores: dict[str, CoreSizes], storage: Storage, budget_bytes: int) -> None:
        self.layout, self._cores, self._storage = layout, cores, storage
        self.history = History(layout, storage)
        self.merged_rows = MergedRows(layout, storage)
        self.rhythms, self.mutes = Rhythms(layout.lanes, storage), Mutes()
        self._files: dict[str, _CachedFile] = {}
        self._records: list[Cached] = []
        private = EngineRecords(layout, cores)

        self.position = self._hold(layout.position)
        self._tails = self._hold(layout.tail)
        self.open_step = self._hold(layout.open_step)
        self.held_rows = self._hold(layout.held_rows)
        self.thresholds = self._hold(layout.thresholds)
        self.revisions = self._hold(private.revisions)
        self.learned = self._hold(private.learned)
        self.previous_window = self._hold(private.previous_window)
        self.hidden_norm = self._hold(layout.hidden_norm)
        self.detectors = self._hold(private.detectors)
        self.incidents = self._hold(private.incidents)
        self.open_cells = self._hold(private.open_cells)
        self.verdicts = self._hold(layout.verdicts)
        self.networks = {name: self._hold_state(private.networks[name]) for name in cores}

        self.serving_trackers = self._hold(layout.serving_trackers)
        self.training_trackers = self._hold(private.training_trackers)
        self.outlook = self._hold(layout.outlook)
        self.seasons = self._hold(layout.seasons)
        self.forecast_quality = self._hold(layout.forecast_quality)
        self.forecast_errors = self._hold(layout.forecast_errors)
        self.audits = self._hold(private.audits)

        self.choices = self._hold(layout.choices)
        self.newest_outcomes = self._hold(layout.newest_outcomes)
        self.next_gap = self._hold(layout.next_gap)
        self.event_errors = self._hold(layout.event_errors)
        self.last_known = self._hold(private.last_known)

        self.ring = np.zeros((0, layout.width, layout.ring_steps))
        self.slots = np.zeros(0, np.int64)
        self._last_used = np.zeros(0, np.int64)
        self._stored_steps = np.zeros((0, 2), np.int64)  # Those that have pages in storage: first and stop.
        self._stream_of_slot = np.zeros(0, np.int64)
        record_bytes = sum(cached.file.dtype.itemsize for cached in self._files.values())
        self._stream_bytes = record_bytes + self.ring.itemsize * layout.width * layout.ring_steps
        places = budget_bytes // self._stream_bytes
        self.streams_at_once = max(1, max(budget_bytes // SPARE_SHARE, LEAST_SPARE_BYTES) // self._stream_bytes)
        """The budget holds if no more are fetched at a time, and an export follows whenever it is `over_budget`."""
        self._most_streams = max(1, places - self.streams_at_once)
        self._held_streams = self._used_places = self._calls = 0

    def _hold(self, record: Record[Fields]) -> Cached[Fields]:
        file = self._files.setdefault(record.file.name, _CachedFile(record.file))
        cached = Cached(record, file)
        file.records.append(cached)
        self._records.append(cached)
        return cached

    def _hold_state(self, records: NetworkRecords) -> NetworkState:
        return NetworkState(self._hold(records.serving), self._hold(records.training), self._hold(records.sensitivity))

    @property
    def nbytes(self) -> int:
        """A place that was once used keeps its memory."""
        return self._used_places * self._stream_bytes + self.rhythms.nbytes

    @property
    def over_budget(self) -> bool:
        return self._load > self._most_streams

    @property
    def _load(self) -> int:
        """The streams in memory, and as many more as their rhythms are worth."""
        return self._held_streams + self.rhythms.nbytes // self._stream_bytes

    @property
    def unexported_bytes(self) -> int:
        records = sum(np.count_nonzero(cached.changed) * cached.file.dtype.itemsize for cached in self._files.values())
        return int(records) + self.history.unexported_bytes

    def fetch(self, slots: np.ndarray, *, to_clear: bool = False) -> np.ndarray:
        """The places of these streams, loading those that are not in memory. `to_clear` spares reading their values."""
        if len(absent := slots[self._find(slots) == FREE]):
            places = self._claim(len(absent))
            self._load_records(absent, places)
            if not to_clear:
                self.load_values(places)
        streams = self._stream_of_slot[slots]
        self._calls += 1
        self._last_used[streams] = self._calls
        return streams

    def clocks(self, slots: np.ndarray) -> np.ndarray:
        """Of any number of streams, since none is loaded."""
        streams, record = self._find(slots), self.position.record
        if (held := streams != FREE).all():
            return self.position.view.clock.take(streams)
        clocks = record.zeros(len(slots)).clock
        clocks[held] = self.position.view.clock.take(streams[held])
        for absent in np.array_split(np.flatnonzero(~held), -(-len(slots) // self.streams_at_once)):
            if len(absent):
                clocks[absent] = record.within(record.file.read(self._storage, slots[absent])).clock
        return clocks

    def _find(self, slots: np.ndarray) -> np.ndarray:
        if (short := int(slots.max(initial=-1)) + 1 - len(self._stream_of_slot)) > 0:
            self._stream_of_slot = np.append(self._stream_of_slot, np.full(short + len(self._stream_of_slot), FREE))
        return self._stream_of_slot[slots]

    def _claim(self, count: int) -> np.ndarray:
        size, needed = len(self.slots), self._held_streams + count
        if needed > size:
            # Growing holds the streams twice for a moment, so the last time is before half the budget is used.
            doubled, full = max(needed, 2 * size), max(needed, self._most_streams + self.streams_at_once)
            self._grow(doubled if 2 * doubled <= full else full)
            self.slots[size:] = FREE
        self._held_streams, self._used_places = needed, max(needed, self._used_places)
        return np.flatnonzero(self.slots == FREE)[:count]

    def _grow(self, size: int) -> None:
        for cached in self._records:
            cached.grow(size)
        for file in self._files.values():
            file.changed = _grown(file.changed, size)
        self.ring = _grown(self.ring, size)
        self.slots = _grown(self.slots, size)
        self._last_used = _grown(self._last_used, size)
        self._stored_steps = _grown(self._stored_steps, size)

    def _load_records(self, slots: np.ndarray, streams: np.ndarray) -> None:
        for file in self._files.values():
            file.load(self._storage, slots, streams)
        self.slots[streams] = slots
        self._stream_of_slot[slots] = streams
        position = self.position.view
        self._stored_steps[streams] = np.stack([position.kept_from[streams], position.steps[streams]], axis=1)

    def load_values(self, streams: np.ndarray) -> None:
        position = self.position.view
        in_sequence = streams[position.steps[streams] > position.sequence_start[streams]]
        at_once = max(1, LOADED_BYTES_AT_ONCE // (self.layout.ring_steps * self.layout.step.itemsize))
        for start in range(0, len(in_sequence), at_once):
            some = in_sequence[start : start + at_once]
            first = np.maximum(position.sequence_start[some], position.steps[some] - self.layout.ring_steps)
            counts = position.steps[some] - first
            values = unmuted_values(self.layout, self.history.read(self.slots[some], first, counts).steps)
            self.ring[np.repeat(some, counts), :, spans(first, counts) % self.layout.ring_steps] = values

    def start_sequences(self, streams: np.ndarray, starts: np.ndarray) -> None:
        """Go on from these steps with fresh hidden states."""
        position, learned = self.position.edit(streams), self.learned.edit(streams)
        outlived = starts - position.steps[streams] >= self.layout.kept_steps
        position.kept_from[streams[outlived]] = starts[outlived]
        position.steps[streams] = position.sequence_start[streams] = starts
        learned.until[streams] = learned.cursor[streams] = starts
        self.previous_window.reset(streams)
        for state in self.networks.values():
            for cached in state:
                cached.reset(streams)

    def lay_out(self, stream: int, kept: Runs, *, first: int, sequence_start: int, stop: int) -> None:
        """Replace a stream's history. What follows from it is out of date until a rebuild."""
        streams = np.array([stream])
        self.history.forget(self.slots[streams], self._stored_steps[streams])
        self._stored_steps[stream] = 0
        position = self.position.edit(streams)
        position.kept_from[stream], position.sequence_start[stream], position.steps[stream] = (
            first,
            sequence_start,
            stop,
        )
        if len(kept.steps):
            self.history.append(kept)
            self.load_values(streams)
        else:
            for cached in self._records:
                if cached.record.derived:
                    cached.reset(streams)
            self.start_sequences(streams, np.array([stop]))

    def count_open(self, streams: np.ndarray) -> int:
        """How many of these streams are in a sequence that has steps."""
        position = self.position.view
        return int(np.count_nonzero(position.steps[streams] > position.sequence_start[streams]))

    def oldest_steps(self, streams: np.ndarray) -> np.ndarray:
        """The first steps that stay in the history, however long ago the last export was."""
        position = self.position.view
        return np.maximum(position.kept_from[streams], position.steps[streams] - self.layout.kept_steps)

    def scratch(self, layout: Layout) -> "StreamCache":
        """An empty cache of the same columns, which is never stored. It shares what goes by the time, not the step."""
        scratch = StreamCache(layout, self._cores, MemoryStorage(), budget_bytes=0)
        scratch.rhythms, scratch.mutes = self.rhythms, self.mutes
        return scratch

    def adopt(self, streams: np.ndarray, scratch: "StreamCache", scratch_streams: np.ndarray) -> None:
        """Take over all that follows from the history."""
        for ours, theirs in zip(self._records, scratch._records, strict=True):
            if ours.record.derived:
                ours.copy(streams, theirs, scratch_streams)

    def clear(self, streams: np.ndarray) -> None:
        """Make these streams as if they had never been."""
        self.history.forget(self.slots[streams], self._stored_steps[streams])
        self.merged_rows.forget(self.slots[streams])
        if self.layout.lanes:
            self.rhythms.forget(self.slots[streams[self.position.view.clock["unit"][streams] > 0]])
        self._stored_steps[streams] = 0
        for cached in self._records:
            cached.reset(streams)

    def export(self, changes: Changes) -> None:
        """Add what changed, and then let go of the streams least recently used."""
        streams = np.flatnonzero(self._files[self.position.record.file.name].changed)
        position = self.position.edit(streams)
        position.kept_from[streams] = self.oldest_steps(streams)
        kept = np.stack([position.kept_from[streams], position.steps[streams]], axis=1)
        tails = Tail(*(array.take(streams, axis=0) for array in self._tails.view))
        tails = self.history.export(changes, self.slots[streams], self._stored_steps[streams], kept, tails)
        for array, new in zip(self._tails.edit(streams), tails, strict=True):
            array[streams] = new
        self._stored_steps[streams] = kept
        self.merged_rows.export(changes)
        self.mutes.export(changes)
        self.rhythms.export(changes, self.slots[streams])
        for file in self._files.values():
            file.export(changes, self.slots)
        if self.over_budget:
            self._evict()

    def _evict(self) -> None:
        held = np.flatnonzero(self.slots != FREE)
        staying = (self._most_streams - self._most_streams // SPARE_SHARE) * len(held) // self._load
        leaving = held[np.argsort(self._last_used[held], kind="stable")[: len(held) - staying]]
        self.rhythms.release(self.slots[leaving])
        self.release(leaving)

    def release(self, streams: np.ndarray) -> None:
        """Free these places. What was not exported is lost."""
        self._held_streams -= len(streams)
        self._stream_of_slot[self.slots[streams]] = FREE
        self.slots[streams] = FREE


def by_lane(array: np.ndarray) -> np.ndarray:
    """A field of shape (streams, lanes, ...) with the first two axes as one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    grown = np.zeros((size, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown

"""What a shard has still to process, and whose turn it is. Streams take turns; each one's rows stay in order."""

import contextlib
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bptt_engine.events import Events, spans, starts
from bptt_engine.spec import ModelSpec
from workers.pace import Pace
from workers.spec_changes import SpecChanges, can_overtake
from workers.store.entries import FINISHED, Kind, share_labels, unpack_rows
from workers.store.log import Entry, Outcome
from workers.store.model import parse_spec

MOST_RUNS = 500_000
MOST_ENTRIES = 20_000
HEAD_BYTES, WAITING_RUN_BYTES = 1000, 20
"""About what each takes in memory, without a body."""

# A run is what one stream has left in one entry. These are the rows of the table of runs.
SLOT, ENTRY, PART, ROW, LEFT, END, AWAITED = FIELDS = range(7)


@dataclass(frozen=True)
class Slice:
    slots: np.ndarray
    events: Events
    spec: ModelSpec
    """To process them under."""
    steps: int
    """About how many the events take."""
    entries: list[int]
    touched: np.ndarray
    """Which runs it draws on."""
    rows: np.ndarray
    finished: np.ndarray
    """For each of those, the rows that it takes, and whether that is all."""


class Backlog:
    def __init__(self, spec: ModelSpec, load_bodies: Callable[[Sequence[int]], list[bytes]]) -> None:
        self.spec, self._load_bodies = spec, load_bodies
        """As of the newest change that has come into force."""
        self._changes = SpecChanges(spec)
        self.pace = Pace(spec)
        self.outcome = Outcome()
        self.has_answers = False
        """Whether a request waits for something in `outcome`."""
        self._runs = np.empty((len(FIELDS), 0), np.int64)
        """In order of slot, then entry."""
        self._entries: dict[int, Entry] = {}
        self._bodies: dict[int, Events] = {}
        self._behind: deque[Entry] = deque()
        """The first order that has to wait for earlier events, and all that follow it."""
        self._behind_runs = 0
        self._awaited: Counter[int] = Counter()
        self._next_slot = 0
        self._favour_waiters = True

    def __bool__(self) -> bool:
        return bool(self._entries or self._behind)

    def __contains__(self, number: object) -> bool:
        return number in self._entries or (bool(self._behind) and self._behind[0].number == number)

    @property
    def wants_more(self) -> bool:
        runs, entries = self._runs.shape[1] + self._behind_runs, len(self._entries) + len(self._behind)
        return runs < MOST_RUNS and entries < MOST_ENTRIES

    @property
    def cached_bytes(self) -> int:
        bodies = sum(self._entries[number].head.size for number in self._bodies)
        heads = HEAD_BYTES * (len(self._entries) + len(self._behind)) + WAITING_RUN_BYTES * self._behind_runs
        return bodies + heads + 2 * self._runs.nbytes  # The table is copied as it changes.

    def queued(self, kind: Kind) -> list[Entry]:
        """The orders of this kind that wait."""
        return [entry for entry in self._behind if entry.head.kind == kind]

    def queued_slots(self) -> np.ndarray:
        """The streams that have anything left here, some more than once."""
        return np.concatenate([self._runs[SLOT], *(entry.head.parts["slot"] for entry in self._behind)])

    def slots_ended_next_by(self, number: int) -> np.ndarray:
        """The streams whose next run is in this entry, and ends their sequence."""
        runs = self._runs
        is_first = np.diff(runs[SLOT], prepend=-1) != 0
        return runs[SLOT, is_first & (runs[ENTRY] == number) & (runs[END] > 0)]

    def add(self, entries: Sequence[Entry]) -> None:
        self._behind += entries
        self._behind_runs += sum(len(entry.progress) for entry in entries)
        self._awaited.update(entry.head.awaited for entry in entries if entry.head.awaited)
        self._admit()
        self._discard_deleted(entries)

    def _discard_deleted(self, entries: Sequence[Entry]) -> None:
        """Even where a deletion has to wait behind a change of the model, its streams' backfill is not learned."""
        for entry in entries:
            if entry.head.kind == "drop":
                self._discard(entry.head.parts["slot"][entry.progress != FINISHED])

    def _discard(self, slots: np.ndarray) -> None:
        if (doomed := np.isin(self._runs[SLOT], slots)).any():
            self.outcome.deleted += int(self._runs[LEFT, doomed].sum())
            self._advance(doomed, self._runs[LEFT, doomed], np.ones(doomed.sum(), bool))

    def due_order(self) -> Entry | None:
        """The next entry that is not one of events, if its time has come.

        A change to the model that cannot overtake earlier events waits for them all. Deleting a stream waits for none:
        its own are dropped.
        """
        if self._behind and (self._behind[0].head.kind == "drop" or not self._entries):
            return self._behind[0]
        return None

    def change_spec(self, spec: ModelSpec) -> None:
        """Carry out the order that is due, which gives the model this spec."""
        self.spec = self.outcome.spec = spec
        self._changes = SpecChanges(spec)
        self.finish_order()

    def finish_order(self) -> None:
        self.outcome.finished.append(self.remove(self._behind[0].number))

    def drop_next(self, most_streams: int, drop: Callable[[np.ndarray], None]) -> None:
        """Carry out the deletion that is due, for up to so many of its streams."""
        order = self._behind[0]
        parts = np.flatnonzero(order.progress != FINISHED)[:most_streams]
        slots = order.head.parts["slot"][parts].astype(np.int64)
        drop(slots)
        self._discard(slots)
        self.outcome.freed_slots += slots.tolist()
        order.progress[parts] = FINISHED
        if order.progress.max() == FINISHED:
            self.finish_order()
        else:
            self.outcome.advanced.add(order)

    def remove(self, number: int) -> Entry:
        """Take an entry out of turn, with whatever it has left."""
        if number in self._entries:
            self._runs = self._runs[:, self._runs[ENTRY] != number]
            return self._forget(self._entries[number])
        order = self._behind.popleft()
        self._behind_runs -= len(order.progress)
        self._admit()
        return self._forget(order)

    def take(
        self,
        seconds: float,
        only_entry: int | None = None,
        most_streams: int = sys.maxsize,
        clocks_of: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Slice | None:
        """The next events to process, or None. Nothing else may happen here until `count_as_processed`.

        `clocks_of` gives the clocks of slots, by which the gaps between rows on a grid are counted.
        """
        runs = self._runs
        if not runs.shape[1]:
            return None
        is_first = np.append(True, runs[SLOT, 1:] != runs[SLOT, :-1])
        firsts, stream = np.flatnonzero(is_first), is_first.cumsum() - 1

        def sum_before(counts: np.ndarray) -> np.ndarray:
            """For each run, the total over the earlier runs of its stream."""
            total = starts(counts)
            return total - total[firsts][stream]

        # A call can end a stream's sequence once, and only after its last row.
        in_reach = sum_before(runs[END]) == 0 if only_entry is None else is_first & (runs[ENTRY] == only_entry)
        in_reach, spec = self._under_one_spec(in_reach, firsts, stream)
        left = runs[LEFT] * in_reach
        pending = np.add.reduceat(left, firsts)
        order = self._turn_order(firsts, pending, in_reach)[:most_streams]
        if not len(order):
            return None

        def cut(granted: np.ndarray) -> Slice:
            allowed = np.full(len(firsts), -1)
            allowed[order[: len(granted)]] = granted
            allowed = allowed[stream] - sum_before(left)
            touched = in_reach & ((allowed > 0) | (allowed == left))
            return self._gather(spec, touched, np.minimum(allowed, left)[touched], (allowed >= left)[touched])

        granted = self.pace.grant(pending[order], seconds)
        taken = cut(granted)
        if clocks_of and self.spec.on_grid and len(taken.events):
            steps = self.pace.count_steps(clocks_of(taken.slots), taken.events)
            places = np.searchsorted(taken.slots, runs[SLOT, firsts[order[: len(granted)]]])
            first_rows = np.append(0, taken.events.counts.cumsum())[places]
            if (shorter := self.pace.shorten(granted, first_rows, steps, seconds)) is not None:
                granted, taken = shorter, cut(shorter)
                steps = steps[spans(first_rows[: len(granted)], granted)]
            taken = replace(taken, steps=int(steps.sum()))
        if self._favour_waiters:
            self._next_slot = runs[SLOT, firsts[order[len(granted) - 1]]] + 1
        return taken

    def count_as_processed(self, taken: Slice, *, keep_open: bool = False) -> None:
        """With `keep_open`, the runs that had rows come once more, with none left, before they are finished."""
        self.outcome.processed += len(taken.events)
        self._advance(taken.touched, taken.rows, taken.finished & (taken.rows == 0) if keep_open else taken.finished)

    def _under_one_spec(
        self, in_reach: np.ndarray, firsts: np.ndarray, stream: np.ndarray
    ) -> tuple[np.ndarray, ModelSpec]:
        """Events from before a change of the spec take turns with those from after it."""
        if not self._changes.orders:
            return in_reach, self.spec
        versions = self._changes.versions(self._runs[ENTRY])
        version = self._changes.next_turn(versions[firsts[in_reach[firsts]]])
        return in_reach & (versions == version) & (versions[firsts] == version)[stream], self._changes.spec(version)

    def _turn_order(self, firsts: np.ndarray, pending: np.ndarray, in_reach: np.ndarray) -> np.ndarray:
        """The streams that may go next. Every other turn belongs to short ones that a request waits for, if any."""
        if self._awaited and self._favour_waiters:
            awaited = np.add.reduceat(self._runs[AWAITED] * in_reach, firsts) > 0
            urgent = np.flatnonzero(awaited & (pending <= self.pace.window))
            if 0 < len(urgent) < len(firsts):
                self._favour_waiters = False
                return urgent[np.argsort(self._runs[ENTRY, firsts[urgent]], kind="stable")]
        self._favour_waiters = True
        ready = np.flatnonzero(in_reach[firsts])
        passed = np.searchsorted(self._runs[SLOT, firsts[ready]], self._next_slot)
        return np.concatenate([ready[passed:], ready[:passed]])

    def _gather(self, spec: ModelSpec, touched: np.ndarray, rows: np.ndarray, finished: np.ndarray) -> Slice:
        runs = self._runs.compress(touched, axis=1)
        by_entry, numbers, edges = _by_entry(runs)
        if missing := [number for number in numbers if number not in self._bodies]:
            for number, body in zip(missing, self._load_bodies(missing), strict=True):
                self._bodies[number] = unpack_rows(self.spec, self._entries[number].head.parts, body)
        bodies = [self._bodies[number] for number in numbers]
        counts = rows[by_entry]
        sources, places = spans(runs[ROW, by_entry], counts), np.append(0, counts.cumsum())
        bounds = places[edges].tolist()
        picks = [sources[first:stop] for first, stop in pairwise(bounds)]
        blocks = [body.values.take(pick, axis=0) for body, pick in zip(bodies, picks, strict=True)]
        labels = share_labels(self.spec, blocks, [body.labels for body in bodies])
        clocks = [body.times.take(pick) for body, pick in zip(bodies, picks, strict=True) if body.times is not None]
        values, times = np.concatenate(blocks), np.concatenate(clocks) if clocks else None
        if len(bodies) > 1:
            firsts = np.empty_like(rows)
            firsts[by_entry] = places[:-1]
            by_stream = spans(firsts, rows)
            values, times = values.take(by_stream, axis=0), None if times is None else times.take(by_stream)

        heads = np.flatnonzero(np.append(True, runs[SLOT, 1:] != runs[SLOT, :-1]))
        counts, ends = np.add.reduceat(rows, heads), np.add.reduceat(runs[END] * finished, heads) > 0
        real = (counts > 0) | ends
        events = Events(counts[real], ends[real], values, times, labels)
        return Slice(runs[SLOT, heads[real]], events, spec, len(events), numbers, touched, rows, finished)

    def _advance(self, touched: np.ndarray, rows: np.ndarray, finished: np.ndarray) -> None:
        places = np.flatnonzero(touched)
        self._runs[ROW, places] += rows
        self._runs[LEFT, places] -= rows
        runs = self._runs.take(places, axis=1)
        by_entry, numbers, edges = _by_entry(runs)
        parts, left = runs[PART, by_entry], np.where(finished, FINISHED, runs[LEFT])[by_entry]
        for number, (first, stop) in zip(numbers, pairwise(edges), strict=True):
            entry = self._entries[number]
            entry.progress[parts[first:stop]] = left[first:stop]
            if entry.progress.max() == FINISHED:
                self.outcome.finished.append(self._forget(entry))
            else:
                self.outcome.advanced.add(entry)
                if entry.head.awaited and entry.head.shared and left[first:stop].min() == FINISHED:
                    self.has_answers = True
        if finished.any():
            kept = np.ones(len(touched), bool)
            kept[places[finished]] = False
            self._runs = self._runs.compress(kept, axis=1)

    def _forget(self, entry: Entry) -> Entry:
        self._entries.pop(entry.number, None)
        self._bodies.pop(entry.number, None)
        self._finish_changes()
        self._note_answer(entry)
        return entry

    def _note_answer(self, gone: Entry) -> None:
        if request := gone.head.awaited:
            self._awaited[request] -= 1
            if not self._awaited[request]:
                del self._awaited[request]
                self.has_answers = True

    def _finish_changes(self) -> None:
        changes = self._changes
        while changes.orders and changes.orders[0].number < next(iter(self._entries), sys.maxsize):
            order, self.outcome.spec = changes.finish_oldest()
            self.outcome.finished.append(order)
            self._note_answer(order)

    def _admit(self) -> None:
        """Turn entries into runs, up to the next order that has to wait."""
        entries = []
        while self._behind:
            if (entry := self._behind[0]).head.kind == "events":
                entries.append(entry)
                self._entries[entry.number] = entry
            elif entry.head.kind == "patch" and self._entries and (spec := self._overtaking_spec(entry)):
                self._changes.add(entry, spec)
                self.spec = spec
            else:
                break
            self._behind.popleft()
        if entries:
            self._add_runs(entries)

    def _overtaking_spec(self, order: Entry) -> ModelSpec | None:
        """None if it has to wait, or if it is damaged, which its turn will show."""
        with contextlib.suppress(ValueError):
            if can_overtake(self.spec, spec := parse_spec(*self._load_bodies([order.number]))):
                return spec
        return None

    def _add_runs(self, entries: list[Entry]) -> None:
        sizes = np.array([len(entry.progress) for entry in entries])
        self._behind_runs -= int(sizes.sum())
        parts = np.frombuffer(b"".join(entry.head.packed_parts for entry in entries), entries[0].head.parts.dtype)
        left, first_parts = np.concatenate([entry.progress for entry in entries]), np.repeat(starts(sizes), sizes)
        first_rows = starts(parts["rows"].astype(np.int64))
        new = np.empty((len(FIELDS), len(parts)), np.int64)
        new[SLOT], new[END], new[LEFT] = parts["slot"], parts["end"], left
        new[ENTRY] = np.repeat([entry.number for entry in entries], sizes)
        new[AWAITED] = np.repeat([entry.head.awaited for entry in entries], sizes)
        new[PART] = np.arange(len(parts)) - first_parts
        new[ROW] = first_rows - first_rows[first_parts] + parts["rows"] - left
        runs = np.concatenate([self._runs, new.compress(left != FINISHED, axis=1)], axis=1)
        self._runs = runs.take(np.argsort(runs[SLOT], kind="stable"), axis=1)


def _by_entry(runs: np.ndarray) -> tuple[np.ndarray, list[int], list[int]]:
    """The order that groups runs by entry, those entries, and the groups' edges in that order."""
    order = np.argsort(runs[ENTRY], kind="stable")
    numbers = runs[ENTRY, order]
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    return order, numbers[firsts].tolist(), [*firsts.tolist(), len(order)]

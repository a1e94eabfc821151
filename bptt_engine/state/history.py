"""Each step's values and scores, in fixed pages of storage."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bptt_engine.events import spans, starts
from bptt_engine.state.layout import MUTED_SCORE, Layout, history_page
from bptt_engine.state.storage import Changes, Range, Storage

REVISION_BYTES = 64
"""About what one revised value costs in a commit."""
FIRST_SEARCH_STEPS, SEARCH_GROWTH = 128, 8
_FORGOTTEN = -1
_SIGN = 0x8000


class Runs(NamedTuple):
    """For each stream in turn, `counts` steps from `first` on."""

    slots: np.ndarray
    first: np.ndarray
    counts: np.ndarray
    steps: np.ndarray
    """Of the type `Layout.step`."""


class Stretch(NamedTuple):
    steps: np.ndarray
    """Of the type `Layout.step`."""
    opens: np.ndarray
    """Whether each step is the first of a sequence."""


def page_ranges(layout: Layout, slot: int, first: int, stop: int) -> list[Range]:
    """What to read for steps `first` up to `stop`; `join_pages` takes the answers."""
    ranges: list[Range] = []
    while first < stop:
        page, place = divmod(first, layout.page_steps)
        count = min(stop - first, layout.page_steps - place)
        ranges.append((history_page(slot, page), place * layout.step.itemsize, count * layout.step.itemsize))
        first += count
    return ranges


def join_pages(layout: Layout, ranges: Sequence[Range], parts: Sequence[bytes]) -> np.ndarray:
    padded = (part.ljust(length or 0, b"\0") for (_, _, length), part in zip(ranges, parts, strict=True))
    return np.frombuffer(bytearray().join(padded), layout.step)


def mark_openings(steps: np.ndarray, openings: np.ndarray) -> None:
    """A surprise is never negative, so its sign is free. Arithmetic can leave one on a zero, which marks nothing."""
    bits = steps["surprise"].view(np.uint16)
    bits[openings] = np.maximum(bits[openings] | _SIGN, _SIGN + 1)


def encode(steps: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """Undo, in place, what `decode` did."""
    steps["actual"][(steps["score"] == 0)[:, None] & (steps["actual"] == 0)] = -0.0
    mark_openings(steps, np.flatnonzero(opens))
    return steps


def decode(steps: np.ndarray) -> Stretch:
    """Undo, in place, what storing did to these steps."""
    bits = steps["surprise"].view(np.uint16)
    opens = bits > _SIGN
    bits &= _SIGN - 1
    if (skipped := steps["score"] == 0).any():  # By a long gap. Late rows may have filled in values since.
        steps["expected"][skipped] = steps["surprise"][skipped] = np.nan
        steps["actual"][skipped[:, None] & (steps["actual"].view(np.int64) == 0)] = np.nan
    steps["actual"] += 0.0  # A late zero was stored with a sign.
    return Stretch(steps, opens)


def are_muted(steps: np.ndarray) -> np.ndarray:
    return (steps["score"] == MUTED_SCORE) & np.isnan(steps["surprise"])


def unmuted_values(layout: Layout, steps: np.ndarray) -> np.ndarray:
    """The values of these steps as the networks get them: a muted step's are missing. They are changed in place."""
    steps["actual"][are_muted(steps), : len(layout.columns)] = np.nan
    return steps["actual"]


class History:
    """The histories of a model's streams, with what has not been exported yet."""

    def __init__(self, layout: Layout, storage: Storage) -> None:
        self._layout, self._storage = layout, storage
        self._opaque = np.dtype(f"V{layout.step.itemsize}")  # Items without fields copy much faster.
        self._reset()

    def _reset(self) -> None:
        self.unexported_bytes = 0
        self._appended: list[Runs] = []
        self._rewritten: list[Runs] = []
        self._revised: dict[tuple[int, int, int], float] = {}
        self._deleted: dict[str, None] = {}

    def append(self, runs: Runs) -> None:
        self._note(runs, self._appended)

    def rewrite(self, runs: Runs) -> None:
        """Replace steps that were appended before."""
        self._note(runs, self._rewritten)

    def _note(self, runs: Runs, pending: list[Runs]) -> None:
        pending.append(Runs(runs.slots.copy(), runs.first, runs.counts, runs.steps.view(self._opaque)))
        self.unexported_bytes += runs.steps.nbytes

    def revise(self, slot: int, step: int, column: int, value: float) -> None:
        self._revised[slot, step, column] = value or -0.0  # Zero bytes would read as never written.
        self.unexported_bytes += REVISION_BYTES

    def read(self, slots: np.ndarray, first: np.ndarray, counts: np.ndarray) -> Stretch:
        """For each stream in turn, `counts` steps from `first` on, all of which must be kept."""
        runs = zip(slots.tolist(), first.tolist(), (first + counts).tolist(), strict=True)
        ranges = [part for run in runs for part in page_ranges(self._layout, *run)]
        stored = zip(ranges, self._storage.read(ranges), strict=True)
        parts = [b"" if name in self._deleted else part for (name, _, _), part in stored]
        steps = join_pages(self._layout, ranges, parts)
        self._overlay_runs(steps, slots, first, counts)
        self._overlay_revisions(steps, slots, first, counts)
        return decode(steps)

    def search_back(
        self, slots: np.ndarray, oldest: np.ndarray, stop: np.ndarray, matches: Callable[[Stretch], np.ndarray]
    ) -> np.ndarray:
        """For each stream, its newest step before `stop` that matches, or else `oldest`."""
        found, stop = oldest.copy(), stop.copy()
        sought, size = np.arange(len(slots)), FIRST_SEARCH_STEPS
        while len(sought):
            first = np.maximum(found[sought], stop[sought] - size)
            counts = stop[sought] - first
            matched = matches(self.read(slots[sought], first, counts))
            np.maximum.at(found, sought.repeat(counts)[matched], spans(first, counts)[matched])
            stop[sought] = first
            sought, size = sought[found[sought] < first], size * SEARCH_GROWTH
        return found

    def _overlay_runs(self, steps: np.ndarray, slots: np.ndarray, first: np.ndarray, counts: np.ndarray) -> None:
        if not (pending := self._appended + self._rewritten):
            return
        newer = join_runs(pending)
        if (chosen := np.isin(newer.slots, slots)).any():
            keys = _keys(newer.slots[chosen], newer.first[chosen], newer.counts[chosen])
            sources = spans(starts(newer.counts)[chosen], newer.counts[chosen])
            found, latest = _find_latest(keys, _keys(slots, first, counts))
            steps.view(self._opaque)[found] = newer.steps[sources[latest]]

    def _overlay_revisions(self, steps: np.ndarray, slots: np.ndarray, first: np.ndarray, counts: np.ndarray) -> None:
        if not self._revised:
            return
        revised_slots, revised_steps, columns = np.array(list(self._revised)).T
        values = np.array(list(self._revised.values()))
        keys, wanted = _keys(revised_slots, revised_steps, np.ones_like(columns)), _keys(slots, first, counts)
        for column in np.unique(columns).tolist():
            found, latest = _find_latest(keys[columns == column], wanted)
            steps["actual"][found, column] = values[columns == column][latest]

    def forget(self, slots: np.ndarray, stored: np.ndarray) -> None:
        """Delete streams, whose pages in storage hold the steps `stored`."""
        for slot, (first, stop) in zip(slots.tolist(), stored.tolist(), strict=True):
            self._deleted |= dict.fromkeys(self._pages(slot, first, stop))
        for runs in self._appended + self._rewritten:
            runs.slots[np.isin(runs.slots, slots)] = _FORGOTTEN
        gone = set(slots.tolist())
        self._revised = {place: value for place, value in self._revised.items() if place[0] not in gone}

    def _pages(self, slot: int, first: int, stop: int) -> list[str]:
        size = self._layout.page_steps
        return [history_page(slot, page) for page in range(first // size, -(-stop // size))]

    def export(self, changes: Changes, slots: np.ndarray, stored: np.ndarray, kept: np.ndarray) -> None:
        """Move these streams' pages from holding the steps `stored` to holding the steps `kept`."""
        size, item = self._layout.page_steps, self._layout.step.itemsize
        changes.deletes += self._deleted
        expired = np.minimum(kept[:, 0] // size * size, stored[:, 1])
        for index in np.flatnonzero(expired > stored[:, 0]).tolist():
            changes.deletes += self._pages(slots[index], stored[index, 0], expired[index])

        kept_from = np.full(slots.max(initial=0) + 2, np.iinfo(np.int64).max)  # The last serves forgotten runs.
        kept_from[slots] = kept[:, 0]
        if self._appended:
            # A page is first written whole: one that grew bit by bit would be given twice the memory it needs.
            self._write_runs(changes, join_runs(self._appended), kept_from, pad_to=size * item)
        if self._rewritten:
            self._write_runs(changes, join_runs(self._rewritten), kept_from, pad_to=0)
        for (slot, step, column), value in self._revised.items():
            if step >= kept_from[slot]:
                offset = step % size * item + column * 8
                changes.writes.append((history_page(slot, step // size), offset, np.float64(value).tobytes()))
        self._reset()

    def _write_runs(self, changes: Changes, runs: Runs, kept_from: np.ndarray, pad_to: int) -> None:
        size, item = self._layout.page_steps, self._layout.step.itemsize
        skipped = np.clip(kept_from[runs.slots] - runs.first, 0, runs.counts)
        order = np.argsort(runs.slots, kind="stable")
        order = order[skipped[order] < runs.counts[order]]
        if not len(order):
            return
        slots = runs.slots[order]
        first = (runs.first + skipped)[order]
        counts = (runs.counts - skipped)[order]
        data = runs.steps.take(spans((starts(runs.counts) + skipped)[order], counts)).tobytes()

        # Join the runs that follow each other, and cut the joined ones at page edges.
        joined = np.flatnonzero(np.append(True, (slots[1:] != slots[:-1]) | (first[1:] != (first + counts)[:-1])))
        slots, first = slots[joined], first[joined]
        stop = first + np.add.reduceat(counts, joined)
        page_counts = (stop - 1) // size - first // size + 1
        pages = spans(first // size, page_counts)
        begin = np.maximum(np.repeat(first, page_counts), pages * size)
        lengths = (np.minimum(np.repeat(stop, page_counts), (pages + 1) * size) - begin) * item
        offsets = (begin - pages * size) * item
        pieces = np.stack([np.repeat(slots, page_counts), pages, offsets, starts(lengths), np.cumsum(lengths)], axis=1)
        changes.writes += [
            (history_page(slot, page), offset, data[start:end] if offset else data[start:end].ljust(pad_to, b"\0"))
            for slot, page, offset, start, end in pieces.tolist()
        ]


def join_runs(runs: Sequence[Runs]) -> Runs:
    return runs[0] if len(runs) == 1 else Runs(*map(np.concatenate, zip(*runs, strict=True)))


def _keys(slots: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A number for each step of each run. A history is too short for two of its steps to share their low bits."""
    return np.repeat(slots, counts) << 32 | spans(first, counts) & 0xFFFF_FFFF


def _find_latest(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `wanted` are among `keys`, and the last place of each of those."""
    order = np.argsort(keys, kind="stable")
    places = order[np.searchsorted(keys[order], wanted, side="right") - 1]
    found = keys[places] == wanted
    return found, places[found]

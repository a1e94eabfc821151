"""Each step's values and scores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bptt_engine.events import spans, starts
from bptt_engine.state import pages
from bptt_engine.state.layout import MUTED_SCORE, Layout, Tail, history_page
from bptt_engine.state.pages import Lookup, Runs, join_runs
from bptt_engine.state.storage import Changes, Storage

REVISION_BYTES = 64
"""About what one revised value costs in a commit."""
FIRST_SEARCH_STEPS, SEARCH_GROWTH = 128, 8
_FORGOTTEN = -1
_SIGN = 0x8000


class Stretch(NamedTuple):
    steps: np.ndarray
    """Of the type `Layout.step`."""
    opens: np.ndarray
    """Whether each step is the first of a sequence."""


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
        self._opaque = pages.opaque(layout)
        self._reset()

    def _reset(self) -> None:
        self.unexported_bytes = 0
        self._appended: list[Runs] = []
        self._rewritten: list[Runs] = []
        self._revised: dict[tuple[int, int, int], float] = {}
        self._deleted_pages: dict[str, None] = {}
        self._deleted_slots: list[int] = []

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
        steps = Lookup(self._layout, slots, first, counts).read(self._storage)
        if self._deleted_slots:
            steps[np.isin(slots, self._deleted_slots).repeat(counts)] = 0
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
            self._deleted_pages |= dict.fromkeys(pages.page_names(self._layout, slot, first, stop))
        self._deleted_slots += slots.tolist()
        for runs in self._appended + self._rewritten:
            runs.slots[np.isin(runs.slots, slots)] = _FORGOTTEN
        gone = set(slots.tolist())
        self._revised = {place: value for place, value in self._revised.items() if place[0] not in gone}

    def export(self, changes: Changes, slots: np.ndarray, stored: np.ndarray, kept: np.ndarray, tails: Tail) -> Tail:
        """Move these streams from holding the steps `stored` to holding the steps `kept`. Return their new tails."""
        layout, size = self._layout, self._layout.page_steps
        changes.deletes += self._deleted_pages
        expired = np.minimum(kept[:, 0] // size * size, stored[:, 1])
        for index in np.flatnonzero(expired > stored[:, 0]).tolist():
            changes.deletes += pages.page_names(layout, slots[index], stored[index, 0], expired[index])

        kept_from = np.full(slots.max(initial=0) + 2, np.iinfo(np.int64).max)  # The last serves forgotten runs.
        kept_from[slots] = kept[:, 0]
        owners = np.where(np.isin(slots, self._deleted_slots), _FORGOTTEN, slots)
        new = _tidied(join_runs([pages.runs_of_tails(layout, owners, tails), *self._appended]), kept_from)
        is_tail = self._can_be_tails(new)
        changes.writes += pages.page_writes(layout, new.where(~is_tail), are_new=True)
        if self._rewritten:
            changes.writes += pages.page_writes(layout, _tidied(join_runs(self._rewritten), kept_from), are_new=False)
        for (slot, step, column), value in self._revised.items():
            if step >= kept_from[slot]:
                offset = step % size * layout.step.itemsize + column * 8
                changes.writes.append((history_page(slot, step // size), offset, np.float64(value).tobytes()))
        self._reset()

        places = np.zeros_like(kept_from)
        places[slots] = np.arange(len(slots))
        return pages.tails_of_runs(layout, new.where(is_tail), places[new.slots[is_tail]], len(slots))

    def _can_be_tails(self, runs: Runs) -> np.ndarray:
        """A stream's last run can, if it is short. Steps are changed in their pages, so all must be there by then."""
        changed = np.concatenate([[slot for slot, _, _ in self._revised], *(each.slots for each in self._rewritten)])
        is_last = np.diff(runs.slots, append=_FORGOTTEN) != 0
        return is_last & (runs.counts <= self._layout.tail_steps) & ~np.isin(runs.slots, changed)


def _tidied(runs: Runs, kept_from: np.ndarray) -> Runs:
    """In order of slot, without the steps before each slot's `kept_from`, and joined where they follow each other."""
    skipped = np.clip(kept_from[runs.slots] - runs.first, 0, runs.counts)
    order = np.argsort(runs.slots, kind="stable")
    order = order[skipped[order] < runs.counts[order]]
    slots, first, counts = runs.slots[order], (runs.first + skipped)[order], (runs.counts - skipped)[order]
    steps = runs.steps.take(spans((starts(runs.counts) + skipped)[order], counts))
    begins = np.ones(len(slots), bool)
    begins[1:] = (slots[1:] != slots[:-1]) | (first[1:] != (first + counts)[:-1])
    return Runs(slots[begins], first[begins], np.add.reduceat(counts, np.flatnonzero(begins)), steps)


def _keys(slots: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A number for each step of each run. A history is too short for two of its steps to share their low bits."""
    return np.repeat(slots, counts) << 32 | spans(first, counts) & 0xFFFF_FFFF


def _find_latest(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `wanted` are among `keys`, and the last place of each of those."""
    order = np.argsort(keys, kind="stable")
    places = order[np.searchsorted(keys[order], wanted, side="right") - 1]
    found = keys[places] == wanted
    return found, places[found]

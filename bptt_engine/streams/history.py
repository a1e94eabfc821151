"""Per-step results on their way into fixed pages of storage."""

import numpy as np

from bptt_engine.events import spans, starts
from bptt_engine.state.layout import Layout
from bptt_engine.state.storage import Changes


class HistoryWriter:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._reset()

    def _reset(self) -> None:
        self.nbytes = 0
        self._runs: list[np.ndarray] = []  # Rows of slot, first step and count.
        self._records: list[np.ndarray] = []
        self._revisions: dict[tuple[int, int, int], float] = {}
        self._deletes: list[str] = []

    def append(self, slots: np.ndarray, first: np.ndarray, counts: np.ndarray, records: np.ndarray) -> None:
        """Take the records of `counts` steps from `first` on, for each stream in turn."""
        self._runs.append(np.stack([slots, first, counts], axis=1))
        self._records.append(records.view(f"V{records.itemsize}"))  # Opaque items copy much faster.
        self.nbytes += records.nbytes

    def revise(self, slot: int, step: int, column: int, value: float) -> None:
        self._revisions[slot, step, column] = value or -0.0  # Zero bytes would read as never written.
        self.nbytes += 64

    def forget(self, slots: np.ndarray, stored: np.ndarray) -> None:
        for slot, (first, stop) in zip(slots.tolist(), stored.tolist(), strict=True):
            self._deletes += self._pages(slot, first, stop)
        for runs in self._runs:
            runs[np.isin(runs[:, 0], slots), 0] = -1
        gone = set(slots.tolist())
        self._revisions = {place: value for place, value in self._revisions.items() if place[0] not in gone}

    def _pages(self, slot: int, first: int, stop: int) -> list[str]:
        size = self.layout.page_steps
        return [self.layout.page_name(slot, page) for page in range(first // size, -(-stop // size))]

    def export(self, changes: Changes, slots: np.ndarray, stored: np.ndarray, kept: np.ndarray) -> None:
        """Move these streams' pages from holding the steps `stored` to holding the steps `kept`."""
        size, item = self.layout.page_steps, self.layout.step.itemsize
        changes.deletes += self._deletes
        expired = np.minimum(kept[:, 0] // size * size, stored[:, 1])
        for index in np.flatnonzero(expired > stored[:, 0]).tolist():
            changes.deletes += self._pages(slots[index], stored[index, 0], expired[index])

        kept_from = np.full(slots.max(initial=0) + 2, np.iinfo(np.int64).max)  # The last serves forgotten runs.
        kept_from[slots] = kept[:, 0]
        if self._runs:
            self._export_runs(changes, kept_from)
        for (slot, step, column), value in self._revisions.items():
            if step >= kept_from[slot]:
                offset = step % size * item + column * 8
                changes.writes.append((self.layout.page_name(slot, step // size), offset, np.float64(value).tobytes()))
        self._reset()

    def _export_runs(self, changes: Changes, kept_from: np.ndarray) -> None:
        size, item = self.layout.page_steps, self.layout.step.itemsize
        slots, first, counts = np.concatenate(self._runs).T
        skipped = np.clip(kept_from[slots] - first, 0, counts)
        sources, first, counts = starts(counts) + skipped, first + skipped, counts - skipped
        order = np.argsort(slots, kind="stable")
        order = order[counts[order] > 0]
        if not len(order):
            return
        slots, first, counts = slots[order], first[order], counts[order]
        data = np.concatenate(self._records).take(spans(sources[order], counts)).tobytes()

        # Join the runs that follow each other, and cut the joined ones at page edges.
        joined = np.flatnonzero(np.append(True, (slots[1:] != slots[:-1]) | (first[1:] != (first + counts)[:-1])))
        slots, first, stop = slots[joined], first[joined], first[joined] + np.add.reduceat(counts, joined)
        page_counts = (stop - 1) // size - first // size + 1
        pages = spans(first // size, page_counts)
        begin = np.maximum(np.repeat(first, page_counts), pages * size)
        lengths = (np.minimum(np.repeat(stop, page_counts), (pages + 1) * size) - begin) * item
        offsets = (begin - pages * size) * item
        name, page_bytes = self.layout.page_name, size * item
        pieces = np.stack([np.repeat(slots, page_counts), pages, offsets, starts(lengths), np.cumsum(lengths)], axis=1)
        # A page is first written whole: one that grew bit by bit would be given twice the memory it needs.
        changes.writes += [
            (name(slot, page), offset, data[start:end] if offset else data[start:end].ljust(page_bytes, b"\0"))
            for slot, page, offset, start, end in pieces.tolist()
        ]

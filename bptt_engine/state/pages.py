"""Where the steps of a history are stored: in fixed pages, but for a stream's newest few, its *tail*.

A page costs a write of its own. A tail lies in a record that is written anyway, together with those of other streams.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bptt_engine.events import spans, starts
from bptt_engine.state.layout import Layout, Tail, history_page
from bptt_engine.state.storage import Range, Storage, Write


class Runs(NamedTuple):
    """For each stream in turn, `counts` steps from `first` on."""

    slots: np.ndarray
    first: np.ndarray
    counts: np.ndarray
    steps: np.ndarray
    """Of the type `Layout.step`."""

    def where(self, chosen: np.ndarray) -> "Runs":
        return Runs(self.slots[chosen], self.first[chosen], self.counts[chosen], self.steps[chosen.repeat(self.counts)])


def join_runs(runs: Sequence[Runs]) -> Runs:
    return runs[0] if len(runs) == 1 else Runs(*map(np.concatenate, zip(*runs, strict=True)))


def opaque(layout: Layout) -> np.dtype:
    """A step as plain bytes. Items without fields copy much faster."""
    return np.dtype(f"V{layout.step.itemsize}")


def page_names(layout: Layout, slot: int, first: int, stop: int) -> list[str]:
    size = layout.page_steps
    return [history_page(slot, page) for page in range(first // size, -(-stop // size))]


def _pieces(layout: Layout, slots: np.ndarray, first: np.ndarray, counts: np.ndarray) -> list[tuple[str, int, int]]:
    """Runs cut at the edges of pages: each piece's page, its offset there, and its length in bytes."""
    size, item, stop = layout.page_steps, layout.step.itemsize, first + counts
    page_counts = ((stop - 1) // size - first // size + 1) * (counts > 0)
    pages = spans(first // size, page_counts)
    begin = np.maximum(first.repeat(page_counts), pages * size)
    end = np.minimum(stop.repeat(page_counts), (pages + 1) * size)
    names = map(history_page, slots.repeat(page_counts).tolist(), pages.tolist())
    return list(zip(names, ((begin - pages * size) * item).tolist(), ((end - begin) * item).tolist(), strict=True))


def page_writes(layout: Layout, runs: Runs, *, are_new: bool) -> list[Write]:
    """A new page is written whole: one that grew bit by bit would be given twice the memory it needs."""
    data, done, writes = runs.steps.tobytes(), 0, []
    padded_bytes = layout.page_steps * layout.step.itemsize * are_new
    for name, offset, length in _pieces(layout, runs.slots, runs.first, runs.counts):
        piece = data[done : done + length]
        writes.append((name, offset, piece if offset else piece.ljust(padded_bytes, b"\0")))
        done += length
    return writes


def _steps_of(layout: Layout, tails: Tail) -> np.ndarray:
    """(streams, tail_steps)"""
    return tails.steps[:, : layout.tail_steps * layout.step.itemsize].view(opaque(layout))


def runs_of_tails(layout: Layout, slots: np.ndarray, tails: Tail) -> Runs:
    is_held = np.arange(layout.tail_steps) < tails.counts[:, None]
    return Runs(slots, tails.first, tails.counts, _steps_of(layout, tails)[is_held])


def tails_of_runs(layout: Layout, runs: Runs, places: np.ndarray, streams: int) -> Tail:
    """For so many streams. Each run is the tail of the one at its place, and the others have none."""
    tails = layout.tail.zeros(streams)
    tails.first[places], tails.counts[places] = runs.first, runs.counts
    _steps_of(layout, tails)[places.repeat(runs.counts), spans(0 * runs.counts, runs.counts)] = runs.steps
    return tails


class Lookup:
    """For each stream in turn, `counts` stored steps from `first` on."""

    def __init__(self, layout: Layout, slots: np.ndarray, first: np.ndarray, counts: np.ndarray) -> None:
        self._layout, self._first, self._counts = layout, first, counts
        self._pieces = _pieces(layout, slots, first, counts)
        self._distinct, self._places = np.unique(slots, return_inverse=True)
        self.ranges: list[Range] = [*self._pieces, *layout.tail.file.ranges(self._distinct)]
        """They must be read as of one moment, since a commit moves steps from tails to pages."""

    def read(self, storage: Storage) -> np.ndarray:
        return self.steps(storage.read(self.ranges))

    def steps(self, parts: Sequence[bytes]) -> np.ndarray:
        """From what was read for `ranges`."""
        layout, first, counts = self._layout, self._first, self._counts
        padded = (part.ljust(length, b"\0") for (_, _, length), part in zip(self._pieces, parts, strict=False))
        steps = np.frombuffer(bytearray().join(padded), opaque(layout))

        tails = layout.tail.within(layout.tail.file.decode(self._distinct, parts[len(self._pieces) :]))
        tail_first = tails.first[self._places]
        begin = np.maximum(first, tail_first)
        shared = np.maximum(np.minimum(first + counts, tail_first + tails.counts[self._places]) - begin, 0)
        held = _steps_of(layout, tails)[self._places.repeat(shared), spans(begin - tail_first, shared)]
        steps[spans(starts(counts) + begin - first, shared)] = held
        return steps.view(layout.step)

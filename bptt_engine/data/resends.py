"""Recognize rows that were sent before where no step can: under `aggregate`, and where each event is a step."""

from zlib import crc32

import numpy as np

from bptt_engine.data.events import Events, starts
from bptt_engine.data.spec import ModelSpec

REMEMBERED_CHUNKS = 4
TAIL_ROWS = 8
SENT = np.dtype([("chunks", "<u8", (REMEMBERED_CHUNKS,)), ("tail", "<u8"), ("newest_start", "<i8")])
"""Digests of a stream's newest chunks and of its last rows, and when the newest chunk began."""


def count_resent(spec: ModelSpec, sent: np.ndarray, events: Events, times: np.ndarray) -> tuple[np.ndarray, int]:
    """How many of each stream's first rows to skip, and how many of all those are late. Updates `sent` in place.

    Skipped are a recent chunk that comes again, and the part of an overlapping window that is known. Off the grid, so
    is a chunk that ends before the newest of its sequence began: resent or delayed, it is late. Rows of one instant
    always pass, since two like events in one second are as likely as a retry.
    """
    if len(events) < 2:
        sent["newest_start"][events.ends] = np.iinfo(np.int64).min
        return np.zeros_like(events.counts), 0
    counts, first = events.counts, starts(events.counts)
    stop = first + counts
    opening, closing = times.take(first, mode="clip"), times.take(stop - 1, mode="clip")
    # Sums of the rows' hashes give the digest of any run of rows by one subtraction.
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_row_hashes(spec, events, times))])
    digests = totals[stop] - totals[first]

    lasting = (counts > 1) & (opening < closing)
    behind = (sent["chunks"][:, 0] > 0) & (closing < sent["newest_start"])
    known = lasting & (sent["chunks"] == digests[:, None]).any(axis=1)
    late = lasting & behind & ~known & (not spec.on_grid)
    resent = np.where(known | late, counts, 0)
    owners = np.repeat(np.arange(len(counts)), counts)[TAIL_ROWS - 1 :]
    tails = np.flatnonzero(totals[TAIL_ROWS:] - totals[:-TAIL_ROWS] == sent["tail"][owners])
    np.maximum.at(resent, owners[tails], tails + TAIL_ROWS - first[owners[tails]])

    newest = lasting & ~behind & (resent < counts)
    sent["chunks"][newest] = np.column_stack([digests, sent["chunks"][:, :-1]])[newest]
    sent["newest_start"][newest] = opening[newest]
    tail_start = np.maximum(stop - TAIL_ROWS, 0)
    has_tail = newest & (counts >= TAIL_ROWS) & (times.take(tail_start, mode="clip") < closing)
    sent["tail"][has_tail] = (totals[stop] - totals[tail_start])[has_tail]
    sent["newest_start"][events.ends & (resent < np.maximum(counts, 1))] = np.iinfo(np.int64).min
    return resent, int(counts[late].sum())


def _row_hashes(spec: ModelSpec, events: Events, times: np.ndarray) -> np.ndarray:
    hashes = _scrambled(times.astype(np.uint64) + np.uint64(1))
    for name, column in zip(spec.columns, events.values.T, strict=True):
        if name in events.labels:
            # Each request numbers its categories anew.
            checksums = np.array([*(crc32(label.encode()) for label in events.labels[name]), -1], np.float64)
            column = checksums[np.nan_to_num(column, nan=-1).astype(np.intp)]
        hashes = _scrambled(hashes ^ np.ascontiguousarray(column).view(np.uint64))
    return hashes


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        numbers = (numbers ^ (numbers >> np.uint64(31))) * np.uint64(multiplier)
    return numbers ^ (numbers >> np.uint64(29))

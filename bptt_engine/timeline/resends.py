"""Recognize rows that were sent before where no step can: under `aggregate`, and where each event is a step."""

from zlib import crc32

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.spec import ModelSpec

TAIL_ROWS = 8


def count_resent(spec: ModelSpec, sent: np.ndarray, events: Events) -> np.ndarray:
    """How many of each stream's first rows to skip. Updates `sent` in place.

    Skipped are a recent chunk that comes again, the known part of a grown or overlapping one, and what a sender
    repeats after starting over. Age alone proves nothing, since a chunk may have been delayed; nor do rows of one
    instant, since two like events in one second are as likely as a retry, unless other streams come again with them.
    """
    if (times := events.times) is None or len(events) < 2:
        return np.zeros_like(events.counts)
    counts, first = events.counts, starts(events.counts)
    stop, owners = first + counts, np.repeat(np.arange(len(counts)), counts)
    opening, closing = times.take(first, mode="clip"), times.take(stop - 1, mode="clip")
    # Sums of the rows' hashes give the digest of any run of rows by one subtraction.
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_row_hashes(spec, events, times))])
    digests = totals[stop] - totals[first]

    lasting = (counts > 1) & (opening < closing)
    judged = (counts > 0) & lasting.any()
    recent = judged & (sent["chunks"] == digests[:, None]).any(axis=1)
    repeating = (sent["started_over"] > 0) | (lasting & ~recent & (digests == sent["first_chunk"]))
    known = totals[1:] == (totals[first] + sent["chunks"][:, 0])[owners]
    known[TAIL_ROWS - 1 :] |= totals[TAIL_ROWS:] - totals[:-TAIL_ROWS] == sent["tail"][owners[TAIL_ROWS - 1 :]]
    if repeating.any():
        known |= repeating[owners] & (times < sent["newest_time"][owners])
    resent, rows = np.where(recent, counts, 0), np.flatnonzero(known)
    np.maximum.at(resent, owners[rows], rows + 1 - first[owners[rows]])
    if not np.any((resent > 0) & (opening < times.take(first + resent - 1, mode="clip"))):
        resent[~repeating] = 0
    sent["started_over"] = repeating & ((counts == 0) | (closing < sent["newest_time"]))

    new = judged & (resent < counts)
    earliest = new & lasting & (sent["first_chunk"] == 0)
    newest = earliest | (new & lasting & (closing >= sent["newest_time"]))
    sent["chunks"][new] = np.column_stack([digests, sent["chunks"][:, :-1]])[new]
    sent["first_chunk"][earliest] = digests[earliest]
    sent["newest_time"][newest] = closing[newest]
    tail_start = np.maximum(stop - TAIL_ROWS, 0)
    has_tail = newest & (counts >= TAIL_ROWS) & (times.take(tail_start, mode="clip") < closing)
    sent["tail"][has_tail] = (totals[stop] - totals[tail_start])[has_tail]
    return resent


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

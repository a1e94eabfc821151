"""Keep each stream's two clocks the same.

A gateway places rows with the clock in the stream's ledger, to count late rows and refuse crowded ones at once. The
engine places them again with its own. The two part when the engine never gets some rows, as when an entry is set aside,
or when the two sides differ in their release or their time zone rules. The engine's clock has laid out the history, so
it is the right one, and the ledger's is set to it.
"""

import logging
from collections.abc import Callable, Container, Sequence

import numpy as np

from workers.store.draft import NO_LIMITS, Draft
from workers.store.entries import DIGEST, NO_DIGEST, clock_digests
from workers.store.log import FETCH_ENTRIES, Entry, Log
from workers.store.writer import Writer

logger = logging.getLogger(__name__)


class ClockCheck:
    """Entries carry a digest of the ledgers' clocks, so Redis is asked only about a stream whose digest is off."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._digests = np.zeros(0, DIGEST)
        """By slot, that of the stream's newest entry."""
        self._unchecked = np.zeros(0, bool)
        self._doubted: dict[int, np.void] = {}
        """By slot, the engine's clocks that have yet to be compared with the ledgers themselves."""

    def note(self, entries: Sequence[Entry], suspects: Container[int]) -> None:
        """Take in newly fetched entries."""
        for entry in entries:
            slots = entry.head.parts["slot"]
            self._make_room(int(slots.max(initial=-1)) + 1)
            self._unchecked[slots] = entry.head.kind == "events"
            # The last trainer may have repaired the ledgers for a suspect's absence, and died before it committed.
            is_reliable = entry.head.packed_digests and entry.number not in suspects
            self._digests[slots] = entry.head.digests if is_reliable else NO_DIGEST
            for slot in slots.tolist() if self._doubted else ():
                self._doubted.pop(slot, None)

    def check(self, clocks_of: Callable[[np.ndarray], np.ndarray], queued_slots: np.ndarray) -> None:
        """Compare the clocks of the streams that have had entries and have none left, and repair their ledgers."""
        due = self._unchecked.copy()
        due[queued_slots] = False
        if len(slots := np.flatnonzero(due)):
            clocks = clocks_of(slots)
            is_off = clock_digests(clocks) != self._digests[slots]
            self._doubted.update(zip(slots[is_off].tolist(), clocks[is_off], strict=True))
            self._unchecked[slots] = False
        if self._doubted:
            self._repair()

    def _repair(self) -> None:
        writer = Writer(self._log.client, NO_LIMITS)
        draft = writer.open(self._log.lease.name)
        while True:
            # After the draft was opened, so that no entry escapes both this look and the compare-and-set.
            unfetched = self._log.peek()
            is_far_behind = len(unfetched) == FETCH_ENTRIES
            repaired = 0 if is_far_behind else self._set_ledgers(draft, unfetched)
            if writer.store(draft):
                break
            draft = writer.reopen(draft)
        if not is_far_behind:
            self._doubted.clear()
        if repaired:
            logger.warning(
                "Model %r: the ledgers of %d streams had wrong clocks, and are repaired.", draft.name, repaired
            )

    def _set_ledgers(self, draft: Draft, unfetched: Sequence[Entry]) -> int:
        """Return how many were wrong. A stream with more to come is left to the check that will follow that."""
        slots = np.array(list(self._doubted))
        clocks = np.array(list(self._doubted.values()))
        ledgers = draft.ledgers.read(slots)
        wrong = ledgers["clock"] != clocks
        for entry in unfetched:
            wrong &= ~np.isin(slots, entry.head.parts["slot"])
        if wrong.any():
            ledgers["clock"] = clocks
            draft.ledgers.write(slots[wrong], ledgers[wrong])
        return int(wrong.sum())

    def _make_room(self, slots: int) -> None:
        if (missing := slots - len(self._unchecked)) > 0:
            more = (0, missing + slots // 4)
            self._digests, self._unchecked = np.pad(self._digests, more), np.pad(self._unchecked, more)


def forget_sent_rows(log: Log, slots: np.ndarray) -> None:
    """The engine will never get some rows of these streams, so they must not pass for resent when they come again."""
    writer = Writer(log.client, NO_LIMITS)
    draft = writer.open(log.lease.name)
    while draft.keys.incarnation == log.keys.incarnation:
        ledgers = draft.ledgers.read(slots)
        ledgers["sent"] = np.zeros((), ledgers["sent"].dtype)
        draft.ledgers.write(slots, ledgers)
        if writer.store(draft):
            break
        draft = writer.reopen(draft)

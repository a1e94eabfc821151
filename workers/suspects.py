"""Which entry makes a shard fail.

After a failure, a shard is careful at first: it notes each slice's entries before it tries them and commits after, so
that the next crash has a name. Entries that crash together are then tried alone, and three crashes alone set one aside.
"""

import contextlib
from collections.abc import Container, Iterator

import msgspec

from bptt_engine.errors import DeviceError
from workers.store.log import Log, Suspicion

CAREFUL_SECONDS = 2.0
"""Of work. It is twice what usually lies between two commits, and so covers what a crash undid."""
STRIKES = 3
LONGEST_ERROR = 500


class Suspects:
    def __init__(self, log: Log) -> None:
        self._log = log
        found = msgspec.json.decode(log.lease.suspicion or b"{}", type=Suspicion)
        is_troubled = log.lease.after_death or found != Suspicion()
        self.careful_seconds = CAREFUL_SECONDS if is_troubled else 0.0
        """What is left of the careful time."""
        self.attempt: list[int] = []
        """The entries that a failure would now be blamed on."""
        self.error, self.strikes = found.error, found.strikes
        for number in found.attempt:
            self.strikes[number] = self.strikes.get(number, 0) + (len(found.attempt) == 1)

    def oldest(self, queued: Container[int]) -> int | None:
        """Those that are no longer queued are forgotten."""
        self.strikes = {number: count for number, count in self.strikes.items() if number in queued}
        return min(self.strikes, default=None)

    def begin(self, entries: list[int], *, careful: bool) -> None:
        self.attempt = entries
        if careful:
            self._log.record(Suspicion(entries, "", self.strikes))

    @contextlib.contextmanager
    def blameless(self) -> Iterator[None]:
        """For work whose failure would be no entry's fault."""
        attempt, self.attempt = self.attempt, []
        yield
        self.attempt = attempt

    def blame(self, error: Exception) -> bool:
        """Leave word of an exception for the shard's next holder. False if no entry can be at fault."""
        entries = [] if isinstance(error, OSError | ImportError | DeviceError) else self.attempt
        text = f"{type(error).__name__}: {error}"[:LONGEST_ERROR].encode(errors="replace").decode()
        self._log.record(Suspicion(entries, text, self.strikes))
        return bool(entries)

    def to_commit(self) -> Suspicion:
        self.error = self.error if self.strikes else ""
        return Suspicion([], self.error, self.strikes)

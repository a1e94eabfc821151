"""When a shard commits what no request waits for."""

import time

COMMIT_SECONDS = 1.0
QUICK_COMMIT_SECONDS = 0.25
MOST_COMMIT_SHARE = 0.03
"""A backlog is committed more often than every `COMMIT_SECONDS` while that takes no more of the time than this."""
HEAVY_COMMIT_SHARE = 0.1
"""And less often where it would take more than this, as with a wide network."""
LEAST_COMMIT_GAP_SECONDS = 0.05
"""Once the backlog is done, lest a trickle of events be all commits."""


class CommitTimer:
    def __init__(self) -> None:
        self.last_took_seconds = 0.0
        self.uncommitted_since = 0.0
        self.idle_due_at = float("-inf")
        """When to commit if there is no more work by then."""

    @property
    def is_due(self) -> bool:
        """While there is more work."""
        interval = min(COMMIT_SECONDS, max(QUICK_COMMIT_SECONDS, self.last_took_seconds / MOST_COMMIT_SHARE))
        interval = max(interval, self.last_took_seconds / HEAVY_COMMIT_SHARE)
        return time.monotonic() - self.uncommitted_since >= interval

    def note_commit(self, started: float) -> None:
        now = time.monotonic()
        self.last_took_seconds, self.idle_due_at = now - started, now + LEAST_COMMIT_GAP_SECONDS

"""Events of many streams as arrays: the form in which they travel from a request to a learner."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True)
class Events:
    """Rows grouped by stream, and in time order within each. Whoever holds them knows which streams they are."""

    counts: np.ndarray
    """(streams,) int64: rows of each stream; zero is allowed."""
    ends: np.ndarray
    """(streams,) bool: the stream's sequence is complete after these rows."""
    values: np.ndarray
    """(rows, columns) float64, in the order of `ModelSpec.columns`. NaN is missing; nothing is infinite."""
    times: np.ndarray | None = None
    """(rows,) int64 microseconds since 1970 in UTC."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    """For each categorical column, the texts that its values index."""

    def __len__(self) -> int:
        return len(self.values)

    def select(self, streams: np.ndarray, first: np.ndarray, counts: np.ndarray) -> "Events":
        """Take `counts` rows from position `first` of each of `streams`. An end stays with a stream's last row."""
        rows = spans(starts(self.counts)[streams] + first, counts)
        return replace(
            self,
            counts=counts,
            ends=self.ends[streams] & (first + counts == self.counts[streams]),
            values=self.values[rows],
            times=None if self.times is None else self.times[rows],
        )

    def where(self, chosen: np.ndarray) -> "Events":
        """The same streams and ends, with just the chosen rows."""
        totals = np.append(0, np.cumsum(chosen))[np.cumsum(self.counts)]
        times = None if self.times is None else self.times[chosen]
        return replace(self, counts=np.diff(totals, prepend=0), values=self.values[chosen], times=times)

    def in_turns(self, least_rows: int, most_rows: int, most_streams: int) -> Iterator[tuple[np.ndarray, "Events"]]:
        """Cut into parts of about `most_rows`, each some streams' positions and their next rows."""
        taken, waiting = np.zeros_like(self.counts), np.arange(len(self.counts))
        while len(waiting):
            share = max(least_rows, most_rows // min(len(waiting), most_streams))
            together = min(most_streams, max(1, most_rows // share))
            for streams in np.array_split(waiting, -(-len(waiting) // together)):
                counts = np.minimum(self.counts[streams] - taken[streams], share)
                yield streams, self.select(streams, taken[streams], counts)
                taken[streams] += counts
            waiting = np.flatnonzero(taken < self.counts)


def starts(counts: np.ndarray) -> np.ndarray:
    """Where each group begins when groups of these sizes lie end to end."""
    return np.cumsum(counts) - counts


def spans(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`arange(first, first + count)` for each pair, joined."""
    return np.repeat(first - starts(counts), counts) + np.arange(counts.sum())

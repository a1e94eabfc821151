"""Collect the changes to streams' past steps, and decide when a stream is worth a rebuild.

A rebuild runs thousands of steps, so a stream pays for it with the events that follow. Late rows then cost a bounded
share of the work, however they trickle in, and a rare correction still takes effect at once.
"""

from collections.abc import Sequence

import numpy as np

from bptt_engine.state.cache import StreamCache
from bptt_engine.timeline.feed import Revised

WARM_UP_STEPS = 4096
"""How far before the first revised step a rebuild begins, to bring trackers and detectors back to where they were."""
STEPS_REBUILT_A_STEP = 4
"""What each new step pays for."""
STEPS_PAID_A_VALUE = 8
"""A revised value pays as much as so many new steps, so that many together never wait."""
FREE_CORRECTIONS = 4
"""Streams in each call that are rebuilt for a changed value, whatever they owe."""


def mark(cache: StreamCache, streams: np.ndarray, first: np.ndarray, stop: np.ndarray) -> None:
    """Note that these spans of steps have changed. A stream may come more than once."""
    revisions = cache.revisions.edit(streams)
    clean = streams[revisions.stop[streams] == 0]
    revisions.first[clean] = np.iinfo(np.int64).max
    revisions.keeps_scores[streams] = False
    np.minimum.at(revisions.first, streams, first)
    np.maximum.at(revisions.stop, streams, stop)


def first_steps(cache: StreamCache, streams: np.ndarray) -> np.ndarray:
    """Where these revised streams' rebuilds begin."""
    warm_up = max(WARM_UP_STEPS, cache.layout.ring_steps)
    return np.maximum(cache.revisions.view.first[streams] - warm_up, cache.oldest_steps(streams))


def collect(cache: StreamCache, streams: np.ndarray, revised: Sequence[Revised]) -> np.ndarray:
    """Take in what a call revised, and return those of its streams that are now due for a rebuild."""
    revisions, steps = cache.revisions.view, cache.position.view.steps
    corrected = np.zeros(0, np.int64)
    if revised:
        owners, revised_steps, _, was_known = np.array(revised).T
        mark(cache, owners, revised_steps, revised_steps + 1)
        np.subtract.at(cache.revisions.edit(owners).paid_at, owners, STEPS_PAID_A_VALUE)
        corrected = np.unique(owners[was_known > 0])
    if not len(stale := streams[revisions.stop[streams] > 0]):
        return stale
    solvent = revisions.paid_at[stale] <= steps[stale]
    due = np.union1d(stale[solvent], np.setdiff1d(corrected, stale[solvent])[:FREE_CORRECTIONS])
    cost = steps[due] - first_steps(cache, due)
    cache.revisions.edit(due).paid_at[due] = steps[due] + cost // STEPS_REBUILT_A_STEP
    return due

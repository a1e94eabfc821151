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
EVENT_WARM_UP_STEPS = 512
"""The same in a model without numeric targets, which looks back to no seasons."""
STEPS_REBUILT_A_STEP = 1
"""What each new step pays for."""
STEPS_PAID_A_VALUE = 16
"""A revised value pays as much as so many new steps, so that many together never wait."""
SAVED_STEPS = WARM_UP_STEPS // STEPS_REBUILT_A_STEP
"""What a stream may have paid ahead: one rebuild, so that the last few rows of a backfill do not wait."""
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
    warm_up = max(WARM_UP_STEPS if cache.layout.lanes else EVENT_WARM_UP_STEPS, cache.layout.ring_steps)
    return np.maximum(cache.revisions.view.first[streams] - warm_up, cache.oldest_steps(streams))


def collect(
    cache: StreamCache, streams: np.ndarray, revised: Sequence[Revised], ends: np.ndarray, *, merged: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Take in what a call revised. Return those of its streams that are due for a rebuild, and the newly stale.

    Late rows that are `merged` into their steps are routine, and no corrections. A stream whose sequence `ends` may
    never get the steps to pay with.
    """
    revisions, steps = cache.revisions.view, cache.position.view.steps
    corrected = labelled = clean = np.zeros(0, np.int64)
    if revised:
        owners, revised_steps, columns, was_known = np.array(revised).T
        clean = owners[revisions.stop[owners] == 0]
        mark(cache, owners, revised_steps, revised_steps + 1)
        np.subtract.at(cache.revisions.edit(owners).paid_at, owners, STEPS_PAID_A_VALUE)
        corrected = np.unique(owners[(was_known > 0) & (not merged)])
        labelled = owners[np.isin(columns, np.append(cache.layout.numeric_outcomes, cache.layout.categorical_outcomes))]
    if not len(stale := streams[revisions.stop[streams] > 0]):
        return stale, clean
    has_paid = revisions.paid_at[stale] <= steps[stale]
    due = np.union1d(stale[has_paid | np.isin(stale, streams[ends])], labelled)
    due = np.union1d(due, np.setdiff1d(corrected, due)[:FREE_CORRECTIONS])
    cost = steps[due] - first_steps(cache, due)
    paid_up_to = revisions.paid_at[due].clip(steps[due] - SAVED_STEPS, steps[due])
    cache.revisions.edit(due).paid_at[due] = paid_up_to + cost // STEPS_REBUILT_A_STEP
    return due, np.setdiff1d(clean, due)

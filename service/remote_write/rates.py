"""From samples to events: resent ones are left out, and counters become rates."""

from dataclasses import replace

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.intervals import SECOND


def unseen(events: Events, last: np.ndarray) -> Events:
    """Only the samples that come after all earlier ones of their series. `last` has each series' `LAST_SAMPLE`."""
    assert events.times is not None
    owners = np.repeat(np.arange(len(last)), events.counts)
    fresh = events.times > last["time"][owners]
    fresh[1:] &= (owners[1:] != owners[:-1]) | (events.times[1:] != events.times[:-1])
    counts = np.bincount(owners[fresh], minlength=len(last))
    return replace(events, counts=counts, values=events.values[fresh], times=events.times[fresh])


def advance(events: Events, last: np.ndarray, *, is_counter: bool) -> Events:
    """Move `last` past unseen samples, in place, and give their events.

    A counter's event is its increase a second since its last reading, however many were missing in between. As in
    PromQL, a fall means that it restarted from zero. Its first reading has no rate.
    """
    assert events.times is not None
    moved = events.counts > 0
    last["time"][moved] = events.times[np.cumsum(events.counts)[moved] - 1]
    if not is_counter:
        return events

    read = ~np.isnan(events.values[:, 0])
    counts = np.bincount(np.repeat(np.arange(len(last)), events.counts)[read], minlength=len(last))
    times, totals, moved = events.times[read], events.values[read, 0], counts > 0
    first, final = starts(counts)[moved], np.cumsum(counts)[moved] - 1
    earlier_times, earlier_totals = np.roll(times, 1), np.roll(totals, 1)
    earlier_times[first], earlier_totals[first] = last["total_time"][moved], last["total"][moved]
    last["total_time"][moved], last["total"][moved] = times[final], totals[final]

    rates = np.full_like(events.values, np.nan)
    with np.errstate(over="ignore"):
        found = np.where(totals < earlier_totals, totals, totals - earlier_totals) / ((times - earlier_times) / SECOND)
    rates[read, 0] = np.where((earlier_times > 0) & np.isfinite(found), found, np.nan)
    return replace(events, values=rates)

"""From samples to events: resent ones are left out, and counters become rates."""

from dataclasses import replace

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.intervals import SECOND


def unseen(events: Events, last: np.ndarray, *, is_counter: bool, takes_older: bool) -> tuple[Events, int]:
    """The samples that are no retry and can be used, and how many others cannot. `last` has each `LAST_SAMPLE`.

    A retry repeats its series' last sample. Other old samples came out of order, and only with `takes_older` can they
    do no harm if they came before after all.
    """
    assert events.times is not None
    times, owners = events.times, np.repeat(np.arange(len(last)), events.counts)
    fresh = np.ones(len(times), bool)
    fresh[1:] = (owners[1:] != owners[:-1]) | (times[1:] != times[:-1])
    is_old = times <= last["time"][owners]
    if not is_old.any():
        return events.where(fresh), 0
    is_retry = is_old & np.isin(owners, owners[times == last["time"][owners]])
    if takes_older and not is_counter:
        is_retry &= times >= last["total_time"][owners]
    fresh &= ~is_retry
    if takes_older:
        return events.where(fresh), 0
    return events.where(fresh & ~is_old), int(np.count_nonzero(fresh & is_old))


def advance(events: Events, last: np.ndarray, *, is_counter: bool) -> tuple[Events, int]:
    """Move `last` to the unseen samples, in place. Give their events, and how many had to be left out.

    A counter's event is its increase a second since its last reading, however many were missing in between. As in
    PromQL, a fall means that it restarted from zero. Its first reading has no rate, and one that is older than the
    reading before it is left out. Later ones go on from there, so a sample from a fast clock costs just one other.
    """
    assert events.times is not None
    moved = events.counts > 0
    last["time"][moved] = events.times[np.cumsum(events.counts)[moved] - 1]
    if not is_counter:
        last["total_time"][moved] = events.times[starts(events.counts)[moved]]
        return events, 0

    read = ~np.isnan(events.values[:, 0])
    counts = np.bincount(np.repeat(np.arange(len(last)), events.counts)[read], minlength=len(last))
    times, totals, moved = events.times[read], events.values[read, 0], counts > 0
    first, final = starts(counts)[moved], np.cumsum(counts)[moved] - 1
    earlier_times, earlier_totals = np.roll(times, 1), np.roll(totals, 1)
    earlier_times[first], earlier_totals[first] = last["total_time"][moved], last["total"][moved]
    last["total_time"][moved], last["total"][moved] = times[final], totals[final]

    rates = np.full_like(events.values, np.nan)
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        found = np.where(totals < earlier_totals, totals, totals - earlier_totals) / ((times - earlier_times) / SECOND)
    rates[read, 0] = np.where((earlier_times > 0) & np.isfinite(found), found, np.nan)
    events, is_backwards = replace(events, values=rates), np.zeros(len(rates), bool)
    is_backwards[read] = times <= earlier_times
    return (events.where(~is_backwards), int(is_backwards.sum())) if is_backwards.any() else (events, 0)

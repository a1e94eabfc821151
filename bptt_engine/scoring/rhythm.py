"""A fine-grained column's day and week, from a ring of quarter-hour cells.

What has come twice at a time of day is *usual* then, and raises no alarm. A cell's *departure* is how far its mean lies
from all that the same time in earlier weeks suggests.
"""

from typing import Any, NamedTuple

import numpy as np

from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.scoring.past import LARGEST, SMALLEST, median, sorted_median
from bptt_engine.state.rhythms import CELLS_A_DAY, RING_CELLS

HOUR, DAY, WEEK = CELLS_A_DAY // 24, CELLS_A_DAY, 7 * CELLS_A_DAY
LIKE_DAYS = (1, 2, 3, 4, 5, 6, 7, 14)
"""The days back that say what is usual."""
USUAL_MARGIN = 0.25
"""What is usual reaches further than what has come by this share."""
EARLY_DAYS = 3
"""Until a week is known, departures are taken from so many last days. They raise no alarm, but set the first bar."""
BAR_DAYS, LEAST_BAR_DAYS = 14, 3
UNJUDGED_CELLS = 2 * HOUR
"""The newest may be the start of what is to be judged, so they set no bar."""
TYPICAL_PEAKS, SECOND_PEAKS, USUAL_ERRORS = 5.0, 2.0, 1.5
"""A departure's bar: so many times the median and the second highest of the days' largest, and the usual error."""
STAIR_CELLS, UNLIKE_STAIRS = 2, 2.5
"""A *stair* is measured between the cells so far to either side. Like ones differ by less than that factor."""
TREAD_SHARE = 0.25
"""In the day before a stair, and in the day after, the level moves by less than this share of it."""
ROUNDING = 1e-6
"""Cells are of float32."""
FIRST_LAP = 2**15
"""That of 1970."""

OpenCell = Any
"""One record of an array of `OPEN_CELL`."""


class Ring(NamedTuple):
    cells: np.ndarray
    changed: np.ndarray
    is_live: bool
    """If not, as in the steps that lead up to a rebuild, a cell only takes the place of an older one."""


@inlined
def _lap(number: int) -> int:
    return number // RING_CELLS + FIRST_LAP


@inlined
def _is_known(cells: np.ndarray, number: int) -> bool:
    return cells[number % RING_CELLS].lap == _lap(number)


@inlined
def _mean(cells: np.ndarray, number: int) -> float:
    return cells[number % RING_CELLS].mean if _is_known(cells, number) else np.nan


@inlined
def _calm_mean(cells: np.ndarray, number: int) -> float:
    cell = cells[number % RING_CELLS]
    return cell.mean if cell.lap == _lap(number) and not cell.in_incident else np.nan


def erase(cells: np.ndarray, changed: np.ndarray, first: int, last: int) -> None:
    """Forget the cells of a stream that have these numbers, or any between."""
    numbers = (cells["lap"].max(axis=1).astype(np.int64) - FIRST_LAP) * RING_CELLS + np.arange(RING_CELLS)
    chosen = (first <= numbers) & (numbers <= last)
    cells["lap"][chosen], changed[chosen] = 0, True


@inlined
def add(cell: OpenCell, value: float, error: float, in_incident: bool) -> None:
    cell.low = min(cell.low, value) if cell.count else value
    cell.high = max(cell.high, value) if cell.count else value
    cell.leap = max(cell.leap, error)
    cell.total += value
    cell.count += 1
    cell.in_incident |= in_incident


@inlined
def is_usual(cell: OpenCell, value: float) -> bool:
    return cell.stop > 0 and cell.usual_low <= value <= cell.usual_high


@inlined
def knows_day(cell: OpenCell) -> bool:
    return cell.stop > 0 and cell.usual_low <= cell.usual_high


@inlined
def is_like_stair(change: float, stair: float) -> bool:
    return stair != 0 and 1 / UNLIKE_STAIRS < change / stair < UNLIKE_STAIRS


@inlined
def _usual_stair(cells: np.ndarray, number: int) -> float:
    """The mean of the changes at this time that led from one lasting level to another, if there are two."""
    total, count = 0.0, 0
    for days in LIKE_DAYS:
        like = number - days * DAY
        before, after = _mean(cells, like - STAIR_CELLS), _mean(cells, like + STAIR_CELLS)
        slack = TREAD_SHARE * abs(after - before)
        was_spike = abs(before - _mean(cells, like - DAY + STAIR_CELLS)) >= slack
        if abs(_mean(cells, like + DAY - STAIR_CELLS) - after) < slack and not was_spike:
            total += after - before
            count += 1
    return total / count if count > 1 else 0.0


@inner_per_row
def begin(cell: OpenCell, cells: np.ndarray, number: int, stop: int, is_young: bool) -> None:
    """Open a cell, and look up what is usual for it. A day speaks with this cell and its two neighbours."""
    lowest = low = np.inf  # Of each pair, the second is the runner-up.
    highest = high = -np.inf
    largest = leap = 0.0
    still_days, was_calm = 0, True
    for days in LIKE_DAYS:
        day_low, day_high, day_leap, is_still = np.inf, -np.inf, 0.0, False
        for like in range(number - days * DAY - 1, number - days * DAY + 2):
            if _is_known(cells, like):
                known = cells[like % RING_CELLS]
                day_low, day_high = min(day_low, known.low), max(day_high, known.high)
                day_leap, is_still = max(day_leap, known.leap), is_still or known.low == known.high
                was_calm &= not known.in_incident
        lowest, low = min(lowest, day_low), median(lowest, day_low, low)
        highest, high = max(highest, day_high), median(highest, day_high, high)
        largest, leap = max(largest, day_leap), median(largest, day_leap, leap)
        still_days += is_still
    if is_young and was_calm:  # Its only day counts, unless that alarmed.
        low, high, leap = lowest, highest, largest
    margin = USUAL_MARGIN * (high - low) + ROUNDING * abs(high) if low <= high else 0.0
    cell.usual_low = low - (min(margin, USUAL_MARGIN * low) if low >= 0 else margin)
    cell.usual_high = high + margin
    cell.usual_leap = (1 + USUAL_MARGIN) * leap
    cell.usually_still = still_days > 1
    cell.usual_stair = _usual_stair(cells, number)
    cell.number, cell.stop = number, stop
    cell.total = cell.count = cell.leap = 0.0
    cell.in_incident = False


@inlined
def excuse_nothing(cell: OpenCell) -> None:
    cell.usual_low, cell.usual_high, cell.usual_leap = np.inf, -np.inf, 0.0


@inlined
def _nearer(best: float, mean: float, low: float, high: float) -> float:
    """The lesser of a distance, which may be NaN, and that of the mean from a range."""
    distance = mean - median(low, mean, high)
    return best if abs(best) <= abs(distance) else distance


@inlined
def _calm_range(cells: np.ndarray, number: int) -> tuple[float, float]:
    """Of a cell's mean and its neighbours', since no morning comes at quite the same time."""
    low = high = _calm_mean(cells, number)
    for neighbour in (number - 1, number + 1):
        mean = _calm_mean(cells, neighbour)
        if not np.isnan(low + mean):
            low, high = min(low, mean), max(high, mean)
    return low, high


@inner_per_row
def _weekly_departure(cells: np.ndarray, number: int, mean: float) -> float:
    """An earlier week counts as it was, and as moved or scaled to the last days. Without those, it cannot judge."""
    best, can_judge = np.nan, False
    for week in (WEEK, 2 * WEEK):
        low, high = _calm_range(cells, number - week)
        if np.isnan(low):
            continue
        best = _nearer(best, mean, low, high)
        for day in (DAY, 2 * DAY):
            now, then = _calm_mean(cells, number - day), _calm_mean(cells, number - day - week)
            if not np.isnan(now - then):
                best, can_judge = _nearer(best, mean, low + now - then, high + now - then), True
                if min(now, then) > 0:
                    best = _nearer(best, mean, low * now / then, high * now / then)
                break
    return best if can_judge else np.nan


@inner_per_row
def _daily_departure(cells: np.ndarray, number: int, mean: float) -> float:
    best = np.nan
    for days in range(1, EARLY_DAYS + 1):
        low, high = _calm_range(cells, number - days * DAY)
        if not np.isnan(low):
            best = _nearer(best, mean, low, high)
    return best


@inlined
def _lasting(first: float, second: float) -> float:
    """What two departures in a row have in common."""
    return min(abs(first), abs(second)) if first * second > 0 else 0.0


@inner_per_row
def _departure_bar(cells: np.ndarray, number: int, peaks: np.ndarray) -> float:
    """From each recent day of which half is known."""
    days, newest = 0, number - UNJUDGED_CELLS
    for day in range(BAR_DAYS):
        peak, count, previous = 0.0, 0, np.nan
        for earlier in range(newest - (day + 1) * DAY, newest - day * DAY):
            departure = np.nan if np.isnan(_calm_mean(cells, earlier)) else cells[earlier % RING_CELLS].departure
            peak, previous = max(peak, _lasting(previous, departure)), departure
            count += not np.isnan(departure)
        if 2 * count >= DAY:
            peaks[days] = peak
            days += 1
    if days < LEAST_BAR_DAYS:
        return np.inf
    typical = sorted_median(peaks, days)
    return max(TYPICAL_PEAKS * typical, SECOND_PEAKS * peaks[days - 2])


@inner_per_row
def close(cell: OpenCell, ring: Ring, least: float, scratch: np.ndarray) -> float:
    """Put the open cell into the ring, and return the excess of its departure, which must be at least `least`."""
    cells, number, previous = ring.cells, cell.number, cell.departure
    cell.departure = 0.0
    if not cell.count:
        return 0.0
    mean = cell.total / cell.count
    weekly = _weekly_departure(cells, number, mean)
    stored = cells[number % RING_CELLS]
    if ring.is_live or stored.lap < _lap(number):
        stored.low, stored.high, stored.mean, stored.leap = cell.low, cell.high, mean, cell.leap
        stored.departure = _daily_departure(cells, number, mean) if np.isnan(weekly) else weekly
        stored.lap, stored.in_incident = _lap(number), cell.in_incident
        ring.changed[number % RING_CELLS] = True
    if np.isnan(weekly):
        return 0.0
    cell.departure = median(-LARGEST, weekly, LARGEST)
    lasting = _lasting(previous, weekly)
    if lasting < max(least, ROUNDING * abs(mean), SMALLEST) or number < cell.quiet_until:
        return 0.0
    return lasting / max(_departure_bar(cells, number, scratch), least, SMALLEST)


@inner_per_row
def day_level(cells: np.ndarray, number: int) -> float:
    """The mean of the day that ends with this cell. NaN if more than an hour of it is unknown."""
    total, count = 0.0, 0
    for earlier in range(number + 1 - DAY, number + 1):
        if _is_known(cells, earlier):
            total += cells[earlier % RING_CELLS].mean
            count += 1
    return total / count if count >= DAY - HOUR else np.nan

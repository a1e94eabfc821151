"""A lane's past as the decoder sees it: on the wall clock, since its last break, cleaned, and in its own unit."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.history import (
    LARGEST,
    SMALLEST,
    History,
    Lane,
    Origin,
    clipped,
    insert_in_order,
    middle_of,
    on_wall_clock,
    value_at,
)
from bptt_engine.forecasting.features.wild import WILD_RANGES
from bptt_engine.jit import inlined, inner, inner_per_row

LEAST_STRETCH = 16
"""Steps that show a series' range."""
FILL_FADE = 0.9
"""A hole follows the last season, at a distance from it that fades by this much a step."""
UNIT_BLOCKS, UNIT_BLOCK_STEPS = 15, 16
LATE_STEPS, LATE_SHARE = 4, 0.25
"""The unit is at least this share of the mean change that the last two runs of so many steps both had."""
FARTHEST_ZERO = 1e12
MOST_GROWTH = 3.0
"""What is copied from the past is scaled up by no more than this."""
LEAST_RATIO = 0.02
"""It keeps the log of a ratio finite."""
VALUE_BOUND, ERROR_BOUND = 1e6, 40.0
"""In units. Errors are clipped so that one break in a series does not drown their mean."""
LIMIT_VISITS, LIMIT_SHARE, LIMIT_STEPS = 3, 0.02, 12
"""An extreme is a floor or a ceiling if the series came back to it so often, for this share and number of steps."""


class Context(NamedTuple):
    values: np.ndarray
    """(steps,) float32: distances from the newest, in units."""
    sums: np.ndarray
    """(steps + 1,) float64: of the values before each."""
    anchor: float
    """The newest value."""
    unit: float
    """The usual size of a change; zero if there was none."""
    zero: float
    """Where zero lies, in units; NaN if the series has been below it."""


class Ahead(NamedTuple):
    """One step ahead of an origin, with its parts of `Origins` to fill in."""

    horizon: int
    """On the wall clock."""
    scale: float
    features: np.ndarray
    levels: np.ndarray
    effects: np.ndarray
    sources: np.ndarray
    marks: np.ndarray


@inner
def gather(history: History, origin: Origin) -> np.ndarray:
    """The values up to and with the origin, from the first that is not missing."""
    lane, newest, era, oldest = origin
    values, first = history.ring[lane.row, lane.column], oldest
    while first <= newest and np.isnan(value_at(values, on_wall_clock(first, era), oldest, newest + 1)):
        first += 1
    past = np.empty(newest + 1 - first)
    moved = min(max(era.began - first, 0), len(past)) if era.jump else 0
    for index in range(moved):
        past[index] = value_at(values, on_wall_clock(first + index, era), oldest, newest + 1)
    while moved < len(past):  # The rest lies in one or two runs of the ring, which copy fast.
        run, rest = values[(first + moved) & (len(values) - 1) :], past[moved:]
        for index in range(min(len(run), len(rest))):
            rest[index] = clipped(run[index], LARGEST)
        moved += len(run)
    return past


@inner_per_row
def _stretch_apart(past: np.ndarray, first: int, direction: int, least: int) -> int:
    """The length of a stretch, from one end, that all other values lie far out from. Zero if there is none."""
    low, high, length = np.inf, -np.inf, 0
    while length < len(past):
        value = past[first + direction * length]
        if value < low or value > high:
            if length >= least and max(low - value, value - high) > WILD_RANGES * (high - low) and high >= low:
                break
            low, high = min(low, value), max(high, value)
        length += 1
    margin = WILD_RANGES * (high - low)
    for beyond in range(length, len(past)):
        if low - margin <= past[first + direction * beyond] <= high + margin:
            return 0
    return length if length < len(past) and (high > low or direction > 0) else 0


@inner_per_row
def last_break(past: np.ndarray, lane: Lane) -> int:
    """Where the series became another one, as after a change of unit, and has since lasted for two seasons."""
    settled = max(2 * lane.short, LEAST_STRETCH)
    recent = _stretch_apart(past, len(past) - 1, -1, settled)
    if recent:
        return len(past) - recent
    early = _stretch_apart(past, 0, 1, LEAST_STRETCH)
    return early if len(past) - early >= settled else 0


@inner_per_row
def limits(past: np.ndarray) -> tuple[float, float]:
    """The floor and the ceiling that the values show. Zero is the floor of a series that has never been below it."""
    lowest, highest = np.inf, -np.inf
    for value in past:
        lowest = value if value < lowest else lowest
        highest = value if value > highest else highest
    floor = lowest if _is_limit(past, lowest) else 0.0 if lowest >= 0 else -np.inf
    return floor, highest if _is_limit(past, highest) else np.inf


@inlined
def _is_limit(past: np.ndarray, extreme: float) -> bool:
    stays = visits = 0
    for index in range(1, len(past)):
        stays += past[index] == extreme
        visits += (past[index] == extreme) & (abs(past[index - 1] - extreme) > 0)
    return visits >= LIMIT_VISITS and stays >= max(LIMIT_SHARE * len(past), LIMIT_STEPS)


@inner_per_row
def fill(past: np.ndarray, season: int, floor: float) -> None:
    distance, first = np.nan, 0
    while np.isnan(past[first]):
        first += 1
    for index in range(first):
        past[index] = past[first]
    for index in range(1, len(past)):
        if not np.isnan(past[index]):
            distance = np.nan
        elif not 0 < season < index:
            past[index] = past[index - 1]
        else:
            distance = FILL_FADE * (past[index - 1] - past[index - 1 - season] if np.isnan(distance) else distance)
            past[index] = max(past[index - season] + distance, floor)


@inlined
def _mean_change(past: np.ndarray, first: int, stop: int) -> float:
    total = 0.0
    for index in range(first, stop):
        total += abs(past[index] - past[index - 1])
    return total / max(stop - first, 1)


@inner
def normalize(past: np.ndarray, never_negative: bool) -> Context:
    """The unit is the median over recent blocks of the mean change, or for a series mostly at rest the mean of all."""
    ordered, count = np.empty(UNIT_BLOCKS), 0
    for block in range(min(UNIT_BLOCKS, (len(past) - 1) // UNIT_BLOCK_STEPS)):
        stop = len(past) - block * UNIT_BLOCK_STEPS
        count = insert_in_order(ordered, count, _mean_change(past, stop - UNIT_BLOCK_STEPS, stop))
    unit, anchor = middle_of(ordered, count), past[-1]
    if count > 2:  # A series that has lately grown a great deal must not be measured by its small past.
        middle = len(past) - LATE_STEPS
        lately = min(_mean_change(past, middle - LATE_STEPS, middle), _mean_change(past, middle, len(past)))
        unit = max(unit, LATE_SHARE * lately)
    if unit < SMALLEST:
        unit = _mean_change(past, 1, len(past))
    values, sums = np.zeros(len(past), np.float32), np.zeros(len(past) + 1)
    if unit < SMALLEST:
        return Context(values, sums, anchor, 0.0, np.nan)
    for index in range(len(past)):
        values[index] = clipped((past[index] - anchor) / unit, VALUE_BOUND)
    for index in range(len(past)):
        sums[index + 1] = sums[index] + values[index]
    return Context(values, sums, anchor, unit, max(-anchor / unit, -FARTHEST_ZERO) if never_negative else np.nan)


@inlined
def mean_until(sums: np.ndarray, last: int, steps: int) -> float:
    """Of up to `steps` values that end with `last`."""
    first = max(last + 1 - steps, 0)
    return (sums[last + 1] - sums[first]) / (last + 1 - first)


@inlined
def mean_around(sums: np.ndarray, middle: int, reach: int) -> float:
    first, stop = max(middle - reach, 0), min(middle + reach + 1, len(sums) - 1)
    return (sums[stop] - sums[first]) / (stop - first)


@inlined
def growth_since(context: Context, then: float, now: float) -> float:
    """The factor between two levels of a series that is never negative, and else one."""
    return min((now - context.zero) / (then - context.zero), MOST_GROWTH) if then > context.zero else 1.0


@inner_per_row
def mean_error(actual: np.ndarray, predicted: np.ndarray, lag: int, steps: int, shift: float, bound: float) -> float:
    """Over the last `steps`, of forecasting each value as `predicted` of `lag` steps earlier, plus `shift`."""
    count = min(steps, len(actual) - lag)
    later, earlier = actual[len(actual) - count :], predicted[len(actual) - count - lag :]
    total, added, most = np.float32(0), np.float32(shift), np.float32(bound)
    for index in range(count):
        error = abs(later[index] - earlier[index] - added)
        total += error if error < most else most
    return float(total) / max(count, 1)


@inner_per_row
def recent_median(values: np.ndarray, steps: int, scratch: np.ndarray) -> float:
    count = 0
    for index in range(max(len(values) - steps, 0), len(values)):
        count = insert_in_order(scratch, count, values[index])
    return middle_of(scratch, count)


@inlined
def squashed(value: float) -> float:
    return np.sign(value) * np.log1p(abs(value))


@inlined
def log_ratio(size: float, reference: float) -> float:
    return np.log(size / reference + LEAST_RATIO)

"""Slow, steady climbs, which the forecast and the bars would follow without a murmur.

A column's *level* is its mean over a period that holds whole seasons. It is taken anew at each *hop*, a quarter of a
period. A *climb* is a run of like rises, or of like falls.
"""

from typing import Any

import numpy as np

from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.scoring.past import LARGEST, SMALLEST, Past, value_at

HOPS_A_PERIOD = 4
LEAST_PERIOD, MOST_SHORT_PERIOD, MOST_PERIOD = 128, 512, 2048
SECOND_PERIOD_TIMES, LAST = 4, 2
LEAST_RISES = 7
"""One step in the values, as from a weekend or an outage, makes five at most."""
UNLIKE_PACE, SLACK = 3.0, 1.5
"""A climb ends with a rise that is so many times more or less than its mean, give or take so many usual rises."""
WARM_UP_HOPS, USUAL_HOPS, RECORD_HOPS = 5, 32, 512
CHANCE, RECORDS, USUAL_ERRORS = 11.0, 2.0, 3.0
"""A climb alarms once it is so many times as steep as usual, as long as any before, and as large as the noise."""
CAUTIOUS_HOPS = 8
"""The first of those is higher by this number over that of the hops seen."""

Leak = Any
"""One record of an array of `LEAK`."""


@inlined
def periods(short: int, long: int) -> tuple[int, int, int]:
    """Those over which a column with these seasons is followed; zero where there are fewer."""
    season = long if 0 < long <= MOST_SHORT_PERIOD else short if 0 < short <= MOST_PERIOD else 1
    first = -(-LEAST_PERIOD // season) * season
    second = SECOND_PERIOD_TIMES * first
    return first, second if second <= MOST_PERIOD else 0, long if first < long <= MOST_PERIOD else 0


@inner_per_row
def level_of(past: Past, step: int, period: int) -> float:
    """Of the period that ends with this step. NaN if more than a few of its values are missing."""
    total, count = 0.0, 0
    for earlier in range(step + 1 - period, step + 1):
        value = value_at(past, earlier)
        if not np.isnan(value):
            total += value
            count += 1
    return total / count if count >= period - period // HOPS_A_PERIOD and step + 1 - period >= past.oldest else np.nan


@inner_per_row
def follow(leak: Leak, level: float, usual_error: float, min_change: float) -> float:
    """Take in a hop, and return the excess of the climb that it is part of."""
    had_level, leak.has_level = leak.has_level, not np.isnan(level)
    if not (had_level and leak.has_level):
        leak.level = leak.origin = level if leak.has_level else leak.level
        leak.rises = 0
        return 0.0
    rise, climbed = level - leak.level, leak.level - leak.origin
    pace, onward = abs(climbed) / max(leak.rises, 1), rise * np.sign(climbed)
    slack = SLACK * leak.usual_before * (leak.rises >= HOPS_A_PERIOD)
    if not (leak.rises and pace / UNLIKE_PACE - slack < onward < pace * UNLIKE_PACE + slack):
        if leak.rises >= LEAST_RISES:
            leak.record = max(leak.record, min(abs(climbed), LARGEST))
        caution = 1 + CAUTIOUS_HOPS / max(leak.hops, 1)
        leak.usual_before = max(caution * leak.usual_rise, SMALLEST) if leak.hops >= WARM_UP_HOPS else 0.0
        leak.origin, leak.rises = leak.level, 0
    leak.level = level
    leak.rises += 1
    leak.hops += 1
    leak.record *= 1 - 1 / RECORD_HOPS
    is_trusted = leak.hops > WARM_UP_HOPS and leak.usual_rise > 0
    size = min(abs(rise), UNLIKE_PACE * leak.usual_rise if is_trusted else LARGEST)
    leak.usual_rise += (size - leak.usual_rise) / min(leak.hops, USUAL_HOPS)

    climb = abs(level - leak.origin)
    if leak.rises < LEAST_RISES or not leak.usual_before or climb < min_change:
        return 0.0
    return climb / max(
        CHANCE * leak.usual_before * np.sqrt(leak.rises), RECORDS * leak.record, USUAL_ERRORS * usual_error
    )


@inlined
def accept(leak: Leak) -> None:
    """The present climb alarms no more."""
    leak.usual_before = 0.0

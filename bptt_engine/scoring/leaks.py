"""Slow, steady climbs, which the forecast and the bars would follow without a murmur.

A column's *level* is its mean over a period that holds whole seasons. It is taken anew at each *hop*, a quarter of a
period. A *climb* is a run of like rises, or of like falls.
"""

from typing import Any

import numpy as np

from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.scoring.past import LARGEST, SMALLEST, Past, mean_before

HOPS_A_PERIOD = 4
LEAST_PERIOD, MOST_PERIOD = 128, 2048
MOST_FIRST_SEASON = 512
"""A column is followed over up to three periods. The first holds its longest season, unless that is longer."""
SECOND_PERIOD_TIMES = 4
LAST = 2
"""The index of the third, which is a long season, or a fine-grained stream's day."""
LEAST_SHARE_KNOWN = 0.75
"""Of a period's values, for it to have a level."""
LEAST_RISES = 7
"""One step in the values, as from a weekend or an outage, makes five at most."""
UNLIKE_PACE, SLACK = 3.0, 1.5
"""A climb ends with a rise that is so many times more or less than its mean, give or take so many usual rises."""
WARM_UP_HOPS = 5
USUAL_HOPS, RECORD_HOPS = 32, 512
"""How far the usual rise looks back, and the longest climb."""
CHANCE, RECORDS, USUAL_ERRORS = 11.0, 2.0, 3.0
"""A climb alarms once it is so many times as steep as usual, as long as any before, and as large as the noise."""
CAUTIOUS_HOPS = 8
"""The first of those is higher by this number over that of the hops seen."""

Leak = Any
"""One record of an array of `LEAK`."""


@inlined
def periods(past: Past) -> tuple[int, int, int]:
    """Those over which a column is followed; zero where there are fewer."""
    short, long = past.short, past.long
    season = long if 0 < long <= MOST_FIRST_SEASON else short if 0 < short <= MOST_PERIOD else 1
    first = -(-LEAST_PERIOD // season) * season
    second = SECOND_PERIOD_TIMES * first
    return first, second if second <= MOST_PERIOD else 0, long if first < long <= MOST_PERIOD else 0


@inlined
def level_of(past: Past, step: int, period: int) -> float:
    """Of the period that ends with this step, or NaN."""
    if step + 1 - period < past.oldest:
        return np.nan
    return mean_before(past, step + 1, period, int(np.ceil(LEAST_SHARE_KNOWN * period)))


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

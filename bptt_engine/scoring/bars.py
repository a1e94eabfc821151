"""What is ordinary for a numeric column.

A column is watched through a few *signals*. Each has a *bar*, above its usual size and above its *record*: the highest
peak that it has reached twice. Peaks are taken over *blocks* of steps, and an incident's start is one block, so that
no single incident becomes normal. A signal's *excess* is its ratio to its bar.
"""

from typing import Any, NamedTuple

import numpy as np

from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.scoring.past import SMALLEST, median
from bptt_engine.state.watching import SIGNALS

ERROR, HIGH, LOW, SHIFT, UNREST, BIAS, STUCK = range(SIGNALS)
"""The forecast's error; how far the value lies above or below its centre; that distance, the error's size and its
sign, each smoothed; and how long the value has not changed."""
USUAL_TIMES = (6.5, 5.0, 5.0, 5.0, 2.4, 4.0, 4.0)
"""A bar is at least this many times its signal's usual size, which Gaussian noise all but never reaches."""
LEAST_BIAS, MOST_BIAS = 0.5, 3.0
"""The lowest bar of the bias, and the most that a step adds to it, in halves of the forecast's band."""
LEAST_STUCK_STEPS = 20
MARGIN = 1.25
"""How far a bar stands above the record."""
MOST_GROWTH = 2.0
"""A block lifts a record to at most this many bars, so that a huge incident must recur often to become normal."""
OUTGROWN_SHARE = 0.25
"""Unless the errors of more than this share of its steps pass their bar: then the column has a new scale."""
SMOOTH_RATE, BIAS_RATE = 1 / 16, 1 / 64
USUAL_BLOCKS, CENTRE_BLOCKS = 16, 32
"""How far usual sizes look back, and the centre."""
MEMORY_STEPS = 10_000
"""Over which peaks fade."""
YOUNG_ERROR_LIVES = 4.0
"""The errors of a model that had seen little say little about it now, so they fade in so many times its age."""
BLOCK_STEPS = 24
QUIET_STEPS = 60
"""After an alarm: the rest of its block, and the time for which it holds others back."""
SPIKE_TIMES, REBOUND_STEPS = 2.0, 8
"""An error of so many times the highest keeps its block open for so many steps."""
SETTLING, WARM_UP = 16, 100
"""Values that only place the centre, and values before the first alarm."""
START_STEPS, WILD_START = 300, 20.0
"""Within a stream's first so many steps, warm-up begins again if the record distance is so many times a block's."""
CAUTIOUS_STEPS = 60
"""Bars are higher by this number over that of the values seen."""
EARLY_SEASONS, EARLY_CAUTION = 2, 2.0
"""Until so many of a column's shortest seasons have passed, bars are so many times as high."""
ROUNDING = 1e-13
CROWD_MARGIN, CROWD_FLOOR = 0.2, 0.04
"""How much a record's bar and a usual size's rise for each nat of the number of columns."""
STANDS_OUT_FROM, MOST_STANDING_OUT = 0.5, 3.0
"""The first of those rises from this share of the second on, and by up to so many times as much."""
LIGHT_TAIL, TAIL_POWER, HEAVIEST = 1.35, 1.5, 1.7
"""A Gaussian's worst 1% of errors begin about so many times as far out as its worst 5%. Where they begin further out,
by up to so many times, bars for single steps rise by a power of that. These were fitted on generated noise."""
SHIFT_CLIP = 0.6
"""A step counts towards a shift with at most this share of the record distance, so that a lone spike makes none."""
RESTING_STEPS, CLUSTER_STEPS = 9, 4
"""A column that has twice kept still for so long has its events in clusters: so many in a row are no unrest."""

Detector = Any
"""One record of an array of `DETECTOR`."""


class Excesses(NamedTuple):
    error: float
    unrest: float
    level: float
    stuck: float


@inlined
def _excess(detector: Detector, signal: int, size: float, change: float, min_change: float) -> float:
    """`change` is how much the signal stands for, in the column's own unit."""
    return 0.0 if change < min_change else size * detector.inverse_bar[signal]


@inlined
def watch(detector: Detector, value: float, error: float, deviation: float, min_change: float) -> Excesses:
    """Take in a step."""
    distance, full_error = value - detector.centre, error
    if detector.missed:  # The forecast had further to reach.
        error /= np.sqrt(1 + detector.missed)
    reach = SHIFT_CLIP * max(detector.record[HIGH], detector.record[LOW]) or np.inf
    detector.shift += SMOOTH_RATE * (median(-reach, distance, reach) - detector.shift)
    detector.unrest += SMOOTH_RATE * (np.sqrt(error) - detector.unrest)  # Many errors outweigh one large one.
    detector.bias += BIAS_RATE * (median(-MOST_BIAS, deviation, MOST_BIAS) - detector.bias)
    detector.repeats = detector.repeats + 1 if value == detector.previous else 0
    signals: Any = (
        np.float32(error),
        np.float32(max(distance, 0.0)),
        np.float32(max(-distance, 0.0)),
        abs(detector.shift),
        detector.unrest * detector.unrest,
        abs(detector.bias),
        np.sqrt(detector.repeats),
    )
    peak, total, record = detector.peak, detector.total, detector.record
    if error > max(peak[ERROR], SPIKE_TIMES * detector.highest[ERROR]) and detector.length < QUIET_STEPS:
        # Even where no alarm can be raised yet, a spike and its rebound must share a block.
        detector.extension = max(detector.extension, detector.length + REBOUND_STEPS - BLOCK_STEPS)
    for signal in range(SIGNALS):
        peak[signal] = max(peak[signal], signals[signal])
        total[signal] += signals[signal]
    detector.length += 1
    detector.beyond += error * detector.inverse_bar[ERROR] > 1

    side = HIGH if distance > 0 else LOW
    shifted = max(signals[SHIFT] - record[SHIFT], 0.0)
    level = max(
        _excess(detector, side, abs(distance), max(abs(distance) - record[side], full_error), min_change),
        _excess(detector, SHIFT, signals[SHIFT], shifted, min_change),
        _excess(detector, BIAS, signals[BIAS], shifted, min_change),
    )
    return Excesses(
        _excess(detector, ERROR, error, full_error, min_change),
        _excess(detector, UNREST, signals[UNREST], min(signals[UNREST], full_error), min_change),
        level,
        _excess(detector, STUCK, signals[STUCK], record[ERROR], min_change),
    )


@inlined
def clear_block(detector: Detector) -> None:
    for signal in range(SIGNALS):
        detector.peak[signal] = detector.total[signal] = 0
    detector.length = detector.extension = detector.in_incident = detector.beyond = 0


@inlined
def spread(detector: Detector) -> float:
    """About how far the block's values lie from their own mean. NaN if they have kept still."""
    peak, total = detector.peak, detector.total
    if peak[STUCK] ** 2 > detector.length / 2:
        return np.nan
    return max(peak[HIGH], peak[LOW]) - abs(total[HIGH] - total[LOW]) / detector.length


@inlined
def start_again(detector: Detector) -> None:
    """The highest peaks stay, so that spikes which do recur are soon known again."""
    for signal in range(SIGNALS):
        detector.record[signal] = detector.usual[signal] = detector.inverse_bar[signal] = 0
    detector.shift = detector.unrest = detector.bias = detector.seen = detector.blocks = 0


@inlined
def scale(detector: Detector, factor: float) -> None:
    for signal in (ERROR, HIGH, LOW, SHIFT, UNREST):
        detector.highest[signal] *= factor
        detector.record[signal] *= factor
        detector.usual[signal] *= factor
    detector.unrest *= np.sqrt(factor)


@inner_per_row
def close_block(detector: Detector) -> None:
    """Move the block's peaks into the records, and its means into the usual sizes and the centre."""
    peak, total, inverse_bar = detector.peak, detector.total, detector.inverse_bar
    highest, record, usual = detector.highest, detector.record, detector.usual
    length, blocks = detector.length, detector.blocks
    is_outgrown = detector.beyond > OUTGROWN_SHARE * length and not detector.in_incident
    has_only_rested = record[HIGH] == 0 and record[LOW] == 0
    for signal in range(SIGNALS):
        memory = min(YOUNG_ERROR_LIVES * detector.seen, MEMORY_STEPS) if signal in (ERROR, UNREST) else MEMORY_STEPS
        fade = 1 - BLOCK_STEPS / (memory + BLOCK_STEPS)
        twice = min(peak[signal], fade * highest[signal])
        if record[signal] > 0 and inverse_bar[signal] > 0 and not (is_outgrown or has_only_rested):
            twice = min(twice, MOST_GROWTH / inverse_bar[signal])
        record[signal] = max(fade * record[signal], twice)
        highest[signal] = max(fade * highest[signal], peak[signal])
    if is_outgrown:
        blocks = 0
    reach = max(record[HIGH], record[LOW])
    move = median(-reach, (total[HIGH] - total[LOW]) / length, reach) / min(blocks + 1, CENTRE_BLOCKS)
    for signal in range(SIGNALS):
        mean = min(total[signal] / length, reach if signal in (HIGH, LOW) else record[signal])
        usual[signal] += (mean - usual[signal]) / median(1, blocks, USUAL_BLOCKS)
    detector.centre += move
    # What lingers of an incident in the averages must not count as a second one.
    detector.shift = median(-record[SHIFT], detector.shift - move, record[SHIFT])
    detector.unrest = min(detector.unrest, np.sqrt(record[UNREST]))
    detector.blocks = min(blocks + 1, CENTRE_BLOCKS)
    clear_block(detector)


@inner_per_row
def set_bars(detector: Detector, is_early: bool, crowd_nats: float) -> None:
    """`crowd_nats` is the log of the number of columns: each must be that much rarer for the stream to alarm."""
    if detector.seen < WARM_UP:
        return
    record, usual = detector.record, detector.usual
    caution = (1 + CAUTIOUS_STEPS / detector.seen) * (EARLY_CAUTION if is_early else 1)
    rounding = max(ROUNDING * abs(detector.centre), SMALLEST)
    heaviness = median(1.0, detector.edges[2] / detector.edges[1] / LIGHT_TAIL, HEAVIEST) ** TAIL_POWER
    for signal in range(SIGNALS):
        bar, floor = MARGIN * record[signal], USUAL_TIMES[signal] * usual[signal]
        if signal in (HIGH, LOW):  # The margin is a share of the whole range.
            bar += (MARGIN - 1) * record[HIGH + LOW - signal]
            floor = USUAL_TIMES[signal] * (usual[HIGH] + usual[LOW])
        if signal in (ERROR, HIGH, LOW):
            bar *= heaviness
        # The further a record stands out, the heavier the tail that it came from.
        standing_out = median(0.0, bar / (STANDS_OUT_FROM * floor + SMALLEST) - 1, MOST_STANDING_OUT)
        bar *= 1 + CROWD_MARGIN * crowd_nats * standing_out
        floor *= 1 + CROWD_FLOOR * crowd_nats
        if signal == SHIFT and detector.blocks < USUAL_BLOCKS:  # At a new scale, its clip keeps it from learning.
            floor = max(floor, SMOOTH_RATE * max(record[HIGH], record[LOW]))
        if signal == UNREST and record[STUCK] ** 2 > RESTING_STEPS:
            floor = max(floor, (CLUSTER_STEPS * SMOOTH_RATE) ** 2 * record[ERROR])
        least = LEAST_BIAS if signal == BIAS else np.sqrt(LEAST_STUCK_STEPS) if signal == STUCK else rounding
        detector.inverse_bar[signal] = 1 / (caution * max(bar, floor, least))


@inlined
def is_block_full(detector: Detector, alarming: bool) -> bool:
    if alarming and not detector.in_incident:
        detector.in_incident = 1
        detector.extension = detector.length + QUIET_STEPS - BLOCK_STEPS
    return detector.length >= BLOCK_STEPS + detector.extension


@inlined
def move_to(detector: Detector, value: float) -> None:
    """Take a new level as ordinary, if the blocks have not yet."""
    record = detector.record
    if abs(detector.shift) > record[SHIFT] or not -record[LOW] <= value - detector.centre <= record[HIGH]:
        detector.centre, detector.shift, detector.bias = value, 0.0, 0.0
        clear_block(detector)

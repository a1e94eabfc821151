"""How surprising each step was, and whether it begins an incident.

A numeric column is watched through a few *signals*. Each has a *bar*, above its usual size and above its *record*: the
highest peak that it has reached twice. Peaks are taken over *blocks* of steps, and an incident's start is one block,
so that no single incident becomes normal. A step's *excess* is the largest ratio of a signal to its bar.
"""

from typing import NamedTuple

import numpy as np

from bptt_engine.jit import inlined, kernel
from bptt_engine.models.task import Predictions, Span
from bptt_engine.state.layout import SIGNALS, Detectors

ERROR, HIGH, LOW, SHIFT, UNREST, BIAS, STUCK = range(SIGNALS)
"""The forecast's error; how far the value lies above or below its centre; that distance, the error's size and its
sign, each smoothed; and how long the value has not changed."""
USUAL_TIMES = (6.5, 5.0, 5.0, 5.0, 2.4, 4.0, 4.0)
"""A bar is at least this many times its signal's usual size, which Gaussian noise all but never reaches."""
LEAST_BIAS, LEAST_STUCK_STEPS = 0.5, 20
MARGIN = 1.25
"""How far a bar stands above the record."""
MOST_GROWTH = 2.0
"""A block lifts a record to at most this many bars, so that a huge incident must recur often to become normal."""
SMOOTH_RATE, BIAS_RATE = 1 / 16, 1 / 64
USUAL_BLOCKS, CENTRE_BLOCKS, MEMORY_STEPS = 16, 32, 10_000
BLOCK_STEPS, QUIET_STEPS, REBOUND_STEPS = 24, 60, 8
SETTLING, WARM_UP = 16, 100
"""Values that only place the centre, and values before the first alarm."""
SMALLEST, LARGEST = 1e-30, 1e30  # Sums and inverses must fit float32.

TAILS = (0.4, 0.05, 0.01)
"""A number's error is ranked against running estimates of the sizes that these shares of its errors exceed."""
TAIL_NATS = tuple(-np.log(TAILS))

LEAST_CATEGORY_NATS, CATEGORY_SPREADS = 7.0, 7.0
CATEGORY_WARM_UP, CATEGORY_MEMORY, NOVEL_AFTER = 256, 5000, 500


class Past(NamedTuple):
    """What the detector reads of each cached stream."""

    ring: np.ndarray
    sequence_start: np.ndarray
    seasons: np.ndarray
    lookback: int


class Columns(NamedTuple):
    predicted: np.ndarray
    is_category: np.ndarray
    """For each of those."""
    known: np.ndarray
    """For every column, the ids that the network knows."""
    usual_surprises: np.ndarray
    """For each predicted column of categories."""


class Rules(NamedTuple):
    mature: bool
    learning: bool
    threshold: float


@inlined
def _median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@inlined
def _surprise(detector: np.void, size: float) -> float:
    """Minus the log of the share of errors at least this large. Then learn from this one."""
    edges, pace = detector["edges"], max(24 / (detector["seen"] + 150), 0.025)
    below, below_nats, lower, lower_nats, rise, run = 0.0, 0.0, 0.0, 0.0, 0.0, 1.0
    for rung in range(len(TAILS)):
        edge = max(edges[rung] or 0.6 * TAIL_NATS[rung], 1.05 * below)
        if size > below:
            lower, lower_nats, rise, run = below, below_nats, TAIL_NATS[rung] - below_nats, edge - below
        leap = 2.0 if size > 100 * edge else 1 + pace * (1 + rung) * ((size > edge) - TAILS[rung])
        edges[rung] = max(edge * leap, 1e-3)
        below, below_nats = edge, TAIL_NATS[rung]
    if size <= below:
        return lower_nats + rise * (size - lower) / run
    return below_nats + max(rise / np.log(below / lower), 1.0) * np.log(size / below)  # A Pareto tail.


@inlined
def _change(values: np.ndarray, step: int, oldest: int) -> float:
    change = values[step & (len(values) - 1)] - values[(step - 1) & (len(values) - 1)] if step > oldest else 0.0
    return 0.0 if np.isnan(change) else _median(-LARGEST, change, LARGEST)


@inlined
def _usual_change(values: np.ndarray, step: int, season: int, oldest: int) -> float:
    """The median change at this phase in the last three seasons."""
    last, second = _change(values, step - season, oldest), _change(values, step - 2 * season, oldest)
    return _median(last, second, _change(values, step - 3 * season, oldest)) if season else 0.0


@inlined
def _watch(detector: np.void, value: float, error: float, deviation: float) -> tuple[float, float]:
    """Take in a step. Return its excess, and that of its error alone."""
    distance = value - detector["centre"]
    if detector["missed"]:  # The forecast had further to reach.
        error /= np.sqrt(1 + detector["missed"])
    detector["shift"] += SMOOTH_RATE * (distance - detector["shift"])
    detector["unrest"] += SMOOTH_RATE * (np.sqrt(error) - detector["unrest"])  # Many errors outweigh one large one.
    detector["bias"] += BIAS_RATE * (_median(-3.0, deviation, 3.0) - detector["bias"])
    detector["repeats"] = detector["repeats"] + 1 if value == detector["previous"] else 0
    signals = (
        np.float32(error), np.float32(max(distance, 0.0)), np.float32(max(-distance, 0.0)), abs(detector["shift"]),
        detector["unrest"] * detector["unrest"], abs(detector["bias"]), np.sqrt(detector["repeats"]),
    )  # fmt: skip
    peak, total, inverse_bar = detector["peak"], detector["total"], detector["inverse_bar"]
    if error > max(peak[ERROR], 2 * detector["highest"][ERROR]) and detector["length"] < QUIET_STEPS:
        # Even where no alarm can be raised yet, a spike and its rebound must share a block.
        detector["extension"] = max(detector["extension"], detector["length"] + REBOUND_STEPS - BLOCK_STEPS)
    excess = 0.0
    for signal in range(SIGNALS):
        peak[signal] = max(peak[signal], signals[signal])
        total[signal] += signals[signal]
        excess = max(excess, signals[signal] * inverse_bar[signal])
    detector["length"] += 1
    return excess, error * inverse_bar[ERROR]


@inlined
def _close_block(detector: np.void) -> None:
    """Move the block's peaks into the records, and its means into the usual sizes and the centre."""
    peak, total, inverse_bar = detector["peak"], detector["total"], detector["inverse_bar"]
    highest, record, usual = detector["highest"], detector["record"], detector["usual"]
    length, blocks = detector["length"], detector["blocks"]
    for signal in range(SIGNALS):
        # The errors of a model that had seen little say little about it now.
        memory = min(4.0 * detector["seen"], MEMORY_STEPS) if signal in (ERROR, UNREST) else MEMORY_STEPS
        fade = 1 - BLOCK_STEPS / (memory + BLOCK_STEPS)
        twice = min(peak[signal], fade * highest[signal])
        if record[signal] > 0 and inverse_bar[signal] > 0:
            twice = min(twice, MOST_GROWTH / inverse_bar[signal])
        record[signal] = max(fade * record[signal], twice)
        highest[signal] = max(fade * highest[signal], peak[signal])
    reach = max(record[HIGH], record[LOW])
    move = _median(-reach, (total[HIGH] - total[LOW]) / length, reach) / min(blocks + 1, CENTRE_BLOCKS)
    for signal in range(SIGNALS):
        mean = min(total[signal] / length, reach if signal in (HIGH, LOW) else record[signal])
        usual[signal] += (mean - usual[signal]) / _median(1, blocks, USUAL_BLOCKS)
        peak[signal] = total[signal] = 0
    detector["centre"] += move
    # What lingers of an incident in the averages must not count as a second one.
    detector["shift"] = _median(-record[SHIFT], detector["shift"] - move, record[SHIFT])
    detector["unrest"] = min(detector["unrest"], np.sqrt(record[UNREST]))
    detector["blocks"] = min(blocks + 1, CENTRE_BLOCKS)
    detector["length"] = detector["extension"] = detector["in_incident"] = 0


@inlined
def _set_bars(detector: np.void, caution: float, crowd_nats: float) -> None:
    """`crowd_nats` is the log of the number of columns: each must be that much rarer for the stream to alarm."""
    record, usual = detector["record"], detector["usual"]
    rounding = max(1e-13 * abs(detector["centre"]), SMALLEST)
    for signal in range(SIGNALS):
        bar, floor = MARGIN * record[signal], USUAL_TIMES[signal] * usual[signal]
        if signal in (HIGH, LOW):  # The margin is a share of the whole range.
            bar += (MARGIN - 1) * record[HIGH + LOW - signal]
            floor = USUAL_TIMES[signal] * (usual[HIGH] + usual[LOW])
        if crowd_nats:  # The further a record stands out, the heavier the tail that it came from.
            bar *= 1 + 0.2 * crowd_nats * _median(0.0, 2 * bar / (floor + SMALLEST) - 1, 3.0)
            floor *= 1 + 0.04 * crowd_nats
        least = LEAST_BIAS if signal == BIAS else np.sqrt(LEAST_STUCK_STEPS) if signal == STUCK else rounding
        detector["inverse_bar"][signal] = 1 / (caution * max(bar, floor, least))


@inlined
def _keep_blocks(detector: np.void, alarming: bool, early: bool, crowd_nats: float) -> None:
    if alarming and not detector["in_incident"]:
        detector["in_incident"], detector["extension"] = 1, detector["length"] + QUIET_STEPS - BLOCK_STEPS
    if detector["length"] >= BLOCK_STEPS + detector["extension"]:
        _close_block(detector)
        if detector["seen"] >= WARM_UP:
            _set_bars(detector, (1 + 60 / detector["seen"]) * (2 if early else 1), crowd_nats)


@inlined
def _category_excess(usual: np.void, nats: float, novel: bool, pace: float, crowd_nats: float) -> float:
    """Compare a surprise with what is usual in the whole model, whose streams may each be too short to tell."""
    bar = max(usual["mean"] + CATEGORY_SPREADS * np.sqrt(usual["variance"]), LEAST_CATEGORY_NATS) + crowd_nats
    excess = nats / bar
    if novel:  # A network is slow to learn that new labels have stopped coming.
        excess = max(excess, np.log1p(usual["since_novel"]) / np.log(NOVEL_AFTER))
    usual["count"] += 1
    usual["since_novel"] = 0 if novel else usual["since_novel"] + 1
    warm = usual["count"] > CATEGORY_WARM_UP
    rate = max(4 / (usual["count"] + 3), 1 / CATEGORY_MEMORY) * (pace if warm else 1)
    distance = min(nats, bar) - usual["mean"]
    usual["mean"] += rate * distance
    usual["variance"] = (1 - rate) * (usual["variance"] + rate * distance**2)
    return excess if warm else 0.0


@inlined
def _score(alarm: np.void, excess: float, sudden: float, threshold: float, trigger: float) -> float:
    """An incident lasts until the stream has been calm for a while. Only a much worse step alarms within it."""
    score = 1 - 1 / (1 + min(excess, 1e6) ** 4)
    if alarm["quiet_steps"] > 0:
        alarm["quiet_steps"] = QUIET_STEPS if excess >= 0.9 * trigger else alarm["quiet_steps"] - 1
        if sudden <= 2 * max(alarm["worst"], trigger):
            score *= threshold / 2
        alarm["worst"] = max(0.99 * alarm["worst"], min(sudden, LARGEST))
    elif excess >= trigger:
        alarm["quiet_steps"], alarm["worst"] = QUIET_STEPS, min(max(excess, sudden), LARGEST)
    return score


@kernel
def score_steps(
    span: Span, predictions: Predictions, past: Past, columns: Columns, rules: Rules, watched: Detectors
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each new step of each stream in turn: its values, surprise, anomaly score and the column most at fault."""
    ring, sequence_start, seasons, lookback = past
    expected, deviation = predictions
    mature, learning, threshold = rules
    is_category, known, detectors = columns.is_category, columns.known, watched.columns
    total, mask = len(expected), ring.shape[2] - 1
    actual = np.empty((total, ring.shape[1]))
    surprises, scores, culprits = np.empty(total), np.empty(total), np.zeros(total, np.uint8)
    trigger, crowd_nats = min(threshold / (1 - threshold), 1e6) ** 0.25, np.log(len(columns.predicted))
    at = 0
    for place, stream in enumerate(span.streams):
        first, count = span.first[place], span.counts[place]
        season, alarm = 0, watched.incident[stream]
        for slot in range(seasons.shape[1]):
            if seasons[stream, slot] and not 0 < season < seasons[stream, slot]:
                season = seasons[stream, slot]
        if first == sequence_start[stream]:
            alarm["quiet_steps"] = 0
        for step in range(first, first + count):
            for column in range(ring.shape[1]):
                actual[at, column] = ring[stream, column, step & mask]
            surprise, worst, worst_sudden, categories = -1.0, 0.0, 0.0, 0
            for index, column in enumerate(columns.predicted):
                value, signed = actual[at, column], deviation[at, index]
                nats = excess = sudden = 0.0
                categories += is_category[index]
                if np.isnan(value):
                    nats = -1.0
                    if not is_category[index]:
                        detectors[stream, index - categories]["missed"] += 1
                elif is_category[index]:
                    if not np.isnan(signed):
                        nats = _median(0.0, signed, 1e4)
                        # A failure across the fleet must not soon become usual.
                        pace, novel = learning * (0.05 if alarm["quiet_steps"] else 1), value >= known[column]
                        excess = _category_excess(
                            columns.usual_surprises[categories - 1], nats, novel, pace, crowd_nats
                        )
                        excess = sudden = excess * mature
                else:
                    detector, value = detectors[stream, index - categories], _median(-LARGEST, value, LARGEST)
                    if not np.isnan(signed):
                        nats = _surprise(detector, min(abs(signed), LARGEST))
                        detector["seen"] += 1
                    if detector["seen"] <= SETTLING:
                        detector["centre"] = _median(detector["centre"], detector["previous"], value)
                    elif not np.isnan(signed):
                        error, ordinary = abs(value - expected[at, index]), 2.5 * detector["usual"][ERROR]
                        if error > ordinary:  # A step that moves as usual is no anomaly: the forecast echoes one.
                            oldest = max(sequence_start[stream], step - lookback)
                            usual = detector["previous"] + _usual_change(ring[stream, column], step, season, oldest)
                            error = _median(ordinary, abs(value - usual), error)
                        excess, sudden = _watch(detector, value, error, signed)
                        _keep_blocks(detector, excess >= trigger, step < 2 * season, crowd_nats)
                    detector["previous"], detector["missed"] = value, 0
                surprise, worst_sudden = max(surprise, nats), max(worst_sudden, sudden)
                if excess > worst:
                    worst, culprits[at] = excess, index
            surprises[at] = surprise if surprise >= 0 else np.nan
            scores[at] = _score(alarm, worst, worst_sudden, threshold, trigger)
            at += 1
    return actual, surprises, scores, culprits

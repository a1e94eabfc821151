"""Each new step's surprise and anomaly score, and where incidents begin and end."""

from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import DAY, MICROSECONDS, SECOND, UNKNOWN
from bptt_engine.jit import inlined, inner_per_row, kernel
from bptt_engine.models.task import Predictions, Span
from bptt_engine.scoring import incidents, numbers, rhythm, surprises
from bptt_engine.scoring.bars import QUIET_STEPS
from bptt_engine.scoring.numbers import Finding
from bptt_engine.scoring.past import Past, median, value_at
from bptt_engine.state.layout import Detectors, Position
from bptt_engine.state.rhythms import FIRST_STEP, NO_PLACE
from bptt_engine.state.watching import CALM, OPEN, OPEN_CELL, Incidents

SCORE_POWER = 4
"""A score's odds are the excess to this power."""
MOST_EXCESS, MOST_NATS = 1e6, 1e4
STILL_RESTLESS = 0.9
"""A step with this share of an alarm's excess begins the quiet time anew."""
MUCH_WORSE, WORST_FADE = 2.0, 0.99
"""In the quiet time, a step alarms at so many times the recent worst, of which each step leaves this share."""
HELD_SHARE = 0.5
"""Other scores are then scaled to at most this share of the threshold."""
PACE_IN_ALARM = 0.05
"""At which categories learn what is usual after an alarm. A failure across the fleet must not soon become so."""
UNTIMED_STEP_SECONDS = 60.0
OPENED = -1
"""A step's *turn* is this, or zero, or one more than the steps since the incident that it closes has ended."""


class Steps(NamedTuple):
    span: Span
    predictions: Predictions
    muted: np.ndarray
    thresholds: np.ndarray
    """These two for each new step of each stream in turn."""
    live_from: np.ndarray
    """For each stream, the first step whose cells replace those that its rhythm has."""
    rhythm_places: np.ndarray


class Streams(NamedTuple):
    """What is read of the cache."""

    ring: np.ndarray
    position: Position
    seasons: np.ndarray
    lookback: int
    stores_times: bool
    zone: np.ndarray


class Columns(NamedTuple):
    predicted: np.ndarray
    is_category: np.ndarray
    is_outcome: np.ndarray
    min_changes: np.ndarray
    """These three for each of those."""
    known: np.ndarray
    """For every column, the ids that the network knows."""
    usual_surprises: np.ndarray
    """For each predicted column of categories."""


class Rules(NamedTuple):
    mature: bool
    learning: bool
    accept_after_seconds: float


class Watch(NamedTuple):
    """What is changed of the cache."""

    detectors: Detectors
    incidents: Incidents
    verdicts: np.ndarray
    open_cells: np.ndarray
    cells: np.ndarray
    changed_cells: np.ndarray


class Judged(NamedTuple):
    """For each new step of each stream in turn."""

    actual: np.ndarray
    surprises: np.ndarray
    scores: np.ndarray
    culprits: np.ndarray
    """The column most at fault."""
    turns: np.ndarray
    edited: np.ndarray
    """For each stream, whether its `Incidents` have changed."""


@inlined
def _as_score(excess: float) -> float:
    return 1 - 1 / (1 + min(excess, MOST_EXCESS) ** SCORE_POWER)


@inlined
def _as_excess(score: float) -> float:
    return min(score / (1 - score), MOST_EXCESS) ** (1 / SCORE_POWER)


@inlined
def _is_held(alarm: np.void, excess: float, sudden: float, trigger: float) -> bool:
    """After an alarm, only a much worse step raises another until the stream has been calm for a while."""
    excess, sudden = min(excess, MOST_EXCESS), min(sudden, MOST_EXCESS)
    if alarm["quiet_steps"] > 0:
        alarm["quiet_steps"] = QUIET_STEPS if excess >= STILL_RESTLESS * trigger else alarm["quiet_steps"] - 1
        is_held = sudden <= MUCH_WORSE * max(alarm["worst"], trigger)
        alarm["worst"] = max(WORST_FADE * alarm["worst"], sudden)
        return is_held
    if excess >= trigger:
        alarm["quiet_steps"], alarm["worst"] = QUIET_STEPS, max(excess, sudden)
    return False


class _Work(NamedTuple):
    """One call's arguments and results, and what its inner loops may not allocate."""

    steps: Steps
    streams: Streams
    columns: Columns
    rules: Rules
    watch: Watch
    triggers: np.ndarray
    """For each step, the excess that reaches its threshold."""
    crowd_nats: float
    scratch: np.ndarray
    no_cell: np.ndarray
    """One that is never opened, for the columns that have no rhythm."""
    out: Judged


class _Place(NamedTuple):
    """One column of one step."""

    lane: int
    """The stream's index in the span."""
    stream: int
    step: int
    at: int
    """The step's index among all that are new."""
    column: int
    """Its index among those that are predicted."""
    categories: int
    """How many of those before it hold categories."""


@inlined
def _step_seconds(streams: Streams, stream: int, step: int) -> float:
    """Since the step before. Any interval of the calendar counts as a day."""
    clock = streams.position.clock[stream]
    if streams.stores_times:
        times = Past(streams.ring[stream, -1], streams.position.sequence_start[stream], 0, 0)
        gap = value_at(times, step) - value_at(times, step - 1)
        return gap / SECOND if gap > 0 else 0.0
    if clock.unit == UNKNOWN:
        return UNTIMED_STEP_SECONDS
    return (clock.size if clock.unit == MICROSECONDS else DAY * clock.size) / SECOND


@inlined
def _judge_category(work: _Work, place: _Place, value: float) -> Finding:
    """Categories have no level to come back to: their incident lasts while they go on surprising."""
    columns, rules, watch = work.columns, work.rules, work.watch
    nats = work.steps.predictions.deviation[place.at, place.column]
    if np.isnan(value) or np.isnan(nats):
        return Finding(np.nan if np.isnan(value) else 0.0, 0.0, 0.0)
    nats = median(0.0, nats, MOST_NATS)
    is_novel = value >= columns.known[columns.predicted[place.column]]
    pace = rules.learning * (PACE_IN_ALARM if watch.detectors.alarm[place.stream].quiet_steps else 1)
    usual = columns.usual_surprises[place.categories]
    excess = surprises.category_excess(usual, nats, is_novel, pace, work.crowd_nats) * rules.mature

    incident = watch.incidents.columns[place.stream, place.column]
    is_alarming = excess >= work.triggers[place.at]
    if is_alarming and incident.state != OPEN:
        incidents.begin(incident, incidents.JUMP)
    elif incident.state != CALM:
        incidents.go_on(incident, not is_alarming, np.inf)
    return Finding(nats, excess, excess)


@inlined
def _judge_number(work: _Work, place: _Place) -> Finding:
    lane, stream, step, at, index, categories = place
    steps, streams, watch = work.steps, work.streams, work.watch
    clock, seasons = streams.position.clock[stream], streams.seasons[stream]
    oldest = max(streams.position.sequence_start[stream], step - streams.lookback)
    past = Past(streams.ring[stream, work.columns.predicted[index]], oldest, seasons[0], max(seasons[1], seasons[2]))
    ring_place = steps.rhythm_places[lane]
    is_fine = ring_place != NO_PLACE and index < watch.cells.shape[2]
    column = numbers.Column(
        past=past,
        detector=watch.detectors.columns[stream, index - categories],
        incident=watch.incidents.columns[stream, index],
        leaks=watch.incidents.leaks[stream, index - categories],
        cell=watch.open_cells[stream, index] if is_fine else work.no_cell[0],
        verdict=watch.verdicts[stream, index],
        min_change=work.columns.min_changes[index],
        is_outcome=work.columns.is_outcome[index],
        rules=numbers.Rules(work.triggers[at], work.crowd_nats, work.rules.accept_after_seconds),
        scratch=work.scratch,
    )
    slow = numbers.Slow(0.0, 0)
    if is_fine and step >= max(column.cell.stop, FIRST_STEP):
        is_live = step >= steps.live_from[lane]
        ring = rhythm.Ring(watch.cells[ring_place, :, index], watch.changed_cells[ring_place], is_live)
        slow = numbers.turn_cell(column, ring, clock, streams.zone, step)
        work.out.edited[lane] = True
    if numbers.is_hop(past, step):
        slow = numbers.follow_leaks(column, step, is_fine, slow)
        work.out.edited[lane] = True
    expected, deviation = steps.predictions.expected[at, index], steps.predictions.deviation[at, index]
    day, is_new_time = numbers.UNKNOWN_DAYS, False
    if clock.unit == MICROSECONDS:
        steps_a_day = max(DAY // clock.size, 1)
        day = step // steps_a_day
        is_new_time = day < numbers.UNKNOWN_DAYS and step < steps_a_day + FIRST_STEP
    return numbers.judge(column, numbers.Step(step, value_at(past, step), expected, deviation, day, is_new_time), slow)


@inlined
def _judge_step(work: _Work, lane: int, step: int, at: int) -> None:
    columns, watch, out = work.columns, work.watch, work.out
    stream, is_muted = work.steps.span.streams[lane], work.steps.muted[at]
    surprise, worst, worst_sudden = np.nan, 0.0, 0.0
    was_open = is_open = False
    calm_steps, categories = incidents.RECOVERY_STEPS, 0
    for index in range(len(columns.predicted)):
        place = _Place(lane, stream, step, at, index, categories)
        value = out.actual[at, columns.predicted[index]]
        incident, verdict = watch.incidents.columns[stream, index], watch.verdicts[stream, index]
        before = incident.state
        if before != CALM:
            incidents.grow_older(incident, _step_seconds(work.streams, stream, step), is_muted)
        if columns.is_category[index]:
            found = _judge_category(work, place, value)
            categories += 1
        else:
            found = _judge_number(work, place)
        verdict.actual, verdict.score = value, _as_score(found.excess)
        verdict.in_incident = incident.state == OPEN
        is_open |= verdict.in_incident
        if before != CALM or incident.state != CALM:
            out.edited[lane] = True
        if before == OPEN:
            was_open, calm_steps = True, min(calm_steps, incident.calm_steps)
        surprise, worst_sudden = np.fmax(surprise, found.surprise), max(worst_sudden, found.sudden)
        if found.excess > worst:
            worst, out.culprits[at] = found.excess, index

    alarm = watch.detectors.alarm[stream]
    if is_muted or step == work.streams.position.sequence_start[stream]:
        alarm.quiet_steps = 0
    out.surprises[at], out.scores[at] = surprise, _as_score(worst)
    if _is_held(alarm, worst, worst_sudden, work.triggers[at]):
        out.scores[at] *= HELD_SHARE * work.steps.thresholds[at]
        for index in range(len(columns.predicted)):
            watch.verdicts[stream, index].score *= HELD_SHARE * work.steps.thresholds[at]
    if is_open != was_open:
        out.turns[at] = OPENED if is_open else max(calm_steps, 1)


@inner_per_row
def _judge_steps(work: _Work) -> None:
    span, ring, at = work.steps.span, work.streams.ring, 0
    for lane in range(len(span.streams)):
        for step in range(span.first[lane], span.first[lane] + span.counts[lane]):
            for position in range(ring.shape[1]):
                work.out.actual[at, position] = ring[span.streams[lane], position, step & (ring.shape[2] - 1)]
            _judge_step(work, lane, step, at)
            at += 1


@kernel
def score_steps(steps: Steps, streams: Streams, columns: Columns, rules: Rules, watch: Watch) -> Judged:
    total = len(steps.muted)
    out = Judged(
        actual=np.empty((total, streams.ring.shape[1])),
        surprises=np.empty(total),
        scores=np.empty(total),
        culprits=np.zeros(total, np.uint8),
        turns=np.zeros(total, np.int8),
        edited=np.zeros(len(steps.span.streams), np.bool_),
    )
    triggers, crowd_nats = np.empty(total), np.log(len(columns.predicted))
    for at, threshold in enumerate(steps.thresholds):
        is_unchanged = at > 0 and threshold == steps.thresholds[at - 1]
        triggers[at] = triggers[at - 1] if is_unchanged else _as_excess(threshold)
    scratch, no_cell = np.empty(incidents.FIT_SAMPLES), np.zeros(1, OPEN_CELL)
    _judge_steps(_Work(steps, streams, columns, rules, watch, triggers, crowd_nats, scratch, no_cell, out))
    return out

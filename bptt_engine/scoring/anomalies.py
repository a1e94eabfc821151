"""Each new step's surprise and anomaly score, and where incidents begin and end."""

from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import DAY, MICROSECONDS, SECOND, UNKNOWN
from bptt_engine.jit import inlined, inner_per_row, kernel
from bptt_engine.models.task import Predictions, Span
from bptt_engine.scoring import incidents, numbers, surprises
from bptt_engine.scoring.bars import QUIET_STEPS
from bptt_engine.scoring.numbers import Finding
from bptt_engine.scoring.past import Past, median, value_at
from bptt_engine.state.layout import Detectors, Position
from bptt_engine.state.rhythms import FIRST_STEP, NO_PLACE
from bptt_engine.state.watching import CALM, OPEN, OPEN_CELL, Incidents

SCORE_POWER, MOST_EXCESS, MOST_NATS = 4, 1e6, 1e4
STILL_RESTLESS = 0.9
"""A step with this share of an alarm's excess begins the quiet time anew."""
MUCH_WORSE, WORST_FADE = 2.0, 0.99
PACE_IN_ALARM = 0.05
"""At which categories learn what is usual after an alarm. A failure across the fleet must not soon become so."""
UNTIMED_STEP_SECONDS = 60.0
OPENED = -1
"""A step's *turn* is this, or zero, or one more than the steps since the incident that it closes has ended."""


class Steps(NamedTuple):
    span: Span
    predictions: Predictions
    muted: np.ndarray
    """For each new step of each stream in turn."""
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
    min_changes: np.ndarray
    """These two for each of those."""
    known: np.ndarray
    """For every column, the ids that the network knows."""
    usual_surprises: np.ndarray
    """For each predicted column of categories."""


class Rules(NamedTuple):
    mature: bool
    learning: bool
    threshold: float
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


class _Room(NamedTuple):
    """What the inner loops may not allocate."""

    scratch: np.ndarray
    no_cell: np.ndarray
    """One that is never opened, for the columns that have no rhythm."""
    edited: np.ndarray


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
def _judge_category(
    place: _Place, value: float, steps: Steps, columns: Columns, rules: Rules, shared: numbers.Rules, watch: Watch
) -> Finding:
    """Categories have no level to come back to: their incident lasts while they go on surprising."""
    nats = steps.predictions.deviation[place.at, place.column]
    if np.isnan(value) or np.isnan(nats):
        return Finding(np.nan if np.isnan(value) else 0.0, 0.0, 0.0)
    nats, is_novel = median(0.0, nats, MOST_NATS), value >= columns.known[columns.predicted[place.column]]
    pace = rules.learning * (PACE_IN_ALARM if watch.detectors.alarm[place.stream].quiet_steps else 1)
    usual, incident = columns.usual_surprises[place.categories], watch.incidents.columns[place.stream, place.column]
    excess = surprises.category_excess(usual, nats, is_novel, pace, shared.crowd_nats) * rules.mature
    if excess >= shared.trigger and incident.state != OPEN:
        incidents.begin(incident, incidents.JUMP)
    elif incident.state != CALM:
        incidents.go_on(incident, excess < shared.trigger, np.inf)
    return Finding(nats, excess, excess)


@inlined
def _judge_number(
    place: _Place, steps: Steps, streams: Streams, columns: Columns, rules: numbers.Rules, watch: Watch, room: _Room
) -> Finding:
    lane, stream, step, at, index, categories = place
    ring_place, clock, seasons = steps.rhythm_places[lane], streams.position.clock[stream], streams.seasons[stream]
    is_fine, is_live = ring_place != NO_PLACE and index < watch.cells.shape[2], step >= steps.live_from[lane]
    column = numbers.Column(
        watch.detectors.columns[stream, index - categories],
        watch.incidents.columns[stream, index],
        watch.incidents.leaks[stream, index - categories],
        watch.open_cells[stream, index] if is_fine else room.no_cell[0],
        watch.verdicts[stream, index],
        columns.min_changes[index],
    )
    oldest = max(streams.position.sequence_start[stream], step - streams.lookback)
    past = Past(streams.ring[stream, columns.predicted[index]], oldest, seasons[0], max(seasons[1], seasons[2]))
    slow, is_first_day = numbers.Slow(0.0, 0), clock.unit == MICROSECONDS and step < DAY // clock.size
    if is_fine and step >= max(column.cell.stop, FIRST_STEP):
        cells, changed = watch.cells[ring_place, :, index], watch.changed_cells[ring_place]
        slow = numbers.turn_cell(column, cells, changed, clock, streams.zone, step, is_live, room.scratch)
        room.edited[lane] = True
    if numbers.is_hop(past, step):
        slow = numbers.follow_leaks(column, past, step, is_fine, slow)
        room.edited[lane] = True
    expected, deviation = steps.predictions.expected[at, index], steps.predictions.deviation[at, index]
    new = numbers.Step(step, value_at(past, step), expected, deviation, is_first_day)
    return numbers.judge(column, past, new, slow, rules, room.scratch)


@inlined
def _judge_step(
    lane: int,
    step: int,
    at: int,
    steps: Steps,
    streams: Streams,
    columns: Columns,
    rules: Rules,
    shared: numbers.Rules,
    watch: Watch,
    room: _Room,
    out: Judged,
) -> None:
    stream, surprise, worst, worst_sudden = steps.span.streams[lane], np.nan, 0.0, 0.0
    was_open, is_open, calm_steps, categories = False, False, incidents.RECOVERY_STEPS, 0
    for index in range(len(columns.predicted)):
        place, value = _Place(lane, stream, step, at, index, categories), out.actual[at, columns.predicted[index]]
        incident, verdict = watch.incidents.columns[stream, index], watch.verdicts[stream, index]
        before = incident.state
        if before != CALM:
            incidents.grow_older(incident, _step_seconds(streams, stream, step), steps.muted[at])
        if columns.is_category[index]:
            found = _judge_category(place, value, steps, columns, rules, shared, watch)
            categories += 1
        else:
            found = _judge_number(place, steps, streams, columns, shared, watch, room)
        verdict.actual, verdict.score, verdict.in_incident = value, _as_score(found.excess), incident.state == OPEN
        if before != CALM or incident.state != CALM:
            was_open, is_open, room.edited[lane] = was_open or before == OPEN, is_open or verdict.in_incident, True
            calm_steps = min(calm_steps, incident.calm_steps) if before == OPEN else calm_steps
        surprise, worst_sudden = np.fmax(surprise, found.surprise), max(worst_sudden, found.sudden)
        if found.excess > worst:
            worst, out.culprits[at] = found.excess, index

    alarm = watch.detectors.alarm[stream]
    if steps.muted[at] or step == streams.position.sequence_start[stream]:
        alarm.quiet_steps = 0
    out.surprises[at], out.scores[at] = surprise, _as_score(worst)
    if _is_held(alarm, worst, worst_sudden, shared.trigger):
        out.scores[at] *= rules.threshold / 2
        for index in range(len(columns.predicted)):
            watch.verdicts[stream, index].score *= rules.threshold / 2
    if is_open != was_open:
        out.turns[at] = OPENED if is_open else max(calm_steps, 1)


@inner_per_row
def _judge_steps(
    steps: Steps,
    streams: Streams,
    columns: Columns,
    rules: Rules,
    shared: numbers.Rules,
    watch: Watch,
    room: _Room,
    out: Judged,
) -> None:
    span, ring, at = steps.span, streams.ring, 0
    for lane in range(len(span.streams)):
        for step in range(span.first[lane], span.first[lane] + span.counts[lane]):
            for position in range(ring.shape[1]):
                out.actual[at, position] = ring[span.streams[lane], position, step & (ring.shape[2] - 1)]
            _judge_step(lane, step, at, steps, streams, columns, rules, shared, watch, room, out)
            at += 1


@kernel
def score_steps(steps: Steps, streams: Streams, columns: Columns, rules: Rules, watch: Watch) -> Judged:
    span, ring, total = steps.span, streams.ring, len(steps.muted)
    room = _Room(np.empty(incidents.FIT_SAMPLES), np.zeros(1, OPEN_CELL), np.zeros(len(span.streams), np.bool_))
    actual, culprits, turns = np.empty((total, ring.shape[1])), np.zeros(total, np.uint8), np.zeros(total, np.int8)
    out = Judged(actual, np.empty(total), np.empty(total), culprits, turns, room.edited)
    trigger = min(rules.threshold / (1 - rules.threshold), MOST_EXCESS) ** (1 / SCORE_POWER)
    shared = numbers.Rules(trigger, np.log(len(columns.predicted)), rules.accept_after_seconds)
    _judge_steps(steps, streams, columns, rules, shared, watch, room, out)
    return out

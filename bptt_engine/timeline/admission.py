"""Decide what a request adds to its streams: skip what was sent before, count late rows, and refuse gaps."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from bptt_engine.errors import ConflictError, DataError, TooLargeError
from bptt_engine.events import Events, starts
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import EVENT_LEDGER, GRID_LEDGER, LEDGER, MOST_PLANS, UNTIMED_LEDGER
from bptt_engine.timeline.course import NEVER
from bptt_engine.timeline.grid import Placement, describe_interval, outcomes_alone, place, plan_like, steps_at
from bptt_engine.timeline.resends import count_resent
from bptt_engine.timeline.stepping import ASIDE, PLAN

FEW_REPEATS = 8
"""Rows that may share steps however short the stream is."""
CROWDED_SHARE, CROWDED_SHARE_OF_PAIRS = 0.25, 0.6
CROWDING_MEMORY_ROWS = 512
MOST_EPOCHS = 1000
MOST_PREDICTED_STREAMS = 10_000
CROWDED_STRETCH_ROWS = 32
"""If over half of so many rows in a row replace another, the stream has changed its interval."""
LARGE_PART_ROWS = 4096
"""A file that is sent again comes in parts at least this large."""
FEW_OLD_ROWS, WIDEST_OLD_STRIDE, NARROW_STRIDES_SHARE = 16, 16, 0.1
"""More rows than these from before a stream began, and further apart but for a share, are of another interval."""

DropReason = Literal["too_old", "wrong_time", "shared_step", "day_off", "out_of_order", "no_step"]
WHY_DROPPED: dict[DropReason, str] = {
    "too_old": "Their steps are no longer in the history, and may have had rows before. "
    "To revise older steps, create the model with more history_steps.",
    "wrong_time": "They lay far ahead of the rows that followed. Check the sender's clock, and send them again.",
    "shared_step": "Rows of other times took their steps. If rows now come more often, PATCH the model with their "
    "interval and send these again. To combine them instead, create the model with an aggregate.",
    "day_off": "They are plans for weekends, and their stream's steps are weekdays. Leave them out.",
    "no_step": "They are labels or plans for which their stream has no step: from before its kept history, for a day "
    f"off, beyond its nearest {MOST_PLANS:,} plans, or for a step that has another label. Give each its step's time, "
    "and send them again once the stream has those steps.",
    "out_of_order": "Later samples of their series had come first. Have the sender keep each series in order.",
}


class Admission(NamedTuple):
    events: Events
    """The same streams, without the rows that were sent before."""
    ledgers: np.ndarray
    accepted: int
    """The rows of `events`, late ones included."""
    duplicates: int
    late: int
    dropped: dict[DropReason, int]
    """Rows that cannot be used: accepted ones, or earlier ones that these have shown up. No count is zero."""
    notes: list[str]
    plans: np.ndarray
    """(streams,): the accepted rows that are plans, and are not followed by a row with a target."""

    def repeated(self, spec: ModelSpec) -> np.ndarray:
        """Which streams' sequences further epochs learn: those that end here, unless all rows had come before.

        Labels are late by their nature, and may leave the last steps of their sequences out.
        """
        if self.accepted and outcomes_alone(spec, self.events.values).all():
            return self.events.counts > 0
        is_resend = self.accepted <= self.late and self.duplicates + self.late > 0
        return self.events.ends & (not is_resend)


def ledger_dtype(spec: ModelSpec) -> np.dtype:
    """The smallest ledger that serves a settled model."""
    if spec.on_grid:
        return LEDGER if spec.aggregate else GRID_LEDGER
    return UNTIMED_LEDGER if spec.time_column is None else EVENT_LEDGER


def admit(
    spec: ModelSpec,
    ledgers: np.ndarray,
    names: list[str],
    events: Events,
    *,
    offset: int | None = None,
    is_new: bool = False,
    in_pairs: bool = False,
) -> Admission:
    """Admit events against their streams' ledgers, changing neither.

    `is_new` rules out that they were sent before. With `in_pairs`, two senders may each give every step a row.
    """
    offered, ledgers, late, plans = len(events), _copy(ledgers), 0, np.zeros_like(events.counts)
    dropped: dict[DropReason, int] = {}
    notes: list[str] = []
    if offset is not None:
        events = _from_offset(spec, ledgers, names, events, offset)
    elif events.times is not None and not is_new and (spec.aggregate or not spec.on_grid):
        events, notes = _without_resent_rows(spec, ledgers, events)
    if spec.on_grid:
        clocks = ledgers["clock"]
        if offset is None and events.ends.any():
            events = replace(events, ends=events.ends & ~_is_stale(clocks, _without_plans(spec, events)))
        intervals = clocks["unit"].copy(), clocks["size"].copy()
        placement = place(spec, clocks, events)
        _refuse_crowding(spec, ledgers, names, events, None if placement.is_plain else placement, in_pairs)
        if not placement.is_plain:
            _refuse_coarser_history(spec, clocks, names, placement)
            late = int(placement.late.sum())
            dropped, remarks = _account_for(spec, ledgers, events, placement)
            notes += remarks + _note_new_intervals(spec, clocks, names, *intervals)
        if spec.future_covariates:
            plans = _count_plans(spec, events, placement)
            _refuse_too_many_plans(names, plans)
        notes += [note_dropped(reason, count) for reason, count in dropped.items()]
    if spec.training.method == "full":
        _refuse_long_sequences(spec, ledgers, names, events)
    if offset is None:
        # Plans often come from another sender. If they took offsets, the next real rows would pass for resent ones.
        ledgers["next_offset"] += events.counts - plans
    else:
        ledgers["next_offset"] = np.maximum(ledgers["next_offset"], offset + offered)
    return Admission(events, ledgers, len(events), offered - len(events), late, dropped, notes, plans)


def note_dropped(reason: DropReason, count: int) -> str:
    return f"Dropped {count:,} rows. {WHY_DROPPED[reason]}"


def _account_for(
    spec: ModelSpec, ledgers: np.ndarray, events: Events, placement: Placement
) -> tuple[dict[DropReason, int], list[str]]:
    """The rows that were dropped, and notes on others that did not simply take their steps."""
    notes, too_old = [], placement.too_old.copy()
    firsts, stops = starts(events.counts), np.cumsum(events.counts)
    for stream in np.flatnonzero(too_old).tolist():
        if _is_sent_again(spec, ledgers[stream], events, firsts[stream], stops[stream]):
            notes = ["A stream was sent again from its start. Rows before its kept history were taken to be unchanged."]
            too_old[stream] = 0
    if ahead := int(placement.ahead.sum()):
        notes.append(f"The rows of {ahead:,} steps lie ahead of those that followed, and wait until their time comes.")
    counts: dict[DropReason, np.ndarray] = {
        "too_old": too_old,
        "wrong_time": placement.far_ahead,
        "shared_step": placement.replaced,
        "day_off": placement.days_off,
    }
    return {reason: int(count.sum()) for reason, count in counts.items() if count.any()}, notes


def _note_new_intervals(
    spec: ModelSpec, clocks: np.ndarray, names: list[str], earlier_units: np.ndarray, earlier_sizes: np.ndarray
) -> list[str]:
    changed = np.flatnonzero(
        (earlier_units > 0) & ((clocks["unit"] != earlier_units) | (clocks["size"] != earlier_sizes))
    )
    if not len(changed):
        return []
    others = f", and those of {len(changed) - 1:,} others changed too" if len(changed) > 1 else ""
    return [
        f"The interval of stream {names[changed[0]]!r} is now {describe_interval(spec, clocks[changed[0]])}{others}. "
        "Of earlier rows that now share a step, the history keeps the last."
    ]


def _is_sent_again(spec: ModelSpec, ledger: np.void, events: Events, first: int, stop: int) -> bool:
    """Whether these rows are a stream from its first step to its newest, or the next large part of that.

    So a growing file can be posted again. On a grid, a ledger's `sequence_rows` is the step where the last part ended.
    """
    assert events.times is not None
    clock = ledger["clock"]
    if spec.aggregate or not clock["unit"] or outcomes_alone(spec, events.values[first:stop]).all():
        return False
    opening, closing = steps_at(spec, clock, events.times[[first, stop - 1]]) - clock["first_step"]
    goes_on = opening <= 0 or 0 < ledger["sequence_rows"] <= opening
    is_last_part = closing + clock["first_step"] >= clock["next_step"] - 1
    is_sent_again = bool(goes_on and (is_last_part or len(events) >= LARGE_PART_ROWS))
    ledger["sequence_rows"] = closing if is_sent_again and not is_last_part else 0
    return is_sent_again


def _refuse_coarser_history(spec: ModelSpec, clocks: np.ndarray, names: list[str], placement: Placement) -> None:
    """Newer rows can lengthen an inferred interval. Older ones cannot, and would be learned as lone values."""
    if spec.interval:
        return
    firsts = starts(placement.counts)
    for stream in np.flatnonzero(placement.old > FEW_OLD_ROWS).tolist():
        own = np.s_[firsts[stream] : firsts[stream] + placement.counts[stream]]
        strides = np.diff(steps_at(spec, clocks[stream], placement.times[own][placement.steps[own] == ASIDE]))
        if len(strides) >= FEW_OLD_ROWS and np.quantile(strides, NARROW_STRIDES_SHARE) > WIDEST_OLD_STRIDE:
            raise DataError(
                f"Stream {names[stream]!r} has an interval of {describe_interval(spec, clocks[stream])}, but these "
                f"older rows lie about {np.median(strides):,.0f} steps apart. If its rows so far were a trial, delete "
                "the stream. Otherwise send these to another."
            )


def check_epochs(spec: ModelSpec, names: list[str], events: Events, epochs: int, *, end_sequence: bool) -> None:
    """Further epochs are read from the history, so it has to hold each sequence whole."""
    if not 1 <= epochs <= MOST_EPOCHS:
        raise DataError(f"Give epochs from 1 to {MOST_EPOCHS:,}, not {epochs:,}.")
    if epochs == 1:
        return
    if not end_sequence:
        raise DataError("Only complete sequences can be learned several times: give end_sequence=true with epochs.")
    if not spec.learning:
        raise ConflictError("This model's learning is false, so epochs would do nothing. Turn it on first.")
    if not spec.aggregate and events.counts.max(initial=0) > spec.history_steps:
        raise TooLargeError(
            f"Stream {names[events.counts.argmax()]!r} has {events.counts.max():,} rows, but epochs repeat only what "
            f"the history keeps ({spec.history_steps:,} steps). Create the model with more history_steps."
        )


def admit_for_prediction(spec: ModelSpec, names: list[str], events: Events) -> Events:
    """The events of streams that begin here, ended where rows could otherwise be left waiting for their steps."""
    if len(names) > MOST_PREDICTED_STREAMS:
        raise TooLargeError(
            f"This body has {len(names):,} streams. Predict up to {MOST_PREDICTED_STREAMS:,} at a time."
        )
    events = admit(spec, np.zeros(len(names), ledger_dtype(spec)), names, events).events
    return replace(events, ends=np.full(len(names), spec.on_grid and not spec.ends_take_a_step))


def _without_plans(spec: ModelSpec, events: Events) -> Events:
    return events.where(~plan_like(spec, events.values)) if spec.future_covariates else events


def _rows_through(spec: ModelSpec, events: Events, counts: np.ndarray) -> np.ndarray:
    """How many of each stream's first rows it takes to have `counts` that are not like plans."""
    if not spec.future_covariates:
        return counts
    first, others = starts(events.counts), np.flatnonzero(~plan_like(spec, events.values))
    last = np.append(others, 0)[np.searchsorted(others, first) + counts - 1]
    return np.where(counts > 0, last + 1 - first, 0)


def _count_plans(spec: ModelSpec, events: Events, placement: Placement) -> np.ndarray:
    trailing_from = starts(events.counts) + _rows_through(spec, events, _without_plans(spec, events).counts)
    owners = np.repeat(np.arange(len(events.counts)), placement.counts)
    counted = (placement.steps == PLAN) & (placement.sources >= trailing_from[owners])
    return np.bincount(owners[counted], minlength=len(events.counts))


def _refuse_too_many_plans(names: list[str], plans: np.ndarray) -> None:
    if plans.max(initial=0) > MOST_PLANS:
        raise TooLargeError(
            f"Stream {names[plans.argmax()]!r} would get {plans.max():,} plans, and keeps at most {MOST_PLANS:,}. "
            "Send the later ones when they are nearer."
        )


def _copy(ledgers: np.ndarray) -> np.ndarray:
    """NumPy copies records field by field, many times slower than it copies their bytes."""
    return np.ascontiguousarray(ledgers).view(np.uint8).copy().view(ledgers.dtype)


def _from_offset(spec: ModelSpec, ledgers: np.ndarray, names: list[str], events: Events, offset: int) -> Events:
    if len(names) != 1:
        raise DataError(
            f"An offset counts one stream's events, but this body has {len(names)} streams. "
            "Send an Idempotency-Key header instead."
        )
    expected = int(ledgers["next_offset"][0])
    if not 0 <= offset <= expected:
        raise ConflictError(
            f"Stream {names[0]!r} expects offset {expected}, but this chunk starts at {offset}. "
            f"Nothing was stored. Resend from offset {expected}."
        )
    if offset == expected:
        return events
    known = min(expected - offset, len(events))
    if spec.future_covariates and events.times is not None:
        # Only plans can have had the offsets of rows that lie ahead, and these rows replace them.
        known = min(known, _rows_behind(ledgers["clock"][0], events.times))
    # An end that lies behind the newest event is a resent one. At the newest, it is new or ends nothing.
    return replace(
        events.select(np.array([0]), np.array([known]), events.counts - known),
        ends=events.ends & (offset + len(events) >= expected),
    )


def _rows_behind(clock: np.void, times: np.ndarray) -> int:
    """How many of these ascending times are not after the stream's newest row."""
    if not (clock["held"] or clock["next_step"]):
        return 0
    newest = clock["held_times"][clock["held"] - 1] if clock["held"] else clock["newest_time"]
    return int(np.searchsorted(times, newest, side="right"))


def _without_resent_rows(spec: ModelSpec, ledgers: np.ndarray, events: Events) -> tuple[Events, list[str]]:
    """Also say what was guessed. Plans are never taken for resent: one may come back after another has replaced it."""
    others, notes = _without_plans(spec, events), []
    newest_times = _newest_times(spec, ledgers)
    resent = count_resent(spec, ledgers["sent"], others)
    if np.count_nonzero(resent):
        skipped = _rows_through(spec, events, resent)
        rest = events.select(np.arange(len(resent)), skipped, events.counts - skipped)
        events = replace(rest, ends=rest.ends & ((resent < others.counts) | (resent == 0)))
        notes.append(
            f"Skipped {skipped.sum():,} rows that look like ones sent before. If they are new, send them with an "
            "Idempotency-Key, an offset or `bptt send --new`. To correct them, delete the stream and send it again."
        )
    if older := _count_doubtful_rows(spec, _without_plans(spec, events), newest_times):
        notes.append(
            f"Took {older:,} rows for new ones, though later rows had come. Any that were sent before now count twice. "
            "A resend under its first Idempotency-Key or offset never does."
        )
    return events, notes


def _newest_times(spec: ModelSpec, ledgers: np.ndarray) -> np.ndarray:
    if spec.on_grid:
        return np.where(ledgers["clock"]["next_step"] > 0, ledgers["clock"]["newest_time"], NEVER)
    return np.where(ledgers["sent"]["first_chunk"] > 0, ledgers["sent"]["newest_time"], NEVER)


def _count_doubtful_rows(spec: ModelSpec, events: Events, newest_times: np.ndarray) -> int:
    """Those that may be an old chunk again, where that would change a result. A label only replaces itself."""
    assert events.times is not None
    is_older = events.times < newest_times.repeat(events.counts)
    if spec.aggregate in ("min", "max", "last") or not is_older.any():
        return 0
    inputs = np.s_[: len(spec.columns) - len(spec.outcomes) * (not spec.on_grid)]
    return int(np.count_nonzero(~np.isnan(events.values[is_older, inputs]).all(axis=1)))


def _is_stale(clocks: np.ndarray, events: Events) -> np.ndarray:
    """A chunk that lies wholly behind its stream must not end the sequence that has begun since."""
    if events.times is None or not len(events):
        return np.zeros_like(events.ends)
    last_times = events.times[np.maximum(np.cumsum(events.counts) - 1, 0)]
    reached = np.where(clocks["held"] > 0, last_times <= clocks["newest_time"], last_times < clocks["newest_time"])
    vouched = clocks["trusted_index"] >= clocks["newest_index"]
    return (events.counts > 0) & (clocks["next_step"] > 0) & reached & (vouched | (clocks["held"] > 0))


def _refuse_crowding(
    spec: ModelSpec, ledgers: np.ndarray, names: list[str], events: Events, placement: Placement | None, in_pairs: bool
) -> None:
    rows, shared = ledgers["recent_rows"], ledgers["recent_shared"]
    rows += events.counts
    if placement is None or spec.aggregate:
        return
    # Older rows fade only when there is something to weigh them against, which keeps the usual request cheap.
    earlier = rows - events.counts
    kept = CROWDING_MEMORY_ROWS / np.maximum(earlier, CROWDING_MEMORY_ROWS)
    rows[:] = earlier * kept + events.counts
    shared[:] = shared * kept + placement.shared
    share = CROWDED_SHARE_OF_PAIRS if in_pairs else CROWDED_SHARE
    crowded = (placement.shared > 0) & (shared > FEW_REPEATS) & (shared > share * rows)
    if not in_pairs:
        crowded |= _has_crowded_stretch(placement)
    if crowded.any():
        stream = int(crowded.argmax())
        interval = describe_interval(spec, ledgers["clock"][stream])
        raise DataError(
            f"Rows of stream {names[stream]!r} keep sharing a {f'step of {interval}' if interval else 'time'}: "
            f"{shared[stream]:.0f} of the last {rows[stream]:.0f} would replace another. Create the model with an "
            'aggregate and an interval, such as {"aggregate": "sum", "interval": "1d"}, to combine them, or with '
            '{"interval": "event"} to make each row a step. If rows now come more often, PATCH the model with their '
            "interval. If clocks went back, give it a timezone."
        )


def _has_crowded_stretch(placement: Placement) -> np.ndarray:
    """(streams,): however many sound rows a request has, they do not excuse a stretch at a shorter interval."""
    crowded = np.zeros(len(placement.counts), bool)
    firsts, most = starts(placement.counts), CROWDED_STRETCH_ROWS // 2
    for stream in np.flatnonzero(placement.replaced > most).tolist():
        own = np.s_[firsts[stream] : firsts[stream] + placement.counts[stream]]
        steps = placement.steps[own]
        replacing = np.flatnonzero((np.diff(steps) == 0) & (np.diff(placement.times[own]) != 0) & (steps[1:] >= 0))
        crowded[stream] = (replacing[most:] - replacing[:-most] < CROWDED_STRETCH_ROWS).any()
    return crowded


def _refuse_long_sequences(spec: ModelSpec, ledgers: np.ndarray, names: list[str], events: Events) -> None:
    if spec.on_grid:
        clocks = ledgers["clock"]
        ended = (clocks["in_sequence"] == 0) & spec.ends_take_a_step
        lengths = clocks["next_step"] - clocks["sequence_start"] - ended
    else:
        lengths = ledgers["sequence_rows"] + events.counts
        ledgers["sequence_rows"] = np.where(events.ends, 0, lengths)
    if len(lengths) and lengths.max() > spec.training.max_sequence_steps:
        raise DataError(
            f"The sequence of stream {names[lengths.argmax()]!r} would have {lengths.max()} steps, but method 'full' "
            f"keeps at most training.max_sequence_steps ({spec.training.max_sequence_steps}). End sequences sooner "
            "with end_sequence=true, or create the model with a higher limit or method 'truncated'."
        )

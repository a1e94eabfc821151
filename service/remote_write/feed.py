"""One metric's samples into its model's draft."""

import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from bptt_engine.errors import ConflictError, DataError
from bptt_engine.events import Events
from bptt_engine.intervals import MINUTE
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.formats.prometheus import RATE, VALUE
from service.ingest.appending import admit_events, append_events
from service.remote_write import guesses
from service.remote_write.rates import advance, unseen
from service.remote_write.wire import Refusal, Samples, guessed_column
from workers.store import metric_types
from workers.store import samples as stored
from workers.store.draft import Draft
from workers.store.roster import NO_SLOT

LABELS_RENEWED = 10 * MINUTE
"""Long label sets are stored anew this often, since a stream may have begun without them, as by a backfill."""


@dataclass(frozen=True)
class AddSamples:
    samples: Samples
    label_sets: dict[str, str]
    default_spec: ModelSpec
    max_series: int

    def apply(self, draft: Draft) -> list[Refusal]:
        column = None if draft.is_settled else metric_types.declared_column(draft)
        spec = _settled_spec(draft, self.default_spec, column or guessed_column(draft.name))
        if draft.spec is None:
            is_guessed = column is None and self.default_spec.targets is None
            guess = metric_types.Guess(made_at=int(time.time())) if is_guessed else None
        elif (guess := metric_types.open_guess(draft)) and (column := metric_types.declared_column(draft)):
            spec = spec.model_copy(update=_column_settings(self.default_spec, column))
            return self._queue(draft, spec, guesses.begin_anew(draft, guess, spec, self.samples))
        refusals = self._queue(draft, spec, self.samples)
        if guess and draft.pending.accepted:
            metric_types.keep_batch(draft, guess, guesses.pack(self.samples))
        return refusals

    def _queue(self, draft: Draft, spec: ModelSpec, samples: Samples) -> list[Refusal]:
        """Queue what is new. The series' last samples change in the same write, so a rate is never taken twice."""
        names, events = samples
        slots = draft.roster.find(names)
        last = stored.read_last(draft, slots)
        is_counter = spec.columns == [RATE]
        events, older = unseen(events, last, is_counter=is_counter, takes_older=spec.on_grid and not spec.aggregate)

        # A series begins with a value: the stale marker of one that was never seen creates nothing.
        has_value = np.zeros(len(names), bool)
        has_value[np.repeat(np.arange(len(names)), events.counts)[~np.isnan(events.values[:, 0])]] = True
        new = np.flatnonzero((slots == NO_SLOT) & has_value)
        room = max(0, min(self.max_series, draft.limits.max_streams * spec.shards) - draft.roster.count)
        refusals = [Refusal(len(new) - room, self._why_full(draft, spec))] if len(new) > room else []

        wanted = (slots != NO_SLOT) & (events.counts > 0)
        wanted[new[:room]] = True
        if wanted.any():
            is_new_model = not draft.roster.count
            periods = last["time"] // LABELS_RENEWED
            events, backwards = advance(events, last, is_counter=is_counter)
            older += backwards
            refusals += _append(draft, spec, names, events, last, np.flatnonzero(wanted))
            if self.label_sets:
                self._keep_labels(draft, names, np.flatnonzero(last["time"] // LABELS_RENEWED != periods))
            if is_new_model and draft.spec:
                stored.confirm(draft)
        if older and draft.spec:
            draft.count_rows(0, {"out_of_order": older})
        return refusals

    def _keep_labels(self, draft: Draft, names: list[str], chosen: np.ndarray) -> None:
        shortened = [names[index] for index in chosen.tolist() if names[index] in self.label_sets]
        slots = draft.roster.find(shortened)
        if len(existing := np.flatnonzero(slots != NO_SLOT)):
            stored.write_labels(draft, slots[existing], [self.label_sets[shortened[at]] for at in existing.tolist()])

    def _why_full(self, draft: Draft, spec: ModelSpec) -> str:
        most_streams = draft.limits.max_streams * spec.shards
        setting = "BPTT_REMOTE_WRITE_MAX_SERIES" if self.max_series <= most_streams else "BPTT_MAX_STREAMS"
        return (
            f"Model {draft.name!r} has all the series that {setting} allows. Raise it, delete streams, or send fewer "
            "with write_relabel_configs."
        )


def _append(
    draft: Draft, spec: ModelSpec, names: list[str], events: Events, last: np.ndarray, chosen: np.ndarray
) -> list[Refusal]:
    """Admission refuses all for the fault of one, so on a refusal each half has another try."""
    if len(chosen) < len(names):
        (names, events), last = Samples(names, events).of(chosen), last[chosen]
    try:
        admitted = admit_events(draft, spec, names, events, is_new=True, in_pairs=True)
    except DataError as error:
        if len(names) == 1:
            return [Refusal(1, f"In model {draft.name!r}: {error}")]
        halves = np.array_split(np.arange(len(names)), 2)
        return [refusal for half in halves for refusal in _append(draft, spec, names, events, last, half)]
    append_events(draft, admitted)
    if len(existing := np.flatnonzero(admitted.slots != NO_SLOT)):
        stored.write_last(draft, admitted.slots[existing], last[existing])
    return []


def _settled_spec(draft: Draft, default_spec: ModelSpec, column: str) -> ModelSpec:
    spec = draft.spec or default_spec
    if not spec.settled:
        spec = _settle(spec.model_dump_json(), column)
    if not (spec.settled and spec.time_column and spec.columns in ([RATE], [VALUE])) or spec.categorical:
        raise ConflictError(
            f"Model {draft.name!r} cannot take samples: its one column must be the numeric target {VALUE!r} or "
            f"{RATE!r}, with times, and with an interval if it aggregates. Delete it, or rename the metric."
        )
    return spec


def _column_settings(spec: ModelSpec, column: str) -> dict[str, Any]:
    """One spec serves gauges and counters, so it may have settings for the column of the other kind."""
    other = VALUE if column == RATE else RATE
    return {
        "targets": [column],
        "bounds": {name: bounds for name, bounds in spec.bounds.items() if name != other},
        "min_change": {name: change for name, change in spec.min_change.items() if name != other},
    }


@lru_cache(maxsize=64)
def _settle(spec_json: str, column: str) -> ModelSpec:
    spec = ModelSpec.model_validate_json(spec_json)
    fields = spec.model_dump() | (_column_settings(spec, column) if spec.targets is None else {})
    defaults = {"categorical": [], "time_column": "time"}
    return ModelSpec.parse(fields | {name: value for name, value in defaults.items() if fields[name] is None})

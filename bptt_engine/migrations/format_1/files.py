"""The files of format 1, and where their contents go."""

from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from bptt_engine.events import starts
from bptt_engine.migrations.widening import numbered_files, replay_files
from bptt_engine.network.devices import CPU
from bptt_engine.spec import ModelSpec
from bptt_engine.state.history import History
from bptt_engine.state.layout import (
    ALARM,
    CLOCK,
    DETECTOR,
    NEXT_CHOICES,
    PROGRESS_FILE,
    REPORT_FILE,
    UNKNOWN_SLOT,
    Choices,
    CoreSizes,
    EngineRecords,
    Layout,
    NewestOutcomes,
    Progress,
    ReplayFiles,
)
from bptt_engine.state.records import Record
from bptt_engine.state.storage import Changes, RecordFile, Storage
from bptt_engine.training.model import Model

STREAMS_AT_ONCE = 2048
RELEARNED_STEPS = 2**15
"""The new forecaster learns about so much of the streams' history. It only runs through the rest."""
_STATE_PARTS = {"lstm": 2, "gru": 1, "elman": 1, "reservoir": 1, "lru": 3}


class _Report(msgspec.Struct):
    """The part of the report that training depended on."""

    open_sequences: int = 0
    by_lag: list[float] = []
    updates: int = 0
    maturity: int = 0
    profiled_at: int = 0
    habits: list[list[float]] = []


class _OldFiles:
    def __init__(self, spec: ModelSpec) -> None:
        layout = Layout(spec)
        lanes, horizon, others = layout.lanes, spec.horizon, len(layout.predicted) - layout.lanes
        covariates, aggregated = len(layout.numeric_covariates), layout.width if spec.aggregate else 0
        choices = len(layout.categorical_targets), 16
        event_inputs = 2 * (lanes + covariates)
        if len(layout.categorical_targets) + len(layout.categorical_covariates):
            event_inputs += max(16, spec.network.hidden_size // 4)
        series_inputs = 6 + 8 * _season_slots(spec) + 2 * covariates + 8 * bool(len(layout.categorical_covariates))
        series = _core_sizes(spec, series_inputs)
        self.events = _core_sizes(spec, event_inputs) if others else CoreSizes()

        head = [
            *((name, "i8") for name in ("steps", "kept_from", "sequence_start")),
            ("clock", CLOCK),
            ("hidden_norm", "f4"),
            ("open_step", "i8"),
            ("open_values", "f8", (aggregated,)),
            ("open_counts", "f8", (aggregated,)),
            ("forecast", "u1", (lanes * (32 + 8 * horizon),)),
            ("next_ids", "u2", choices),
            ("next_probabilities", "f4", choices),
            ("event_errors", "f8", (3,)),
        ]
        series_state = ("series", "u1", (lanes * (4 * series.state_size + 8 * (10 + 3 * covariates)),))
        event_state = ("event_state", "f4", (1, self.events.state_size))
        serving = [
            ("detectors", DETECTOR, (lanes + len(layout.numeric_outcomes),)),
            ("alarm", ALARM),
            series_state,
            event_state,
            ("last_known", "f8", (others,)),
        ]
        training = [
            ("trained", "i8"),
            ("cursor", "i8"),
            series_state,
            ("series_sensitivity", "f4", (lanes, series.sensitivity_size)),
            event_state,
            ("event_sensitivity", "f4", (1, self.events.sensitivity_size)),
        ]
        levels = len({*spec.quantiles, 0.1, 0.9})
        quality = [
            ("seasons", "i8", (_season_slots(spec),)),
            ("errors", "u1", (lanes * (4 * levels * horizon + 8 * (horizon + 3)),)),
        ]
        periodic = [("audits", "u1", (32 + lanes * (40 * horizon + 616),))]
        self.head = RecordFile("streams/head", np.dtype(head))
        self.serving = RecordFile("streams/serving", np.dtype(serving))
        self.training = RecordFile("streams/training", np.dtype(training))
        self.quality = RecordFile("streams/quality", np.dtype(quality))
        self.periodic = RecordFile("streams/periodic", np.dtype(periodic))


def _season_slots(spec: ModelSpec) -> int:
    return 2 if spec.seasons is None else len(spec.seasons)


def _core_sizes(spec: ModelSpec, inputs: int) -> CoreSizes:
    cell, hidden = spec.network.cell, spec.network.hidden_size
    sensitivity = hidden * hidden * (inputs + 1 + hidden) if cell == "elman" else (inputs + 2) * hidden * 2
    return CoreSizes(spec.network.layers * _STATE_PARTS[cell] * hidden, sensitivity * (spec.training.method == "rtrl"))


class _NewRecords:
    """Some streams' records, in all their files."""

    def __init__(self, slots: np.ndarray) -> None:
        self._slots, self._files = slots, dict[RecordFile, np.ndarray]()

    def fill(self, record: Record, *fields: np.ndarray | int) -> None:
        """Give a record its first fields."""
        stored = self._files.setdefault(record.file, np.zeros(len(self._slots), record.file.dtype))
        for target, source in zip(record.within(stored), fields, strict=False):
            target[...] = source

    def changes(self) -> Changes:
        return Changes(
            writes=[part for file, stored in self._files.items() for part in file.writes(self._slots, stored)]
        )


def move_streams(spec: ModelSpec, storage: Storage, slots: int) -> Iterator[Changes]:
    """Copy all but the old forecaster's state. The new files have other names, so this can begin again at any time."""
    old, layout = _OldFiles(spec), Layout(spec)
    # An event network has learned these steps already, and would learn them again beside the forecaster.
    to_relearn = RELEARNED_STEPS // layout.lanes if layout.lanes == len(layout.predicted) else 0
    new = EngineRecords(layout, Model(spec, layout, {}, CPU).core_sizes())
    for first in range(0, slots, STREAMS_AT_ONCE):
        some = np.arange(first, min(first + STREAMS_AT_ONCE, slots))
        head, serving, training, quality = (
            file.read(storage, some) for file in (old.head, old.serving, old.training, old.quality)
        )
        records, events = _NewRecords(some), new.networks["events"]
        records.fill(layout.position, head["steps"], head["kept_from"], head["sequence_start"], head["clock"])
        records.fill(layout.hidden_norm, head["hidden_norm"])
        records.fill(layout.open_step, head["open_step"], head["open_values"], head["open_counts"])
        newest, classes = _newest_outcomes(spec, storage, some, head)
        records.fill(layout.newest_outcomes, *newest)
        targets = head["next_ids"], head["next_probabilities"]
        records.fill(layout.choices, *(np.concatenate(pair, axis=1) for pair in zip(targets, classes, strict=True)))
        records.fill(layout.event_errors, *head["event_errors"].T[:2, :, None])  # All columns shared them.
        records.fill(new.detectors, serving["detectors"], serving["alarm"])
        records.fill(events.serving, serving["event_state"])
        records.fill(new.last_known, serving["last_known"][:, : len(layout.categorical_targets)])
        records.fill(new.learned, training["trained"], training["cursor"])
        records.fill(events.training, training["event_state"])
        records.fill(events.sensitivity, training["event_sensitivity"])
        if layout.lanes:
            records.fill(layout.seasons, np.pad(quality["seasons"], ((0, 0), (0, 3 - _season_slots(spec)))))
            kept = head["steps"] - head["kept_from"]
            room = np.maximum(to_relearn - starts(kept), 0)
            to_relearn -= kept.sum()
            records.fill(new.revisions, np.maximum(head["steps"] - room, head["kept_from"]), head["steps"], 0, True)
        yield records.changes()


def _newest_outcomes(
    spec: ModelSpec, storage: Storage, slots: np.ndarray, head: np.ndarray
) -> tuple[NewestOutcomes, Choices]:
    """What was expected of each stream's newest step. Only the likeliest class was kept, without its probability."""
    layout, has_ended = Layout(spec), head["sequence_start"] == head["steps"]
    stop = np.maximum(head["steps"] - has_ended * spec.ends_take_a_step, 0) * bool(spec.outcomes)
    expected, known = np.zeros((len(slots), len(layout.predicted))), stop > 0
    newest = History(layout, storage).read(slots[known], stop[known] - 1, np.ones_like(stop[known]))
    expected[known] = newest.steps["expected"]
    ids = np.zeros((len(slots), len(layout.categorical_outcomes), NEXT_CHOICES))
    ids[..., 0] = np.nan_to_num(expected[:, np.isin(layout.predicted, layout.categorical_outcomes)])
    values = expected[:, np.isin(layout.predicted, layout.numeric_outcomes)]
    return NewestOutcomes(stop, values), Choices(ids, np.where(ids > 0, np.nan, 0))


def retire_old_files(spec: ModelSpec, storage: Storage, slots: int) -> Changes:
    """Delete what `move_streams` has copied or left behind, and have the streams rebuilt."""
    old, changes = _OldFiles(spec), Changes()
    for file in (old.head, old.serving, old.training, old.quality, old.periodic):
        changes.deletes += [f"{file.name}/{number}" for number in range(-(-slots // file.per_file))]
    changes.deletes += [
        *numbered_files(storage, "replay/series/rows"),
        *numbered_files(storage, "replay/series/windows"),
    ]
    changes.deletes.append("replay/series/counts")
    if Layout(spec).has_gaps:  # Those windows lack their times.
        changes.deletes += replay_files(storage, "events")
    else:
        changes.writes += _replayed_events(storage, old.events.state_size)

    (stored,) = storage.read([(REPORT_FILE, 0, None)])
    report = msgspec.msgpack.decode(stored, type=_Report) if stored else _Report()
    progress = Progress(report.open_sequences, usual_surprises=np.array(report.habits, np.float64).tobytes())
    if Layout(spec).lanes:
        progress.rebuilding = np.flatnonzero(old.head.read(storage, np.arange(slots))["steps"]).tolist()
    elif report.profiled_at:
        # Profiles were timed by the model's updates, which went on through a restore. Now it is by the weights' own.
        progress.profiled_at = max(0, report.maturity - (report.updates - report.profiled_at))
        progress.by_lag = report.by_lag
    changes.replace(PROGRESS_FILE, msgspec.msgpack.encode(progress))
    return changes


def _replayed_events(storage: Storage, state_size: int) -> list[tuple[str, int, bytes]]:
    """Windows did not know their streams. The new records are larger, so they cover every old one."""
    new_file = ReplayFiles("events", width=1, state_size=state_size).windows
    old_type = np.dtype([("first", "i8"), ("length", "i8"), ("skip", "i8"), ("state", "f2", (state_size,))])
    names = numbered_files(storage, "replay/events/windows")
    old = np.frombuffer(b"".join(storage.read([(name, 0, None) for name in names])), old_type)
    new = np.zeros(len(old), new_file.dtype)
    for name in old_type.names or ():
        new[name] = old[name]
    new["slot"] = UNKNOWN_SLOT
    return new_file.writes(np.arange(len(new)), new)


def usual_seasons(spec: ModelSpec, storage: Storage, slots: int) -> list[int] | None:
    """Those that most of the first streams have, if there are any streams."""
    layout, some = Layout(spec), np.arange(min(slots, STREAMS_AT_ONCE))
    periods = layout.seasons.within(layout.seasons.file.read(storage, some)).periods
    periods = periods[layout.position.within(layout.position.file.read(storage, some)).steps > 0]
    counts = Counter(map(tuple, periods[:, : _season_slots(spec)].tolist()))
    return list(counts.most_common(1)[0][0]) if counts else None


def renamed(old: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """All but the old forecaster's tensors. One optimizer served both networks; now each has its own."""
    new = {name: array for name, array in old.items() if name.startswith("columns/")}
    if any(name.startswith("weights/events.") for name in old):
        for name, array in old.items():
            name = "updates" if name == "steps" else name.removeprefix("weights/").replace("optimizer.", "optimizer/")
            if name == "updates" or (name.startswith("optimizer/") and name.count("/") == 1):
                new[f"{name}/events"] = array
            elif name.rpartition("/")[2].startswith("events."):
                new[name] = array
    return new

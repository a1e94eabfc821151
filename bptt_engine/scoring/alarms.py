"""Keep the lists of anomalies: add alarms, note when their incidents end, and withdraw what is scored anew."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from bptt_engine.events import spans
from bptt_engine.intervals import SECOND
from bptt_engine.results import numbers, shown_scores
from bptt_engine.spec import ModelSpec
from bptt_engine.state.anomaly_lists import (
    KEPT_A_MODEL,
    KEPT_A_STREAM,
    NO_KNOWN_END,
    Anomaly,
    decode_anomalies,
    merged,
    read_anomalies,
)
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.history import decode
from bptt_engine.state.layout import ANOMALIES_FILE, SCORE_STEPS
from bptt_engine.state.pages import Runs
from bptt_engine.state.storage import Changes, Storage
from bptt_engine.state.vocabulary import Vocabulary
from bptt_engine.state.watching import anomalies_file
from bptt_engine.timeline.moments import step_times, time_texts

STILL_OPEN = {"open": True, "ended": None, "ended_step": None}
RELAPSE_STEPS = 256
"""Well over the quiet time after an incident, which steps without a value prolong."""

Edit = Callable[[list[Anomaly]], list[Anomaly]]
"""Of one stream's anomalies, newest first."""


class Turns(NamedTuple):
    """Steps at which a stream's incident opened or closed, each stream's in order."""

    slots: np.ndarray
    steps: np.ndarray
    opens: np.ndarray
    ended_steps: np.ndarray
    ended_times: np.ndarray
    """Of those that closed: the first step that was back to normal."""


class Alarms:
    """Edits wait for the export, so that each stream's list is read and written once."""

    def __init__(self, cache: StreamCache, storage: Storage) -> None:
        self._cache, self._storage = cache, storage
        self._edits: defaultdict[int, list[Edit]] = defaultdict(list)
        self._dropped: set[int] = set()
        self._new: list[Anomaly] = []

    @cached_property
    def _listed(self) -> list[Anomaly]:
        return read_anomalies(self._storage)

    def note(
        self, spec: ModelSpec, vocabulary: Vocabulary, streams: np.ndarray, runs: Runs, threshold: float | np.ndarray
    ) -> int:
        """List the steps that reach the threshold, and count them."""
        found = self._describe(spec, vocabulary, streams, runs, threshold)
        for anomaly in found:
            self._edits[anomaly["slot"]].append(partial(merged, listed=[anomaly]))
        self._new += found
        return len(found)

    def renumber(
        self, spec: ModelSpec, vocabulary: Vocabulary, stream: int, kept: Runs, thresholds: np.ndarray
    ) -> None:
        """List a stream's alarms from its history, which has been laid out anew."""
        found = self._describe(spec, vocabulary, np.full(len(kept.slots), stream), kept, thresholds)
        self._edits[int(self._cache.slots[stream])].append(partial(_renumbered, found))
        self._new += found

    def turn(self, spec: ModelSpec, turns: Turns) -> None:
        """The alarms up to these steps must have been noted."""
        slots, steps, opens, ended_steps = (field.tolist() for field in turns[:-1])
        for at, time in enumerate(time_texts(spec, turns.ended_times)):
            ending = {"open": False, "ended": time, "ended_step": ended_steps[at]}
            edit = partial(_reopened, steps[at]) if opens[at] else partial(_ended, steps[at], ending)
            self._edits[slots[at]].append(edit)

    def withdraw(self, slots: np.ndarray, from_steps: np.ndarray) -> None:
        for slot, step in zip(slots.tolist(), from_steps.tolist(), strict=True):
            self._edits[slot].append(partial(_before, step))

    def mute(self, slots: np.ndarray, first_time: int, stop_time: int) -> None:
        """Withdraw those of these times, though the history may no longer have their steps."""
        for slot in slots.tolist():
            self._edits[slot].append(partial(_outside, first_time, stop_time))

    def drop(self, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            self._edits[slot] = [partial(_before, 0)]
            self._dropped.add(slot)

    def export(self, changes: Changes) -> None:
        if not self._edits:
            return
        listed: defaultdict[int, list[Anomaly]] = defaultdict(list)
        for anomaly in self._listed:
            listed[anomaly["slot"]].append(anomaly)
        slots = [slot for slot in self._edits if slot not in self._dropped]
        stored = dict(zip(slots, self._storage.read([(anomalies_file(slot), 0, None) for slot in slots]), strict=True))
        changes.deletes += map(anomalies_file, self._dropped)
        staying: set[int] = set()
        for slot, edits in self._edits.items():
            anomalies = merged(decode_anomalies(stored.get(slot, b"")), listed[slot])
            for edit in edits:
                anomalies = edit(anomalies)
            staying.update(map(id, anomalies))
            _store(changes, anomalies_file(slot), anomalies[:KEPT_A_STREAM], stored.get(slot, b""))
        every = [*reversed(self._new), *self._listed]
        self._listed = [each for each in every if each["slot"] not in self._edits or id(each) in staying][:KEPT_A_MODEL]
        _store(changes, ANOMALIES_FILE, self._listed, before=None)
        self._edits, self._dropped, self._new = defaultdict(list), set(), []

    def _describe(
        self, spec: ModelSpec, vocabulary: Vocabulary, streams: np.ndarray, runs: Runs, threshold: float | np.ndarray
    ) -> list[Anomaly]:
        layout = self._cache.layout
        flagged = np.flatnonzero(runs.steps["score"] >= threshold * SCORE_STEPS + 1)
        flagged = flagged[~np.isnan(runs.steps["surprise"][flagged])]
        if not len(flagged):
            return []
        owners = np.repeat(np.arange(len(streams)), runs.counts)[flagged]
        steps = spans(runs.first, runs.counts)[flagged]
        stored = decode(runs.steps[flagged]).steps
        culprits, rows = stored["culprit"].sum(axis=1, dtype=np.int64), np.arange(len(steps))
        positions = layout.predicted[culprits]
        values = np.stack([stored["actual"][rows, positions], stored["expected"][rows, culprits]], axis=1)
        columns = [layout.columns[position] for position in positions.tolist()]
        pairs = [
            vocabulary.texts(name, pair) if name in vocabulary.labels else numbers(pair)
            for name, pair in zip(columns, values, strict=True)
        ]
        surprises, scores = shown_scores(stored)
        fields: dict[str, list[Any]] = {
            "slot": runs.slots[owners].tolist(),
            "step": steps.tolist(),
            "time": time_texts(spec, step_times(spec, self._cache, streams[owners], steps, stored["actual"])),
            "surprise": numbers(surprises),
            "anomaly_score": numbers(scores),
            "column": columns,
            "actual": [actual for actual, _ in pairs],
            "expected": [expected for _, expected in pairs],
        }
        return [dict(zip(fields, cells, strict=True)) | STILL_OPEN for cells in zip(*fields.values(), strict=True)]


def _store(changes: Changes, name: str, anomalies: list[Anomaly], before: bytes | None) -> None:
    if (data := msgspec.json.encode(anomalies) if anomalies else b"") == before:
        return
    if data:
        changes.replace(name, data)
    else:
        changes.deletes.append(name)


def _before(step: int, anomalies: list[Anomaly]) -> list[Anomaly]:
    return [anomaly for anomaly in anomalies if anomaly["step"] < step]


def _outside(first_time: int, stop_time: int, anomalies: list[Anomaly]) -> list[Anomaly]:
    def is_within(time: str | None) -> bool:
        return time is not None and first_time <= round(datetime.fromisoformat(time).timestamp() * SECOND) < stop_time

    return [anomaly for anomaly in anomalies if not is_within(anomaly["time"])]


def _ended(step: int, ending: dict[str, Any], anomalies: list[Anomaly]) -> list[Anomaly]:
    for anomaly in _before(step, anomalies):
        if anomaly["open"]:
            anomaly |= ending
    return anomalies


def _reopened(step: int, anomalies: list[Anomaly]) -> list[Anomaly]:
    """An incident that opens without an alarm of its own is a relapse into the last."""
    earlier = _before(step + 1, anomalies)
    if earlier and (last_end := earlier[0]["ended_step"]) is not None and last_end >= step - RELAPSE_STEPS:
        for anomaly in [each for each in earlier if each["ended_step"] == last_end]:
            anomaly |= STILL_OPEN
    return anomalies


def _renumbered(found: list[Anomaly], anomalies: list[Anomaly]) -> list[Anomaly]:
    """Each keeps the end that it had under its old step."""
    by_time = {anomaly["time"]: anomaly for anomaly in anomalies}
    for anomaly in found:
        old = by_time.get(anomaly["time"], NO_KNOWN_END)
        ended_step = old["ended_step"] and old["ended_step"] - old["step"] + anomaly["step"]
        anomaly |= {"open": old["open"], "ended": old["ended"], "ended_step": ended_step}
    return found[::-1]

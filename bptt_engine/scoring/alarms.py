"""The list of a model's recent anomalies."""

from collections import deque
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from bptt_engine.events import spans
from bptt_engine.results import describe_steps
from bptt_engine.spec import ModelSpec
from bptt_engine.state.history import Runs, decode
from bptt_engine.state.layout import ANOMALIES_FILE, SCORE_STEPS, Layout
from bptt_engine.state.storage import Changes, Storage
from bptt_engine.state.vocabulary import Vocabulary

KEPT_ANOMALIES = 1000


class _Alarm(NamedTuple):
    slot: int
    step: int
    clock: np.void
    stored: np.ndarray
    """One item of `Layout.step`."""


class Alarms:
    """New ones are put into words only at an export, so that a flood of them costs no more than the list holds."""

    def __init__(self, layout: Layout, storage: Storage) -> None:
        self._layout, self._storage = layout, storage
        self._new: deque[_Alarm] = deque(maxlen=KEPT_ANOMALIES)
        self._changed = False

    @cached_property
    def _listed(self) -> list[dict[str, Any]]:
        return msgspec.json.decode(self._storage.read([(ANOMALIES_FILE, 0, None)])[0] or b"[]")

    def note(self, runs: Runs, threshold: float | np.ndarray, clocks: np.ndarray, streams: np.ndarray) -> int:
        """List the steps that reach the threshold, and count them. `clocks[streams]` are those of the runs."""
        flagged = np.flatnonzero(runs.steps["score"] >= threshold * SCORE_STEPS + 1)
        if len(newest := flagged[-KEPT_ANOMALIES:]):
            owners = np.repeat(np.arange(len(streams)), runs.counts)[newest]
            steps = spans(runs.first, runs.counts)[newest].tolist()
            stored = decode(runs.steps[newest]).steps[:, None]
            self._new += map(_Alarm, runs.slots[owners].tolist(), steps, clocks.take(streams[owners]), stored)
        return len(flagged)

    def withdraw(self, slots: np.ndarray, from_steps: np.ndarray) -> None:
        first = dict(zip(slots.tolist(), from_steps.tolist(), strict=True))
        self._new = deque((new for new in self._new if new.step < first.get(new.slot, np.inf)), KEPT_ANOMALIES)
        kept = [listed for listed in self._listed if listed["step"] < first.get(listed["slot"], np.inf)]
        self._changed |= len(kept) < len(self._listed)
        self._listed = kept

    def export(self, changes: Changes, spec: ModelSpec, vocabulary: Vocabulary) -> None:
        if self._new or self._changed:
            described = [self._describe(alarm, spec, vocabulary) for alarm in reversed(self._new)]
            self._listed = (described + self._listed)[:KEPT_ANOMALIES]
            changes.replace(ANOMALIES_FILE, msgspec.json.encode(self._listed) if self._listed else b"")
            self._new.clear()
            self._changed = False

    def _describe(self, alarm: _Alarm, spec: ModelSpec, vocabulary: Vocabulary) -> dict[str, Any]:
        layout = self._layout
        page = describe_steps(spec, layout, vocabulary, alarm.clock, np.array([alarm.step]), alarm.stored)
        column = layout.columns[layout.predicted[alarm.stored["culprit"].sum()]]
        found = {name: page[name] and page[name][0] for name in ("step", "time", "surprise", "anomaly_score")}
        values = {name: cells[0] for name, cells in page["columns"][column].items()}
        return {"slot": alarm.slot, **found, "column": column, **values}

"""Advance streams over their new steps: scores for each step, and the newest forecast."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bptt_engine import anomaly
from bptt_engine.events import spans
from bptt_engine.model import Model
from bptt_engine.state.layout import SCORE_STEPS
from bptt_engine.state.report import COUNT, READY_AFTER_UPDATES, Report, smoothed
from bptt_engine.state.results import describe_steps
from bptt_engine.state.vocabulary import Vocabulary
from bptt_engine.streams.cache import StreamCache
from bptt_engine.towers.base import Predictions, Tower, Windows

BLOCK_FLOATS = 2**19
"""Streams advance in blocks of about this many floats of network output, which stay in the processor's cache."""
MOST_ANOMALIES = 1000
QUALITY_AUDITS, QUALITY_STEPS = 200.0, 5000.0
"""How many checked forecasts, or steps of events, a model's skill looks back over."""
GROWN_UPDATES = 2000
"""A model with fewer looks back less far, or the errors of its first hours would long hide what it can do now."""


class Server:
    def __init__(self, model: Model, cache: StreamCache, report: Report) -> None:
        self.model, self.cache, self.report = model, cache, report
        layout = cache.layout
        self._is_category = np.isin(layout.predicted, layout.categorical)
        self._habits = np.array(report.habits or np.zeros((self._is_category.sum(), anomaly.HABITS)))
        self._lanes = sum(tower.lanes for tower in model.towers)
        self._alarms: deque[tuple[int, np.void, int, np.ndarray]] = deque(maxlen=MOST_ANOMALIES)

    def claim(self, rows: np.ndarray, counts: np.ndarray) -> Callable[[], None]:
        """Count the next steps in these streams' rings as theirs, and return the work of scoring them."""
        cache, spec = self.cache, self.model.spec
        first, maturity = cache["steps"][rows], self.report.maturity
        if len(starting := rows[first == cache["sequence_start"][rows]]):
            self.report.open_sequences += len(starting)
            for tower in self.model.towers:
                tower.start(cache, starting)
        cache["steps"][rows] = first + counts
        width = max(spec.network.hidden_size, 2 * spec.horizon, int(self.model.stats.known.max()))
        lane_floats = int(counts.max(initial=1)) * width + 32 * cache.layout.lookahead
        size = max(1, BLOCK_FLOATS // (lane_floats * self._lanes))

        @torch.no_grad()
        def advance() -> None:
            for block in (np.s_[start : start + size] for start in range(0, len(rows), size)):
                self._advance(rows[block], first[block], counts[block], maturity)

        return advance

    def _advance(self, rows: np.ndarray, first: np.ndarray, counts: np.ndarray, maturity: int) -> None:
        """`maturity` is as it was at the claim, since learning may go on beside this."""
        cache = self.cache
        predictions = Predictions(*np.full((2, counts.sum(), len(cache.layout.predicted)), np.nan))
        for tower in self.model.towers:
            tally = self._run(tower, rows, first, counts, predictions)
            if tower is self.model.towers[0] and tally.any():
                checked, memory = (tally[COUNT], QUALITY_AUDITS) if tally[COUNT] else (counts.sum(), QUALITY_STEPS)
                memory *= min(max(maturity / GROWN_UPDATES, 0.1), 1) ** 2 if self.model.spec.learning else 1
                self.report.note_quality(tally, np.exp(-checked / max(memory, self.report.open_sequences)))
        self._score(rows, first, counts, predictions, maturity >= READY_AFTER_UPDATES)

    def _run(
        self, tower: Tower, rows: np.ndarray, first: np.ndarray, counts: np.ndarray, predictions: Predictions
    ) -> np.ndarray:
        cache, network = self.cache, self.model.serving[tower.name]
        lanes, states = tower.lanes_of(rows), cache.by_lane(f"serving.{tower.name}.state")
        lengths = np.repeat(counts, tower.lanes)
        encoded = tower.encode(cache, "serving", rows, first, counts, counts)
        windows = Windows(encoded, lengths, np.zeros_like(lengths), states[lanes])
        inputs = network.read(encoded)
        outputs, state = network.core.run(inputs, torch.from_numpy(windows.state), lengths)
        norms = torch.linalg.vector_norm(network.core.hidden(state), dim=1).numpy()
        states[lanes] = state.numpy()
        if not np.isfinite(mean_norm := float(norms.sum()) / len(norms)):
            states[lanes[~np.isfinite(norms)]] = 0  # Or one overflow would spoil the lane for good.
        elif tower is self.model.towers[0]:
            cache["hidden_norm"][rows] = norms[:: tower.lanes]
            self.report.hidden_norm = smoothed(self.report.hidden_norm, mean_norm, 0.1)
        return tower.predict(network, cache, rows, first, windows, inputs, outputs, predictions)

    def _score(
        self, rows: np.ndarray, first: np.ndarray, counts: np.ndarray, predictions: Predictions, ready: bool
    ) -> None:
        cache, layout, spec = self.cache, self.cache.layout, self.model.spec
        actual, surprises, scores, culprits = anomaly.score_steps(
            cache["ring"], rows, first, counts, cache["sequence_start"], cache["seasons"], layout.lookback,
            layout.predicted, self._is_category, self.model.stats.known, ready,
            spec.learning, spec.anomaly_threshold, *predictions, cache["detectors"], cache["alarm"], self._habits,
        )  # fmt: skip
        self.report.habits = self._habits.tolist()
        records = np.empty(len(actual), layout.step)
        records["actual"], records["expected"], records["culprit"] = actual, predictions.expected, culprits[:, None]
        records["surprise"], records["score"] = surprises, scores * SCORE_STEPS + 1.5
        slots = cache["slot"][rows]
        cache.history.append(slots, first, counts, records)

        flagged = np.flatnonzero(records["score"] >= self.model.spec.anomaly_threshold * SCORE_STEPS + 1)
        if len(flagged):
            self.report.anomalies += len(flagged)
            flagged = flagged[-MOST_ANOMALIES:]
            streams, steps = np.repeat(np.arange(len(rows)), counts)[flagged], spans(first, counts)[flagged]
            clocks = cache["clock"].take(rows[streams])
            self._alarms += zip(slots[streams].tolist(), clocks, steps.tolist(), records[flagged, None], strict=True)

    def forget(self, slots: np.ndarray) -> None:
        gone = set(slots.tolist())
        self._alarms = deque((alarm for alarm in self._alarms if alarm[0] not in gone), MOST_ANOMALIES)

    def take_anomalies(self, vocabulary: Vocabulary) -> list[dict[str, Any]]:
        anomalies, layout = [], self.cache.layout
        while self._alarms:
            slot, clock, step, record = self._alarms.popleft()
            page = describe_steps(self.model.spec, layout, vocabulary, clock, np.array([step]), record)
            column = layout.columns[layout.predicted[record["culprit"].sum()]]
            found = {name: page[name] and page[name][0] for name in ("step", "time", "surprise", "anomaly_score")}
            values = {name: cells[0] for name, cells in page["columns"][column].items()}
            anomalies.append({"slot": slot, **found, "column": column, **values})
        return anomalies

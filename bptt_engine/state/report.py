"""A model's running account of its training and of how good its answers were. Nothing is steered by it."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.measures import describe_measures, pool_measures
from bptt_engine.state.tallies import quality

NORM_BOUNDS = (1e-6, 1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 100.0, 1e4)
HISTORY_POINTS = 128
SMOOTHING = 0.02
READY_AFTER_UPDATES = 16
OVERFLOW_LOG_NORM = 88.0
USUAL_RATES = {"adamw": 0.003, "sgd": 0.03}
"""Learning rates that suit most problems."""
LEAST_USUAL_LOSS = 0.5
"""Of an untrained model, as losses are scaled. A flat stretch of a series costs less, and is no yardstick."""
_COUNTS = (
    "updates",
    "steps_trained",
    "lanes_skipped",
    "anomalies",
    "clipped",
    "norm_sum",
    "labels_unmatched",
    "plans_unmatched",
)


def smoothed(average: float | None, value: float, rate: float = SMOOTHING) -> float:
    return value if average is None else average + rate * (value - average)


class Point(msgspec.Struct):
    update: int
    norm: float
    loss: float


class Trial(msgspec.Struct):
    """The event network against the best constant, under one learning rate, on labels before they are learned."""

    learning_rate: float
    practice: float
    """All the weights' updates, where one at a lowered rate counts for its share of a usual one."""
    updates: int = 0
    labels: int = 0
    loss: float = 0.0
    constant_loss: float = 0.0
    repeated: bool = False
    """The newest labels came from further epochs, so they flatter the network."""
    inputs_vary: bool = False
    class_counts: list[bytes] = []
    """The constant of each categorical column, in float32."""
    levels: list[tuple[float, int]] = []
    """That of each numeric outcome, with the labels that it rests on."""


class Report(msgspec.Struct):
    updates: int = 0
    maturity: int = 0
    """Updates that the present weights have had, here or before a snapshot."""
    steps_trained: int = 0
    lanes_skipped: int = 0
    anomalies: int = 0
    clipped: int = 0
    share_clipped: float | None = None
    loss: float | None = None
    hidden_norm: float | None = None
    norm: float | None = None
    """Of the newest update's gradient, before clipping."""
    typical_log_norm: float | None = None
    norm_buckets: list[int] = msgspec.field(default_factory=lambda: [0] * (len(NORM_BOUNDS) + 1))
    norm_sum: float = 0.0
    by_layer: dict[str, float] = {}
    by_lag: list[float] = []
    share_cut: float | None = None
    """Of the profiled lanes, those whose gradient stopped short of their sequence's beginning."""
    profiled_losses: list[float] = []
    """On profiled steps not yet learned: of the network, and of an untrained model."""
    trial: Trial | None = None
    longest_sequence: int = 0
    """Steps of the longest that has ended."""
    history: list[Point] = []
    tally_sums: list[list[float]] = []
    skill: float | None = None
    coverage: float | None = None
    error_by_horizon: list[float] = []
    measures: bytes = b""
    labels_unmatched: int = 0
    plans_unmatched: int = 0

    @staticmethod
    def decode(data: bytes) -> "Report":
        return msgspec.msgpack.decode(data, type=Report) if data else Report()

    @staticmethod
    def pooled(shards: Sequence["Report"], spec: ModelSpec) -> "Report":
        """Counts and errors are those of all the shards, and gradients are those of the one that learns most."""
        if len(shards) == 1:
            return shards[0]
        busiest = max(shards, key=lambda report: report.updates)
        sums = {name: sum(getattr(report, name) for report in shards) for name in _COUNTS}
        most = {name: max(getattr(report, name) for report in shards) for name in ("maturity", "longest_sequence")}
        pooled = msgspec.structs.replace(busiest, **sums, **most, tally_sums=[])
        pooled.norm_buckets = np.sum([report.norm_buckets for report in shards], axis=0).tolist()
        pooled.history = [
            Point(point.update * pooled.updates // busiest.updates, point.norm, point.loss) for point in busiest.history
        ]
        if tallies := [report.tally_sums for report in shards if report.tally_sums]:
            pooled.note_quality(np.sum(tallies, axis=0), decay=0, horizon=spec.horizon)
        if measures := [report.measures for report in shards if report.measures]:
            pooled.note_measures(pool_measures(measures), has_forecasts=bool(spec.numeric_targets))
        return pooled

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def note_update(self, norm: float, loss: float, clip_norm: float) -> None:
        self.updates += 1
        rate = max(SMOOTHING, 1 / self.updates)
        self.norm, self.loss = norm, smoothed(self.loss, loss, rate)
        self.typical_log_norm = smoothed(self.typical_log_norm, math.log(norm + 1e-30), rate)
        self.clipped += norm > clip_norm
        self.share_clipped = smoothed(self.share_clipped, float(norm > clip_norm), rate)
        self.norm_buckets[bisect_left(NORM_BOUNDS, norm)] += 1
        self.norm_sum += norm
        self._extend_history(Point(self.updates, norm, self.loss))

    def _extend_history(self, newest: Point) -> None:
        """Keep evenly spaced points of the whole run, and the newest."""
        stride = 1 << (newest.update // HISTORY_POINTS).bit_length()
        if self.history and self.history[-1].update % stride:
            self.history.pop()
        if len(self.history) >= HISTORY_POINTS - 1:
            self.history = [point for point in self.history if point.update % stride == 0]
        self.history.append(newest)

    def note_overflow(self) -> None:
        """A gradient too large for floats: no update was taken, but the diagnosis should know."""
        self.typical_log_norm = smoothed(self.typical_log_norm, OVERFLOW_LOG_NORM)

    def start_afresh(self, updates: int) -> None:
        """The weights have had this many updates. The counters go on; what described earlier training goes."""
        self.maturity, self.typical_log_norm = updates, None
        self.by_lag, self.profiled_losses, self.trial = [], [], None

    def note_quality(self, tally: np.ndarray, decay: float, horizon: int) -> None:
        total = tally + decay * np.array(self.tally_sums) if self.tally_sums else tally
        self.tally_sums = total.tolist()
        self.skill, self.coverage, self.error_by_horizon = quality(total, horizon).values()

    def note_measures(self, measures: np.ndarray, *, has_forecasts: bool) -> None:
        """Where a model has numeric targets, its skill is that of their forecasts."""
        self.measures = measures.tobytes()
        if not has_forecasts and (naive := float(measures["naive"].sum())) > 0:
            self.error_by_horizon = [float(measures["own"].sum()) / naive]
            self.skill = 1 - self.error_by_horizon[0]

    @property
    def rows_unmatched(self) -> int:
        """Labels and plans that found no step. Only the engine can tell."""
        return self.labels_unmatched + self.plans_unmatched

    @property
    def status(self) -> str:
        return "ready" if self.maturity >= READY_AFTER_UPDATES else "warming_up"

    def summary(self, spec: ModelSpec) -> dict[str, Any]:
        names = ("status", "steps_trained", "updates", "loss", "skill", "coverage", "error_by_horizon")
        labels = {"labels_unmatched": self.labels_unmatched} if spec.outcomes else {}
        plans = {"plans_unmatched": self.plans_unmatched} if spec.future_covariates else {}
        metrics = describe_measures(spec, self.measures)
        return {name: getattr(self, name) for name in names} | labels | plans | {"metrics": metrics}

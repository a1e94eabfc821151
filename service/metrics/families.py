"""The metrics of models and of the store. None is labelled by stream: `streams.py` has those."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.utils import floatToGoString

from bptt_engine.diagnosis import DIAGNOSES, diagnose
from bptt_engine.state.report import NORM_BOUNDS
from workers.store.catalog import Survey
from workers.store.model_state import ModelState

# Name: where a model's state holds the figure, and what it means.
COUNTERS = {
    "events_accepted": ("events_accepted", "Events that were stored."),
    "events_processed": ("events_processed", "Events that a trainer has scored and committed."),
    "events_late": ("events_late", "Events for steps that had passed."),
    "events_set_aside": ("events_set_aside", "Events that crashed their trainer and were set aside."),
    "steps_trained": ("report.steps_trained", "Fresh steps that were learned from."),
    "updates": ("report.updates", "Updates of the weights."),
    "lanes_skipped": ("report.lanes_skipped", "Lanes left out of an update for not being finite."),
    "anomalies": ("report.anomalies", "Steps that reached the anomaly threshold."),
    "gradient_clipped": ("report.clipped", "Updates whose gradient was clipped."),
}
GAUGES = {
    "streams": ("streams", "Streams in the model."),
    "backlog_events": ("backlog", "Events that are accepted and not yet processed."),
    "backlog_bytes": ("backlog_bytes", "Size of the model's queue."),
    "loss": ("report.loss", "Moving average of the training loss."),
    "forecast_skill": ("report.skill", "1 minus the recent error over a naive forecast's; above 0 is better."),
    "forecast_coverage": ("report.coverage", "Share of recent values that fell between the 0.1 and 0.9 quantiles."),
    "gradient_clip_norm": ("spec.training.clip_norm", "The norm to which gradients are clipped."),
    "hidden_norm": ("report.hidden_norm", "Recent norm of the hidden state."),
}


def bucket_labels(bounds: Sequence[float]) -> list[str]:
    return [*map(floatToGoString, bounds), "+Inf"]


def model_families(models: Sequence[ModelState]) -> Iterator[Metric]:
    for kind, table in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
        for name, (path, meaning) in table.items():
            family = kind(f"bptt_{name}", meaning, labels=["model"])
            for model, value in zip(models, map(attrgetter(path), models), strict=True):
                if value is not None:
                    family.add_metric([model.name], value)
            yield family

    dropped = CounterMetricFamily("bptt_events_dropped", "Events that could not be used.", labels=["model", "reason"])
    for model in models:
        for reason, count in model.dropped.items():
            dropped.add_metric([model.name, reason], count)
    yield dropped

    commits = SummaryMetricFamily("bptt_commit_duration_seconds", "Time that commits took.", labels=["model"])
    for model in models:
        commits.add_metric([model.name], model.commits, model.commit_seconds)
    yield commits
    yield from _gradient_families(models)


def _gradient_families(models: Sequence[ModelState]) -> list[Metric]:
    def gauge(name: str, label: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(name, meaning, labels=["model", label])

    norms = HistogramMetricFamily(
        "bptt_gradient_norm", "Each update's gradient norm before clipping.", labels=["model"]
    )
    layers = gauge("bptt_layer_gradient_norm", "layer", "A recent update's gradient norm in each layer.")
    lags = gauge("bptt_lag_gradient_norm", "lag", "Gradient that reaches this many steps back, at powers of two.")
    diagnoses = gauge("bptt_gradient_diagnosis", "diagnosis", "1 for the present diagnosis, 0 for the others.")
    bounds = bucket_labels(NORM_BOUNDS)
    for model in models:
        name, report = model.name, model.report
        norms.add_metric([name], list(zip(bounds, accumulate(report.norm_buckets), strict=True)), report.norm_sum)
        for layer, norm in report.by_layer.items():
            layers.add_metric([name, layer], norm)
        for lag in (0, *(2**power for power in range(len(report.by_lag).bit_length()))):
            if lag < len(report.by_lag):
                lags.add_metric([name, str(lag)], report.by_lag[lag])
        found = diagnose(report, model.spec).diagnosis
        for diagnosis in DIAGNOSES:
            diagnoses.add_metric([name, diagnosis], diagnosis == found)
    return [norms, layers, lags, diagnoses]


def service_families(survey: Survey) -> list[Metric]:
    return [
        GaugeMetricFamily("bptt_models", "Models in the service.", len(survey.models)),
        GaugeMetricFamily("bptt_live_trainers", "Trainers with a current heartbeat.", survey.trainers),
        GaugeMetricFamily("bptt_redis_memory_used_bytes", "Memory that Redis uses.", survey.memory_used_bytes),
        GaugeMetricFamily("bptt_redis_memory_limit_bytes", "Memory that Redis may use.", survey.memory_limit_bytes),
    ]

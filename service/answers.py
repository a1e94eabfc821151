"""The shapes of answers, for the OpenAPI document. Routes write the JSON themselves, which is far quicker."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from bptt_engine.diagnosis import Diagnosis
from bptt_engine.spec import ModelSpec
from bptt_engine.timeline.admission import DropReason
from service.concerns import Concern

Status = Literal["warming_up", "ready"]


class Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Problem(Answer):
    type: str
    title: str
    status: int
    detail: str
    """The cause, the row or field, and the fix."""


class Receipt(Answer):
    accepted: int
    duplicates: int
    """Rows that had been sent before, and were skipped."""
    late: int
    """Accepted rows for steps that had already passed."""
    dropped: int
    """Rows that cannot be used: some of these, or earlier ones that these have shown up. `notes` says why."""
    plans: int = 0
    """Accepted rows that are plans for steps to come. Only in a model with `future_covariates`."""
    next_offset: int | None
    """Null for a request of many streams."""
    read: dict[str, Any] = {}
    """How the body was read: in a dry run, and when it settles the model's columns."""
    ignored_columns: list[str] = []
    absent_columns: list[str] = []
    notes: list[str] = []
    """Why rows were dropped, and what else was skipped or assumed."""
    set_aside: bool = False
    """The events crashed their trainer and were set aside."""


class Quality(Answer):
    status: Status
    skill: float | None
    """1 minus the recent absolute error over that of repeating the last season: above 0 is better."""
    coverage: float | None
    error_by_horizon: list[float | None]


class SetAside(Answer):
    entry: int
    kind: str
    events: int
    error: str


class Dropped(Answer):
    reason: DropReason
    events: int
    detail: str
    """The cause and the fix."""


class ModelStatus(Quality):
    name: str
    spec: ModelSpec
    streams: int
    events_accepted: int
    events_processed: int
    events_late: int
    events_dropped: int
    """Events that could not be used; `dropped` has them by reason."""
    dropped: list[Dropped]
    backlog: int
    newest_entry: int
    """Requests are queued as entries, numbered from 1."""
    oldest_waiting_entry: int | None
    """All entries before it are processed or set aside; null if all are."""
    steps_trained: int
    updates: int
    loss: float | None
    metrics: dict[str, dict[str, float | None]]
    """By column, one step ahead and before learning: `mae` and `rmse`, or `accuracy` and `log_loss`."""
    labels_unmatched: int = 0
    """Labels whose time lay before every step that is kept. Only in a model with outcomes."""
    plans_unmatched: int = 0
    """Plans for which their stream had no step. Only in a model with future covariates."""
    trainer: str | None
    """The first of `trainers`."""
    trainers: list[str]
    """Those that hold its shards. An idle model may have none."""
    set_aside: list[SetAside]
    concerns: list[Concern]
    """What is wrong with the model, gravest first."""


class Page(Answer):
    total: int
    next_cursor: int | None


class ModelPage(Page):
    models: list[ModelStatus]


class StreamStatus(Quality):
    name: str
    id: str
    """Differs from that of any earlier stream of this name."""
    next_offset: int
    steps: int
    interval: str | None
    last_event: str | None
    incident_open: bool
    seasons: list[int]
    hidden_norm: float | None
    skill_by_column: dict[str, float | None]


class StreamPage(Page):
    streams: list[StreamStatus]


class DeletedStreams(Answer):
    deleted: int


class Anomaly(Answer):
    stream: str
    step: int
    time: str | None
    column: str | None
    actual: float | str | None
    expected: float | str | None
    surprise: float | None
    anomaly_score: float
    open: bool
    """Whether its incident goes on."""
    ended: str | None
    ended_step: int | None
    """The first step that was back to normal, or at which the new level was accepted. `ended` is its time."""


class AnomalyPage(Page):
    anomalies: list[Anomaly]


class StoredMute(Answer):
    id: str
    start: str = Field(alias="from")
    to: str
    streams: list[str] | None
    """Null means all."""


class MuteList(Answer):
    mutes: list[StoredMute]


class Choice(Answer):
    value: str | None
    probability: float


class Total(Answer):
    mean: float | None
    quantiles: dict[str, float | None]


class ColumnForecast(Answer):
    median: list[float | None] = []
    mean: list[float | None] = []
    quantiles: dict[str, list[float | None] | float | None] = {}
    total: Total | None = None
    """The sum over the horizon."""
    next: list[Choice] = []
    """For a categorical target, instead of the others."""
    value: float | str | None = None
    """An outcome's prediction for the newest step, with `quantiles` or `classes`."""
    classes: list[Choice] = []


class NextEvent(Answer):
    seconds: float
    """The median time from the newest event."""
    quantiles: dict[str, float]


class Forecast(Answer):
    first_step: int
    status: Status
    time: list[str] | None
    timezone: str = "UTC"
    columns: dict[str, ColumnForecast]
    next_event: NextEvent | None = None
    """Where categorical targets come at irregular times. Null after an end."""


class Prediction(Forecast):
    hidden: list[float | None]
    """The top layer's output in each lane, the numeric targets' first."""


class Predictions(Answer):
    streams: dict[str, Prediction]


class ColumnScores(Answer):
    actual: list[float | str | None]
    expected: list[float | str | None] = []


class Scores(Answer):
    step: list[int]
    time: list[str | None] | None
    timezone: str = "UTC"
    surprise: list[float | None]
    anomaly_score: list[float | None]
    is_anomaly: list[bool]
    anomaly_column: list[str | None]
    is_muted: list[bool] = []
    """Only in a model with mutes."""
    columns: dict[str, ColumnScores]


class Gradients(Answer):
    norm: float | None
    clip_norm: float
    share_clipped: float | None
    hidden_norm: float | None
    by_layer: dict[str, float | None]
    by_lag: list[float | None]
    diagnosis: Diagnosis
    advice: str
    history: list[dict[str, float | None]]


class Snapshot(Answer):
    id: str
    bytes: int
    created: datetime
    updates: int


class SnapshotList(Answer):
    snapshots: list[Snapshot]


def takes(schemas: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The OpenAPI of a body that a route reads itself, from a schema for each media type."""
    return {"requestBody": {"content": {media_type: {"schema": schema} for media_type, schema in schemas.items()}}}

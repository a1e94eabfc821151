"""A model's settings. Every field is optional; the first events settle the columns left open."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from bptt_engine.errors import DataError
from bptt_engine.intervals import parse_interval

MAX_COLUMNS = 64
MAX_CATEGORIES = 4096
MAX_HISTORY_STEPS = 10_000_000
MAX_SHARDS = 64
MAX_RTRL_ELMAN_SIZE = 64
MAX_LIVE_BACKPROP_STEPS = 2048
"""Every replay pool has room for a window this long."""
MOST_AUTO_WINDOWS = 8
"""How far `"backprop_steps": "auto"` may reach."""
MAX_MUTES, MAX_MUTED_NAMES = 500, 2000
MAX_BATCH_ACTIVATIONS = 2**27
BUILT_IN_CELLS = ("lstm", "gru", "elman", "lru", "reservoir")
CELL_GROUP = "bptt.cells"
TIME_FORMATS = (
    "iso8601",
    "day_first",
    "month_first",
    "year_first",
    "epoch_s",
    "epoch_ms",
    "epoch_us",
    "epoch_ns",
    "excel",
)
PLAIN_LIVE_FIELDS = (
    "learning",
    "quantiles",
    "anomaly_threshold",
    "min_change",
    "accept_after_seconds",
    "mutes",
    "time_format",
    "decimal_mark",
    "units",
    "missing_values",
    "expire_after_seconds",
    "training.learning_rate",
    "training.momentum",
    "training.clip_norm",
)
"""A running engine can take these up."""
ADDED_COLUMN_FIELDS = ("covariates", "future_covariates", "categorical")
LIVE_FIELDS = (
    *PLAIN_LIVE_FIELDS,
    "horizon",
    "interval",
    "timezone",
    "seasons",
    "holidays",
    "bounds",
    "training.backprop_steps",
    *ADDED_COLUMN_FIELDS,
)

Name = Annotated[str, Field(min_length=1, max_length=256)]
Names = Annotated[list[Name], Field(max_length=MAX_COLUMNS)]
Bounds = tuple[float | None, float | None]


_STORED = "stored"


def installed_cells() -> dict[str, EntryPoint]:
    """The cells that installed packages offer. None is imported."""
    return {entry.name: entry for entry in entry_points(group=CELL_GROUP) if entry.name not in BUILT_IN_CELLS}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class NetworkSpec(Settings):
    cell: Annotated[Name, Field(examples=list(BUILT_IN_CELLS))] = "lstm"
    """`lstm`, `gru`, `elman`, `lru` (a diagonal recurrence), `reservoir` (fixed; only its readout learns), or an
    installed entry point of the group `bptt.cells`."""
    hidden_size: int = Field(64, ge=1, le=1024)
    layers: int = Field(1, ge=1, le=4)
    readout: Literal["mealy", "moore"] = "moore"
    """`moore` reads the state alone; `mealy` also reads the current input."""

    @field_validator("cell")
    @classmethod
    def _known_cell(cls, name: str, info: ValidationInfo) -> str:
        if name in BUILT_IN_CELLS or info.context == _STORED or name in installed_cells():
            return name
        choices = ", ".join([*BUILT_IN_CELLS, *sorted(installed_cells())])
        raise ValueError(
            f"there is no cell {name!r}: use one of {choices}, or install it as an entry point {CELL_GROUP}"
        )


class TrainingSpec(Settings):
    method: Literal["truncated", "full", "rtrl"] = "truncated"
    window_steps: int = Field(32, ge=1, le=1024)
    """Steps between updates."""
    backprop_steps: Annotated[int, Field(ge=1, le=16_384)] | Literal["auto"] | None = None
    """How far gradients reach; null means the window."""
    batch_size: int = Field(32, ge=1, le=1024)
    """Most fresh windows in one update."""
    replay: Annotated[int, Field(ge=0, le=256)] | Literal["auto"] = "auto"
    """Past windows learned again for each fresh one."""
    optimizer: Literal["adamw", "sgd", "rprop", "lbfgs"] = "adamw"
    learning_rate: float = Field(0.003, gt=0, le=10)
    momentum: float = Field(0.9, ge=0, lt=1)
    clip_norm: float = Field(1.0, gt=0)
    recompute_steps: int | None = Field(None, ge=1, le=16_384)
    """Keep every Nth state and recompute the rest in the backward pass."""
    max_sequence_steps: int = Field(10_000, ge=1, le=100_000)
    """The longest sequence that `full` accepts."""

    @property
    def chooses_steps(self) -> bool:
        return self.optimizer in ("rprop", "lbfgs")

    @property
    def needs_exact_gradient(self) -> bool:
        """A line search compares losses with their slopes, so no part of the loss may be detached."""
        return self.optimizer == "lbfgs"

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.chooses_steps and self.method != "full":
            raise ValueError(f"{self.optimizer} needs the exact gradient of whole sequences: set method to 'full'")
        if self.backprop_steps is not None and self.method != "truncated":
            raise ValueError(f"method {self.method!r} does not truncate gradients: leave backprop_steps out")
        if isinstance(self.backprop_steps, int) and self.backprop_steps < self.window_steps:
            raise ValueError(
                f"backprop_steps ({self.backprop_steps}) cannot be shorter than window_steps ({self.window_steps}): "
                "raise the first or lower the second"
            )
        if self.method == "rtrl" and self.recompute_steps:
            raise ValueError("rtrl keeps no long past to recompute: leave recompute_steps out")
        if self.method == "rtrl" and self.replay not in (0, "auto"):
            raise ValueError("rtrl carries sensitivities forward and cannot revisit past windows: leave replay out")
        return self

    @property
    def longest_pass(self) -> int:
        """The most steps that one backward pass can cover."""
        if self.method == "full":
            return self.max_sequence_steps
        if self.backprop_steps == "auto":
            return MOST_AUTO_WINDOWS * self.window_steps
        return self.backprop_steps or self.window_steps


class Mute(Settings):
    model_config = ConfigDict(serialize_by_alias=True)

    start: AwareDatetime = Field(alias="from")
    stop: AwareDatetime = Field(alias="to")
    """The first time that is not muted."""
    streams: Annotated[list[Name], Field(min_length=1, max_length=MAX_MUTED_NAMES)] | None = None
    """Their names, whether or not they exist yet. Null means all."""

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if self.stop <= self.start:
            raise ValueError("a mute must end after it begins: give a `to` that is later than its `from`")
        return self

    @property
    def span(self) -> tuple[int, int]:
        """In microseconds."""
        epoch = datetime(1970, 1, 1, tzinfo=UTC)
        return (self.start - epoch) // timedelta.resolution, (self.stop - epoch) // timedelta.resolution

    @property
    def id(self) -> str:
        """It follows from the rest, so asking twice makes one mute."""
        return sha256(ascii([self.span, sorted(set(self.streams or []))]).encode()).hexdigest()[:12]


class ModelSpec(Settings):
    targets: Names | None = None
    """Columns that are read and forecast."""
    covariates: Names = []
    """Columns that are only read."""
    future_covariates: Names = []
    """Columns that are read, and known ahead: a row with these alone, for a step to come, is a plan."""
    outcomes: Names = []
    """Columns that are predicted for the current step and never read."""
    categorical: Annotated[list[Name], Field(max_length=4 * MAX_COLUMNS)] | None = None
    """Which of those columns hold categories."""
    time_column: Name | Annotated[list[Name], Field(min_length=1, max_length=6)] | None = None
    """One column, or several that spell a time together."""
    stream_column: Name = "stream"
    time_format: Name | None = None
    """A name such as `iso8601`, `day_first` or `epoch_ms`, or a pattern such as `%d/%m/%Y %H:%M`."""
    decimal_mark: Literal[".", ","] | None = None
    """Decides numbers such as 1,234 that could be read either way."""
    units: Annotated[dict[Name, Annotated[str, Field(max_length=16)]], Field(max_length=4 * MAX_COLUMNS)] = {}
    """For a column, the unit that its cells may carry, such as `kWh` or `%`."""
    missing_values: Annotated[list[Annotated[str, Field(max_length=256)] | float], Field(max_length=64)] = []
    interval: Annotated[str, Field(max_length=32)] | None = None
    """The time between steps, such as `15m`; `event` makes each event a step. Null infers it per stream."""
    aggregate: Literal["mean", "sum", "min", "max", "last", "count"] | None = None
    timezone: Name = "UTC"
    holidays: Annotated[str, Field(max_length=32)] | None = None
    """A country or region whose public holidays matter, such as `US` or `DE-BY`."""
    seasons: Annotated[list[Annotated[int, Field(ge=2, le=20_000)]], Field(max_length=3)] | None = None
    """Cycle lengths in steps. Null takes them from the interval or finds them in the data."""
    horizon: int = Field(24, ge=1, le=1024)
    quantiles: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(max_length=21)] = [0.05, 0.1, 0.5, 0.9, 0.95]
    bounds: Annotated[dict[Name, Bounds], Field(max_length=MAX_COLUMNS)] = {}
    """For a numeric target, `[low, high]`; null leaves a side open. Without it, limits that the data show are kept."""
    anomaly_threshold: float = Field(0.5, gt=0, le=1)
    min_change: Annotated[dict[Name, Annotated[float, Field(ge=0)]], Field(max_length=2 * MAX_COLUMNS)] = {}
    """For a numeric target or outcome, the smallest deviation that can alarm."""
    accept_after_seconds: float = Field(86_400, ge=1, le=1e10)
    """An incident that has lasted this long ends, and its level is the new normal."""
    mutes: list[Mute] = []
    """Times that neither alarm nor teach."""
    history_steps: int = Field(4096, ge=1, le=MAX_HISTORY_STEPS)
    """Steps of scores that stay readable, at least."""
    expire_after_seconds: float | None = Field(None, ge=1, le=1e10)
    """Delete a stream that gets no event for this long."""
    learning: bool = True
    """False scores and forecasts without changing the weights."""
    seed: int = Field(0, ge=0, lt=2**32)
    shards: int = Field(1, ge=1, le=MAX_SHARDS)
    """Parts of the model that train at once, each with some of its streams and on one trainer."""
    network: NetworkSpec = NetworkSpec()
    training: TrainingSpec = TrainingSpec()

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone: use a name such as 'Europe/Berlin'") from None
        return name

    @field_validator("holidays")
    @classmethod
    def _known_region(cls, region: str | None, info: ValidationInfo) -> str | None:
        if region is None or info.context == _STORED:
            return region
        from holidays import country_holidays  # It is slow to import, and few models need it.

        country, _, part = region.upper().partition("-")
        try:
            country_holidays(country, subdiv=part or None)
        except (NotImplementedError, TypeError):
            raise ValueError(f"no holidays are known for {region!r}: use an ISO code such as 'US' or 'DE-BY'") from None
        return region.upper()

    @field_validator("interval")
    @classmethod
    def _known_interval(cls, text: str | None) -> str | None:
        return text if text in (None, "event") else str(parse_interval(text))

    @field_validator("time_format")
    @classmethod
    def _known_time_format(cls, text: str | None) -> str | None:
        if text is not None and text not in TIME_FORMATS and "%" not in text:
            raise ValueError(f"use a pattern such as '%d/%m/%Y %H:%M', or one of {', '.join(TIME_FORMATS)}")
        return text

    @model_validator(mode="after")
    def _aggregate_has_steps(self) -> Self:
        if self.aggregate and self.interval == "event":
            raise ValueError("with interval 'event' no rows share a step: give an interval or leave aggregate out")
        return self

    @field_validator("quantiles", "seasons")
    @classmethod
    def _ascending(cls, numbers: list[float] | None) -> list[float] | None:
        return numbers and sorted(set(numbers))

    @model_validator(mode="after")
    def _columns_have_one_role(self) -> Self:
        named = self.columns
        if repeated := sorted({name for name in named if named.count(name) > 1}):
            raise ValueError(f"{repeated[0]!r} is named twice: give each column one role")
        if self.targets == [] and not self.outcomes:
            raise ValueError("there is nothing to predict: name targets or outcomes")
        if self.targets == [] and not self.all_covariates:
            raise ValueError("outcomes are never read, so the network has no input: name covariates or targets")
        if self.targets is not None and (stray := set(self.categorical or []) - set(named)):
            raise ValueError(
                f"categorical column {min(stray)!r} has no role: add it to targets, covariates or outcomes"
            )
        return self

    @model_validator(mode="after")
    def _forecasts_can_use_their_settings(self) -> Self:
        numeric = None if self.targets is None else set(self.numeric_targets)
        for name, (low, high) in self.bounds.items():
            if numeric is not None and name not in numeric:
                raise ValueError(f"bounds are for numeric targets, and {name!r} is none: leave it out")
            if low is not None and high is not None and low >= high:
                raise ValueError(f"the bounds of {name!r} leave no room: give [low, high], with low below high")
        for setting in ("future_covariates", "holidays"):
            if getattr(self, setting) and self.interval == "event":
                raise ValueError(f"{setting} need steps that have times: send a time column, or leave them out")
            if getattr(self, setting) and numeric == set():
                raise ValueError(f"{setting} serve the forecasts of numeric targets, and there is none: leave them out")
        return self

    @model_validator(mode="after")
    def _alarms_can_use_their_settings(self) -> Self:
        numeric = {*(self.targets or []), *self.outcomes} - set(self.categorical or [])
        if self.targets is not None and (stray := self.min_change.keys() - numeric):
            raise ValueError(
                f"min_change is for numeric targets and outcomes, and {min(stray)!r} is none: leave it out"
            )
        if len(self.mutes) > MAX_MUTES or sum(len(mute.streams or []) for mute in self.mutes) > MAX_MUTED_NAMES:
            raise ValueError(
                f"a model keeps {MAX_MUTES} mutes, which may name {MAX_MUTED_NAMES:,} streams in all: delete old ones"
            )
        return self

    @model_validator(mode="after")
    def _method_suits_network(self) -> Self:
        network, training = self.network, self.training
        if training.method == "rtrl":
            if network.cell not in ("elman", "lru") or network.layers > 1:
                raise ValueError("rtrl is exact and affordable only for one elman or lru layer: choose one of those")
            if network.cell == "elman" and network.hidden_size > MAX_RTRL_ELMAN_SIZE:
                raise ValueError(
                    f"dense rtrl costs the fourth power of hidden_size: use at most {MAX_RTRL_ELMAN_SIZE}, or 'lru'"
                )
        if network.cell == "reservoir" and (training.backprop_steps or training.recompute_steps):
            raise ValueError("no gradient passes through a reservoir: leave backprop_steps and recompute_steps out")
        if training.longest_pass * max(network.hidden_size * network.layers, self.horizon) > MAX_BATCH_ACTIVATIONS:
            raise ValueError(
                "one backward pass would need gigabytes: lower max_sequence_steps, backprop_steps or hidden_size"
            )
        return self

    @classmethod
    def from_stored(cls, text: bytes) -> Self:
        """A spec that was accepted before. Its results stay readable where its cell is not installed."""
        return cls.model_validate_json(text, context=_STORED)

    @classmethod
    def parse(cls, fields: Any, *, stored: bool = False) -> Self:
        """Validate a user's fields, with a one-line error that names each field at fault."""
        try:
            return cls.model_validate(fields, context=_STORED if stored else None)
        except ValidationError as error:
            faults = [
                f"{'.'.join(map(str, fault['loc']))[:80] or 'spec'}: {fault['msg'].removeprefix('Value error, ')}"
                for fault in error.errors()[:5]
            ]
            raise DataError("; ".join(faults) + ".") from None

    def patched(self, changes: Mapping[str, Any]) -> Self:
        """Return the spec with live changes applied."""
        fields = self.model_dump()
        for section, change in changes.items():
            nested = section == "training" and isinstance(change, Mapping)
            for name in [f"{section}.{name}" for name in change] if nested else [section]:
                if name not in LIVE_FIELDS:
                    raise DataError(
                        f"{name[:80]!r} cannot change in a live model; these can: {', '.join(LIVE_FIELDS)}. "
                        "For other changes, create a new model."
                    )
                if name in ("training.learning_rate", "training.momentum") and self.training.chooses_steps:
                    raise DataError(
                        f"{self.training.optimizer} chooses its own steps, so changing {name} would do nothing. "
                        "To set them yourself, create a model with optimizer 'adamw' or 'sgd'."
                    )
            fields[section] = fields[section] | dict(change) if nested else change
        patched = self.parse(fields, stored=True)
        reaches = {self.training.longest_pass, patched.training.longest_pass}
        if len(reaches) > 1 and max(reaches) > MAX_LIVE_BACKPROP_STEPS:
            raise DataError(
                f"In a live model, backprop_steps changes only up to {MAX_LIVE_BACKPROP_STEPS:,}. Restore a snapshot "
                "into a new model instead."
            )
        if patched.holidays != self.holidays:
            self.parse({"holidays": patched.holidays})
        if self.settled and patched.interval != self.interval:
            self._check_new_interval(patched)
        return self._with_added_columns(patched) if self.settled else patched

    def _check_new_interval(self, patched: Self) -> None:
        if not (self.on_grid and patched.on_grid):
            reason = "steps cannot change between lying on an interval and being single events"
        elif self.aggregate:
            reason = "with an aggregate, its rows have already been merged into steps"
        elif self.training.method == "full":
            reason = "its sequences would change their lengths under method 'full'"
        else:
            return
        raise DataError(f"This model's interval cannot change: {reason}. Create a new model, and send the rows again.")

    def _with_added_columns(self, patched: Self) -> Self:
        """The model's covariates keep their places, in whatever order the change lists them."""
        fields: dict[str, Any] = {}
        for role in ("covariates", "future_covariates"):
            ours, theirs = getattr(self, role), getattr(patched, role)
            if lost := [name for name in ours if name not in theirs]:
                raise DataError(f"A live model can gain {role} but not lose any: list {lost[0]!r} too.")
            fields[role] = ours + [name for name in theirs if name not in ours]
        if recast := (set(self.categorical or []) ^ set(patched.categorical or [])) & set(self.columns):
            raise DataError(
                f"Column {min(recast)!r} cannot change its kind: list the model's categorical columns and the new ones."
            )
        fields["categorical"] = [*(self.categorical or []), *sorted(set(patched.categorical or []) - set(self.columns))]
        patched = patched.model_copy(update=fields)
        own_cell = self.network.cell not in BUILT_IN_CELLS
        if own_cell and (self.outcomes or self.ends_take_a_step) and patched.columns != self.columns:
            raise DataError(
                f"The cell {self.network.cell!r} cannot gain inputs for new covariates. Create a new model."
            )
        return patched

    def with_covariates(self, covariates: list[str], future_covariates: list[str]) -> Self:
        """This spec as it was before it gained the others."""
        if (covariates, future_covariates) == (self.covariates, self.future_covariates):
            return self
        earlier = self.model_copy(update={"covariates": covariates, "future_covariates": future_covariates})
        kept = [name for name in self.categorical or [] if name in earlier.columns]
        return earlier.model_copy(update={"categorical": kept})

    def needs_new_engine(self, revised: Self) -> bool:
        """Whether a change reaches what an engine has built from the spec."""
        names = set(LIVE_FIELDS) - set(PLAIN_LIVE_FIELDS)
        return any(read(self) != read(revised) for read in map(attrgetter, names))

    @property
    def settled(self) -> bool:
        """Whether every column's role and kind, and the source of steps, are known."""
        has_steps = self.time_column is not None or self.interval == "event"
        has_buckets = self.aggregate is None or self.interval is not None
        return self.targets is not None and self.categorical is not None and has_steps and has_buckets

    @property
    def columns(self) -> list[str]:
        """The value columns, in the order that arrays hold them."""
        return [*(self.targets or []), *self.all_covariates, *self.outcomes]

    @property
    def numeric_targets(self) -> list[str]:
        """The columns that the forecaster predicts."""
        return [name for name in self.targets or [] if name not in (self.categorical or [])]

    @property
    def all_covariates(self) -> list[str]:
        return [*self.covariates, *self.future_covariates]

    @property
    def time_columns(self) -> list[str]:
        return [self.time_column] if isinstance(self.time_column, str) else self.time_column or []

    @property
    def on_grid(self) -> bool:
        """Whether steps lie on an interval, rather than one to an event."""
        if self.time_column is None or self.interval == "event":
            return False
        # Logs keep irregular times, so categories alone lie on a grid only when asked to.
        only_categories = self.categorical and self.targets and set(self.targets) <= set(self.categorical)
        return bool(self.interval or self.aggregate or not only_categories)

    @property
    def trains_embeddings(self) -> bool:
        """Sensitivities and reservoirs both stop at the recurrent layer, so what feeds it stays fixed."""
        return self.training.method != "rtrl" and self.network.cell != "reservoir"

    @property
    def ends_take_a_step(self) -> bool:
        """Whether the end of a sequence is itself predicted, as one more step."""
        return any(name in (self.categorical or []) for name in self.targets or [])

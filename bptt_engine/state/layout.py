"""The stored format: every file's name, every stored type, and the sizes that follow from a spec.

A change here is a new `FORMAT_VERSION`, unless the present one has not been released.
"""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from bptt_engine.spec import ModelSpec
from bptt_engine.state.records import Record, store_together
from bptt_engine.state.storage import RecordFile
from bptt_engine.state.tallies import BUCKETS, TALLY_SUMS
from bptt_engine.state.trackers import COLUMN_TRACKER, TRACKER
from bptt_engine.state.watching import SIGNALS, TAIL_EDGES, Incidents, OpenCells, Remuting, Verdicts

FORMAT_VERSION = 2

FORMAT_FILE = "model/format"
"""The `Shape` that the other files have."""
WEIGHTS_FILE = "model/weights"
"""Safetensors: the networks' tensors by name, then the same under `average/` and `optimizer/`, and `columns/`."""
FORECASTER_FILE = "model/forecaster"
"""A digest, and then safetensors: a copy of the averaged weights that forecasts are read with."""
VOCABULARY_FILE = "model/vocabulary"
PROGRESS_FILE = "model/progress"
REPORT_FILE = "model/report"
OUTCOMES_FILE = "model/outcomes"
PREDICTION_FILES = WEIGHTS_FILE, FORECASTER_FILE, VOCABULARY_FILE, PROGRESS_FILE, REPORT_FILE, OUTCOMES_FILE
"""All that a forecast from a fresh state depends on."""
ANOMALIES_FILE = "store/anomalies"
"""A JSON list of the model's recent anomalies, newest first."""
NAMES_FILE = "library/names"
"""A `Learner`'s stream names with their slots. The service keeps these in Redis's own types."""

BAND = (0.1, 0.9)
"""The band whose coverage is reported, whichever quantiles a model answers with."""
NEXT_CHOICES = 16
"""How many of the likeliest next categories a forecast lists."""
GAP_BINS = 73
"""Of the time between events."""
SCORE_STEPS = 65_534
"""Anomaly scores are stored as 1 + this many levels; zero marks a step that was never written."""
MUTED_SCORE = 2
"""Marks a muted step, together with a surprise that is NaN."""
HELD_ROWS = 16
"""Rows that wait until a stream's interval can be told."""
MOST_PLANS = 2**16
"""A stream keeps the plans of so many times: the nearest."""
SUSPECT_ROWS = 5
"""Rows that can wait once it is, to show whether the stream has jumped ahead or slowed down."""
REMEMBERED_CHUNKS = 16
REMEMBERED_THRESHOLDS = 8
LEAST_LOOKBACK = 3000
PAGE_BYTES = 4080  # With Redis's own header, a page then fills a 4 KiB allocation.
LEAST_PAGE_STEPS = 64
TAIL_BYTES = 160  # Eight steps of one column.
LEAST_WEIGHED_STEPS = 4096

CLOCK = np.dtype(
    [
        ("unit", "<i8"),  # UNKNOWN until the interval is settled
        ("size", "<i8"),
        ("origin", "<i8"),  # the time of index 0: UTC for a fixed interval, else on the local wall clock
        ("month_day", "<i8"),
        ("shift", "<i8"),  # step minus index
        ("next_step", "<i8"),
        ("first_step", "<i8"),  # above 0, earlier steps had another shift; below, older rows were only learned
        ("sequence_start", "<i8"),
        ("in_sequence", "<i8"),
        ("newest_time", "<i8"),
        ("newest_index", "<i8"),
        ("trusted_index", "<i8"),  # behind newest_index while no second row vouches for the newest
        ("widest_gaps", "<i8", (2,)),
        ("held", "<i8"),
        ("held_times", "<i8", (HELD_ROWS,)),  # ascending
    ]
)

COURSE = np.dtype(
    [
        ("clock", "u1", (CLOCK.itemsize - 8 * (HELD_ROWS - SUSPECT_ROWS),)),
        ("oldest", "<i8"),  # the history surely reaches back to this index
        ("gap_from", "<i8"),  # no row lies between these two, the second of which ended the last far jump
        ("gap_to", "<i8"),
        ("ahead_first", "<i8"),  # the indexes of the rows that wait ahead of the stream
        ("ahead_last", "<i8"),
        ("unseen_first", "<i8", (2,)),  # the widest spans that have had no row
        ("unseen_stop", "<i8", (2,)),
        ("gap_rows", "<i4"),  # that have filled the gap in order, with no new step between them
        ("rows", "<i4"),
        ("stride", "<f4"),  # the steps between the newest rows, and how many have kept to it
        ("strides", "<i2"),
        ("mark", "<i2"),
    ]
)
"""Another view of a settled `CLOCK`, which needs only `SUSPECT_ROWS` of its held times."""

_SENT = np.dtype(
    [
        ("chunks", "<u8", (REMEMBERED_CHUNKS,)),  # digests, the newest first
        ("first_chunk", "<u8"),
        ("tail", "<u8"),  # the digest of the last rows
        ("newest_time", "<i8"),
        ("started_over", "<i8"),  # the first chunk has come again, and the sender has yet to catch up
    ]
)
_COUNTS = [("next_offset", "<i8"), ("sequence_rows", "<i8")]
"""On a grid, where the clock knows a sequence's length, `sequence_rows` is how far a resent stream has come."""
_GRID = [("recent_rows", "<f4"), ("recent_shared", "<f4"), ("clock", CLOCK)]
LEDGER = np.dtype([*_COUNTS, *_GRID, ("sent", _SENT)])
"""What admission remembers of a stream; all zeros when it is new. The service stores just the parts in use."""
UNTIMED_LEDGER = np.dtype(_COUNTS)
GRID_LEDGER = np.dtype([*_COUNTS, *_GRID])
EVENT_LEDGER = np.dtype([*_COUNTS, ("sent", _SENT)])
LIBRARY_LEDGERS = RecordFile("library/ledgers", LEDGER)

DETECTOR = np.dtype(
    [
        *((name, "f8") for name in ("centre", "previous")),
        *((name, "f4", (SIGNALS,)) for name in ("peak", "total", "highest", "record", "usual", "inverse_bar")),
        ("edges", "f4", (TAIL_EDGES,)),
        *((name, "f4") for name in ("shift", "unrest", "bias", "repeats", "missed", "seen")),
        *((name, "i2") for name in ("blocks", "length", "extension", "in_incident")),
        ("beyond", "i2"),  # These two lie in what was padding in format 1, whose detectors are read as this type.
        ("has_negative", "?"),
    ],
    align=True,
)
"""A numeric column's anomaly detector. Counts in float32 stop growing at 2**24, long after they cease to matter."""
ALARM = np.dtype([("quiet_steps", "f4"), ("worst", "f4")])
"""How long a stream's last alarm holds others back, and the worst sudden excess since."""
USUAL_SURPRISE = np.dtype([("count", "f8"), ("mean", "f8"), ("variance", "f8"), ("since_novel", "f8")])
"""A categorical column's anomaly detector, which all the model's streams share."""

MEASURE = np.dtype(
    [
        ("count", "f8"),
        ("absolute", "f8"),  # A column's recent mean error, where a wrong category counts as 1.
        ("root_square", "f8"),
        ("surprises", "f8"),  # The values that `log_loss` rests on.
        ("log_loss", "f8"),
        ("own", "f8"),  # Of a category or an outcome: the mean error in units, and the naive guess's.
        ("naive", "f8"),
    ]
)
COUNTED_CLASSES, LEVEL_BINS, ERROR_BINS = 16, 8, 97
OUTCOME = np.dtype(
    [
        *((name, "f8") for name in ("centre", "unit", "median", "count")),
        ("labels", "f8", (LEVEL_BINS,)),
        ("errors", "f4", (LEVEL_BINS, ERROR_BINS)),  # At each level, the share of recent errors in each bin.
        ("classes", "f4", (COUNTED_CLASSES,)),
        ("class_counts", "f4", (COUNTED_CLASSES,)),
    ]
)
"""An outcome's best constant, and the spread of its errors."""

FORECASTER_INPUTS, COLUMN_FEATURES = 28, 10
SEASON_SLOTS = 3

AUDITS_IN_FLIGHT, QUANTILE_KNOTS = 8, 13
AUDIT = np.dtype(
    [
        ("due", "i8"),  # The step that was forecast; zero in a free place.
        ("median", "f8"),
        ("unit", "f8"),
        ("knots", "f4", (QUANTILE_KNOTS,)),  # These and the naive forecast are distances from the median, in units.
        ("naive", "f4"),
        ("horizon", "i2"),
        ("held", "?", (QUANTILE_KNOTS,)),  # Whether a knot lay at a limit, where stretching it would change nothing.
    ]
)
"""A forecast for one step, kept to be checked."""


class Progress(msgspec.Struct):
    """What training and scoring depend on beside the weights. The `Report` is only for people."""

    open_sequences: int = 0
    by_lag: list[float] = []
    """How much of one step's gradient reaches the input k steps earlier."""
    profiled_at: int = 0
    reach: int = 0
    """The most steps that gradients covered when the weights last learned; zero if that is not known."""
    usual_surprises: bytes = b""
    """One `USUAL_SURPRISE` for each predicted categorical column."""
    stretches: list[float] = []
    """The calibration that all streams share: the log of a factor on each knot's distance from the median."""
    audited: int = 0
    """The forecasts that it rests on."""
    rebuilding: list[int] = []
    """The slots of the streams whose rebuild is due or under way."""
    repeating: int = 0
    """The request whose epochs were begun last."""
    repeated_sequences: int = 0
    stale: list[int] = []
    """Those whose revisions have yet to earn one."""
    first_threshold: float = 0.0
    """The `anomaly_threshold` of steps that a stream's `Thresholds` say nothing of; zero if it is the spec's."""
    remuting: list[Remuting] = []

    @staticmethod
    def decode(data: bytes) -> "Progress":
        return msgspec.msgpack.decode(data, type=Progress) if data else Progress()


class Position(NamedTuple):
    steps: Annotated[ndarray, "i8"]
    kept_from: Annotated[ndarray, "i8"]
    sequence_start: Annotated[ndarray, "i8"]
    clock: Annotated[ndarray, CLOCK]


class Tail(NamedTuple):
    """The newest steps of the history, as far as they are not in its pages yet."""

    first: Annotated[ndarray, "i8"]
    counts: Annotated[ndarray, "i8"]
    steps: Annotated[ndarray, "u1", TAIL_BYTES]


class HiddenNorm(NamedTuple):
    norm: Annotated[ndarray, "f4"]


class OpenStep(NamedTuple):
    """The step that is still being aggregated."""

    stop: Annotated[ndarray, "i8"]
    """One past that step; zero if there is none."""
    values: Annotated[ndarray, "f8", "aggregated_width"]
    counts: Annotated[ndarray, "f8", "aggregated_width"]


class HeldRows(NamedTuple):
    values: Annotated[ndarray, "f8", HELD_ROWS, "width"]


class Revisions(NamedTuple):
    """The span of steps that changed since the stream was last run."""

    first: Annotated[ndarray, "i8"]
    stop: Annotated[ndarray, "i8"]
    """Zero if none did."""
    paid_at: Annotated[ndarray, "i8"]
    """The step by which new events will have made up for the cost of earlier rebuilds."""
    keeps_scores: Annotated[ndarray, "?"]
    """The steps are only to be learned again, as by a new network."""


class Thresholds(NamedTuple):
    """The `anomaly_threshold` that a stream's steps were scored under: each from its first step on, the newest last."""

    first: Annotated[ndarray, "i8", REMEMBERED_THRESHOLDS]
    values: Annotated[ndarray, "f8", REMEMBERED_THRESHOLDS]
    """Zero in a free place."""


class Outlook(NamedTuple):
    """What a forecast starts from, with the trackers and the history. It outlasts the end of its sequence."""

    start: Annotated[ndarray, "i8"]
    stop: Annotated[ndarray, "i8"]
    """The steps of that sequence that have been served."""
    readouts: Annotated[ndarray, "f4", "lanes", "readout_size"]
    """The core's newest output."""


class Trackers(NamedTuple):
    lanes: Annotated[ndarray, TRACKER, "lanes"]
    columns: Annotated[ndarray, COLUMN_TRACKER, "read_columns"]


class Seasons(NamedTuple):
    periods: Annotated[ndarray, "i8", SEASON_SLOTS]
    """Ascending, and zero where there are fewer."""
    next_search: Annotated[ndarray, "i8"]
    """The age at which seasons are next looked for."""
    phase: Annotated[ndarray, "i8"]
    """Whole intervals from a fixed Monday, or January, to step 0."""
    unit: Annotated[ndarray, "i8"]
    size: Annotated[ndarray, "i8"]


class ForecastQuality(NamedTuple):
    errors: Annotated[ndarray, "f4", "lanes", 2]
    """Over all horizons: the forecast's, and the naive one's."""
    stretches: Annotated[ndarray, "f4", "lanes", 2]
    """The lane's own calibration: the log of a further factor below the median, and above it."""


class ForecastErrors(NamedTuple):
    tallies: Annotated[ndarray, "f4", "lanes", len(BUCKETS), TALLY_SUMS]


class Audits(NamedTuple):
    next_tick: Annotated[ndarray, "i8"]
    """The step at which audits are next settled and issued; zero until a sequence's first is planned."""
    in_flight: Annotated[ndarray, AUDIT, "lanes", AUDITS_IN_FLIGHT]
    readouts: Annotated[ndarray, "f4", "planned_lanes", "readout_size"]
    """With future covariates, audits wait for those. These two are what their origin left."""
    numbers: Annotated[ndarray, "f4", "planned_lanes", "read_columns", COLUMN_FEATURES]


class Choices(NamedTuple):
    """The likeliest categories: of each target for the next step, and then of each outcome for the newest."""

    ids: Annotated[ndarray, "u2", "classified", NEXT_CHOICES]
    probabilities: Annotated[ndarray, "f4", "classified", NEXT_CHOICES]


class NewestOutcomes(NamedTuple):
    stop: Annotated[ndarray, "i8"]
    """One past the step that they were predicted for; zero if there is none."""
    values: Annotated[ndarray, "f8", "numeric_outcomes"]


class NextGap(NamedTuple):
    probabilities: Annotated[ndarray, "f2", "gap_bins"]
    """Of the time until the next event. All zero after an end."""


class EventErrors(NamedTuple):
    """Recent errors of the predicted categories and outcomes."""

    own: Annotated[ndarray, "f4", "event_columns"]
    naive: Annotated[ndarray, "f4", "event_columns"]


class LastKnown(NamedTuple):
    values: Annotated[ndarray, "f8", "categorical_targets"]


class Detectors(NamedTuple):
    columns: Annotated[ndarray, DETECTOR, "predicted_numbers"]
    alarm: Annotated[ndarray, ALARM]


class HiddenState(NamedTuple):
    packed: Annotated[ndarray, "f4", "network_lanes", "state_size"]


class Sensitivity(NamedTuple):
    """Of the hidden state to the weights. It has no size unless the method is RTRL."""

    packed: Annotated[ndarray, "f4", "network_lanes", "sensitivity_size"]


class Learned(NamedTuple):
    until: Annotated[ndarray, "i8"]
    """The first step whose loss is still to be learned."""
    cursor: Annotated[ndarray, "i8"]
    """The step before which the training state stands; earlier than `until` if gradients reach back."""


class PreviousWindow(NamedTuple):
    """Where the event network's last window began."""

    stride: Annotated[ndarray, "i8"]
    """Steps before the cursor; zero if this sequence has no such window."""
    state: Annotated[ndarray, "f4", "state_size"]


def _training_lag(spec: ModelSpec, forecasts: bool) -> int:
    return spec.training.longest_pass + spec.training.window_steps + spec.horizon * forecasts + 2


def _ring_steps(spec: ModelSpec, forecasts: bool) -> int:
    wanted_lookback = max(LEAST_LOOKBACK, 2 * max(spec.seasons or [0])) if forecasts else 1
    return 1 << (_training_lag(spec, forecasts) + wanted_lookback - 1).bit_length()


def kept_steps(spec: ModelSpec) -> int:
    """How many of a stream's newest steps stay in its history."""
    return max(spec.history_steps, _ring_steps(spec, bool(spec.numeric_targets)))


class Layout:
    """Column groups, sizes and records that follow from a settled spec. It is all that reading results needs."""

    def __init__(self, spec: ModelSpec) -> None:
        self._group_columns(spec)
        self._size_rings(spec)
        read_columns = self.lanes + len(self.numeric_covariates)
        mealy = spec.network.readout == "mealy"
        self.sizes = {
            "width": self.width,
            "aggregated_width": self.width if spec.aggregate else 0,
            "lanes": self.lanes,
            "planned_lanes": self.lanes * bool(spec.future_covariates),
            "read_columns": read_columns if self.lanes and read_columns > 1 else 0,
            "readout_size": spec.network.hidden_size + FORECASTER_INPUTS * mealy,
            "categorical_targets": len(self.categorical_targets),
            "classified": len(self.categorical_targets) + len(self.categorical_outcomes),
            "numeric_outcomes": len(self.numeric_outcomes),
            "gap_bins": GAP_BINS * (self.has_gaps and len(self.categorical_targets) > 0),
            "event_columns": len(self.predicted) - self.lanes,
            "predicted": len(self.predicted),
            "predicted_numbers": self.lanes + len(self.numeric_outcomes),
        }
        self._lay_out_files()

    def _group_columns(self, spec: ModelSpec) -> None:
        self.columns = spec.columns

        def positions(names: list[str], *, categorical: bool) -> ndarray:
            chosen = [name for name in names if (name in (spec.categorical or [])) == categorical]
            return np.array([self.columns.index(name) for name in chosen], np.int64)

        self.numeric_targets = positions(spec.targets or [], categorical=False)
        self.categorical_targets = positions(spec.targets or [], categorical=True)
        self.numeric_covariates = positions(spec.all_covariates, categorical=False)
        self.categorical_covariates = positions(spec.all_covariates, categorical=True)
        self.numeric_outcomes = positions(spec.outcomes, categorical=False)
        self.categorical_outcomes = positions(spec.outcomes, categorical=True)
        self.categorical = positions(self.columns, categorical=True)
        self.predicted = np.concatenate(
            [self.numeric_targets, self.categorical_targets, self.categorical_outcomes, self.numeric_outcomes]
        )
        weighed = self.columns if spec.aggregate in ("mean", "last") else spec.categorical if spec.aggregate else None
        self.weighed = {self.columns.index(name): name for name in weighed or []}
        """By position, the names of the columns whose steps keep their `MERGED_ROWS`."""
        self.lanes = len(self.numeric_targets)
        """Numeric targets of a stream; the other predicted columns share one more lane."""
        # Where a step's time does not follow from its number, it travels as a last column.
        self.stores_times = spec.time_column is not None and (not spec.on_grid or spec.ends_take_a_step)
        self.width = len(self.columns) + self.stores_times
        self.has_gaps = spec.time_column is not None and not spec.on_grid and len(self.predicted) > self.lanes
        """Whether the event network has the time between events."""

    def _size_rings(self, spec: ModelSpec) -> None:
        self.lookahead = spec.horizon if self.lanes else 0
        """Steps after a window that its loss needs."""
        self.ring_steps = _ring_steps(spec, bool(self.lanes))
        """Recent steps that an engine holds in memory."""
        self.lookback = self.ring_steps - _training_lag(spec, bool(self.lanes))
        self.kept_steps = kept_steps(spec)
        self.weighed_steps = max(spec.history_steps, LEAST_WEIGHED_STEPS)
        """The newest steps that keep their `MERGED_ROWS`. Unlike `kept_steps`, no live change moves it."""

    def _lay_out_files(self) -> None:
        self.step = np.dtype(
            [
                ("actual", "f8", (self.width,)),
                ("expected", "f8", (len(self.predicted),)),
                ("surprise", "f2"),  # Below zero, or NaN with a sign, on a step that opens a sequence.
                ("score", "u2"),
                ("culprit", "u1", (int(len(self.predicted) > 1),)),
            ]
        )
        self.page_steps = max(LEAST_PAGE_STEPS, PAGE_BYTES // self.step.itemsize)
        self.tail_steps = TAIL_BYTES // self.step.itemsize

        self.position = Record(Position, self.sizes)
        self.tail = Record(Tail, self.sizes)
        self.hidden_norm = Record(HiddenNorm, self.sizes, derived=True)
        self.open_step = Record(OpenStep, self.sizes)
        self.outlook = Record(Outlook, self.sizes, derived=True)
        self.serving_trackers = Record(Trackers, self.sizes, derived=True)
        self.choices = Record(Choices, self.sizes, derived=True)
        self.newest_outcomes = Record(NewestOutcomes, self.sizes, derived=True)
        self.next_gap = Record(NextGap, self.sizes, derived=True)
        self.event_errors = Record(EventErrors, self.sizes)
        self.verdicts = Record(Verdicts, self.sizes, derived=True)
        each_event = self.tail, self.hidden_norm, self.open_step, self.outlook, self.serving_trackers, self.verdicts
        of_events = self.choices, self.newest_outcomes, self.next_gap, self.event_errors
        store_together("streams/newest", self.position, *each_event, *of_events)

        self.held_rows = Record(HeldRows, self.sizes)
        store_together("streams/held", self.held_rows)

        self.thresholds = Record(Thresholds, self.sizes)
        store_together("streams/thresholds", self.thresholds)

        self.seasons = Record(Seasons, self.sizes, derived=True)
        self.forecast_quality = Record(ForecastQuality, self.sizes)
        store_together("streams/summary", self.seasons, self.forecast_quality)

        self.forecast_errors = Record(ForecastErrors, self.sizes)
        store_together("streams/errors", self.forecast_errors)


class CoreSizes(NamedTuple):
    """Floats that one lane carries. They are a network's to say, since its cell may be a user's own."""

    state_size: int = 0
    sensitivity_size: int = 0


class NetworkRecords:
    """What a stream's lanes carry through one network. Serving and training each go at their own pace."""

    def __init__(self, lanes: int, core: CoreSizes) -> None:
        sizes = {"network_lanes": lanes, **core._asdict()}
        self.serving = Record(HiddenState, sizes, derived=True)
        self.training = Record(HiddenState, sizes, derived=True)
        self.sensitivity = Record(Sensitivity, sizes, derived=True)


class EngineRecords:
    """The records that only an engine reads."""

    def __init__(self, layout: Layout, cores: dict[str, CoreSizes]) -> None:
        series = NetworkRecords(layout.lanes, cores.get("series", CoreSizes()))
        events = NetworkRecords(1, cores.get("events", CoreSizes()))
        self.networks = {"series": series, "events": events}

        self.detectors = Record(Detectors, layout.sizes, derived=True)
        self.last_known = Record(LastKnown, layout.sizes)
        store_together("streams/scoring", self.detectors, series.serving, events.serving, self.last_known)

        self.incidents = Record(Incidents, layout.sizes, derived=True)
        store_together("streams/incidents", self.incidents)

        self.open_cells = Record(OpenCells, layout.sizes, derived=True)
        store_together("streams/cells", self.open_cells)

        self.learned = Record(Learned, layout.sizes, derived=True)
        self.training_trackers = Record(Trackers, layout.sizes, derived=True)
        each_window = series.training, self.training_trackers, series.sensitivity, events.training, events.sensitivity
        self.previous_window = Record(PreviousWindow, cores.get("events", CoreSizes())._asdict(), derived=True)
        store_together("streams/learning", self.learned, *each_window, self.previous_window)

        self.audits = Record(Audits, layout.sizes, derived=True)
        store_together("streams/audits", self.audits)

        self.revisions = Record(Revisions, layout.sizes)
        store_together("streams/revisions", self.revisions)


def history_page(slot: int, page: int) -> str:
    """The file that holds `Layout.page_steps` of a stream's steps."""
    return f"history/{slot}/{page}"


def ahead_file(slot: int) -> str:
    """The file that holds the rows that wait ahead of a stream, if any do, in the form of `StoredPlans`."""
    return f"ahead/{slot}"


MERGED_ROWS = np.dtype("<u4")
"""What a late row is weighed against: how many rows went into a mean, or the stamp of the row that a last value had."""


def merged_rows_file(slot: int, column: str) -> str:
    """A ring of `Layout.weighed_steps` items of `MERGED_ROWS`, by index on the grid."""
    return f"merged/{slot}/{column}"


def plans_file(slot: int) -> str:
    """The file that holds a stream's `StoredPlans`, if it has any."""
    return f"plans/{slot}"


class StoredPlans(msgspec.Struct, array_like=True, gc=False):
    times: memoryview = memoryview(b"")
    """int64, ascending."""
    values: dict[str, memoryview] = {}
    """float64, by the column's name, so that they stay readable when a model gains columns."""


NO_ORIGINS = np.dtype(("u1", (0,)))
UNKNOWN_SLOT = -1
"""The owner of a replayed window that may be any stream's."""


class ReplayFiles:
    """One network's past windows: their features lie end to end in one ring, and their beginnings in another."""

    def __init__(
        self, network: str, width: int, state_size: int, item: DTypeLike = "f8", origins: DTypeLike = NO_ORIGINS
    ) -> None:
        """`item` is the type of a step's features, and `origins` that of all a window's origins."""
        folder = "replay/forecaster" if network == "series" else f"replay/{network}"
        self.counts = f"{folder}/counts"
        """Four int64: steps and windows ever added, the oldest window that is still whole, and the longest."""
        self.steps = RecordFile(f"{folder}/rows", np.dtype([("features", item, (width,))]))
        window: list[tuple] = [
            ("first", "i8"),
            ("length", "i8"),  # zero once the window is forgotten
            ("skip", "i8"),
            ("state", "f2", (state_size,)),
            ("origins", origins),
        ]
        self.window_bytes = np.dtype(window).itemsize
        """What a window counts for in the pool's budget."""
        owner = [("slot", "i8"), ("stop", "i8")]  # its stream, and the step before which it ends
        self.windows = RecordFile(f"{folder}/windows", np.dtype([*window, *owner]))

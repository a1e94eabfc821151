"""Streams' newest results as Prometheus series, each with the labels of the series that it was made from."""

import re
from collections.abc import Iterable, Iterator
from math import isnan
from typing import NamedTuple

import msgspec
import numpy as np
from prometheus_client.utils import floatToGoString

from bptt_engine.intervals import SECOND
from bptt_engine.mutes import muted_at
from bptt_engine.results import Results
from bptt_engine.state.layout import Layout
from workers.store.files import labels_file
from workers.store.model import Model

PREFIX = "bptt_stream_"
GAUGES = {
    "actual": "The newest value.",
    "expected": "What was expected of it; in an incident, what was expected before that began.",
    "lower": "The lower edge of the band around that.",
    "upper": "The upper edge of the band around that.",
    "anomaly_score": "The column's score at the newest step.",
    "incident_open": "1 while the column is in an incident.",
    "missing": "1 while a numeric target's newest step has no value; otherwise absent.",
    "last_event_timestamp_seconds": "The time of the stream's newest event.",
    "interval_seconds": "The time between the stream's steps; infinite once its sequence has ended.",
    "muted": "1 while a mute covers the stream.",
}
OMITTED = "bptt_stream_columns_omitted"
OWN_LABELS = ("model", "stream", "column")
COLUMNS_AT_ONCE = 2048

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_LABEL = re.compile(rf"[{{,]({_QUOTED}|\w+)=({_QUOTED})(?=[,}}])")
"""One that is whole, in a label set as remote write spells it."""
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _Column(NamedTuple):
    """Of one stream."""

    model: str
    stream: str
    name: str
    label_set: str
    values: list[float]
    """Of the `GAUGES`; NaN for one that it lacks."""


def series_labels(label_set: str) -> dict[str, str]:
    """Those that the text spells. As in Prometheus, one whose name is taken gets the prefix `exported_`."""
    labels: dict[str, str] = {}
    for spelled_name, spelled_value in _LABEL.findall(label_set) if label_set.startswith("{") else ():
        try:
            name = msgspec.json.decode(spelled_name) if spelled_name.startswith('"') else spelled_name
            value = msgspec.json.decode(spelled_value)
        except msgspec.DecodeError:  # A user's own name, which only looks like such a one.
            return {}
        name = re.sub(r"^(?=\d|$)|\W", "_", name, flags=re.ASCII)
        while name in OWN_LABELS or name in labels or name.startswith("__"):
            name = f"exported_{name}"
        labels[name] = value
    return labels


def _gauges(results: Results, slots: np.ndarray) -> np.ndarray:
    """(streams, columns, all the gauges but the last)"""
    standings = results.standings(slots)
    band = standings.expected, standings.lower, standings.upper
    states = standings.scores, standings.in_incident, np.where(standings.is_missing, 1, np.nan)
    times = standings.last_events[:, None] / SECOND, standings.intervals[:, None] / SECOND
    return np.stack(np.broadcast_arrays(standings.actual, *band, *states, *times), 2)


def _label_sets(model: Model, streams: dict[str, int]) -> list[str]:
    """A stream's name spells its labels, unless it was shortened."""
    shortened = [name for name in streams if name.startswith("{") and not name.endswith("}")]
    files = model.files.read([(labels_file(streams[name]), 0, None) for name in shortened]) if shortened else []
    stored = dict(zip(shortened, map(bytes.decode, files), strict=True))
    return [stored.get(name, name) for name in streams]


def _blocks(model: Model, columns: int, now: float) -> Iterator[tuple[dict[str, int], np.ndarray]]:
    """Some streams' slots by name, and (streams, columns, gauges)."""
    first_slot = 0
    while streams := model.streams_from(first_slot, max(1, COLUMNS_AT_ONCE // max(1, columns))):
        values = np.empty((len(streams), columns, len(GAUGES)))
        values[..., :-1] = model.gather(np.array(list(streams.values())), _gauges)
        values[..., -1] = muted_at(model.spec, list(streams), round(now * SECOND))[:, None]
        yield streams, values
        first_slot = max(streams.values()) + 1


def _choose(models: Iterable[Model], most: int, now: float) -> tuple[list[_Column], dict[str, int]]:
    """At most so many columns, those in an incident before all others, and how many each model has."""
    urgent: list[_Column] = []
    calm: list[_Column] = []
    counts: dict[str, int] = {}
    for model in models:
        counts[model.name] = 0
        columns = [model.spec.columns[position] for position in Layout(model.spec).predicted]
        for streams, values in _blocks(model, len(columns), now):
            counts[model.name] += len(streams) * len(columns)
            names, label_sets = list(streams), _label_sets(model, streams)
            is_open = values[..., list(GAUGES).index("incident_open")] > 0
            for chosen, places in ((urgent, np.argwhere(is_open)), (calm, np.argwhere(~is_open))):
                chosen.extend(
                    _Column(model.name, names[row], columns[index], label_sets[row], values[row, index].tolist())
                    for row, index in places[: most - len(chosen)].tolist()
                )
    return (urgent + calm)[:most], counts


def _spell(labels: dict[str, str]) -> str:
    return "{" + ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in labels.items()) + "}"


def _heading(name: str, meaning: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} gauge\n"


def render(models: Iterable[Model], most_columns: int, now: float) -> bytes:
    """The text format. A column's labels are spelled once for all its gauges, which a library would not do."""
    columns, omitted = _choose(models, most_columns, now)
    labels = [_spell(dict(zip(OWN_LABELS, each[:3], strict=True)) | series_labels(each.label_set)) for each in columns]
    lines = []
    for index, (name, meaning) in enumerate(GAUGES.items()):
        lines.append(_heading(PREFIX + name, meaning))
        for spelled, column in zip(labels, columns, strict=True):
            if not isnan(value := column.values[index]):
                lines.append(f"{PREFIX}{name}{spelled} {floatToGoString(value)}\n")
    for column in columns:
        omitted[column.model] -= 1
    lines.append(_heading(OMITTED, "Columns of streams that were left out to keep within the cap."))
    lines += [f"{OMITTED}{_spell({'model': model})} {count}\n" for model, count in omitted.items()]
    return "".join(lines).encode()

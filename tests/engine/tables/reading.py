"""Short ways through the reader, for the tests beside this file."""

import json

import numpy as np

from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events
from bptt_engine.tables.formats import decode
from bptt_engine.timeline.grid import format_times

LIMIT = 1 << 24


def read(body, spec=None, *, stream="s", content_type=None, **fields):
    """Read text or bytes as CSV and anything else as JSON, for a spec or for its fields."""
    if not isinstance(body, str | bytes):
        body, content_type = json.dumps(body), "application/json"
    data = body.encode() if isinstance(body, str) else body
    table = decode(data, content_type or "text/csv", max_decoded_bytes=LIMIT)
    return read_events(table, spec or ModelSpec(**fields), stream=stream)


def cells(reading, name):
    labels = reading.events.labels.get(name)
    values = reading.events.values[:, reading.spec.columns.index(name)].tolist()
    return [None if np.isnan(value) else value if labels is None else labels[int(value)] for value in values]


def times(reading):
    return format_times(reading.events.times)


def moments(start, count, step="1h"):
    size, unit = int(step[:-1]), step[-1]
    return (np.datetime64(start) + np.arange(count) * np.timedelta64(size, unit)).astype("datetime64[us]").astype(int)


def events_at(when, end=False, values=None):
    when = np.asarray(when, np.int64)
    values = np.ones((len(when), 1)) if values is None else np.asarray(values, float)[:, None]
    return Events(np.array([len(when)]), np.array([end]), values, when)


def timed(**fields):
    return ModelSpec(**{"targets": ["y"], "categorical": [], "time_column": "time"} | fields)

"""From a request's snappy and protobuf to each metric's samples."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cramjam
import numpy as np
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessages

from bptt_engine.errors import DataError, TooLargeError
from bptt_engine.events import Events
from bptt_engine.intervals import MILLISECOND, MINUTE
from bptt_engine.tables.formats.prometheus import COUNTER_SUFFIXES, RATE, VALUE, spelled_label, stream_name
from service.names import check_model_name

MAX_REQUEST_BYTES = 32 * 2**20
MAX_REQUEST_SAMPLES = 500_000
MOST_AHEAD = 10 * MINUTE
"""As in Prometheus itself."""
MOST_LABEL_CHARACTERS = 4096
"""Of one series. The shortest labels are kept first."""
_COLUMNS_OF_TYPES = {1: RATE, 2: VALUE}
"""By the numbers that metadata gives counters and gauges."""

# Series and labels are left as bytes: a series that does not parse then costs only itself, and a label that many
# series share is read once.
_SCHEMA = {
    "WriteRequest": [(1, "timeseries", "repeated bytes"), (3, "metadata", "repeated Metadata")],
    "Metadata": [(1, "type", "optional int32"), (2, "family", "optional bytes")],
    "TimeSeries": [
        (1, "labels", "repeated bytes"),
        (2, "samples", "repeated Sample"),
        (4, "histograms", "repeated bytes"),
    ],
    "Label": [(1, "name", "optional string"), (2, "value", "optional string")],
    "Sample": [(1, "value", "optional double"), (2, "timestamp", "optional int64")],
}


def _message_classes() -> dict[str, Any]:
    file = FileDescriptorProto(name="remote_write.proto", syntax="proto3")
    for name, members in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, member, declaration in members:
            label, kind = declaration.split()
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            message.field.append(
                FieldDescriptorProto(name=member, number=number, label=f"LABEL_{label.upper()}", **typed)
            )
    return GetMessages([file], DescriptorPool())


WriteRequest, TimeSeries, Label = map(_message_classes().__getitem__, ("WriteRequest", "TimeSeries", "Label"))


class Samples(NamedTuple):
    """One metric's series, by stream name. Whatever is not finite, a stale marker included, is NaN."""

    names: list[str]
    events: Events

    @staticmethod
    def grouped(names: list[str], owners: np.ndarray, times: np.ndarray, values: np.ndarray) -> "Samples":
        order, counts = np.lexsort([times, owners]), np.bincount(owners)
        return Samples(names, Events(counts, np.zeros(len(counts), bool), values[order, None], times[order]))

    @staticmethod
    def joined(parts: list["Samples"]) -> "Samples":
        places: dict[str, int] = {}
        owners = [places.setdefault(name, len(places)) for part in parts for name in part.names]
        counts, times, values = (
            np.concatenate([getattr(part.events, field) for part in parts]) for field in ("counts", "times", "values")
        )
        return Samples.grouped(list(places), np.repeat(owners, counts), times, values[:, 0])

    def of(self, chosen: np.ndarray) -> "Samples":
        events = self.events.select(chosen, np.zeros_like(chosen), self.events.counts[chosen])
        return Samples([self.names[index] for index in chosen.tolist()], events)


class Refusal(NamedTuple):
    series: int
    reason: str


@dataclass
class _Metric:
    streams: dict[str, int] = field(default_factory=dict)
    owners: list[int] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def grouped(self) -> Samples:
        owners, times, values = np.array(self.owners), np.array(self.times) * MILLISECOND, np.array(self.values)
        values[~np.isfinite(values)] = np.nan
        return Samples.grouped(list(self.streams), owners, times, values)


class _Labels(dict[bytes, tuple[str, str]]):
    """Each label's name and its spelling in a stream's name, which is empty if its value is. The metric is as sent."""

    def __missing__(self, packed: bytes) -> tuple[str, str]:
        label = Label.FromString(packed)
        name, value = label.name, label.value
        if value and name != "__name__":
            value = spelled_label(name, value)
        self[packed] = name, value
        return name, value


class Decoded(NamedTuple):
    metrics: dict[str, Samples]
    refusals: list[Refusal]
    columns: dict[str, str]
    """Of the metrics that the request declares to be of another type than their names suggest."""
    label_sets: dict[str, str]
    """By name, those of the streams whose names are shortened."""


def guessed_column(metric: str) -> str:
    return RATE if metric.endswith(COUNTER_SUFFIXES) else VALUE


def decode(body: bytes, max_decoded_bytes: int) -> Decoded:
    request = _parse(body, min(max_decoded_bytes, MAX_REQUEST_BYTES))
    metrics: defaultdict[str, _Metric] = defaultdict(_Metric)
    refusals: list[Refusal] = []
    label_sets: dict[str, str] = {}
    known, total = _Labels(), 0
    latest_ms = (time.time_ns() // 1000 + MOST_AHEAD) // MILLISECOND
    for packed in request.timeseries:
        try:
            series = TimeSeries.FromString(packed)
            samples = series.samples
            total += len(samples) or 1
            if total > MAX_REQUEST_SAMPLES:
                raise TooLargeError(
                    f"A request has at most {MAX_REQUEST_SAMPLES:,} samples: lower max_samples_per_send."
                )
            labels = dict(map(known.__getitem__, series.labels))
            if not (name := labels.pop("__name__", "")):
                raise DataError("A series has no __name__ label, which would name its model.")
            if not samples:
                if series.histograms:
                    raise DataError(f"{name[:80]!r} is a native histogram. Send its quantiles from a recording rule.")
                continue
            if name not in metrics:
                check_model_name(name)
            times = [sample.timestamp for sample in samples]
            if min(times) <= 0 or max(times) > latest_ms:
                raise DataError(
                    f"A sample of {name!r} is from before 1970 or over 10 minutes ahead. Check the sender's clock."
                )
        except DecodeError:
            refusals.append(Refusal(1, "A series is not valid protobuf, or its labels are not UTF-8."))
        except DataError as error:
            refusals.append(Refusal(1, str(error)))
        else:
            spelled = sorted(filter(None, labels.values()))
            metric, stream = metrics[name], stream_name(spelled)
            if not stream.endswith("}"):
                label_sets[stream] = f"{{{','.join(sorted(spelled, key=len))}}}"[:MOST_LABEL_CHARACTERS]
            metric.owners += [metric.streams.setdefault(stream, len(metric.streams))] * len(times)
            metric.times += times
            metric.values += [sample.value for sample in samples]
    grouped = {name: metric.grouped() for name, metric in metrics.items()}
    return Decoded(grouped, refusals, _misleading(request), label_sets)


def _misleading(request: Any) -> dict[str, str]:
    columns = {}
    for entry in request.metadata:
        name, column = entry.family.decode(errors="replace"), _COLUMNS_OF_TYPES.get(entry.type)
        if column and column != guessed_column(name):
            with contextlib.suppress(DataError):
                check_model_name(name)
                columns[name] = column
    return columns


def _parse(body: bytes, most_bytes: int) -> Any:
    try:
        if cramjam.snappy.decompress_raw_len(body) > most_bytes:
            raise TooLargeError(f"A request has at most {most_bytes:,} bytes once decoded: lower max_samples_per_send.")
        return WriteRequest.FromString(bytes(cramjam.snappy.decompress_raw(body)))
    except (cramjam.DecompressionError, DecodeError):
        raise DataError(
            "The body is not a remote write 1.0 request: a WriteRequest in snappy's block format."
        ) from None

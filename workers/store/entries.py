"""The entries of a model's log. A small head gives an entry's kind and streams; a body holds the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from workers.store.shards import by_shard

ENTRY_BYTES = 256 * 1024
ENTRY_STREAMS = 4096
LEAST_DEPTH = 256
ENTRY_OVERHEAD_BYTES = 200
FINISHED = -1
"""In an entry's progress, which otherwise holds the rows that each stream has left."""

PART = np.dtype([("slot", "<i4"), ("rows", "<i4"), ("end", "?")])
PROGRESS = np.dtype("<i4")
DIGEST = np.dtype("<u4")
NO_DIGEST = 0
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Kind = Literal["events", "patch", "restore", "drop", "epochs"]


class Head(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Kind
    size: int
    """Bytes that the entry counts for in the backlog."""
    packed_parts: bytes = b""
    awaited: int = 0
    """If a request waits for this entry, the number of that request's first entry."""
    shared: bool = False
    """Each stream comes from another request, and may be awaited by itself."""
    packed_digests: bytes = b""
    """Empty in a model that has no grid of times, and in format 1."""
    reserved: int = 0
    """Bytes of Redis that are held for what will come of the entry."""

    @property
    def parts(self) -> np.ndarray:
        """One `PART` for each stream."""
        return np.frombuffer(self.packed_parts, PART)

    @property
    def digests(self) -> np.ndarray:
        """For each stream, the digest of its ledger's clock after the whole request."""
        return np.frombuffer(self.packed_digests, DIGEST)


class Rows(msgspec.Struct, frozen=True):
    """The body of an entry of events."""

    values: memoryview
    times: memoryview | None
    labels: dict[str, list[str]]


class Piece(NamedTuple):
    """The events of one entry."""

    shard: int
    streams: np.ndarray
    """Indices into the streams of the events that it was cut from."""
    counts: np.ndarray
    ends: np.ndarray
    body: bytes
    packed_digests: bytes

    @property
    def size(self) -> int:
        return len(self.streams) * PART.itemsize + len(self.packed_digests) + len(self.body) + ENTRY_OVERHEAD_BYTES


def pack_events(spec: ModelSpec, events: Events, slots: np.ndarray, digests: np.ndarray | None) -> list[Piece]:
    pieces = []
    for shard, positions, own in _deal(spec, events, slots):
        for chosen, piece in split(spec, own):
            streams = positions[chosen]
            packed_digests = b"" if digests is None else digests[streams].tobytes()
            pieces.append(Piece(shard, streams, piece.counts, piece.ends, pack_rows(piece), packed_digests))
    return pieces


def _deal(spec: ModelSpec, events: Events, slots: np.ndarray) -> Iterator[tuple[int, np.ndarray, Events]]:
    """Each shard's events, with the indices of their streams."""
    if spec.shards == 1:
        yield 0, np.arange(len(slots)), events
        return
    for shard, streams in by_shard(slots, spec.shards):
        yield shard, streams, _part(spec, events, streams, 0, events.counts[streams])


def _part(spec: ModelSpec, events: Events, streams: np.ndarray, depth: int, counts: np.ndarray) -> Events:
    part = events.select(streams, np.full(len(streams), depth), counts)
    return replace(part, labels=share_labels(spec, [part.values], [part.labels]))


def clock_digests(clocks: np.ndarray) -> np.ndarray:
    """A multiply-and-shift hash of each clock, never `NO_DIGEST`."""
    words = np.ascontiguousarray(clocks).view("<u8").reshape(len(clocks), -1)
    multipliers = np.full(words.shape[1], _ODD_MULTIPLIER).cumprod()
    return (words @ multipliers >> np.uint64(32)).astype(DIGEST) | 1


def pack_parts(slots: np.ndarray, counts: np.ndarray | int = 0, ends: np.ndarray | bool = False) -> bytes:
    parts = np.empty(len(slots), PART)
    parts["slot"], parts["rows"], parts["end"] = slots, counts, ends
    return parts.tobytes()


def pack_rows(events: Events) -> bytes:
    values = np.ascontiguousarray(events.values, "<f8").reshape(-1).data
    times = None if events.times is None else np.ascontiguousarray(events.times, "<i8").data
    return msgspec.msgpack.encode(Rows(values, times, events.labels))


def unpack_rows(spec: ModelSpec, parts: np.ndarray, body: bytes) -> Events:
    rows = msgspec.msgpack.decode(body, type=Rows)
    values = np.frombuffer(rows.values, "<f8").reshape(-1, len(spec.columns))
    times = None if rows.times is None else np.frombuffer(rows.times, "<i8")
    return Events(parts["rows"].astype(np.int64), parts["end"], values, times, rows.labels)


def split(spec: ModelSpec, events: Events) -> Iterator[tuple[np.ndarray, Events]]:
    """Cut events into entries, each with the indices of its streams.

    The cuts run across streams, so that a trainer that serves all streams in turn needs few bodies at a time.
    """
    most_rows = max(1, ENTRY_BYTES // (8 * (len(spec.columns) + (events.times is not None))))
    streams, depth = np.arange(len(events.counts)), 0
    if len(events) <= most_rows and len(streams) <= ENTRY_STREAMS:
        yield streams, events
        return
    while len(streams):
        layer = max(min(LEAST_DEPTH, most_rows), most_rows // len(streams))
        counts = np.minimum(events.counts[streams] - depth, layer)
        groups = np.cumsum(np.maximum(counts, most_rows / ENTRY_STREAMS)) // (most_rows + 1)
        for group in np.split(np.arange(len(streams)), np.flatnonzero(np.diff(groups)) + 1):
            yield streams[group], _part(spec, events, streams[group], depth, counts[group])
        depth += layer
        streams = streams[events.counts[streams] > depth]


def share_labels(
    spec: ModelSpec, blocks: Sequence[np.ndarray], labels: Sequence[dict[str, list[str]]]
) -> dict[str, list[str]]:
    """Renumber the categories in blocks of values, in place, to index one list a column of just the labels in use."""
    shared = {}
    for name in spec.categorical or []:
        column, numbers = spec.columns.index(name), dict[str, int]()
        for values, texts in zip(blocks, labels, strict=True):
            known = ~np.isnan(values[:, column])
            used, places = np.unique(values[known, column].astype(np.int64), return_inverse=True)
            renumbered = [numbers.setdefault(texts[name][code], len(numbers)) for code in used.tolist()]
            values[known, column] = np.array(renumbered)[places]
        shared[name] = list(numbers)
    return shared

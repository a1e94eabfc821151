"""A shard's files, as the engine's `Storage`. The first shard also has those under `store/` that all share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import redis

from bptt_engine.errors import NotFoundError
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import FORMAT_FILE
from bptt_engine.state.shape import Shape
from bptt_engine.state.storage import Range, RecordFile
from bptt_engine.timeline.admission import ledger_dtype
from workers.store.connection import Argument, run_script
from workers.store.errors import MigratingError
from workers.store.keys import Keys

LAST_SEEN = RecordFile("store/last_seen", np.dtype("<f8"))
"""When each stream last got an event, in models whose streams expire; zero for a free slot."""
BIRTHS = RecordFile("store/births", np.dtype("<i8"))
"""The entry with which each stream began. It tells a stream from an earlier one of the same name and slot."""
CATEGORIES_FILE = "store/categories"
"""The gateways' `Vocabulary`. In a model with several shards, each engine's own is the start of it."""


def labels_file(slot: int) -> str:
    """The whole label set of a remote-written series whose stream's name had to be shortened."""
    return f"store/labels/{slot}"


def ledger_file(spec: ModelSpec) -> RecordFile:
    """What admission knows of each stream of a settled model."""
    return RecordFile("store/ledgers", ledger_dtype(spec))


@dataclass(frozen=True)
class Files:
    client: redis.Redis
    keys: Keys
    stream: str = ""
    """If given, reads fail once this stream no longer has `slot`, rather than show its successor's data."""
    slot: int = 0
    laid_out_for: ModelSpec | None = None
    """If given, reads fail once the files are being given other columns."""

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        if (spec := self.laid_out_for) is None:
            return self._read(ranges)
        *parts, stored = self._read([*ranges, (FORMAT_FILE, 0, None)])
        shape = Shape.decode(spec, stored, has_weights=False)
        if shape.stage == "moving" or shape.covariates + shape.future_covariates != spec.all_covariates:
            raise MigratingError("The model has just gained columns. Try again shortly.")
        return parts

    def _read(self, ranges: Sequence[Range]) -> list[bytes]:
        words: list[Argument] = []
        for name, offset, length in ranges:
            # GETRANGE includes its end, and cannot spell an empty range at offset 0.
            first, last = (1, 0) if length == 0 else (offset, -1 if length is None else offset + length - 1)
            words += (name, int(first), int(last))
        parts = run_script(self.client, "read", self.keys.shard_id, self.stream, self.slot, *words)
        if parts is None:
            raise NotFoundError(f"Stream {self.stream!r} has just been deleted.")
        return parts

    def whole(self, name: str) -> bytes:
        return self.read([(name, 0, None)])[0]

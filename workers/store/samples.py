"""What remote write must remember: which models are its own, each series' last sample, and long label sets."""

import numpy as np
import redis

from bptt_engine.state.storage import Changes, RecordFile
from workers.store.connection import run_script
from workers.store.draft import Draft
from workers.store.files import labels_file
from workers.store.roster import NO_SLOT

ENLISTED = "bptt:remote_write"
"""Sorted set: the models that remote write feeds, each with the time until which it need not exist yet."""
RESERVATION_MS = 30_000

LAST_SAMPLE = np.dtype([("time", "<i8"), ("total_time", "<i8"), ("total", "<f8")])
"""The newest sample's time, and a counter's newest reading that was not missing. All zeros for a new series.

"Newest" is by arrival. A gauge has no such reading, and `total_time` is the first time in its last request.
"""
_LAST_SAMPLES = RecordFile("store/last_samples", LAST_SAMPLE)


def enlist(client: redis.Redis, names: list[str], max_models: int) -> list[bool]:
    """For each name, whether it is among the `max_models` that may be fed. Free places go to the first to ask."""
    return list(map(bool, run_script(client, "enlist", ENLISTED, max_models, RESERVATION_MS, *names)))


def confirm(draft: Draft) -> None:
    """The model exists from this write on, so deleting it frees its place at once."""
    draft.pending.commands.add("ZADD", ENLISTED, "XX", 0, draft.name)


def read_last(draft: Draft, slots: np.ndarray) -> np.ndarray:
    last, exists = np.zeros(len(slots), LAST_SAMPLE), slots != NO_SLOT
    if exists.any():
        last[exists] = _LAST_SAMPLES.read(draft.files, slots[exists])
    return last


def write_last(draft: Draft, slots: np.ndarray, last: np.ndarray) -> None:
    draft.pending.commands.change_files(draft.keys, Changes(writes=_LAST_SAMPLES.writes(slots, last)))


def write_labels(draft: Draft, slots: np.ndarray, label_sets: list[str]) -> None:
    changes = Changes()
    for slot, labels in zip(slots.tolist(), label_sets, strict=True):
        changes.replace(labels_file(slot), labels.encode())
    draft.pending.commands.change_files(draft.keys, changes)

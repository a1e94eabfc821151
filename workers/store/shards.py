"""Which shard of a model has which stream.

The gateway numbers a model's streams as a whole. Each run of as many slots as there are shards is dealt out, one to
each, so shards differ by at most one stream, and a shard's engine knows a stream by the number of its run.
"""

from collections.abc import Iterator

import numpy as np

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _first_dealt(runs: np.ndarray, shards: int) -> np.ndarray:
    """It varies from run to run, or streams that come in alternating kinds would be sorted by kind."""
    return (runs.astype(np.uint64) * _ODD_MULTIPLIER >> np.uint64(32)).astype(np.int64) % shards


def shard_of(slots: np.ndarray, shards: int) -> np.ndarray:
    return (slots + _first_dealt(slots // shards, shards)) % shards


def engine_slots(slots: np.ndarray, shards: int) -> np.ndarray:
    return slots // shards


def model_slots(in_engine: np.ndarray, shard: int, shards: int) -> np.ndarray:
    return in_engine * shards + (shard - _first_dealt(in_engine, shards)) % shards


def by_shard(slots: np.ndarray, shards: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each shard that has any of these streams, with their positions."""
    owners = shard_of(slots, shards)
    for shard in range(shards):
        if len(positions := np.flatnonzero(owners == shard)):
            yield shard, positions

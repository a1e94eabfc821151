"""Undo a wrong guess of a metric's type: its model gets the other column, and its samples once more."""

import cramjam
import msgspec
import numpy as np

from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from service.remote_write.wire import Samples
from workers.store import metric_types
from workers.store.draft import Draft
from workers.store.roster import NO_SLOT

_decoder = msgspec.msgpack.Decoder(tuple[list[str], bytes, bytes, bytes])


def pack(samples: Samples) -> bytes:
    names, events = samples
    assert events.times is not None
    arrays = (array.tobytes() for array in (events.counts, events.times, events.values))
    return bytes(cramjam.snappy.compress_raw(msgspec.msgpack.encode((names, *arrays))))


def _unpack(batch: bytes) -> Samples:
    names, *arrays = _decoder.decode(bytes(cramjam.snappy.decompress_raw(batch)))
    counts, times, values = map(np.frombuffer, arrays, (np.int64, np.int64, np.float64))
    return Samples(names, Events(counts, np.zeros(len(names), bool), values[:, None], times))


def begin_anew(draft: Draft, guess: metric_types.Guess, spec: ModelSpec, newest: Samples) -> Samples:
    """Empty the model and give it this spec. Return its streams' kept samples, together with the newest."""
    kept = Samples.joined([_unpack(batch) for batch in metric_types.kept_batches(draft, guess)])
    slots = draft.roster.find(kept.names)
    if draft.roster.count:
        draft.drop_streams(np.sort(draft.stored.slots()))
    draft.log_patch(spec)
    metric_types.close_guess(draft, guess)
    return Samples.joined([kept.of(np.flatnonzero(slots != NO_SLOT)), newest])

"""Admit events against a draft's ledgers, and append them to its log. Both refuse before they change anything."""

import time
from typing import NamedTuple

import numpy as np

from bptt_engine.errors import TooLargeError
from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.timeline.admission import Admission, admit, ledger_dtype
from service.ingest.submission import DEFAULT_SPEC
from workers.store.charges import Growth, check_affordable
from workers.store.draft import Draft
from workers.store.entries import clock_digests, pack_events
from workers.store.progress import Ticket
from workers.store.roster import NO_SLOT


class Admitted(NamedTuple):
    spec: ModelSpec
    names: list[str]
    slots: np.ndarray
    """`NO_SLOT` for a new stream, until the events are appended."""
    admission: Admission
    growth: Growth


def admit_events(
    draft: Draft, spec: ModelSpec, names: list[str], events: Events, offset: int | None = None, **options: bool
) -> Admitted:
    """Find what of the events is new, under a settled spec. Changes nothing. The options are `admit`'s."""
    slots = draft.roster.find(names)
    new_streams = np.count_nonzero(slots == NO_SLOT)
    total = draft.roster.count + new_streams
    if new_streams and total > (limit := draft.limits.max_streams * spec.shards):
        raise TooLargeError(
            f"Model {draft.name!r} would have {total:,} streams, and the limit is {limit:,} (BPTT_MAX_STREAMS for each "
            "of its shards). PATCH its expire_after_seconds so that idle streams go, POST names or a prefix to its "
            "/delete-streams, create a model with more shards, or raise the limit."
        )
    if not draft.is_settled:
        check_affordable(spec)
    ledgers = draft.ledgers.read(slots) if draft.is_settled else np.zeros(len(names), ledger_dtype(spec))
    admission = admit(spec, ledgers, names, events, offset=offset, **options)
    return Admitted(spec, names, slots, admission, Growth.between(spec, ledgers, admission, slots == NO_SLOT))


def append_events(draft: Draft, admitted: Admitted, *, awaited: bool = False, shared: bool = False) -> Ticket:
    """Queue the new events, and create the model and the streams that they need."""
    spec, names, slots, admission, growth = admitted
    events = admission.events
    # An awaited resend still leaves an empty entry, to mark its place in the queue.
    if not names or not (awaited or len(events) or events.ends.any()):
        # A resend can still teach the ledger something: that its sender has started over.
        if admission.duplicates and admission.ledgers.tobytes() != draft.ledgers.read(slots).tobytes():
            draft.ledgers.write(slots, admission.ledgers)
        return Ticket(draft.keys.incarnation, [])

    digests = clock_digests(admission.ledgers["clock"]) if spec.on_grid else None
    is_new, planned = slots == NO_SLOT, slots.copy()
    planned[is_new] = new_slots = draft.roster.next_slots(int(is_new.sum()))
    pieces = pack_events(spec, events, planned, digests)
    size = sum(piece.size for piece in pieces)
    if size > draft.limits.max_backlog_bytes:
        raise TooLargeError(
            f"These events take {size:,} bytes in the queue, which holds {draft.limits.max_backlog_bytes:,} "
            "(BPTT_MAX_BACKLOG_BYTES). Send them in smaller parts."
        )

    if draft.spec is None:
        draft.define(DEFAULT_SPEC)
    if not draft.is_settled:
        draft.define(spec)
    if spec.categorical:
        draft.add_categories(events)
    draft.add_streams(names, slots, new_slots)
    draft.ledgers.write(slots, admission.ledgers)
    draft.count_rows(admission.late, admission.dropped)
    if spec.expire_after_seconds:
        draft.note_seen(slots, time.time())
    return draft.log_events(slots, pieces, growth, awaited=awaited, shared=shared)

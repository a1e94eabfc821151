"""What a request is told of its events, and told again when it comes back with its idempotency key."""

from typing import Any

import msgspec
import numpy as np

from bptt_engine.errors import ConflictError
from bptt_engine.receipts import write_receipt
from bptt_engine.tables.columns import Reading
from bptt_engine.timeline.admission import Admission
from service.ingest.submission import Accepted, Submission
from workers.store.draft import Draft
from workers.store.progress import Ticket
from workers.store.roster import NO_SLOT


def describe(submission: Submission, reading: Reading, admission: Admission, *, settles: bool) -> dict[str, Any]:
    """`settles` says that these events settle the model's columns."""
    is_one_stream = submission.stream is not None and len(admission.ledgers) == 1
    return write_receipt(
        reading,
        admission,
        one_stream=is_one_stream,
        shows_reading=settles or submission.dry_run,
        epochs=submission.epochs,
    )


def remember(draft: Draft, submission: Submission, accepted: Accepted) -> None:
    if submission.idempotency_key:
        record = (submission.digest, accepted.receipt, accepted.ticket.entries, accepted.ticket.part)
        draft.keep_receipt(submission.idempotency_key, msgspec.msgpack.encode(record))


def recall(draft: Draft, submission: Submission) -> Accepted | None:
    """The first answer, if the request has been here before."""
    key = submission.idempotency_key
    if not key or not (record := draft.receipt(key)):
        return None
    digest, receipt, entries, part = msgspec.msgpack.decode(record)
    if digest != submission.digest:
        raise ConflictError(
            f"The Idempotency-Key {key!r} was already used for another body, stream or offset in this model. "
            "Give each request its own key, and reuse it only to retry."
        )
    names = submission.read_with(draft.spec).names if submission.stream is None else [submission.stream]
    if receipt["accepted"] and (gone := np.count_nonzero(draft.roster.find(names) == NO_SLOT)):
        note = (
            f"This request was stored before, but {gone:,} of its streams have since been deleted or have expired. "
            "To store it again, give it a new Idempotency-Key."
        )
        receipt["notes"] = [*receipt.get("notes", []), note]
    return Accepted(receipt, Ticket(draft.keys.incarnation, entries, part))

"""An event's way in: read, admit, append, store."""

from collections.abc import Sequence

from bptt_engine.errors import BpttError
from service.ingest import receipts
from service.ingest.appending import admit_events, append_events
from service.ingest.single_events import add_together
from service.ingest.submission import Accepted, Submission
from workers.store.draft import Draft
from workers.store.progress import Ticket
from workers.store.writer import Writer

Outcome = Accepted | BpttError


def store_events(writer: Writer, model: str, submissions: Sequence[Submission]) -> list[Outcome]:
    """Store requests that arrived together in one write. A refusal that is raised concerns that write as a whole."""
    draft = writer.open(model)
    while True:
        # No request was answered before another was sent, so any order will do.
        added = add_together(draft, submissions)
        outcomes = [added.get(submission) or _add_or_refuse(draft, submission) for submission in submissions]
        if writer.store(draft):
            return outcomes
        draft = writer.reopen(draft)
        draft.look_up_receipts([each.idempotency_key for each in submissions if each.idempotency_key])


def _add(draft: Draft, submission: Submission) -> Accepted:
    if first_answer := receipts.recall(draft, submission):
        return first_answer
    reading = submission.read_with(draft.spec)
    admitted = admit_events(
        draft, reading.spec, reading.names, reading.events, submission.offset, is_new=submission.is_new
    )
    receipt = receipts.describe(submission, reading, admitted.admission, settles=not draft.is_settled)
    if submission.dry_run:
        return Accepted(receipt, Ticket(draft.keys.incarnation, []))
    ticket = append_events(draft, admitted, awaited=submission.wait)
    if submission.epochs > 1 and len(slots := admitted.slots[admitted.admission.repeated(reading.spec)]):
        ticket.entries.extend(draft.log_epochs(slots, submission.epochs - 1))
    accepted = Accepted(receipt, ticket)
    receipts.remember(draft, submission, accepted)
    return accepted


def _add_or_refuse(draft: Draft, submission: Submission) -> Outcome:
    """A request is refused before it changes the draft, so the others go on."""
    try:
        return _add(draft, submission)
    except BpttError as refusal:
        return refusal

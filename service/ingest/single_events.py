"""A shortcut for requests of one event each: read many as one table, since reading costs far more a table than a row.

Each gets the receipt that it would alone. Those with anything to report are left to the usual way.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bptt_engine.errors import BpttError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events
from service.ingest import receipts
from service.ingest.appending import admit_events, append_events
from service.ingest.submission import Accepted, Submission
from workers.store.draft import Draft
from workers.store.progress import Ticket


def add_together(draft: Draft, submissions: Sequence[Submission]) -> dict[Submission, Accepted]:
    """Append those of the submissions that can take the shortcut."""
    added: dict[Submission, Accepted] = {}
    if len(submissions) > 1 and draft.spec and draft.spec.settled:
        for alike in _groups_that_read_alike(draft, draft.spec, submissions):
            added |= _add_as_one_table(draft, draft.spec, alike)
    return added


def _groups_that_read_alike(draft: Draft, spec: ModelSpec, submissions: Sequence[Submission]) -> list[list[Submission]]:
    """Groups of single events that mean the same in one table as apart."""
    groups: defaultdict[tuple, list[Submission]] = defaultdict(list)
    keys, timed_streams = set(), set()
    for submission in submissions:
        row, key = submission.row, submission.idempotency_key
        if row is None or submission.stream in timed_streams or (key and (key in keys or draft.receipt(key))):
            continue
        keys.add(key)
        if spec.time_column:
            timed_streams.add(submission.stream)
        groups[tuple(row), tuple(map(type, row.values()))].append(submission)
    # How a number in text is read can depend on the cells around it.
    textual = [spec.time_column, *(spec.categorical or [])]
    return [
        group
        for (names, types), group in groups.items()
        if len(group) > 1
        and spec.stream_column.casefold() not in [name.strip().casefold() for name in names]
        and all(name in textual for name, kind in zip(names, types, strict=True) if kind is str)
    ]


def _add_as_one_table(draft: Draft, spec: ModelSpec, submissions: list[Submission]) -> dict[Submission, Accepted]:
    """If any event is not simply accepted, change nothing and return no answers."""
    numbers: dict[str, int] = {}
    streams = [numbers.setdefault(submission.stream or "", len(numbers)) for submission in submissions]
    rows = [submission.row or {} for submission in submissions]
    # Numbers stand in for the names, which a table's reader would trim or take for missing.
    table = {name: [row[name] for row in rows] for name in rows[0]} | {spec.stream_column: list(map(str, streams))}
    try:
        reading = read_events(table, spec, stream=None)
        order = list(map(int, reading.names))
        names = list(numbers)
        admitted = admit_events(draft, spec, [names[number] for number in order], reading.events)
        admission = admitted.admission
        is_plain = admission.accepted == len(rows) and not (admission.late or admission.plans.any())
        if not is_plain or reading.notes or admission.notes or reading.spec != spec:
            return {}
        awaited = any(submission.wait for submission in submissions)
        ticket = append_events(draft, admitted, awaited=awaited, shared=True)
    except BpttError:
        return {}

    parts = np.argsort(order).tolist()
    offsets = (admission.ledgers["next_offset"] - admission.events.counts).tolist()
    common = receipts.describe(submissions[0], reading, admission, settles=False)
    added = {}
    for submission, stream in zip(submissions, streams, strict=True):
        part = parts[stream]
        offsets[part] += 1
        own_ticket = Ticket(ticket.incarnation, ticket.entries, part if len(ticket.entries) == 1 else None)
        added[submission] = Accepted(common | {"accepted": 1, "next_offset": offsets[part]}, own_ticket)
        receipts.remember(draft, submission, added[submission])
    return added

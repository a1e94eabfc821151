"""One request's events, and how a group of such requests is applied to a model's draft."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from bptt_engine.errors import BpttError, ConflictError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import Reading, read_events
from bptt_engine.timeline.admission import Admission
from workers.store.draft import Draft
from workers.store.progress import Ticket

DEFAULT_SPEC = ModelSpec()


class Accepted(NamedTuple):
    receipt: dict[str, Any]
    ticket: Ticket


@dataclass(eq=False)
class Submission:
    read: Callable[[ModelSpec], Reading]
    """Reads the events under a spec that may still be open. It may be called again with another."""
    stream: str | None = None
    """None if the events name their own streams."""
    size: int = 0
    """Roughly, in bytes once decoded."""
    offset: int | None = None
    wait: bool = False
    dry_run: bool = False
    idempotency_key: str | None = None
    digest: bytes = b""
    """Of all that makes a request the same as the first one with its key."""
    row: dict[str, Any] | None = None
    """The same event as plain values, if it is just one. Those of many requests are read together."""
    reading: Reading | None = field(default=None, init=False)
    _read_with: ModelSpec | None = field(default=None, init=False)

    def read_with(self, spec: ModelSpec | None) -> Reading:
        spec = spec or DEFAULT_SPEC
        if self.reading is None or spec not in (self._read_with, self.reading.spec):
            self.reading, self._read_with = self.read(spec), spec
        return self.reading


def apply(draft: Draft, submissions: Sequence[Submission]) -> list[Accepted | BpttError]:
    """Apply requests that arrived together. None was answered before another was sent, so any order will do."""
    outcomes: dict[Submission, Accepted | BpttError] = {}
    if len(submissions) > 1 and draft.spec and draft.spec.settled:
        for alike in _rows_that_read_alike(draft, draft.spec, submissions):
            outcomes.update(zip(alike, _apply_rows(draft, draft.spec, alike), strict=False))
    for submission in submissions:
        if submission not in outcomes:
            try:
                outcomes[submission] = _replay(draft, submission) or _apply_one(draft, submission)
            except BpttError as error:
                outcomes[submission] = error
    return [outcomes[submission] for submission in submissions]


def _apply_one(draft: Draft, submission: Submission) -> Accepted:
    reading = submission.read_with(draft.spec)
    slots, admission = draft.review(reading.spec, reading.names, reading.events, submission.offset)
    receipt = _receipt(admission, submission) | reading.notices
    if submission.dry_run or not (draft.spec and draft.spec.settled):
        receipt["read"] = reading.description
    if submission.dry_run:
        return Accepted(receipt, Ticket(draft.keys.incarnation, []))
    ticket = draft.append(reading.spec, reading.names, slots, admission, awaited=submission.wait, shared=False)
    return _remember(draft, submission, Accepted(receipt, ticket))


def _receipt(admission: Admission, submission: Submission) -> dict[str, Any]:
    named = submission.stream is not None and len(admission.ledgers) == 1
    return {
        "accepted": admission.accepted,
        "duplicates": admission.duplicates,
        "late": admission.late,
        "next_offset": int(admission.ledgers["next_offset"][0]) if named else None,
    }


def _rows_that_read_alike(draft: Draft, spec: ModelSpec, submissions: Sequence[Submission]) -> list[list[Submission]]:
    """Groups of single events that mean the same in one table as apart."""
    groups: defaultdict[tuple, list[Submission]] = defaultdict(list)
    keys, timed_streams = set(), set()
    for submission in submissions:
        row, key = submission.row, submission.idempotency_key
        if row is None or submission.stream in timed_streams or (key and (key in keys or draft.recall(key))):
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


def _apply_rows(draft: Draft, spec: ModelSpec, submissions: list[Submission]) -> list[Accepted]:
    """Apply single events as one table. If any is not simply accepted, change nothing and return no outcomes."""
    numbers: dict[str, int] = {}
    streams = [numbers.setdefault(submission.stream or "", len(numbers)) for submission in submissions]
    rows = [submission.row or {} for submission in submissions]
    # Numbers stand in for the names, which a table's reader would trim or take for missing.
    table = {name: [row[name] for row in rows] for name in rows[0]} | {spec.stream_column: list(map(str, streams))}
    try:
        reading = read_events(table, spec, stream=None)
        order, in_table = list(map(int, reading.names)), list(numbers)
        names = [in_table[number] for number in order]
        slots, admission = draft.review(spec, names, reading.events, None)
        if admission.accepted != len(rows) or admission.late or reading.spec != spec:
            return []
        awaited = any(submission.wait for submission in submissions)
        ticket = draft.append(spec, names, slots, admission, awaited=awaited, shared=True)
    except BpttError:
        return []

    parts, outcomes = np.argsort(order).tolist(), []
    offsets = (admission.ledgers["next_offset"] - admission.events.counts).tolist()
    for submission, stream in zip(submissions, streams, strict=True):
        part = parts[stream]
        offsets[part] += 1
        receipt = {"accepted": 1, "duplicates": 0, "late": 0, "next_offset": offsets[part], **reading.notices}
        own_ticket = Ticket(ticket.incarnation, ticket.entries, part if len(ticket.entries) == 1 else None)
        outcomes.append(_remember(draft, submission, Accepted(receipt, own_ticket)))
    return outcomes


def _remember(draft: Draft, submission: Submission, accepted: Accepted) -> Accepted:
    if submission.idempotency_key:
        record = (submission.digest, accepted.receipt, accepted.ticket.entries, accepted.ticket.part)
        draft.remember(submission.idempotency_key, msgspec.msgpack.encode(record))
    return accepted


def _replay(draft: Draft, submission: Submission) -> Accepted | None:
    key = submission.idempotency_key
    if not key or not (record := draft.recall(key)):
        return None
    digest, receipt, entries, part = msgspec.msgpack.decode(record)
    if digest != submission.digest:
        raise ConflictError(
            f"The Idempotency-Key {key!r} was already used for another body, stream or offset in this model. "
            "Give each request its own key, and reuse it only to retry."
        )
    return Accepted(receipt, Ticket(draft.keys.incarnation, entries, part))

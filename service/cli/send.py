"""`bptt send`: read a file, put it in time order, and upload it in parts that are safe to repeat."""

import contextlib
import hashlib
import json
import logging
import math
import shutil
import sys
import tempfile
import time
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from bptt_client import BpttError, Client, DataError, NotFoundError, Receipt
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import Reading, read_events
from bptt_engine.tables.formats import read_blocks
from bptt_engine.tables.ordering import sorted_for_upload
from bptt_engine.tables.table import CELL_BYTES
from bptt_engine.timeline.admission import WHY_DROPPED
from service.cli.terminal import CommandError, printable
from service.cli.uploads import Upload, UploadRecord

PART_BYTES = 4 * 2**20
TRAINER_HINT_SECONDS = 10
MESSAGE_KIND_LENGTH = 12
"""Messages of one kind begin alike, and differ in their figures."""


@dataclass(frozen=True)
class Source:
    spec: ModelSpec
    rows: pl.DataFrame
    description: dict[str, Any]
    """How the first block was read."""
    notes: list[str]
    name: str
    digest: str
    modified_ns: int | None
    """None for a pipe."""


@dataclass(frozen=True)
class Delivery:
    """Rows in the order to send them, and where they go."""

    model: str
    stream: str | None
    rows: pl.DataFrame
    first_stream: str
    ends: list[int]
    """With `end_sequence`: where each stream's rows, which then lie together, stop."""
    epochs: int

    def parts(self, start: int, part_rows: int) -> Iterator[tuple[int, pl.DataFrame, bool]]:
        """Each part's first row, its rows, and whether it ends its streams."""
        if self.epochs != 1:  # They shuffle the sequences of one request.
            part_rows = len(self.rows)
        while start < len(self.rows):
            fitting = bisect_right(self.ends, start + part_rows)
            closing = fitting > 0 and self.ends[fitting - 1] > start
            stop = self.ends[fitting - 1] if closing else start + part_rows
            yield start, self.rows[start:stop], closing
            start = stop


def run(
    file: Path,
    model: str,
    stream: str | None,
    url: str | None,
    fields: dict[str, Any],
    *,
    wait: bool,
    end_sequence: bool,
    epochs: int,
    again: bool,
    new: bool,
    dry_run: bool,
) -> None:
    with Client(url, outwait_backlog=True) as client:
        wanted, existing = ModelSpec.parse(fields), _existing_spec(client, model)
        if existing is not None:
            _check_agrees(wanted.model_dump(exclude_unset=True), existing.model_dump(), model)
        source = _read(file, existing or wanted)
        delivery = _delivery(model, stream, source, ends=end_sequence or epochs != 1, epochs=epochs)
        for note in source.notes:
            _say(note)
        if dry_run:
            print(json.dumps(_description(source, delivery), indent=2))
            return
        _say(_describe(source))
        with _progress() as progress:
            with _created(client, model, source.spec) if existing is None else contextlib.nullcontext():
                before = client.status(model)
                receipt, skipped = _upload(client, delivery, source, progress, again=again, new=new)
            after = _watch(client, model, progress) if wait else before
    _report(delivery, source, receipt, skipped)
    _check_used(before, after)


def _check_used(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Only a trainer finds these out, so no receipt has them. They may be those of another sender."""
    if len(after["set_aside"]) > len(before["set_aside"]):
        raise CommandError(f"Some events crashed the trainer and were set aside: see `bptt status {after['name']}`.")
    if unmatched := _without_steps(after) - _without_steps(before):
        raise CommandError(f"The model has meanwhile dropped {unmatched:,} rows. {WHY_DROPPED['no_step']}")


def _without_steps(status: dict[str, Any]) -> int:
    return sum(dropped["events"] for dropped in status["dropped"] if dropped["reason"] == "no_step")


def _report(delivery: Delivery, source: Source, receipt: Receipt, skipped: int) -> None:
    where = f"model {delivery.model!r}" + ("" if delivery.stream is None else f", stream {delivery.stream!r}")
    if skipped == len(delivery.rows):
        print(printable(f"This file was already sent to {where}. To send it again, add --again."))
        return
    counts = {
        "sent by an earlier run": skipped,
        "seen before": receipt.duplicates,
        "late": receipt.late,
        "of them plans": receipt.plans,
    }
    remarks = "".join(f"; {count:,} {remark}" for remark, count in counts.items() if count)
    print(printable(f"Sent {receipt.accepted:,} events to {where}{remarks}."))
    for note in receipt.notes:
        if note not in source.notes:
            _say(note)
    if receipt.dropped:
        raise CommandError(f"{receipt.dropped:,} of the rows could not be used, and were dropped.")


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _read(file: Path, spec: ModelSpec) -> Source:
    if str(file) != "-" and not file.is_fifo():
        with file.open("rb") as opened:
            return _source(opened, spec, Path(file.name.removesuffix(".gz")).stem, file.stat().st_mtime_ns)
    # The bytes are read twice: for their digest, and for their rows.
    with sys.stdin.buffer if str(file) == "-" else file.open("rb") as pipe, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.seek(0)
        return _source(copy, spec, "stdin", None)


def _source(file: Any, spec: ModelSpec, name: str, modified_ns: int | None) -> Source:
    digest, blocks = hashlib.file_digest(file, "sha256").hexdigest(), read_blocks(file)
    description: dict[str, Any] = {}
    notes: list[str] = []

    def on_block(reading: Reading) -> None:
        description.update(description or reading.description | reading.notices)
        notes.extend(reading.notes)

    spec, rows = sorted_for_upload(next(blocks, {}), spec, blocks, on_block)
    return Source(spec, rows, description, notes, name, digest, modified_ns)


def _description(source: Source, delivery: Delivery) -> dict[str, Any]:
    """How the first block was read, with the totals of the whole file."""
    whole = read_events(delivery.rows, source.spec, stream=delivery.stream).description
    return source.description | {
        name: whole[name] for name in ("rows", "streams", "first_time", "last_time", "missing")
    }


def _existing_spec(client: Client, model: str) -> ModelSpec | None:
    try:
        return ModelSpec.parse(client.status(model)["spec"])
    except NotFoundError:
        return None


def _check_agrees(wanted: dict[str, Any], existing: dict[str, Any], model: str) -> None:
    for name, value in wanted.items():
        if isinstance(value, dict) and name in ("network", "training"):
            _check_agrees(value, existing[name], model)
        elif value != existing[name]:
            raise CommandError(
                f"Model {model!r} already exists, with {name} {json.dumps(existing[name])} and not "
                f"{json.dumps(value)}. Leave that out, or choose another --model."
            )


def _delivery(model: str, stream: str | None, source: Source, *, ends: bool, epochs: int) -> Delivery:
    spec, rows, column = source.spec, source.rows, source.spec.stream_column
    if column not in rows.columns or column in spec.columns:
        stream = source.name if stream is None else stream
    elif stream is not None:
        if (count := rows[column].n_unique()) > 1:
            raise CommandError(f"Column {column!r} names {count:,} streams. Leave --stream out to send them all.")
        rows = rows.drop(column)
    if stream is not None:
        return Delivery(model, stream, rows, stream, [len(rows)] if ends else [], epochs)
    if not ends:
        return Delivery(model, None, rows, rows[column][0], [], epochs)
    # Sequences go whole, in the order that they ended: a short one teaches nothing until its end has come.
    streams = pl.DataFrame({"name": rows[column]}).with_row_index()
    rows = rows.sort(streams.select(pl.col("index").max().over("name")).to_series(), maintain_order=True)
    stops = rows[column].is_last_distinct().arg_true() + 1
    return Delivery(model, None, rows, rows[column][0], stops.to_list(), epochs)


def _describe(source: Source) -> str:
    spec = source.spec
    roles = {
        "time": spec.time_columns,
        "targets": spec.targets,
        "covariates": spec.covariates,
        "known ahead": spec.future_covariates,
        "outcomes": spec.outcomes,
        "ignored": source.description.get("ignored_columns"),
        "absent, so missing": source.description.get("absent_columns"),
    }
    listed = "; ".join(f"{role}: {', '.join(names)}" for role, names in roles.items() if names)
    return f"Read {len(source.rows):,} rows; {listed}."


@contextlib.contextmanager
def _created(client: Client, model: str, spec: ModelSpec) -> Iterator[None]:
    """Create the model as the file settles it, and take it back if its first events are refused."""
    client.create(model, **spec.model_dump(mode="json", exclude_defaults=True))
    try:
        yield
    except (DataError, CommandError):
        if not client.status(model)["events_accepted"]:
            client.delete(model)
        raise


def _stream_id(client: Client, delivery: Delivery) -> str | None:
    try:
        return client.status(delivery.model, delivery.first_stream)["id"]
    except NotFoundError:
        return None


def _upload(
    client: Client, delivery: Delivery, source: Source, progress: Progress, *, again: bool, new: bool
) -> tuple[Receipt, int]:
    """Returns the receipt, and the number of rows that an earlier run had sent."""
    total = len(delivery.rows)
    record = UploadRecord(
        source.digest, delivery.model, delivery.stream, len(delivery.ends), stream_id=_stream_id(client, delivery)
    )
    upload = None if again else record.load()
    if upload is None or (upload.rows_done == total and upload.modified_ns != source.modified_ns):
        # A file that has grown is cut in the same places, so the service knows its earlier parts.
        upload = Upload(part_rows=max(1, PART_BYTES // (CELL_BYTES * delivery.rows.width)))
    upload.modified_ns = source.modified_ns
    record.save(upload)

    receipt, skipped = Receipt(), upload.rows_done
    task = progress.add_task("Sending", total=total, completed=skipped)
    for start, part, ends in delivery.parts(skipped, upload.part_rows):
        try:
            receipt += client.send(
                delivery.model,
                delivery.stream,
                part,
                end_sequence=ends,
                epochs=delivery.epochs,
                idempotency_key=f"{upload.key}:{start}",
                skip_resent=not new,
            )
        except BpttError as error:
            if start:
                error.args = (f"{error} The first {start:,} rows are stored; the same command goes on from there.",)
            raise
        upload.rows_done = start + len(part)
        record.save(upload, stream_id=record.stream_id or _stream_id(client, delivery))
        progress.update(task, completed=upload.rows_done)
    if source.modified_ns is None:
        record.forget()  # The same rows through a pipe again are new events.
    return receipt, skipped


def _watch(client: Client, model: str, progress: Progress) -> dict[str, Any]:
    """Return the status once the events are processed."""
    first, hint_at = client.status(model), time.monotonic() + TRAINER_HINT_SECONDS
    task = progress.add_task("Learning", total=first["backlog"])

    def show(status: dict[str, Any]) -> None:
        nonlocal hint_at
        progress.update(task, completed=min(first["backlog"], status["events_processed"] - first["events_processed"]))
        if not status["trainer"] and time.monotonic() > hint_at:
            hint_at = math.inf
            _say("The events are stored, but no trainer has taken them yet. Ctrl-C stops the waiting only.")

    return client.wait(model, show)


class _FirstOfEachKind(logging.Handler):
    """Tells why the client is waiting, without a line for every try."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if (kind := message[:MESSAGE_KIND_LENGTH]) not in self._told:
            self._told.add(kind)
            _say(message)


def _progress() -> Progress:
    logging.getLogger("bptt_client").handlers = [_FirstOfEachKind()]
    logging.getLogger("bptt_client").setLevel(logging.INFO)
    columns = ("{task.description:<8}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())

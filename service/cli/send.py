"""`bptt send`: read a whole file, put it in time order, and upload it in parts that are safe to repeat."""

import contextlib
import hashlib
import io
import json
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from bptt_client import BpttError, Client, DataError, NotFoundError, Receipt, UnavailableError
from bptt_engine.data.columns import Table, read_events, sorted_for_upload
from bptt_engine.data.reading.table import find_column
from bptt_engine.data.spec import ModelSpec
from service.cli.terminal import CommandError, printable
from service.cli.uploads import Upload, UploadRecord
from service.formats import read_file

PART_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Source:
    table: Table
    name: str
    digest: str
    modified_ns: int | None
    """None for a pipe."""


@dataclass(frozen=True)
class Plan:
    """Rows in the order to send them, and where they go."""

    model: str
    stream: str | None
    rows: pl.DataFrame
    first_stream: str
    closing_rows: int
    """The last rows, one a stream, that go with `end_sequence`."""

    def parts(self, start: int, part_rows: int) -> Iterator[tuple[int, pl.DataFrame, bool]]:
        closing = len(self.rows) - self.closing_rows
        while start < len(self.rows):
            stop = min(start + part_rows, closing if start < closing else len(self.rows))
            yield start, self.rows[start:stop], start >= closing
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
    again: bool,
    dry_run: bool,
) -> None:
    with Client(url) as client:
        wanted, existing = ModelSpec.parse(fields), _existing_spec(client, model)
        if existing is not None:
            _check_agrees(wanted.model_dump(exclude_unset=True), existing.model_dump(), model)
        source = _read(file)
        spec, rows = sorted_for_upload(source.table, existing or wanted)
        plan = _plan(model, stream, source.name, spec, rows, end_sequence)
        if dry_run:
            print(json.dumps(read_events(source.table, existing or wanted, stream=plan.stream).description, indent=2))
            return
        _say(_describe(spec, source.table))
        with _progress() as progress:
            with _created(client, model, spec) if existing is None else contextlib.nullcontext():
                receipt, skipped = _upload(client, plan, source, again, progress)
            if wait:
                _watch(client, model, progress)
    where = f"model {model!r}" + ("" if plan.stream is None else f", stream {plan.stream!r}")
    if skipped == len(rows):
        print(printable(f"This file was already sent to {where}. To send it again, add --again."))
        return
    counts = {"sent by an earlier run": skipped, "seen before": receipt.duplicates, "late": receipt.late}
    remarks = "".join(f"; {count:,} {remark}" for remark, count in counts.items() if count)
    print(printable(f"Sent {receipt.accepted:,} events to {where}{remarks}."))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _read(file: Path) -> Source:
    if str(file) == "-" or file.is_fifo():
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        return Source(read_file(io.BytesIO(data)), "stdin", hashlib.sha256(data).hexdigest(), None)
    with file.open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256").hexdigest()
    name = Path(file.name.removesuffix(".gz")).stem
    return Source(read_file(file), name, digest, file.stat().st_mtime_ns)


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


def _plan(model: str, stream: str | None, default_stream: str, spec: ModelSpec, rows: pl.DataFrame, ends: bool) -> Plan:
    column = spec.stream_column
    if column not in rows.columns or column in spec.columns:
        stream = default_stream if stream is None else stream
    elif stream is not None:
        if (count := rows[column].n_unique()) > 1:
            raise CommandError(f"Column {column!r} names {count:,} streams. Leave --stream out to send them all.")
        rows = rows.drop(column)
    if stream is not None:
        return Plan(model, stream, rows, stream, int(ends))
    if not ends:
        return Plan(model, None, rows, rows[column][0], 0)
    last = rows[column].is_last_distinct()
    rows = pl.concat([rows.filter(~last), rows.filter(last)])
    return Plan(model, None, rows, rows[column][0], int(last.sum()))


def _describe(spec: ModelSpec, table: Table) -> str:
    named = [*spec.columns, *spec.time_columns, spec.stream_column]
    used = {name if name in table.columns else find_column(table, name, named) for name in named}
    roles = {
        "time": spec.time_columns,
        "targets": spec.targets,
        "covariates": spec.covariates,
        "outcomes": spec.outcomes,
        "ignored": [name for name in table.columns if name not in used],
    }
    listed = "; ".join(f"{role}: {', '.join(names)}" for role, names in roles.items() if names)
    return f"Read {len(table):,} rows; {listed}."


@contextlib.contextmanager
def _created(client: Client, model: str, spec: ModelSpec) -> Iterator[None]:
    """Create the model as the whole file settles it, and take it back if its first events are refused."""
    client.create(model, **spec.model_dump(mode="json", exclude_defaults=True))
    try:
        yield
    except (DataError, CommandError):
        if not client.status(model)["events_accepted"]:
            client.delete(model)
        raise


def _stream_id(client: Client, plan: Plan) -> str | None:
    try:
        return client.status(plan.model, plan.first_stream)["id"]
    except NotFoundError:
        return None


def _upload(client: Client, plan: Plan, source: Source, again: bool, progress: Progress) -> tuple[Receipt, int]:
    """Returns the receipt, and the number of rows that an earlier run had sent."""
    total = len(plan.rows)
    record = UploadRecord(source.digest, plan.model, plan.stream, plan.closing_rows, stream_id=_stream_id(client, plan))
    upload = None if again else record.load()
    if upload is None or (upload.rows_done == total and upload.modified_ns != source.modified_ns):
        upload = Upload(part_rows=max(1, PART_BYTES * total // max(total, int(plan.rows.estimated_size()))))
    upload.modified_ns = source.modified_ns
    record.save(upload)

    receipt, skipped = Receipt(), upload.rows_done
    task = progress.add_task("Sending", total=total, completed=skipped)
    for start, part, ends in plan.parts(skipped, upload.part_rows):
        try:
            receipt += _send_part(client, plan, part, ends, f"{upload.key}:{start}")
        except BpttError as error:
            if start:
                error.args = (f"{error} The first {start:,} rows are stored; the same command goes on from there.",)
            raise
        upload.rows_done = start + len(part)
        record.save(upload, stream_id=record.stream_id or _stream_id(client, plan))
        progress.update(task, completed=upload.rows_done)
    if source.modified_ns is None:
        record.forget()  # The same rows through a pipe again are new events.
    if receipt.ignored_columns:
        _say(f"The model does not read {', '.join(receipt.ignored_columns)}.")
    return receipt, skipped


def _send_part(client: Client, plan: Plan, part: pl.DataFrame, ends: bool, key: str) -> Receipt:
    while True:
        try:
            return client.send(plan.model, plan.stream, part, end_sequence=ends, idempotency_key=key)
        except UnavailableError as error:
            if error.status != 429:  # A full queue drains, however long that takes.
                raise


def _watch(client: Client, model: str, progress: Progress) -> None:
    status = client.status(model)
    goal, start, began = status["events_accepted"], status["events_processed"], time.monotonic()
    task, hinted = progress.add_task("Learning", total=goal - start), False
    while status["backlog"] and status["events_processed"] < goal:
        if not status["trainer"] and not hinted and (hinted := time.monotonic() - began > 10):
            _say("The events are stored, but no trainer has taken them yet. Ctrl-C stops the waiting only.")
        time.sleep(min(0.5, 0.02 + (time.monotonic() - began) / 20))
        status = client.status(model)
        progress.update(task, completed=min(goal, status["events_processed"]) - start)
    if status["set_aside"]:
        _say(f"Some events of this model crashed its trainer and were set aside: see `bptt status {model}`.")


class _FirstOfEachKind(logging.Handler):
    """Tells why the client is waiting, without a line for every try."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (kind := (message := record.getMessage())[:12]) not in self._told:
            self._told.add(kind)
            _say(message)


def _progress() -> Progress:
    logging.getLogger("bptt_client").handlers = [_FirstOfEachKind()]
    logging.getLogger("bptt_client").setLevel(logging.INFO)
    columns = ("{task.description:<8}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())

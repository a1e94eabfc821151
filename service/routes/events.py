"""Posting events. These routes read their own parameters: FastAPI's way costs more than storing an event does."""

import asyncio
from functools import lru_cache
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from bptt_engine.errors import DataError, NotFoundError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import Reading, read_events
from bptt_engine.tables.formats import BatchDecoder, decode
from bptt_engine.tables.formats.transport import GZIP_MAGIC
from bptt_engine.timeline.admission import check_epochs
from service.answers import Receipt, takes
from service.bodies import LARGE_BYTES, Json, read_body
from service.gateway import Gateway, gateway_of
from service.ingest import Accepted, Submission
from service.names import model_from_path, stream_from_path
from service.problems import EXPECTED, answer_error, describe_faults
from service.streaming import BATCH_BYTES, Upload
from workers.store.progress import Fate

MAX_KEY_LENGTH = 256
MAX_ROW_BYTES = 4096
COMPRESSED_STARTS = (GZIP_MAGIC, b"PAR1")
COMPRESSION_GUESS = 64
BODIES: dict[str, dict[str, Any]] = {
    "application/json": {"type": ["object", "array"], "items": {"type": "object"}},
    "text/csv": {"type": "string"},
    "application/x-ndjson": {"type": "string"},
    "application/vnd.apache.arrow.stream": {"type": "string", "format": "binary"},
    "application/vnd.apache.parquet": {"type": "string", "format": "binary"},
}

router = APIRouter(tags=["events"])

_Cell = int | float | str | None
_row_decoder = msgspec.json.Decoder(dict[str, _Cell | tuple[_Cell]])


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    offset: int | None = Field(None, ge=0, lt=2**62)
    """The number of the stream's events before this chunk. A resent part is skipped, and a gap is refused."""
    wait: bool = False
    """Answer once the events are processed and committed, not just durable."""
    timeout_seconds: float = Field(60, ge=0, le=3600)
    """How long to wait before answering 202."""
    end_sequence: bool = False
    """The sequences in this request are complete: learn their tails and reset their state."""
    epochs: int = 1
    """With `end_sequence`: learn these sequences so many times, shuffled. They count once."""
    dry_run: bool = False
    """Store nothing, and show how the body was read."""
    skip_resent: bool = False
    """Skip rows that look like ones sent before, even though the request has an Idempotency-Key of its own."""
    streaming: bool = False
    """Store a CSV or NDJSON body batch by batch as it arrives, however long it is."""


def _documented(*path_names: str) -> dict[str, Any]:
    text = {"type": "string"}
    parameters = [
        *({"name": name, "in": "path", "required": True, "schema": text} for name in path_names),
        *(
            {"name": name, "in": "query", "description": schema["description"], "schema": schema}
            for name, schema in Options.model_json_schema()["properties"].items()
        ),
        {"name": "Idempotency-Key", "in": "header", "schema": text | {"maxLength": MAX_KEY_LENGTH}},
    ]
    return {
        "status_code": 202,
        "response_model": Receipt,
        "response_description": "The events are durable",
        "responses": {200: {"model": Receipt, "description": "The events are processed, or this was a dry run"}},
        "openapi_extra": {"parameters": parameters, **takes(BODIES)},
    }


@router.post("/v1/models/{model}/streams/{stream}/events", **_documented("model", "stream"))
async def post_stream_events(request: Request) -> Response:
    """Add events to one stream. The model and the stream are created if they are new."""
    return await _post(request, stream_from_path(request.path_params["stream"]))


@router.post("/v1/models/{model}/events", **_documented("model"))
async def post_events(request: Request) -> Response:
    """Add events to many streams, told apart by the spec's `stream_column`."""
    return await _post(request, None)


class Shortcut:
    """Middleware that calls the routes above directly. Routing would otherwise be a third of a single event's cost."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._routes = app, [route for route in router.routes if isinstance(route, APIRoute)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for route in self._routes if scope.get("method") == "POST" else ():
            if match := route.path_regex.match(scope["path"]):
                scope["route"], scope["path_params"] = route, match.groupdict()
                request = Request(scope, receive)
                try:
                    response = await route.endpoint(request)
                except EXPECTED as error:
                    response = await answer_error(request, error)
                return await response(scope, receive, send)
        return await self._app(scope, receive, send)


async def _post(request: Request, stream: str | None) -> Response:
    gateway, model = gateway_of(request), model_from_path(request.path_params["model"])
    options = _options(request.scope["query_string"])
    if options.offset is not None and stream is None:
        raise DataError("An offset counts one stream's events: post to that stream, or send an Idempotency-Key header.")
    if options.streaming:
        receipt, ticket = await _stream(gateway, request, model, stream, options)
    else:
        try:
            receipt, ticket = await gateway.ingest.submit(model, await _submission(gateway, request, stream, options))
        finally:
            gateway.room.leave(request)
    if options.dry_run or not options.wait:
        return Json(receipt, 200 if options.dry_run else 202)
    fate = await gateway.waiting.fate(ticket, options.timeout_seconds)
    if fate is Fate.DELETED:
        raise NotFoundError(f"Model {model!r} was deleted while these events were waiting.")
    if fate is Fate.SET_ASIDE:
        receipt = receipt | {"set_aside": True}
    return Json(receipt, 200 if fate is Fate.PROCESSED else 202)


@lru_cache(maxsize=256)
def _options(query: bytes) -> Options:
    try:
        return Options.model_validate(dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True)))
    except ValidationError as error:
        raise DataError(
            f"{describe_faults(error.errors())} The options are {', '.join(Options.model_fields)}."
        ) from None


async def _submission(gateway: Gateway, request: Request, stream: str | None, options: Options) -> Submission:
    headers, settings = request.headers, gateway.settings
    content_type, encoding = headers.get("content-type", ""), headers.get("content-encoding")
    key = headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= MAX_KEY_LENGTH:
        raise DataError(f"An Idempotency-Key has 1 to {MAX_KEY_LENGTH} characters, and this one has {len(key):,}.")
    body = await read_body(request, settings.max_body_bytes, gateway.room)

    def read(spec: ModelSpec) -> Reading:
        table = decode(body, content_type, encoding=encoding, max_decoded_bytes=settings.max_decoded_bytes)
        reading = read_events(table, spec, stream=stream, end_sequence=options.end_sequence)
        check_epochs(reading.spec, reading.names, reading.events, options.epochs, end_sequence=options.end_sequence)
        return reading

    size = len(body) * (COMPRESSION_GUESS if encoding or body.startswith(COMPRESSED_STARTS) else 1)
    submission = Submission(read, stream, size, options.offset, options.wait, options.dry_run, options.epochs)
    submission.is_new = bool(key) and not options.skip_resent
    if key and not options.dry_run:
        digest = sha256(msgspec.msgpack.encode((stream, options.offset, options.end_sequence)))
        if options.epochs > 1:
            digest.update(b"epochs=%d" % options.epochs)
        if len(body) < LARGE_BYTES:
            digest.update(body)
        else:
            await asyncio.to_thread(digest.update, body)
        submission.idempotency_key, submission.digest = key, digest.digest()[:16]
    plain = (
        stream
        and options.offset is None
        and options.epochs == 1
        and not (options.end_sequence or options.dry_run or encoding)
    )
    if plain and content_type == "application/json" and len(body) <= MAX_ROW_BYTES:
        submission.row = _single_row(body)
    return submission


def _single_row(body: bytes) -> dict[str, Any] | None:
    try:
        cells = _row_decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return {name: cell[0] if isinstance(cell, tuple) else cell for name, cell in cells.items()} or None


async def _stream(gateway: Gateway, request: Request, model: str, stream: str | None, options: Options) -> Accepted:
    headers, settings = request.headers, gateway.settings
    if options.dry_run:
        raise DataError("A dry run reads one body whole: leave streaming out, and send the first rows.")
    if options.epochs != 1:
        raise DataError("Epochs shuffle the sequences of one whole body: leave streaming out.")
    if "idempotency-key" in headers:
        raise DataError("A streaming upload can be stored in part, so a key cannot vouch for it: use offset instead.")
    decoder = BatchDecoder(
        headers.get("content-type", ""),
        encoding=headers.get("content-encoding"),
        max_decoded_bytes=settings.max_decoded_bytes,
    )
    # Two bytes of text can become eight in the queue, and a batch should never fill it.
    batch_bytes = max(1, min(BATCH_BYTES, settings.max_backlog_bytes // 16))
    upload = Upload(gateway.ingest, model, stream, options.offset)
    return await upload.run(
        request.stream(), decoder, batch_bytes, wait=options.wait, end_sequence=options.end_sequence
    )

"""Every error as an RFC 9457 problem document."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bptt_engine.errors import BpttError, ConflictError, NotFoundError, TooLargeError, UnknownFormatError
from workers.store.errors import (
    BacklogFullError,
    MigratingError,
    RedisError,
    ResponseError,
    StoreFormatError,
    StoreFullError,
    UnfitRedisError,
)

MEDIA_TYPE = "application/problem+json"
STATUSES = {
    NotFoundError: 404,
    ConflictError: 409,
    TooLargeError: 413,
    UnknownFormatError: 415,
    BacklogFullError: 429,
    StoreFullError: 503,
    MigratingError: 503,
    BpttError: 422,
}
EXPECTED = (BpttError, RedisError, RequestValidationError, HTTPException, ClientDisconnect)
RETRY_AFTER_SECONDS = {429: "1", 503: "2"}

logger = logging.getLogger(__name__)


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # A message may quote the user's text, lone surrogates and all.
    detail = detail.encode(errors="backslashreplace").decode()
    document = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    retry = {"retry-after": RETRY_AFTER_SECONDS[status]} if status in RETRY_AFTER_SECONDS else {}
    return Response(msgspec.json.encode(document), status, {**retry, **(headers or {})}, MEDIA_TYPE)


def describe_faults(faults: Any) -> str:
    """Pydantic's faults in a line, without the input that they would echo."""
    return " ".join(
        f"{str(fault['loc'][-1])[:80]}: {fault['msg'].removeprefix('Value error, ').rstrip('.')}."
        for fault in faults[:5]
    )


@lru_cache(maxsize=1)
def _log_once(message: str) -> None:
    logger.error("%s", message)


async def answer_error(request: Request, error: Exception) -> Response:
    notes = "".join(f" {note}" for note in getattr(error, "__notes__", []))
    match error:
        case BpttError():
            return problem(next(code for kind, code in STATUSES.items() if isinstance(error, kind)), f"{error}{notes}")
        case StoreFormatError() | UnfitRedisError():
            _log_once(str(error))
            return problem(503, f"{error}{notes}")
        case RedisError():
            if isinstance(error, ResponseError):
                logger.error("Redis refused a command: %s", error)
            return problem(
                503,
                f"The store is unavailable ({type(error).__name__}). Try again shortly. Events may have been stored "
                f"all the same, so resend them with the same offset or Idempotency-Key.{notes}",
            )
        case RequestValidationError():
            return problem(422, describe_faults(error.errors()))
        case HTTPException(status_code=404):
            return problem(404, "No such route; /docs lists them. Percent-encode a slash in a name as %2F.")
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case ClientDisconnect():
            return problem(400, "The connection closed before the body was complete.")
    return problem(500, "The gateway failed on this request. Its log has the cause.")


def answer_errors_as_problems(app: FastAPI) -> None:
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, answer_error)

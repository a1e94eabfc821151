"""Reading request bodies within their limits, and writing JSON answers."""

from typing import Any

import msgspec
from fastapi import Request, Response

from bptt_engine.data.errors import DataError, TooLargeError

MAX_DOCUMENT_BYTES = 2**18


class Json(Response):
    """Unlike FastAPI's own, it does not walk the content in Python first. NaN becomes null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def read_body(request: Request, max_body_bytes: int) -> bytes:
    if (body := await _read_at_most(request, max_body_bytes)) is None:
        raise TooLargeError(
            f"The body is over the limit of {max_body_bytes:,} bytes (BPTT_MAX_BODY_BYTES). Send events in parts, "
            "as `bptt send` does, or as CSV or NDJSON with streaming=true."
        )
    return body


async def read_document(request: Request) -> dict[str, Any]:
    """A small JSON object, such as a spec. An empty body is an empty object."""
    if (body := await _read_at_most(request, MAX_DOCUMENT_BYTES)) is None:
        raise TooLargeError(f"This route takes a JSON object of at most {MAX_DOCUMENT_BYTES:,} bytes.")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=dict[str, Any])
    except RecursionError:
        raise DataError("The body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataError(f"The body must be a JSON object. {error}.") from None


async def _read_at_most(request: Request, most_bytes: int) -> bytes | None:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_bytes:
        return None
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > most_bytes:
            return None
        chunks.append(chunk)
    return b"".join(chunks)

"""Reading request bodies within their limits, and writing JSON answers."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response

from bptt_engine.errors import DataError, TooLargeError
from workers.store.charges import MOST_VALUE_BYTES

MAX_DOCUMENT_BYTES = 2**18
LARGE_BYTES = 2**20
LARGE_BODIES = 8
SILENCE_SECONDS = 60


class Json(Response):
    """Unlike FastAPI's own, it does not walk the content in Python first. NaN becomes null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class Room:
    """Places for the large bodies that a gateway holds at once. The rest of any other waits with its sender."""

    def __init__(self, places: int | None = None) -> None:
        self._free = asyncio.Semaphore(places or LARGE_BODIES)
        self._holders: set[Request] = set()

    async def enter(self, request: Request) -> None:
        if request not in self._holders:
            await self._free.acquire()
            self._holders.add(request)

    def leave(self, request: Request) -> None:
        if request in self._holders:
            self._holders.remove(request)
            self._free.release()


async def read_body(request: Request, max_body_bytes: int, room: Room | None = None) -> bytes:
    """A large body takes a place in `room`, which the caller must leave."""
    if (body := await _read_at_most(request, max_body_bytes, room)) is None:
        raise TooLargeError(
            f"The body is over the limit of {max_body_bytes:,} bytes (BPTT_MAX_BODY_BYTES). Send events in parts, "
            "as `bptt send` does, or as CSV or NDJSON with streaming=true."
        )
    return body


async def read_snapshot(request: Request, room: Room) -> bytes:
    """Its limit is not that of events: a snapshot cannot be sent in parts."""
    if (body := await _read_at_most(request, MOST_VALUE_BYTES, room)) is None:
        raise TooLargeError(f"A snapshot has at most {MOST_VALUE_BYTES:,} bytes, so this is none that a service saved.")
    return body


async def read_document(request: Request, most_bytes: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    """A small JSON object, such as a spec. An empty body is an empty object."""
    if (body := await _read_at_most(request, most_bytes)) is None:
        raise TooLargeError(f"This route takes a JSON object of at most {most_bytes:,} bytes.")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=dict[str, Any])
    except RecursionError:
        raise DataError("The body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataError(f"The body must be a JSON object. {error}.") from None


async def _read_at_most(request: Request, most_bytes: int, room: Room | None = None) -> bytes | None:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_bytes:
        return None
    arriving, chunks, size = request.stream(), [], 0
    while chunk := await (_in_room(room, request, arriving) if room and size >= LARGE_BYTES else anext(arriving, b"")):
        size += len(chunk)
        if size > most_bytes:
            return None
        chunks.append(chunk)
    await arriving.aclose()
    return b"".join(chunks)


async def _in_room(room: Room, request: Request, arriving: AsyncIterator[bytes]) -> bytes:
    await room.enter(request)
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await anext(arriving, b"")
    except TimeoutError:
        detail = f"The body stopped for {SILENCE_SECONDS} s. Send it again, or with streaming=true, which may pause."
        raise HTTPException(408, detail, {"connection": "close"}) from None

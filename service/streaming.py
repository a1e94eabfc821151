"""An upload that stays open: its rows are stored batch by batch as they come, in flat memory."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bptt_engine.errors import BpttError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import Reading, Table, read_events
from bptt_engine.tables.formats import BatchDecoder
from service.ingest import Accepted, Ingest, Submission
from workers.store.errors import BacklogFullError, RedisError, StoreFullError
from workers.store.progress import Ticket

BATCH_BYTES = 2**19
BATCH_SECONDS = 0.25
PATIENCE_SECONDS = 600.0
"""How long a full queue slows the sender down before the upload is refused."""
COUNTS = ("accepted", "duplicates", "late", "dropped", "plans")
MOST_NOTES = 32


class Upload:
    def __init__(self, ingest: Ingest, model: str, stream: str | None, offset: int | None) -> None:
        self._ingest, self._model, self._stream, self._offset = ingest, model, stream, offset
        self._counts: Counter[str] = Counter()
        self._receipt: dict[str, Any] = {}
        self._notes: list[str] = []
        self._streams: dict[str, None] = {} if stream is None else {stream: None}
        self._last_reading: Reading | None = None

    async def run(
        self, chunks: AsyncIterator[bytes], decoder: BatchDecoder, batch_bytes: int, *, wait: bool, end_sequence: bool
    ) -> Accepted:
        try:
            async with contextlib.aclosing(_batches(chunks, batch_bytes)) as batches:
                async for data in batches:
                    await self._add(await asyncio.to_thread(decoder.read, data))
            await self._add(await asyncio.to_thread(decoder.read, b"", final=True))
            ticket = await self._finish(wait, end_sequence)
        except (BpttError, RedisError) as error:
            if self._receipt:
                rows, next_offset = self._counts["accepted"] + self._counts["duplicates"], self._receipt["next_offset"]
                resume = "" if next_offset is None else f" Resume from offset {next_offset}."
                error.add_note(f"This concerns a later batch: the upload's first {rows:,} rows are stored.{resume}")
            raise
        totals = {name: self._counts[name] for name in COUNTS if name in self._receipt}
        return Accepted(self._receipt | totals | ({"notes": self._notes} if self._notes else {}), ticket)

    async def _add(self, table: Table) -> None:
        self._notes += table.notes
        if len(table):
            await self._submit(partial(read_events, table, stream=self._stream))

    async def _finish(self, wait: bool, end_sequence: bool) -> Ticket:
        """Follow the rows with an entry for all their streams, to end them or to be waited for."""
        if (last := self._last_reading) is None:
            read = partial(read_events, {}, stream=self._stream, end_sequence=end_sequence)
            return await self._submit(read, wait)
        events, streams = last.events, len(self._streams)
        nothing = np.zeros(0, np.int64)
        empty = replace(
            events.select(nothing, nothing, nothing),
            counts=np.zeros(streams, np.int64),
            ends=np.full(streams, end_sequence),
        )

        def read_ends(spec: ModelSpec) -> Reading:
            if (spec.columns, spec.time_column) != (last.spec.columns, last.spec.time_column):
                return read_events({}, spec, stream=self._stream, end_sequence=end_sequence)
            return replace(last, spec=spec if spec.settled else last.spec, names=list(self._streams), events=empty)

        return await self._submit(read_ends, wait)

    async def _submit(self, read: Any, wait: bool = False) -> Ticket:
        submission = Submission(read, self._stream, BATCH_BYTES, self._offset, wait)
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                receipt, ticket = await self._ingest.submit(self._model, submission)
                break
            except (BacklogFullError, StoreFullError):
                if time.monotonic() > give_up_at:
                    raise
                await asyncio.sleep(BATCH_SECONDS)
        self._counts.update({name: receipt.get(name, 0) for name in COUNTS})
        if len(self._notes) < MOST_NOTES:
            self._notes += [note for note in receipt.get("notes", ()) if note not in self._notes]
        self._receipt |= receipt
        if self._offset is not None:
            self._offset += receipt["accepted"] + receipt["duplicates"]
        if reading := submission.reading:
            self._last_reading = reading
            self._streams.update(dict.fromkeys(reading.names))
        return ticket


async def _batches(chunks: AsyncIterator[bytes], batch_bytes: int) -> AsyncGenerator[bytes]:
    """The body in pieces that are large enough or old enough, so that a trickle is not held back."""
    held, due = bytearray(), 0.0
    arrival = asyncio.ensure_future(anext(chunks, None))
    try:
        while True:
            await asyncio.wait([arrival], timeout=max(0, due - time.monotonic()) if held else None)
            if arrival.done():
                if arrival.exception() or (chunk := arrival.result()) is None:
                    break
                due = due if held else time.monotonic() + BATCH_SECONDS
                held += chunk
                arrival = asyncio.ensure_future(anext(chunks, None))
            while len(held) >= batch_bytes or (held and time.monotonic() >= due):
                yield bytes(held[:batch_bytes])
                del held[:batch_bytes]
        yield bytes(held)
        arrival.result()  # What arrived before a break is stored first.
    finally:
        arrival.cancel()

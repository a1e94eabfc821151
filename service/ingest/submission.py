"""One request's events on their way in, and its answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import Reading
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
    epochs: int = 1
    idempotency_key: str | None = None
    digest: bytes = b""
    """Of all that makes a request the same as the first one with its key."""
    is_new: bool = False
    """Whether its key vouches that the events were not sent before, however like earlier ones they are."""
    row: dict[str, Any] | None = None
    """The same event as plain values, if it is just one. Those of many requests are read together."""
    reading: Reading | None = field(default=None, init=False)
    _read_with: ModelSpec | None = field(default=None, init=False)

    def read_with(self, spec: ModelSpec | None) -> Reading:
        spec = spec or DEFAULT_SPEC
        if self.reading is None or spec not in (self._read_with, self.reading.spec):
            self.reading, self._read_with = self.read(spec), spec
        return self.reading

"""The columns of metrics whose names belie their types. A sender declares types apart from samples, and later.

So a model that was made on a guess keeps its first samples as they came, to take them again if the guess was wrong.
"""

import time
from itertools import islice
from typing import NamedTuple, cast

from bptt_engine.state.storage import Changes
from workers.store.catalog import Catalog
from workers.store.draft import Draft

COLUMNS = "bptt:metric_columns"
"""Hash: a metric's name to its column."""
MOST_METRICS = 10_000
GUESS_SECONDS, MOST_KEPT_BYTES = 600, 8 * 2**20
"""Prometheus declares types every minute. Past either bound, a guess stands."""
_FIELDS = ["guessed_at", "guessed_batches", "guessed_bytes", "guessed_events"]


class Guess(NamedTuple):
    made_at: int
    batches: int = 0
    size: int = 0
    events: int = 0
    """Those that the kept batches gave."""


def declare(catalog: Catalog, columns: dict[str, str]) -> None:
    client, names = catalog.client, list(columns)
    known = cast(list[bytes | None], client.hmget(COLUMNS, names))
    room = max(0, MOST_METRICS - cast(int, client.hlen(COLUMNS)))
    if new := list(islice((name for name, column in zip(names, known, strict=True) if column is None), room)):
        client.hset(COLUMNS, mapping={name: columns[name] for name in new})


def declared_column(draft: Draft) -> str | None:
    column = cast(bytes | None, draft.client.hget(COLUMNS, draft.name))
    return column.decode() if column else None


def open_guess(draft: Draft) -> Guess | None:
    """The guess that the model was made on, while it can be undone. One that no longer can is closed."""
    *fields, accepted = cast(list[bytes | None], draft.client.hmget(draft.keys.meta, [*_FIELDS, "accepted"]))
    if fields[0] is None:
        return None
    guess = Guess(*(int(field or 0) for field in fields))
    has_other_events = int(accepted or 0) != guess.events
    if has_other_events or time.time() - guess.made_at > GUESS_SECONDS or guess.size > MOST_KEPT_BYTES:
        close_guess(draft, guess)
        return None
    return guess


def keep_batch(draft: Draft, guess: Guess, batch: bytes) -> None:
    """After the draft has been given the batch's events."""
    grown = Guess(guess.made_at, guess.batches + 1, guess.size + len(batch), guess.events + draft.pending.accepted)
    commands = draft.pending.commands
    commands.change_files(draft.keys, Changes(writes=[(_batch_file(guess.batches), 0, batch)]))
    commands.add("HSET", draft.keys.meta, *(word for pair in zip(_FIELDS, grown, strict=True) for word in pair))


def kept_batches(draft: Draft, guess: Guess) -> list[bytes]:
    return draft.files.read([(_batch_file(number), 0, None) for number in range(guess.batches)])


def close_guess(draft: Draft, guess: Guess) -> None:
    draft.pending.commands.change_files(draft.keys, Changes(deletes=list(map(_batch_file, range(guess.batches)))))
    draft.pending.commands.add("HDEL", draft.keys.meta, *_FIELDS)


def _batch_file(number: int) -> str:
    return f"store/guessed_samples/{number}"

"""The columns of metrics whose names belie their types. A sender declares types apart from samples, and later."""

import contextlib
import time
from itertools import islice
from typing import cast

from bptt_engine.errors import NotFoundError
from workers.store.catalog import Catalog
from workers.store.draft import Draft
from workers.store.keys import MODELS

COLUMNS = "bptt:metric_columns"
"""Hash: a metric's name to its column."""
MISREAD = "bptt:metric_misread"
"""Hash: a metric's name to the events that were lost with its first model, until its next one counts them."""
MOST_METRICS = 10_000
GUESS_SECONDS = 600
"""Prometheus declares types every minute. An older model may be in use as it is, so it is never replaced."""


def declare(catalog: Catalog, columns: dict[str, str]) -> None:
    """Remember these columns, and delete the young models that were made on a wrong guess."""
    client, names = catalog.client, list(columns)
    known = cast(list[bytes | None], client.hmget(COLUMNS, names))
    room = max(0, MOST_METRICS - cast(int, client.hlen(COLUMNS)))
    new = list(islice((name for name, column in zip(names, known, strict=True) if column is None), room))
    if not new:
        return
    client.hset(COLUMNS, mapping={name: columns[name] for name in new})
    for name, exists in zip(new, cast(list[bytes | None], client.hmget(MODELS, new)), strict=True):
        if exists:
            with contextlib.suppress(NotFoundError):
                _undo_guess(catalog, name, columns[name])


def _undo_guess(catalog: Catalog, name: str, column: str) -> None:
    client, model = catalog.client, catalog.open(name)
    guessed_at, accepted = cast(list[bytes | None], client.hmget(model.keys.meta, ["guessed_at", "accepted"]))
    if model.spec.columns != [column] and time.time() - int(guessed_at or 0) < GUESS_SECONDS:
        client.hset(MISREAD, name, str(int(accepted or 0)))
        catalog.delete(name)


def declared_column(draft: Draft) -> str | None:
    column = cast(bytes | None, draft.client.hget(COLUMNS, draft.name))
    return column.decode() if column else None


def note_creation(draft: Draft, *, is_guessed: bool) -> None:
    """Remote write is creating this model."""
    if is_guessed:
        draft.pending.commands.add("HSET", draft.keys.meta, "guessed_at", int(time.time()))
    if misread := cast(bytes | None, draft.client.hget(MISREAD, draft.name)):
        draft.count_rows(0, {"wrong_type": int(misread)})
        draft.pending.commands.add("HDEL", MISREAD, draft.name)

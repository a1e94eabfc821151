"""Entries that crashed their trainer. They are kept until someone has had a look and deletes them."""

from typing import Any, cast

import msgspec
import numpy as np

from bptt_engine.errors import ConflictError, NotFoundError
from bptt_engine.spec import ModelSpec
from bptt_engine.timeline.grid import format_times
from workers.store.draft import Draft
from workers.store.entries import PROGRESS, Head, Rows, unpack_rows
from workers.store.files import BIRTHS
from workers.store.log import SetAside
from workers.store.model import Model


def columns(model: Model, entry: int) -> dict[str, list[Any]]:
    """The rows that were not processed. Those of a stream that has been deleted since are left out."""
    keys = model.keys
    report, packed, body, progress = (
        cast(bytes, model.files.client.hget(key, str(entry)))
        for key in (keys.set_aside, keys.kept_heads, keys.bodies, keys.progress)
    )
    if not packed or body is None:
        raise _unknown(model.name, entry)
    head = msgspec.msgpack.decode(packed, type=Head)
    try:
        spec = _spec_then(model.spec, msgspec.json.decode(report, type=SetAside), head, body)
        events = unpack_rows(spec, head.parts, body)
    except (msgspec.DecodeError, ValueError):
        raise ConflictError(f"Entry {entry} holds no events that can be read. It can only be deleted.") from None

    slots = head.parts["slot"].astype(np.int64)
    names = model.names(set(slots.tolist()))
    left = np.frombuffer(progress, PROGRESS).clip(0) if progress else events.counts
    left = left * (np.isin(slots, list(names)) & (BIRTHS.read(model.files, slots) <= entry))
    events = events.select(np.arange(len(slots)), events.counts - left, left)
    table: dict[str, list[Any]] = {spec.stream_column: [names[slot] for slot in np.repeat(slots, left).tolist()]}
    if events.times is not None:
        table[spec.time_columns[0]] = format_times(events.times)
    for name, cells in zip(spec.columns, events.values.T.tolist(), strict=True):
        labels = events.labels.get(name)
        table[name] = [None if np.isnan(cell) else labels[int(cell)] if labels else cell for cell in cells]
    return table


def _spec_then(spec: ModelSpec, report: SetAside, head: Head, body: bytes) -> ModelSpec:
    """Without the covariates that the model has gained since."""
    values, rows = msgspec.msgpack.decode(body, type=Rows).values, int(head.parts["rows"].sum())
    if not rows:
        return spec
    others = len(spec.columns) - len(spec.all_covariates) + report.future_covariates
    covariates = spec.covariates[: len(values) // 8 // rows - others]
    return spec.with_covariates(covariates, spec.future_covariates[: report.future_covariates])


def delete(draft: Draft, entry: int) -> None:
    draft.existing_spec()
    keys = draft.keys
    if not draft.client.hexists(keys.set_aside, str(entry)):
        raise _unknown(draft.name, entry)
    for key in (keys.set_aside, keys.kept_heads, keys.bodies, keys.progress):
        draft.pending.commands.add("HDEL", key, entry)


def _unknown(model: str, entry: int) -> NotFoundError:
    return NotFoundError(f"Entry {entry} is not in the set_aside list of model {model!r}.")

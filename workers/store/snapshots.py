"""The snapshots that a model keeps."""

import secrets
from datetime import UTC, datetime
from typing import cast

import msgspec

from bptt_engine.errors import NotFoundError
from bptt_engine.state.storage import Changes
from workers.store.draft import Draft
from workers.store.model import Model


class Snapshot(msgspec.Struct, frozen=True):
    id: str
    bytes: int
    created: datetime
    updates: int


def count(draft: Draft) -> int:
    return cast(int, draft.client.hlen(draft.keys.snapshots))


def save(draft: Draft, data: bytes) -> Snapshot:
    snapshot = Snapshot(secrets.token_hex(8), len(data), datetime.now(UTC), draft.stored.report().updates)
    draft.pending.needs_room = True
    draft.pending.snapshot_bytes += len(data)
    draft.pending.commands.add("HSET", draft.keys.snapshots, snapshot.id, msgspec.json.encode(snapshot))
    draft.pending.commands.change_files(draft.keys, Changes(writes=[(_file(snapshot.id), 0, data)]))
    return snapshot


def delete(draft: Draft, snapshot_id: str) -> None:
    draft.existing_spec()
    if not draft.client.hexists(draft.keys.snapshots, snapshot_id):
        raise _unknown(draft.name, snapshot_id)
    draft.pending.commands.add("HDEL", draft.keys.snapshots, snapshot_id)
    draft.pending.commands.change_files(draft.keys, Changes(deletes=[_file(snapshot_id)]))


def listing(model: Model) -> list[Snapshot]:
    """Oldest first."""
    texts = cast(list[bytes], model.files.client.hvals(model.keys.snapshots))
    return sorted((msgspec.json.decode(text, type=Snapshot) for text in texts), key=lambda snapshot: snapshot.created)


def load(model: Model, snapshot_id: str) -> bytes:
    if not (data := model.files.whole(_file(snapshot_id))):
        raise _unknown(model.name, snapshot_id)
    return data


def _file(snapshot_id: str) -> str:
    return f"store/snapshots/{snapshot_id}"


def _unknown(model: str, snapshot_id: str) -> NotFoundError:
    return NotFoundError(f"Model {model!r} has no snapshot {snapshot_id[:80]!r}. List its snapshots to find the id.")

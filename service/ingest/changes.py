"""Every change to a model other than a request's events."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from bptt_engine.errors import BpttError, ConflictError, NotFoundError, TooLargeError
from bptt_engine.mutes import describe_mute, with_mute, without_mute
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import VOCABULARY_FILE
from bptt_engine.state.snapshot import check_restorable, settled_by, take_snapshot
from bptt_engine.state.vocabulary import Vocabulary
from workers.store import expiry, set_aside, snapshots
from workers.store.charges import MOST_VALUE_BYTES, check_affordable
from workers.store.draft import Draft
from workers.store.model import unknown_stream
from workers.store.progress import Ticket
from workers.store.roster import NO_SLOT
from workers.store.writer import Writer

Result = TypeVar("Result", covariant=True)


class Change(Protocol[Result]):
    def apply(self, draft: Draft) -> Result:
        """It is applied again, to a new draft, if another gateway got in first."""


def store_change(writer: Writer, model: str, change: Change[Result]) -> Result:
    draft = writer.open(model)
    while True:
        try:
            result = change.apply(draft)
        except BpttError:
            # A change that refuses half-way is dropped whole. One that changed nothing may have been misled.
            if draft.pending.commands.words or writer.store(draft):
                raise
        else:
            if writer.store(draft):
                return result
        draft = writer.reopen(draft)


@dataclass(frozen=True)
class CreateModel:
    spec: ModelSpec

    def apply(self, draft: Draft) -> bool:
        """False if the model exists, with that spec."""
        if draft.spec is None:
            check_affordable(self.spec)
            draft.define(self.spec)
            return True
        if self.spec in (draft.first_spec, draft.spec):
            return False
        first = draft.first_spec or draft.spec
        differing = [name for name in ModelSpec.model_fields if getattr(self.spec, name) != getattr(first, name)]
        raise ConflictError(
            f"Model {draft.name!r} was created with a spec that differs in {', '.join(differing)}. "
            "Use another name, delete the model first, or PATCH the fields that can change live."
        )


@dataclass(frozen=True)
class PatchSpec:
    fields: dict[str, Any]

    def apply(self, draft: Draft) -> None:
        before = draft.existing_spec()
        spec = before.patched(self.fields)
        reaches_further = spec.training.longest_pass > before.training.longest_pass
        if reaches_further or (spec.columns, spec.categorical) != (before.columns, before.categorical):
            check_affordable(spec)
        if not before.settled:
            draft.define(spec)
            return
        if spec.expire_after_seconds != before.expire_after_seconds:
            expiry.set_lifetime(draft, spec.expire_after_seconds)
        if spec != draft.spec:
            draft.log_patch(spec)


def _change_mutes(draft: Draft, spec: ModelSpec) -> Ticket:
    if spec.mutes != draft.existing_spec().mutes:
        if draft.is_settled:
            return draft.log_patch(spec, awaited=True)
        draft.define(spec)
    return Ticket(draft.keys.incarnation, [])


@dataclass(frozen=True)
class AddMute:
    fields: dict[str, Any]

    def apply(self, draft: Draft) -> tuple[dict[str, Any], Ticket]:
        spec, mute = with_mute(draft.existing_spec(), self.fields)
        return describe_mute(spec, mute), _change_mutes(draft, spec)


@dataclass(frozen=True)
class DeleteMute:
    id: str

    def apply(self, draft: Draft) -> Ticket:
        return _change_mutes(draft, without_mute(draft.existing_spec(), self.id))


@dataclass(frozen=True)
class DeleteStream:
    name: str

    def apply(self, draft: Draft) -> None:
        draft.existing_spec()
        slots = draft.roster.find([self.name])
        if slots[0] == NO_SLOT:
            raise unknown_stream(draft.name, self.name)
        draft.drop_streams(slots, [self.name])


@dataclass(frozen=True)
class DeleteStreams:
    """Those of the names that exist, and those that begin with the prefix."""

    names: list[str]
    prefix: str | None

    def apply(self, draft: Draft) -> int:
        model = draft.stored
        slots = draft.roster.find(self.names)
        if self.prefix:
            slots = np.append(slots, model.slots_with_prefix(self.prefix))
        if len(slots := np.unique(slots[slots != NO_SLOT])):
            draft.drop_streams(slots)
        return len(slots)


class ExpireStreams:
    def apply(self, draft: Draft) -> float:
        """Delete the streams that have been idle too long, and return when the next one can be due."""
        lifetime = draft.existing_spec().expire_after_seconds
        if lifetime is None:
            raise NotFoundError(f"The streams of model {draft.name!r} do not expire.")
        return expiry.drop_idle(draft, lifetime)


@dataclass(frozen=True)
class SaveSnapshot:
    max_snapshots: int

    def apply(self, draft: Draft) -> snapshots.Snapshot:
        data = take_snapshot(draft.existing_spec(), draft.stored.leading_shard())
        if snapshots.count(draft) >= self.max_snapshots:
            raise TooLargeError(
                f"Model {draft.name!r} already keeps {self.max_snapshots} snapshots (BPTT_MAX_SNAPSHOTS). "
                "Delete one first."
            )
        if len(data) > MOST_VALUE_BYTES:
            raise TooLargeError(
                f"This snapshot would have {len(data):,} bytes, and Redis keeps at most {MOST_VALUE_BYTES:,} in one "
                "value. Back up the data folder instead."
            )
        return snapshots.save(draft, data)


@dataclass(frozen=True)
class DeleteSnapshot:
    id: str

    def apply(self, draft: Draft) -> None:
        snapshots.delete(draft, self.id)


@dataclass(frozen=True)
class RestoreSnapshot:
    data: bytes
    spec: ModelSpec
    """The snapshot's own, for a model that has settled on none."""

    def apply(self, draft: Draft) -> Ticket:
        was_settled = draft.is_settled
        if draft.spec is None:
            draft.define(self.spec)
        elif not was_settled:
            draft.define(settled_by(self.spec, draft.spec, draft.first_spec or draft.spec))
        if (spec := draft.existing_spec()).shards > 1:
            draft.categories.merged(check_restorable(self.data, spec, draft.categories))
        elif was_settled:
            check_restorable(self.data, spec, Vocabulary(spec, draft.files.whole(VOCABULARY_FILE)))
        return draft.log_restore(self.data)


@dataclass(frozen=True)
class DeleteSetAside:
    entry: int

    def apply(self, draft: Draft) -> None:
        set_aside.delete(draft, self.entry)

"""The keys and channels that Python names. `lua/prelude.lua` spells these too, and those that only scripts use."""

from dataclasses import dataclass
from typing import Self

MODELS = "bptt:models"
"""Hash: name -> incarnation, a random id that a later model of the same name does not share."""
EXPIRING = "bptt:expiring"
"""Set: names of the models whose idle streams expire."""
FORMAT = "bptt:format"
"""The version of the stored format."""
LEASES = "bptt:leases"
"""Hash: shard -> its trainer and token."""
LOADS = "bptt:loads"
"""Hash: trainer -> its load."""
APPENDED = "bptt:appended"
"""Channel: "shard trainer", when a shard has news for its trainer (empty if it has none)."""
COMMITTED = "bptt:committed"
"""Channel: an incarnation with a log that has moved on."""


@dataclass(frozen=True)
class Keys:
    """The keys of one incarnation of a model. Each shard has its own log, files and lease, and shares the rest."""

    incarnation: str
    shard: int = 0

    @classmethod
    def of_shard(cls, shard_id: str) -> Self:
        incarnation, _, shard = shard_id.partition(".")
        return cls(incarnation, int(shard or 0))

    @property
    def shard_id(self) -> str:
        return f"{self.incarnation}.{self.shard}" if self.shard else self.incarnation

    def all_shards(self, shards: int) -> list["Keys"]:
        return [Keys(self.incarnation, shard) for shard in range(shards)]

    def _key(self, part: str) -> str:
        return f"bptt:{{{self.incarnation}}}:{part}"

    def _shard_key(self, part: str) -> str:
        return f"bptt:{{{self.shard_id}}}:{part}"

    @property
    def meta(self) -> str:
        """Hash: specs, versions and counters."""
        return self._key("meta")

    @property
    def shard_meta(self) -> str:
        """Hash: what a shard's next trainer must know. The first shard's is the model's `meta`."""
        return self._shard_key("meta")

    @property
    def streams(self) -> str:
        """Sorted set: stream names, each with its slot as the score."""
        return self._key("streams")

    @property
    def free_slots(self) -> str:
        """List: slots whose deletion the trainer has committed."""
        return self._key("free_slots")

    @property
    def log(self) -> str:
        """Stream: the heads of the shard's entries not yet consumed. Entries are numbered across shards."""
        return self._shard_key("log")

    @property
    def files(self) -> str:
        """Set: the names of the shard's files."""
        return self._shard_key("files")

    def file(self, name: str) -> str:
        return self._shard_key(f"file:{name}")

    @property
    def bodies(self) -> str:
        """Hash: entry number -> body. They lie apart so that a trainer can plan a backlog without loading it."""
        return self._key("bodies")

    @property
    def progress(self) -> str:
        """Hash: entry number -> each stream's position, for entries that are partly consumed."""
        return self._key("progress")

    @property
    def set_aside(self) -> str:
        """Hash: entry number -> the report on an entry that was set aside."""
        return self._key("set_aside")

    @property
    def kept_heads(self) -> str:
        """Hash: entry number -> the head of an entry that was set aside. Its body and progress stay in place."""
        return self._key("kept_heads")

    @property
    def receipts(self) -> str:
        """Hash: idempotency key -> the first answer."""
        return self._key("receipts")

    @property
    def snapshots(self) -> str:
        """Hash: snapshot id -> its description."""
        return self._key("snapshots")

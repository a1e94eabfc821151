"""The keys and channels that Python names. `lua/prelude.lua` spells these too, and those that only scripts use."""

from dataclasses import dataclass

MODELS = "bptt:models"
"""Hash: name -> incarnation, a random id that a later model of the same name does not share."""
EXPIRING = "bptt:expiring"
"""Set: names of the models whose idle streams expire."""
APPENDED = "bptt:appended"
"""Channel: "incarnation trainer", when a model has news for its trainer (empty if it has none)."""
COMMITTED = "bptt:committed"
"""Channel: an incarnation whose log has moved on."""


@dataclass(frozen=True)
class Keys:
    """The keys of one incarnation of a model."""

    incarnation: str

    def _key(self, part: str) -> str:
        return f"bptt:{{{self.incarnation}}}:{part}"

    @property
    def meta(self) -> str:
        """Hash: specs, versions and counters."""
        return self._key("meta")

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
        """Stream: the heads of the entries not yet consumed."""
        return self._key("log")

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

    @property
    def files(self) -> str:
        """Set: the names of the model's files."""
        return self._key("files")

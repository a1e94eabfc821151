"""Open what earlier releases stored. Nothing else knows their formats."""

from bptt_engine.migrations import format_1
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import FORMAT_FILE, FORMAT_VERSION, WEIGHTS_FILE
from bptt_engine.state.snapshot import Snapshot
from bptt_engine.state.storage import Storage


def upgrade_files(spec: ModelSpec, storage: Storage) -> dict[str, bytes]:
    """The files to replace so that a model has the present format; empty for those to delete."""
    version, has_weights = storage.read([(FORMAT_FILE, 0, None), (WEIGHTS_FILE, 0, 1)])
    if version:
        return {}
    upgraded = format_1.upgrade_files(spec, storage) if has_weights else {}
    return upgraded | {FORMAT_FILE: str(FORMAT_VERSION).encode()}


def upgrade_weights(snapshot: Snapshot) -> bytes:
    weights = bytes(snapshot.files[WEIGHTS_FILE])
    return format_1.upgrade_weights(weights) if snapshot.version == 1 else weights


def stored_files(snapshot: Snapshot) -> dict[str, bytes | bytearray]:
    """A snapshot's files as a storage would hold them. Format 1 is known by having no `FORMAT_FILE`."""
    return {**snapshot.files, **({} if snapshot.version == 1 else {FORMAT_FILE: str(snapshot.version).encode()})}

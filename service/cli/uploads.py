"""How far each upload has come, kept on the sender's disk so that the same command resumes it."""

import contextlib
import hashlib
import time
import uuid
from pathlib import Path

import msgspec
from platformdirs import user_state_path

from service.cli.terminal import CommandError

FORMAT = 1
KEEP_SECONDS = 90 * 86_400


class Upload(msgspec.Struct):
    part_rows: int
    """Fixed for the upload, so that a part whose answer was lost goes again as the same request."""
    key: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    rows_done: int = 0
    modified_ns: int | None = None
    """When the file was last written, which tells a finished file from a new one with the same rows."""
    format: int = FORMAT


class UploadRecord:
    """The upload of certain content to a certain place.

    It is filed under the service's id of its first stream, so it does not apply once that stream or its model
    is deleted, nor on another service. A new stream has no id until the first part is stored.
    """

    def __init__(self, *identity: str | int | None, stream_id: str | None) -> None:
        self._identity, self.stream_id = identity, stream_id
        self._folder = user_state_path("bptt") / "uploads"

    def load(self) -> Upload | None:
        for old in self._folder.glob("*.json"):
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > KEEP_SECONDS:
                    old.unlink()
        for path in [self._path(self.stream_id), self._path(None)] if self.stream_id else []:
            if path.exists():
                return msgspec.json.decode(path.read_bytes(), type=Upload)
        return None

    def save(self, upload: Upload, stream_id: str | None = None) -> None:
        self.stream_id = stream_id or self.stream_id
        draft = self._folder / f"draft-{upload.key}.json"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(upload))
            draft.replace(self._path(self.stream_id))
        except OSError as error:
            raise CommandError(
                f"Cannot note the upload's progress in {self._folder}: {error.strerror}. "
                "Set XDG_STATE_HOME to a folder that can be written."
            ) from None
        if self.stream_id:
            self._path(None).unlink(missing_ok=True)

    def forget(self) -> None:
        self._path(self.stream_id).unlink(missing_ok=True)

    def _path(self, stream_id: str | None) -> Path:
        digest = hashlib.sha256(msgspec.json.encode([*self._identity, stream_id])).hexdigest()
        return self._folder / f"{digest[:32]}.json"

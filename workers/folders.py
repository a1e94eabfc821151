"""The two folders of a running service: one for its data, and a short-lived one for sockets and logs."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from platformdirs import user_data_path

from workers.supervisor import StartError

RUN_PREFIX = "bptt-run-"
LONGEST_TEMP_ROOT = 18  # A socket's path holds 103 bytes on macOS, and Ray's own names take most of them.
OLD_REDIS_EXIT_SECONDS = 30


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def data_path(given: Path | None) -> Path:
    try:
        return (given or user_data_path("bptt")).expanduser().absolute()
    except RuntimeError:
        raise StartError("This user has no home folder to keep data in. Choose a --data-dir.") from None


@contextlib.contextmanager
def data_folder(path: Path) -> Iterator[tuple[Path, int]]:
    """Claim a data folder. Yields the folder for Redis's files, and a locked descriptor for Redis to inherit.

    Redis holds that lock for as long as it lives, so two never write the same files, whoever was killed.
    """
    files = path / "redis"
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.mkdir(mode=0o700, exist_ok=True)
            files.chmod(0o700)
            owner, writer = stack.enter_context(_opened(path)), stack.enter_context(_opened(files))
        except OSError as error:
            raise StartError(f"Cannot keep data in {path}: {error.strerror}. Choose another --data-dir.") from None
        if not _try_lock(owner):
            raise StartError(f"Another bptt is using {path}. Stop it, or choose another --data-dir.")
        deadline = time.monotonic() + OLD_REDIS_EXIT_SECONDS
        while not _try_lock(writer):
            if time.monotonic() > deadline:
                raise StartError(f"The Redis of an earlier run is still using {path}. Stop that process.")
            time.sleep(0.02)
        yield files, writer


def _temp_root() -> Path:
    for root in (os.environ.get("TMPDIR"), "/tmp"):
        if root and len(os.fsencode(Path(root).absolute())) <= LONGEST_TEMP_ROOT and os.access(root, os.W_OK):
            return Path(root).absolute()
    raise StartError(
        f"Sockets and logs need a writable folder: mount one at /tmp, or name one of at most {LONGEST_TEMP_ROOT} "
        "characters in TMPDIR."
    )


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    """A private folder with a short path. It is locked while in use, so that those of killed runs can be swept."""
    root = _temp_root()
    for other in root.glob(RUN_PREFIX + "*"):
        with contextlib.suppress(OSError), _opened(other) as descriptor:
            if os.fstat(descriptor).st_uid == os.getuid() and _try_lock(descriptor):
                shutil.rmtree(other)
    # It takes its final name only once locked, or a start beside this one could sweep it.
    fresh = Path(tempfile.mkdtemp(prefix=f".{RUN_PREFIX}", dir=root))
    with _opened(fresh) as descriptor:
        _try_lock(descriptor)
        folder = fresh.rename(root / fresh.name[1:])
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

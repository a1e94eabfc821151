"""What differs in a container: a memory limit, and a home that is missing or read-only."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

import psutil
from platformdirs import user_cache_path

# Inside a container, its own group is the root of the hierarchy. The first is cgroup v2's, the second v1's.
MEMORY_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for file in MEMORY_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit is spelled `max`.
            limits.append(int(file.read_text()))
    return min(limits)


def ensure_writable_cache() -> None:
    """If the user's cache cannot be written, have this process and its children use one among the temporary files.

    Otherwise each of them would compile the kernels anew at every start.
    """
    with contextlib.suppress(OSError, RuntimeError):
        if _can_write(user_cache_path()):
            return
    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir()) / f"bptt-cache-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        # Code is loaded from it, so one that another user has put in its place will not do.
        found = folder.lstat()
        is_private = found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
        os.environ["XDG_CACHE_HOME"] = str(folder) if is_private else tempfile.mkdtemp(prefix="bptt-cache-")


def _can_write(folder: Path) -> bool:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return folder.is_absolute() and existing.is_dir() and os.access(existing, os.W_OK)

"""What a locked-down container gives a process, without a container engine."""

import subprocess

import pytest

from tests.support.processes import require, run

NAMELESS_UID = 1_000_670_000  # As OpenShift assigns them.


def read_only(*writable):
    """A command's prefix: a uid with no name, home or capabilities, and only these folders to write to."""
    prefix = [require("bwrap", "bubblewrap"), "--ro-bind", "/", "/", "--dev", "/dev", "--cap-drop", "ALL"]
    prefix += ["--unshare-user", "--uid", str(NAMELESS_UID), "--gid", "0"]
    for variable in ("HOME", "USER", "LOGNAME"):
        prefix += ["--unsetenv", variable]
    for folder in writable:
        prefix += ["--bind", str(folder), str(folder)]
    try:
        run(*prefix, "true")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"needs user namespaces: {error.stderr.strip()}")
    return prefix

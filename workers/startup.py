"""What each of the service's processes does as it starts."""

import contextlib
import gc
import logging
import resource
from collections.abc import Iterator

OPEN_FILES = 65_536  # What Ray asks for.


def raise_open_file_limit() -> None:
    """A common limit is 1,024, and each connection takes one. Ray raises it too, but after its node has started."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS allows less than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def log_to_terminal() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("service", "workers", "__main__"):
        logging.getLogger(package).setLevel(logging.INFO)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """For heavy imports: the garbage collector skips them now, and never walks what they made."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

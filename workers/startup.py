"""What each of the service's processes does as it starts."""

import contextlib
import gc
import logging
from collections.abc import Iterator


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

"""Learning from event streams, with no network I/O."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bptt_engine.learner import Learner
    from bptt_engine.network.recurrent import Recurrent
    from bptt_engine.spec import ModelSpec

__all__ = ["Learner", "ModelSpec", "Recurrent"]

# Resolved on first use, so that a gateway can read tables and results without loading torch.
_HOMES = {"Learner": "learner", "ModelSpec": "spec", "Recurrent": "network.recurrent"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

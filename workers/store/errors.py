"""What the store can refuse, besides the engine's own errors."""

from redis import AuthenticationError, RedisError, ResponseError

from bptt_engine.errors import BpttError

__all__ = [
    "AuthenticationError",
    "BacklogFullError",
    "LeaseLostError",
    "MigratingError",
    "RedisError",
    "ResponseError",
    "StoreFormatError",
    "StoreFullError",
    "UnfitRedisError",
]


class BacklogFullError(BpttError):
    """A model's queue has no room until its trainer catches up."""


class StoreFullError(BpttError):
    """Redis is too near its memory limit to take more."""


class MigratingError(BpttError):
    """A model's results cannot be read until a trainer has brought its files up to date."""


class StoreFormatError(RedisError):
    """The data was written by a later version."""


class UnfitRedisError(RedisError):
    """The server is not one that the store can rely on; the message says what to change."""


class LeaseLostError(Exception):
    """The model was deleted, or has another trainer by now."""

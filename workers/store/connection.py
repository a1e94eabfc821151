"""Redis clients, the Lua scripts, and the batches of commands that scripts run."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import Any

import msgspec
import redis
import redis.asyncio
import redis.asyncio.retry
from redis.backoff import NoBackoff
from redis.exceptions import MasterDownError, NoScriptError, ReadOnlyError, ResponseError
from redis.retry import Retry

from bptt_engine.state.layout import FORMAT_VERSION
from bptt_engine.state.storage import Changes
from workers.store import fitness
from workers.store.errors import LeaseLostError, StoreFormatError
from workers.store.keys import Keys

Argument = str | bytes | memoryview | int | float
Command = tuple[Argument, ...]

# Lua's `unpack` fails at 8,000 items. The number is even, so that pairs stay together.
MOST_ARGUMENTS = 4000
LARGE_WRITE_BYTES = 16 * 1024
OPTIONS: dict[str, Any] = {"socket_timeout": 20, "socket_connect_timeout": 3, "max_connections": 1024, "protocol": 2}


class _Client(redis.Redis):
    """After a failover, all the connections in the pool lead to the old primary. One that fails takes them along."""

    def execute_command(self, *words: Any, **options: Any) -> Any:
        try:
            return super().execute_command(*words, **options)
        except (ReadOnlyError, MasterDownError):
            self.connection_pool.disconnect(inuse_connections=False)
        except (redis.ConnectionError, redis.TimeoutError):
            self.connection_pool.disconnect(inuse_connections=False)
            raise
        return super().execute_command(*words, **options)  # A replica has done nothing, so this repeats nothing.


def connect(url: str, **options: Any) -> redis.Redis:
    """A client that never repeats a command whose reply was lost, since a write may well have been stored."""
    try:
        return _Client.from_url(url, retry=Retry(NoBackoff(), 0), **OPTIONS, **options)
    except ValueError:
        # The parser's own message can quote part of the password.
        raise ValueError(
            "BPTT_REDIS_URL is not a redis://, rediss:// or unix:// URL. Percent-encode any signs in its password."
        ) from None


def connect_if_fit(url: str, *, accept_data_loss: bool) -> redis.Redis:
    """A client that raises `UnfitRedisError` rather than use an unfit server.

    Each new connection asks, since a restart or a failover can put another server behind the same address.
    """

    def ask(connection: redis.Connection, question: Sequence[Argument]) -> Any:
        connection.send_command(*question)
        try:
            return connection.read_response()
        except ResponseError as error:
            return error

    def greet(connection: redis.Connection) -> None:
        connection.on_connect()
        answers = [ask(connection, question) for question in fitness.QUESTIONS]
        fitness.judge(answers, accept_data_loss=accept_data_loss)

    return connect(url, redis_connect_func=greet)


def connect_async(url: str) -> redis.asyncio.Redis:
    return redis.asyncio.Redis.from_url(url, retry=redis.asyncio.retry.Retry(NoBackoff(), 0), **OPTIONS)


@cache
def _script(name: str) -> tuple[str, str]:
    folder = files(__package__) / "lua"
    flags, body = (folder / f"{name}.lua").read_text().split("\n", 1)
    source = f"{flags}\nlocal FORMAT = {FORMAT_VERSION}\n{(folder / 'prelude.lua').read_text()}\n{body}"
    return sha1(source.encode(), usedforsecurity=False).hexdigest(), source


def run_script(client: redis.Redis, name: str, *arguments: Argument) -> Any:
    digest, source = _script(name)
    try:
        try:
            return client.execute_command("EVALSHA", digest, 0, *arguments)
        except NoScriptError:
            return client.execute_command("EVAL", source, 0, *arguments)
    except ResponseError as error:
        code, _, detail = str(error).partition(" ")
        if code == "LEASE":
            raise LeaseLostError(detail) from None
        if code == "FORMAT":
            raise StoreFormatError(
                f"Redis holds data of store format {detail}, and this version of bptt reads format {FORMAT_VERSION}. "
                "Upgrade bptt."
            ) from None
        raise


def script_command(name: str, *arguments: Argument) -> Command:
    """With the script's source, for a transaction, which would go on past a script that Redis has forgotten."""
    return "EVAL", _script(name)[1], 0, *arguments


def try_transaction(client: redis.Redis, watched: Sequence[str], check: Command, commands: Sequence[Command]) -> bool:
    """Run all commands, unless `check` fails, a watched key changes after it, or Redis refuses one. Then run none.

    redis-py's pipelines will not do: they report a lost connection, after which all may have run, as a changed key.
    """
    connection, replies = client.connection_pool.get_connection(), None
    try:
        for batch in ([("WATCH", *watched), check, ("MULTI",)], commands):
            connection.send_packed_command(connection.pack_commands(batch))
            for _ in batch:
                connection.read_response()
        connection.send_command("EXEC")
        replies = connection.read_response()
    except ResponseError:
        return False
    finally:
        if replies is None:
            connection.disconnect()  # It may have unread replies, or an open transaction.
        client.connection_pool.release(connection)
    for reply in replies or ():
        if isinstance(reply, ResponseError):
            raise reply
    return replies is not None


class Commands:
    """Writes for a script to run once its checks have passed, as a flat list: each one's length, then its words."""

    def __init__(self) -> None:
        self.words: list[Argument] = []

    def add(self, *words: Argument) -> None:
        self.words += (len(words), *words)

    def add_each(self, start: Sequence[Argument], items: Sequence[Argument]) -> None:
        """Add a command that takes any number of items; nothing if there are none."""
        for first in range(0, len(items), MOST_ARGUMENTS):
            self.add(*start, *items[first : first + MOST_ARGUMENTS])

    def reserve(self, keys: Keys, more_bytes: int) -> None:
        """Hold room in Redis for a model, or with a negative number give it back."""
        if more_bytes:
            self.add("RESERVE", keys.incarnation, more_bytes)

    def change_files(self, keys: Keys, changes: Changes) -> None:
        """Small writes travel joined, since each argument has its price, and large ones apart, to go uncopied."""
        names, offsets, blobs = zip(*changes.writes, strict=True) if changes.writes else ((), (), ())
        sizes = list(map(len, blobs))
        plan = (keys.shard_id, changes.deletes, names, list(map(int, offsets)), sizes, LARGE_WRITE_BYTES)
        small = b"".join([blob for blob in blobs if len(blob) < LARGE_WRITE_BYTES])
        large = [memoryview(blob) for blob in blobs if len(blob) >= LARGE_WRITE_BYTES]
        self.add("FILES", msgspec.msgpack.encode(plan), small, *large)

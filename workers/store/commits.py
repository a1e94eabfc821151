"""Store a trainer's results, all or none, and only while it holds its lease.

One script can do that. But Lua hashes every byte of a script's arguments, which for large files takes longer than the
rest of the commit. So those are written by plain commands, in a transaction with the script, whenever that succeeds.
"""

import redis

from bptt_engine.state.storage import Changes, Write
from workers.store.connection import LARGE_WRITE_BYTES, Command, Commands, run_script, script_command, try_transaction
from workers.store.keys import FORMAT, LEASES, Keys
from workers.store.leases import Lease

TRANSACTION_BYTES = 512 * 1024
"""From so many in large writes, a transaction makes up for its further round trips."""
_CHECKED = ""


def commit(client: redis.Redis, lease: Lease, changes: Changes, commands: Commands) -> None:
    """A transaction fails if any lease changes hands meanwhile, or if Redis is full. The script minds neither."""
    rest, large = _without_large_writes(changes)
    if sum(len(data) for _, _, data in large) >= TRANSACTION_BYTES and _transact(client, lease, rest, large, commands):
        return
    files = Commands()
    files.change_files(Keys.of_shard(lease.shard_id), changes)
    run_script(client, "commit", lease.shard_id, lease.token, *files.words, *commands.words)


def _without_large_writes(changes: Changes) -> tuple[Changes, list[Write]]:
    """The large writes will come last, so they are taken only from files whose writes ascend and cannot overlap."""
    ends: dict[str, int] = {}
    unordered = set()
    for name, offset, data in changes.writes:
        if offset < ends.get(name, 0):
            unordered.add(name)
        ends[name] = offset + len(data)
    rest, large = Changes(changes.deletes), list[Write]()
    for write in changes.writes:
        name, _, data = write
        (large if len(data) >= LARGE_WRITE_BYTES and name not in unordered else rest.writes).append(write)
    return rest, large


def _transact(client: redis.Redis, lease: Lease, rest: Changes, large: list[Write], commands: Commands) -> bool:
    keys, files = Keys.of_shard(lease.shard_id), Commands()
    files.change_files(keys, rest)
    files.add_each(["SADD", keys.files], [name for name, _, _ in large])
    writes: list[Command] = [("SETRANGE", keys.file(name), int(offset), data) for name, offset, data in large]
    script = script_command("commit", lease.shard_id, _CHECKED, *files.words, *commands.words)
    check = script_command("confirm", lease.shard_id, lease.token)
    return try_transaction(client, [LEASES, FORMAT], check, [script, *writes])

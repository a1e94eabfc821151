"""Whether a Redis can hold the store: its version, role and permissions, and whether it keeps what it acknowledges."""

from collections.abc import Sequence
from typing import Any

import msgspec
from redis.exceptions import NoPermissionError, ResponseError

from workers.redis_requirements import ACL_RULES, DURABLE, OLDEST_MAJOR_VERSION
from workers.store.errors import UnfitRedisError
from workers.store.keys import APPENDED, COMMITTED, MODELS, Keys

# Every command that the store runs on a key, by the number of arguments that follow the key. The numbers must be
# right: Redis 7.0 can crash when it is asked about a command with too few.
_KEY_COMMANDS = {
    0: "DEL EXISTS GET HGETALL HKEYS HLEN HRANDFIELD HVALS SCARD SMEMBERS SPOP SRANDMEMBER UNLINK XLEN ZCARD",
    1: "EXPIRE HDEL HEXISTS HGET HMGET INCRBY PEXPIRE RPUSH SADD SET SISMEMBER SREM XDEL ZMSCORE ZREM ZSCORE",
    2: "GETRANGE HINCRBY HINCRBYFLOAT HSET LRANGE LTRIM SETRANGE XRANGE ZADD ZCOUNT ZRANGE ZRANGEBYSCORE "
    "ZREMRANGEBYRANK ZREMRANGEBYSCORE",
    3: "XADD",
}
COMMANDS = [
    *([name, Keys("any").meta, *"0" * count] for count, names in _KEY_COMMANDS.items() for name in names.split()),
    *(["PUBLISH", channel, ""] for channel in (APPENDED, COMMITTED)),
    *(["SUBSCRIBE", channel] for channel in (APPENDED, COMMITTED)),
    ["HSET", MODELS, "0", "0"],
    ["EVALSHA", "0", "0"],
    ["PING"],
    ["TIME"],
]
_LIST_DENIED = """#!lua flags=no-writes,allow-stale
local denied = {}
for _, command in ipairs(cjson.decode(ARGV[1])) do
  if not redis.acl_check_cmd(unpack(command)) then denied[#denied + 1] = command[1] end
end
return denied"""

# The script is first because it fails while Redis loads its data, when INFO would report no journal.
QUESTIONS: list[tuple[Any, ...]] = [
    ("EVAL", _LIST_DENIED, 0, msgspec.json.encode(COMMANDS)),
    ("INFO",),
    ("CONFIG", "GET", *DURABLE),
]


def judge(answers: Sequence[Any], *, accept_data_loss: bool) -> None:
    """Raise unless the server is fit. `answers` are its raw replies or errors, one for each of `QUESTIONS`."""
    denied, report, config = answers
    if isinstance(report, ResponseError):
        raise _unpermitted(["INFO"]) if isinstance(report, NoPermissionError) else report
    info = dict(line.split(":", 1) for line in report.decode(errors="replace").splitlines() if ":" in line)
    _check_kind(info)
    if isinstance(denied, ResponseError):
        raise _unpermitted(["EVAL"]) if isinstance(denied, NoPermissionError) else denied
    if denied:
        raise _unpermitted(sorted({name.decode() for name in denied}))
    if not accept_data_loss and (remedy := _remedy_for_loss(info, config)):
        raise UnfitRedisError(
            f"This Redis could lose events that were acknowledged. To accept that, set BPTT_ACCEPT_DATA_LOSS=true. "
            f"To prevent it, {remedy}."
        )


def _check_kind(info: dict[str, str]) -> None:
    version = info.get("redis_version", "0")
    if int(version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
        raise UnfitRedisError(f"This Redis is version {version}. Use Redis {OLDEST_MAJOR_VERSION} or later, or Valkey.")
    if info.get("cluster_enabled") == "1":
        raise UnfitRedisError("Redis Cluster is not supported. Use a server with `cluster-enabled no`.")
    if info.get("role") != "master":
        raise UnfitRedisError("This Redis is not a primary. Give BPTT_REDIS_URL an address that follows the primary.")


def _unpermitted(commands: list[str]) -> UnfitRedisError:
    listed = ", ".join(commands[:5]) + (" and more" if len(commands) > 5 else "")
    return UnfitRedisError(f"This Redis user may not run {listed} as bptt does. Give it the ACL rules `{ACL_RULES}`.")


def _remedy_for_loss(info: dict[str, str], config: Any) -> str:
    """Hosted servers often hide CONFIG. INFO tells of the journal and of eviction, but not of fsync."""
    found = {
        "appendonly": "yes" if info.get("aof_enabled") == "1" else "no",
        "maxmemory-policy": info.get("maxmemory_policy"),
    }
    if not isinstance(config, ResponseError):
        found |= {name.decode(): value.decode() for name, value in zip(config[::2], config[1::2], strict=True)}
    remedies = []
    if wrong := [f"`{name} {value}`" for name, value in DURABLE.items() if found.get(name, value) != value]:
        remedies.append(f"set {' and '.join(wrong)}")
    if "appendfsync" not in found:
        remedies.append("allow CONFIG GET, so that `appendfsync always` can be confirmed")
    return ", and ".join(remedies)

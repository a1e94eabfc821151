"""A Redis that the operator brings: which ones are refused, and what a failover does."""

import re
from pathlib import Path

import pytest
import redis

from tests.service.harness import ok, refused, serving
from tests.support.processes import free_port, wait_until
from tests.support.redis_servers import Endpoint, running_redis
from tests.support.service import bptt
from tests.workers.harness import Store, training
from workers.redis_requirements import ACL_RULES, DURABLE
from workers.store import connect, connect_if_fit, fitness
from workers.store.errors import UnfitRedisError
from workers.store.keys import MODELS, Keys

ROOT = Path(__file__).parents[2]
PASSWORD = "a-secret-for-this-test"


@pytest.fixture
def server():
    with running_redis() as server:
        yield server


def user(server, rules=""):
    """The URL of a user with the documented rules, and then these."""
    server.execute_command("ACL", "SETUSER", "u", "reset", "on", f">{PASSWORD}", *f"{ACL_RULES} {rules}".split())
    return server.url.replace("//", f"//u:{PASSWORD}@")


def complaint(url, accept_data_loss=False):
    try:
        with connect_if_fit(url, accept_data_loss=accept_data_loss) as client:
            client.ping()
    except UnfitRedisError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("appendonly", "no"),
        ("appendfsync", "everysec"),
        ("no-appendfsync-on-rewrite", "yes"),
        ("maxmemory-policy", "volatile-lru"),
    ],
)
def test_a_setting_that_can_lose_events_is_named_unless_that_is_accepted(server, name, value):
    assert not complaint(server.url)
    server.config_set(name, value)
    assert complaint(server.url).endswith(f"To prevent it, set `{name} {DURABLE[name]}`.")
    assert not complaint(server.url, accept_data_loss=True)


def test_a_server_that_hides_its_settings_is_not_trusted(server):
    url = user(server, "-config|get")
    assert "allow CONFIG GET" in complaint(url) and "appendonly" not in complaint(url)
    server.config_set("appendonly", "no")
    assert "`appendonly yes`" in complaint(url)
    assert not complaint(url, accept_data_loss=True)


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ("resetchannels", "PUBLISH, SUBSCRIBE"),
        ("-info", "INFO"),
        ("-@scripting", "EVAL"),
        ("-evalsha", "EVALSHA"),
        ("-@stream", "XADD"),
        ("resetkeys ~other:*", "DEL"),
        ("resetkeys %R~bptt:*", "DEL"),
    ],
)
def test_a_missing_permission_is_named_whatever_is_accepted(server, rules, named):
    said = complaint(user(server, rules), accept_data_loss=True)
    assert named in said and ACL_RULES in said


def test_replicas_clusters_and_old_versions_are_refused(server):
    server.replicaof("127.0.0.1", free_port())
    assert "not a primary" in complaint(server.url, accept_data_loss=True)
    with running_redis(cluster_enabled="yes", cluster_port=free_port()) as node:
        assert "Cluster" in complaint(node.url, accept_data_loss=True)
    answers = [redis.ResponseError("Error compiling script"), b"# Server\r\nredis_version:6.2.14\r\n", []]
    with pytest.raises(UnfitRedisError, match=r"6\.2\.14\. Use Redis 7"):
        fitness.judge(answers, accept_data_loss=True)


def test_every_command_in_the_stores_source_is_checked_with_enough_arguments(server):
    known = server.command()
    used = set()
    for source in (ROOT / "workers/store").rglob("*"):
        if source.suffix in (".py", ".lua"):
            text = source.read_text()
            used.update(re.findall(r"""(?:call\('|\.add\(\s*"|\.add_each\(\s*\[")([A-Z]+)""", text))
            used.update(re.findall(r"(?:client|pipeline)\.(?!pubsub)(\w+)\(", text))
    asked = {question[0] for question in (*fitness.COMMANDS, *fitness.QUESTIONS)}
    assert len(used) > 30 and {name.upper() for name in used if name.lower() in known} <= asked
    for command in fitness.COMMANDS:
        assert len(command) >= abs(known[command[0].lower()]["arity"])


@pytest.mark.parametrize("command", ["gateway", "workers", "serve"])
def test_no_role_starts_on_a_forgetful_redis(server, command):
    server.config_set("appendonly", "no")
    result = bptt(command, env={"BPTT_REDIS_URL": user(server), "BPTT_PORT": free_port()})
    assert result.returncode == 1 and PASSWORD not in result.stderr
    assert re.fullmatch(r"bptt: .*BPTT_ACCEPT_DATA_LOSS=true.*`appendonly yes`\.\n", result.stderr)


def test_a_wrong_password_stops_the_start(server):
    result = bptt("workers", env={"BPTT_REDIS_URL": user(server).replace(PASSWORD, f"{PASSWORD}x")})
    assert result.returncode == 1 and "password" in result.stderr and PASSWORD not in result.stderr


def test_the_documented_rules_suffice_and_channels_taken_away_later_lose_nothing(server):
    assert f"`{ACL_RULES}`" in (ROOT / "docs/operations.md").read_text()
    url = user(server)
    with serving(url, accept_data_loss=False, idempotency_seconds=100_000) as http:
        with training(url):
            http.learn("m", "s", {"y": [1.5, 2.5]}, headers={"idempotency-key": "k"})
            http.get("/metrics").raise_for_status()
        assert server.execute_command("ACL", "LOG") == []
        # 1e8 milliseconds, which Lua can spell in a way that PEXPIRE refuses.
        assert 99_000 < server.ttl(Keys(server.hget(MODELS, "m").decode()).receipts) <= 100_000

    store = Store(url)
    user(server, "resetchannels")
    store.send("other", {"s": [1.0, 2.0]})
    with training(server.url):
        store.drain()
    assert store.recorded("other", "s") == [1.0, 2.0]


def test_a_gateway_stores_nothing_on_an_unfit_server_that_takes_a_fit_ones_place(server):
    with (
        running_redis(appendonly="no") as forgetful,
        Endpoint(server.port) as endpoint,
        serving(endpoint.url, accept_data_loss=False) as http,
    ):
        ok(http.send_events("m", "s", {"y": 1}))
        endpoint.target_port = forgetful.port
        server.replicaof("127.0.0.1", forgetful.port)
        refused(http.send_events("m", "s", {"y": 2}), 503, "`appendonly yes`")
        refused(http.get("/readyz"), 503, "`appendonly yes`")
        assert forgetful.dbsize() == 0
        forgetful.config_set("appendonly", "yes")
        ok(http.send_events("m", "s", {"y": 2}))


@pytest.mark.parametrize("lost", [[], [3.0, 4.0]], ids=["in step", "behind"])
def test_a_failover_is_followed_and_training_goes_on_from_what_the_replica_has(lost):
    with (
        running_redis(repl_diskless_sync_delay=0) as primary,
        running_redis() as replica,
        Endpoint(primary.port) as endpoint,
        serving(endpoint.url, accept_data_loss=False) as http,
        training(endpoint.url),
    ):
        replica.replicaof("127.0.0.1", primary.port)
        http.learn("m", "s", {"y": [1.0, 2.0]})
        primary.set("marker", 1)
        wait_until(lambda: replica.get("marker"))
        replica.replicaof("NO", "ONE")
        if lost:
            http.learn("m", "s", {"y": lost})

        endpoint.target_port = replica.port
        primary.replicaof("127.0.0.1", replica.port)
        assert http.learn("m", "s", {"y": [5.0, 6.0, 7.0]})["next_offset"] == 5
        assert Store(replica.url).recorded("m", "s") == [1.0, 2.0, 5.0, 6.0, 7.0]
        assert http.read("m")["events_processed"] == 5


def test_one_silent_connection_spares_the_others_their_wait(server):
    with running_redis() as heir, Endpoint(server.port) as endpoint:
        client = connect(f"{endpoint.url}?socket_timeout=0.5")
        pool = client.connection_pool
        for connection in [pool.get_connection() for _ in range(3)]:
            pool.release(connection)
        server.client_pause(60_000)
        endpoint.target_port = heir.port
        with pytest.raises(redis.TimeoutError):
            client.get("key")
        held = pool.get_connection()
        assert client.get("key") is None
        pool.release(held)

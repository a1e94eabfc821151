"""What a crash leaves in Redis's files."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.monitoring.prometheus import ROOT
from tests.support.processes import free_port, require
from tests.support.redis_servers import started
from tests.support.service import bptt
from workers.embedded_redis import redis_part, socket_url
from workers.journal import tidy_after_crash, trim_torn_command, trim_zero_tail

JOURNAL = "appendonlydir/appendonly.aof.1.incr.aof"
DAMAGED = b"*1\r\n$4\r\nPING\r\ngarbage\r\n*1\r\n$4\r\nPI"


def encode(*words):
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)


def transaction(counter):
    return encode(b"MULTI") + encode(b"INCR", counter) + encode(b"SET", b"file", b"contents") + encode(b"EXEC")


def write_journal(folder, journal):
    (folder / "appendonlydir").mkdir(parents=True)
    (folder / "appendonlydir/appendonly.aof.manifest").write_text("file appendonly.aof.1.incr.aof seq 1 type i\n")
    (folder / JOURNAL).write_bytes(journal)


def embedded(folder):
    part = redis_part(folder, 0, folder, 2**30)
    part.prepare()
    return part.command


def as_in_compose(folder):
    options = ["--appendonly", "yes", "--appendfsync", "always", "--port", "0", "--unixsocket", "redis.sock"]
    return ["sh", ROOT / "deploy/start_redis.sh", folder, *options]


@pytest.fixture
def folder():
    require("redis-server")
    with tempfile.TemporaryDirectory(prefix="bptt-test-") as name:  # Not tmp_path, which is too long for a socket.
        yield Path(name)


@pytest.mark.parametrize("command", [embedded, as_in_compose])
@pytest.mark.parametrize("lost_bytes", [1, 9, 14, 20, 45])
def test_no_part_of_a_torn_transaction_comes_back_at_a_later_start(folder, command, lost_bytes):
    write_journal(folder, transaction(b"before") + transaction(b"torn")[:-lost_bytes])
    (folder / "temp-rewriteaof-bg-17.aof").write_bytes(transaction(b"before"))
    with started(command(folder), socket_url(folder), folder) as client:
        client.pipeline().incr("after").set("file", "newer").execute()
    with started(command(folder), socket_url(folder), folder) as client:
        assert client.mget("before", "torn", "after", "file") == [b"1", None, b"1", b"newer"]
    assert not list(folder.glob("temp-*"))


@pytest.mark.parametrize("command", [embedded, as_in_compose])
def test_other_damage_stops_the_start_and_is_left_alone(folder, command):
    write_journal(folder, DAMAGED)
    assert subprocess.run(command(folder), cwd=folder, timeout=60).returncode != 0
    assert (folder / JOURNAL).read_bytes() == DAMAGED


def test_a_journal_damaged_in_the_middle_stops_the_service_and_names_the_remedy(tmp_path):
    require("redis-server")
    damaged = b"*1\r\n$4\r\nPING\r\ngarbage\r\n*1\r\n$4\r\nPING\r\n"
    write_journal(tmp_path / "redis", damaged)
    result = bptt("serve", "--port", free_port(), "--data-dir", tmp_path)
    assert result.returncode == 1
    assert "redis-check-aof" in result.stderr.splitlines()[-1]
    assert (tmp_path / "redis" / JOURNAL).read_bytes() == damaged


def test_the_manifest_says_which_journal_is_in_use(tmp_path):
    write_journal(tmp_path, encode(b"PING") + b"*1\r\n$" + bytes(100))
    (tmp_path / "appendonlydir/appendonly.aof.2.incr.aof").touch()
    tidy_after_crash(tmp_path)
    assert (tmp_path / JOURNAL).read_bytes() == encode(b"PING")


WORDS = st.binary(max_size=12) | st.sampled_from([b"\r\n", encode(b"MULTI"), encode(b"SET", b"a", b"b")])


@given(commands=st.lists(st.lists(WORDS, min_size=1, max_size=11), min_size=1, max_size=4), data=st.data())
def test_only_a_torn_last_command_is_cut_from_a_journal(tmp_path_factory, commands, data):
    *earlier, last = (encode(*words) for words in commands)
    journal, whole = tmp_path_factory.getbasetemp() / "journal", b"".join(earlier)
    journal.write_bytes(whole + last[: data.draw(st.integers(0, len(last) - 1))])
    trim_torn_command(journal)
    assert journal.read_bytes() == whole


@given(written=st.binary(max_size=40), zeros=st.integers(0, 40), block_bytes=st.integers(1, 16))
def test_only_trailing_zeros_are_cut_from_a_journal(tmp_path_factory, written, zeros, block_bytes):
    journal = tmp_path_factory.getbasetemp() / "journal"
    journal.write_bytes(written + bytes(zeros))
    trim_zero_tail(journal, block_bytes)
    assert journal.read_bytes() == written.rstrip(b"\0")

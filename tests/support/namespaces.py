"""Test hosts in network namespaces. None has a default route, so nothing sent in them can leave."""

import contextlib
import ctypes
import re
import subprocess
import sys
import tempfile
import uuid
from ipaddress import ip_address

import pytest

from tests.support.processes import require, run

# Root over nothing but namespaces of its own, with a loopback and a /run, where `ip netns` keeps its names.
OWN_ROOT_SETUP = 'mount -t tmpfs run /run && ip link set lo up && exec "$@"'


def rerun_as_own_root(test):
    """Run a test that needs root in a user namespace, which any user may make on most systems."""
    require("ip", "iproute2")
    unshare = require("unshare", "util-linux")
    own_root = [unshare, "--map-root-user", "--net", "--mount", "sh", "-c", OWN_ROOT_SETUP, "sh"]
    try:
        run(*own_root, "true")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"needs root, or user namespaces: {error.stderr.strip()}")
    with tempfile.TemporaryDirectory() as folder:
        command = [*own_root, sys.executable, "-m", "pytest", "-rs", f"--basetemp={folder}", test.nodeid]
        done = subprocess.run(command, cwd=test.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if skipped := re.search(r"^SKIPPED .*", done.stdout, re.MULTILINE):
        pytest.skip(skipped[0])


class Host:
    def __init__(self, name):
        self.name, self.address = name, None
        self.prefix = ("ip", "netns", "exec", name)

    def ip(self, *arguments):
        run("ip", "-n", self.name, *arguments)

    @contextlib.contextmanager
    def cut_off(self):
        """Drop every packet to and from the other hosts, silently, as a failed switch would."""
        rules = """table inet cut {
            chain arriving { type filter hook input priority 0; iifname "eth0" drop; }
            chain leaving { type filter hook postrouting priority 0; oifname "eth0" drop; }
        }"""
        subprocess.run([*self.prefix, require("nft", "nftables"), "-f", "-"], input=rules, text=True, check=True)
        try:
            yield
        finally:
            run(*self.prefix, "nft", "delete", "table", "inet", "cut")

    @contextlib.contextmanager
    def entered(self):
        """Sockets that this thread opens meanwhile belong to this host."""

        def join(namespace):
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as away:  # noqa: PTH123
            join(away)
            try:
                yield
            finally:
                join(home)


@contextlib.contextmanager
def network(count):
    """Hosts on one bridge, which lies in the first of them. Mark the test `as_root`."""
    require("ip", "iproute2")
    hosts = [Host(f"bptt-{uuid.uuid4().hex[:8]}") for _ in range(count)]
    with contextlib.ExitStack() as stack:
        for number, host in enumerate(hosts, start=1):
            try:
                run("ip", "netns", "add", host.name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"needs network namespaces: {error.stderr.strip()}")
            stack.callback(run, "ip", "netns", "delete", host.name)
            if number == 1:
                host.ip("link", "add", "eth0", "type", "bridge")
            else:
                host.ip("link", "add", "eth0", "type", "veth", "peer", "name", f"to{number}", "netns", hosts[0].name)
                hosts[0].ip("link", "set", f"to{number}", "master", "eth0", "up")
            host.address = f"192.0.2.{number}"
            host.ip("address", "add", f"{host.address}/24", "dev", "eth0")
            host.ip("link", "set", "eth0", "up")
            host.ip("link", "set", "lo", "up")
        yield hosts


class Trace:
    """Every address that a command and its descendants bind, connect or send to. Use it inside a namespace."""

    def __init__(self, file):
        calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
        self._file = file
        self.prefix = (require("strace"), "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", str(file))

    def addresses(self):
        text = self._file.read_text()
        found = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', text)
        assert found, "nothing was traced"
        assert "htons(53)" not in text, "a name was looked up"
        return set(map(ip_address, found))

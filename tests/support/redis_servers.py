"""Redis servers that a test sets up in its own way, and an address that can be moved between them."""

import contextlib
import select
import socket
import socketserver
import subprocess
import tempfile
import threading

import redis

from tests.support.processes import free_port, require, wait_until
from workers.redis_requirements import DURABLE


@contextlib.contextmanager
def started(command, url, cwd=None):
    """Yields a client once the server answers at `url`. The server ends as in a crash."""
    with (
        subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL) as server,
        redis.Redis.from_url(url, protocol=2) as client,
    ):
        try:
            wait_until(client.ping, ignoring=redis.ConnectionError, pause=0.01)
            yield client
        finally:
            server.kill()


@contextlib.contextmanager
def running_redis(**options):
    """A durable server on loopback but for `options`, with `_` for `-`. Yields a client that has `.url` and `.port`."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        config = DURABLE | {"bind": "127.0.0.1", "port": port, "save": "", "dir": folder}
        config |= {name.replace("_", "-"): value for name, value in options.items()}
        flags = [word for name, value in config.items() for word in (f"--{name}", str(value))]
        url = f"redis://127.0.0.1:{port}"
        with started([require("redis-server"), *flags], url) as client:
            client.url, client.port = url, port
            yield client


class Endpoint(socketserver.ThreadingTCPServer):
    """Leads new connections to `target_port` and leaves the others as they are, as a name in DNS does."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.target_port, self.url = target_port, f"redis://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    def finish_request(self, client, _):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(2**20)):
                        return
                    (server if source is client else client).sendall(data)

"""Things that go wrong with a running `bptt serve`. Each takes the service and a random generator."""

import contextlib
import select
import signal
import socket
import socketserver
import threading
import time

import redis

from bptt_client import Client
from tests.support.processes import wait_until
from tests.support.series import wave
from tests.support.service import is_running
from workers.store import connect
from workers.store.keys import MODELS, Keys

LEASE_SECONDS = 2


def _kill(role):
    def fault(service, rng):
        victim = rng.choice(wait_until(lambda: service.find(role)))
        # A trainer outlives its Ray by a moment, and must not be taken for the one that comes back.
        doomed = service.find("trainer") if role in ("pool", "raylet", "gcs") else [victim]
        victim.kill()
        wait_until(lambda: not any(map(is_running, doomed)))

    return fault


def kill_merger(service, rng):
    wait_until(lambda: service.find("merger"))[0].kill()


def kill_supervisor(service, rng):
    service.process.kill()
    service.start()


def kill_everything(service, rng):
    service.kill()
    service.start()


@contextlib.contextmanager
def _frozen(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def freeze_trainer(service, rng):
    with _frozen([rng.choice(service.find("trainer"))]):
        time.sleep(LEASE_SECONDS + rng.uniform(0.5, 1))


def _lose_reply(marker):
    """Stand in for Redis's socket until a request that holds `marker` has been carried out, and then hang up."""

    def fault(service, rng):
        public, hidden = service.run_folder / "redis.sock", service.run_folder / "hidden.sock"
        lost = threading.Event()

        class Relay(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
                    server.connect(str(hidden))
                    doomed = False
                    while not lost.is_set():
                        for source in select.select([self.request, server], [], [], 0.05)[0]:
                            if not (data := source.recv(2**20)):
                                return
                            if source is server and doomed and not data.startswith(b"-"):
                                lost.set()
                                return
                            doomed = source is self.request and (doomed or marker in data)
                            (server if source is self.request else self.request).sendall(data)

        public.rename(hidden)
        with socketserver.ThreadingUnixStreamServer(str(public), Relay) as relay:
            threading.Thread(target=relay.serve_forever, args=(0.02,)).start()
            try:
                with connect(f"unix://{hidden}") as store:
                    store.client_kill_filter(_type="normal")
                assert lost.wait(60), f"no request held {marker}"
            finally:
                lost.set()
                hidden.rename(public)
                relay.shutdown()

    return fault


def fill_redis(service, rng):
    with connect(service.redis_url) as store:
        limit = store.config_get("maxmemory")["maxmemory"]
        store.config_set("maxmemory", 1)
        try:
            refusal = service.http.post("/v1/models/refused/streams/s/events", json={"y": [1.0]})
            assert refusal.status_code in (429, 503) and "retry-after" in refusal.headers
            # A full store must still drain.
            wait_until(lambda: not any(model["backlog"] for model in Client(service.url).models()))
        finally:
            store.config_set("maxmemory", limit)
    assert service.http.get("/v1/models/refused").status_code == 404


def recreate_model(service, rng):
    with Client(service.url) as client:
        client.send("doomed", "s", {"y": [1000 * value for value in wave(3000)]})
        time.sleep(rng.uniform(0, 0.3))
        client.delete("doomed")
        client.send("doomed", "s", {"y": wave(10)}, wait=True)
        assert client.status("doomed")["events_processed"] == 10
        assert max(client.forecast("doomed", "s")["columns"]["y"]["median"]) < 20
        client.delete("doomed")


def poison_entry(service, rng):
    with Client(service.url) as client, connect(service.redis_url) as store:
        with _frozen(service.find("trainer")):
            client.send("poisoned", "s", {"y": wave(50)})
            bodies = Keys(store.hget(MODELS, "poisoned").decode()).bodies
            store.hset(bodies, store.hkeys(bodies)[0], b"not events")
        client.send("poisoned", "other", {"y": wave(20)}, wait=True)
        status = wait_until(lambda: (status := client.status("poisoned"))["set_aside"] and status)
        assert [entry["events"] for entry in status["set_aside"]] == [50] and status["events_processed"] == 20
        client.delete("poisoned")


def rewrite_journal_and_kill_redis(service, rng):
    with connect(service.redis_url) as store, contextlib.suppress(redis.ResponseError):
        store.bgrewriteaof()
    time.sleep(rng.uniform(0, 0.2))
    _kill("redis")(service, rng)


FAULTS = {
    **{f"kill_{role}": _kill(role) for role in ("trainer", "gateway", "redis", "pool", "raylet", "gcs")},
    "lose_commit_reply": _lose_reply(b"commit_seconds"),
    "lose_append_reply": _lose_reply(b"XADD"),
    **{
        fault.__name__: fault
        for fault in (
            kill_merger,
            kill_supervisor,
            kill_everything,
            freeze_trainer,
            fill_redis,
            recreate_model,
            poison_entry,
            rewrite_journal_and_kill_redis,
        )
    },
}

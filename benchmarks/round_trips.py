"""Single-event requests against an empty FastAPI route, and a waiting request beside a backfill against an idle one."""

import asyncio
import subprocess
import sys
import tempfile
import time
from statistics import median

import httpx
import numpy as np
import psutil
from fastapi import FastAPI

from tests.support.processes import free_port, wait_until
from tests.support.service import Service

CLIENTS, REQUESTS, ROUNDS, TRIPS = 64, 150, 3, 150
PATH = "/v1/models/singles/streams/{stream}/events"

empty = FastAPI(telemetry={"auto_configure": False})


@empty.post(PATH)
async def nothing():
    return {}


async def client(port, index):
    """A bare socket, since an HTTP library would cost more than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    start = f"POST {PATH.format(stream=index)} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    for number in range(REQUESTS):
        body = f'{{"y": {number % 24}.5}}'
        writer.write(f"{start}content-length: {len(body)}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 20"), head
        await reader.readexactly(int(head.split(b"content-length: ")[1].split(b"\r")[0]))
    writer.close()


def rates(port, server):
    """Requests a second, and a second of the server's own CPU time."""

    async def everyone():
        await asyncio.gather(*(client(port, index) for index in range(CLIENTS)))

    began = np.array([time.perf_counter(), sum(server.cpu_times()[:2])])
    asyncio.run(everyone())
    return CLIENTS * REQUESTS / (np.array([time.perf_counter(), sum(server.cpu_times()[:2])]) - began)


def single_events(service):
    port = free_port()
    options = ["--port", str(port), "--no-access-log", "--log-level", "error"]
    with subprocess.Popen([sys.executable, "-m", "uvicorn", "benchmarks.round_trips:empty", *options]) as peer:
        try:
            wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}", trust_env=False), ignoring=httpx.TransportError)
            servers = [(service.port, service.find("gateway")[0]), (port, psutil.Process(peer.pid))]
            ours, theirs = np.max([[rates(*server) for server in servers] for _ in range(ROUNDS)], axis=0)
        finally:
            peer.kill()
    for index, clock in enumerate(("wall", "server CPU")):
        print(f"single events, {clock}: {ours[index]:,.0f}/s, {ours[index] / theirs[index]:.2f} of an empty route")


def round_trip(http, model):
    taken = []
    for number in range(TRIPS):
        began = time.perf_counter()
        answer = http.post(f"/v1/models/{model}/streams/live/events?wait=true", json={"y": number % 24 + 0.5})
        taken.append(time.perf_counter() - began)
        assert answer.status_code == 200, answer.text
        time.sleep(0.003)
    return median(taken)


def waiting(http):
    idle = round_trip(http, "waiting")
    print(f"waiting round trip, idle: {1000 * idle:.1f} ms")
    for streams in (1, 256):
        values = np.sin(np.arange(2_000_000) / 4) + np.random.default_rng(0).normal(0, 0.1, 2_000_000)
        columns = {"stream": [f"s{index % streams}" for index in range(len(values))], "y": values.round(3).tolist()}
        http.post(f"/v1/models/busy{streams}/events", json=columns).raise_for_status()
        busy = round_trip(http, f"busy{streams}")
        assert http.get(f"/v1/models/busy{streams}").json()["backlog"], "the backfill ended too soon"
        print(f"beside a backfill of {streams} streams: {1000 * busy:.1f} ms, {busy / idle:.1f} times idle")
        http.delete(f"/v1/models/busy{streams}")


def main():
    with tempfile.TemporaryDirectory() as folder, Service(folder) as service:
        waiting(service.http)
        single_events(service)


if __name__ == "__main__":
    main()

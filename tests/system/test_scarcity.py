"""A disk that fills, and a gateway with little memory."""

import contextlib
import gzip
import resource
import subprocess

import numpy as np
import pytest

from bptt_client import Client, UnavailableError
from tests.support.load import LIGHT
from tests.support.processes import require, run, wait_until
from tests.support.series import assert_twins, wave
from tests.support.service import Service

MIB = 2**20


@contextlib.contextmanager
def small_disk(folder, size):
    folder.mkdir()
    try:
        run("mount", "-t", "tmpfs", "-o", f"size={size}", "scratch", folder)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"needs to mount a tmpfs: {error.stderr.strip()}")
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


@pytest.mark.as_root
def test_a_full_disk_refuses_events_and_loses_none(tmp_path):
    require("redis-server")
    parts = np.split(np.array(wave(6000)), 60)
    with small_disk(tmp_path / "disk", "64m") as disk, Service(tmp_path, data_dir=disk / "data") as service:
        client, hasty = Client(service.url), Client(service.url, retry_seconds=0)
        for model in ("m", "twin"):
            client.create(model, **LIGHT)
        client.send("m", "s", {"y": parts[0]}, wait=True)
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(64 * MIB))

        acknowledged = 1
        with pytest.raises(UnavailableError) as refusal:
            for part in parts[1:]:
                hasty.send("m", "s", {"y": part}, offset=100 * acknowledged)
                acknowledged += 1
        assert refusal.value.status == 503
        wait_until(lambda: "is full" in service.log)

        (disk / "ballast").unlink()
        client.send("m", "s", {"y": parts[acknowledged]}, offset=100 * acknowledged, wait=True)
        assert client.status("m")["events_processed"] == 100 * (acknowledged + 1)
        client.send("twin", "s", {"y": np.concatenate(parts[: acknowledged + 1])}, wait=True)
        assert_twins(client, "m", "twin")


def test_input_past_each_limit_is_refused_under_a_memory_cap(tmp_path, redis_url):
    env = {"BPTT_REDIS_URL": redis_url, "BPTT_MAX_BACKLOG_BYTES": "1MiB", "BPTT_MAX_MODELS": 2}
    env["BPTT_ACCEPT_DATA_LOSS"] = "true"
    with Service(tmp_path, command="gateway", env=env, ready="/healthz") as gateway:

        def post(model, content, content_type="text/csv", **headers):
            headers["content-type"] = content_type
            return gateway.http.post(f"/v1/models/{model}/events", content=content, headers=headers)

        assert post("m", b"stream,y\ns,1\n").status_code == 202
        process = gateway.family()[0]
        cap = process.memory_info().data + 1024 * MIB
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))

        bomb = gzip.compress(b"stream,y\n") + gzip.compress(b"s,1\n" * 4 * MIB) * 256
        crowd = "stream,y\n" + "".join(f"s{index},1\n" for index in range(100_001))
        wide = ",".join(["stream", *(f"c{index}" for index in range(500))]) + "\ns" + ",1.5" * 500
        refusals = [
            (post("m", (b"s,1\n" * (MIB // 4) for _ in range(65))), "BPTT_MAX_BODY_BYTES"),
            (post("m", bomb, **{"content-encoding": "gzip"}), "max_decoded_bytes"),
            (post("m", crowd), "BPTT_MAX_STREAMS"),
            (post("wide", wide), "64"),
            (post("m", b"[" * MIB, "application/json"), ""),
            (gateway.http.put("/v1/models/huge", json={"network": {"hidden_size": 10**9}}), "hidden_size"),
            (gateway.http.put("/v1/models/huge", json={"horizon": 10**9}), "horizon"),
            (gateway.http.put(f"/v1/models/{'n' * 5000}", json={}), "name"),
        ]
        assert gateway.http.put("/v1/models/second", json={}).status_code == 201
        refusals.append((gateway.http.put("/v1/models/third", json={}), "BPTT_MAX_MODELS"))
        for response, cause in refusals:
            assert response.is_client_error and cause.lower() in response.json()["detail"].lower(), response.text[:300]
        assert gateway.http.get("/v1/models/m").json()["events_accepted"] == 1

        # No trainer is running, so the queue fills.
        full = [post("m", b"stream,y\n" + b"s,1\n" * 50_000) for _ in range(5)][-1]
        assert full.status_code == 429 and "BPTT_MAX_BACKLOG_BYTES" in full.text and "retry-after" in full.headers

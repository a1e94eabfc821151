"""Random legal specs and requests in little memory, beside a small model that must keep getting answers.

For a long run: BPTT_TEST_SPECS=100 BPTT_TEST_SEED=1 pytest -s tests/system/test_neighbours.py
"""

import io
import os
import re
import time
from pathlib import Path

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from tests.support.processes import require, wait_until
from tests.support.series import wave
from tests.support.service import Service
from workers.store import connect

MIB = 2**20
CACHE_BYTES, REDIS_BYTES = 64 * MIB, 192 * MIB
MOST_GROWTH_BYTES = 512 * MIB
"""The cache, the libraries that load on first use, and one update of the widest network that is drawn."""
MOST_CELLS = 400_000
MODELS_AT_ONCE, ANSWERS_A_MODEL = 2, 4
CSV = {"content-type": "text/csv"}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_spec(rng):
    while True:
        numbers = [f"y{index}" for index in range(pick(rng, 0, 1, 1, 4, 16, 60))]
        kinds = [f"kind{index}" for index in range(pick(rng, 0, 0, 1, 3))]
        fields = {
            "targets": numbers + kinds,
            "categorical": kinds,
            "time_column": "time",
            "interval": pick(rng, "1s", "1s", "1h", "event", None),
            "horizon": pick(rng, 1, 24, 500),
            "history_steps": pick(rng, 1, 4096, 10**6),
            "network": {
                "cell": pick(rng, "lstm", "gru", "elman", "lru", "reservoir"),
                "hidden_size": pick(rng, 1, 32, 64, 256),
                "layers": pick(rng, 1, 1, 2),
            },
            "training": {
                "method": pick(rng, "truncated", "truncated", "full", "rtrl"),
                "window_steps": pick(rng, 1, 32, 256),
                "batch_size": pick(rng, 1, 32, 1024),
                "max_sequence_steps": 200,
            },
        }
        try:
            return ModelSpec.parse(fields)
        except DataError:
            continue


def draw_body(rng, spec):
    streams = pick(rng, 1, 30, 1000, 6000)
    rows = max(1, min(pick(rng, 1, 20, 150, 3000), MOST_CELLS // (streams * len(spec.columns))))
    columns = {
        "stream": np.arange(streams).repeat(rows),
        "time": np.tile(1_700_000_000 + pick(rng, 1, 3600) * np.arange(rows), streams),
    }
    for name in spec.columns:
        is_category = name in spec.categorical
        columns[name] = rng.integers(50, size=streams * rows) if is_category else rng.normal(size=streams * rows)
    body = io.BytesIO()
    pl.DataFrame(columns).write_csv(body, float_precision=2)
    return body.getvalue()


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def test_no_legal_model_takes_the_service_from_a_small_one(tmp_path):
    require("redis-server")
    rng = np.random.default_rng(int(os.environ.get("BPTT_TEST_SEED", 0)))
    env = {"BPTT_CACHE_BYTES": CACHE_BYTES, "BPTT_REDIS_MAX_BYTES": REDIS_BYTES}
    with Service(tmp_path, "--workers", 1, env=env) as service, connect(service.redis_url) as redis:
        http = service.http

        def wait_for_small(rows):
            started, options = time.monotonic(), {"wait": True, "timeout_seconds": 100}
            answer = http.post("/v1/models/small/streams/s/events", json={"y": wave(rows)}, params=options)
            assert answer.status_code == 200, answer.text
            return time.monotonic() - started

        wait_for_small(200)
        (trainer,) = service.find("trainer")
        at_rest, models, accepted = peak_bytes(trainer), [], 0
        for number in range(int(os.environ.get("BPTT_TEST_SPECS", 6))):
            spec, path = draw_spec(rng), f"/v1/models/m{number}"
            assert http.put(path, json=spec.model_dump(mode="json")).status_code == 201
            models.append(path)
            ends = {"end_sequence": pick(rng, False, True)}
            answer = http.post(f"{path}/events", content=draw_body(rng, spec), headers=CSV, params=ends)
            assert answer.status_code == 202 or re.search("BPTT_|max_sequence_steps|aggregate", answer.text), (
                answer.text
            )
            accepted += answer.is_success
            longest = max(wait_for_small(1) for _ in range(ANSWERS_A_MODEL))
            growth = peak_bytes(trainer) - at_rest
            print(f"m{number}: {answer.status_code}, waited {longest:.2f} s, grown by {growth // MIB} MiB")
            assert growth < MOST_GROWTH_BYTES, spec
            assert redis.info("memory")["used_memory"] < REDIS_BYTES, spec
            if len(models) == MODELS_AT_ONCE:
                oldest = models.pop(0)
                assert not http.get(oldest).json()["set_aside"]
                assert http.delete(oldest).status_code == 204

        for path in models:
            assert http.delete(path).status_code == 204
        wait_until(lambda: not redis.exists("bptt:reserved", "bptt:pending"))
        assert accepted and service.find("trainer") == [trainer] and "Traceback" not in service.log

"""From HTTP to committed training, against plain PyTorch in the same run.

python -m benchmarks.throughput [bulk] [fleet] [backfill] [scaling] [memory] [journal] [--data FOLDER]

`backfill` needs FOLDER/forecast/ETTh1.csv, and for its ratio deep-river, which pins another torch: install it with
`pip install --no-deps deep-river torchviz` beside river, scikit-learn, graphviz and tqdm.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
import pyarrow as pa
import redis
import torch

from tests.support.service import Service

ARROW = {"content-type": "application/vnd.apache.arrow.stream"}
ROUNDS = 3


def daily_cycles(streams: int, steps: int) -> np.ndarray:
    random = np.random.default_rng(1)
    phases = random.uniform(0, 2 * np.pi, (streams, 1))
    return 50 + 10 * np.cos(phases + np.arange(steps) * np.pi / 12) + random.normal(size=(streams, steps))


def arrow_bodies(values: np.ndarray, steps_a_body: int) -> list[bytes]:
    names = pa.DictionaryArray.from_arrays(
        np.repeat(np.arange(len(values), dtype=np.int32), steps_a_body), [f"s{n}" for n in range(len(values))]
    )
    bodies = []
    for first in range(0, values.shape[1], steps_a_body):
        table, sink = (
            pa.table({"stream": names, "y": values[:, first : first + steps_a_body].ravel()}),
            pa.BufferOutputStream(),
        )
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        bodies.append(sink.getvalue().to_pybytes())
    return bodies


def upload_seconds(service: Service, model: str, bodies: list[bytes], *, wait_for_each: bool = False) -> float:
    started = time.perf_counter()
    for body in bodies:
        wait = {"wait": wait_for_each or body is bodies[-1], "timeout_seconds": 600}
        service.http.post(
            f"/v1/models/{model}/events", content=body, headers=ARROW, params=wait, timeout=600
        ).raise_for_status()
    return time.perf_counter() - started


def calls_a_second(action: Callable[[], object]) -> float:
    times, deadline = [], time.perf_counter() + 1
    while (started := time.perf_counter()) < deadline:
        action()
        times.append(time.perf_counter() - started)
    return 1 / median(times)


def bare_loop_rate(steps: int, lanes: int) -> float:
    """Events a second for truncated BPTT on tensors that are already in memory, on one thread."""
    network = torch.nn.ModuleList([torch.nn.LSTM(8, 64), torch.nn.Linear(64, 1)])
    optimizer, inputs = torch.optim.AdamW(network.parameters(), fused=True), torch.randn(steps, lanes, 8)
    state = [torch.zeros(1, lanes, 64), torch.zeros(1, lanes, 64)]

    def train() -> None:
        outputs, final = network[0](inputs, tuple(state))
        torch.nn.functional.l1_loss(network[1](outputs), inputs[..., :1]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        state[:] = (part.detach() for part in final)

    return steps * lanes * calls_a_second(train)


def bulk(service: Service) -> None:
    """A backfill of 512 streams, on the bare loop's network and batch."""
    values = daily_cycles(512, 4096)
    bodies, rates, bare = arrow_bodies(values, 128), [], []
    for number in range(ROUNDS):
        spec = {"horizon": 1, "seasons": [24], "training": {"window_steps": 64, "batch_size": 64, "replay": 0}}
        service.http.put(f"/v1/models/bulk{number}", json=spec).raise_for_status()
        bare.append(bare_loop_rate(64, 64))
        rates.append(values.size / upload_seconds(service, f"bulk{number}", bodies))
    print(f"bulk: {median(rates):,.0f} events/s, {median(rates) / median(bare):.2f} times the bare loop")


def fleet(service: Service) -> None:
    """10,000 default streams, one event each a request, each request waited for."""
    layer, event = torch.nn.LSTM(8, 64), torch.randn(1, 1, 8)
    with torch.inference_mode():
        one_at_a_time = calls_a_second(lambda: layer(event))
    values = daily_cycles(10_000, 128)
    rate = values.size / upload_seconds(service, "fleet", arrow_bodies(values, 1), wait_for_each=True)
    print(f"fleet: {rate:,.0f} events/s, {rate / one_at_a_time:.2f} times a torch call an event")


def backfill(service: Service, folder: Path) -> None:
    """One CSV file with default settings, against deep-river's LSTM learning one value at a time."""
    path = folder / "forecast/ETTh1.csv"
    values, started = pl.read_csv(path).drop("date").to_numpy(), time.perf_counter()
    service.http.post(
        "/v1/models/ett/streams/s/events?wait=true", content=path.read_bytes(), headers={"content-type": "text/csv"}
    ).raise_for_status()
    rate = values.size / (time.perf_counter() - started)
    print(f"backfill: {rate:,.0f} values/s")
    if find_spec("deep_river"):
        from deep_river.regression import LSTMRegressor

        peer, pairs = LSTMRegressor(n_features=1, hidden_size=64), pairwise(values.ravel("F").tolist())

        def learn_one() -> None:
            last, following = next(pairs)
            peer.predict_one({"last": last})
            peer.learn_one({"last": last}, following)

        print(f"backfill: {rate / calls_a_second(learn_one):.0f} times deep-river")


def scaling(service: Service) -> None:
    """Default settings but for replay, which would otherwise shrink as streams multiply."""
    costs = []
    for streams, steps in ((100, 2560), (1000, 2560), (100, 25_600)):
        service.http.put(f"/v1/models/{streams}x{steps}", json={"training": {"replay": 0}}).raise_for_status()
        values = daily_cycles(streams, steps)
        costs.append(upload_seconds(service, f"{streams}x{steps}", arrow_bodies(values, 256)) / values.size)
    print(
        f"scaling: {costs[0] * 1e6:.1f} us an event for 100 streams of 2,560 steps; {costs[1] / costs[0]:.2f} times "
        f"that at ten times the streams, {costs[2] / costs[0]:.2f} times at ten times the length"
    )


def memory(service: Service) -> None:
    """Redis's memory for 10,000 default streams whose history is full. It takes a few minutes."""
    with redis.Redis.from_url(service.redis_url) as client:
        before, values, seconds = client.info("memory")["used_memory"], daily_cycles(10_000, 4608), 0.0
        for part in np.split(values, 18, axis=1):
            seconds += upload_seconds(service, "full", arrow_bodies(part, 64))
        used = client.info("memory")["used_memory"] - before
    print(f"memory: {used / len(values) / 1000:.1f} KB a stream, filled at {values.size / seconds:,.0f} events/s")


def journal(service: Service) -> None:
    """What Redis writes to disk for each waited event of default streams, once they are past their first update."""
    with redis.Redis.from_url(service.redis_url) as client:
        client.config_set("auto-aof-rewrite-percentage", 0)
        for streams in (1, 100, 10_000):
            past, live = np.split(daily_cycles(streams, 320), [256], axis=1)
            upload_seconds(service, f"m{streams}", arrow_bodies(past, 64))
            sizes = [client.info("persistence")["aof_current_size"]]
            for body in arrow_bodies(live, 1):
                upload_seconds(service, f"m{streams}", [body])
                sizes.append(client.info("persistence")["aof_current_size"])
            kilobytes = np.diff(sizes) / streams / 1000
            print(
                f"journal, {streams:,} streams: {kilobytes.mean():.1f} KB an event, median {np.median(kilobytes):.1f}"
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    benchmarks = {each.__name__: each for each in (bulk, fleet, scaling, memory, journal)}
    if arguments.data:
        benchmarks["backfill"] = partial(backfill, folder=arguments.data)
    for name in arguments.names or benchmarks:
        with tempfile.TemporaryDirectory() as folder, Service(folder) as running:
            benchmarks[name](running)

"""Clients that keep sending in the background, and know exactly what was acknowledged."""

import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from bptt_client import Client
from tests.support.series import wave

LATE = "late"
"""The model that gets hourly rows, some of them late."""
START = 1_000_000_800
LIGHT = {"horizon": 2, "training": {"window_steps": 96, "replay": 1}}
"""A spec that learns and replays, and yet leaves the cores to the processes that start again."""


class Load:
    """One thread for each `(url, model, streams)`. A lone stream resends by offset too, the others by key alone."""

    def __init__(self, targets, seed=0, token=None):
        self.sent = defaultdict(lambda: defaultdict(list))
        self._seed = seed
        self._targets = [
            (Client(url, token=token, retry_seconds=240, timeout_seconds=30), model, streams)
            for url, model, streams in targets
        ]
        self._stop = threading.Event()
        self._threads = ThreadPoolExecutor(len(targets))

    def __enter__(self):
        self._feeds = [
            self._threads.submit(self._feed_late if model == LATE else self._feed, client, model, streams)
            for client, model, streams in self._targets
        ]
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        try:
            for feed in self._feeds if kind is None else []:
                feed.result(timeout=120)
        finally:
            for client, *_ in self._targets:
                client.close()  # Which ends its retries.
            self._threads.shutdown(wait=False)

    def _feed(self, client, model, streams):
        rng, cycle, sent = random.Random(f"{self._seed}{model}{streams}"), wave(2400, self._seed), self.sent[model]
        while not self._stop.is_set():
            rows = [
                {"stream": stream, "y": cycle[(len(sent[stream]) + ahead) % len(cycle)]}
                for stream in streams
                for ahead in range(rng.randint(1, 12))
            ]
            if len(streams) == 1:
                client.send(model, streams[0], {"y": [row["y"] for row in rows]}, offset=len(sent[streams[0]]))
            else:
                client.send(model, None, rows)
            for row in rows:
                sent[row["stream"]].append(row["y"])
            time.sleep(rng.uniform(0.02, 0.5))

    def _feed_late(self, client, model, streams):
        """A row of each request is held back until the next."""
        rng, cycle, sent, held = random.Random(self._seed), wave(2400, self._seed), self.sent[model], []
        while not self._stop.is_set():
            late, held, rows = held, [], []
            for stream in streams:
                steps = range(len(sent[stream]), len(sent[stream]) + rng.randint(3, 12))
                sent[stream] += [cycle[step % len(cycle)] for step in steps]
                own = [{"stream": stream, "time": START + 3600 * step, "y": sent[stream][step]} for step in steps]
                held.append(own.pop(rng.randrange(1, len(own) - 1)))
                rows += own
            client.send(model, None, late + rows)
            time.sleep(rng.uniform(0.2, 0.8))
        client.send(model, None, held)

    def assert_consumed_once(self, client):
        for model, streams in self.sent.items():
            status, total = client.wait(model), sum(map(len, streams.values()))
            assert total > 0 and status["set_aside"] == []
            assert (status["events_accepted"], status["events_processed"], status["backlog"]) == (total, total, 0)
            for stream, values in streams.items():
                assert client.status(model, stream)["steps"] == len(values)
                assert client.scores(model, stream, limit=4000)["columns"]["y"]["actual"] == values[-4000:]

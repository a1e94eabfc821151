"""`bptt demo`: generated power readings with a few planted faults, and a running account of the learning."""

import calendar
import contextlib
import itertools
import math
import random
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from bptt_client import BpttError, Client, NotFoundError
from service.cli.terminal import cell

MODEL = "demo"
SITES = {"north": 420.0, "south": 310.0, "east": 180.0, "west": 95.0, "harbour": 640.0, "airport": 260.0}
STEP = timedelta(minutes=30)
STEPS_A_DAY = 48
# The clock starts in the past and runs fast, slowing down once it reaches the present.
PAST = timedelta(days=3 * 365)
FIRST_DAYS = 120
ROUND_SECONDS = 0.25
EARLY_REPORTS, EARLY_REPORT_SECONDS, LATER_REPORT_SECONDS = 15, 2.0, 10.0
REPORTS_A_HEADER = 20
MOST_ANOMALIES = 10
FAULT_EVERY_STEPS = 701
BARS = "▁▂▃▄▅▆▇█"


def run(host: str | None, port: int | None, data_dir: Path | None) -> None:
    from service.cli import serve
    from workers.folders import run_folder

    with contextlib.ExitStack() as stack:
        # A folder of its own, and never an outside Redis that the environment may name for real use.
        data_dir = data_dir or stack.enter_context(run_folder()) / "data"
        settings = serve.load_settings(host=host, port=port, data_dir=data_dir)
        settings = settings.model_copy(update={"redis_url": None, "ray_address": None})
        serve.serve(settings, lambda url: threading.Thread(target=_feed_quietly, args=(url,), daemon=True).start())


def _feed_quietly(url: str) -> None:
    try:
        feed(url)
    except BpttError as error:
        print(f"The demo's feed has stopped: {error}", file=sys.stderr)


def is_planted(site: str, step: int) -> bool:
    fault, remainder = divmod(step, FAULT_EVERY_STEPS)
    return fault >= 2 and remainder == 0 and site == list(SITES)[fault % len(SITES)]


def load(site: str, step: int, moment: datetime) -> float:
    """Morning and evening peaks, quiet weekends, slow weather and noise; the same on every run."""
    shift = list(SITES).index(site)
    hour = moment.hour + moment.minute / 60
    peaks = 0.35 * math.exp(-(((hour - 8 - shift / 3) / 2) ** 2)) + 0.55 * math.exp(-(((hour - 18.5) / 2.5) ** 2))
    weather = 0.06 * math.sin(step / 530 + shift) + 0.03 * math.sin(step / 97 + 2 * shift)
    noise = random.Random(f"{site}{step}").gauss(0, 0.015)
    level = 1 + peaks * (0.45 if moment.weekday() >= calendar.SATURDAY else 1) + weather + noise
    if is_planted(site, step):
        level *= random.Random(step).choice([0.25, 1.9])
    return round(SITES[site] * level, 1)


def feed(url: str) -> None:
    """Feed the service for ever, going on from wherever an earlier demo stopped."""
    with Client(url, retry_seconds=math.inf) as client:
        client.create(MODEL, targets=["load"], interval="30m", horizon=STEPS_A_DAY)
        step, moment = _starting_point(client)
        print(f"\nFeeding {len(SITES)} sites' power load to the model {MODEL!r}, with a planted fault now and then.")
        print(f"Watch it on the dashboard: {client.url}/\n", flush=True)
        narrator = _Narrator(client)
        while True:
            began = time.monotonic()
            count = STEPS_A_DAY if step < FIRST_DAYS * STEPS_A_DAY else 1
            if moment + count * STEP < datetime.now(UTC):
                moments = {step + ahead: moment + ahead * STEP for ahead in range(count)}
                rows = [
                    {"stream": site, "time": when, "load": load(site, number, when)}
                    for site in SITES
                    for number, when in moments.items()
                ]
                client.send(MODEL, None, rows, wait=True)
                step, moment = step + count, moment + count * STEP
                narrator.report()
            time.sleep(max(0.0, began + ROUND_SECONDS - time.monotonic()))


def _starting_point(client: Client) -> tuple[int, datetime]:
    with contextlib.suppress(NotFoundError):
        client.wait(MODEL)
        forecast = client.forecast(MODEL, next(iter(SITES)))
        return forecast["first_step"], datetime.fromisoformat(forecast["time"][0])
    return 0, (datetime.now(UTC) - PAST).replace(hour=0, minute=0, second=0, microsecond=0)


class _Narrator:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._lines = 0
        self._due = 0.0
        self._told: list[dict[str, Any]] = []

    def report(self) -> None:
        if time.monotonic() < self._due or not (status := self._client.status(MODEL))["updates"]:
            return
        self._due = time.monotonic() + (EARLY_REPORT_SECONDS if self._lines < EARLY_REPORTS else LATER_REPORT_SECONDS)
        if self._lines % REPORTS_A_HEADER == 0:
            print(f"{'events':>9}{'updates':>9}{'loss':>9}{'gradient':>10}{'skill':>9}  next day at north")
        self._lines += 1
        path = self._client.forecast(MODEL, "north")["columns"]["load"]["median"]
        figures = (status["loss"], self._client.gradients(MODEL)["norm"], status["skill"])
        loss, norm, skill = ("-" if figure is None else f"{figure:.3f}" for figure in figures)
        outlook = f"{_sparkline(path[::2])} {min(path):.0f} to {max(path):.0f} MW"
        print(f"{status['events_processed']:>9,}{status['updates']:>9,}{loss:>9}{norm:>10}{skill:>9}  {outlook}")
        recent = list(itertools.islice(self._client.anomalies(MODEL), MOST_ANOMALIES))
        for anomaly in reversed([anomaly for anomaly in recent if anomaly not in self._told]):
            planted = " (planted)" if is_planted(anomaly["stream"], anomaly["step"]) else ""
            print(
                f"{'':>9}anomaly at {cell(anomaly['stream'])}, {anomaly['time']}: "
                f"{cell(anomaly['actual'])} MW, expected {cell(anomaly['expected'])}{planted}"
            )
        self._told = recent
        sys.stdout.flush()


def _sparkline(values: list[float]) -> str:
    low, span = min(values), max(values) - min(values) or 1
    return "".join(BARS[round((value - low) / span * (len(BARS) - 1))] for value in values)

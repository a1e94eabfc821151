"""The lists of recent anomalies: the model's, and each stream's own, from which no other stream can crowd one out."""

from typing import Any

import msgspec

from bptt_engine.state.layout import ANOMALIES_FILE
from bptt_engine.state.storage import Storage
from bptt_engine.state.watching import anomalies_file

KEPT_A_MODEL, KEPT_A_STREAM = 1000, 100

Anomaly = dict[str, Any]
"""As the API gives one, but with the `slot` of its stream."""

NO_KNOWN_END = {"open": False, "ended": None, "ended_step": None}
"""What is said of one from format 1, which had no incidents."""


def decode_anomalies(stored: bytes) -> list[Anomaly]:
    return [each if "open" in each else each | NO_KNOWN_END for each in msgspec.json.decode(stored or b"[]")]


def merged(own: list[Anomaly], listed: list[Anomaly]) -> list[Anomaly]:
    """One stream's, from its own list and the model's, newest first."""
    by_step = {anomaly["step"]: anomaly for anomaly in own + listed}
    return [by_step[step] for step in sorted(by_step, reverse=True)]


def read_anomalies(storage: Storage, slot: int | None = None) -> list[Anomaly]:
    """The model's or one stream's, newest first."""
    if slot is None:
        return decode_anomalies(storage.read([(ANOMALIES_FILE, 0, None)])[0])
    listed, own = map(decode_anomalies, storage.read([(ANOMALIES_FILE, 0, None), (anomalies_file(slot), 0, None)]))
    return merged(own, [anomaly for anomaly in listed if anomaly["slot"] == slot])

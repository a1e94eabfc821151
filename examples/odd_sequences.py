"""Flag odd sessions in a log. Start `bptt serve`, then:

    python examples/odd_sequences.py [FILE]

FILE is a CSV with the columns session and event, in the order they happened. The model learns from the first four
fifths of the sessions, and then only scores the rest. Without FILE, a shop's log with three odd sessions is generated.
"""

import random
import sys

import polars as pl

from bptt_client import Client


def sample(count: int = 2000) -> pl.DataFrame:
    pick = random.Random(0)
    sessions = {
        f"visit-{number}": [
            "login",
            *["search", "view"] * pick.randint(1, 4),
            *pick.choice([[], ["add", "pay", "ship"]]),
            "logout",
        ]
        for number in range(count)
    }
    sessions["unpaid"] = ["login", "search", "view", "add", "ship", "logout"]
    sessions["paid-twice"] = ["login", "search", "view", "add", "pay", "pay", "ship", "logout"]
    sessions["cut-short"] = ["login", "search", "view", "add", "pay"]
    return pl.DataFrame([{"session": name, "event": event} for name, events in sessions.items() for event in events])


log = pl.read_csv(sys.argv[1], infer_schema=False).select("session", "event") if sys.argv[1:] else sample()
sessions = log["session"].unique(maintain_order=True)
is_recent = pl.col("session").is_in(sessions.tail(len(sessions) // 5).implode())
with Client() as client:
    client.delete("example-log")  # Without times, the same rows again would be new events.
    client.create("example-log", targets=["event"], categorical=["event"], stream_column="session")
    client.send("example-log", None, log.filter(~is_recent), end_sequence=True)
    client.update("example-log", learning=False, anomaly_threshold=0.1)  # Low, as these sessions are very regular.
    client.send("example-log", None, log.filter(is_recent), end_sequence=True, wait=True)
    recent = set(log.filter(is_recent)["session"])
    for found in client.anomalies("example-log"):
        if found["stream"] in recent:
            came = found["actual"] or "the end"
            print(f"{found['stream']}: {came} at step {found['step']}, where {found['expected']} was expected")

"""`bptt anomalies` and `bptt mute`."""

import json
import re
from datetime import UTC, datetime, timedelta
from itertools import islice

from bptt_client import Client
from service.cli.terminal import CommandError, cell, print_table

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def show_anomalies(
    model: str, stream: str | None, url: str | None, *, limit: int, only_open: bool, as_json: bool
) -> None:
    with Client(url, retry_seconds=5) as client:
        found = list(islice((each for each in client.anomalies(model, stream) if each["open"] or not only_open), limit))
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        print("No incident is open." if only_open else "No anomalies.")
    else:
        rows = (
            [
                *(each["time"] or each["step"], each["stream"], each["column"], each["actual"], each["expected"]),
                each["anomaly_score"],
                "still open" if each["open"] else each["ended"] or each["ended_step"],
            ]
            for each in found
        )
        print_table(["began", "stream", "column", "actual", "expected", "score", "ended"], rows)


def _read_time(text: str) -> str | datetime:
    """`now`, or a distance from it such as `-2h`. Any other text is for the service to read."""
    if not (match := re.fullmatch(r"now|([+-]\d{1,6})([smhd])", text)):
        return text
    offset = timedelta(seconds=int(match[1]) * _SECONDS[match[2]] if match[1] else 0)
    return datetime.now(UTC).replace(microsecond=0) + offset


def mute(
    model: str, start: str | None, stop: str | None, streams: list[str] | None, deleted: str | None, url: str | None
) -> None:
    if stop is None and (start or streams):
        raise CommandError("Say when the mute ends, as in --to +2h or --to 2026-03-01T23:30:00Z.")
    with Client(url, retry_seconds=5) as client:
        if deleted:
            if deleted not in [each["id"] for each in client.mutes(model)]:
                raise CommandError(f"Model {model!r} has no mute {deleted!r}. Without --delete, this lists them.")
            client.unmute(model, deleted)
        if stop:
            client.mute(model, _read_time(start or "now"), _read_time(stop), streams or None)
        mutes = client.mutes(model)
    if not mutes:
        print(f"{cell(model)} has no mutes.")
        return
    rows = ([each["id"], each["from"], each["to"], ", ".join(each["streams"] or ["all"])] for each in mutes)
    print_table(["id", "from", "to", "streams"], rows)

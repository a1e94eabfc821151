import contextlib
import io
import logging
import os
import random
import ssl
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self
from urllib.parse import quote

import httpx

from bptt_client._bodies import SAMPLE_ROWS, Body, Table, jsonable
from bptt_client._errors import (
    BpttError,
    ConflictError,
    DataError,
    NotFoundError,
    UnavailableError,
    error_from,
    error_from_fault,
)
from bptt_client._results import Forecast, Receipt, Scores

if TYPE_CHECKING:
    import polars as pl

log = logging.getLogger("bptt_client")

DEFAULT_URL = "http://127.0.0.1:8000"
PART_BYTES = 48 * 2**20
WAIT_SECONDS = 30
CONNECT_SECONDS = 10
FIRST_CONTACT_SECONDS = 2
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 5
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.02, 0.5
POLL_SHARE = 0.05
"""Of the time waited so far, what is added between polls."""
JITTER_SECONDS = 0.1
"""So that clients which were told the same wait do not all return at once."""
PAGE_SIZE = 1000


class Client:
    """A connection to a bptt service; safe to share between threads.

    `url` and `token` default to `BPTT_URL` and `BPTT_API_TOKEN`. A request that is safe to repeat is
    retried for `retry_seconds` while the service is full or out of reach; with `outwait_backlog`, for as long as a
    model's queue takes to drain.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout_seconds: float = 120,
        retry_seconds: float = 300,
        outwait_backlog: bool = False,
        part_bytes: int = PART_BYTES,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        url = url or os.environ.get("BPTT_URL") or DEFAULT_URL
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise BpttError(f"The service's URL must look like {DEFAULT_URL}: {error}.") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise BpttError(f"The service's URL must look like {DEFAULT_URL}.")
        self.url = str(address.copy_with(username=None, password=None)).rstrip("/")
        self._retry_seconds, self._part_bytes = retry_seconds, part_bytes
        self._outwait_backlog = outwait_backlog
        self._wait_seconds = min(WAIT_SECONDS, timeout_seconds / 2)
        self._has_answered = False
        local = address.host in ("localhost", "127.0.0.1", "::1")
        self._http = httpx.Client(
            base_url=address,
            headers=_authorization(token),
            timeout=httpx.Timeout(timeout_seconds, connect=CONNECT_SECONDS),
            transport=transport,
            verify=address.scheme == "https" and _authorities(),  # They are slow to load, so only where needed.
            trust_env=not local,  # A proxy cannot reach this machine's loopback, and must not see its token.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def send(
        self,
        model: str,
        stream: str | None,
        data: Any,
        *,
        wait: bool = False,
        offset: int | None = None,
        end_sequence: bool = False,
        epochs: int = 1,
        dry_run: bool = False,
        idempotency_key: str | None = None,
        skip_resent: bool | None = None,
    ) -> Receipt:
        """Send a pandas or polars frame, a dict of columns, one row or a list of rows.

        With `stream=None`, the model's stream column tells many streams apart. Large data goes in parts.
        With `wait`, return once all of it is processed. Complete sequences can be learned for several `epochs`.
        `skip_resent` skips rows that look like ones sent before, which is the default without a key or an offset.
        """
        own_key = "" if idempotency_key is None else str(idempotency_key)
        table, key = Table(data), own_key or uuid.uuid4().hex
        path, receipt = f"{_path(model, stream)}/events", Receipt()
        first = next(table.bodies(self._part_bytes))
        if split := first.stop < table.rows:
            if end_sequence and (stream is None or epochs > 1):
                raise DataError("These sequences are too large for one request: send fewer streams a call.")
            self._put_in_time_order(path, table)
        for body in table.bodies(self._part_bytes) if split else [first]:
            last = body.stop == table.rows
            options = {
                "offset": None if offset is None else offset + body.start,
                "end_sequence": end_sequence and last,
                "epochs": None if epochs == 1 else epochs,
                "dry_run": dry_run,
                "skip_resent": not own_key if skip_resent is None else skip_resent,
                "wait": wait and last and not dry_run,
            }
            try:
                receipt += self._post(path, body, f"{key}+{body.start}" if body.start else key, options)
            except BpttError as error:
                if body.start and not dry_run:
                    error.args = (f"In the part from row {body.start:,} (the rows before it are stored): {error}",)
                raise
        if wait and split and stream is None and not dry_run:
            self.wait(model)
        return receipt

    def wait(self, model: str, on_status: Callable[[dict[str, Any]], None] = lambda _: None) -> dict[str, Any]:
        """Block until the model has processed all that it has accepted by now. Returns its status.

        Counts cannot show that, since another sender's later events may be processed first.
        """
        status, began = self.status(model), time.monotonic()
        goal = status["newest_entry"]
        while (waiting := status["oldest_waiting_entry"]) is not None and waiting <= goal:
            on_status(status)
            time.sleep(min(LONGEST_POLL_SECONDS, SHORTEST_POLL_SECONDS + POLL_SHARE * (time.monotonic() - began)))
            status = self.status(model)
        return status

    def forecast(self, model: str, stream: str) -> Forecast:
        return Forecast(self._get(f"{_path(model, stream)}/forecast"))

    def predict(self, model: str, data: Any) -> dict[str, Forecast]:
        """Each stream's forecast from a fresh state, with its `hidden` state. Nothing is stored or learned."""
        table = Table(data)
        body = next(table.bodies(self._part_bytes))
        if body.stop < table.rows:
            raise DataError("These sequences are too large for one request: predict fewer streams a call.")
        headers = {"content-type": body.content_type}
        answer = self._request("POST", f"{_path(model)}/predict", content=body.content, headers=headers).json()
        return {name: Forecast(forecast) for name, forecast in answer["streams"].items()}

    def forecasts(self, model: str) -> "pl.DataFrame":
        """Every stream's forecast: `stream`, and the columns of one forecast's frame."""
        import polars as pl

        self.write_forecasts(model, table := io.BytesIO(), format="parquet")
        return pl.read_parquet(table.getvalue())

    def write_forecasts(self, model: str, file: IO[bytes], *, format: str = "csv") -> None:
        """The same as `csv`, `json` or `parquet`, written as it arrives. A retry rewinds the file."""
        self._request("GET", f"{_path(model)}/forecasts", into=file, params={"format": format})

    def scores(self, model: str, stream: str, *, from_step: int | None = None, limit: int = 1000) -> Scores:
        """Per-step results, oldest first: `limit` steps from `from_step`, or the newest."""
        start = {"newest": True} if from_step is None else {"from_step": from_step}
        return Scores(self._get(f"{_path(model, stream)}/scores", limit=limit, **start))

    def anomalies(self, model: str, stream: str | None = None, *, sort: str | None = None) -> Iterator[dict[str, Any]]:
        """The model's or one stream's: newest first, or sorted by `score`, or with those that are `open` first."""
        return self._pages(f"{_path(model)}/anomalies", "anomalies", stream=stream, sort=sort)

    def mute(
        self, model: str, start: datetime | str, stop: datetime | str, streams: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Have these times neither alarm nor teach, even if they have passed. The answer's `id` names the mute."""
        names = streams if streams is None or isinstance(streams, str) else list(streams)
        body, options = {"from": start, "to": stop, "streams": names}, {"timeout_seconds": self._wait_seconds}
        return self._request("POST", f"{_path(model)}/mutes", json=body, params=options).json()

    def mutes(self, model: str) -> list[dict[str, Any]]:
        return self._get(f"{_path(model)}/mutes")["mutes"]

    def unmute(self, model: str, mute: str) -> None:
        """Delete the mute of this id, if it exists."""
        with contextlib.suppress(NotFoundError):
            options = {"timeout_seconds": self._wait_seconds}
            self._request("DELETE", f"{_path(model)}/mutes/{_segment(mute)}", params=options)

    def stream_metrics(self, model: str) -> str:
        """Its streams' bands, scores and incidents, in Prometheus's text format."""
        return self._request("GET", "/metrics/streams", params={"model": model}).text

    def gradients(self, model: str) -> dict[str, Any]:
        return self._get(f"{_path(model)}/gradients")

    def status(self, model: str, stream: str | None = None) -> dict[str, Any]:
        return self._get(_path(model, stream))

    def models(self) -> list[dict[str, Any]]:
        return list(self._pages("/v1/models", "models"))

    def streams(self, model: str, *, sort: str | None = None) -> Iterator[dict[str, Any]]:
        """As they were added, or the worst first: by `skill`, `last_event` or `incident`."""
        return self._pages(f"{_path(model)}/streams", "streams", sort=sort)

    def create(self, model: str, /, **spec: Any) -> dict[str, Any]:
        """Create a model; nothing happens if it was already created with this spec."""
        return self._request("PUT", _path(model), json=spec).json()

    def update(self, model: str, /, **changes: Any) -> dict[str, Any]:
        """Change a live model, as in `update("grid", learning=False)`."""
        return self._request("PATCH", _path(model), json=changes).json()

    def delete(self, model: str, stream: str | None = None) -> None:
        """Delete a model, or one of its streams, if it exists."""
        with contextlib.suppress(NotFoundError):
            self._request("DELETE", _path(model, stream))

    def delete_streams(self, model: str, names: Iterable[str] = (), *, prefix: str | None = None) -> int:
        """Delete the streams that have these names or begin with the prefix, and return how many there were."""
        selection = {"names": [names] if isinstance(names, str) else list(names), "prefix": prefix}
        return self._request("POST", f"{_path(model)}/delete-streams", json=selection).json()["deleted"]

    def snapshot(self, model: str) -> dict[str, Any]:
        """Save the weights and optimizer on the service. The answer's `id` names the snapshot."""
        return self._request("POST", f"{_path(model)}/snapshots", repeatable=False).json()

    def snapshots(self, model: str) -> list[dict[str, Any]]:
        return self._get(f"{_path(model)}/snapshots")["snapshots"]

    def download(self, model: str, snapshot: str) -> bytes:
        return self._request("GET", f"{_path(model)}/snapshots/{_segment(snapshot)}").content

    def delete_snapshot(self, model: str, snapshot: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._request("DELETE", f"{_path(model)}/snapshots/{_segment(snapshot)}")

    def restore(self, model: str, snapshot: str | bytes) -> None:
        """Roll back to a snapshot, given by its id or as downloaded. It returns once that is done."""
        body: dict[str, Any] = {"json": {"snapshot": snapshot}}
        if isinstance(snapshot, bytes):
            body = {"content": snapshot, "headers": {"content-type": "application/octet-stream"}}
        answer = self._request("POST", f"{_path(model)}/restore", repeatable=False, **body)
        if answer.status_code != httpx.codes.ACCEPTED:
            return
        before = answer.json()["set_aside"]  # It is queued behind a backlog.
        for entry in self.wait(model)["set_aside"]:
            if entry["kind"] == "restore" and entry not in before:
                raise ConflictError(f"The trainer could not use this snapshot: {entry['error']}")

    def _put_in_time_order(self, path: str, table: Table) -> None:
        """The service sorts each request, and would take a part that is older than the one before it for late rows."""

        def read(body: Body) -> dict[str, Any]:
            return self._post(path, body, "dry-run", {"dry_run": True, "wait": False}).read or {}

        with contextlib.suppress(DataError):  # A few rows may leave in doubt what a whole part settles.
            roles = read(next(table.bodies(self._part_bytes, stop=min(table.rows, SAMPLE_ROWS))))["columns"]
            time_columns = [name for name, role in roles.items() if role == "time"]
            if not time_columns or (len(time_columns) == 1 and table.sort_by(time_columns[0])):
                return
        reached = None
        for body in table.bodies(self._part_bytes):
            if not (span := read(body))["first_time"]:
                return
            if reached and datetime.fromisoformat(span["first_time"]) < reached:
                raise DataError(
                    f"This is too much for one request, and the rows from {body.start:,} on go back in time. Sort them "
                    "by time, or pass a frame whose times are datetimes. Nothing was stored."
                )
            reached = datetime.fromisoformat(span["last_time"])

    def _post(self, path: str, body: Body, key: str, options: dict[str, Any]) -> Receipt:
        params = {name: value for name, value in options.items() if value is not None and value is not False}
        if options["wait"]:
            params["timeout_seconds"] = self._wait_seconds
        headers = {"content-type": body.content_type, "idempotency-key": key.encode()}
        while True:  # Under the same key, asking again stores nothing and goes on waiting.
            response = self._request("POST", path, content=body.content, params=params, headers=headers)
            if (fields := response.json()).get("set_aside"):
                raise BpttError("These events crashed their trainer and were set aside; the model's status says why.")
            if response.status_code == 200 or not options["wait"]:
                return Receipt(**{name: fields[name] for name in Receipt.__dataclass_fields__ if name in fields})
            log.warning("The events are stored; still waiting for a trainer to process them.")

    def _get(self, path: str, **options: Any) -> dict[str, Any]:
        given = {name: value for name, value in options.items() if value is not None}
        return self._request("GET", path, params=given).json()

    def _pages(self, path: str, field: str, **options: Any) -> Iterator[dict[str, Any]]:
        cursor = None
        while True:
            page = self._get(path, cursor=cursor, limit=PAGE_SIZE, **options)
            yield from page[field]
            if (cursor := page.get("next_cursor")) is None:
                return

    def _request(self, method: str, path: str, *, repeatable: bool = True, **request: Any) -> httpx.Response:
        started, backoff = time.monotonic(), SHORTEST_PAUSE_SECONDS
        request["json"] = jsonable(request.get("json"))
        while True:
            pause, patience = backoff * random.uniform(0.5, 1), self._retry_seconds if repeatable else 0
            try:
                response = self._ask(method, path, **request)
            except httpx.TransportError as fault:
                error = error_from_fault(fault, self.url)
                if isinstance(fault, httpx.ConnectError | httpx.ConnectTimeout) and not self._has_answered:
                    patience = min(patience, FIRST_CONTACT_SECONDS)  # More likely a wrong address than a restart.
            else:
                self._has_answered = True
                if _is_answer(response):
                    return response
                error = error_from(response)
                if response.status_code == httpx.codes.TOO_MANY_REQUESTS and self._outwait_backlog:
                    started = time.monotonic()
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = int(asked) + random.uniform(0, JITTER_SECONDS)
            if not isinstance(error, UnavailableError) or time.monotonic() + pause - started > patience:
                raise error
            log.info("%s Trying again in %.1f s.", error, pause)
            time.sleep(pause)
            backoff = min(2 * backoff, LONGEST_PAUSE_SECONDS)

    def _ask(self, method: str, path: str, into: IO[bytes] | None = None, **request: Any) -> httpx.Response:
        """One try. An answer goes `into` the file if there is one, and leaves it as it was if it breaks off."""
        with self._http.stream(method, path, **request) as response:
            if into is None or not _is_answer(response):
                response.read()
                return response
            start = into.tell()
            try:
                into.writelines(response.iter_bytes())
            except httpx.TransportError:
                into.truncate(into.seek(start))
                raise
            return response


def _is_answer(response: httpx.Response) -> bool:
    return response.is_success and "html" not in response.headers.get("content-type", "")


def _authorities() -> ssl.SSLContext | bool:
    """httpx reads these variables only with those of proxies, which are off for loopback."""
    return ssl.create_default_context() if os.environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"} else True


def _authorization(token: str | None) -> Mapping[str, str]:
    token = token or os.environ.get("BPTT_API_TOKEN")
    if not token and (path := os.environ.get("BPTT_API_TOKEN_FILE")):
        token = Path(path).read_text()
    if not (token := (token or "").strip()):
        return {}
    if not (token.isascii() and token.isprintable()):
        raise BpttError("A token is made of ASCII letters, digits and signs.")  # httpx's own error would quote it.
    return {"authorization": f"Bearer {token}"}


def _segment(name: str) -> str:
    if not (name := str(name)):
        raise DataError("A name cannot be empty.")
    # Bare, a name of dots would step out of its place in the path.
    return quote(name, safe="", errors="surrogateescape") if name.strip(".") else "%2E" * len(name)


def _path(model: str, stream: str | None = None) -> str:
    return f"/v1/models/{_segment(model)}" + ("" if stream is None else f"/streams/{_segment(stream)}")

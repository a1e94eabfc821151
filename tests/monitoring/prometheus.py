"""Running Prometheus, reading what it reads, and writing what it writes."""

import contextlib
import struct
import subprocess
from pathlib import Path

import cramjam
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import require

ROOT = Path(__file__).parents[2]
STALE = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000002))[0]


def promtool(*arguments, input=None):
    done = subprocess.run([require("promtool", "prometheus"), *arguments], input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def running_prometheus(config, port):
    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]
    flags.append("--scrape.discovery-reload-interval=100ms")  # Or the first scrape waits five seconds.
    storage = f"--storage.tsdb.path={config.parent}/data"  # Debian's default is a system folder.
    with subprocess.Popen([require("prometheus"), *flags, storage]) as server:
        try:
            yield
        finally:
            server.kill()


def scrape(http):
    """{(name, label values in the order of the labels' names): value}"""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


# Protobuf by hand, so that the service's schema is not checked against itself.


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def nested(field, data):
    data = data.encode() if isinstance(data, str) else data
    return varint(field << 3 | 2) + varint(len(data)) + data


def series(metric, samples, **labels):
    """`samples` are (milliseconds, value)."""
    labels = [nested(1, nested(1, name) + nested(2, text)) for name, text in {"__name__": metric, **labels}.items()]
    packed = [nested(2, b"\x09" + struct.pack("<d", value) + b"\x10" + varint(time)) for time, value in samples]
    return b"".join(labels + packed)


def write_request(*all_series):
    return bytes(cramjam.snappy.compress_raw(b"".join(nested(1, one) for one in all_series)))


def write(http, *all_series):
    headers = {"content-type": "application/x-protobuf", "content-encoding": "snappy"}
    return http.post("/api/v1/write", content=write_request(*all_series), headers=headers)

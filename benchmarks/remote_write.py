"""The gateway's CPU time for remote write, as a multiple of the same samples posted as JSON columns."""

import subprocess
import tempfile
import time

from tests.monitoring.prometheus import series, write_request
from tests.service.harness import ok, serving
from tests.support.processes import wait_until
from workers.store import connect
from workers.store.errors import RedisError

SERIES, ROUNDS, START_MS = 2000, 25, 1_700_000_010_000


def main():
    with tempfile.TemporaryDirectory() as folder:
        url = f"unix://{folder}/redis.sock"
        options = ["--port", "0", "--unixsocket", f"{folder}/redis.sock", "--save", ""]
        with subprocess.Popen(["redis-server", *options], cwd=folder, stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(connect(url).ping, ignoring=RedisError)
                with serving(url, remote_write_max_models=1000) as http:
                    print(f"{SERIES:,} counters a request\nmetrics  remote write  JSON posts  ratio")
                    for metrics in (1, 20, 200):
                        written, posted = map(
                            min, zip(*(one_round(http, metrics, n) for n in range(ROUNDS)), strict=True)
                        )
                        print(f"{metrics:7}{1000 * written:11.1f} ms{1000 * posted:9.1f} ms{written / posted:7.2f}")
            finally:
                server.kill()


def one_round(http, metrics, number):
    moment, names = START_MS + 15_000 * number, [f"m{metrics}_{index}_total" for index in range(metrics)]
    labels = [{"cpu": str(n % 8), "instance": f"host-{n // 8}:9100", "job": "node"} for n in range(SERIES // metrics)]
    body = write_request(*(series(name, [(moment, number)], **own) for name in names for own in labels))
    columns = {"stream": list(map(str, labels)), "time": [moment] * len(labels), "value": [number + 0.5] * len(labels)}
    began = time.process_time()
    ok(http.post("/api/v1/write", content=body))
    written = time.process_time()
    for name in names:
        ok(http.send_events(f"json_{name}", None, columns))
    return written - began, time.process_time() - written


if __name__ == "__main__":
    main()

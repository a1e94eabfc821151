"""What requests under way get when a gateway is told to stop."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import wait_until
from tests.support.service import Service


def test_sigterm_answers_waiting_requests_with_202_and_unfinished_ones_with_503(tmp_path, redis_url):
    env = {"BPTT_REDIS_URL": redis_url, "BPTT_ACCEPT_DATA_LOSS": "true"}
    with Service(tmp_path, command="gateway", env=env, ready="/healthz") as gateway, ThreadPoolExecutor() as threads:

        def begin(query, length, start):
            connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=30)
            head = f"POST /v1/models/m/streams/slow/events?{query} HTTP/1.1\r\nhost: localhost\r\n"
            connection.sendall(f"{head}content-type: text/csv\r\ncontent-length: {length}\r\n\r\n{start}".encode())
            return connection

        late, unfinished = begin("wait=true", 4, "y\n"), begin("streaming=true", 1000, "y\n")
        waiting = [
            threads.submit(gateway.http.post, f"/v1/models/m/streams/{name}/events?wait=true", json={"y": [1, 2]})
            for name in "abc"
        ]
        wait_until(lambda: gateway.http.get("/v1/models/m").json().get("events_accepted") == 6)

        gateway.process.send_signal(signal.SIGTERM)
        assert [(each.result().status_code, each.result().json()["accepted"]) for each in waiting] == [(202, 2)] * 3
        late.sendall(b"1\n")
        with late, unfinished:
            assert late.recv(4096).startswith(b"HTTP/1.1 202")
            answer = unfinished.makefile().read()
        assert answer.startswith("HTTP/1.1 503") and "retry-after" in answer and "offset" in answer
        gateway.process.wait(30)
        assert "Traceback" not in gateway.log

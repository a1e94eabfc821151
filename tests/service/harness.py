"""The app behind a real server on loopback, in a thread of the test's own process."""

import contextlib
import socket
import threading

import httpx
import uvicorn

from service.app import create_app
from service.settings import Settings
from tests.support.processes import wait_until


def ok(response, status=None):
    assert response.status_code == status if status else response.is_success, response.text
    return response.json() if response.content else None


def refused(response, status, *words):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    for word in words:
        assert word in response.json()["detail"]
    assert ("retry-after" in response.headers) == (status in (429, 503))


class Http(httpx.Client):
    def send_events(self, model, stream, body, headers=None, **options):
        path = f"/v1/models/{model}" + (f"/streams/{stream}" if stream else "") + "/events"
        if isinstance(body, dict | list):
            return self.post(path, json=body, params=options, headers=headers)
        return self.post(path, content=body, params=options, headers={"content-type": "text/csv", **(headers or {})})

    def learn(self, model, stream, body, **options):
        return ok(self.send_events(model, stream, body, wait=True, timeout_seconds=200, **options), 200)

    def read(self, path, **options):
        return ok(self.get(f"/v1/models/{path}", params=options))


@contextlib.contextmanager
def serving(redis_url, **settings):
    app = create_app(Settings(redis_url=redis_url, **settings))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: app.state.gateway.warm, 300, pause=0.005)
            with Http(base_url=url, timeout=220, trust_env=False, verify=False) as http:
                yield http
        finally:
            server.should_exit = True
            thread.join()

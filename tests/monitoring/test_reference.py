"""Getting in: tokens, a proxy's prefix, the first command and the API reference, in a real browser."""

import contextlib
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from playwright.sync_api import expect

from tests.monitoring.browser import chromium, page, tab
from tests.service.harness import ok, refused, serving
from tests.support.processes import require
from tests.workers.harness import training

__all__ = ["chromium", "page", "tab"]

PREFIX = "/tools/bptt"


@contextlib.contextmanager
def proxy(upstream):
    """Serves the gateway under a prefix, of which it tells it nothing. Yields that address."""
    strays = []

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                strays.append(self.path)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            try:
                path = self.path.removeprefix(PREFIX)
                answer = client.request(self.command, path, headers=self.headers.items(), content=body)
            except httpx.TransportError:
                return self.send_error(502)
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(answer.content)

        do_GET = do_POST = forward

    with (
        httpx.Client(base_url=upstream, trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server,
    ):
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{PREFIX}"
        finally:
            server.shutdown()
    assert strays == []


def execute(page, operation, media_type=None):
    """Send an operation's form as it stands, and return the response."""
    form = page.locator(f".opblock[id$='-{operation}']")
    if not form.locator(".execute").count():
        for other in page.locator(".is-open .opblock-summary-control[aria-expanded=true]").all():
            other.click()  # Each open form is drawn again at every change.
        form.locator(".opblock-summary-control").click()
        form.locator(".try-out__btn").click()
    if media_type:
        form.locator("[aria-label='Request content type']").select_option(media_type)
    with page.expect_response(lambda response: "/v1/" in response.url, timeout=120_000) as answer:
        form.locator(".execute").click()
    return answer.value


def test_a_token_is_asked_for_and_all_works_under_a_prefix(page, redis_url):
    with contextlib.ExitStack() as gateway:
        http = gateway.enter_context(serving(redis_url, api_token="writer", read_token="reader"))
        assert {http.get(path).status_code for path in ("/openapi.json", "/metrics")} == {401}
        with proxy(http.base_url) as url:
            page.goto(f"{url}/docs")
            for token, then in (("wrong", "#wrong-token"), ("reader", "#docs .opblock >> nth=0")):
                page.get_by_label("Token").fill(token)
                page.keyboard.press("Enter")
                expect(page.locator(then)).to_be_visible()
            assert execute(page, "list_models").json()["models"] == []

            page.get_by_role("link", name="Dashboard").click()
            expect(page.locator("#empty")).to_be_visible()
            command = page.locator("#first-command").inner_text().replace("curl", require("curl"))
            subprocess.run(command, shell=True, env={"BPTT_API_TOKEN": "writer"}, check=True, capture_output=True)
            expect(page.locator("#figures")).to_contain_text("Backlog8")
            expect(page.locator("#stream-notice")).to_contain_text("has been processed yet")
            expect(page.locator("#trouble")).to_contain_text("No trainer")
            assert "reader" not in page.url

            page.get_by_role("link", name="API").click()
            expect(page.locator("#docs")).to_contain_text("Post Stream Events")
            gateway.close()
            expect(page.locator("#connection")).to_have_text("offline")
            expect(page.locator("#trouble")).to_contain_text("HTTP 502")
            page.goto("about:blank")


def test_every_prefilled_body_works_as_it_stands(page, http, redis_url):
    paths = ok(http.get("/openapi.json"))["paths"].values()
    untried = {
        (operation["operationId"], media_type)
        for methods in paths
        for operation in methods.values()
        for media_type, content in operation.get("requestBody", {}).get("content", {}).items()
        if content["schema"].get("format") != "binary"
    }
    page.goto(str(http.base_url.join("/docs")))

    def send(operation, media_type="application/json"):
        untried.discard((operation, media_type))
        answer = execute(page, operation, media_type)
        assert answer.ok, (operation, media_type, answer.text())

    with training(redis_url, make_engine=None):
        send("create_model")
        for operation in ("post_stream_events", "post_events"):
            for media_type in ("application/json", "text/csv", "application/x-ndjson"):
                send(operation, media_type)
        send("change_model")
        http.learn("example", "north", {"time": "2026-01-01T06:00:00Z", "load": 36.0})
        refused(http.post("/v1/models/example/restore", json={"snapshot": "newest"}), 404, "no snapshot yet")
        send("save_snapshot", None)
        send("restore_snapshot")
        send("delete_streams")
        send("add_mute")
        for media_type in ("application/json", "text/csv", "application/x-ndjson"):
            send("predict", media_type)
    assert untried == set()

    model = http.read("example")
    assert (model["streams"], model["events_processed"]) == (3, 13)
    assert model["spec"]["learning"] and model["spec"]["expire_after_seconds"] is None


def test_only_the_dashboards_own_files_are_served(http):
    for name in ("absent.js", "..%2F__init__.py", "%2E%2E", "widgetbundle.js"):
        assert http.get(f"/static/{name}").status_code == 404

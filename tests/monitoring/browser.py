"""Chromium, as fixtures, and reading what the dashboard shows in it."""

import contextlib
import re
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import require

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium"), args=FLAGS)


@contextlib.contextmanager
def _watched(page):
    """Fails on a script's error, a blocked resource or a request beyond loopback."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: re.match(r"http://127\.0\.0\.1:|data:|blob:", request.url) or faults.append(request),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.goto("about:blank")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


@pytest.fixture(scope="module")
def tab(chromium):
    """One for all tests, since a new one takes seconds to start and to compile the libraries."""
    # A zone that no model has: the page must not show the browser's own clock.
    return chromium.new_page(viewport={"width": 1400, "height": 900}, timezone_id="Asia/Tokyo")


@pytest.fixture
def page(tab):
    with _watched(tab) as page:
        yield page


@pytest.fixture
def phone(chromium):
    with _watched(chromium.new_page(viewport={"width": 360, "height": 700}, has_touch=True, is_mobile=True)) as page:
        yield page


def place(page):
    """What the link says."""
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def traces(page, chart="history-chart"):
    """What a chart draws, by name."""
    page.locator(f"#{chart} .trace").first.wait_for(state="attached")
    return {trace["name"]: trace for trace in page.evaluate("(id) => document.getElementById(id).data", chart)}

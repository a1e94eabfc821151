import re
import subprocess
from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.harness import ok, serving
from tests.support.processes import require
from tests.support.series import hours, wave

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
MARKUP = '<img src=x onerror="document.title=1"><b id=planted>/#?&%41</b>'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    """Fails its test on a script's error, a blocked resource or a request beyond loopback."""
    page, faults = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on(
        "request", lambda request: re.match(r"http://127\.0\.0\.1:|data:|blob:", request.url) or faults.append(request)
    )
    yield page
    page.close()
    assert faults == []


def learn(service, model, stream, body):
    path = f"/v1/models/{quote(model, safe='')}/streams/{quote(stream, safe='')}"
    ok(service.http.post(f"{path}/events?wait=true", json=body), 200)
    return path


def traces(page, chart, wanted):
    """What a chart draws, by name, once it has a trace of the wanted name."""
    script = "([id, name]) => document.getElementById(id).data?.some((trace) => trace.name === name)"
    page.locator(f"#{chart} .trace").first.wait_for(state="attached")
    assert page.evaluate(script, [chart, wanted])
    return {trace["name"]: trace for trace in page.evaluate("(id) => document.getElementById(id).data", chart)}


def test_a_models_page_shows_what_the_api_answers_and_follows_it(page, service):
    values = wave(1500)
    values[1450] = 99
    learn(service, "dash", "calm", {"time": hours(40), "load": wave(40)})
    path = learn(service, "dash", "spiky", {"time": hours(1500), "load": values})
    gradients, forecast = ok(service.http.get("/v1/models/dash/gradients")), ok(service.http.get(f"{path}/forecast"))

    page.goto(f"{service.url}/#model=dash")
    expect(page.locator("#models [aria-current=true]")).to_have_text(
        re.compile(r"dashreadyskill [+-]?\d\.\d\dbacklog 0")
    )
    expect(page.locator("#advice")).to_have_text(gradients["advice"])
    expect(page.locator("#layers .name")).to_have_text(list(gradients["by_layer"]))
    expect(page.locator("#norm-chart")).to_contain_text("clip")
    assert traces(page, "norm-chart", "norm")["norm"]["y"] == [point["norm"] for point in gradients["history"]]
    assert traces(page, "lag-chart", "gradient")["gradient"]["y"] == gradients["by_lag"]
    assert traces(page, "loss-chart", "loss")["loss"]["y"] == [point["loss"] for point in gradients["history"]]

    page.get_by_label("Search streams").fill("SPI")
    expect(page.locator("#streams .name")).to_have_text(["spiky"])
    page.locator("#streams a").click()
    expect(page.locator("#stream-name")).to_have_text("spiky")
    drawn, outlook = traces(page, "forecast-chart", "forecast"), forecast["columns"]["load"]
    assert drawn["actual"]["y"] == pytest.approx(values[-240:])
    assert (drawn["forecast"]["x"], drawn["forecast"]["y"]) == (forecast["time"], outlook["median"])
    assert drawn["10\N{EN DASH}90%"]["y"] == outlook["quantiles"]["0.9"]
    assert 99 in drawn["anomaly"]["y"]

    learn(service, "dash", "spiky", {"time": hours(1800)[1500:], "load": wave(1800)[1500:]})
    expect(page.locator("#figures")).to_contain_text("Events1,840")
    page.locator("#throughput-chart .trace").wait_for(state="attached")
    page.locator("#anomalies a", has_text="99, not").click()
    expect(page.locator("#anomalies [aria-current=true]")).to_be_visible()
    assert 99 in traces(page, "forecast-chart", "anomaly")["anomaly"]["y"]

    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 360)


def test_names_and_categories_stay_text(page, service):
    model, number, category = f"m{MARKUP}", f"n{MARKUP}", f"c{MARKUP}"
    spec = {"targets": [number, category], "categorical": [category]}
    ok(service.http.put(f"/v1/models/{quote(model, safe='')}", json=spec))
    learn(service, model, MARKUP, {number: [*wave(600), 99], category: [MARKUP] * 601})

    page.goto(f"{service.url}/#{urlencode({'model': model})}")
    expect(page.locator("#model-name")).to_have_text(model)
    expect(page.locator("#anomalies .name").first).to_have_text(MARKUP)
    page.locator("#streams a").click()
    expect(page.locator("#stream-name")).to_have_text(MARKUP)
    assert traces(page, "forecast-chart", "actual")["actual"]["y"][-1] == 99
    page.get_by_label("Column").select_option(category)
    expect(page.locator("#next-bars .name").first).to_have_text(MARKUP)
    assert page.locator("#planted, main img").count() == 0
    assert page.title() == f"{model} · bptt"


def test_a_token_is_asked_for_and_the_first_command_works(page, redis_url):
    with serving(redis_url, api_token="writer", read_token="reader") as http:
        assert {http.get(path).status_code for path in ("/docs", "/openapi.json", "/metrics")} == {401}
        page.goto(str(http.base_url))
        for token, then in (("wrong", "#wrong-token"), ("reader", "#empty")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator(then)).to_be_visible()

        command = page.locator("#first-command").inner_text().replace("curl", require("curl"))
        subprocess.run(command, shell=True, env={"BPTT_API_TOKEN": "writer"}, check=True, capture_output=True)
        expect(page.locator("#figures")).to_contain_text("Backlog8")
        expect(page.locator("#trouble")).to_contain_text("No trainer")
        assert "reader" not in page.url

        page.get_by_role("link", name="API").click()
        page.get_by_text("List Models").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"first"')
    expect(page.locator("#connection")).to_have_text("offline")


def test_docs_work_offline(page, http):
    page.goto(f"{http.base_url}/docs")
    expect(page.locator("#docs")).to_contain_text("Post Stream Events")


@pytest.mark.parametrize("name", ["absent.js", "..%2F__init__.py", "%2E%2E", "widgetbundle.js"])
def test_only_the_dashboards_own_files_are_served(service, name):
    assert service.http.get(f"/static/{name}").status_code == 404

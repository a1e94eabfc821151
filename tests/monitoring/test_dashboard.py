"""Investigating in the dashboard, in a real browser."""

import re
from datetime import datetime
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import redis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests.engine.scoring.watching import QUICK
from tests.monitoring.browser import chromium, page, phone, place, tab, traces
from tests.service.harness import ok, serving
from tests.support.load import LIGHT
from tests.support.processes import wait_until
from tests.support.series import hours, wave
from tests.workers.harness import training

__all__ = ["chromium", "page", "phone", "tab"]

MARKUP = '<img src=x onerror="document.title=1"><b id=planted>/#?&%41</b>'
STEPS, GONE_SPIKE, KEPT_SPIKE = 9000, 600, 8000
HOSTS = 60


@pytest.fixture(scope="module")
def http(redis_socket):
    """A gateway and a trainer for all these tests, each of which names its own models."""
    url = f"unix://{redis_socket}"
    with redis.Redis.from_url(url) as store:
        store.config_set("maxmemory", 0)
        store.flushall()
    with serving(url) as client, training(url, make_engine=None):
        yield client
        for model in ok(client.get("/v1/models"))["models"]:
            ok(client.delete(f"/v1/models/{quote(model['name'], safe='')}"))


@pytest.fixture(scope="module")
def pascals(http):
    """The values of the stream `boiler` in the model `plant`, which has outgrown its history."""
    values = (101_290 + 3 * np.array(wave(STEPS))).round()
    values[[GONE_SPIKE, KEPT_SPIKE]] = 101_341, 101_399
    ok(http.put("/v1/models/plant", json={"learning": False, "training": {"window_steps": 512}}))
    http.learn("plant", "boiler", {"time": hours(STEPS), "pascal": values.tolist()})
    return values


@pytest.fixture(scope="module")
def fleet(http):
    """A model with more streams and anomalies than fit a page."""
    rows = {"stream": [], "load": []}
    for host in range(HOSTS):
        rows["stream"] += [f"host-{host}"] * 300
        rows["load"] += [*wave(280, host), 20 + host, *wave(300, host)[281:]]
    ok(http.put("/v1/models/fleet", json=QUICK))
    http.learn("fleet", None, rows)


def visit(page, http, **place):
    page.goto(str(http.base_url.join(f"/#{urlencode(place)}")))


def visit_and_settle(page, http, **place):
    """Until all is drawn, what comes in moves what is there, and a click can miss."""
    visit(page, http, **place)
    traces(page)
    expect(page.locator("[aria-busy=true]:visible")).to_have_count(0)


def expect_steps(page, first, last):
    def drawn():
        steps = traces(page)["actual"]["x"]
        return steps[0], steps[-1]

    wait_until(lambda: drawn() == (first, last))


def test_a_models_page_shows_what_the_api_answers_and_follows_it(page, http):
    values = wave(1500)
    values[1450] = 99
    ok(http.put("/v1/models/dash", json=LIGHT | {"horizon": 24}))
    http.learn("dash", "calm", {"time": hours(40), "load": wave(40)})
    http.learn("dash", "spiky", {"time": hours(1500), "load": values})
    gradients, forecast = http.read("dash/gradients"), http.read("dash/streams/spiky/forecast")

    visit_and_settle(page, http, model="dash")
    expect(page.locator("#models [aria-current=true]")).to_have_text(re.compile(r"dash.+skill [+-]?\d\.\d\dbacklog 0"))
    expect(page.locator("#advice")).to_have_text(gradients["advice"])
    expect(page.locator("#layers .name")).to_have_text(list(gradients["by_layer"]))
    expect(page.locator("#norm-chart")).to_contain_text("clip")
    assert traces(page, "norm-chart")["norm"]["y"] == [point["norm"] for point in gradients["history"]]
    assert traces(page, "lag-chart")["gradient"]["y"] == gradients["by_lag"]
    assert traces(page, "loss-chart")["loss"]["y"] == [point["loss"] for point in gradients["history"]]

    page.get_by_label("Search streams").fill("SPI")
    expect(page.locator("#streams .name")).to_have_text(["spiky"])
    page.locator("#streams a").click()
    expect_steps(page, 1260, 1499)
    drawn, outlook = traces(page), forecast["columns"]["load"]
    assert drawn["actual"]["y"] == pytest.approx(values[-240:])
    assert (drawn["forecast"]["x"], drawn["forecast"]["y"]) == (list(range(1500, 1524)), outlook["median"])
    assert drawn["10\N{EN DASH}90%"]["y"] == outlook["quantiles"]["0.9"]
    assert 99 in drawn["anomaly"]["y"]

    http.learn("dash", "spiky", {"time": hours(1800)[1500:], "load": wave(1800)[1500:]})
    expect(page.locator("#figures")).to_contain_text("Events1,840")
    expect_steps(page, 1560, 1799)
    assert traces(page, "throughput-chart")


def test_an_anomaly_shows_its_own_steps_or_says_that_they_are_gone(page, http, pascals):
    visit_and_settle(page, http, model="plant")
    page.locator("#anomalies a", has_text="101,399").click()
    expect_steps(page, KEPT_SPIKE - 120, KEPT_SPIKE + 120)
    assert traces(page)["anomaly"]["y"] == [101_399]
    expect(page.locator("#steps [aria-current=true]")).to_contain_text("2024-11-29 08:00 UTC101,399")

    old = page.locator("#anomalies a", has_text="2024-01-26 00:00 UTC")
    expect(old).to_contain_text(re.compile(r"pascal 101,341, expected 101,3[12]\d"))
    old.click()
    expect(page.locator("#stream-notice")).to_contain_text("Step 600 and those before it are gone")
    expect(page.locator("#history-chart")).to_be_hidden()
    expect(page.locator("#steps")).to_be_hidden()

    page.get_by_role("link", name="Show the newest steps").click()
    expect_steps(page, STEPS - 240, STEPS - 1)


def test_the_whole_history_can_be_reached_and_the_link_holds_the_view(page, http, pascals):
    oldest = http.read("plant/streams/boiler/scores", limit=1)["step"][0]
    visit_and_settle(page, http, model="plant", stream="boiler", **{"from": 7000, "to": 7199})
    expect_steps(page, 7000, 7199)
    for button, view in (("Earlier", (6900, 7099)), ("Zoom out", (6800, 7199)), ("Later", (7000, 7399))):
        page.get_by_role("button", name=button).click()
        expect_steps(page, *view)
    page.go_back()
    expect_steps(page, 6800, 7199)

    page.get_by_role("button", name="All", exact=True).click()
    expect_steps(page, oldest, STEPS - 1)
    expect(page.get_by_role("button", name="Earlier")).to_be_disabled()

    box = page.locator("#history-chart .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=4)
    page.mouse.up()
    wait_until(lambda: "from" in place(page))
    first, last = int(place(page)["from"]), int(place(page)["to"])
    assert (first, last) == pytest.approx(oldest + (STEPS + 24 - oldest) * np.array([1 / 4, 1 / 2]), abs=20)
    page.reload()
    expect_steps(page, first, last)
    assert traces(page)["actual"]["y"] == pascals[first : last + 1].tolist()

    page.get_by_label("Go to a time").fill(hours(STEPS)[7777][:14] + "30")
    page.keyboard.press("Enter")
    expect_steps(page, 7777 - 120, 7777 + 120)


def test_what_is_missing_is_named_and_never_swapped(page, http, pascals):
    for fields, notice in (
        ({"model": "plnat"}, "There is no model “plnat”"),
        ({"model": "x" * 300}, "There is no model “xxx"),
        ({"model": "plant", "stream": "bolier"}, "There is no stream “bolier”"),
        ({"model": "plant", "stream": ".."}, "A browser cannot ask for a stream named “..”"),
        ({"model": "plant", "stream": "boiler", "column": "bar"}, "There is no predicted column “bar”"),
    ):
        visit(page, http, **fields)
        expect(page.get_by_text(notice)).to_be_visible()
        expect(page.locator("#history-chart")).to_be_hidden()
        assert place(page) == fields
    visit(page, http, model="plant", stream="boiler", step=20_000)
    expect(page.locator("#stream-notice")).to_contain_text("has only reached step 8,999")

    ok(http.put("/v1/models/brief", json={}))
    visit(page, http, model="brief")
    expect(page.locator("#stream-name")).to_have_text("No stream yet")
    ok(http.delete("/v1/models/brief"))
    expect(page.locator("#missing-model")).to_contain_text("There is no model “brief”")
    expect(page.locator("#model")).to_be_hidden()
    http.learn("brief", "again", {"y": [1.5, 2.5]})
    expect_steps(page, 0, 1)


def test_every_stream_and_anomaly_can_be_reached_worst_first(page, http, fleet):
    visit_and_settle(page, http, model="fleet")
    page.get_by_label("Sort anomalies").select_option("Worst")
    page.get_by_label("Sort streams").select_option("Worst skill")
    for kind, field, sort in (("streams", "name", "skill"), ("anomalies", "stream", "score")):
        names = [each[field] for each in http.read(f"fleet/{kind}", sort=sort)[kind]]
        assert 50 < len(names) <= 100
        expect(page.locator(f"#{kind} .name")).to_have_text(names[:50])
        page.get_by_role("button", name=f"Next {kind}").press("Enter")  # Charts that load can move it under a click.
        expect(page.locator(f"#{kind} .name")).to_have_text(names[50:])
        expect(page.get_by_role("button", name=f"Next {kind}")).to_be_disabled()

    page.get_by_label("Search streams").fill("host-17")
    expect(page.locator("#streams .name")).to_have_text(["host-17"])
    page.locator("#streams a").click()
    page.get_by_label("Show anomalies of").select_option("This stream")
    expect(page.locator("#anomalies .name")).to_have_text(["host-17"])


def test_incidents_come_first_and_are_shaded_as_mutes_are(page, http):
    ok(http.put("/v1/models/paged", json=QUICK))
    ok(http.post("/v1/models/paged/mutes", json={"from": hours(400)[200], "to": hours(400)[210]}))
    for stream, outage in (("calm", np.s_[:0]), ("down", np.s_[390:]), ("back", np.s_[300:305])):
        values = np.array(wave(400))
        values[outage] = 0
        http.learn("paged", stream, {"time": hours(400), "y": values.tolist()})

    def shaded():
        shapes = page.evaluate("document.getElementById('history-chart').layout?.shapes") or []
        return {shape["name"]: (shape["x0"] + 0.5, shape["x1"] + 0.5) for shape in shapes if "name" in shape}

    visit_and_settle(page, http, model="paged")
    expect(page.locator("#streams a").first).to_contain_text("downincident")
    expect(page.locator("#anomalies a")).to_contain_text([re.compile("^down.*open$"), re.compile("^back.*lasted 5 h$")])
    wait_until(lambda: shaded() == {"incident": (390, 400), "muted": (200, 210)})
    page.get_by_text("1 mute").click()
    expect(page.locator("#mute-list")).to_have_text("2024-01-09 08:00 UTC to 2024-01-09 18:00 UTC: all streams")
    page.locator("#anomalies a").last.click()
    wait_until(lambda: shaded().get("incident") == (300, 305))


def test_an_exploding_model_is_marked_and_comes_first(page, http, pascals):
    reckless = {"learning_rate": 10, "optimizer": "sgd", "clip_norm": 1000}
    ok(http.put("/v1/models/wild", json={"horizon": 1, "network": {"cell": "elman"}, "training": reckless}))
    http.learn("wild", "s", {"y": wave(3000)})
    visit(page, http)
    expect(page.locator("#models a").first).to_contain_text("wildexploding")
    expect(page.locator("#model-status")).to_have_class("badge bad")
    expect(page.locator("#concerns")).to_contain_text(http.read("wild/gradients")["advice"])


def test_events_and_outcomes_are_named(page, http):
    spec = {"targets": ["event"], "outcomes": ["fraud", "basket"], "categorical": ["event", "fraud"], **LIGHT}
    ok(http.put("/v1/models/shop", json=spec))
    events = ["login", "search", "pay"] * 300 + ["refund"]
    rows = {"event": events, "fraud": ["no"] * 900 + ["yes"], "basket": [1.5, 2.5, 3.5] * 300 + [None]}
    http.learn("shop", "web", rows, end_sequence=True)

    visit(page, http, model="shop")
    expect(page.locator("#history-chart .ytick")).to_have_text(["(the end)", "login", "pay", "refund", "search"])
    expect(page.locator("#steps td:nth-child(2)")).to_have_text([*events[-6:], "(the end)"])
    expect(page.locator("#choices .name").first).to_have_text(re.compile("login|search|pay"))
    page.get_by_label("Column", exact=True).select_option("fraud")
    expect(page.locator("#history-chart .ytick")).to_have_text(["no", "yes"])
    page.locator("#columns").get_by_role("link", name="basket").click()
    expect(page.locator("#steps th")).to_contain_text(["basket"])
    assert traces(page)["expected"]["y"] == http.read("shop/streams/web/scores")["columns"]["basket"]["expected"][-240:]


def test_each_column_has_its_own_skill(page, http):
    walk = np.random.default_rng(0).normal(size=800).cumsum()
    ok(http.put("/v1/models/pair", json={"learning": False, "seasons": [24]}))
    http.learn("pair", "s", {"tide": wave(800), "walk": walk.tolist()})
    skills = http.read("pair/streams/s")["skill_by_column"]
    assert abs(skills["tide"] - skills["walk"]) > 0.02
    visit(page, http, model="pair")
    expect(page.locator("#columns td:first-child")).to_have_text(["tide", "walk", "The whole stream"])
    shown = page.locator("#columns td:last-child").all_inner_texts()
    assert list(map(float, shown[:2])) == [round(skill, 2) for skill in skills.values()]


def test_times_with_offsets_totals_and_predicted_outcomes_are_shown(page, http, pascals):
    def in_berlin(route):
        answer = route.fetch().json()
        times = (datetime.fromisoformat(time).astimezone(ZoneInfo("Europe/Berlin")) for time in answer["time"])
        answer["time"] = [time.isoformat() for time in times]
        if "first_step" in answer:
            answer["columns"]["pascal"] |= outlook
        route.fulfill(json=answer)

    outlook = {"mean": [101_320.5] * 24, "total": {"mean": 2_431_692, "quantiles": {"0.1": 2.4e6, "0.9": 2.5e6}}}
    page.route(re.compile("/(scores|forecast)"), in_berlin)
    clocks_go_back = hours(STEPS).index("2024-10-27T01:00:00Z")
    visit(page, http, model="plant", stream="boiler", step=clocks_go_back)
    expect(page.locator("#steps")).to_contain_text(re.compile(r"2024-10-27 02:00 \+02:00.*2024-10-27 02:00 \+01:00"))
    expect(page.locator("#estimate")).to_have_text("2,431,692 · 2,400,000 to 2,500,000 (10\N{EN DASH}90%)")
    midnights = page.evaluate("document.getElementById('history-chart').layout.xaxis.tickvals")
    assert {step % 24 for step in midnights} == {22, 23}
    page.unroute_all(behavior="ignoreErrors")


def test_names_and_categories_stay_text(page, http):
    model, number, category = f"m{MARKUP}", f"n{MARKUP}", f"c{MARKUP}"
    label = "<b>x</b> &lt; %{y}"
    spec = {"targets": [number, category], "categorical": [category], **LIGHT}
    ok(http.put(f"/v1/models/{quote(model, safe='')}", json=spec))
    rows = {number: [*wave(600), 99], category: [label] * 601}
    http.learn(quote(model, safe=""), quote(MARKUP, safe=""), rows)

    visit(page, http, model=model)
    expect(page.locator("#model-name")).to_have_text(model)
    expect(page.locator("#anomalies .name").first).to_have_text(MARKUP)
    expect(page.locator("#stream-name")).to_have_text(MARKUP)
    assert traces(page)["actual"]["y"][-1] == 99
    page.get_by_label("Column", exact=True).select_option(category)
    expect(page.locator("#choices .name").first).to_have_text(label)
    expect(page.locator("#history-chart .ytick")).to_have_text([label])

    def hovered():
        """A redraw takes the label away until the mouse moves again."""
        page.mouse.move(0, 0)
        page.locator("#history-chart .nsewdrag").hover(force=True)
        return "".join(page.locator("#history-chart .hovertext").all_text_contents())

    wait_until(lambda: f"{label}expected {label}" in hovered())
    assert page.locator("#planted, main img").count() == 0
    assert page.title() == f"{model} · bptt"


def test_by_keyboard_the_anomalies_are_near_and_keep_the_focus(page, http, fleet):
    visit(page, http, model="fleet")
    rows = page.locator("#anomalies a")
    expect(rows).to_have_count(50)
    for key in ("Tab", "Enter", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(rows.nth(1)).to_have_attribute("aria-current", "true")
    expect(rows.nth(1)).to_be_focused()

    chosen = rows.nth(1).get_attribute("href")
    http.learn("fleet", "newcomer", {"load": [*wave(280), 99]})
    expect(rows.first).to_contain_text("newcomer")
    expect(page.locator(":focus")).to_have_attribute("href", chosen)

    page.get_by_role("link", name="API").focus()
    for _ in range(5):
        page.keyboard.press("Tab")
        if page.locator("#anomalies :focus").count():
            break
    expect(page.locator("#anomalies :focus")).to_have_count(1)


def test_on_a_phone_a_tap_brings_the_chart_into_view_and_a_swipe_pans_it(phone, http, fleet):
    visit_and_settle(phone, http, model="fleet")
    chart = phone.locator("#history-chart")
    for tapped in ("#streams a", "#anomalies a"):
        phone.locator(tapped).nth(1).evaluate(
            "(row) => row.scrollIntoView({block: row.closest('#streams') ? 'start' : 'end'})"
        )
        expect(chart).not_to_be_in_viewport(ratio=1)
        phone.locator(tapped).nth(1).tap()
        expect(chart).to_be_in_viewport(ratio=1)
    expect(phone.locator("html")).to_have_js_property("scrollWidth", 360)

    touch = phone.context.new_cdp_session(phone)

    def swipe(right, down):
        box = chart.bounding_box()
        for kind, share in (("touchStart", 0), ("touchMove", 0.3), ("touchMove", 0.6), ("touchMove", 1)):
            point = {"x": box["x"] + 100 + share * right, "y": box["y"] + 120 + share * down}
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    expect_steps(phone, 160, 299)
    swipe(100, 0)
    wait_until(lambda: "from" in place(phone))
    swiped, scrolled = place(phone), phone.evaluate("scrollY")
    assert 80 < int(swiped["from"]) < 130
    expect_steps(phone, int(swiped["from"]), int(swiped["to"]))
    swipe(0, 100)
    wait_until(lambda: phone.evaluate("scrollY") < scrolled)
    assert place(phone) == swiped


@pytest.fixture
def call(page, http):
    """Calls a function of one of the page's modules."""
    page.goto(str(http.base_url.join("/static/icon.svg")))
    script = "async ([module, name, values]) => (await import(`/static/${module}.js`))[name](...values)"
    return lambda module, name, *values: page.evaluate(script, [module, name, list(values)])


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.floats(-1e30, 1e30, allow_subnormal=False), st.floats(1e-13, 10))
def test_two_values_are_shown_with_their_difference(call, actual, share):
    expected = actual * (1 + share)
    shown = [float(text.replace(",", "")) for text in call("format", "apart", actual, expected)]
    assert shown == pytest.approx([actual, expected], rel=0, abs=abs(expected - actual) / 10)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 5000), st.integers(0, 5000), st.floats(-1e4, 2e4), st.floats(0, 1e5))
def test_a_move_stays_within_the_history(call, oldest, later, first, width):
    bounds = {"oldest": oldest, "newest": oldest + later, "horizon": 24, "widest": 3000}
    view = call("view", "within", {"from": first, "to": first + width}, bounds)
    assert oldest <= view["from"] < view["to"] <= min(oldest + later + 24, view["from"] + 2999)
    assert call("view", "within", view, bounds) == view

import pytest
import redis

from bptt_engine.diagnosis import DIAGNOSES
from tests.monitoring.prometheus import promtool, scrape
from tests.service.harness import ok, serving
from tests.support.series import wave
from workers.store import connect
from workers.store.traffic import Totals

ODD_NAME = 'metrics "quoted" \\ {é}'


def test_a_trained_models_metrics_agree_with_the_api_and_pass_promtool(service):
    http, path = service.http, f"/v1/models/{ODD_NAME}"
    values = wave(1500)
    values[1400] = 99
    ok(http.put(path, json={"training": {"replay": 1}}))
    ok(http.post(f"{path}/streams/s/events?wait=true", json={"y": values}), 200)
    status, gradients, found = ok(http.get(path)), ok(http.get(f"{path}/gradients")), scrape(http)

    expected = {
        "events_accepted_total": 1500,
        "events_processed_total": 1500,
        "backlog_events": 0,
        "lanes_skipped_total": 0,
        "updates_total": status["updates"],
        "gradient_norm_count": status["updates"],
        "loss": status["loss"],
        "forecast_skill": status["skill"],
        "anomalies_total": ok(http.get(f"{path}/anomalies"))["total"],
    }
    assert {name: found[f"bptt_{name}", ODD_NAME] for name in expected} == expected
    assert expected["updates_total"] and expected["anomalies_total"]
    within_clip = found["bptt_gradient_norm_bucket", "1.0", ODD_NAME]
    assert within_clip + found["bptt_gradient_clipped_total", ODD_NAME] == status["updates"]
    for layer, norm in gradients["by_layer"].items():
        assert found["bptt_layer_gradient_norm", layer, ODD_NAME] == norm
    for lag in (0, 1, 2, 16):
        assert found["bptt_lag_gradient_norm", str(lag), ODD_NAME] == gradients["by_lag"][lag]
    assert [name for name in DIAGNOSES if found["bptt_gradient_diagnosis", name, ODD_NAME]] == [gradients["diagnosis"]]
    assert found["bptt_live_trainers",] >= 1
    assert 0 < found["bptt_redis_memory_used_bytes",] < found["bptt_redis_memory_limit_bytes",]
    promtool("check", "metrics", input=http.get("/metrics").text)


def test_series_do_not_multiply_with_streams_or_paths_and_go_with_their_model(http):
    def send(count):
        ok(http.send_events("m", None, {"stream": [f"s{n}" for n in range(count)], "y": [1.5] * count}))
        http.get(f"/no/such/path/{count}")
        return scrape(http)

    few, many = send(2), send(2000)
    assert few.keys() == many.keys()
    assert (many["bptt_streams", "m"], many["bptt_backlog_events", "m"]) == (2000, 2002)
    ok(http.delete("/v1/models/m"))
    assert not [key for key in scrape(http) if "m" in key]


def test_requests_are_summed_over_gateways_and_restarts(redis_url):
    with serving(redis_url) as first, serving(redis_url, api_token="secret") as second:
        for _ in range(3):
            first.get("/v1/models/absent")
        second.get("/v1/models")
        second.get("/v1/models/absent", headers={"authorization": "Bearer secret"})
    with serving(redis_url) as later:
        found = scrape(later)
    assert [found["bptt_refusals_total", status] for status in ("401", "404", "429")] == [1, 4, 0]
    assert found["bptt_request_duration_seconds_count", "get_model"] == 4
    assert 0 < found["bptt_request_duration_seconds_sum", "get_model"] < 60


@pytest.mark.parametrize("stored_anyway", [False, True])
def test_counts_are_added_once_when_redis_or_its_reply_goes_missing(redis_url, monkeypatch, stored_anyway):
    with connect(redis_url) as client:
        totals, execute = Totals(client), client.execute_command
        totals.add({"a": 1})

        def fail(*words):
            if stored_anyway:
                execute(*words)
            raise redis.ConnectionError

        with monkeypatch.context() as patch:
            patch.setattr(client, "execute_command", fail)
            for _ in range(2):
                with pytest.raises(redis.ConnectionError):
                    totals.add({"a": 10, "b": 1})
        totals.add({"a": 100})
        assert totals.read() == {"a": 121, "b": 2}


def test_a_full_redis_can_be_scraped_and_counts_its_refusals(http, redis_url):
    with connect(redis_url) as client:
        client.config_set("maxmemory", 1)
    assert http.send_events("m", "s", {"y": 1.5}).status_code == 503
    assert scrape(http)["bptt_refusals_total", "503"] == 1

"""What must stay exactly as a release had it, and how far learning may drift from how the release went on."""

from datetime import datetime

import numpy as np

SURPRISE_DRIFT_NATS = 0.05
"""The mean over new steps. Weights lost or misread cost several times this."""
OUTCOME_DRIFT = 0.05
"""As a share of the outcome's standard deviation."""
PROBABILITY_DRIFT = 0.1
LEAST_AGREEMENT = 0.9
STEP_ERROR_RATIO, FORECAST_ERROR_RATIO = 1.3, 2.0
"""A numeric forecaster may be replaced, so only its error counts. That of one forecast is the noisier."""
NOISE_SHARE = 0.15
"""The noise in the recorded series, as a share of their standard deviation. A smaller error is luck."""
LEAST_STEPS = 40
"""Fewer new steps say too little about an error."""


def assert_holds(found, recorded, where=""):
    """All that was recorded is there, exactly. Later releases may answer with more fields."""
    if isinstance(recorded, dict):
        assert found.keys() >= recorded.keys(), where
        for name, value in recorded.items():
            assert_holds(found[name], value, f"{where}/{name}")
    elif isinstance(recorded, list) and recorded and isinstance(recorded[0], dict):
        assert len(found) == len(recorded), where
        for index, pair in enumerate(zip(found, recorded, strict=True)):
            assert_holds(*pair, f"{where}/{index}")
    elif where.endswith("/time") and isinstance(recorded, list):  # Their offsets may differ.
        assert _instants(found) == _instants(recorded), where
    else:
        assert found == recorded, where


def without(answer, *fields):
    if isinstance(answer, list):
        return [without(item, *fields) for item in answer]
    if isinstance(answer, dict):
        return {name: without(value, *fields) for name, value in answer.items() if name not in fields}
    return answer


def assert_went_on_alike(spec, found, recorded, stored_scores, truth):
    """`stored_scores` has each stream's scores as they were stored, and `truth` the rows that its forecast is about."""
    assert found.scores.keys() == recorded.scores.keys()
    for stream, then in recorded.scores.items():
        now, stored = found.scores[stream], stored_scores.get(stream, {"step": []})
        _assert_same_history(now, then, stream)
        is_new = np.array(then["step"]) > max(stored["step"], default=-1)
        _assert_old_steps_keep_their_expected(now, then, ~is_new, stream)
        _assert_steps_alike(spec, now, then, is_new, stream)
        _assert_forecasts_alike(found.forecasts[stream], recorded.forecasts[stream], then, truth.get(stream, {}))


def _assert_same_history(now, then, stream):
    assert (now["step"], _instants(now["time"])) == (then["step"], _instants(then["time"])), stream
    for name, column in then["columns"].items():
        assert now["columns"][name]["actual"] == column["actual"], (stream, name)


def _assert_old_steps_keep_their_expected(now, then, is_old, stream):
    for name, column in then["columns"].items():
        # Rows that waited for their interval are scored only when it is known.
        if "expected" in column and is_old.sum() >= LEAST_STEPS:
            assert _at(now["columns"][name]["expected"], is_old) == _at(column["expected"], is_old), (stream, name)


def _assert_steps_alike(spec, now, then, is_new, stream):
    if is_new.sum() < LEAST_STEPS:
        return
    for name in [*spec["targets"], *spec["outcomes"]]:
        ours, theirs = (_at(scores["columns"][name]["expected"], is_new) for scores in (now, then))
        if name in spec["categorical"]:
            agreement = np.mean([one == other for one, other in zip(ours, theirs, strict=True)])
            assert agreement >= LEAST_AGREEMENT, (stream, name)
            continue
        actual = _at(then["columns"][name]["actual"], is_new)
        spread = np.nanstd(np.array(actual, float))
        assert ours.count(None) <= theirs.count(None), (stream, name)
        if name in spec["outcomes"]:
            assert _distance(ours, theirs) <= OUTCOME_DRIFT * spread, (stream, name)
        else:
            bar = max(_distance(theirs, actual), NOISE_SHARE * spread)
            assert _distance(ours, actual) <= STEP_ERROR_RATIO * bar, (stream, name)
    if spec["targets"] and set(spec["targets"]) <= set(spec["categorical"]):
        assert _distance(_at(now["surprise"], is_new), _at(then["surprise"], is_new)) <= SURPRISE_DRIFT_NATS, stream


def _assert_forecasts_alike(now, then, scores, truth):
    assert now["first_step"] == then["first_step"]
    assert _instants(now["time"]) == _instants(then["time"])
    for name, column in then["columns"].items():
        ours = now["columns"][name]
        if "next" in column:
            chances = {choice["value"]: choice["probability"] for choice in ours["next"]}
            for choice in column["next"]:
                assert abs(chances.get(choice["value"], 0) - choice["probability"]) <= PROBABILITY_DRIFT, name
        elif "median" in column:
            assert ours["quantiles"].keys() == column["quantiles"].keys()
            assert len(ours["median"]) == len(column["median"]) and None not in ours["median"]
            if name in truth:
                spread = np.nanstd(np.array(scores["columns"][name]["actual"][-LEAST_STEPS:], float))
                bar = max(_distance(column["median"], truth[name]), NOISE_SHARE * spread)
                assert _distance(ours["median"], truth[name]) <= FORECAST_ERROR_RATIO * bar, name


def _at(cells, chosen):
    return [cell for cell, is_chosen in zip(cells, chosen, strict=True) if is_chosen]


def _distance(these, those):
    return np.nanmean(np.abs(np.array(these, float) - np.array(those, float)))


def _instants(times):
    return times and [time and datetime.fromisoformat(time) for time in times]

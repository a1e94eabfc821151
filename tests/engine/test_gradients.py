"""However gradients are made to travel through time, they are the gradient."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from bptt_engine import Learner, ModelSpec
from bptt_engine.state.report import Report
from bptt_engine.state.snapshot import take_snapshot
from bptt_engine.towers.base import Windows
from bptt_engine.towers.series import head
from bptt_engine.training import bptt, gradients, rtrl

STEPS, HORIZON = 40, 4
ROLES = {
    "events": {
        "targets": ["event"],
        "covariates": ["heat"],
        "outcomes": ["cost", "shift"],
        "categorical": ["event", "shift"],
    },
    "series": {"targets": ["load"], "covariates": ["heat", "shift"], "categorical": ["shift"], "seasons": [6]},
}
CELLS = ["lstm", "gru", "elman", "lru"]
every_tower = pytest.mark.parametrize("tower", ROLES)


def events(steps, seed=0):
    rng = np.random.default_rng(seed)
    holes = np.where(rng.random((2, steps)) < 0.15, np.nan, 0)
    return {
        "load": np.sin(np.arange(steps)) + rng.normal(size=steps) + holes[0],
        "heat": rng.normal(size=steps),
        "cost": rng.normal(size=steps) + holes[1],
        "event": rng.choice(list("abc"), steps),
        "shift": rng.choice(["day", "night"], steps),
    }


def new_learner(tower, network, **training):
    spec = {"interval": "event", "horizon": HORIZON, "network": {"hidden_size": 5, **network}}
    return Learner(ModelSpec(**ROLES[tower], **spec, training={"replay": 0, "optimizer": "sgd", **training}))


def observe(learner, columns, stream="s", **options):
    learner.observe(stream, {name: columns[name] for name in learner.spec.columns}, **options)


def randomize_heads(network):
    """They start at zero, where no gradient reaches the recurrent layers."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        if not name.startswith(("core.", "embeddings.")):
            weight.data.normal_(0, 0.3, generator=generator)


def rows_of(learner, tower, lengths):
    """Whole sequences of the learner's first streams, encoded from their beginning."""
    parts, lengths = learner._parts, np.array(lengths)
    rows, first = parts.cache.rows(np.arange(len(lengths))), np.zeros_like(lengths)
    encoded = parts.model.towers[0].encode(parts.cache, "training", rows, first, lengths, first)
    state = np.zeros((len(lengths), parts.model.training[tower].core.state_size))
    return Windows(encoded, lengths, first, state)


@cache
def snapshot(tower, **network):
    learner = new_learner(tower, network, method="full")
    observe(learner, events(60, seed=9), end_sequence=True)
    learner._flush()
    return take_snapshot(learner.spec, learner._memory)


def settled(tower, network, **training):
    """A learner that knows the columns' scales and labels, with random heads, and that has no stream yet."""
    learner = new_learner(tower, network, **training)
    learner.restore(snapshot(tower, **network))
    randomize_heads(learner._parts.model.training[tower])
    return learner


def sequences(tower, lengths=(STEPS, STEPS - 13), **network):
    """A network in float64, and two sequences of different lengths."""
    learner = settled(tower, network, method="full")
    for stream, length in enumerate(lengths):
        observe(learner, events(length + HORIZON, seed=stream), stream=str(stream))
    windows = rows_of(learner, tower, lengths)
    return learner._parts.model.training[tower].double(), windows


def gradient(network, loss):
    named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def whole(network, windows, recompute_steps=None):
    return gradient(network, bptt.forward(network, windows, recompute_steps).loss.total)


def summed(parts):
    return {name: sum(part[name] for part in parts) for name in parts[0]}


def assert_same(found, expected, tolerance=1e-10):
    assert all(values.abs().max() > 1e-4 for values in expected.values())
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_slope(weight, found, loss, step=1e-6):
    """Central differences along random directions, each of which tests every element at once."""
    generator, start = torch.Generator().manual_seed(1), weight.detach().clone()
    for _ in range(2):
        direction, ends = torch.randn(weight.shape, dtype=weight.dtype, generator=generator), []
        for shift in (step, -step):
            weight.data.copy_(start + shift * direction)
            ends.append(loss())
        weight.data.copy_(start)
        assert float((found * direction).sum()) == pytest.approx((ends[0] - ends[1]) / (2 * step), rel=1e-5, abs=1e-7)
        assert abs(ends[0] - ends[1]) > 1e-4 * step


@pytest.mark.parametrize("readout", ["moore", "mealy"])
@pytest.mark.parametrize("cell", CELLS)
def test_the_event_tower_agrees_with_finite_differences(cell, readout):
    network, windows = sequences("events", cell=cell, layers=2, readout=readout)
    for name, found in whole(network, windows).items():
        assert_slope(network.get_parameter(name), found, lambda: bptt.forward(network, windows).loss.by_lane.sum())


@torch.no_grad()
def series_outputs(network, windows):
    inputs = network.read(windows.rows)
    hidden, _ = network.core.run(inputs, torch.from_numpy(windows.state), windows.lengths)
    return network.head(hidden, inputs).numpy()


def series_loss(network, windows, outputs):
    paths = network.paths.detach().numpy()
    return head.loss_and_gradients(outputs, paths, windows.rows, windows.lengths, windows.skips)[0].sum()


@pytest.mark.parametrize("readout", ["moore", "mealy"])
@pytest.mark.parametrize("cell", CELLS)
def test_the_series_tower_agrees_with_finite_differences(cell, readout):
    """By design, the median learns from its absolute error alone, and the band around a median that stands still."""
    network, windows = sequences("series", cell=cell, layers=2, readout=readout)
    fixed, widths = series_outputs(network, windows), np.s_[..., HORIZON : 2 * HORIZON]

    def loss():
        moved_median, moved_band = series_outputs(network, windows), fixed.copy()
        moved_band[widths], moved_median[widths] = moved_median[widths], -1e8
        return absolute_error(network, windows, moved_median) + series_loss(network, windows, moved_band)

    found = whole(network, windows)
    for name in found.keys() - {"paths"}:
        assert_slope(network.get_parameter(name), found[name], loss)


def absolute_error(network, windows, outputs):
    """With a band of no width, the band's loss is a fixed share of the median's."""
    return series_loss(network, windows, outputs) / (1 + head.BAND_WEIGHT * head.BAND_SHARE)


def test_the_linear_forecast_learns_from_its_own_error():
    network, windows = sequences("series")
    silent = np.zeros_like(series_outputs(network, windows))
    silent[..., HORIZON : 2 * HORIZON] = -1e8
    assert_slope(network.paths, whole(network, windows)["paths"], lambda: absolute_error(network, windows, silent))


@every_tower
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("recompute_steps", [1, 7])
def test_checkpointing_gives_the_same_gradient(tower, cell, recompute_steps):
    network, windows = sequences(tower, cell=cell, layers=2, readout="mealy")
    windows = replace(windows, skips=np.array([9, 0]))
    assert_same(whole(network, windows, recompute_steps), whole(network, windows))


@every_tower
@pytest.mark.parametrize("cell", CELLS)
def test_windows_that_reach_back_to_the_beginning_add_up_to_full_bptt(tower, cell):
    network, windows = sequences(tower, cell=cell)
    parts = [
        whole(network, replace(windows.steps(0, first + 8, network.margin), skips=np.full(2, first)))
        for first in range(0, STEPS, 8)
    ]
    assert_same(summed(parts), whole(network, windows))


@every_tower
@pytest.mark.parametrize("cell", ["elman", "lru"])
@pytest.mark.parametrize("window_steps", [1, 8])
def test_rtrl_with_fixed_weights_adds_up_to_full_bptt(tower, cell, window_steps):
    network, windows = sequences(tower, cell=cell, readout="mealy")
    network.embeddings.requires_grad_(False)
    state, sensitivity, parts = windows.state, np.zeros((2, rtrl.sensitivity_size(network.core))), []
    for first in range(0, STEPS, window_steps):
        window = windows.steps(first, first + window_steps, network.margin)
        window = replace(window, state=state, sensitivity=sensitivity)
        parts.append(whole(network, window))
        state, sensitivity = bptt.carry(network, window, window.lengths)
    assert_same(summed(parts), whole(network, windows))


# Through the learner, in float32. A learning rate too small to move a weight leaves each update's gradient to read.
STILL = {"learning_rate": 1e-30, "clip_norm": 1e30}


def newest_gradient(tower, cell, steps, end_sequence=False, **training):
    """That of the update for the window that ends at `steps`, and the network."""
    learner = settled(tower, {"cell": cell}, **STILL, **training)
    learner._parts.model.towers[0].note = lambda *_: None  # The columns' scales stand still too.
    columns = events(STEPS + HORIZON)
    count = steps + learner._parts.cache.layout.lookahead * (not end_sequence)
    observe(learner, {name: values[:count] for name, values in columns.items()}, end_sequence=end_sequence)
    network = learner._parts.model.training[tower]
    return {name: weight.grad.clone() for name, weight in network.named_parameters() if weight.requires_grad}, network


def expected_gradient(network, tower, reach_from, first, stop):
    """Of the mean loss from `first` to `stop`, with the state before `reach_from` taken as given."""
    _, windows = sequences(tower, [STEPS], cell=network.core.cell)
    with torch.no_grad():
        start = torch.zeros(1, network.core.state_size)
        state = network.core.run(network.read(windows.rows), start, np.array([reach_from]))[1].numpy()
    window = replace(windows.steps(reach_from, stop, network.margin), state=state, skips=np.array([first - reach_from]))
    loss = bptt.forward(network, window).loss
    return gradient(network, loss.total / loss.targets.sum())


@every_tower
@pytest.mark.parametrize(
    ("cell", "training", "reach_from"),
    [
        ("lstm", {}, 32),
        ("lstm", {"backprop_steps": 11}, 29),
        ("lru", {"backprop_steps": 27}, 13),
        ("lru", {"backprop_steps": 27, "recompute_steps": 5}, 13),
        ("gru", {"backprop_steps": 64}, 0),
        ("elman", {"method": "rtrl"}, 0),
        ("lru", {"method": "rtrl"}, 0),
    ],
)
def test_the_learner_reaches_exactly_as_far_back_as_it_is_told(tower, cell, training, reach_from):
    found, network = newest_gradient(tower, cell, STEPS, window_steps=8, **training)
    assert_same(found, expected_gradient(network, tower, reach_from, STEPS - 8, STEPS), 1e-5)


@every_tower
def test_full_bptt_is_a_truncation_as_long_as_the_sequence(tower):
    full, _ = newest_gradient(tower, "lstm", STEPS, end_sequence=True, method="full")
    truncated, _ = newest_gradient(tower, "lstm", STEPS, end_sequence=True, window_steps=STEPS + 1)
    assert_same(truncated, full, 0)


def test_full_bptt_averages_over_the_steps_that_have_targets():
    spec = ModelSpec(targets=[], covariates=["x"], outcomes=["y"], training={"method": "full", "replay": 0})
    for blanks in (0, 90):
        learner = Learner(spec)
        columns = {"x": np.arange(blanks + 4.0), "y": [None] * blanks + [1.0, -1.0, 1.0, -1.0]}
        learner.observe("s", columns, end_sequence=True)
        assert learner.status()["loss"] == pytest.approx(0.5)  # Each is one unit from the first guess.


def decaying(learner, tower, factor):
    """Make an Elman layer nearly linear, so that gradient shrinks by `factor` with each step back."""
    layer = learner._parts.model.training[tower].core.layers[0]
    (gate,) = layer.gates(layer.weight.data)
    gate.input.normal_(0, 1e-5, generator=torch.Generator().manual_seed(0))
    gate.bias.zero_()
    gate.hidden.copy_(factor * torch.eye(len(gate.hidden)))


@every_tower
@pytest.mark.parametrize(("factor", "context"), [(0.2, 1), (0.6, 5), (0.85, 18), (0.99, 7 * 4)])
def test_auto_reaches_as_far_as_a_twentieth_of_the_gradient_within_its_bound(tower, factor, context):
    learner = settled(tower, {"cell": "elman"}, window_steps=4, backprop_steps="auto", **STILL)
    decaying(learner, tower, factor)
    observe(learner, events(300))
    streams, profile = learner._parts.cache, np.array(learner.gradients()["by_lag"])
    assert streams["trained"][0] - streams["cursor"][0] == context
    np.testing.assert_allclose(profile / profile[0], factor ** np.arange(len(profile)), rtol=0.02)


@every_tower
def test_a_long_lane_is_profiled_at_its_end(tower, monkeypatch):
    network, windows = sequences(tower, cell="lru")
    targets = bptt.forward(network, windows).loss.targets
    everything = gradients.take_profile(network, windows, targets, fresh=2)
    monkeypatch.setattr(gradients, "PROFILE_STEPS", 12)
    ends = gradients.take_profile(network, windows, targets, fresh=2)
    np.testing.assert_allclose(ends.by_lag[:10], everything.by_lag[:10], rtol=1e-9)
    assert len(ends.by_lag) <= 12 < len(everything.by_lag)


def test_the_profile_gets_over_one_burst():
    report, usual = Report(), 0.5 ** np.arange(8)
    for by_lag in (usual, np.full(8, np.inf), *[usual] * 12):
        gradients.note_profile(report, gradients.Profile(by_lag, 1.0, 1.0, 1.0, 1.0))
    np.testing.assert_allclose(report.by_lag, usual, rtol=0.1)

"""However gradients are made to travel through time, they are the gradient."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

from bptt_engine import Learner, ModelSpec
from bptt_engine.models.events.task import EventTask
from bptt_engine.models.forecaster.network import pretrained
from bptt_engine.models.task import Span
from bptt_engine.network.devices import CPU
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import Layout, Progress
from bptt_engine.state.report import Report
from bptt_engine.state.snapshot import Snapshot
from bptt_engine.state.storage import MemoryStorage
from bptt_engine.state.vocabulary import FIRST_LABEL
from bptt_engine.training import health, rtrl
from bptt_engine.training.methods import Carried, Rtrl, method_of
from bptt_engine.training.model import Model
from bptt_engine.training.step import unroll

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
LABELS = {"event": ["a", "b", "c"], "shift": ["day", "night"]}
every_task = pytest.mark.parametrize("task", ROLES)


def events(steps, seed=0):
    rng = np.random.default_rng(seed)
    holes = np.where(rng.random((2, steps)) < 0.15, np.nan, 0)
    return {
        "load": np.sin(np.arange(steps)) + rng.normal(size=steps) + holes[0],
        "heat": rng.normal(size=steps),
        "cost": rng.normal(size=steps) + holes[1],
        **{name: rng.choice(labels, steps) for name, labels in LABELS.items()},
    }


def new_model(task, network, horizon=HORIZON, **training):
    """One that knows the columns' scales and labels. Readouts start at zero, where no gradient passes, so not here."""
    fields = {"interval": "event", "horizon": horizon, "network": {"hidden_size": 5, **network}}
    spec = ModelSpec(**ROLES[task], **fields, training={"replay": 0, "optimizer": "sgd", **training})
    model = Model(spec, Layout(spec), {}, CPU)
    model.stats.moments[:] = 100, 0, 1
    for name in spec.categorical:
        model.recognize(spec.columns.index(name), FIRST_LABEL + len(LABELS[name]))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.network[task].named_parameters():
        if not name.startswith(("core.", "embeddings.")) and not weight.any():
            weight.data.normal_(0, 0.05 if name.startswith(("decoder.", "echo.")) else 0.3, generator=generator)
    return model


def window_of(model, lengths):
    """Sequences of these lengths from their beginning, and their fresh states."""
    (task, _), lengths = model.branches[0], np.array(lengths)
    cache = StreamCache(model.layout, model.core_sizes(), MemoryStorage(), 2**30)
    streams, zeros = cache.fetch(np.arange(len(lengths))), np.zeros_like(lengths)
    for stream, steps in enumerate(lengths + model.spec.horizon):
        for column, name in enumerate(model.spec.columns):
            values = events(steps, seed=stream)[name]
            ids = FIRST_LABEL + np.searchsorted(LABELS[name], values) if name in LABELS else values
            cache.ring[stream, column, :steps] = ids
        cache.position.edit(streams).steps[stream] = steps
    task.start(cache, streams)
    excerpts = task.excerpts(cache, Span(streams, zeros, lengths), zeros, zeros, crowd=1)
    state = torch.zeros(len(lengths), model.network[task.name].core.state_size)
    return task.window(excerpts, CPU), state


def sequences(task, horizon=HORIZON, training=None, **network):
    """In float64: a network, a window with two sequences of different lengths, and their states."""
    model = new_model(task, network, horizon, method="full", **(training or {}))
    window, state = window_of(model, [STEPS, STEPS - 13])
    floats = {name: field.double() for name, field in vars(window).items() if getattr(field, "dtype", 0) == torch.float}
    if task == "series":
        origins = window.sampled.origins
        floats["sampled"] = window.sampled._replace(origins=type(origins)(*(part.double() for part in origins)))
    return model.network[task].double(), replace(window, **floats), state.double()


def skipping(window, steps):
    """A window has no origins among the steps that it skips."""
    if hasattr(window, "sampled"):
        _, at, lanes, _ = window.sampled
        window = replace(window, sampled=window.sampled.within(at >= steps, at, lanes))
    return replace(window, skips=np.full(len(window.lengths), steps))


def gradient(network, loss):
    named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(named, found, strict=True))


def whole(network, window, state, recompute_steps=None):
    return gradient(network, unroll(network, window, state, recompute_steps)[0].total)


def summed(parts):
    return {name: sum(part[name] for part in parts) for name in parts[0]}


def assert_same(found, expected, tolerance=1e-10):
    assert all(values.abs().max() > 1e-4 for name, values in expected.items() if not name.startswith("decoder."))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_slope(weight, found, loss, step=1e-6):
    """Central differences along a random direction, which tests every element at once."""
    generator, start = torch.Generator().manual_seed(1), weight.detach().clone()
    direction, ends = torch.randn(weight.shape, dtype=weight.dtype, generator=generator), []
    for shift in (step, -step):
        weight.data.copy_(start + shift * direction)
        ends.append(loss())
    weight.data.copy_(start)
    assert float((found * direction).sum()) == pytest.approx((ends[0] - ends[1]) / (2 * step), rel=1e-5, abs=1e-7)
    assert abs(ends[0] - ends[1]) > 1e-4 * step


@pytest.mark.parametrize(("cell", "readout"), list(zip(CELLS, ["moore", "mealy"] * 2, strict=True)))
@every_task
def test_the_gradient_that_lbfgs_gets_agrees_with_finite_differences(task, cell, readout):
    network, window, state = sequences(task, training={"optimizer": "lbfgs"}, cell=cell, layers=2, readout=readout)
    for name, found in whole(network, window, state).items():
        assert_slope(network.get_parameter(name), found, lambda: unroll(network, window, state)[0].by_lane.sum())


@every_task
@pytest.mark.parametrize(("cell", "recompute_steps"), list(zip(CELLS, [7, 7, 1, 7], strict=True)))
def test_checkpointing_gives_the_same_gradient(task, cell, recompute_steps):
    network, window, state = sequences(task, cell=cell, layers=2, readout="mealy")
    window = replace(window, skips=np.array([9, 0]))
    assert_same(whole(network, window, state, recompute_steps), whole(network, window, state))


@every_task
@pytest.mark.parametrize("cell", CELLS)
def test_windows_that_reach_back_to_the_beginning_add_up_to_full_bptt(task, cell):
    network, window, state = sequences(task, cell=cell)
    parts = [whole(network, skipping(window.stretch(0, first + 8), first), state) for first in range(0, STEPS, 8)]
    assert_same(summed(parts), whole(network, window, state))


@every_task
@pytest.mark.parametrize("cell", ["elman", "lru"])
@pytest.mark.parametrize("window_steps", [1, 8])
def test_rtrl_with_fixed_weights_adds_up_to_full_bptt(task, cell, window_steps):
    network, window, state = sequences(task, cell=cell, readout="mealy")
    network.embeddings.requires_grad_(False)
    method, parts = Rtrl(ModelSpec()), []
    carried = Carried(state, state.new_zeros(2, rtrl.sensitivity_size(network.core)))
    for first in range(0, STEPS, window_steps):
        stretch = window.stretch(first, first + window_steps)
        loss, final = unroll(network, stretch, method.begin(network, carried))
        parts.append(gradient(network, loss.total))
        carried = method.carry(network, stretch, carried, final, stretch.lengths)
    assert_same(summed(parts), whole(network, window, state))


# Through the learner, in float32. A learning rate too small to move a weight leaves each update's gradient to read.
STILL = {"learning_rate": 1e-30, "clip_norm": 1e30}


def learner_of(model):
    labels = json.dumps({name: LABELS[name] for name in model.spec.categorical}).encode()
    files = {"model/weights": safetensors.numpy.save(model.export()), "model/vocabulary": labels}
    learner = Learner(model.spec)
    learner.restore(Snapshot(model.spec, files).pack())
    return learner


def observe(learner, columns, steps=None, **options):
    learner.observe("s", {name: columns[name][:steps] for name in learner.spec.columns}, **options)


@pytest.fixture
def still_scales(monkeypatch):
    monkeypatch.setattr(EventTask, "note", lambda *_: None)


def newest_gradient(model, end_sequence=False):
    """That of the update for the window that ends at `STEPS`."""
    learner, steps = learner_of(model), STEPS + model.layout.lookahead * (not end_sequence)
    observe(learner, events(STEPS + model.spec.horizon), steps, end_sequence=end_sequence)
    (network,) = learner.network.values()
    return {name: weight.grad for name, weight in network.named_parameters() if weight.requires_grad}


def expected_gradient(model, whole_sequences, reach_from, first):
    """Of the mean loss from `first` to `STEPS`, with the state before `reach_from` taken as given."""
    (network,), (window, state) = model.network.values(), window_of(whole_sequences, [STEPS])
    with torch.no_grad():
        _, state = network(replace(window, lengths=np.array([reach_from])), state)
    window = replace(window.stretch(reach_from, STEPS), skips=np.array([first - reach_from]))
    return gradient(network, unroll(network, window, state)[0].mean())


@every_task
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
def test_the_learner_reaches_exactly_as_far_back_as_it_is_told(task, cell, training, reach_from, still_scales):
    """At a horizon of one there are no origins, which each window would draw for itself."""
    model = new_model(task, {"cell": cell}, horizon=1, window_steps=8, **STILL, **training)
    whole_sequences = new_model(task, {"cell": cell}, horizon=1, method="full")
    assert_same(newest_gradient(model), expected_gradient(model, whole_sequences, reach_from, STEPS - 8), 1e-5)


@every_task
def test_full_bptt_is_a_truncation_as_long_as_the_sequence(task):
    full = newest_gradient(new_model(task, {}, method="full", max_sequence_steps=STEPS + 1, **STILL), end_sequence=True)
    truncated = newest_gradient(new_model(task, {}, window_steps=STEPS + 1, **STILL), end_sequence=True)
    assert_same(truncated, full, 0)


def test_full_bptt_averages_over_the_steps_that_have_targets():
    spec = ModelSpec(targets=[], covariates=["x"], outcomes=["y"], training={"method": "full", "replay": 0})
    for blanks in (0, 90):
        learner = Learner(spec)
        columns = {"x": np.arange(blanks + 4.0), "y": [None] * blanks + [1.0, -1.0, 1.0, -1.0]}
        learner.observe("s", columns, end_sequence=True)
        assert learner.status()["loss"] == pytest.approx(0.5)  # Each is one unit from the first guess.


@every_task
@pytest.mark.parametrize(("factor", "overlap"), [(0.2, 1), (0.6, 5), (0.85, 18), (0.99, 7 * 4)])
def test_auto_reaches_as_far_as_a_twentieth_of_the_gradient_within_its_bound(task, factor, overlap):
    """The Elman layer is nearly linear, so that gradient shrinks by `factor` with each step back."""
    model = new_model(task, {"cell": "elman"}, window_steps=4, backprop_steps="auto", **STILL)
    layer = model.network[task].core.layers[0]
    (gate,) = layer.gates(layer.weight.data)
    gate.input.normal_(0, 1e-5, generator=torch.Generator().manual_seed(0))
    gate.bias.zero_()
    gate.hidden.copy_(factor * torch.eye(len(gate.hidden)))
    observe(learner := learner_of(model), events(200))
    profile = np.array(learner.gradients()["by_lag"])
    assert method_of(model.spec).overlap(profile) == overlap < len(profile)
    np.testing.assert_allclose(profile / profile[0], factor ** np.arange(len(profile)), rtol=0.02)


@every_task
def test_a_long_lane_is_profiled_at_its_end(task, monkeypatch):
    network, window, state = sequences(task, cell="lru")
    targets = unroll(network, window, state)[0].targets
    everything = health.take_profile(network, window, state, targets, fresh=2)
    monkeypatch.setattr(health, "PROFILE_STEPS", 12)
    ends = health.take_profile(network, window, state, targets, fresh=2)
    np.testing.assert_allclose(ends.by_lag[:10], everything.by_lag[:10], rtol=1e-9)
    assert len(ends.by_lag) <= 12 < len(everything.by_lag)


def test_the_profile_gets_over_one_burst():
    progress, report, usual = Progress(), Report(), 0.5 ** np.arange(8)
    for by_lag in (usual, np.full(8, np.inf), *[usual] * 12):
        health.note_profile(progress, report, health.Profile(by_lag, 1.0, 1.0, 1.0))
    np.testing.assert_allclose(report.by_lag, usual, rtol=0.1)


@pytest.mark.parametrize("cell", CELLS)
def test_weights_decay_and_biases_do_not(cell):
    model = new_model("events", {"cell": cell}, optimizer="adamw")
    (_, optimizer), (window, state) = model.branches[0], window_of(model, [STEPS])
    layer = optimizer.network.core.layers[0]
    layer.weight.data.fill_(0.1)
    biases = {name: bias.clone() for name, bias in optimizer.network.named_parameters() if name.endswith("bias")}
    loss = unroll(optimizer.network, window, state)[0]
    optimizer.step(loss._replace(total=0 * loss.total), again=None)
    for gate in layer.gates(layer.weight):
        assert gate.bias.eq(0.1).all() and gate.input.lt(0.1).all() and gate.hidden.lt(0.1).all()
    assert biases and all(optimizer.network.get_parameter(name).equal(bias) for name, bias in biases.items())


def test_the_forecaster_decays_towards_its_pretrained_weights():
    model = new_model("series", {"hidden_size": 64}, optimizer="adamw")
    (_, optimizer), (window, state) = model.branches[0], window_of(model, [STEPS])
    weights = dict(optimizer.network.named_parameters())
    for name in pretrained():
        weights[name].data += 0.1
    loss = unroll(optimizer.network, window, state)[0]
    optimizer.step(loss._replace(total=0 * loss.total), again=None)
    for name, first in pretrained().items():
        strayed = weights[name].detach().numpy() - first
        assert ((strayed > 0.09) & (strayed < 0.09999)).all()

"""A cell of the user's own is carried, stored and resumed as the built-in ones are."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import DataError
from bptt_engine.network.cores import OwnCore

ECHO = {"targets": [], "covariates": ["x"], "outcomes": ["y"], "network": {"hidden_size": 16}}


class Odd(nn.Module):
    """Its state is a dict with lanes on the first axis, a count and complex numbers, and it does not begin at zero."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.mix = nn.Linear(input_size + hidden_size, hidden_size)
        self.first = nn.Parameter(torch.randn(hidden_size))
        self.drop = nn.Dropout(0.05)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs, state=None):
        lanes = inputs.shape[1]
        first = self.first.expand(lanes, -1)
        state = state or {"memory": torch.complex(first, first), "age": torch.zeros(lanes, dtype=torch.int64)}
        memory, age, outputs = state["memory"], state["age"], []
        self.calls += self.training
        for step in inputs:
            age = age + 1
            memory = 0.2j * memory + torch.tanh(self.mix(torch.cat([step, memory.real], 1))) + 1 / age[:, None]
            outputs.append(self.drop(memory.real))
        return torch.stack(outputs), {"memory": memory, "age": age}


CORES = [nn.GRU, nn.LSTM, Odd]


@pytest.mark.parametrize("factory", CORES)
@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3), min_size=1, max_size=3))
def test_lanes_that_begin_and_stop_anywhere_run_as_each_would_alone(factory, calls):
    torch.manual_seed(0)
    core, seen, outputs = OwnCore(factory, 2, 4).eval(), [[], [], []], [[], [], []]
    state = torch.zeros(3, core.state_size)
    for lengths in calls:
        inputs = torch.randn(5, 3, 2)
        found, state = core.run(inputs, state, np.array(lengths))
        for lane, length in enumerate(lengths):
            seen[lane] += inputs[:length, lane]
            outputs[lane] += found[:length, lane]
            assert not found[length:, lane].any()
    for lane in range(3):
        if seen[lane]:
            alone = core.layers[0].cell(torch.stack(seen[lane])[:, None], None)[0][:, 0]
            torch.testing.assert_close(torch.stack(outputs[lane]), alone)
            torch.testing.assert_close(core.hidden(state)[lane], alone[-1])
        else:
            assert not state[lane].any()


def echo(steps):
    signal = np.random.default_rng(0).normal(size=steps)
    return {"x": signal, "y": np.roll(signal, 2)}


@pytest.mark.parametrize("factory", CORES)
@pytest.mark.parametrize("training", [{}, {"backprop_steps": 48, "recompute_steps": 20}], ids=["plain", "recompute"])
def test_restarts_change_no_bit(factory, training, tmp_path):
    spec = ModelSpec(**ECHO | {"network": {"hidden_size": 6, "layers": 2}}, training=training | {"replay": 1})
    columns, found = echo(200), []
    for restarts in (False, True):
        torch.manual_seed(restarts)
        before, learner = torch.get_rng_state(), Learner(spec, core=factory)
        for first, stop in pairwise([0, 1, 50, 131, 200]):
            learner.observe("s", {name: values[first:stop] for name, values in columns.items()})
            if restarts:
                learner.save(tmp_path / "model")
                learner = Learner.load(tmp_path / "model", core=factory, cache_bytes=1)
        found.append((learner.scores("s"), learner.snapshot(), learner.gradients()))
        assert torch.get_rng_state().equal(before)
    assert found[0] == found[1]
    assert set(found[0][2]["by_layer"]) == {"events.recurrent0", "events.recurrent1", "events.head"}


@pytest.mark.parametrize("factory", [nn.GRU, Odd])
def test_it_learns_and_its_gradients_are_followed_through_time(factory):
    learner, columns = (
        Learner(ModelSpec(**ECHO, training={"learning_rate": 0.01, "replay": 16}), core=factory),
        echo(1600),
    )
    learner.observe("s", columns)
    errors = np.array(learner.scores("s", 1400)["columns"]["y"]["expected"]) - columns["y"][1400:]
    assert errors.std() < 0.4
    assert np.argmax(learner.gradients()["by_lag"]) == 2
    assert isinstance(learner.network.events.core.layers[0].cell, factory)


def test_saved_weights_need_the_core_that_they_were_trained_with(tmp_path):
    learner = Learner(ModelSpec(**ECHO), core=nn.GRU)
    learner.observe("s", echo(10))
    learner.save(tmp_path / "model")
    for core in (None, nn.LSTM, Odd):
        with pytest.raises(DataError, match=r"do not fit this network at events\.core.*`core`"):
            Learner.load(tmp_path / "model", core=core)


class Peeking(nn.GRU):
    def forward(self, inputs, state=None):
        return super().forward(inputs - inputs.mean(0), state)


class Hoarding(nn.GRU):
    def forward(self, inputs, state=None):
        return super().forward(inputs)[0], inputs


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (lambda *sizes: nn.GRU(*sizes, batch_first=True), "batch_first"),
        (lambda *sizes: nn.GRU(*sizes, bidirectional=True), r"outputs shaped \(5, 3, 32\)"),
        (lambda *sizes: nn.GRU(*sizes).double(), "not float32"),
        (nn.GRUCell, "failed on inputs"),
        (nn.Linear, "failed on inputs"),
        (Peeking, "only that lane's past"),
        (Hoarding, "size is not fixed"),
    ],
)
def test_a_core_that_cannot_follow_a_stream_is_refused_and_nothing_is_stored(factory, reason):
    learner = Learner(core=factory, spec=ModelSpec(**ECHO))
    with pytest.raises(DataError, match=reason):
        learner.observe("s", echo(10))
    assert not learner.spec.settled


def test_rtrl_refuses_a_core_of_your_own():
    spec = ModelSpec(**ECHO | {"network": {"cell": "elman"}}, training={"method": "rtrl"})
    with pytest.raises(DataError, match="use 'truncated' or 'full'"):
        Learner(spec, core=nn.RNN).observe("s", echo(10))

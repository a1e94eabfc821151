import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from bptt_engine.network.recurrent import Recurrent
from bptt_engine.training import rtrl


@pytest.mark.parametrize("cell", ["elman", "lru"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-3)])
@settings(deadline=None, derandomize=True, max_examples=15, database=None)
@given(windows=st.lists(st.integers(0, 6), min_size=2, max_size=5), hidden=st.integers(1, 9), seed=st.integers(0, 99))
def test_rtrl_gives_the_gradient_of_full_bptt(cell, dtype, tolerance, windows, hidden, seed):
    torch.manual_seed(seed)
    core, lanes, rng = Recurrent(cell, 3, hidden).to(dtype), 4, np.random.default_rng(seed)
    pieces = [(torch.randn(steps, lanes, 3, dtype=dtype), rng.integers(0, steps + 1, lanes)) for steps in [4, *windows]]

    def loss(outputs, state):
        return (outputs - 0.3).square().sum() + state.sin().sum()

    state, total = torch.zeros(lanes, core.state_size, dtype=dtype), 0
    for inputs, lengths in pieces:
        outputs, state = core.run(inputs, state, lengths)
        total += loss(outputs, state)
    expected = torch.autograd.grad(total, list(core.parameters()))

    state, sensitivity = torch.zeros_like(state), torch.zeros(lanes, rtrl.sensitivity_size(core), dtype=dtype)
    for inputs, lengths in pieces:
        attached = rtrl.attach(core, state, sensitivity)
        assert torch.equal(attached, state)
        outputs, after = core.run(inputs, attached, lengths)
        loss(outputs, after).backward()
        state, sensitivity = after.detach(), rtrl.carry(core, inputs, state, sensitivity, lengths)
    assert_close([weight.grad for weight in core.parameters()], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("cell", "layers"), [("lstm", 1), ("lru", 2)])
def test_other_networks_are_refused(cell, layers):
    with pytest.raises(ValueError, match="one elman or lru layer"):
        rtrl.sensitivity_size(Recurrent(cell, 2, 3, layers))


def recall_error(carries_sensitivity):
    """A cue, then noise for 80 steps, then the question; the weights are updated from the last 8 steps only."""
    torch.manual_seed(0)
    core, head, lanes, errors = Recurrent("lru", 2, 32), torch.nn.Linear(32, 1), 16, []
    optimizer = torch.optim.Adam([*core.parameters(), *head.parameters()], lr=0.01)
    for _ in range(160):
        inputs = torch.randn(88, lanes, 2).sign()
        inputs[:7, :, 0] = inputs[8:, :, 0] = 0
        state, sensitivity = torch.zeros(lanes, core.state_size), torch.zeros(lanes, rtrl.sensitivity_size(core))
        *earlier, last = inputs.split(8)
        with torch.no_grad():
            for window in earlier:
                if carries_sensitivity:
                    sensitivity = rtrl.carry(core, window, state, sensitivity, None)
                _, state = core.run(window, state)
        outputs, _ = core.run(last, rtrl.attach(core, state, sensitivity))
        error = (head(outputs[-1])[:, 0] - inputs[7, :, 0]).abs().mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        errors.append(error.item())
    return np.mean(errors[-10:])


def test_lru_learns_a_delay_of_ten_windows_where_truncation_fails():
    assert recall_error(carries_sensitivity=True) < 0.25
    assert recall_error(carries_sensitivity=False) > 0.6

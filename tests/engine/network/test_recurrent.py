import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bptt_engine.network import threads
from bptt_engine.network.cells import CELLS
from bptt_engine.network.recurrent import Recurrent

TORCH_LAYERS = [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN]
quick = settings(deadline=None, derandomize=True, max_examples=25, database=None)
every_cell = pytest.mark.parametrize("cell", CELLS)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def batch(core, steps, lanes, seed=0):
    """Inputs, a state and ragged lengths."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(steps, lanes, core.input_size, generator=generator)
    state = torch.randn(lanes, core.state_size, generator=generator) / 2
    return inputs, state, np.random.default_rng(seed).integers(0, steps + 1, lanes)


def weighted_sum(*tensors):
    return sum((tensor * torch.arange(tensor.numel()).sin().view(tensor.shape)).sum() for tensor in tensors)


def results_and_gradients(core, inputs, state, lengths, run=None):
    dtype = core.layers[0].weight.dtype
    leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (inputs, state)]
    results = (run or core.run)(*leaves, lengths)
    leaves += [weight for weight in core.parameters() if weight.requires_grad]
    return [*results, *torch.autograd.grad(weighted_sum(*results), leaves, materialize_grads=True)]


def assert_near(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        scale = max(1, theirs.abs().max().item()) if theirs.numel() else 1
        assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * scale)


def assert_identical(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def as_tuple(state):
    return state if isinstance(state, tuple) else (state,)


@pytest.mark.parametrize("kind", TORCH_LAYERS)
@quick
@given(
    steps=st.integers(1, 12),
    lanes=st.integers(1, 30),
    features=st.integers(1, 40),
    hidden=st.integers(1, 90),
    layers=st.integers(1, 3),
    bias=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_a_copy_has_torchs_outputs_and_gradients(kind, steps, lanes, features, hidden, layers, bias, dtype):
    plain = kind(features, hidden, layers, bias=bias, dtype=dtype)
    fused = Recurrent.from_torch(plain)
    inputs = torch.randn(steps, lanes, features, dtype=dtype, requires_grad=True)
    parts = [torch.randn(layers, lanes, hidden, dtype=dtype, requires_grad=True) for _ in as_tuple(plain(inputs)[1])]

    def run(layer):
        outputs, state = layer(inputs, tuple(parts) if len(parts) > 1 else parts[0])
        loss = weighted_sum(outputs, *as_tuple(state))
        return outputs, *as_tuple(state), *torch.autograd.grad(loss, [inputs, *parts, *layer.parameters()])

    found, expected = run(fused), run(plain)
    shared = 2 + 2 * len(parts)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-12
    assert_near(found[:shared], expected[:shared], tolerance)
    theirs = dict(zip(dict(plain.named_parameters()), expected[shared:], strict=True))
    for level, (layer, gradient) in enumerate(zip(fused.layers, found[shared:], strict=True)):
        for gate, number in zip(layer.gates(gradient), layer.cell.in_torch.gate_order, strict=True):
            rows = slice(number * hidden, (number + 1) * hidden)
            for side, matrix in (("ih", gate.input), ("hh", gate.hidden)):
                if len(matrix):
                    d_bias = theirs[f"bias_{side}_l{level}"][rows] if bias else torch.zeros(hidden)
                    assert_near([matrix.T, gate.bias], [theirs[f"weight_{side}_l{level}"][rows], d_bias], tolerance)


@every_cell
@quick
@given(
    steps=st.integers(0, 20),
    lanes=st.integers(0, 40),
    features=st.integers(1, 20),
    hidden=st.integers(1, 70),
    layers=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_kernels_match_float64_on_ragged_lanes(cell, steps, lanes, features, hidden, layers, seed):
    core = Recurrent(cell, features, hidden, layers)
    arguments = batch(core, steps, lanes, seed)
    assert_near(
        results_and_gradients(core, *arguments), results_and_gradients(copy.deepcopy(core).double(), *arguments)
    )


@pytest.mark.parametrize(("cell", "features", "hidden"), [("lstm", 5, 200), ("gru", 700, 130), ("elman", 3, 400)])
def test_kernels_match_float64_on_wide_layers(cell, features, hidden):
    core = Recurrent(cell, features, hidden)
    arguments = batch(core, 9, 80)
    assert_near(
        results_and_gradients(core, *arguments), results_and_gradients(copy.deepcopy(core).double(), *arguments)
    )


@every_cell
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_lane_stops_at_its_length(cell, dtype):
    core = Recurrent(cell, 3, 5, 2).to(dtype)
    inputs, state, _ = batch(core, 6, 4)
    lengths = np.array([2, 6, 0, 5])
    outputs, final, d_inputs, *_ = results_and_gradients(core, inputs, state, lengths)
    for lane, length in enumerate(lengths):
        alone, after = core.run(inputs[:length, lane : lane + 1].to(dtype), state[lane : lane + 1].to(dtype))
        assert_close((outputs[:length, lane], final[lane]), (alone[:, 0], after[0]))
        assert not outputs[length:, lane].any() and not d_inputs[length:, lane].any()
        if length:
            assert_identical(core.hidden(final)[lane], outputs[length - 1, lane])
    assert_identical(final[2], state[2].to(dtype))


@every_cell
@quick
@given(lanes=st.integers(1, 40), hidden=st.integers(1, 80), cut=st.integers(0, 9), seed=st.integers(0, 99))
def test_a_lane_is_identical_whatever_its_batch_and_cuts(cell, lanes, hidden, cut, seed):
    core = Recurrent(cell, 7, hidden, 2)
    inputs, state, lengths = batch(core, 9, lanes, seed)
    lane = seed % lanes
    lengths[lane] = 9
    outputs, final = core.run(inputs, state, lengths)
    with torch.no_grad():
        head, middle = core.run(inputs[:cut, lane : lane + 1], state[lane : lane + 1])
        tail, end = core.run(inputs[cut:, lane : lane + 1], middle)
    assert_identical((torch.cat([head, tail])[:, 0], end[0]), (outputs[:, lane], final[lane]))


@every_cell
def test_nan_shows_in_its_own_lane_only(cell):
    core = Recurrent(cell, 3, 21, 2)
    inputs, state, _ = batch(core, 5, 9)
    clean = core.run(inputs, state)
    inputs[2, 4, 1] = torch.nan
    outputs, final = core.run(inputs, state)
    others = torch.arange(9) != 4
    assert_identical((outputs[:, others], final[others]), (clean[0][:, others], clean[1][others]))
    assert outputs[2:, 4].isnan().all() and final[4].isnan().all()


def test_tanh_is_accurate_and_bounded_everywhere():
    plain = torch.nn.RNN(1, 1, bias=False).requires_grad_(False)
    plain.weight_ih_l0.fill_(1)
    plain.weight_hh_l0.zero_()
    near_one = torch.arange(0x40E00000, 0x41000010, dtype=torch.int32).view(torch.float32)  # Every float from 7 to 8.
    values = torch.cat(
        [near_one, torch.linspace(-12, 12, 100_001), torch.logspace(-30, 38, 500), torch.tensor([torch.inf])]
    )
    found = Recurrent.from_torch(plain)(values[:, None, None])[0].flatten()
    assert_close(found.double(), values.double().tanh(), rtol=5e-7, atol=0)
    assert found.abs().max() <= 1


@every_cell
def test_threads_change_no_bit(cell, monkeypatch):
    monkeypatch.setattr(threads, "REST_SECONDS", 0)
    core = Recurrent(cell, 100, 128)
    arguments = batch(core, 40, 150)
    alone = results_and_gradients(core, *arguments)
    torch.set_num_threads(3)
    shared = results_and_gradients(core, *arguments)
    assert_identical(shared, alone)
    assert_near(shared, results_and_gradients(core.double(), *arguments))


@every_cell
def test_checkpointing_changes_no_gradient(cell):
    core = Recurrent(cell, 4, 20, 2)
    arguments = batch(core, 12, 7)

    def in_pieces(inputs, state, lengths):
        outputs = []
        for start in range(0, 12, 4):
            piece, state = checkpoint(
                core.run, inputs[start : start + 4], state, (lengths - start).clip(0, 4), use_reentrant=False
            )
            outputs.append(piece)
        return torch.cat(outputs), state

    assert_near(results_and_gradients(core, *arguments, run=in_pieces), results_and_gradients(core, *arguments))


def test_a_retained_graph_survives_other_calls():
    core = Recurrent("lstm", 8, 64)
    inputs, state, lengths = batch(core, 64, 32)
    outputs, _ = core.run(inputs, state, lengths)
    first = torch.autograd.grad(outputs.sum(), core.layers[0].weight, retain_graph=True)
    before = outputs.detach().clone()
    core.run(-inputs, state, lengths)[0].sum().backward()
    lengths[:] = 0
    assert_identical(torch.autograd.grad(outputs.sum(), core.layers[0].weight), first)
    assert_identical(outputs, before)


@pytest.mark.parametrize("cell", ["lstm", "lru"])
def test_weights_are_read_afresh_from_wherever_they_point(cell):
    core, other = Recurrent(cell, 3, 10), Recurrent(cell, 3, 10)
    arguments = batch(core, 4, 2)
    results_and_gradients(core, *arguments)
    flat = torch.zeros(sum(weight.numel() for weight in core.parameters()))
    torch.nn.utils.vector_to_parameters(flat, core.parameters())
    results_and_gradients(core, *arguments)
    flat.copy_(torch.nn.utils.parameters_to_vector(other.parameters()).detach())
    assert_identical(results_and_gradients(core, *arguments), results_and_gradients(other, *arguments))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.parametrize("bias", [True, False])
def test_a_copy_goes_back_to_torch(kind, bias):
    plain, inputs = kind(3, 8, num_layers=2, bias=bias), torch.randn(6, 2, 3)
    before = torch.get_rng_state()
    back = Recurrent.from_torch(plain).to_torch()
    assert type(back) is kind and back.state_dict().keys() == plain.state_dict().keys()
    torch.testing.assert_close(back(inputs), plain(inputs))
    assert_identical(torch.get_rng_state(), before)


def test_a_cell_that_torch_lacks_says_so():
    with pytest.raises(ValueError, match="torch has no layer like 'lru'"):
        Recurrent("lru", 3, 8).to_torch()


@every_cell
def test_weights_come_from_the_generator_alone(cell):
    before = torch.get_rng_state()
    first, second = (Recurrent(cell, 3, 8, 2, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert_identical(first.state_dict(), second.state_dict())
    assert_identical(torch.get_rng_state(), before)
    assert {name[:9] for name in first.state_dict()} == {"layers.0.", "layers.1."}
    assert all(weight.requires_grad == (cell != "reservoir") for weight in first.parameters())


@every_cell
def test_the_public_state_carries_a_sequence_on_even_in_a_pickled_copy(cell):
    core = Recurrent(cell, 3, 8, 2)
    inputs = torch.randn(10, 4, 3)
    head, state = core(inputs[:6])
    assert_identical(torch.cat([head, pickle.loads(pickle.dumps(core))(inputs[6:], state)[0]]), core(inputs)[0])


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (torch.nn.LSTM(2, 3, bidirectional=True), "bidirectional"),
        (torch.nn.GRU(2, 3, batch_first=True), "batch_first"),
        (torch.nn.LSTM(2, 3, proj_size=2), "projection"),
        (torch.nn.LSTM(2, 3, 2, dropout=0.5), "dropout"),
        (torch.nn.RNN(2, 3, nonlinearity="relu"), "relu"),
        (torch.nn.LSTMCell(2, 3), "not a LSTMCell"),
    ],
)
def test_what_cannot_be_copied_is_refused(layer, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Recurrent.from_torch(layer)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda core: core(torch.zeros(5, 3)), "steps, lanes, 3"),
        (lambda core: core(torch.zeros(5, 2, 4)), "steps, lanes, 3"),
        (lambda core: core(torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)), "state is 2 of shape"),
        (lambda core: core(torch.zeros(5, 2, 3).double()), "must match"),
        (lambda core: core.run(torch.zeros(5, 2, 3), torch.zeros(1, 8)), "state must be shaped"),
        (lambda core: core.run(torch.zeros(5, 2, 3), torch.zeros(2, 8), np.array([5, 6])), "from 0 to 5"),
        (lambda core: core.run(torch.zeros(5, 2, 3), torch.zeros(2, 8), np.array([-1, 5])), "from 0 to 5"),
        (lambda core: core.run(torch.zeros(5, 2, 3), torch.zeros(2, 8), np.array([5])), "one a lane"),
        (lambda core: Recurrent("transformer", 3, 4), "Choose one of"),
        (lambda core: Recurrent("gru", 3, 0), "at least 1"),
    ],
)
def test_bad_arguments_never_reach_a_kernel(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(Recurrent("lstm", 3, 4))

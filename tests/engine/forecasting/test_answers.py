"""From the decoder to the numbers that users read."""

import numpy as np
import pytest
import torch

from bptt_engine import Learner, ModelSpec
from bptt_engine.forecasting import audits, decoder, head
from bptt_engine.forecasting.arrays import NUMPY
from bptt_engine.forecasting.decoder import Lanes
from bptt_engine.forecasting.distribution import Distributions
from bptt_engine.forecasting.features import origins, trackers
from bptt_engine.forecasting.features.others import ECHO_LAGS, FEATURES
from bptt_engine.forecasting.knots import KNOTS, laplace_quantiles
from bptt_engine.models.forecaster.losses import TORCH
from bptt_engine.models.forecaster.step_loss import step_losses, step_losses_in_torch
from bptt_engine.state.layout import AUDIT, COLUMN_FEATURES, FORECASTER_INPUTS, QUANTILE_KNOTS
from bptt_engine.state.tallies import BUCKETS, TALLY_SUMS, quality

NOISE = np.random.default_rng(0).normal(size=2000)
WAVE = 50 + 10 * np.sin(np.arange(len(NOISE)) * np.pi / 12) + NOISE


def test_stored_sizes_are_the_networks():
    assert (trackers.INPUTS, FEATURES, len(KNOTS)) == (FORECASTER_INPUTS, COLUMN_FEATURES, QUANTILE_KNOTS)


def test_numpy_decodes_as_torch_does():
    random = np.random.default_rng(0)
    shapes = decoder.SHAPES | decoder.own_shapes(5, targets=2) | {"plans": (4, decoder.WIDTH)}
    weights = {name: 0.05 * random.normal(size=shape) for name, shape in shapes.items()}
    described = origins.Origins(*(random.random((3, *shape)) + 0.1 for shape in origins.shapes(4, known_columns=2)))
    described = described._replace(horizons=np.tile([1.0, 2, 8, 30], (3, 1)), limits=np.tile([-9.0, 9], (3, 4, 1)))
    lanes = Lanes(random.normal(size=(3, 5)), np.array([0, 1, 0]), random.normal(size=(3, ECHO_LAGS)))
    in_torch = decoder.decode(
        TORCH,
        {name: torch.tensor(weight) for name, weight in weights.items()},
        origins.Origins(*map(torch.tensor, described)),
        Lanes(*map(torch.tensor, lanes)),
    )
    for ours, theirs in zip(decoder.decode(NUMPY, weights, described, lanes), in_torch, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


def test_the_heads_kernels_give_what_torch_does():
    random = torch.Generator().manual_seed(0)
    outputs, inputs = (3 * torch.randn(9, 4, size, generator=random) for size in (head.OUTPUTS, trackers.INPUTS))
    truth, upstream = 20 * torch.randn(9, 4, generator=random), torch.randn(4, generator=random)
    truth[::2, 1] = torch.nan
    losses = [function(outputs.requires_grad_(), inputs, truth) for function in (step_losses, step_losses_in_torch)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, outputs, upstream) for loss in losses))

    bands, ones = np.empty((9, 4, 3)), np.ones((9, 4))
    steps = trackers.Steps(inputs.numpy(), 0 * ones, ones, ones, truth.numpy(), truth.numpy())
    head.fill_bands(outputs.numpy(force=True), steps, bands)
    np.testing.assert_allclose(bands, head.band(TORCH, outputs, inputs).detach(), rtol=1e-5, atol=1e-4)


def laplace(horizons, coherence=0.0, lanes=1):
    flat = np.zeros((lanes, horizons))
    knots = flat[..., None] + laplace_quantiles(KNOTS)
    return Distributions(knots, flat, flat + coherence, flat + 10, flat + 2, np.tile([-np.inf, np.inf], (lanes, 1)))


def test_any_level_is_interpolated_with_exponential_tails():
    levels = np.array([1e-9, 0.003, 0.25, 0.5, 0.93, 0.9999])
    np.testing.assert_allclose(laplace(1).quantiles(levels)[0, 0], 10 + 2 * laplace_quantiles(levels))


@pytest.mark.parametrize(("horizons", "coherence", "reach"), [(1, 0, 3.22), (100, 1, 322), (100, 0, 36.2)])
def test_a_total_spreads_as_far_as_its_steps_move_together(horizons, coherence, reach):
    mean, quantiles = laplace(horizons, coherence).total(np.array([0.1, 0.9]))
    assert mean == 10 * horizons
    assert quantiles[0] - mean == pytest.approx([-reach, reach], rel=0.05)


def test_a_total_of_rare_sales_is_as_skewed_as_they_make_it():
    rare = laplace(40)._replace(knots=np.tile(KNOTS > 0.95, (1, 40, 1)) * 0.5, mean=np.full((1, 40), 0.0625 / 2))
    mean, quantiles = rare.total(np.array([0.01, 0.5, 0.99]))
    assert quantiles[0] - mean == pytest.approx(np.array([0, 2, 7]) - 2.5, abs=0.5)  # Of 40 draws of one in 16.


@pytest.mark.parametrize("width", [0.5, 2.0])
def test_audits_calibrate_bands_that_are_too_wide_or_too_narrow(width):
    random, horizons, lanes = np.random.default_rng(0), np.ones((8, 8), np.int64), 8
    in_flight, shared, own, tally = np.zeros((lanes, 8), AUDIT), [], np.zeros((lanes, 2)), 0
    for step in range(150):
        steps = np.full(lanes, step)
        settled = audits.settle(in_flight, steps, 10 + 2 * width * random.laplace(size=(lanes, 8)))
        shared = audits.calibrate_shared(np.array(shared or 0.0), 64 * step, settled).tolist()
        own, tally = audits.calibrate_own(own, settled), tally + (step >= 100) * settled.tallies.sum(axis=0)
        issued = laplace(8, lanes=lanes).stretched(audits.factors(shared, own))
        audits.issue(in_flight, steps, horizons, issued, issued.centre)
    assert quality(tally, 1)["coverage"] == pytest.approx(0.8, abs=0.03)


def test_every_horizon_counts_alike_however_often_it_was_checked():
    tally = np.zeros((len(BUCKETS), TALLY_SUMS))
    tally[0], tally[2] = 100 * np.array([1, 4, 1, 1]), [3, 4, 0, 1]
    assert quality(tally, 3) == {"skill": 0.5, "coverage": 0.5, "error_by_horizon": [0.25, 0.5, 0.75]}


def test_a_forecast_is_the_same_to_the_bit_alone_and_in_the_table():
    learner = Learner(ModelSpec(horizon=5, seasons=[24]))
    for number, steps in enumerate([1, 9, 80, 300]):
        learner.observe(f"s{number}", {"y": WAVE[:steps], "x": NOISE[5 : 5 + steps]})
    table = learner.forecasts()
    for name in ("s0", "s1", "s2", "s3"):
        assert table.filter(stream=name)["y"].to_list() == learner.forecast(name)["columns"]["y"]["median"]


def test_a_resting_streams_forecast_follows_the_weights():
    learner = Learner(ModelSpec(horizon=4, seasons=[24]))
    learner.observe("resting", {"y": WAVE[:30]})
    before = learner.forecast("resting")["columns"]["y"]["median"]
    learner.observe("busy", {"y": WAVE[:300]})
    assert all(np.array(learner.forecast("resting")["columns"]["y"]["median"]) != before)


def test_the_first_step_follows_the_head_where_that_has_learned_more():
    values = np.full(2430, 0.3)
    for step in range(1, len(values)):
        values[step] = 3.9 * values[step - 1] * (1 - values[step - 1])
    learner, firsts = Learner(ModelSpec(horizon=1, seasons=[])), []
    learner.observe("s", {"y": values[:2400]})
    for value in values[2400:]:
        firsts += learner.forecast("s")["columns"]["y"]["median"]
        learner.observe("s", {"y": [value]})
    assert np.abs(np.subtract(firsts, learner.scores("s", 2400)["columns"]["y"]["expected"])).mean() < 0.02


def test_the_forecast_of_an_ended_sequence_stays_readable():
    learner = Learner(ModelSpec(learning=False, seasons=[24]))
    learner.observe("open", {"y": WAVE[:100]})
    learner.observe("ended", {"y": WAVE[:100]}, end_sequence=True)
    assert learner.forecast("ended")["columns"] == learner.forecast("open")["columns"]


def test_a_streams_status_is_its_own():
    learner = Learner(ModelSpec(learning=False, seasons=[24]))
    learner.observe("old", {"y": WAVE[:24]})
    learner.observe("new", {"y": WAVE[:23]})
    assert [learner.status(name)["status"] for name in ("old", "new")] == ["ready", "warming_up"]


def test_each_horizon_is_judged_against_the_naive_forecast_at_that_horizon():
    learner = Learner(ModelSpec(learning=False, seasons=[], horizon=16))
    learner.observe("s", {"y": NOISE.cumsum()})
    errors = learner.status("s")["error_by_horizon"]
    assert len(errors) == 16
    assert [np.mean(errors[:4]), np.mean(errors[-4:])] == pytest.approx([1, 1], abs=0.12)

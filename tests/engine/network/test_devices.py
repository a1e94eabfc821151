"""A model on a GPU stays there, and a GPU's troubles are its own."""

import numpy as np
import pytest
import torch

from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import DeviceError, DeviceLostError
from bptt_engine.network import devices
from tests.engine.network.pretend_gpu import GPU, PretendGpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="These tests stand in for a GPU.")

MIXED = {"targets": ["y", "kind"], "covariates": ["x"], "outcomes": ["z"], "categorical": ["kind"], "horizon": 3}
STEPS = 70
WIDE = ModelSpec(network={"hidden_size": 512})


def table(steps=STEPS):
    random = np.random.default_rng(0)
    numbers = dict(zip("xyz", random.normal(size=(3, steps)), strict=True))
    return numbers | {"kind": [f"label {step % 20}" for step in range(steps)]}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(devices, "_failed", set())
    with PretendGpu() as pretended:
        yield pretended


@pytest.mark.parametrize(
    ("network", "training"),
    [
        ({"readout": "mealy"}, {"replay": 1}),
        ({"cell": "gru", "layers": 2}, {"replay": 1, "backprop_steps": 40, "optimizer": "sgd"}),
        ({"cell": "lru"}, {"method": "rtrl"}),
        ({"cell": "elman"}, {"method": "rtrl"}),
    ],
)
def test_the_whole_update_runs_on_the_device_and_gives_the_same_model(gpu, network, training, tmp_path):
    spec, found = ModelSpec(**MIXED, network={"hidden_size": 7, **network}, training=training), []
    for device in ("cpu", "cuda"):
        learner = Learner(spec, device=device)
        learner.observe("s", table())
        learner.save(tmp_path / "model")
        learner = Learner.load(tmp_path / "model", device=device)
        gpu.uploads.clear()
        learner.observe("s", table())
        columns = learner.scores("s", STEPS)["columns"]
        found.append([columns["y"]["expected"], columns["z"]["expected"], learner.gradients()["by_lag"]])
    assert {weight.device for weight in learner.network.parameters()} == {GPU}
    matrices = {tuple(weight.shape) for weight in learner.network.parameters() if weight.ndim > 1}
    assert gpu.uploads and not matrices & {*gpu.uploads}
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3)


def test_cuda_without_a_gpu_is_refused_at_the_start_and_auto_takes_the_cpu():
    with pytest.raises(DeviceLostError, match=r"'cuda' does not work here.*Use 'cpu' or 'auto'"):
        Learner(device="cuda")
    assert devices.choose_device("auto", WIDE) == devices.CPU


@pytest.mark.parametrize(("spec", "gain", "expected"), [(WIDE, 9, GPU), (WIDE, 1.1, "cpu"), (ModelSpec(), 9, "cpu")])
def test_auto_takes_a_gpu_only_for_a_model_that_gains_by_it(gpu, monkeypatch, spec, gain, expected):
    monkeypatch.setattr(devices, "_gain", lambda *_: gain)
    assert devices.choose_device("auto", spec) == torch.device(expected)
    gpu.broken = True
    assert devices.choose_device("auto", spec) == devices.CPU


def test_a_failing_device_is_named_and_not_chosen_again(gpu, monkeypatch):
    monkeypatch.setattr(devices, "_gain", lambda *_: 9)
    learner = Learner(ModelSpec(**MIXED, network={"hidden_size": 7}), device="cuda")
    learner.observe("s", table(40))
    gpu.broken = True
    with pytest.raises(DeviceError, match="The device cuda failed: CUDA error"):
        learner.observe("s", table(40))
    gpu.broken = False
    assert devices.choose_device("auto", WIDE) == devices.CPU

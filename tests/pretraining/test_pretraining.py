"""The command that makes the shipped weights is seeded, and makes weights of their shape."""

import sys
from importlib import resources

import numpy as np
import safetensors.numpy
import torch

from bptt_engine.models import forecaster
from bptt_engine.models.forecaster.network import PRETRAINED_FILE, pretrained
from pretraining import batches, calendars, generators
from pretraining.__main__ import main


def test_the_same_seed_makes_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "POOL", 2 * batches.LANES)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        monkeypatch.setattr(sys, "argv", ["", "--updates=3", f"--seed={seed}", f"--output={tmp_path / name}"])
        main()
    first, again, other = ((tmp_path / name).read_bytes() for name in ("first", "again", "other"))
    assert first == again != other
    made = safetensors.numpy.load(first)
    assert {name: made[name].shape for name in made} == {name: weight.shape for name, weight in pretrained().items()}
    assert all(np.isfinite(weight).all() for weight in made.values())


def test_the_shipped_weights_are_under_a_megabyte():
    assert len(resources.files(forecaster).joinpath(PRETRAINED_FILE).read_bytes()) < 2**20


def test_generated_series_are_of_every_kind_and_never_infinite():
    random = np.random.default_rng(0)
    holidays = calendars.made_up_holidays(random)
    series = [generators.generate(random, holidays) for _ in range(400)]
    assert {each.kind.interval for each in series} == {kind.interval for kind in generators.KINDS}
    assert not any(np.isinf(each.values).any() or len(each.values) > generators.LONGEST for each in series)

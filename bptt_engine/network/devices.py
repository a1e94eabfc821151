"""Choose where a model's networks live."""

import time
from functools import cache

import torch

from bptt_engine.errors import DeviceLostError
from bptt_engine.network.cells import CELLS, Lstm
from bptt_engine.network.recurrent import Recurrent
from bptt_engine.spec import ModelSpec, NetworkSpec

CPU = torch.device("cpu")
LEAST_PRODUCTS = 5_000_000
"""Multiplications in one step of an update below which a GPU is not tried: launching its kernels takes as long."""
LEAST_GAIN = 1.5
"""How much faster a GPU must run the core. Features, scores and commits stay on the CPU, and copies cost too."""
TRIAL_STEPS = 32

_failed: set[torch.device] = set()


def check_device(name: str) -> None:
    """Refuse a named device that does not work."""
    if name not in ("auto", "cpu") and (fault := _fault(name)):
        raise DeviceLostError(f"The device {name!r} does not work here: {fault}. Use 'cpu' or 'auto'.")


def choose_device(name: str, spec: ModelSpec) -> torch.device:
    if name != "auto":
        check_device(name)
        return torch.device(name)
    network, gpu = spec.network, torch.device("cuda")
    products = spec.training.batch_size * network.layers * Lstm.gates * network.hidden_size**2
    if products < LEAST_PRODUCTS or gpu in _failed or _fault("cuda"):
        return CPU
    try:
        return gpu if _gain(network, spec.training.batch_size, gpu) >= LEAST_GAIN else CPU
    except RuntimeError:
        return CPU


def give_up(device: torch.device) -> None:
    """`auto` no longer chooses this device in this process."""
    _failed.add(device)


def _fault(name: str) -> str | None:
    """Counting devices is not enough: a build of torch may have no kernels for the card that it sees."""
    try:
        ones = torch.ones(2, 2, device=name)
        (ones @ ones).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, by what it was built with.
        return str(error).strip().partition("\n")[0]
    return None


@cache
def _gain(network: NetworkSpec, lanes: int, device: torch.device) -> float:
    """An LSTM stands in for a cell of the user's own."""
    cell, size = network.cell if network.cell in CELLS else "lstm", network.hidden_size
    core = Recurrent(cell, size, size, network.layers, generator=torch.Generator())
    inputs = torch.ones(TRIAL_STEPS, lanes, size)
    return _seconds(core, inputs) / _seconds(core.to(device), inputs.to(device))


def _seconds(core: Recurrent, inputs: torch.Tensor) -> float:
    """The first pass compiles and allocates, so the second counts."""
    inputs = inputs.detach().requires_grad_()
    for _ in range(2):
        started = time.perf_counter()
        torch.autograd.grad(core(inputs)[0].sum(), inputs)[0].sum().item()
    return time.perf_counter() - started

"""The fused layers beside torch's and a jitted JAX scan: one window forward and back, float32, on one core.

    python benchmarks/kernels.py [--cell lstm] [--seconds 0.2]

JAX is optional (`pip install -e '.[benchmarks]'`). Its threads cannot be turned off, so the process is pinned to one
core where the system allows that. "Peak" is the best rate of a large matrix product among numpy, torch and our own.
"""

import argparse
import os
import time
from collections.abc import Callable
from importlib.util import find_spec
from statistics import geometric_mean, median
from typing import Any

if hasattr(os, "sched_setaffinity"):  # Before any library sizes its pool of threads.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from bptt_engine import Recurrent
from bptt_engine.network.linear import linear

Action = Callable[[], object]

LAYERS = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "elman": torch.nn.RNN}
SHAPES = [  # steps, lanes, features, hidden
    (64, 1, 8, 32),
    (32, 1, 30, 64),
    (32, 8, 30, 64),
    (32, 15, 30, 64),
    (64, 64, 16, 64),
    (64, 256, 16, 64),
    (50, 20, 5, 100),
    (64, 64, 8, 128),
    (32, 8, 30, 256),
    (64, 64, 8, 256),
]


def seconds_each(
    actions: dict[str, Action], budget_seconds: float, pick: Callable[[list[float]], float] = median
) -> dict[str, float]:
    """CPU times. The actions take turns, so that a busy spell of the machine falls on all of them."""
    taken: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(3):
        for name, action in actions.items():
            action()
            deadline = time.process_time() + budget_seconds / 3
            while (start := time.process_time()) < deadline:
                action()
                taken[name].append(time.process_time() - start)
    return {name: pick(times) for name, times in taken.items()}


def product_rates(budget_seconds: float) -> dict[str, float]:
    """Operations a second, at best."""
    left, right, bias = torch.randn(1536, 256), torch.randn(256, 256), torch.zeros(256)
    out = left @ right
    actions: dict[str, Action] = {
        "numpy": lambda: np.matmul(left.numpy(), right.numpy(), out=out.numpy()),
        "torch": lambda: torch.mm(left, right, out=out),
        "ours": lambda: linear(left, right, bias),
    }
    fastest = seconds_each(actions, 3 * budget_seconds, min)
    return {name: 2 * len(left) * right.numel() / took for name, took in fastest.items()}


def torch_window(layer: torch.nn.Module, inputs: torch.Tensor, upstream: torch.Tensor) -> Action:
    def window() -> None:
        layer.zero_grad()
        layer(inputs)[0].backward(upstream)

    return window


def jax_window(cell: str, plain: torch.nn.RNNBase, inputs: torch.Tensor, upstream: torch.Tensor) -> Action:
    """The usual fast form: inputs are projected before the scan. Its gradient is checked against torch's."""
    import jax
    import jax.numpy as jnp
    from jax.nn import sigmoid

    def step(state: Any, from_input: Any, from_hidden: Any) -> tuple[Any, ...]:
        if cell == "lstm":
            write, forget, candidate, show = jnp.split(from_input + from_hidden, 4, axis=1)
            memory = sigmoid(forget) * state[1] + sigmoid(write) * jnp.tanh(candidate)
            return sigmoid(show) * jnp.tanh(memory), memory
        if cell == "gru":
            seen, recalled = jnp.split(from_input, 3, axis=1), jnp.split(from_hidden, 3, axis=1)
            candidate = jnp.tanh(seen[2] + sigmoid(seen[0] + recalled[0]) * recalled[2])
            return (candidate + sigmoid(seen[1] + recalled[1]) * (state[0] - candidate),)
        return (jnp.tanh(from_input + from_hidden),)

    def loss(weights: Any, values: Any, factors: Any) -> Any:
        def advance(state: Any, from_input: Any) -> tuple[Any, Any]:
            state = step(state, from_input, state[0] @ weights[1] + weights[3])
            return state, state[0]

        fresh = (jnp.zeros(factors.shape[1:]),) * (2 if cell == "lstm" else 1)
        return (jax.lax.scan(advance, fresh, values @ weights[0] + weights[2])[1] * factors).sum()

    gradient = jax.jit(jax.grad(loss))
    arguments = jax.device_put(([w.detach().numpy().T for w in plain.parameters()], inputs.numpy(), upstream.numpy()))
    torch_window(plain, inputs, upstream)()
    np.testing.assert_allclose(gradient(*arguments)[1].T, plain.weight_hh_l0.grad, atol=1e-2, rtol=1e-2)
    return lambda: jax.block_until_ready(gradient(*arguments))


def compare(cell: str, peak: float, budget_seconds: float) -> Table:
    peers = ["torch", "jax"] if find_spec("jax") else ["torch"]
    table = Table(
        "shape",
        "events/s",
        *(f"times {peer}" for peer in peers),
        "of peak",
        title=cell,
        caption="steps x lanes x inputs x hidden",
    )
    ratios = []
    for steps, lanes, features, hidden in SHAPES:
        plain = LAYERS[cell](features, hidden)
        data = torch.randn(steps, lanes, features), torch.randn(steps, lanes, hidden)
        actions = {"ours": torch_window(Recurrent.from_torch(plain), *data), "torch": torch_window(plain, *data)}
        if "jax" in peers:
            actions["jax"] = jax_window(cell, plain, *data)
        took = seconds_each(actions, budget_seconds)
        ratios.append([took[peer] / took["ours"] for peer in peers])
        rate = steps * lanes / took["ours"]
        # Each matrix is used forward and for its own gradient; the recurrent one also for the state's.
        operations = 2 * (2 * plain.weight_ih_l0.numel() + 3 * plain.weight_hh_l0.numel())
        figures = f"{rate:,.0f}", *(f"{ratio:.2f}" for ratio in ratios[-1]), f"{rate * operations / peak:.0%}"
        table.add_row(f"{steps} x {lanes} x {features} x {hidden}", *figures)
    table.add_row("geometric mean", "", *(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cell", choices=LAYERS, help="all of them if left out")
    parser.add_argument("--seconds", type=float, default=0.2, help="spent on each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    console, rates = Console(), product_rates(options.seconds)
    console.print("Matrix product, GFLOP/s:", ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items()))
    for cell in [options.cell] if options.cell else LAYERS:
        console.print(compare(cell, max(rates.values()), options.seconds))


if __name__ == "__main__":
    main()

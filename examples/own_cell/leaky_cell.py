"""A cell of your own. To train it here and now:

    python examples/own_cell/leaky_cell.py

To offer it in the service as `"network": {"cell": "leaky"}`, run `pip install examples/own_cell` before `bptt serve`.
"""

import numpy as np
import torch
from torch import Tensor, nn


class Leaky(nn.Module):
    """An Elman layer in which each unit learns how fast to forget."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.mix = nn.Linear(input_size + hidden_size, hidden_size)
        self.pace = nn.Parameter(torch.linspace(-2, 3, hidden_size))

    def forward(self, inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """inputs: (steps, lanes, input_size); state: (lanes, hidden_size), or None at a sequence's beginning."""
        hidden = inputs.new_zeros(inputs.shape[1], len(self.pace)) if state is None else state
        pace, outputs = self.pace.sigmoid(), []
        for step in inputs:
            hidden = hidden.lerp(self.mix(torch.cat([step, hidden], dim=1)).tanh(), pace)
            outputs.append(hidden)
        return torch.stack(outputs), hidden


def main() -> None:
    from bptt_engine import Learner, ModelSpec

    signal = np.random.default_rng(0).normal(size=3000)
    echo = np.roll(signal, 3)
    learner = Learner(ModelSpec(targets=[], covariates=["signal"], outcomes=["echo"]), core=Leaky)
    learner.observe("line", {"signal": signal, "echo": echo})

    expected = learner.scores("line", from_step=2500)["columns"]["echo"]["expected"]
    print(f"Error {np.std(expected - echo[2500:]):.2f}, where guessing gives 1.")
    print(f"Most gradient reaches the input {np.argmax(learner.gradients()['by_lag'])} steps back.")


if __name__ == "__main__":
    main()

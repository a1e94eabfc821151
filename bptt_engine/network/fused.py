"""One layer on the fused kernels, as a differentiable function of float32 tensors on the CPU."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bptt_engine.network import buffers, loop
from bptt_engine.network.cells import Cell
from bptt_engine.network.compiler import position, positions
from bptt_engine.network.loop import BackwardJob, ForwardJob, LayerShape
from bptt_engine.network.matrix import add_up
from bptt_engine.network.simd import LINE
from bptt_engine.network.threads import run_all, share_out

_FEW_LANES, _MANY_LANES, _LARGEST_CACHED_SIZE = 16, 32, 128
"""Few lanes keep a step in the first cache. Weights too large for the second need many, to be worth a fetch."""
_MOST_REMEMBERED_LANES = 1024


def _odd_lines(floats: int) -> int:
    """Round a stride up to an odd number of cache lines, which spreads rows over all of a cache's sets."""
    return (-(-floats // LINE) | 1) * LINE


@cache
def lay_out(cell: type[Cell], inputs: int, hidden: int, bias: bool) -> LayerShape:
    padding = -(inputs + 1) % LINE
    return LayerShape(
        inputs=inputs,
        hidden=hidden,
        state=cell.parts * hidden,
        gates=cell.gates,
        input_gates=cell.input_gates,
        hidden_gates=cell.hidden_gates,
        weights=(cell.input_gates * inputs + cell.gates + cell.hidden_gates * hidden) * hidden,
        constants=cell.constants,
        bias=int(bias),
        record=_odd_lines(padding + inputs + 1 + (cell.parts + cell.kept) * hidden),
        padding=padding,
        gate_stride=_odd_lines(cell.gates * hidden),
        block_lanes=_FEW_LANES if hidden <= _LARGEST_CACHED_SIZE else _MANY_LANES,
    )


class Pass:
    """A layer's plan for lanes of given lengths. It trusts them, and the shapes of inputs and state."""

    def __init__(self, cell: type[Cell], layout: LayerShape, steps: int, packed_lengths: bytes) -> None:
        lengths = np.frombuffer(packed_lengths, np.int64)
        self.cell, self.layout, self.steps, self.lanes = cell, layout, steps, len(lengths)
        self.schedule = np.empty((3, self.lanes + 1), np.int64)
        events = loop.plan(self.schedule, lengths, steps)
        self.records = events + self.lanes
        self.shares = share_out(self.lanes, events * layout.weights, layout.block_lanes)
        self.scratch_size = loop.scratch_size(layout)

    def run(self, inputs: Tensor, state: Tensor, weight: Tensor, constants: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs and the final state."""
        inputs, state, weight = inputs.contiguous(), state.contiguous(), weight.contiguous()
        sizes = (weight.numel(), 0 if constants is None else constants.numel() // self.layout.hidden)
        if sizes != (self.layout.weights, self.layout.constants):  # Kernels see only addresses.
            raise ValueError("This layer's weights were replaced by others of another size. Build a new layer.")
        if needs_graph(weight, inputs, state, constants):
            return _Differentiable.apply(inputs, state, weight, constants, self)
        return self.forward(inputs, state, weight, constants, None)

    def forward(
        self, inputs: Tensor, state: Tensor, weight: Tensor, constants: Tensor | None, tape: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        layout = self.layout
        outputs, final = buffers.empty(self.steps, self.lanes, layout.hidden), buffers.empty(self.lanes, layout.state)
        memory = positions(weight, constants, inputs, state, outputs, final, tape)
        run_all(self._forward_share, self.shares, ForwardJob(loop.step_routine(self.cell), *memory))
        return outputs, final

    def backward(
        self, wanted: Sequence[bool], saved: Sequence[Any], d_outputs: Tensor | None, d_final: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Return the wanted gradients of the inputs, state, weight and constants."""
        layout, (weight, constants, tape), shares = self.layout, saved, len(self.shares)
        if d_outputs is None:
            d_outputs = weight.new_zeros(self.steps, self.lanes, layout.hidden)
        d_outputs = d_outputs.contiguous()
        d_final = None if d_final is None else d_final.contiguous()
        d_inputs = buffers.empty(self.steps, self.lanes, layout.inputs) if wanted[0] else None
        d_state = buffers.empty(self.lanes, layout.state) if wanted[1] else None
        # Each share has sums of its own, added up in order, so that the threads' timing changes no bit.
        d_weight = buffers.empty(shares * weight.shape[0], layout.hidden) if wanted[2] else None
        d_constants = None if constants is None else constants.new_zeros(shares * layout.constants, layout.hidden)
        transposed = buffers.scratch(layout.weights, "weights")
        loop.transpose_weight(layout, position(weight), transposed, wanted[0])
        memory = positions(constants, tape, d_outputs, d_final, d_inputs, d_state, d_weight, d_constants)
        run_all(self._backward_share, self.shares, BackwardJob(loop.reverse_routine(self.cell), transposed, *memory))
        if shares > 1:
            d_weight, d_constants = _add_up(d_weight, shares), _add_up(d_constants, shares)
        return d_inputs, d_state, d_weight, d_constants

    def _forward_share(self, begin: int, end: int, job: ForwardJob) -> None:
        loop.forward(begin, end, buffers.scratch(self.scratch_size), self.layout, self.schedule, job)

    def _backward_share(self, begin: int, end: int, job: BackwardJob) -> None:
        share = begin // max(self.shares[0][1], 1)
        loop.backward(begin, end, share, buffers.scratch(self.scratch_size), self.layout, self.schedule, job)


_recent_pass = lru_cache(maxsize=64)(Pass)


def plan(cell: type[Cell], layout: LayerShape, steps: int, lengths: np.ndarray) -> Pass:
    """Small batches recur, and planning would be much of their cost."""
    return (_recent_pass if len(lengths) <= _MOST_REMEMBERED_LANES else Pass)(cell, layout, steps, lengths.tobytes())


def _add_up(stacked: Tensor | None, count: int) -> Tensor | None:
    if stacked is None:
        return None
    total = buffers.empty(stacked.shape[0] // count, stacked.shape[1])
    add_up(count, total.numel(), position(total), position(stacked))
    return total


def needs_graph(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_second_derivatives() -> None:
    """For the start of a backward pass, where torch enables gradients only under `create_graph`."""
    if torch.is_grad_enabled():
        raise RuntimeError("Fused kernels have no second derivatives. For create_graph=True, convert with .double().")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, state: Tensor, weight: Tensor, constants: Tensor | None, run: Pass
    ) -> tuple[Tensor, Tensor]:
        context.run, tape = run, buffers.empty(run.records, run.layout.record)
        context.set_materialize_grads(False)
        context.save_for_backward(weight, constants, tape)
        return run.forward(inputs, state, weight, constants, tape)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        return *context.run.backward(context.needs_input_grad, context.saved_tensors, *gradients), None

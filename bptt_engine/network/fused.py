"""One layer on the fused kernels, as a differentiable function of float32 tensors on the CPU."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bptt_engine.network import buffers, loop
from bptt_engine.network.cells import Cell
from bptt_engine.network.compiler import position
from bptt_engine.network.loop import Layout
from bptt_engine.network.matrix import TILE_ROWS
from bptt_engine.network.threads import run_all, share_out

_LINE_FLOATS = 16


def _odd_lines(floats: int) -> int:
    """Round a stride up to an odd number of cache lines, which spreads rows over all of a cache's sets."""
    return (-(-floats // _LINE_FLOATS) | 1) * _LINE_FLOATS


@cache
def lay_out(cell: Cell, inputs: int, hidden: int, bias: bool) -> Layout:
    padding = -(inputs + 1) % _LINE_FLOATS
    return Layout(
        inputs=inputs,
        hidden=hidden,
        state=cell.parts * hidden,
        gates=cell.gates,
        input_gates=cell.input_gates,
        hidden_gates=cell.hidden_gates,
        bias=int(bias),
        record=_odd_lines(padding + inputs + 1 + (cell.parts + cell.kept) * hidden),
        padding=padding,
        gate_stride=_odd_lines(cell.gates * hidden),
        # Few lanes keep a step in the first cache; weights too large for the second need many, to be worth a fetch.
        block_lanes=TILE_ROWS * (2 if hidden <= 128 else 6),
    )


def run_layer(
    cell: Cell,
    layout: Layout,
    schedule: np.ndarray,
    inputs: Tensor,
    state: Tensor,
    weight: Tensor,
    constants: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final state. Shapes are trusted: the kernels see only addresses."""
    inputs, state, weight = inputs.contiguous(), state.contiguous(), weight.contiguous()
    learns = weight.requires_grad or (constants is not None and constants.requires_grad)
    if torch.is_grad_enabled() and (learns or inputs.requires_grad or state.requires_grad):
        return _Layer.apply(inputs, state, weight, constants, (cell, layout, schedule))
    return _forward(cell, layout, schedule, inputs, state, weight, constants, tape=0)


def _shares(layout: Layout, schedule: np.ndarray, weight: Tensor) -> list[tuple[int, int]]:
    lanes = schedule.shape[1] - 1
    events = schedule.item(loop.RECORD, lanes) - lanes
    return share_out(lanes, events * weight.numel(), layout.block_lanes)


def _forward(
    cell: Cell,
    layout: Layout,
    schedule: np.ndarray,
    inputs: Tensor,
    state: Tensor,
    weight: Tensor,
    constants: Tensor | None,
    tape: int,
) -> tuple[Tensor, Tensor]:
    steps, lanes, _ = inputs.shape
    outputs, final = buffers.empty(steps, lanes, layout.hidden), buffers.empty(lanes, layout.state)
    shares = _shares(layout, schedule, weight)
    step_address = loop.step_routine(cell).address
    weights = position(weight), 0 if constants is None else position(constants)
    values = position(inputs), position(state), position(outputs), position(final), tape

    def work(share: int) -> None:
        scratch = buffers.scratch(loop.forward_scratch(layout))
        loop.forward(*shares[share], scratch, layout, step_address, schedule, steps, *weights, *values)

    run_all(work, len(shares))
    return outputs, final


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        state: Tensor,
        weight: Tensor,
        constants: Tensor | None,
        plan: tuple[Cell, Layout, np.ndarray],
    ) -> tuple[Tensor, Tensor]:
        _, layout, schedule = context.plan = plan
        tape = buffers.empty(schedule.item(loop.RECORD, -1), layout.record)
        context.save_for_backward(tape, weight, constants)
        return _forward(*plan, inputs, state, weight, constants, position(tape))

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_outputs: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        cell, layout, schedule = context.plan
        tape, weight, constants = context.saved_tensors
        wants_inputs, _, wants_weight, _, _ = context.needs_input_grad
        d_outputs, d_final = d_outputs.contiguous(), d_final.contiguous()
        (steps, lanes, hidden), shares = d_outputs.shape, _shares(layout, schedule, weight)

        to_hidden = buffers.empty(hidden * (layout.hidden_gates * hidden + layout.input_gates * layout.inputs))
        to_inputs = position(to_hidden) + layout.hidden_gates * hidden * hidden if wants_inputs else 0
        loop.transpose_weight(layout, position(weight), position(to_hidden), to_inputs)

        d_inputs = buffers.empty(steps, lanes, layout.inputs).zero_() if wants_inputs else None
        d_initial = buffers.empty(lanes, layout.state)
        d_weights = buffers.empty(len(shares), *weight.shape).zero_() if wants_weight else None
        d_constants = None if constants is None else constants.new_zeros(len(shares), *constants.shape)
        reverse_address = loop.reverse_routine(cell).address
        known = position(to_hidden), to_inputs, 0 if constants is None else position(constants), position(tape)
        gradients = (
            position(d_outputs),
            position(d_final),
            0 if d_inputs is None else position(d_inputs),
            position(d_initial),
        )

        def work(share: int) -> None:
            scratch = buffers.scratch(loop.backward_scratch(layout))
            sums = [0 if total is None else position(total[share]) for total in (d_weights, d_constants)]
            loop.backward(*shares[share], scratch, *sums, layout, reverse_address, schedule, *known, *gradients)

        run_all(work, len(shares))
        return d_inputs, d_initial, *(None if t is None else t.sum(0) for t in (d_weights, d_constants)), None

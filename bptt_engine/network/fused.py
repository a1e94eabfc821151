"""One layer on the fused kernels, as a differentiable function of float32 tensors on the CPU."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bptt_engine.network import buffers, loop
from bptt_engine.network.cells import Cell
from bptt_engine.network.compiler import position, positions
from bptt_engine.network.loop import Layout
from bptt_engine.network.matrix import TILE_ROWS, add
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
        weights=(cell.input_gates * inputs + cell.gates + cell.hidden_gates * hidden) * hidden,
        bias=int(bias),
        record=_odd_lines(padding + inputs + 1 + (cell.parts + cell.kept) * hidden),
        padding=padding,
        gate_stride=_odd_lines(cell.gates * hidden),
        # Few lanes keep a step in the first cache; weights too large for the second need many, to be worth a fetch.
        block_lanes=TILE_ROWS * (2 if hidden <= 128 else 6),
    )


class Pass:
    """One layer's run over one batch. It trusts the shapes of its tensors, since kernels see only addresses."""

    __slots__ = ("cell", "lanes", "layout", "records", "schedule", "shares", "steps")

    def __init__(self, cell: Cell, layout: Layout, schedule: np.ndarray, steps: int) -> None:
        self.cell, self.layout, self.schedule, self.steps = cell, layout, schedule, steps
        self.lanes = schedule.shape[1] - 1
        self.records = schedule.item(loop.RECORD, -1)
        self.shares = share_out(self.lanes, (self.records - self.lanes) * layout.weights, layout.block_lanes)

    def run(self, inputs: Tensor, state: Tensor, weight: Tensor, constants: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs and the final state."""
        inputs, state, weight = inputs.contiguous(), state.contiguous(), weight.contiguous()
        if needs_graph(weight, inputs, state, constants):
            return _Differentiable.apply(inputs, state, weight, constants, self)
        return self.forward(inputs, state, weight, constants, tape=None)

    def forward(
        self, inputs: Tensor, state: Tensor, weight: Tensor, constants: Tensor | None, tape: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        layout = self.layout
        outputs, final = buffers.empty(self.steps, self.lanes, layout.hidden), buffers.empty(self.lanes, layout.state)
        job = layout, loop.step_routine(self.cell), self.schedule, self.steps
        memory = positions(weight, constants, inputs, state, outputs, final, tape)

        def work(share: int) -> None:
            loop.forward(*self.shares[share], buffers.scratch(loop.forward_scratch(layout)), *job, *memory)

        run_all(work, len(self.shares))
        return outputs, final

    def backward(
        self, wanted: Sequence[bool], saved: Sequence[Tensor], d_outputs: Tensor, d_final: Tensor
    ) -> list[Tensor | None]:
        """Return the wanted gradients of the inputs, state, weight and constants."""
        layout, (weight, constants, tape) = self.layout, saved
        d_inputs = buffers.empty(self.steps, self.lanes, layout.inputs) if wanted[0] else None
        d_state = buffers.empty(self.lanes, layout.state) if wanted[1] else None
        transposed = buffers.empty(layout.weights)
        loop.transpose_weight(layout, position(weight), position(transposed), wanted[0])
        job = layout, loop.reverse_routine(self.cell), self.schedule, self.steps
        memory = positions(transposed, constants, tape, d_outputs, d_final, d_inputs, d_state)
        # Each share has sums of its own, added up in order, so that the threads' timing changes no bit.
        sums = [
            (
                buffers.empty(*weight.shape) if wanted[2] else None,
                None if constants is None else torch.zeros_like(constants),
            )
            for _ in self.shares
        ]

        def work(share: int) -> None:
            scratch = buffers.scratch(loop.backward_scratch(layout))
            loop.backward(*self.shares[share], scratch, *positions(*sums[share]), *job, *memory)

        run_all(work, len(self.shares))
        for terms in sums[1:]:
            for total, term in zip(sums[0], terms, strict=True):
                if total is not None:
                    add(total.numel(), *positions(total, term))
        return [d_inputs, d_state, *sums[0]]


def needs_graph(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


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
        context.save_for_backward(weight, constants, tape)
        return run.forward(inputs, state, weight, constants, tape)

    @staticmethod
    def backward(context: Any, d_outputs: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        wanted, saved = context.needs_input_grad, context.saved_tensors
        return *context.run.backward(wanted, saved, d_outputs.contiguous(), d_final.contiguous()), None

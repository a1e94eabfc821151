"""The time loop, forward and back, compiled once for all cells.

Lanes are sorted by length and cut into blocks, and a block runs through all its steps while it is in cache. Its live
lanes are always its first ones. Each step of each lane has a *record*, `[input, 1, state, kept values]`, so that a gate
is one product of a slice of the records with a slice of the weights. The *tape* is the records of every step.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import register_jitable

from bptt_engine.network.cells import Cell
from bptt_engine.network.compiler import call, kernel, routine
from bptt_engine.network.matrix import FAN_ROWS, Matrix, product, transpose
from bptt_engine.network.simd import (
    LINE,
    Columns,
    copy,
    elementwise,
    fill,
    flush_denormals,
    prefetch,
    restore_denormals,
)

LANE, LENGTH, RECORD = range(3)
"""The rows of a schedule. It has a column for each lane from the longest down, and one for all steps and records."""

PENDING_RECORDS = 96
"""Gradients of gates wait until there are this many, to reach the weights in one deep product."""


class LayerShape(NamedTuple):
    """A layer's sizes, in floats."""

    inputs: int
    hidden: int
    state: int
    gates: int
    input_gates: int
    hidden_gates: int
    weights: int
    constants: int  # For each unit.
    bias: int  # The number between a record's input and its state: 1, or 0 for a layer without biases.
    record: int
    padding: int  # Before a record's input, to put its state at the start of a cache line.
    gate_stride: int
    block_lanes: int  # At most.


class ForwardJob(NamedTuple):
    """The cell's compiled `step`, and positions."""

    step: int
    weight: int
    constants: int
    inputs: int
    initial: int
    outputs: int
    final: int
    tape: int  # With 0, each step overwrites the records of the last.


class BackwardJob(NamedTuple):
    """The cell's compiled `reverse`, and positions. A gradient at 0 is zero, or not wanted."""

    reverse: int
    transposed: int  # As `transpose_weight` leaves it.
    constants: int
    tape: int
    d_outputs: int
    d_final: int
    d_inputs: int
    d_initial: int
    d_weight: int  # This and the next hold a sum for each share.
    d_constants: int  # It starts as zeros.


@register_jitable
def gate_span(layout: LayerShape, gate: int) -> tuple[int, int, int]:
    """Where in `[input, 1, output]` a gate starts to read, how many floats it reads, and where its weights start."""
    first_hidden = layout.gates - layout.hidden_gates
    start = 0 if gate < layout.input_gates else layout.inputs
    end = layout.inputs + 1 + (layout.hidden if gate >= first_hidden else 0)
    row = min(gate, layout.input_gates) * layout.inputs + gate + max(gate - first_hidden, 0) * layout.hidden
    return start, end - start, row * layout.hidden


@register_jitable
def _even_block(layout: LayerShape, lanes: int) -> int:
    """The size that cuts lanes into the fewest blocks and leaves no sliver."""
    blocks = -(-lanes // layout.block_lanes)
    return -(-lanes // blocks) if lanes else 1


def scratch_size(layout: LayerShape) -> int:
    """Enough for a block in either direction: gates, and a record or the gradients of a state and an input."""
    return LINE + PENDING_RECORDS * layout.gate_stride + layout.block_lanes * (layout.gate_stride + layout.record)


_body: Any = None  # Given to each compilation of `_for_one_lane`.


def _for_one_lane(hidden: int, a: int, b: int, c: int, d: int, e: int, f: int) -> None:
    _body(hidden, a, b, c, d, e, f)


@cache
def step_routine(cell: type[Cell]) -> int:
    """Compile a cell's `step`, and return its address."""

    def step(columns: Columns, *positions: ir.Value) -> None:
        gates, constants, before, after, output, kept = positions
        state, values = cell.step(
            columns.load(gates, cell.gates), columns.load(before, cell.parts), columns.load(constants, cell.constants)
        )
        columns.store(after, state)
        columns.store(output, state[:1])
        with columns.builder.if_then(cgutils.is_not_null(columns.builder, kept)):
            columns.store(kept, values)

    return routine(_for_one_lane, cell.step.__qualname__, _body=elementwise(step))


@cache
def reverse_routine(cell: type[Cell]) -> int:
    """Compile a cell's `reverse`, and return its address."""

    def reverse(columns: Columns, *positions: ir.Value) -> None:
        d_gates, d_state, d_constants, d_output, state, constants = positions
        d_next, saved = columns.load(d_state, cell.parts), columns.load(state, cell.parts + cell.kept)
        d_next[0] += columns.load(d_output)[0]
        before, kept = saved[: cell.parts], saved[cell.parts :]
        gradients = cell.reverse(d_next, before, columns.load(constants, cell.constants), kept)
        totals = columns.load(d_constants, cell.constants)
        columns.store(d_gates, gradients[0])
        columns.store(d_state, gradients[1])
        columns.store(d_constants, [total + term for total, term in zip(totals, gradients[2], strict=True)])

    return routine(_for_one_lane, cell.reverse.__qualname__, _body=elementwise(reverse))


@kernel
def are_within(lengths: np.ndarray, steps: int) -> bool:
    outside = 0
    for length in lengths:
        outside += length < 0 or length > steps
    return outside == 0


@kernel
def plan(schedule: np.ndarray, lengths: np.ndarray, steps: int) -> int:
    """Fill a (3, lanes + 1) schedule. Return the number of live steps."""
    lanes = len(lengths)
    places = np.empty(steps + 2, np.int64)  # A counting sort, by the number of steps that a lane misses.
    for missed in range(steps + 2):
        places[missed] = 0
    for length in lengths:
        places[steps - length + 1] += 1
    for missed in range(steps):
        places[missed + 1] += places[missed]
    for lane in range(lanes):
        place = places[steps - lengths[lane]]
        places[steps - lengths[lane]] += 1
        schedule[LANE, place], schedule[LENGTH, place] = lane, lengths[lane]
    schedule[LENGTH, lanes], schedule[RECORD, 0] = steps, 0
    for place in range(lanes):  # One spare record a lane takes the state after its last step.
        schedule[RECORD, place + 1] = schedule[RECORD, place] + schedule[LENGTH, place] + 1
    return schedule[RECORD, lanes] - lanes


@register_jitable
def _sum_gates(
    layout: LayerShape, live: int, sums: int, records: int, weight: int, ahead: int, last_first: bool
) -> None:
    """Write each live lane's gates, and fetch the `ahead` floats of the next step's records meanwhile."""
    hidden, piece = layout.hidden, ahead // layout.gates
    if live == 1 and layout.input_gates == layout.hidden_gates == FAN_ROWS:
        depth = layout.inputs + 1 + hidden
        out, right = Matrix(sums, hidden), Matrix(weight, hidden)
        product((FAN_ROWS, hidden, depth), out, Matrix(records, 0), right, fan_skip=depth * hidden)
    else:
        for turn in range(layout.gates):
            gate = layout.gates - 1 - turn if last_first else turn  # The weights used last are still in cache.
            start, depth, matrix = gate_span(layout, gate)
            out = Matrix(sums + gate * hidden, layout.gate_stride)
            left, right = Matrix(records + start, layout.record), Matrix(weight + matrix, hidden)
            product((live, hidden, depth), out, left, right, fetch=(records + ahead + turn * piece, piece))


@kernel
def forward(begin: int, end: int, scratch: int, layout: LayerShape, schedule: np.ndarray, job: ForwardJob) -> None:
    """Run places `begin` to `end` of the schedule."""
    steps, lanes, hidden, size = schedule[LENGTH, -1], schedule.shape[1] - 1, layout.hidden, layout.record
    tape = job.tape
    to_state = layout.inputs + 1
    block_lanes = _even_block(layout, end - begin)
    for block in range(begin, end, block_lanes):
        count = min(block_lanes, end - block)
        records = tape + schedule[RECORD, block] * size if tape else scratch + layout.block_lanes * layout.gate_stride
        records += layout.padding
        for row in range(count):
            copy(
                layout.state, records + row * size + to_state, job.initial + schedule[LANE, block + row] * layout.state
            )
        live = count
        for step in range(steps + 1):
            while live and schedule[LENGTH, block + live - 1] == step:
                live -= 1
                lane = schedule[LANE, block + live]
                copy(layout.state, job.final + lane * layout.state, records + live * size + to_state)
                for later in range(step, steps):
                    fill(hidden, job.outputs + (later * lanes + lane) * hidden, 0)
            if not live:
                break
            for row in range(live):
                event = step * lanes + schedule[LANE, block + row]
                copy(layout.inputs, records + row * size, job.inputs + event * layout.inputs)
                fill(1, records + row * size + layout.inputs, layout.bias)
                prefetch(layout.inputs, job.inputs + (event + lanes) * layout.inputs)
                prefetch(hidden, job.outputs + event * hidden)
            ahead = live * size if tape else 0
            _sum_gates(layout, live, scratch, records, job.weight, ahead, step % 2 == 1)
            for row in range(live):
                gates, state = scratch + row * layout.gate_stride, records + row * size + to_state
                output = job.outputs + (step * lanes + schedule[LANE, block + row]) * hidden
                kept = state + layout.state if tape else 0
                call(job.step, hidden, gates, job.constants, state, state + ahead, output, kept)
            records += ahead


@kernel
def transpose_weight(layout: LayerShape, weight: int, to_hidden: int, with_inputs: bool) -> None:
    """Stack the gates' transposed matrices: those that read the output and then, if asked, those that read inputs."""
    inputs, hidden = layout.inputs, layout.hidden
    to_inputs = to_hidden + layout.hidden_gates * hidden * hidden
    for gate in range(layout.gates):
        start, depth, matrix = gate_span(layout, gate)
        if start == 0 and with_inputs:
            transpose(inputs, hidden, to_inputs + gate * hidden * inputs, weight + matrix)
        if start + depth > inputs + 1:
            transpose(hidden, hidden, to_hidden, weight + matrix + (depth - hidden) * hidden)
            to_hidden += hidden * hidden


@kernel
def backward(
    begin: int, end: int, share: int, scratch: int, layout: LayerShape, schedule: np.ndarray, job: BackwardJob
) -> None:
    """Write the gradients of places `begin` to `end`."""
    steps, lanes, inputs, hidden = schedule[LENGTH, -1], schedule.shape[1] - 1, layout.inputs, layout.hidden
    size, stride, width = layout.record, layout.gate_stride, layout.state
    to_hidden = Matrix(job.transposed, hidden)
    to_inputs = Matrix(job.transposed + layout.hidden_gates * hidden * hidden, inputs)
    d_constants = job.d_constants + share * layout.constants * hidden
    d_weight = job.d_weight + share * layout.weights
    if job.d_weight:
        fill(layout.weights, d_weight, 0)
    flush_denormals(scratch)
    pending_end = scratch + LINE + (PENDING_RECORDS + layout.block_lanes) * stride
    d_state = pending_end
    d_read = d_state + layout.block_lanes * width
    block_lanes = _even_block(layout, end - begin)
    for block in range(begin, end, block_lanes):
        count = min(block_lanes, end - block)
        for row in range(count):
            if job.d_final:
                copy(width, d_state + row * width, job.d_final + schedule[LANE, block + row] * width)
            else:
                fill(width, d_state + row * width, 0)
        records = job.tape + (schedule[RECORD, block + count] - count) * size + layout.padding
        live = pending = 0
        for step in range(schedule[LENGTH, block] - 1, -1, -1):
            while live < count and schedule[LENGTH, block + live] > step:
                live += 1
            records -= live * size
            pending += live
            d_gates = pending_end - pending * stride  # Filled from the end, to lie in the order of the tape.
            for row in range(live):
                d_output = job.d_outputs + (step * lanes + schedule[LANE, block + row]) * hidden
                d_gate, d_next, state = d_gates + row * stride, d_state + row * width, records + row * size + inputs + 1
                call(job.reverse, hidden, d_gate, d_next, d_constants, d_output, state, job.constants)
                prefetch(hidden, d_output - lanes * hidden)
            if layout.hidden_gates:
                out, depth = Matrix(d_state, width), layout.hidden_gates * hidden
                left = Matrix(d_gates + layout.gates * hidden - depth, stride)
                fetch = records - live * size, live * size
                product((live, hidden, depth), out, left, to_hidden, start=out, fetch=fetch)
            if job.d_inputs:
                out, depth = Matrix(d_read, inputs), layout.input_gates * hidden
                product((live, inputs, depth), out, Matrix(d_gates, stride), to_inputs)
                for row in range(live):
                    event = step * lanes + schedule[LANE, block + row]
                    copy(inputs, job.d_inputs + event * inputs, d_read + row * inputs)
            if pending >= PENDING_RECORDS or step == 0:
                for gate in range(layout.gates if job.d_weight else 0):
                    start, rows, matrix = gate_span(layout, gate)
                    out = Matrix(d_weight + matrix, hidden)
                    left, right = Matrix(records + start, size), Matrix(d_gates + gate * hidden, stride)
                    product((rows, hidden, pending), out, left, right, start=out, transposes_left=True)
                pending = 0
        for row in range(count):
            lane = schedule[LANE, block + row]
            if job.d_initial:
                copy(width, job.d_initial + lane * width, d_state + row * width)
            for later in range(schedule[LENGTH, block + row], steps if job.d_inputs else 0):
                fill(inputs, job.d_inputs + (later * lanes + lane) * inputs, 0)
    restore_denormals(scratch)

"""A linear map on the recurrent layers' matrix product, for heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bptt_engine.network import buffers
from bptt_engine.network.compiler import kernel, position
from bptt_engine.network.fused import needs_graph, refuse_second_derivatives
from bptt_engine.network.matrix import TILE_ROWS, Matrix, product, transpose
from bptt_engine.network.simd import fill
from bptt_engine.network.threads import run_all, share_out

_BLOCK_ROWS = 16 * TILE_ROWS
_BLOCK_COLUMNS = 64


def linear(inputs: Tensor | Sequence[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    """Return `inputs @ weight + bias`. In float32 on the CPU, a row's bits do not depend on the other rows.

    inputs: (..., n_in), or several tensors that are read as if joined on their last axis
    weight: (n_in, n_out)
    bias: (n_out,)
    """
    parts = [inputs] if isinstance(inputs, Tensor) else inputs
    shapes = [part.shape for part in parts]
    fits = bias.ndim == 1 and weight.shape == (sum(shape[-1] for shape in shapes), bias.shape[0])
    if not fits or any(shape[:-1] != shapes[0][:-1] for shape in shapes):
        raise ValueError(
            f"Inputs shaped {[tuple(shape) for shape in shapes]} do not fit a weight of {tuple(weight.shape)} and a "
            f"bias of {tuple(bias.shape)}. Pass (..., n_in), (n_in, n_out) and (n_out,)."
        )
    tensors = [tensor.contiguous() for tensor in (weight, bias, *parts)]
    if not all(tensor.dtype == torch.float32 and tensor.is_cpu for tensor in tensors):
        return torch.cat(list(parts), dim=-1) @ weight + bias
    if needs_graph(*tensors):
        return _Linear.apply(*tensors)
    return _forward(*tensors)


@kernel
def _apply(
    begin: int, end: int, out: int, width: int, start: int, start_stride: int, values: int, depth: int, matrix: int
) -> None:
    """`out = start + values @ matrix` for some rows, a cache's worth at a time."""
    for row in range(begin, end, _BLOCK_ROWS):
        target, initial = Matrix(out + row * width, width), Matrix(start + row * start_stride, start_stride)
        left, right = Matrix(values + row * depth, depth), Matrix(matrix, width)
        product((min(_BLOCK_ROWS, end - row), width, depth), target, left, right, start=initial)


@kernel
def _correlate(rows: int, begin: int, end: int, out: int, values: int, size: int, gradients: int, width: int) -> None:
    """`out = values.T @ gradients` for some columns. A `size` of 0 means ones, with `values` as scratch."""
    if not size:
        fill(1, values, 1)
    left, right = Matrix(values, size), Matrix(gradients + begin, width)
    product((max(size, 1), end - begin, rows), Matrix(out + begin, width), left, right, transposes_left=True)


def _forward(weight: Tensor, bias: Tensor, *parts: Tensor) -> Tensor:
    width, leading = weight.shape[1], parts[0].shape[:-1]
    outputs, rows = buffers.empty(*leading, width), leading.numel()
    shares = share_out(rows, rows * weight.numel(), _BLOCK_ROWS)

    def work(begin: int, end: int) -> None:
        out, matrix, start = position(outputs), position(weight), (position(bias), 0)
        for part in parts:
            _apply(begin, end, out, width, *start, position(part), part.shape[-1], matrix)
            matrix, start = matrix + part.shape[-1] * width, (out, width)

    run_all(work, shares)
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor, *parts: Tensor) -> Tensor:
        context.save_for_backward(weight, *parts)
        return _forward(weight, bias, *parts)

    @staticmethod
    def backward(context: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        weight, *parts = context.saved_tensors
        wants_weight, wants_bias, *wanted = context.needs_input_grad
        d_outputs = d_outputs.contiguous()
        d_weight, d_bias = _weight_gradients(d_outputs, weight, parts) if wants_weight or wants_bias else (None, None)
        d_parts, matrix = [], position(weight)
        for part, wants in zip(parts, wanted, strict=True):
            d_parts.append(_input_gradient(d_outputs, matrix, part.shape) if wants else None)
            matrix += part.shape[-1] * weight.shape[1]
        return d_weight, d_bias, *d_parts


def _weight_gradients(d_outputs: Tensor, weight: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    rows, width = d_outputs.shape[:-1].numel(), weight.shape[1]
    d_weight, d_bias = buffers.empty(*weight.shape), buffers.empty(width)
    shares = share_out(
        width, rows * weight.numel(), _BLOCK_COLUMNS
    )  # By columns, so that no two threads add to one sum.

    def work(begin: int, end: int) -> None:
        out, gradients = position(d_weight), position(d_outputs)
        _correlate(rows, begin, end, position(d_bias), buffers.scratch(1), 0, gradients, width)
        for part in parts:
            if size := part.shape[-1]:
                _correlate(rows, begin, end, out, position(part), size, gradients, width)
                out += size * width

    run_all(work, shares)
    return d_weight, d_bias


def _input_gradient(d_outputs: Tensor, matrix: int, shape: torch.Size) -> Tensor:
    rows, size, width = shape[:-1].numel(), shape[-1], d_outputs.shape[-1]
    d_part, transposed = buffers.empty(*shape), buffers.empty(width, size)
    transpose(size, width, position(transposed), matrix)
    shares = share_out(rows, rows * size * width, _BLOCK_ROWS)
    operands = position(d_part), size, 0, 0, position(d_outputs), width, position(transposed)
    run_all(_apply, shares, *operands)
    return d_part

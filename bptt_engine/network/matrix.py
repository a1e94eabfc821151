"""The one matrix product that every layer uses, built on a tile of registers, and a transpose to feed it."""

from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from bptt_engine.network.compiler import INT, inlined, kernel, routine
from bptt_engine.network.simd import (
    FLOATS,
    LINE,
    REGISTERS,
    WIDTH,
    Columns,
    Vector,
    copy,
    elementwise,
    emit_prefetch,
    first,
    offset,
)

# The sums, one row of the right matrix and one broadcast number fill the registers.
TILE_ROWS = 6
FAN_ROWS = 4
_TILE_VECTORS = REGISTERS // 8
_TILE_COLUMNS = _TILE_VECTORS * WIDTH
_SLAB_DEPTH = 320
_CASES_A_HEIGHT = 16


class Matrix(NamedTuple):
    position: int
    stride: int
    """Between rows."""


ZEROS = Matrix(0, 0)


def _emit_tile(
    builder: ir.IRBuilder, rows: int, masks: list[ir.Value | None], right_skip: ir.Value | int, *operands: ir.Value
) -> None:
    """Row `r` reads its right matrix `r * right_skip` floats on. With a constant 0, all rows share one load."""
    depth, out, out_stride, start, start_stride, left, left_stride, left_step, right, right_stride, *fetch = operands
    cells = [(row, vector) for row in range(rows) for vector in range(len(masks))]
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}

    def at(matrix: ir.Value, stride: ir.Value | int, row: int, vector: int) -> ir.Value:
        return offset(builder, offset(builder, matrix, row, stride), vector, WIDTH)

    with builder.if_then(cgutils.is_not_null(builder, start)):
        for (row, vector), total in sums.items():
            builder.store(Vector.load(builder, at(start, start_stride, row, vector), masks[vector]).value, total)
    with cgutils.for_range(builder, depth) as loop:
        emit_prefetch(builder, offset(builder, fetch[0], loop.index, fetch[1]))
        column, line = offset(builder, left, loop.index, left_step), offset(builder, right, loop.index, right_stride)
        for row in range(rows):
            if row == 0 or isinstance(right_skip, ir.Value):
                across = [Vector.load(builder, at(line, right_skip, row, v), mask) for v, mask in enumerate(masks)]
            factor = Vector.broadcast(builder, offset(builder, column, row, left_stride))
            for vector, values in enumerate(across):
                total = sums[row, vector]
                builder.store(factor.fma(values, Vector(builder, builder.load(total))).value, total)
    for (row, vector), total in sums.items():
        Vector(builder, builder.load(total)).store(at(out, out_stride, row, vector), masks[vector])


@inlined
def _tile(builder: ir.IRBuilder, rows: ir.Value, columns: ir.Value, right_skip: ir.Value, *operands: ir.Value) -> None:
    """A product small enough for the registers. Each size has its own unrolled code, and a fan counts as height 0."""
    whole_vectors, rest = builder.udiv(columns, INT(WIDTH)), builder.urem(columns, INT(WIDTH))
    tail = first(builder, rest)
    width_case = offset(builder, builder.zext(cgutils.is_not_null(builder, rest), INT), whole_vectors, 2)
    height_case = builder.select(cgutils.is_null(builder, right_skip), rows, INT(0))
    done = builder.append_basic_block()
    switch = builder.switch(offset(builder, width_case, height_case, _CASES_A_HEIGHT), done)
    for height in range(TILE_ROWS + 1):
        for halves in range(1, 2 * _TILE_VECTORS + 1):
            block = builder.append_basic_block()
            switch.add_case(INT(_CASES_A_HEIGHT * height + halves), block)
            builder.position_at_end(block)
            masks = [None] * (halves // 2) + [tail] * (halves % 2)
            _emit_tile(builder, height or FAN_ROWS, masks, 0 if height else right_skip, *operands)
            builder.branch(done)
    builder.position_at_end(done)


def _product(
    rows: int,
    columns: int,
    depth: int,
    out: int,
    out_stride: int,
    start: int,
    start_stride: int,
    left: int,
    left_stride: int,
    left_step: int,
    right: int,
    right_stride: int,
    right_skip: int,
    fetch: int,
    fetch_size: int,
) -> None:
    """`product` as a C function, which is compiled once and takes only integers."""
    work = -(-rows // TILE_ROWS) * -(-columns // _TILE_COLUMNS) * depth
    pace = min(-(-fetch_size // max(work, 1)), LINE)
    fetch = fetch or out
    for inner in range(0, max(depth, 1), _SLAB_DEPTH):
        slab = min(_SLAB_DEPTH, depth - inner)
        for column in range(0, columns, _TILE_COLUMNS):
            width = min(_TILE_COLUMNS, columns - column)
            panel = right + inner * right_stride + column, right_stride
            row = 0
            while row < rows:
                height = min(rows - row, TILE_ROWS)
                if TILE_ROWS < rows - row < 2 * TILE_ROWS:  # Two middling tiles beat a full one and a sliver.
                    height = (rows - row + 1) // 2
                target = out + row * out_stride + column, out_stride
                source = start + row * start_stride + column if start else 0, start_stride
                factors = left + row * left_stride + inner * left_step, left_stride, left_step
                _tile(height, width, right_skip, slab, *target, *source, *factors, *panel, fetch, pace)
                fetch += slab * pace
                row += height
        start, start_stride = out, out_stride


binding.add_symbol("bptt_product", routine(_product))
_compiled_product: Any = types.ExternalFunction(
    "bptt_product", types.void(*[types.int64] * _product.__code__.co_argcount)
)


@register_jitable(forceinline=True)
def product(
    size: tuple[int, int, int],
    out: Matrix,
    left: Matrix,
    right: Matrix,
    start: Matrix = ZEROS,
    transposes_left: bool = False,
    fan_skip: int = 0,
    fetch: tuple[int, int] = (0, 0),
) -> None:
    """`out = start + left @ right`, for kernels. `size` is the rows and columns of `out`, and the depth of each sum.

    Every element is summed in order of depth, so its bits do not depend on the other rows.

    A lone row has too few sums to keep the multipliers busy. So a *fan* does `FAN_ROWS` products of one row at once:
    each row has a right matrix of its own, `fan_skip` floats after the last.

    `fetch` is a position and a number of floats. They are brought into cache meanwhile, at a pace that hides the wait.
    """
    sums = out.position, out.stride, start.position, start.stride
    left_strides = (1, left.stride) if transposes_left else (left.stride, 1)
    factors = left.position, *left_strides, right.position, right.stride
    _compiled_product(*size, *sums, *factors, fan_skip, *fetch)


@inlined
def _transpose_square(builder: ir.IRBuilder, rows: ir.Value, columns: ir.Value, *operands: ir.Value) -> None:
    target, target_stride, source, source_stride = operands

    def mask(line: int, lines: ir.Value, length: ir.Value) -> ir.Value:
        return first(builder, builder.select(builder.icmp_signed("<", INT(line), lines), length, INT(0)))

    square = [
        Vector.load(builder, offset(builder, source, row, source_stride), mask(row, rows, columns))
        for row in range(WIDTH)
    ]
    # A perfect shuffle of all the elements, done log2(WIDTH) times, is a transpose.
    half = WIDTH // 2
    zips = [[start + index // 2 + index % 2 * WIDTH for index in range(WIDTH)] for start in (0, half)]
    for _ in range(half.bit_length()):
        square = [square[row].shuffle(square[row + half], indices) for row in range(half) for indices in zips]
    for column, vector in enumerate(square):
        vector.store(offset(builder, target, column, target_stride), mask(column, columns, rows))


@kernel
def transpose(rows: int, columns: int, target: int, source: int) -> None:
    """Write a dense (rows, columns) matrix as a dense (columns, rows) one."""
    for row in range(0, rows, WIDTH):
        for column in range(0, columns, WIDTH):
            to, of = target + column * rows + row, source + row * columns + column
            _transpose_square(rows - row, columns - column, to, rows, of, columns)


@elementwise
def _add(columns: Columns, total: ir.Value, term: ir.Value) -> None:
    columns.store(total, [columns.load(total)[0] + columns.load(term)[0]])


@kernel
def add_up(count: int, size: int, total: int, terms: int) -> None:
    """Sum `count` rows of `size` floats, in order. torch's own sum would wake its threads, which then spin."""
    copy(size, total, terms)
    for term in range(1, count):
        _add(size, total, terms + term * size)

"""Who sees whom, for every rank and both passes.

A block owns a box of tokens, its *rows*, and sweeps over boxes of the tokens that they meet, its *columns*. Rows are
queries and columns are keys, except for the gradients of keys and values, where they swap. Along each axis, positions
count within one dilation group. There a row meets an interval of columns, and both of its ends grow with the row.
On a circular axis the intervals run past both ends, and only addresses wrap around.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class AxisSizes(NamedTuple):
    """One axis of a launch."""

    rows: tl.tensor  # Tokens on the side that blocks own.
    columns: tl.tensor  # Tokens on the side that they sweep over.
    window: tl.tensor
    dilation: tl.tensor
    tiles: tl.tensor  # Boxes of rows in each dilation group.


class Grid(NamedTuple):
    """How a launch's blocks divide the work. The last three fields are for packed sequences."""

    axes: tl.tuple
    heads: tl.tensor
    splits: tl.tensor
    sequences: tl.tensor
    row_offsets: tl.tensor
    column_offsets: tl.tensor


class Lattice(NamedTuple):
    """Position `p` along an axis is token `offset + p * dilation`, which wraps around if the axis is circular."""

    offsets: tl.tuple
    dilations: tl.tuple
    lengths: tl.tuple  # positions before it wraps
    tokens: tl.tuple


class Box(NamedTuple):
    """A tile's first position along each axis, and the position from which it holds nothing."""

    origin: tl.tuple
    limit: tl.tuple
    kept: tl.tensor  # False for the tokens that are padding


class Block(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    part: tl.tensor  # of a head dim that is wider than a tile
    split: tl.tensor  # of the sweep
    box: Box
    spans: tl.tuple  # for each axis, the intervals of columns that each row meets, that any row does, and that all do
    rows: Lattice
    columns: Lattice


@triton.jit
def partners(
    row: tl.tensor, queries: tl.tensor, keys: tl.tensor, window: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """The interval of keys that query `row` sees or, transposed, the interval of queries that see key `row`."""
    STRIDE: tl.constexpr = V.strides[AXIS]
    # Away from the borders, a window starts this far before the first query of its stride group.
    if V.causal[AXIS]:
        lag = window - STRIDE
    else:
        lag = (window >> 1) - STRIDE // 2
    last_start = keys - window
    if V.columns.circular[AXIS]:
        if V.transposed:  # Division truncates, so it must not see a negative number.
            start = (row + lag + (STRIDE - window % STRIDE)) // STRIDE * STRIDE - window // STRIDE * STRIDE
            stop = ((row + lag) // STRIDE + 1) * STRIDE
        else:
            start = row // STRIDE * STRIDE - lag
            stop = start + window
    elif V.transposed:
        stop = tl.where(row >= last_start, queries, tl.minimum(((row + lag) // STRIDE + 1) * STRIDE, queries))
        if V.causal[AXIS]:
            start = tl.minimum(row, queries)
        else:
            start = tl.where(row < window, 0, (row - window + lag + STRIDE) // STRIDE * STRIDE)
    else:
        start = tl.maximum(tl.minimum(row // STRIDE * STRIDE - lag, last_start), 0)
        if V.causal[AXIS]:
            stop = tl.minimum(row + 1, keys)
        else:
            stop = tl.minimum(start + window, keys)
    return start, stop


@triton.jit
def coordinate(SHAPE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Of each token of a box, in row-major order."""
    return tl.arange(0, SHAPE.size) // SHAPE.pitches[AXIS] % SHAPE.sides[AXIS]


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    quotient = (tl.cast(index, tl.uint32) // tl.cast(size, tl.uint32)).to(tl.int32)  # Signs would cost instructions.
    return quotient, index - quotient * size


@triton.jit
def find_block(grid: Grid, V: tl.constexpr) -> Block:
    """Return this block's share of the work."""
    index, part = divide(tl.program_id(0), V.parts)
    split, head = 0, 0
    if V.split:
        index, split = divide(index, grid.splits)
    if V.heads_first:
        index, head = divide(index, grid.heads)
    origin, limit, spans, row_bases, column_bases, dilations, tokens = (), (), (), (), (), (), ()
    for AXIS in tl.static_range(V.rank - 1, -1, -1):
        axis = grid.axes[AXIS]
        rows = axis.rows
        columns = axis.columns
        dilation = axis.dilation
        row_base, column_base, tokens = 0, 0, (rows,) + tokens
        if V.dilated:
            index, row_base = divide(index, dilation)
            column_base = row_base
            rows, _ = divide(rows - row_base + dilation - 1, dilation)
            columns = rows
        else:
            dilation = 1
        index, tile = divide(index, axis.tiles)
        if V.packed:
            sequence, tile = find_sequence(grid.row_offsets, grid.sequences, rows, tile, V.rows.size)
            row_base, rows = sequence_extent(grid.row_offsets, sequence, rows)
            column_base, columns = sequence_extent(grid.column_offsets, sequence, columns)
        first = tile * V.rows.sides[AXIS]
        origin, limit = (first,) + origin, (rows,) + limit
        spans = (span_of(first, rows, columns, axis.window, AXIS, V),) + spans
        row_bases, column_bases = (row_base,) + row_bases, (column_base,) + column_bases
        dilations = (dilation,) + dilations
    if not V.heads_first:
        index, head = divide(index, grid.heads)
    row_lattice = Lattice(row_bases, dilations, limit, tokens)
    column_lattice = Lattice(column_bases, dilations, limit, tokens)
    return Block(index, head, part, split, Box(origin, limit, True), spans, row_lattice, column_lattice)


@triton.jit
def span_of(
    first: tl.tensor, rows: tl.tensor, columns: tl.tensor, window: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    if V.transposed:
        queries, keys = columns, rows
    else:
        queries, keys = rows, columns
    last = tl.minimum(first + V.rows.sides[AXIS], rows) - 1
    start, stop = partners(tl.minimum(first + coordinate(V.rows, AXIS), last), queries, keys, window, AXIS, V)
    any_start, all_stop = partners(first, queries, keys, window, AXIS, V)
    all_start, any_stop = partners(last, queries, keys, window, AXIS, V)
    return (start, stop), (any_start, tl.where(first < rows, any_stop, any_start)), (all_start, all_stop)


@triton.jit
def whole_line(columns: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The lattice and the spans of columns that every row meets."""
    start = tl.zeros((V.rows.size,), tl.int32)
    return Lattice((0,), (1,), (columns,), (columns,)), (((start, start + columns), (0, columns), (0, columns)),)


@triton.jit
def find_sequence(
    offsets: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, tile: tl.tensor, SIDE: tl.constexpr
) -> tl.tuple:
    """Sequence `s` has the tiles from `offsets[s] // SIDE + s` on: enough of them, with no maximum length needed.

    The offsets never fall: see `packing`.
    """
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = sequence_extent(offsets, middle, tokens)[0] // SIDE + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    tile -= sequence_extent(offsets, low, tokens)[0] // SIDE + low
    return low, tl.where(tile < 0, tokens // SIDE + 1, tile)


@triton.jit
def sequence_extent(offsets: tl.tensor, sequence: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """First token and length, clamped so that no offsets can lead outside the tensor."""
    start = tl.minimum(tl.maximum(tl.load(offsets + sequence), 0), tokens)
    stop = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1), start), tokens)
    return start.to(tl.int32), (stop - start).to(tl.int32)


@triton.jit
def boxes_along(interval: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    start, stop = interval
    return divide(tl.maximum(stop - start, 1) + SIDE - 1, SIDE)[0]


@triton.jit
def sweep_length(spans: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """At least 1, and visibly so: ptxas makes the tensor cores wait at every instruction of a loop that may not run."""
    steps = 1
    for AXIS in tl.static_range(len(spans) - SHAPE.spanning):
        _, joint, _ = spans[AXIS]
        steps *= boxes_along(joint, SHAPE.sides[AXIS])
    return tl.maximum(steps, 1)


@triton.jit
def sweep_box(spans: tl.tuple, step: tl.tensor, SHAPE: tl.constexpr) -> Box:
    """Boxes start at the first column that any row meets, not on a fixed grid, so fewer are needed."""
    origin, limit = (), ()
    step = tl.cast(step, tl.int32)
    for AXIS in tl.static_range(len(spans) - 1, -1, -1):
        _, joint, _ = spans[AXIS]
        index = step
        if SHAPE.spanning and AXIS == len(spans) - 1:
            index = 0
        elif AXIS > 0:
            step, index = divide(step, boxes_along(joint, SHAPE.sides[AXIS]))
        origin, limit = (joint[0] + index * SHAPE.sides[AXIS],) + origin, (joint[1],) + limit
    return Box(origin, limit, True)


@triton.jit
def is_cut(spans: tl.tuple, box: Box, SHAPE: tl.constexpr) -> tl.tensor:
    """Whether some row does not meet some column of the box."""
    cut = False
    for AXIS in tl.static_range(len(spans)):
        _, _, shared = spans[AXIS]
        cut |= (box.origin[AXIS] < shared[0]) | (box.origin[AXIS] + SHAPE.sides[AXIS] > shared[1])
    return cut


@triton.jit
def hide(x: tl.tensor, FILL: tl.constexpr, spans: tl.tuple, box: Box, SHAPE: tl.constexpr) -> tl.tensor:
    """`x`, rows by columns, with `FILL` where the two do not meet. If every box gets a mask, it hides padding too.

    A thread's columns have few distinct last coordinates. If `x` is a constant, the first `where` is thus nearly free,
    and rows with the same last coordinate share the one for padding.
    """
    LAST: tl.constexpr = len(spans) - 1
    x = tl.where(meet_along(spans, box, SHAPE, LAST), x, FILL)
    if SHAPE.padded and SHAPE.masks == "always":
        x = tl.where(box.kept[None, :], x, FILL)
    if LAST > 0:
        met = meet_along(spans, box, SHAPE, 0)
        for AXIS in tl.static_range(1, LAST):
            met &= meet_along(spans, box, SHAPE, AXIS)
        x = tl.where(met, x, FILL)
    return x


@triton.jit
def meet_along(spans: tl.tuple, box: Box, SHAPE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    start, stop = spans[AXIS][0]
    distance = coordinate(SHAPE, AXIS)[None, :] + (box.origin[AXIS] - start)[:, None]
    return distance.to(tl.uint32) < (stop - start).to(tl.uint32)[:, None]

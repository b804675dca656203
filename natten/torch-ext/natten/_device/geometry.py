"""Which queries see which keys, on a grid of any rank and in both passes.

A block owns a box of tokens, its *rows*, and sweeps over boxes of the tokens that they meet, its *columns*. Rows are
queries and columns are keys, except for the gradients of keys and values, where they swap. Along each axis, positions
count within one dilation group. There a row meets an interval of columns, and both of its ends grow with the row.
On a circular axis the intervals run past both ends, and only addresses wrap around.

Positions are those of the keys' axis, for the queries too. If only a part of the grid takes part in a call, a block may
be *idle*: none of its rows meets a column.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import NAN
from .extents import Extent, extent_of, load_corner


class AxisSizes(NamedTuple):
    """The sizes of a launch along one axis."""

    rows: tl.tensor  # Tokens on the side that blocks own.
    columns: tl.tensor  # Tokens on the side that they sweep over.
    window: tl.tensor
    dilation: tl.tensor
    offset: tl.tensor  # The first query lies at this token of the keys' axis.
    tiles: tl.tensor  # Boxes of rows in each dilation group.


class Grid(NamedTuple):
    """How a launch's blocks divide the work. `sequences` and the offsets are for packed sequences."""

    axes: tl.tuple
    heads: tl.tensor
    splits: tl.tensor
    sequences: tl.tensor
    row_offsets: tl.tensor
    column_offsets: tl.tensor
    corners: tl.tuple = None  # A `Corners`, if the call has `grid_sizes`.


class Lattice(NamedTuple):
    """Position `p` along an axis is token `offset + p * dilation`, which wraps around if the axis is circular."""

    offsets: tl.tuple
    dilations: tl.tuple
    lengths: tl.tuple  # Positions in the dilation group, after which a circular axis wraps.
    tokens: tl.tuple  # Tokens along the whole axis.


class Box(NamedTuple):
    """A tile of tokens. Along each axis it starts at `origin`, and holds nothing from position `limit` on."""

    origin: tl.tuple
    limit: tl.tuple
    kept: tl.tensor  # False for the tokens that are padding.


class Interval(NamedTuple):
    """The positions from `start` up to, but not including, `stop`."""

    start: tl.tensor
    stop: tl.tensor


class Span(NamedTuple):
    """The columns that a box of rows meets along one axis."""

    own: Interval  # Those of each row.
    joint: Interval  # Those that any row meets. The sweep covers them.
    shared: Interval  # Those that all rows meet. They need no mask.


class Block(NamedTuple):
    """One block's share of a launch."""

    batch: tl.tensor
    head: tl.tensor
    part: tl.tensor  # Which tile of the head dim it writes, if that is wider than one.
    split: tl.tensor  # Which share of the sweep it takes, if several blocks have the same rows.
    box: Box  # Its rows.
    spans: tl.tuple  # A `Span` for each axis, to be read through `span_along`.
    rows: Lattice
    columns: Lattice
    # The fields below are for `V.partial`.
    idle: tl.tensor
    blank: Box  # The rows that lie in the tensors and have no result: all if it is idle, or those outside the corner.
    filler: tl.tensor  # What those rows get: 0, or NaN if the sample's sizes are not valid.


@triton.jit
def partners(
    row: tl.tensor, queries: tl.tensor, keys: tl.tensor, window: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr
) -> Interval:
    """Return the keys that query `row` sees or, if transposed, the queries that see key `row`.

    The queries of a stride group share one window. At a border, a window shifts inwards and keeps its size.
    """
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
    return Interval(start, stop)


@triton.jit
def coordinate(SHAPE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Return each token's coordinate within a box along `AXIS`. The tokens are in row-major order."""
    return tl.arange(0, SHAPE.size) // SHAPE.pitches[AXIS] % SHAPE.sides[AXIS]


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Return the quotient and the remainder of two numbers that are not negative."""
    quotient = (tl.cast(index, tl.uint32) // tl.cast(size, tl.uint32)).to(tl.int32)  # Signs would cost instructions.
    return quotient, index - quotient * size


@triton.jit
def find_block(grid: Grid, V: tl.constexpr) -> Block:
    """Return this block's share of the work.

    The program id is a number with mixed bases. From its fastest digit on, it holds the part, the split, each axis's
    dilation group and tile, and the batch row. The head comes before the axes if `V.heads_first`, or else after them.
    """
    tl.static_assert(len(grid.axes) == V.rank, "the grid needs sizes for each axis")
    tl.static_assert(not V.packed or (V.rank == 1 and not V.dilated), "packed sequences have one undilated axis")
    filler = 0.0
    if V.sized:
        sizes, valid = load_corner(grid.corners, find_sample(grid, V))
        filler = tl.where(valid, 0.0, NAN)
    index, part = divide(tl.program_id(0), V.parts)
    split = 0
    head = 0
    if V.split:
        index, split = divide(index, grid.splits)
    if V.heads_first:
        index, head = divide(index, grid.heads)
    origin = ()
    limit = ()
    spans = ()
    row_bases = ()
    column_bases = ()
    dilations = ()
    tokens = ()
    ends = ()
    idle = False
    for AXIS in tl.static_range(V.rank - 1, -1, -1):
        axis = grid.axes[AXIS]
        rows = axis.rows
        columns = axis.columns
        dilation = axis.dilation
        row_base = 0
        column_base = 0
        length = rows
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
        end = rows
        if V.partial:
            length = axis.rows if V.transposed else axis.columns
            if V.sized:
                length = sizes[AXIS]
            own, other = extents_along(grid, length, row_base, AXIS, V)
            first += own.start
            row_base = own.base
            column_base = other.base
            rows = own.stop
            end = own.end
            span = partial_span_of(first, rows, other, axis, length, AXIS, V)
            idle |= (first >= rows) | (span.joint.start >= span.joint.stop)
        else:
            span = span_of(first, rows, columns, axis.window, AXIS, V)
        origin = (first,) + origin
        limit = (rows,) + limit
        ends = (end,) + ends
        tokens = (length,) + tokens
        spans = (span,) + spans
        row_bases = (row_base,) + row_bases
        column_bases = (column_base,) + column_bases
        dilations = (dilation,) + dilations
    if not V.heads_first:
        index, head = divide(index, grid.heads)
    row_lattice = Lattice(offsets=row_bases, dilations=dilations, lengths=limit, tokens=tokens)
    column_lattice = Lattice(offsets=column_bases, dilations=dilations, lengths=limit, tokens=tokens)
    blank = False
    if V.partial:
        blank = tl.zeros((V.rows.size,), tl.int1) | idle
        for AXIS in tl.static_range(V.rank):
            blank |= coordinate(V.rows, AXIS) >= limit[AXIS] - origin[AXIS]
    return Block(
        batch=index,
        head=head,
        part=part,
        split=split,
        box=Box(origin, limit, True),
        spans=spans,
        rows=row_lattice,
        columns=column_lattice,
        idle=idle,
        blank=Box(origin, ends, blank),
        filler=filler,
    )


@triton.jit
def find_sample(grid: Grid, V: tl.constexpr) -> tl.tensor:
    """Return this block's batch row, which is the program id's slowest digit."""
    blocks = grid.heads * V.parts
    if V.split:
        blocks *= grid.splits
    for AXIS in tl.static_range(V.rank):
        blocks *= grid.axes[AXIS].dilation * grid.axes[AXIS].tiles
    batch, _ = divide(tl.program_id(0), blocks)
    return batch


@triton.jit
def extents_along(grid: Grid, size: tl.tensor, group: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Return the extents of the rows and of the columns in a dilation group, for a sample that is `size` long."""
    axis = grid.axes[AXIS]
    if V.extra_rows:  # They lie outside the grid, and take the queries for a grid of their own.
        rows = extent_of(0, axis.rows, axis.rows, group, axis.dilation, V)
        columns = extent_of(0, axis.columns, size - grid.corners.offsets[AXIS], group, axis.dilation, V)
    elif V.transposed:
        rows = extent_of(0, axis.rows, size, group, axis.dilation, V)
        columns = extent_of(axis.offset, axis.columns, size, group, axis.dilation, V)
    else:
        rows = extent_of(axis.offset, axis.rows, size, group, axis.dilation, V)
        columns = extent_of(0, axis.columns, size, group, axis.dilation, V)
    return rows, columns


@triton.jit
def partial_span_of(
    first: tl.tensor,
    rows: tl.tensor,
    columns: Extent,
    axis: AxisSizes,
    size: tl.tensor,
    AXIS: tl.constexpr,
    V: tl.constexpr,
) -> Span:
    """Return what `span_of` does, among the columns that take part, in a sample that is `size` long."""
    span = span_of(first, rows, columns.stop, axis.window, AXIS, V)
    if V.columns.circular[AXIS]:
        # A window that does not fit would come round to the same keys twice. It takes the whole axis instead.
        fits = size >= axis.window * axis.dilation
        span = Span(
            own=unless_whole(span.own, fits, columns),
            joint=unless_whole(span.joint, fits, columns),
            shared=unless_whole(span.shared, fits, columns),
        )
    elif V.transposed:
        span = Span(
            own=within(span.own, columns), joint=within(span.joint, columns), shared=within(span.shared, columns)
        )
    return span


@triton.jit
def unless_whole(interval: Interval, fits: tl.tensor, extent: Extent) -> Interval:
    return Interval(tl.where(fits, interval.start, extent.start), tl.where(fits, interval.stop, extent.stop))


@triton.jit
def within(interval: Interval, extent: Extent) -> Interval:
    start = tl.minimum(tl.maximum(interval.start, extent.start), extent.stop)
    stop = tl.minimum(tl.maximum(interval.stop, extent.start), extent.stop)
    return Interval(start, stop)


@triton.jit
def span_of(
    first: tl.tensor, rows: tl.tensor, columns: tl.tensor, window: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr
) -> Span:
    """Return the span of the box of rows that starts at `first`. A row beyond the grid counts as the last one."""
    if V.transposed:
        queries = columns
        keys = rows
    else:
        queries = rows
        keys = columns
    last = tl.minimum(first + V.rows.sides[AXIS], rows) - 1
    own = partners(tl.minimum(first + coordinate(V.rows, AXIS), last), queries, keys, window, AXIS, V)
    of_first = partners(first, queries, keys, window, AXIS, V)
    of_last = partners(last, queries, keys, window, AXIS, V)
    # A box that lies wholly beyond the grid meets nothing.
    joint = Interval(of_first.start, tl.where(first < rows, of_last.stop, of_first.start))
    return Span(own, joint, Interval(of_last.start, of_first.stop))


@triton.jit
def span_along(spans: tl.tuple, AXIS: tl.constexpr) -> Span:
    """Return one axis's span with its field names, which Triton drops from records when it concatenates tuples."""
    own, joint, shared = spans[AXIS]
    return Span(Interval(*own), Interval(*joint), Interval(*shared))


@triton.jit
def whole_line(columns: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the lattice and the spans for one axis of columns that every row meets, such as the additional keys."""
    start = tl.zeros((V.rows.size,), tl.int32)
    lattice = Lattice(offsets=(0,), dilations=(1,), lengths=(columns,), tokens=(columns,))
    everything = Interval(0, columns)
    return lattice, (Span(Interval(start, start + columns), everything, everything),)


@triton.jit
def find_sequence(
    offsets: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, tile: tl.tensor, SIDE: tl.constexpr
) -> tl.tuple:
    """Return the packed sequence that owns `tile`, and the tile's number within it.

    Sequence `s` has the tiles from `offsets[s] // SIDE + s` on. That gives each enough of them, with no need for a
    maximum length. The search relies on offsets that never fall: see `_common.packing`.
    """
    low = 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        middle_start, _ = sequence_extent(offsets, middle, tokens)
        reached = middle_start // SIDE + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start, _ = sequence_extent(offsets, low, tokens)
    tile -= start // SIDE + low
    # A tile before the first sequence gets a number past any sequence's end, so it has no rows.
    return low, tl.where(tile < 0, tokens // SIDE + 1, tile)


@triton.jit
def sequence_extent(offsets: tl.tensor, sequence: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Return a sequence's first token and its length, clamped so that no offsets can lead outside the tensor."""
    start = tl.minimum(tl.maximum(tl.load(offsets + sequence), 0), tokens)
    stop = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1), start), tokens)
    return start.to(tl.int32), (stop - start).to(tl.int32)


@triton.jit
def boxes_along(interval: Interval, SIDE: tl.constexpr) -> tl.tensor:
    """Return how many boxes cover an interval. An empty one takes one too."""
    boxes, _ = divide(tl.maximum(interval.stop - interval.start, 1) + SIDE - 1, SIDE)
    return boxes


@triton.jit
def sweep_length(spans: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """Return the number of boxes in a sweep.

    It is at least 1, and visibly so: ptxas makes the tensor cores wait at every instruction of a loop that may not run.
    """
    steps = 1
    for AXIS in tl.static_range(len(spans) - SHAPE.spanning):
        steps *= boxes_along(span_along(spans, AXIS).joint, SHAPE.sides[AXIS])
    return tl.maximum(steps, 1)


@triton.jit
def sweep_box(spans: tl.tuple, step: tl.tensor, SHAPE: tl.constexpr) -> Box:
    """Return the box of columns for one step of a sweep, which goes in row-major order.

    Boxes start at the first column that any row meets, not on a fixed grid, so fewer are needed.
    """
    origin = ()
    limit = ()
    step = tl.cast(step, tl.int32)
    for AXIS in tl.static_range(len(spans) - 1, -1, -1):
        joint = span_along(spans, AXIS).joint
        index = step
        if SHAPE.spanning and AXIS == len(spans) - 1:
            index = 0
        elif AXIS > 0:
            step, index = divide(step, boxes_along(joint, SHAPE.sides[AXIS]))
        origin = (joint.start + index * SHAPE.sides[AXIS],) + origin
        limit = (joint.stop,) + limit
    return Box(origin, limit, True)


@triton.jit
def is_cut(spans: tl.tuple, box: Box, SHAPE: tl.constexpr) -> tl.tensor:
    """Return whether some row does not meet some column of the box."""
    cut = False
    for AXIS in tl.static_range(len(spans)):
        shared = span_along(spans, AXIS).shared
        cut |= (box.origin[AXIS] < shared.start) | (box.origin[AXIS] + SHAPE.sides[AXIS] > shared.stop)
    return cut


@triton.jit
def hide(x: tl.tensor, FILL: tl.constexpr, spans: tl.tuple, box: Box, SHAPE: tl.constexpr) -> tl.tensor:
    """Return `x`, rows by columns, with `FILL` where the two do not meet.

    If every box gets a mask, this one hides padding too. The last axis has a `where` of its own, because a thread's
    columns have few distinct last coordinates. If `x` is a constant, that `where` is nearly free, and rows with the
    same last coordinate share the one for padding.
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
    """Return whether each row meets each column of the box along `AXIS`."""
    start, stop = span_along(spans, AXIS).own
    distance = coordinate(SHAPE, AXIS)[None, :] + (box.origin[AXIS] - start)[:, None]
    # As an unsigned number, a negative distance is huge, so one comparison checks both ends.
    return distance.to(tl.uint32) < (stop - start).to(tl.uint32)[:, None]

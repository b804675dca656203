"""What both passes' geometries share. A work item is a box of 128 rows, and each consumer takes half of it.

The terms are those of `_device.geometry`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS, columns_of, within
from ..geometry import AxisSizes, Interval, boxes_along, divide, partners


class HeadStrides(NamedTuple):
    """A tensor map's last dim runs through all the heads of a token, this far apart."""

    q: gl.tensor
    k: gl.tensor
    v: gl.tensor
    grad_out: gl.tensor


class Work(NamedTuple):
    """A work item: a box of rows of one head. The tuples have an entry for each axis."""

    batch: gl.tensor
    head: gl.tensor
    origin: gl.tuple  # Where the box of rows starts.
    start: gl.tuple  # From `start` to `stop` are the columns that any row meets.
    stop: gl.tuple
    steps: gl.tensor  # Boxes of columns to visit.


class Bounds(NamedTuple):
    """Along each axis, the columns that each of a consumer's rows meets, and those that all of them share."""

    start: gl.tuple
    stop: gl.tuple
    shared_start: gl.tuple
    shared_stop: gl.tuple


@gluon.constexpr_function
def place_of(axis: int, order: tuple[int, ...]) -> int:
    return list(order).index(axis)


@gluon.jit
def coordinate_of(index: gl.tensor, SHAPE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """Return the coordinate of a box's token number `index` along `AXIS`."""
    gl.static_assert((SHAPE.sides[AXIS] & (SHAPE.sides[AXIS] - 1)) == 0, "a box's sides must be powers of two")
    return index // SHAPE.pitches[AXIS] & (SHAPE.sides[AXIS] - 1)


@gluon.jit
def columns_met(row: gl.tensor, axes: gl.tuple, AXIS: gl.constexpr, V: gl.constexpr) -> Interval:
    """Return the columns that `row` meets along `AXIS`. A row beyond the grid counts as the last one."""
    rows = axes[AXIS].rows
    columns = axes[AXIS].columns
    window = axes[AXIS].window
    if V.transposed:
        return partners(gl.minimum(row, rows - 1), columns, rows, window, AXIS, V)
    else:
        return partners(gl.minimum(row, rows - 1), rows, columns, window, AXIS, V)


@gluon.jit
def longest_first(index: gl.tensor, axis: AxisSizes, V: gl.constexpr) -> gl.tensor:
    """Return the tile of keys to take at turn `index`, in an order that puts the longest sweeps first.

    Keys half a window to a window from either end have the most queries, and those nearer the ends the fewest. So the
    order alternates between the two ends, starts half a window in, and comes to the outermost tiles last.
    """
    tiles = axis.tiles
    _, folded = divide(index + axis.window // (2 * V.rows.size) * 2, tiles)
    return gl.where((folded & 1) == 0, folded >> 1, tiles - 1 - (folded >> 1))


@gluon.jit
def find_work(axes: gl.tuple, heads: gl.tensor, item: gl.tensor, SWEEPS: gl.constexpr, V: gl.constexpr) -> Work:
    """Return work item number `item`, which makes `SWEEPS` sweeps. Items go a head at a time, to keep it in the L2."""
    gl.static_assert(V.rows.size == 2 * ROWS, "each of the two consumers takes half of a box of rows")
    gl.static_assert(V.columns.size == V.block_n, "a box of columns is one tile of the pipeline")
    tiles = ()
    for PLACE in gl.static_range(V.rank):
        item, tile = divide(item, axes[V.order[PLACE]].tiles)
        tiles += (tile,)
    origin = ()
    start = ()
    stop = ()
    steps = SWEEPS
    for AXIS in gl.static_range(V.rank - 1, -1, -1):
        tile = tiles[place_of(AXIS, V.order)]
        if V.causal[AXIS] and not V.transposed:  # The longest sweeps go first.
            tile = axes[AXIS].tiles - 1 - tile
        if V.rank == 1 and V.transposed and not V.causal[AXIS]:
            tile = longest_first(tile, axes[AXIS], V)
        first = tile * V.rows.sides[AXIS]
        of_first = columns_met(first, axes, AXIS, V)
        of_last = columns_met(first + V.rows.sides[AXIS] - 1, axes, AXIS, V)
        joint = Interval(of_first.start, of_last.stop)
        origin = (first,) + origin
        start = (joint.start,) + start
        stop = (joint.stop,) + stop
        steps *= boxes_along(joint, V.columns.sides[AXIS])
    batch, head = divide(item, heads)
    return Work(batch=batch, head=head, origin=origin, start=start, stop=stop, steps=steps)


@gluon.jit
def next_box(work: Work, box: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Return the origin of the next box of columns in row-major order, and whether the sweep has started over."""
    following = ()
    carry = True
    for AXIS in gl.static_range(V.rank - 1, -1, -1):
        first = box[AXIS] + gl.where(carry, V.columns.sides[AXIS], 0)
        carry = carry & (first >= work.stop[AXIS])
        following = (gl.where(carry, work.start[AXIS], first),) + following
    return following, carry


@gluon.jit
def find_bounds(axes: gl.tuple, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    """Return the bounds of consumer `PART`'s half of the rows."""
    start = ()
    stop = ()
    shared_start = ()
    shared_stop = ()
    for AXIS in gl.static_range(V.rank):
        origin = work.origin[AXIS]
        row = origin + coordinate_of(PART * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), V.rows, AXIS)
        last = origin + coordinate_of(PART * ROWS + ROWS - 1, V.rows, AXIS)
        own_start, own_stop = columns_met(row, axes, AXIS, V)
        first = origin + coordinate_of(PART * ROWS, V.rows, AXIS)
        first_stop = columns_met(first, axes, AXIS, V).stop
        if V.transposed:  # Keys beyond the grid must add nothing to the queries' gradients.
            own_stop = gl.where(row < axes[AXIS].rows, own_stop, 0)
            first_stop = gl.where(last < axes[AXIS].rows, first_stop, 0)
        start += (own_start,)
        stop += (own_stop,)
        shared_start += (columns_met(last, axes, AXIS, V).start,)
        shared_stop += (first_stop,)
    return Bounds(start=start, stop=stop, shared_start=shared_start, shared_stop=shared_stop)


@gluon.jit
def needs_mask(bounds: Bounds, box: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Return whether some row does not meet some column of the box."""
    cut = False
    if V.columns.masks != "never":
        for AXIS in gl.static_range(V.rank):
            starts_early = box[AXIS] < bounds.shared_start[AXIS]
            cut |= starts_early | (box[AXIS] + V.columns.sides[AXIS] > bounds.shared_stop[AXIS])
    return cut


@gluon.jit
def hide(scores: gl.tensor, bounds: Bounds, box: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Return the scores, with -inf where a row does not meet a column."""
    if V.columns.masks != "never":
        varying, constant = columns_of(scores)
        met = True
        for AXIS in gl.static_range(V.rank):
            columns = coordinate_of(varying, V.columns, AXIS), coordinate_of(constant, V.columns, AXIS)
            met &= within(box[AXIS], bounds.start[AXIS], bounds.stop[AXIS], columns)
        scores = gl.where(met, scores, NEG_INF)
    return scores


@gluon.jit
def tokens_of(
    index: gl.tensor, origin: gl.tuple, axes: gl.tuple, COLUMNS: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """Return the row-major numbers of a box's tokens, whether they exist, and their grid's size."""
    token = 0
    inside = True
    size = 1
    for AXIS in gl.static_range(len(axes)):
        position = origin[AXIS] + coordinate_of(index, SHAPE, AXIS)
        length = axes[AXIS].columns if COLUMNS else axes[AXIS].rows
        token = token * length + position
        inside = inside & (position < length)
        size = size * length
    return token, inside, size


@gluon.jit
def result_rows(
    axes: gl.tuple, heads: gl.tensor, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Return where a consumer's rows lie in a contiguous `[batch, *grid, heads]`, and whether they exist."""
    token, inside, size = tokens_of(PART * ROWS + gl.arange(0, ROWS, LAYOUT), work.origin, axes, False, V.rows)
    return (work.batch.to(gl.int64) * size + token) * heads + work.head, inside


@gluon.jit
def store_rows(
    target: gl.tensor,
    tile: gl.tensor,
    axes: gl.tuple,
    heads: gl.tensor,
    work: Work,
    PART: gl.constexpr,
    DIM: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Store a consumer's rows in a contiguous `[batch, *grid, heads, dim]`."""
    gl.static_assert(DIM.size == DIM.tile, "a tile must be the whole head dim, since its dims are not masked")
    index, inside = result_rows(axes, heads, work, PART, gl.SliceLayout(1, tile.type.layout), V)
    dim = gl.arange(0, DIM.tile, gl.SliceLayout(0, tile.type.layout))
    gl.store(target + index[:, None] * DIM.tile + dim[None, :], tile.to(target.dtype.element_ty), inside[:, None])

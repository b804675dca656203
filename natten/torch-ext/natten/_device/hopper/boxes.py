"""What both passes' geometries share. A work item is a box of 128 rows, and each consumer takes half of it.

The terms are those of `_device.geometry`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS, columns_of, within
from ..geometry import AxisSizes, boxes_along, divide, partners


class HeadStrides(NamedTuple):
    """A tensor map's last dim runs through all the heads of a token, this far apart."""

    q: gl.tensor
    k: gl.tensor
    v: gl.tensor
    grad_out: gl.tensor


class Work(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    origin: gl.tuple
    start: gl.tuple  # of the columns that any row meets
    stop: gl.tuple
    steps: gl.tensor


class Bounds(NamedTuple):
    """For each axis, what each of a consumer's rows meets, and what all do."""

    start: gl.tuple
    stop: gl.tuple
    all_start: gl.tuple
    all_stop: gl.tuple


@gluon.constexpr_function
def place_of(axis: int, order: tuple[int, ...]) -> int:
    return list(order).index(axis)


@gluon.jit
def along(index: gl.tensor, SHAPE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """The coordinate of a box's token."""
    return index // SHAPE.pitches[AXIS] & (SHAPE.sides[AXIS] - 1)


@gluon.jit
def met_by(row: gl.tensor, axes: gl.tuple, AXIS: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """A row beyond the grid counts as the last one."""
    rows = axes[AXIS].rows
    columns = axes[AXIS].columns
    window = axes[AXIS].window
    if V.transposed:
        return partners(gl.minimum(row, rows - 1), columns, rows, window, AXIS, V)
    else:
        return partners(gl.minimum(row, rows - 1), rows, columns, window, AXIS, V)


@gluon.jit
def longest_first(index: gl.tensor, axis: AxisSizes, V: gl.constexpr) -> gl.tensor:
    """Keys half a window to a window from either end have the most queries, and those nearer the ends the fewest."""
    tiles = axis.tiles
    folded = divide(index + axis.window // (2 * V.rows.size) * 2, tiles)[1]
    return gl.where((folded & 1) == 0, folded >> 1, tiles - 1 - (folded >> 1))


@gluon.jit
def find_work(axes: gl.tuple, heads: gl.tensor, item: gl.tensor, SWEEPS: gl.constexpr, V: gl.constexpr) -> Work:
    """A head at a time, which keeps it in the L2."""
    tiles = ()
    for PLACE in gl.static_range(V.rank):
        item, tile = divide(item, axes[V.order[PLACE]].tiles)
        tiles += (tile,)
    origin, start, stop, steps = (), (), (), SWEEPS
    for AXIS in gl.static_range(V.rank - 1, -1, -1):
        tile = tiles[place_of(AXIS, V.order)]
        if V.causal[AXIS] and not V.transposed:  # The longest sweeps go first.
            tile = axes[AXIS].tiles - 1 - tile
        if V.rank == 1 and V.transposed and not V.causal[AXIS]:
            tile = longest_first(tile, axes[AXIS], V)
        first = tile * V.rows.sides[AXIS]
        joint = met_by(first, axes, AXIS, V)[0], met_by(first + V.rows.sides[AXIS] - 1, axes, AXIS, V)[1]
        origin, start, stop = (first,) + origin, (joint[0],) + start, (joint[1],) + stop
        steps *= boxes_along(joint, V.columns.sides[AXIS])
    batch, head = divide(item, heads)
    return Work(batch, head, origin, start, stop, steps)


@gluon.jit
def next_box(work: Work, box: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """In row-major order. Also whether it has started over."""
    following, carry = (), True
    for AXIS in gl.static_range(V.rank - 1, -1, -1):
        first = box[AXIS] + gl.where(carry, V.columns.sides[AXIS], 0)
        carry = carry & (first >= work.stop[AXIS])
        following = (gl.where(carry, work.start[AXIS], first),) + following
    return following, carry


@gluon.jit
def find_bounds(axes: gl.tuple, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    start, stop, all_start, all_stop = (), (), (), ()
    for AXIS in gl.static_range(V.rank):
        origin = work.origin[AXIS]
        row = origin + along(PART * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), V.rows, AXIS)
        last = origin + along(PART * ROWS + ROWS - 1, V.rows, AXIS)
        own_start, own_stop = met_by(row, axes, AXIS, V)
        shared_stop = met_by(origin + along(PART * ROWS, V.rows, AXIS), axes, AXIS, V)[1]
        if V.transposed:  # Keys beyond the grid must add nothing to the queries' gradients.
            own_stop, shared_stop = (
                gl.where(row < axes[AXIS].rows, own_stop, 0),
                gl.where(last < axes[AXIS].rows, shared_stop, 0),
            )
        start, stop = start + (own_start,), stop + (own_stop,)
        all_start, all_stop = all_start + (met_by(last, axes, AXIS, V)[0],), all_stop + (shared_stop,)
    return Bounds(start, stop, all_start, all_stop)


@gluon.jit
def cuts(bounds: Bounds, box: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Whether some row does not meet some column of the box."""
    cut = False
    if V.columns.masks != "never":
        for AXIS in gl.static_range(V.rank):
            cut |= (box[AXIS] < bounds.all_start[AXIS]) | (box[AXIS] + V.columns.sides[AXIS] > bounds.all_stop[AXIS])
    return cut


@gluon.jit
def hide(scores: gl.tensor, bounds: Bounds, box: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """With -inf where a row does not meet a column."""
    if V.columns.masks != "never":
        varying, constant = columns_of(scores)
        met = True
        for AXIS in gl.static_range(V.rank):
            columns = along(varying, V.columns, AXIS), along(constant, V.columns, AXIS)
            met &= within(box[AXIS], bounds.start[AXIS], bounds.stop[AXIS], columns)
        scores = gl.where(met, scores, NEG_INF)
    return scores


@gluon.jit
def tokens_of(
    index: gl.tensor, origin: gl.tuple, axes: gl.tuple, COLUMNS: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """The row-major numbers of a box's tokens, whether they exist, and their grid's size."""
    token, inside, size = 0, True, 1
    for AXIS in gl.static_range(len(axes)):
        position = origin[AXIS] + along(index, SHAPE, AXIS)
        length = axes[AXIS].columns if COLUMNS else axes[AXIS].rows
        token, inside, size = token * length + position, inside & (position < length), size * length
    return token, inside, size


@gluon.jit
def result_rows(
    axes: gl.tuple, heads: gl.tensor, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Where a consumer's rows lie among those of a contiguous `[batch, *grid, heads]`, and whether they exist."""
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
    index, inside = result_rows(axes, heads, work, PART, gl.SliceLayout(1, tile.type.layout), V)
    dim = gl.arange(0, DIM.tile, gl.SliceLayout(0, tile.type.layout))
    gl.store(target + index[:, None] * DIM.tile + dim[None, :], tile.to(target.dtype.element_ty), inside[:, None])

"""What both passes' geometries share. A work item is a box of 128 rows, and each consumer takes half of it.

The terms are those of `_device.geometry`. Here an axis's sizes count the positions of one dilation group, and all
groups are equally long.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS, columns_of, within
from ..geometry import AxisSizes, Interval, boxes_along, divide, partners

# No box starts before this position, not even on a circular axis.
NOWHERE = gl.constexpr(-(2**30))
# Later releases would subtract an interval's start from each column before a sweep, and spill the differences.
HOISTS_DIFFERENCES = gl.constexpr(not triton.__version__.startswith("3.6."))


class Outer(NamedTuple):
    """A tensor map is `[outer, *grid, dim]`. Its first coordinate selects a batch row, a head and a dilation group.

    These are that coordinate's steps. The map ends with the head dim, so the rest of a wider tile is zeros.
    """

    batch: gl.tensor
    head: gl.tensor
    groups: gl.tuple


class Work(NamedTuple):
    """A work item: a box of rows of one head. The tuples have an entry for each axis."""

    batch: gl.tensor
    head: gl.tensor
    groups: gl.tuple  # The dilation group, which is also that group's first token.
    origin: gl.tuple  # Where the box of rows starts.
    start: gl.tuple  # From `start` to `stop` are the columns that any row meets.
    stop: gl.tuple
    steps: gl.tensor  # Boxes of columns to visit.
    result_batch: gl.tensor  # If several items share a sweep, each has a batch row of its own in the results.


class Bounds(NamedTuple):
    """Along each axis, the columns that each of a consumer's rows meets, and those that all of them share."""

    start: gl.tuple
    stop: gl.tuple
    shared_start: gl.tuple
    shared_stop: gl.tuple
    axes: gl.tuple


@gluon.constexpr_function
def place_of(axis: int, order: tuple[int, ...]) -> int:
    return list(order).index(axis)


@gluon.jit
def coordinate_of(index: gl.tensor, SHAPE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """Return the coordinate of a box's token number `index` along `AXIS`."""
    gl.static_assert((SHAPE.sides[AXIS] & (SHAPE.sides[AXIS] - 1)) == 0, "a box's sides must be powers of two")
    return index // SHAPE.pitches[AXIS] & (SHAPE.sides[AXIS] - 1)


@gluon.jit
def map_coords(outer: Outer, work: Work, head: gl.tensor, origin: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Return the coordinates of a box in a tensor map."""
    first = work.batch * outer.batch + head * outer.head
    if V.dilated:
        for AXIS in gl.static_range(V.rank):
            first += work.groups[AXIS] * outer.groups[AXIS]
    return (first,) + origin + (gl.to_tensor(0),)


@gluon.jit
def columns_met(row: gl.tensor, axes: gl.tuple, AXIS: gl.constexpr, V: gl.constexpr) -> Interval:
    """Return the columns that `row` meets along `AXIS`. A row beyond the grid counts as the last one."""
    axis = AxisSizes(*axes[AXIS])  # Triton drops the names of records in a tuple that it has concatenated.
    row = gl.minimum(row, axis.rows - 1)
    if V.transposed and V.shifted and not V.columns.circular[AXIS]:  # A circular axis holds all queries.
        start, stop = partners(row, axis.rows, axis.rows, axis.window, AXIS, V)
        return Interval(clamp(start - axis.offset, axis.columns), clamp(stop - axis.offset, axis.columns))
    elif V.transposed:
        return partners(row, axis.columns, axis.rows, axis.window, AXIS, V)
    elif V.shifted:
        return partners(row + axis.offset, axis.columns, axis.columns, axis.window, AXIS, V)
    else:
        return partners(row, axis.rows, axis.columns, axis.window, AXIS, V)


@gluon.jit
def clamp(position: gl.tensor, length: gl.tensor) -> gl.tensor:
    return gl.minimum(gl.maximum(position, 0), length)


@gluon.jit
def seam_after(position: gl.tensor, length: gl.tensor) -> gl.tensor:
    """Return where a circular axis next wraps around. The copy engine cannot, so a box of columns ends there."""
    return gl.where(position < 0, 0, gl.where(position < length, length, 2 * length))


@gluon.jit
def wrapped(box: gl.tuple, axes: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Return where in the grid a box of columns starts."""
    origin = ()
    for AXIS in gl.static_range(V.rank):
        first = box[AXIS]
        if V.columns.circular[AXIS]:
            first += axes[AXIS].columns - seam_after(first, axes[AXIS].columns)
        origin += (first,)
    return origin


@gluon.jit
def count_boxes(joint: Interval, length: gl.tensor, AXIS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return how many boxes of columns a sweep has along `AXIS`."""
    SIDE: gl.constexpr = V.columns.sides[AXIS]
    if V.columns.circular[AXIS]:
        boxes = 0
        for LAP in gl.static_range(-1, 2):
            part = clamp(joint.stop - LAP * length, length) - clamp(joint.start - LAP * length, length)
            boxes += (part + SIDE - 1) // SIDE
        return boxes
    else:
        return boxes_along(joint, SIDE)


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
def share_of(joint: Interval, split: gl.tensor, splits: gl.tensor, SIDE: gl.constexpr) -> Interval:
    """Return a split's share of the columns, in whole boxes. There must be a box for each split."""
    boxes, rest = divide(boxes_along(joint, SIDE), splits)
    start = joint.start + (split * boxes + gl.minimum(split, rest)) * SIDE
    return Interval(start, gl.minimum(start + (boxes + (split < rest).to(gl.int32)) * SIDE, joint.stop))


@gluon.jit
def find_work(
    axes: gl.tuple,
    heads: gl.tensor,
    splits: gl.tensor,
    item: gl.tensor,
    SWEEPS: gl.constexpr,
    extra_steps: gl.tensor,
    V: gl.constexpr,
) -> Work:
    """Return work item number `item`, which makes `SWEEPS` sweeps. Items go a head at a time, to keep it in the L2.

    If `splits` is given, so many items share each sweep along its last axis.
    """
    gl.static_assert(V.rows.size == 2 * ROWS, "each of the two consumers takes half of a box of rows")
    gl.static_assert(V.columns.size == V.block_n, "a box of columns is one tile of the pipeline")
    tiles = ()
    for PLACE in gl.static_range(V.rank):
        item, tile = divide(item, axes[V.order[PLACE]].tiles)
        tiles += (tile,)
    groups = ()
    for AXIS in gl.static_range(V.rank):
        group = 0
        if V.dilated:
            item, group = divide(item, axes[AXIS].dilation)
        groups += (group,)
    result_batch, head = divide(item, heads)
    batch = result_batch
    if splits is not None:
        batch, split = divide(result_batch, splits)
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
        if splits is not None and AXIS == V.rank - 1:
            joint = share_of(joint, split, splits, V.columns.sides[AXIS])
        origin = (first,) + origin
        start = (joint.start,) + start
        stop = (joint.stop,) + stop
        steps *= count_boxes(joint, axes[AXIS].columns, AXIS, V)
    return Work(
        batch=batch,
        head=head,
        groups=groups,
        origin=origin,
        start=start,
        stop=stop,
        steps=steps + extra_steps,
        result_batch=result_batch,
    )


@gluon.jit
def next_box(axes: gl.tuple, work: Work, box: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Return the origin of the next box of columns in row-major order, and whether the sweep has started over."""
    following = ()
    carry = True
    for AXIS in gl.static_range(V.rank - 1, -1, -1):
        first = box[AXIS] + gl.where(carry, V.columns.sides[AXIS], 0)
        if V.columns.circular[AXIS]:
            first = gl.minimum(first, seam_after(box[AXIS], axes[AXIS].columns))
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
            own_stop = gl.where(row < axes[AXIS].rows, own_stop, NOWHERE)
            first_stop = gl.where(last < axes[AXIS].rows, first_stop, NOWHERE)
        start += (own_start,)
        stop += (own_stop,)
        shared_start += (columns_met(last, axes, AXIS, V).start,)
        shared_stop += (first_stop,)
    return Bounds(start=start, stop=stop, shared_start=shared_start, shared_stop=shared_stop, axes=axes)


@gluon.jit
def before_seam(stop: gl.tensor, bounds: Bounds, box: gl.tuple, AXIS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return the end of an interval of columns, as far as the box holds them."""
    if V.columns.circular[AXIS]:
        stop = gl.minimum(stop, seam_after(box[AXIS], bounds.axes[AXIS].columns))
    return stop


@gluon.jit
def cut_along(bounds: Bounds, box: gl.tuple, AXIS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return whether some row does not meet some column of the box along `AXIS`."""
    shared_stop = before_seam(bounds.shared_stop[AXIS], bounds, box, AXIS, V)
    return (box[AXIS] < bounds.shared_start[AXIS]) | (box[AXIS] + V.columns.sides[AXIS] > shared_stop)


@gluon.jit
def needs_mask(bounds: Bounds, box: gl.tuple, V: gl.constexpr) -> gl.tensor:
    cut = False
    if V.columns.masks != "never":
        for AXIS in gl.static_range(V.rank):
            cut |= cut_along(bounds, box, AXIS, V)
    return cut


@gluon.jit
def meet_along(scores: gl.tensor, bounds: Bounds, box: gl.tuple, AXIS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return whether each row meets each column along `AXIS`."""
    varying, constant = columns_of(scores)
    columns = coordinate_of(varying, V.columns, AXIS), coordinate_of(constant, V.columns, AXIS)
    start = bounds.start[AXIS]
    stop = before_seam(bounds.stop[AXIS], bounds, box, AXIS, V)
    if V.transposed and HOISTS_DIFFERENCES:  # The empty instruction hides where `first` comes from.
        first = gl.inline_asm_elementwise("", "=r,0", [box[AXIS] - start], gl.int32, is_pure=True, pack=1)
        return within(first, 0, stop - start, columns)
    else:
        return within(box[AXIS], start, stop, columns)


@gluon.jit
def hide(scores: gl.tensor, bounds: Bounds, box: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Return the scores, with -inf where a row does not meet a column."""
    if V.columns.masks != "never":
        if V.by_axis:
            for AXIS in gl.static_range(V.rank):
                if cut_along(bounds, box, AXIS, V):
                    scores = gl.where(meet_along(scores, bounds, box, AXIS, V), scores, NEG_INF)
        else:
            met = True
            for AXIS in gl.static_range(V.rank):
                met &= meet_along(scores, bounds, box, AXIS, V)
            scores = gl.where(met, scores, NEG_INF)
    return scores


@gluon.jit
def tokens_of(
    index: gl.tensor, origin: gl.tuple, axes: gl.tuple, work: Work, COLUMNS: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Return the row-major numbers of a box's tokens in the whole grid, whether they exist, and that grid's size."""
    SHAPE: gl.constexpr = V.columns if COLUMNS else V.rows
    token = 0
    inside = True
    size = 1
    for AXIS in gl.static_range(V.rank):
        position = origin[AXIS] + coordinate_of(index, SHAPE, AXIS)
        length = axes[AXIS].columns if COLUMNS else axes[AXIS].rows
        inside = inside & (position < length)
        if V.dilated:
            position = position * axes[AXIS].dilation + work.groups[AXIS]
            length = length * axes[AXIS].dilation
        token = token * length + position
        size = size * length
    return token, inside, size


@gluon.jit
def is_padding(
    padding: gl.tensor,
    index: gl.tensor,
    origin: gl.tuple,
    axes: gl.tuple,
    work: Work,
    COLUMNS: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """Load the entries of a contiguous `[batch, *grid]` for a box of keys. Those beyond the grid are 0."""
    token, inside, size = tokens_of(index, origin, axes, work, COLUMNS, V)
    return gl.load(padding + work.batch.to(gl.int64) * size + token, inside, 0)


@gluon.jit
def result_rows(
    axes: gl.tuple, heads: gl.tensor, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Return where a consumer's rows lie in a contiguous `[batch, *grid, heads]`, and whether they exist."""
    token, inside, size = tokens_of(PART * ROWS + gl.arange(0, ROWS, LAYOUT), work.origin, axes, work, False, V)
    return (work.result_batch.to(gl.int64) * size + token) * heads + work.head, inside


@gluon.jit
def load_summaries(summaries: gl.tensor, batch_head: gl.tensor, tokens: gl.tuple) -> gl.tuple:
    """Return the base, shift and delta of the queries from `tokens_of`. One beyond the grid gets weights of 0."""
    token, inside, size = tokens
    summary = summaries + 3 * (batch_head * size + token)
    base = gl.load(summary, inside, 0.0)
    shift = gl.load(summary + 1, inside, NEG_INF)
    delta = gl.load(summary + 2, inside, 0.0)
    return base, shift, delta


@gluon.jit
def store_rows(
    target: gl.tensor,
    tile: gl.tensor,
    job: gl.tuple,
    work: Work,
    PART: gl.constexpr,
    FIRST_DIM: gl.constexpr,
    DIM: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Store some dims of a consumer's rows in a contiguous `[batch, *grid, heads, dim]`."""
    index, inside = result_rows(job.axes, job.heads, work, PART, gl.SliceLayout(1, tile.type.layout), V)
    dim = FIRST_DIM + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    wanted = inside[:, None] if FIRST_DIM + tile.shape[1] <= DIM.size else inside[:, None] & (dim < DIM.size)
    gl.store(target + index[:, None] * DIM.size + dim, tile.to(target.dtype.element_ty), wanted)

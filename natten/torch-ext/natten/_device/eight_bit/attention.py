"""The geometry of the forward pass on codes. A work item sweeps the boxes in its windows, then the additional keys.

Boxes of keys have an *index* along each axis of the `Lattice`.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.eight_bit import forward
from ..._common.eight_bit.codes import CONSUMERS, ROWS, Scales
from ..._common.eight_bit.weights import HIDDEN
from ..._common.hopper.rings import Queue, columns_of, row_layout, within
from ..geometry import AxisSizes, Interval, divide
from ..hopper.boxes import columns_met, coordinate_of
from .lattice import Lattice, Place, place_of_part, place_of_queries, tile_of_keys, tokens_of


class Job(NamedTuple):
    lattice: Lattice
    out: gl.tensor
    lse: gl.tensor


class Work(NamedTuple):
    item: gl.tensor
    batch: gl.tensor
    head: gl.tensor
    place: Place
    axes: gl.tuple  # The sizes of its dilation groups.
    boxes: gl.tuple  # The `Interval` of indices that it sweeps along each axis.
    key_groups: gl.tuple
    first_tile: gl.tensor  # Its KV head's.
    steps: gl.tensor


class Cursor(NamedTuple):
    box: gl.tuple
    extra: gl.tensor  # Which tile of the additional keys it is, or -1 while the sweep is in the grid.


class Bounds(NamedTuple):
    """A consumer's queries, with the `Interval` of the boxes that any of them meets, and that all see whole."""

    origin: gl.tuple
    axes: gl.tuple
    met: gl.tuple
    whole: gl.tuple


@gluon.jit
def sizes_of_group(axis: AxisSizes, group: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Return an axis's sizes in the positions of one dilation group of queries, and the group of their keys."""
    if V.dilated:
        offset, key_group = divide(axis.offset + group, axis.dilation)
        rows = gl.cdiv(axis.rows - group, axis.dilation)
        columns = gl.cdiv(axis.columns - key_group, axis.dilation)
        return AxisSizes(rows, columns, axis.window, axis.dilation, offset, axis.tiles), key_group
    else:
        return axis, group


@gluon.jit
def index_of(position: gl.tensor, job: Job, AXIS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return the index of the box that holds a key."""
    return divide(position + job.lattice.phases[AXIS], V.columns.sides[AXIS])[0]


@gluon.jit
def boxes_met(
    job: Job, axes: gl.tuple, first: gl.tensor, QUERIES: gl.constexpr, AXIS: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Return the boxes that any of so many queries meets along an axis, and those that all of them see whole."""
    SIDE: gl.constexpr = V.columns.sides[AXIS]
    earliest = columns_met(first, axes, AXIS, V)
    latest = columns_met(first + QUERIES - 1, axes, AXIS, V)
    start = index_of(earliest.start, job, AXIS, V)
    stop = gl.where(first < AxisSizes(*axes[AXIS]).rows, index_of(latest.stop + SIDE - 1, job, AXIS, V), start)
    whole_start = index_of(latest.start + SIDE - 1, job, AXIS, V)
    whole_stop = gl.minimum(index_of(earliest.stop, job, AXIS, V), stop)
    return Interval(start, stop), Interval(whole_start, whole_stop)


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    lattice = job.lattice
    batch_head, own_item = divide(item, lattice.items)
    batch, head = divide(batch_head, lattice.heads)
    place = place_of_queries(lattice, own_item, V)
    axes = ()
    key_groups = ()
    for AXIS in gl.static_range(V.rank):
        sizes, key_group = sizes_of_group(lattice.axes[AXIS], place.groups[AXIS], V)
        axes += (sizes,)
        key_groups += (key_group,)
    boxes = ()
    steps = 1
    for AXIS in gl.static_range(V.rank):
        met, _ = boxes_met(
            job, axes, place.origin[AXIS], V.rows.sides[AXIS] * (CONSUMERS if AXIS == V.stacked else 1), AXIS, V
        )
        boxes += (met,)
        steps *= met.stop - met.start
    return Work(
        item=item,
        batch=batch,
        head=head,
        place=place,
        axes=axes,
        boxes=boxes,
        key_groups=key_groups,
        first_tile=batch_head // V.group * lattice.tiles,
        steps=gl.where(steps > 0, steps + lattice.tiles - lattice.grid_tiles, 0),
    )


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> Cursor:
    box = ()
    for AXIS in gl.static_range(V.rank):
        box += (Interval(*work.boxes[AXIS]).start + 0,)
    return Cursor(box=box, extra=gl.to_tensor(-1))


@gluon.jit
def next_tile(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    """Go through the boxes in row-major order. The additional keys begin where that would start over."""
    box = ()
    carry = True
    for AXIS in gl.static_range(V.rank - 1, -1, -1):
        index = cursor.box[AXIS] + gl.where(carry, 1, 0)
        start, stop = work.boxes[AXIS]
        carry = index == stop
        box = (gl.where(carry, start, index),) + box
    extra = cursor.extra
    if V.has_extras:
        extra += gl.where(carry | (extra >= 0), 1, 0)
    return Cursor(box=box, extra=extra)


@gluon.jit
def is_extra(cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return cursor.extra >= 0 if V.has_extras else gl.to_tensor(False)


@gluon.jit
def tile_number(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    in_grid = tile_of_keys(job.lattice, work.key_groups, cursor.box, V)
    return work.first_tile + gl.where(is_extra(cursor, V), job.lattice.grid_tiles + cursor.extra, in_grid)


@gluon.jit
def first_row(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    return (work.item * CONSUMERS + PART) * ROWS


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> Bounds:
    place = place_of_part(work.place, PART, V)
    met = ()
    whole = ()
    for AXIS in gl.static_range(V.rank):
        any_meets, all_see = boxes_met(job, work.axes, place.origin[AXIS], V.rows.sides[AXIS], AXIS, V)
        met += (any_meets,)
        whole += (all_see,)
    return Bounds(origin=place.origin, axes=work.axes, met=met, whole=whole)


@gluon.jit
def holds(boxes: gl.tuple, index: gl.tensor) -> gl.tensor:
    start, stop = boxes
    return (index >= start) & (index < stop)


@gluon.jit
def is_seen(bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """A work item's boxes of queries differ only along the axis on which they are stacked."""
    return is_extra(cursor, V) | holds(bounds.met[V.stacked], cursor.box[V.stacked])


@gluon.jit
def masked(integers: gl.tensor, job: Job, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Give a box a mask for each axis that cuts it."""
    for AXIS in gl.static_range(V.rank):
        if V.cut[AXIS] and ~(holds(bounds.whole[AXIS], cursor.box[AXIS]) | is_extra(cursor, V)):
            row = gl.arange(0, ROWS, gl.SliceLayout(1, integers.type.layout))
            start, stop = columns_met(bounds.origin[AXIS] + coordinate_of(row, V.rows, AXIS), bounds.axes, AXIS, V)
            first = cursor.box[AXIS] * V.columns.sides[AXIS] - job.lattice.phases[AXIS]
            varying, constant = columns_of(integers)
            columns = coordinate_of(varying, V.columns, AXIS), coordinate_of(constant, V.columns, AXIS)
            integers = gl.where(within(first, start, stop, columns), integers, HIDDEN)
    return integers


@gluon.jit
def result_rows(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return where a consumer's rows lie in a contiguous `[batch, *grid, heads]`, and whether they exist."""
    lattice = job.lattice
    tokens, inside = tokens_of(gl.arange(0, ROWS, LAYOUT), place_of_part(work.place, PART, V), lattice, False, V)
    index = work.batch.to(gl.int64)
    for AXIS in gl.static_range(V.rank):
        index = index * lattice.axes[AXIS].rows + tokens[AXIS]
    return index * lattice.heads + work.head, inside


@gluon.jit
def finish(
    row_max: gl.tensor, row_sum: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = row_max.type.layout
    if job.lse is not None:
        index, inside = result_rows(job, work, PART, LAYOUT, V)
        gl.store(job.lse + index, row_max + gl.log(row_sum), inside)
    return 1 / gl.where(row_sum == 0, 1.0, row_sum)


@gluon.jit
def store(piece: gl.tensor, FIRST_DIM: gl.constexpr, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    rows = gl.convert_layout(piece.to(job.out.dtype.element_ty), row_layout())
    index, inside = result_rows(job, work, PART, gl.SliceLayout(1, row_layout()), V)
    dim = FIRST_DIM + gl.arange(0, piece.shape[1], gl.SliceLayout(0, row_layout()))
    gl.store(job.out + index[:, None] * V.v.size + dim[None, :], rows, inside[:, None])


@gluon.jit
def natten_eight_bit_forward(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    scales: Scales,
    job: Job,
    queue: Queue,
    V: gl.constexpr,
) -> None:
    GEOMETRY: gl.constexpr = forward.Geometry(
        work_at=work_at,
        first_tile=first_tile,
        next_tile=next_tile,
        tile_number=tile_number,
        first_row=first_row,
        bounds_of=bounds_of,
        is_seen=is_seen,
        masked=masked,
        finish=finish,
        store=store,
    )
    forward.forward(GEOMETRY, job, forward.Maps(q=q_desc, k=k_desc, v=v_desc), scales, queue, V)

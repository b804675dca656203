"""The forward pass's geometry: the functions of `_common.hopper.forward.Geometry`, whose rows are queries.

A cursor is the origin of a box of keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import LOG2E
from ..._common.hopper.rings import ROWS
from ..stats import stats_of
from .boxes import (
    Bounds,
    HeadStrides,
    Work,
    coordinate_of,
    find_bounds,
    find_work,
    hide,
    needs_mask,
    next_box,
    result_rows,
    store_rows,
)


class Job(NamedTuple):
    axes: gl.tuple
    heads: gl.tensor
    head_strides: HeadStrides
    out: gl.tensor
    lse: gl.tensor
    stats: gl.tensor
    score_scale: gl.tensor


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    return find_work(job.axes, job.heads, item, 1, V)


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return work.start


@gluon.jit
def next_tile(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    origin, _ = next_box(work, cursor, V)
    return origin


@gluon.jit
def k_coords(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor + (work.head // V.group * job.head_strides.k,)


@gluon.jit
def v_coords(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor + (work.head // V.group * job.head_strides.v,)


@gluon.jit
def q_coords(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    coords = (work.batch,)
    for AXIS in gl.static_range(V.rank):
        coords += (work.origin[AXIS] + coordinate_of(PART * ROWS, V.rows, AXIS),)
    return coords + (work.head * job.head_strides.q,)


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    return find_bounds(job.axes, work, PART, LAYOUT, V)


@gluon.jit
def visible_scores(products: gl.tensor, job: Job, bounds: Bounds, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    if needs_mask(bounds, cursor, V):
        products = hide(products, bounds, cursor, V)
    return products


@gluon.jit
def finish(
    row_max: gl.tensor, row_sum: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """Write the lse and the stats, and return the factor that turns each row's weighted sum into its output."""
    LAYOUT: gl.constexpr = row_max.type.layout
    index, inside = result_rows(job.axes, job.heads, work, PART, LAYOUT, V)
    if job.lse is not None:
        gl.store(job.lse + index, row_max * job.score_scale + gl.log(row_sum), inside)
    if job.stats is not None:
        base, shift = stats_of(row_max, row_sum, job.score_scale * LOG2E)
        gl.store(job.stats + 2 * index, base, inside)
        gl.store(job.stats + 2 * index + 1, shift, inside)
    return 1 / gl.where(row_sum == 0, 1.0, row_sum)


@gluon.jit
def store(result: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    store_rows(job.out, result, job.axes, job.heads, work, PART, V.v, V)

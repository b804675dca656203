"""The geometry whose rows are keys, for the fused backward kernel and for the sweeps that sum their gradients."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.hopper.rings import ROWS
from .boxes import (
    NOWHERE,
    Bounds,
    Outer,
    Work,
    find_bounds,
    find_work,
    hide,
    is_padding,
    load_summaries,
    map_coords,
    needs_mask,
    next_box,
    store_rows,
    tokens_of,
    wrapped,
)


class Job(NamedTuple):
    axes: gl.tuple
    heads: gl.tensor  # KV heads.
    splits: gl.tensor  # So many work items share each sweep, or None.
    q: Outer
    k: Outer
    v: Outer
    grad_out: Outer
    padding: gl.tensor  # Contiguous `[batch, *grid]`, or None.
    summaries: gl.tensor  # `[batch, heads, tokens, 3]`: a query's `base`, `shift` and `delta`.
    grad_k: gl.tensor
    grad_v: gl.tensor
    score_scale: gl.tensor
    sums: Outer = None  # Only the fused kernel has these.


class Cursor(NamedTuple):
    """A tile of queries. A work item sweeps its boxes once for each query head that shares its KV head."""

    origin: gl.tuple
    in_grid: gl.tuple  # The origin, wrapped around the circular axes.
    head: gl.tensor
    sums: gl.tensor  # Its first coordinate in the map of the sums.


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    return find_work(job.axes, job.heads, job.splits, item, V.group, 0, V)


@gluon.jit
def k_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return map_coords(job.k, work, work.head, work.origin, V)


@gluon.jit
def v_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return map_coords(job.v, work, work.head, work.origin, V)


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> Cursor:
    return cursor_at(job, work, work.start, work.head * V.group, V)


@gluon.jit
def next_tile(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    origin, started_over = next_box(job.axes, work, cursor.origin, V)
    head = cursor.head + started_over.to(gl.int32) if V.group > 1 else cursor.head
    return cursor_at(job, work, origin, head, V)


@gluon.jit
def cursor_at(job: Job, work: Work, origin: gl.tuple, head: gl.tensor, V: gl.constexpr) -> Cursor:
    in_grid = wrapped(origin, job.axes, V)
    sums = 0 if job.sums is None else map_coords(job.sums, work, head, (), V)[0]
    return Cursor(origin=origin, in_grid=in_grid, head=head, sums=sums)


@gluon.jit
def q_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    return map_coords(job.q, work, cursor.head, cursor.in_grid, V)


@gluon.jit
def grad_out_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    return map_coords(job.grad_out, work, cursor.head, cursor.in_grid, V)


@gluon.jit
def sums_coords(work: Work, cursor: Cursor, FIRST_DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return (cursor.sums,) + cursor.in_grid + (gl.to_tensor(FIRST_DIM),)


@gluon.jit
def own_queries(grad_q: gl.tensor, work: Work, cursor: Cursor) -> gl.tensor:
    """Return `grad_q` as it is. The only rows to leave out are beyond the grid, and the copy engine drops those."""
    return grad_q


@gluon.jit
def summaries(job: Job, work: Work, cursor: Cursor, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    tokens = tokens_of(gl.arange(0, ROWS, LAYOUT), cursor.in_grid, job.axes, work, True, V)
    return load_summaries(job.summaries, work.batch.to(gl.int64) * job.heads * V.group + cursor.head, tokens)


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    """Return the bounds of a consumer's keys. One that is padding meets no query."""
    bounds = find_bounds(job.axes, work, PART, LAYOUT, V)
    if job.padding is None:
        return bounds
    else:
        own_rows = PART * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        padding = is_padding(job.padding, own_rows, work.origin, job.axes, work, False, V)
        # Each warp also loads all rows, so that looking for any padding takes no barrier.
        all_rows = PART * ROWS + gl.arange(0, ROWS, gl.BlockedLayout([2], [32], [4], [0]))
        any_padding = gl.max(is_padding(job.padding, all_rows, work.origin, job.axes, work, False, V).to(gl.int32), 0)
        return Bounds(
            start=bounds.start,
            stop=(gl.where(padding != 0, NOWHERE, bounds.stop[0]),) + bounds.stop[1:],
            shared_start=bounds.shared_start,
            shared_stop=(gl.where(any_padding != 0, NOWHERE, bounds.shared_stop[0]),) + bounds.shared_stop[1:],
            axes=bounds.axes,
        )


@gluon.jit
def is_cut(bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return whether some query of the tile does not see some key."""
    return needs_mask(bounds, cursor.origin, V)


@gluon.jit
def masked(scores: gl.tensor, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return hide(scores, bounds, cursor.origin, V)


@gluon.jit
def visible_scores(products: gl.tensor, job: Job, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    if is_cut(bounds, cursor, V):
        products = masked(products, bounds, cursor, V)
    return products


@gluon.jit
def store(grad_k: gl.tensor, grad_v: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    store_rows(job.grad_k, grad_k * job.score_scale, job, work, PART, 0, V.qk, V)
    store_rows(job.grad_v, grad_v, job, work, PART, 0, V.v, V)

"""The backward pass's geometry: the functions of `_common.hopper.backward.Geometry`, whose rows are keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS
from .boxes import Bounds, HeadStrides, Work, find_bounds, find_work, hide, needs_mask, next_box, store_rows, tokens_of


class Job(NamedTuple):
    axes: gl.tuple
    heads: gl.tensor  # KV heads.
    head_strides: HeadStrides
    summaries: gl.tensor  # `[batch, heads, tokens, 3]`: a query's `base`, `shift` and `delta`.
    grad_k: gl.tensor
    grad_v: gl.tensor
    score_scale: gl.tensor


class Cursor(NamedTuple):
    """A tile of queries. A work item sweeps its boxes once for each query head that shares its KV head."""

    origin: gl.tuple
    head: gl.tensor


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    return find_work(job.axes, job.heads, item, V.group, V)


@gluon.jit
def k_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + work.origin + (work.head * job.head_strides.k,)


@gluon.jit
def v_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + work.origin + (work.head * job.head_strides.v,)


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> Cursor:
    return Cursor(work.start, work.head * V.group)


@gluon.jit
def next_tile(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    origin, started_over = next_box(work, cursor.origin, V)
    head = cursor.head + started_over.to(gl.int32) if V.group > 1 else cursor.head
    return Cursor(origin, head)


@gluon.jit
def q_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor.origin + (cursor.head * job.head_strides.q,)


@gluon.jit
def grad_out_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor.origin + (cursor.head * job.head_strides.grad_out,)


@gluon.jit
def sums_coords(work: Work, cursor: Cursor, FIRST_DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor.origin + (cursor.head * V.qk.tile + FIRST_DIM,)


@gluon.jit
def own_queries(grad_q: gl.tensor, work: Work, cursor: Cursor) -> gl.tensor:
    """Return `grad_q` as it is. The only rows to leave out are beyond the grid, and the copy engine drops those."""
    return grad_q


@gluon.jit
def summaries(job: Job, work: Work, cursor: Cursor, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return each query's base, shift and delta. A query beyond the grid gets weights of 0."""
    token, inside, size = tokens_of(gl.arange(0, ROWS, LAYOUT), cursor.origin, job.axes, True, V.columns)
    summary = job.summaries + 3 * ((work.batch.to(gl.int64) * job.heads * V.group + cursor.head) * size + token)
    base = gl.load(summary, inside, 0.0)
    shift = gl.load(summary + 1, inside, NEG_INF)
    delta = gl.load(summary + 2, inside, 0.0)
    return base, shift, delta


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    return find_bounds(job.axes, work, PART, LAYOUT, V)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, V: gl.constexpr) -> gl.tensor:
    return products


@gluon.jit
def is_cut(bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return whether some query of the tile does not see some key."""
    return needs_mask(bounds, cursor.origin, V)


@gluon.jit
def masked(scores: gl.tensor, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return hide(scores, bounds, cursor.origin, V)


@gluon.jit
def store(grad_k: gl.tensor, grad_v: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    store_rows(job.grad_k, grad_k * job.score_scale, job.axes, job.heads, work, PART, V.qk, V)
    store_rows(job.grad_v, grad_v, job.axes, job.heads, work, PART, V.v, V)

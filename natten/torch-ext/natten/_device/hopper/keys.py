"""The backward pass's geometry. A tile of queries is known by its box's origin, and its head."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS
from .boxes import Bounds, HeadStrides, Work, cuts, find_bounds, find_work, hide, next_box, store_rows, tokens_of


class Job(NamedTuple):
    axes: gl.tuple
    heads: gl.tensor  # of the keys
    head_strides: HeadStrides
    summaries: gl.tensor  # `[batch, heads, tokens, 3]`: a query's `base`, `shift` and `delta`
    grad_k: gl.tensor
    grad_v: gl.tensor
    score_scale: gl.tensor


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
def first_tile(work: Work, V: gl.constexpr) -> gl.tuple:
    return work.start, work.head * V.group


@gluon.jit
def next_tile(work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    box, over = next_box(work, cursor[0], V)
    return box, cursor[1] + over.to(gl.int32) if V.group > 1 else cursor[1]


@gluon.jit
def q_coords(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor[0] + (cursor[1] * job.head_strides.q,)


@gluon.jit
def grad_out_coords(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor[0] + (cursor[1] * job.head_strides.grad_out,)


@gluon.jit
def sums_coords(work: Work, cursor: gl.tuple, DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor[0] + (cursor[1] * V.qk.tile + DIM,)


@gluon.jit
def own_queries(grad_q: gl.tensor, work: Work, cursor: gl.tuple) -> gl.tensor:
    """All of a box's are: the copy engine drops those beyond the grid."""
    return grad_q


@gluon.jit
def summaries(job: Job, work: Work, cursor: gl.tuple, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    token, inside, size = tokens_of(gl.arange(0, ROWS, LAYOUT), cursor[0], job.axes, True, V.columns)
    summary = job.summaries + 3 * ((work.batch.to(gl.int64) * job.heads * V.group + cursor[1]) * size + token)
    return gl.load(summary, inside, 0.0), gl.load(summary + 1, inside, NEG_INF), gl.load(summary + 2, inside, 0.0)


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    return find_bounds(job.axes, work, PART, LAYOUT, V)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, V: gl.constexpr) -> gl.tensor:
    return products


@gluon.jit
def is_cut(bounds: Bounds, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Whether some query of the tile does not see some key."""
    return cuts(bounds, cursor[0], V)


@gluon.jit
def masked(scores: gl.tensor, bounds: Bounds, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    return hide(scores, bounds, cursor[0], V)


@gluon.jit
def store(grad_k: gl.tensor, grad_v: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    store_rows(job.grad_k, grad_k * job.score_scale, job.axes, job.heads, work, PART, V.qk, V)
    store_rows(job.grad_v, grad_v, job.axes, job.heads, work, PART, V.v, V)

"""The backward pass's geometry. A tile of queries is known by its box's origin, and its head."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._device.numerics import NEG_INF
from .boxes import Sight, Work, cuts, find_sight, find_work, hide, next_box, store_rows, tokens_of
from .rings import ROWS


class Job(NamedTuple):
    axes: gl.tuple
    heads: gl.tensor  # of the keys
    head_strides: gl.tuple  # one for each tensor map, whose last dim runs through all heads
    summaries: gl.tensor  # `[batch, heads, tokens, 3]`: a query's `base`, `shift` and `delta`
    grad_k: gl.tensor
    grad_v: gl.tensor
    unit: gl.tensor


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    return find_work(job.axes, job.heads, item, V.group, V)


@gluon.jit
def key_corner(job: Job, work: Work, MAP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + work.origin + (work.head * job.head_strides[MAP],)


@gluon.jit
def first_tile(work: Work, V: gl.constexpr) -> gl.tuple:
    return work.start, work.head * V.group


@gluon.jit
def next_tile(work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    box, over = next_box(work, cursor[0], V)
    return box, cursor[1] + over.to(gl.int32) if V.group > 1 else cursor[1]


@gluon.jit
def query_corner(job: Job, work: Work, cursor: gl.tuple, MAP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor[0] + (cursor[1] * job.head_strides[MAP],)


@gluon.jit
def sums_corner(work: Work, cursor: gl.tuple, DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return (work.batch,) + cursor[0] + (cursor[1] * V.block_d + DIM,)


@gluon.jit
def own_queries(grad_q: gl.tensor, work: Work, cursor: gl.tuple) -> gl.tensor:
    """All of a box's are: the copy engine drops those beyond the grid."""
    return grad_q


@gluon.jit
def summaries(job: Job, work: Work, cursor: gl.tuple, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    token, inside, size = tokens_of(gl.arange(0, ROWS, LAYOUT), cursor[0], job.axes, 1, V.columns)
    summary = job.summaries + 3 * ((work.batch.to(gl.int64) * job.heads * V.group + cursor[1]) * size + token)
    return gl.load(summary, inside, 0.0), gl.load(summary + 1, inside, NEG_INF), gl.load(summary + 2, inside, 0.0)


@gluon.jit
def sight_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Sight:
    return find_sight(job.axes, work, PART, LAYOUT, V)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, V: gl.constexpr) -> gl.tensor:
    return products


@gluon.jit
def is_cut(sight: Sight, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Whether some query of the tile does not see some key."""
    return cuts(sight, cursor[0], V)


@gluon.jit
def masked(scores: gl.tensor, sight: Sight, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    return hide(scores, sight, cursor[0], V)


@gluon.jit
def store(grad_k: gl.tensor, grad_v: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    store_rows(job.grad_k, grad_k * job.unit, job.axes, job.heads, work, PART, V)
    store_rows(job.grad_v, grad_v, job.axes, job.heads, work, PART, V)

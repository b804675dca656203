"""The backward pass's geometry. A work item is a tile of keys, for `V.members` of the query heads that read them.

For each of those heads, tiles of queries run backwards from the last query that sees a key. Keys that no query sees
may hold NaN, so their tile is clipped, which leaves the others at its end. The slots before those take the keys after.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS, TILE, columns_of, within
from ..geometry import Mask, key_sight, tile_at
from ..memory import ResultShape, heads_first_index, result_index
from ..sequences import Batch, Sequence, sequence_at
from .queries import Bounds, capped, clipped_coords


class Job(NamedTuple):
    batch: Batch
    mask: Mask
    stats: gl.tensor  # see `_device.softmax`
    pairs: gl.tensor  # see `_device.query_gradients`
    grad_k: gl.tensor  # In fp32 it holds sums, which several items add to.
    grad_v: gl.tensor
    heads: gl.tensor
    section: gl.tensor  # teams of heads whose tiles run interleaved
    prescale: gl.tensor
    score_scale: gl.tensor


class Work(NamedTuple):
    sequence: Sequence
    head: gl.tensor  # the team's first
    first: gl.tensor  # key
    seen_start: gl.tensor  # the tile's keys that any query sees
    seen_stop: gl.tensor
    start: gl.tensor  # the queries that see any
    stop: gl.tensor
    steps: gl.tensor  # 0: the item is a gap in a packed batch


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    batch, teams = job.batch, job.heads // V.members
    row, team, tile = tile_at(item, batch.cu_seqlens_k, batch.size, batch.keys, teams, job.section, 1, TILE, False)
    sequence, first = sequence_at(batch, row, V), tile * TILE
    seen_stop = gl.minimum(gl.maximum(gl.where(sequence.queries > 0, sequence.length, 0), first), first + TILE)
    seen_start = first
    if not V.has_sink_tokens:  # The plan rules out a gap between the pinned keys and the first window.
        seen_start = gl.minimum(gl.maximum(sequence.origin - job.mask.window_left, first), seen_stop)
    start, early_stop = key_sight(sequence, seen_start, job.mask)
    stop = gl.where(seen_start < seen_stop, gl.maximum(early_stop, key_sight(sequence, seen_stop - 1, job.mask)[1]), 0)
    start = gl.minimum(start, stop)
    steps = gl.maximum(gl.cdiv(stop - start, ROWS), 1) * V.members
    if batch.cu_seqlens_q is not None:
        steps = gl.where((first >= 0) & (first < sequence.length), steps, 0)
    return Work(sequence, team * V.members, first, seen_start, seen_stop, start, stop, steps)


@gluon.jit
def key_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    sequence = work.sequence
    return clipped_coords(
        sequence.cache_row, work.head // V.group, sequence.first_key, work.seen_stop - TILE, work.seen_start
    )


@gluon.jit
def first_tile(work: Work, V: gl.constexpr) -> gl.tuple:
    """A tile is known by its first query, and its head."""
    return work.stop - ROWS, work.head


@gluon.jit
def next_tile(work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    first, head = cursor
    if V.members > 1:
        first, head = gl.where(first <= work.start, work.stop, first), head + (first <= work.start).to(gl.int32)
    return first - ROWS, head


@gluon.jit
def query_coords(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    return clipped_coords(work.sequence.outer, cursor[1], work.sequence.first_query, cursor[0], work.start)


@gluon.jit
def sums_coords(work: Work, cursor: gl.tuple, DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """A box that is written cannot start before its tensor, so this map starts a tile early."""
    return work.sequence.outer, cursor[1], work.sequence.first_query + cursor[0] + ROWS, DIM


@gluon.jit
def own_queries(grad_q: gl.tensor, work: Work, cursor: gl.tuple) -> gl.tensor:
    """Clipped rows are added to another sequence's, which a NaN in our keys must not reach."""
    if cursor[0] < work.start:
        query = cursor[0] + gl.arange(0, ROWS, gl.SliceLayout(1, grad_q.type.layout))
        grad_q = gl.where((query >= work.start)[:, None], grad_q, 0.0)
    return grad_q


@gluon.jit
def summaries(job: Job, work: Work, cursor: gl.tuple, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Each query's `base`, `shift` and `delta`."""
    sequence, offset = work.sequence, gl.arange(0, ROWS, LAYOUT)
    index = heads_first_index(
        sequence.outer, cursor[1], sequence.first_query + cursor[0], ResultShape(job.heads, job.batch.tokens)
    )
    present = offset >= work.start - cursor[0]
    stats = job.stats + 2 * index + 2 * offset
    pairs = job.pairs + 2 * index + 2 * offset
    return gl.load(stats, present, 0.0), gl.load(stats + 1, present, NEG_INF), gl.load(pairs + 1, present, 0.0)


@gluon.jit
def own_keys(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return work.first + ((work.seen_stop + PART * ROWS + gl.arange(0, ROWS, LAYOUT)) & (TILE - 1))


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    sequence, first = work.sequence, work.first + PART * ROWS
    start, stop = key_sight(sequence, own_keys(work, PART, gl.SliceLayout(1, LAYOUT)), job.mask)
    earliest = first  # of the keys whose window ends
    if V.has_sink_tokens:
        earliest = gl.minimum(gl.maximum(first, job.mask.sink_tokens), first + ROWS - 1)
    all_stop = gl.where(work.seen_stop - work.seen_start == TILE, key_sight(sequence, earliest, job.mask)[1], -ROWS)
    return Bounds(start, stop, key_sight(sequence, first + ROWS - 1, job.mask)[0], all_stop)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, V: gl.constexpr) -> gl.tensor:
    return capped(products, job.prescale, V)


@gluon.jit
def is_cut(bounds: Bounds, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Whether some query of the tile does not see some key."""
    return (cursor[0] < bounds.all_start) | (cursor[0] + ROWS > bounds.all_stop)


@gluon.jit
def masked(scores: gl.tensor, bounds: Bounds, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    return gl.where(within(cursor[0], bounds.start, bounds.stop, columns_of(scores)), scores, NEG_INF)


@gluon.jit
def store(grad_k: gl.tensor, grad_v: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    write(job.grad_k, grad_k * (job.prescale * job.score_scale), job, work, PART, V.qk, V)
    write(job.grad_v, grad_v, job, work, PART, V.v, V)


@gluon.jit
def write(
    target: gl.tensor, tile: gl.tensor, job: Job, work: Work, PART: gl.constexpr, DIM: gl.constexpr, V: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = tile.type.layout
    sequence = work.sequence
    key, dim = (
        own_keys(work, PART, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, DIM.tile, gl.SliceLayout(0, LAYOUT))[None, :],
    )
    shape = ResultShape(job.heads // V.group, job.batch.keys)
    index = result_index(sequence.cache_row, work.head // V.group, sequence.first_key + key, shape, V)
    pointers, seen = target + index[:, None] * DIM.size + dim, (key >= work.seen_start) & (key < work.seen_stop)
    if V.members < V.group:
        gl.atomic_add(pointers, tile, seen[:, None] & (dim < DIM.size), sem="relaxed")
    else:  # Slots past a row's length get zeros.
        owned = key < (job.batch.keys if job.batch.cu_seqlens_q is None else sequence.length)
        gl.store(
            pointers,
            gl.where(seen[:, None], tile, 0.0).to(target.dtype.element_ty),
            owned[:, None] & (dim < DIM.size),
        )

"""The backward pass's geometry. A work item is a tile of keys, for `V.members` of the query heads that read them.

For each of those heads, tiles of queries run backwards from the last query that sees a key. Keys that no query sees
may hold NaN, so their tile is clipped, which leaves the others at its end. The slots before those take the keys after.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._device.geometry import Mask, key_sight, tile_at
from .._device.memory import heads_first_index, result_index
from .._device.numerics import NEG_INF
from .._device.sequences import Batch, Sequence, sequence_at
from .queries import Sight, capped, clipped_corner
from .rings import ROWS, TILE, columns_of, within


class Job(NamedTuple):
    batch: Batch
    mask: Mask
    stats: gl.tensor  # see `_device.softmax`
    pairs: gl.tensor  # see `_device.query_gradients`
    dk: gl.tensor  # In fp32 it holds sums, which several items add to.
    dv: gl.tensor
    heads: gl.tensor
    section: gl.tensor  # teams of heads whose tiles run interleaved
    gain: gl.tensor
    unit: gl.tensor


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
    row, team, tile = tile_at(item, batch.k_starts, batch.size, batch.keys, teams, job.section, 1, TILE, False)
    sequence, first = sequence_at(batch, row, V), tile * TILE
    seen_stop = gl.minimum(gl.maximum(gl.where(sequence.queries > 0, sequence.length, 0), first), first + TILE)
    seen_start = first
    if not V.pinned:  # The plan rules out a gap between the pinned keys and the first window.
        seen_start = gl.minimum(gl.maximum(sequence.origin - job.mask.behind, first), seen_stop)
    start, early_stop = key_sight(sequence, seen_start, job.mask)
    stop = gl.where(seen_start < seen_stop, gl.maximum(early_stop, key_sight(sequence, seen_stop - 1, job.mask)[1]), 0)
    start = gl.minimum(start, stop)
    steps = gl.maximum(gl.cdiv(stop - start, ROWS), 1) * V.members
    if batch.q_starts is not None:
        steps = gl.where((first >= 0) & (first < sequence.length), steps, 0)
    return Work(sequence, team * V.members, first, seen_start, seen_stop, start, stop, steps)


@gluon.jit
def key_corner(job: Job, work: Work, MAP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    sequence = work.sequence
    return clipped_corner(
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
def query_corner(job: Job, work: Work, cursor: gl.tuple, MAP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return clipped_corner(work.sequence.outer, cursor[1], work.sequence.first_query, cursor[0], work.start)


@gluon.jit
def sums_corner(work: Work, cursor: gl.tuple, DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """A box that is written cannot start before its tensor, so this map starts a tile early."""
    return work.sequence.outer, cursor[1], work.sequence.first_query + cursor[0] + ROWS, DIM


@gluon.jit
def own_queries(dq: gl.tensor, work: Work, cursor: gl.tuple) -> gl.tensor:
    """Clipped rows are added to another sequence's, which a NaN in our keys must not reach."""
    if cursor[0] < work.start:
        query = cursor[0] + gl.arange(0, ROWS, gl.SliceLayout(1, dq.type.layout))
        dq = gl.where((query >= work.start)[:, None], dq, 0.0)
    return dq


@gluon.jit
def summaries(job: Job, work: Work, cursor: gl.tuple, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Each query's `base`, `shift` and `delta`."""
    sequence, offset = work.sequence, gl.arange(0, ROWS, LAYOUT)
    index = heads_first_index(
        sequence.outer, cursor[1], sequence.first_query + cursor[0], (job.heads, job.batch.tokens)
    )
    present = offset >= work.start - cursor[0]
    stats = job.stats + 2 * index + 2 * offset
    pairs = job.pairs + 2 * index + 2 * offset
    return gl.load(stats, present, 0.0), gl.load(stats + 1, present, NEG_INF), gl.load(pairs + 1, present, 0.0)


@gluon.jit
def own_keys(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return work.first + ((work.seen_stop + PART * ROWS + gl.arange(0, ROWS, LAYOUT)) & (TILE - 1))


@gluon.jit
def sight_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Sight:
    sequence, first = work.sequence, work.first + PART * ROWS
    start, stop = key_sight(sequence, own_keys(work, PART, gl.SliceLayout(1, LAYOUT)), job.mask)
    earliest = first  # of the keys whose window ends
    if V.pinned:
        earliest = gl.minimum(gl.maximum(first, job.mask.pinned), first + ROWS - 1)
    all_stop = gl.where(work.seen_stop - work.seen_start == TILE, key_sight(sequence, earliest, job.mask)[1], -ROWS)
    return Sight(start, stop, key_sight(sequence, first + ROWS - 1, job.mask)[0], all_stop)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, V: gl.constexpr) -> gl.tensor:
    return capped(products, job.gain, V)


@gluon.jit
def is_cut(sight: Sight, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Whether some query of the tile does not see some key."""
    return (cursor[0] < sight.all_start) | (cursor[0] + ROWS > sight.all_stop)


@gluon.jit
def masked(scores: gl.tensor, sight: Sight, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    return gl.where(within(cursor[0], sight.start, sight.stop, columns_of(scores)), scores, NEG_INF)


@gluon.jit
def store(dk: gl.tensor, dv: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    write(job.dk, dk * (job.gain * job.unit), job, work, PART, V)
    write(job.dv, dv, job, work, PART, V)


@gluon.jit
def write(target: gl.tensor, tile: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = tile.type.layout
    sequence = work.sequence
    key, dim = (
        own_keys(work, PART, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, V.block_d, gl.SliceLayout(0, LAYOUT))[None, :],
    )
    shape = job.heads // V.group, job.batch.keys
    index = result_index(sequence.cache_row, work.head // V.group, sequence.first_key + key, shape, V)
    pointers, seen = target + index[:, None] * V.head_dim + dim, (key >= work.seen_start) & (key < work.seen_stop)
    if V.members < V.group:
        gl.atomic_add(pointers, tile, seen[:, None] & (dim < V.head_dim), sem="relaxed")
    else:  # Slots past a row's length get zeros.
        owned = key < (job.batch.keys if job.batch.q_starts is None else sequence.length)
        gl.store(
            pointers,
            gl.where(seen[:, None], tile, 0.0).to(target.dtype.element_ty),
            owned[:, None] & (dim < V.head_dim),
        )

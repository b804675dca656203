"""The backward pass's geometry. A work item is a tile of keys, for a team of `V.members` query heads that read them.

For each of those heads, tiles of queries run backwards from the last query that sees a key. Keys that no query sees
may hold NaN, so they are not loaded: the tile is clipped, which leaves the seen keys at its end and zeros before them.
The rows of zeros stand for the tile's other keys: see `own_keys`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS, TILE, columns_of, within
from ..geometry import Mask, seeing_queries, tile_at, visible_keys
from ..memory import ResultShape, heads_first_index, result_index
from ..sequences import Batch, Sequence, sequence_at
from .queries import Bounds, capped, clipped_coords


class Job(NamedTuple):
    """The backward kernel's arguments, beside its tensor maps."""

    batch: Batch
    mask: Mask
    stats: gl.tensor  # See `_device.softmax`.
    pairs: gl.tensor  # See `_device.query_gradients`.
    grad_k: gl.tensor  # In fp32 it holds sums, which several items add to.
    grad_v: gl.tensor
    heads: gl.tensor
    section: gl.tensor  # The tiles of this many teams run interleaved.
    prescale: gl.tensor
    score_scale: gl.tensor


class Work(NamedTuple):
    """A tile of keys, and the queries that see them."""

    sequence: Sequence
    head: gl.tensor  # The team's first query head.
    first: gl.tensor  # The tile's first key.
    seen_start: gl.tensor  # Some query sees the tile's keys from here to before `seen_stop`.
    seen_stop: gl.tensor
    start: gl.tensor  # The queries from here to before `stop` see some of them.
    stop: gl.tensor
    steps: gl.tensor  # The number of tiles of queries, or 0 if the item is a gap in a packed batch.


class Cursor(NamedTuple):
    """A tile of one head's queries."""

    first: gl.tensor
    head: gl.tensor


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    batch = job.batch
    teams = job.heads // V.members
    row, team, tile = tile_at(
        item,
        starts=batch.cu_seqlens_k,
        size=batch.size,
        tokens=batch.keys,
        heads=teams,
        section=job.section,
        PER_TOKEN=1,
        BLOCK=TILE,
        LATE_FIRST=False,
    )
    sequence = sequence_at(batch, row, V)
    first = tile * TILE

    seen_length = gl.where(sequence.queries > 0, sequence.length, 0)
    seen_stop = gl.minimum(gl.maximum(seen_length, first), first + TILE)
    seen_start = first
    if not V.has_sink_tokens:  # The plan rules out a gap between the sink tokens and the first window.
        earliest = sequence.origin - job.mask.window_left
        if job.mask.chunk is not None:
            earliest = visible_keys(sequence, 0, job.mask).start
        seen_start = gl.minimum(gl.maximum(earliest, first), seen_stop)

    # The first key may be a sink token, whose queries go on beyond those of the last key.
    of_first_key = seeing_queries(sequence, seen_start, job.mask)
    any_seen = seen_start < seen_stop
    of_last_key = seeing_queries(sequence, seen_stop - 1, job.mask)
    stop = gl.where(any_seen, gl.maximum(of_first_key.stop, of_last_key.stop), 0)
    start = gl.minimum(of_first_key.start, stop)

    # Keys that no query sees still take a step, so that their gradients are written.
    steps = gl.maximum(gl.cdiv(stop - start, ROWS), 1) * V.members
    if batch.cu_seqlens_q is not None:
        steps = gl.where((first >= 0) & (first < sequence.length), steps, 0)
    return Work(
        sequence=sequence,
        head=team * V.members,
        first=first,
        seen_start=seen_start,
        seen_stop=seen_stop,
        start=start,
        stop=stop,
        steps=steps,
    )


@gluon.jit
def key_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    sequence = work.sequence
    return clipped_coords(
        sequence.cache_row, work.head // V.group, sequence.first_key, work.seen_stop - TILE, work.seen_start
    )


@gluon.jit
def first_tile(work: Work, V: gl.constexpr) -> Cursor:
    return Cursor(first=work.stop - ROWS, head=work.head)


@gluon.jit
def next_tile(work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    stop = cursor.first
    head = cursor.head
    if V.members > 1:  # After a head's last tile, the next head starts over.
        head_done = cursor.first <= work.start
        stop = gl.where(head_done, work.stop, stop)
        head += head_done.to(gl.int32)
    return Cursor(first=stop - ROWS, head=head)


@gluon.jit
def query_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    return clipped_coords(work.sequence.outer, cursor.head, work.sequence.first_query, cursor.first, work.start)


@gluon.jit
def sums_coords(work: Work, cursor: Cursor, DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return the tile's coordinates in the sums. A write cannot start before its map, so that starts a tile early."""
    return work.sequence.outer, cursor.head, work.sequence.first_query + cursor.first + ROWS, DIM


@gluon.jit
def own_queries(grad_q: gl.tensor, work: Work, cursor: Cursor) -> gl.tensor:
    """Zero the clipped rows. They are added to another sequence's sums, which a NaN in our keys must not reach."""
    if cursor.first < work.start:
        query = cursor.first + gl.arange(0, ROWS, gl.SliceLayout(1, grad_q.type.layout))
        grad_q = gl.where((query >= work.start)[:, None], grad_q, 0.0)
    return grad_q


@gluon.jit
def summaries(job: Job, work: Work, cursor: Cursor, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return each query's `base`, `shift` and `delta`. A clipped query's shift is -inf, so its weights are 0."""
    sequence = work.sequence
    offset = gl.arange(0, ROWS, LAYOUT)
    shape = ResultShape(heads=job.heads, tokens=job.batch.tokens)
    index = heads_first_index(sequence.outer, cursor.head, sequence.first_query + cursor.first, shape)
    present = offset >= work.start - cursor.first
    stats = job.stats + 2 * index + 2 * offset
    pairs = job.pairs + 2 * index + 2 * offset
    base = gl.load(stats, present, 0.0)
    shift = gl.load(stats + 1, present, NEG_INF)
    delta = gl.load(pairs + 1, present, 0.0)
    return base, shift, delta


@gluon.jit
def own_keys(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the keys of consumer `PART`. The tile is rotated so that its last row is the last key that is seen."""
    return work.first + ((work.seen_stop + PART * ROWS + gl.arange(0, ROWS, LAYOUT)) & (TILE - 1))


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    """Return the queries that see each of a consumer's keys, and those that see them all."""
    sequence = work.sequence
    first = work.first + PART * ROWS
    start, stop = seeing_queries(sequence, own_keys(work, PART, gl.SliceLayout(1, LAYOUT)), job.mask)
    earliest = first  # This is the first key that leaves the queries' windows, which a sink token never does.
    if V.has_sink_tokens:
        earliest = gl.minimum(gl.maximum(first, job.mask.sink_tokens), first + ROWS - 1)
    # If the keys are clipped, every tile of queries needs the mask.
    unclipped = work.seen_stop - work.seen_start == TILE
    all_stop = gl.where(unclipped, seeing_queries(sequence, earliest, job.mask).stop, -ROWS)
    all_start = seeing_queries(sequence, first + ROWS - 1, job.mask).start
    return Bounds(start=start, stop=stop, all_start=all_start, all_stop=all_stop)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, V: gl.constexpr) -> gl.tensor:
    return capped(products, job.prescale, V)


@gluon.jit
def is_cut(bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return whether some query of the tile does not see some key."""
    return (cursor.first < bounds.all_start) | (cursor.first + ROWS > bounds.all_stop)


@gluon.jit
def masked(scores: gl.tensor, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return gl.where(within(cursor.first, bounds.start, bounds.stop, columns_of(scores)), scores, NEG_INF)


@gluon.jit
def store(grad_k: gl.tensor, grad_v: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    write(job.grad_k, grad_k * (job.prescale * job.score_scale), job, work, PART, V.qk, V)
    write(job.grad_v, grad_v, job, work, PART, V.v, V)


@gluon.jit
def write(
    target: gl.tensor, tile: gl.tensor, job: Job, work: Work, PART: gl.constexpr, DIM: gl.constexpr, V: gl.constexpr
) -> None:
    """Store a consumer's gradients, or add them to fp32 sums if other teams have the same keys."""
    LAYOUT: gl.constexpr = tile.type.layout
    sequence = work.sequence
    key = own_keys(work, PART, gl.SliceLayout(1, LAYOUT))
    dim = gl.arange(0, DIM.tile, gl.SliceLayout(0, LAYOUT))[None, :]
    shape = ResultShape(heads=job.heads // V.group, tokens=job.batch.keys)
    index = result_index(sequence.cache_row, work.head // V.group, sequence.first_key + key, shape, V)
    pointers = target + index[:, None] * DIM.size + dim
    seen = (key >= work.seen_start) & (key < work.seen_stop)
    if V.members < V.group:
        gl.atomic_add(pointers, tile, seen[:, None] & (dim < DIM.size), sem="relaxed")
    else:  # Slots past a row's length get zeros.
        owned = key < (job.batch.keys if job.batch.cu_seqlens_q is None else sequence.length)
        gradient = gl.where(seen[:, None], tile, 0.0).to(target.dtype.element_ty)
        gl.store(pointers, gradient, owned[:, None] & (dim < DIM.size))

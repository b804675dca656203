"""The geometry of the keys' gradients. A work item is a tile of keys, for a team of `V.members` query heads.

For each of those heads, tiles of queries run backwards from the last query that sees a key. Keys that no query sees
may hold NaN, so they are not loaded: the tile is clipped, which leaves the seen keys at its end and zeros before them.
The rows of zeros stand for the tile's other keys: see `own_keys`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS, columns_of, within
from ..cells import Strip, strip_of
from ..dropout import Dropout, key_seed, key_words, query_words
from ..geometry import Mask, seeing_queries, tile_at, visible_keys
from ..memory import ResultShape, address, result_index
from ..scores import AttnMask, Slopes, gradient_scale, slope_at
from ..sequences import Batch, Sequence, sequence_at
from .masks import count_seen, next_seen
from .queries import Bounds, clipped_coords, summaries_from
from .scores import biased, capped, kept_pairs, spread_columns


class Job(NamedTuple):
    """The backward kernels' arguments, beside their tensor maps. `grad_q` is None for a kernel that leaves it out."""

    batch: Batch
    mask: Mask
    stats: gl.tensor  # See `_device.softmax`.
    pairs: gl.tensor  # See `_device.query_gradients`.
    grad_q: gl.tensor
    grad_k: gl.tensor  # In fp32 it holds sums, which several items add to.
    grad_v: gl.tensor
    heads: gl.tensor
    section: gl.tensor  # The tiles of this many teams run interleaved.
    prescale: gl.tensor  # From here on, the fields are those of `_device.scores.Scoring`.
    score_scale: gl.tensor
    product_scale: gl.tensor
    attn_mask: AttnMask
    slopes: Slopes
    dropout: Dropout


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
    upcoming: gl.tensor  # See `masks.SeenTile`. It is 0 without an `attn_mask`.


class Keys(NamedTuple):
    """What a consumer knows of its keys throughout a work item."""

    bounds: Bounds
    sequence: Sequence
    key: gl.tensor
    words: gl.tensor  # See `_device.dropout`. They are 0 without it.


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
        BLOCK=V.block_m,
        LATE_FIRST=False,
    )
    sequence = sequence_at(batch, row, V)
    first = tile * V.block_m

    seen_length = gl.where(sequence.queries > 0, sequence.length, 0)
    seen_stop = gl.minimum(gl.maximum(seen_length, first), first + V.block_m)
    seen_start = first
    if not V.has_sink_tokens:  # The plan rules out a gap between the sink tokens and the first window.
        earliest = visible_keys(sequence, 0, job.mask).start
        seen_start = gl.minimum(gl.maximum(earliest, first), seen_stop)

    # The first key may be a sink token, whose queries go on beyond those of the last key.
    of_first_key = seeing_queries(sequence, seen_start, job.mask)
    any_seen = seen_start < seen_stop
    of_last_key = seeing_queries(sequence, seen_stop - 1, job.mask)
    stop = gl.where(any_seen, gl.maximum(of_first_key.stop, of_last_key.stop), 0)
    start = gl.minimum(of_first_key.start, stop)

    # Keys that no query sees still take a step, so that their gradients are written.
    steps = gl.maximum(gl.cdiv(stop - start, V.block_n), 1) * V.members
    if job.attn_mask is not None:
        strip = cells_of(job, sequence, team * V.members, seen_start, seen_stop, V)
        tiles = count_seen(strip, start, stop, V.block_n)
        steps = gl.maximum(tiles * V.members, 1)
        # If the mask hides all the keys, they count as unseen, and are not loaded.
        seen_stop = gl.where(tiles > 0, seen_stop, seen_start)
        stop = gl.where(tiles > 0, stop, start)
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
        sequence.cache_row, work.head // V.group, sequence.first_key, work.seen_stop - V.block_m, work.seen_start
    )


@gluon.jit
def cells_of(
    job: Job, sequence: Sequence, head: gl.tensor, start: gl.tensor, stop: gl.tensor, V: gl.constexpr
) -> Strip:
    """Return the cells of these keys. A team's heads share them, and so visit the same tiles."""
    return strip_of(job.attn_mask.cells, sequence.row, head, V.members, start, stop, ALONG_KEYS=False)


@gluon.jit
def tile_before(job: Job, work: Work, stop: gl.tensor, head: gl.tensor, upcoming: gl.tensor, V: gl.constexpr) -> Cursor:
    """Return the tile that ends at `stop`, or the next one before it that an `attn_mask` does not hide."""
    first = stop - V.block_n
    if job.attn_mask is not None:
        strip = cells_of(job, work.sequence, work.head, work.seen_start, work.seen_stop, V)
        first, upcoming = next_seen(strip, work.start, stop, upcoming, V.block_n)
    return Cursor(first=first, head=head, upcoming=upcoming)


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> Cursor:
    return tile_before(job, work, work.stop, work.head, work.stop * 0, V)


@gluon.jit
def next_tile(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    """After a head's last tile, the next head starts over."""
    if V.members == 1:
        cursor = tile_before(job, work, cursor.first, cursor.head, cursor.upcoming, V)
    elif job.attn_mask is None:
        head_done = cursor.first <= work.start
        stop = gl.where(head_done, work.stop, cursor.first)
        cursor = tile_before(job, work, stop, cursor.head + head_done.to(gl.int32), cursor.upcoming, V)
    else:
        cursor = tile_before(job, work, cursor.first, cursor.head, cursor.upcoming, V)
        if cursor.first + V.block_n <= work.start:
            cursor = tile_before(job, work, work.stop, cursor.head + 1, cursor.upcoming, V)
    return cursor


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
    """Return each query's `base`, `shift` and `delta`. The weights of a clipped query are 0."""
    offset = gl.arange(0, V.block_n, LAYOUT)
    return summaries_from(job, work.sequence, cursor.head, cursor.first, offset, offset >= work.start - cursor.first)


@gluon.jit
def own_keys(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return the keys of consumer `PART`. The tile is rotated so that its last row is the last key that is seen."""
    return work.first + ((work.seen_stop + PART * ROWS + gl.arange(0, ROWS, LAYOUT)) & (V.block_m - 1))


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    """Return the queries that see each of a consumer's keys, and those that see them all."""
    sequence = work.sequence
    first = work.first + PART * ROWS
    start, stop = seeing_queries(sequence, own_keys(work, PART, gl.SliceLayout(1, LAYOUT), V), job.mask)
    earliest = first  # This is the first key that leaves the queries' windows, which a sink token never does.
    if V.has_sink_tokens:
        earliest = gl.minimum(gl.maximum(first, job.mask.sink_tokens), first + ROWS - 1)
    # If the keys are clipped, every tile of queries needs the mask.
    unclipped = work.seen_stop - work.seen_start == V.block_m
    all_stop = gl.where(unclipped, seeing_queries(sequence, earliest, job.mask).stop, -ROWS)
    all_start = seeing_queries(sequence, first + ROWS - 1, job.mask).start
    return Bounds(start=start, stop=stop, all_start=all_start, all_stop=all_stop)


@gluon.jit
def capped_products(products: gl.tensor, job: Job, V: gl.constexpr) -> gl.tensor:
    return capped(products, job.prescale, V)


@gluon.jit
def is_cut(bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return whether some query of the tile does not see some key."""
    return (cursor.first < bounds.all_start) | (cursor.first + V.block_n > bounds.all_stop)


@gluon.jit
def masked(scores: gl.tensor, bounds: Bounds, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return gl.where(within(cursor.first, bounds.start, bounds.stop, columns_of(scores)), scores, NEG_INF)


@gluon.jit
def rows_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Keys:
    key = own_keys(work, PART, gl.SliceLayout(1, LAYOUT), V)
    words = 0
    if job.dropout is not None:
        words = key_words(key_seed(job.dropout), key)
    return Keys(bounds=bounds_of(job, work, PART, LAYOUT, V), sequence=work.sequence, key=key, words=words)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, keys: Keys, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Turn capped products into scores, with -inf for hidden pairs."""
    sequence = keys.sequence
    entries = None
    if job.attn_mask is not None:
        mask = job.attn_mask
        token = (cursor.first + gl.arange(0, V.block_n, gl.SliceLayout(0, products.type.layout)))[None, :]
        slot = gl.minimum(keys.key, mask.keys - 1)[:, None]
        entries = gl.load(address(mask.view, sequence.row, cursor.head, token) + slot, token >= 0)
    slope = None
    if job.slopes is not None:
        slope = slope_at(job.slopes, sequence.row, cursor.head)
    scores = biased(products, job, entries, keys.key - sequence.origin - cursor.first, slope)
    if is_cut(keys.bounds, cursor, V):
        scores = masked(scores, keys.bounds, cursor, V)
    return scores


@gluon.jit
def kept(job: Job, keys: Keys, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    position = spread_columns(keys.sequence.origin + cursor.first, V)
    return kept_pairs(job, keys.words, query_words(job.dropout, keys.sequence.row, cursor.head, position))


@gluon.jit
def store(grad_k: gl.tensor, grad_v: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    write(job.grad_k, grad_k * gradient_scale(job), job, work, PART, 0, V.qk, V)
    write(job.grad_v, grad_v, job, work, PART, 0, V.v, V)


@gluon.jit
def write(
    target: gl.tensor,
    tile: gl.tensor,
    job: Job,
    work: Work,
    PART: gl.constexpr,
    first_dim: gl.tensor,
    DIM: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Store some dims of a consumer's gradients, or add them to fp32 sums if other teams have the same keys."""
    LAYOUT: gl.constexpr = tile.type.layout
    sequence = work.sequence
    key = own_keys(work, PART, gl.SliceLayout(1, LAYOUT), V)
    dim = first_dim + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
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

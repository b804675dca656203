"""The geometry of the forward pass, and of the sweep for the queries' gradients.

A work item is one head's tile of queries. In the forward pass, it has one of `V.item_parts` parts of the values' dim.

Tiles of keys run backwards from the last key that it sees, through the window and then through the sink tokens. The
tile that reaches past the start of either is *clipped*: see `clipped_coords`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import NEG_INF
from ..._common.hopper.rings import ROWS, columns_of, product_layout, within
from ..cells import Strip, strip_of
from ..dropout import Dropout, key_seed, key_words, query_words
from ..geometry import Mask, tile_at, visible_keys
from ..memory import ResultShape, address, heads_first_index, result_index
from ..scores import AttnMask, Slopes, slope_at
from ..sequences import Batch, Lost, Sequence, nan_if_lost, sequence_at, spoil_if_overlong
from ..softmax import Results, normalise, write_summaries
from .masks import count_seen, next_seen, reading_layout
from .scores import biased, capped, kept_pairs, spread_columns


class Job(NamedTuple):
    """The forward kernel's arguments, beside its tensor maps. The backward pass has a job of its own."""

    batch: Batch
    mask: Mask
    results: Results
    lost: Lost
    heads: gl.tensor
    section: gl.tensor  # The tiles of this many heads run interleaved.
    prescale: gl.tensor  # From here on, the fields are those of `_device.scores.Scoring`.
    score_scale: gl.tensor
    product_scale: gl.tensor
    attn_mask: AttnMask
    slopes: Slopes
    dropout: Dropout


class Work(NamedTuple):
    """A tile of queries, and the keys that they see."""

    sequence: Sequence
    head: gl.tensor
    first: gl.tensor  # The tile's first query.
    first_dim: gl.tensor  # The part's first dim of the values.
    start: gl.tensor  # The union of the queries' windows runs from here to before `stop`.
    stop: gl.tensor
    sink_tokens: gl.tensor  # The number of sink tokens that lie apart from it.
    steps: gl.tensor  # The number of tiles of keys, or 0 if the item is a gap in a packed batch.


class Cursor(NamedTuple):
    """A tile of keys."""

    first: gl.tensor
    low: gl.tensor  # The first key that may be read.
    upcoming: gl.tensor  # See `masks.SeenTile`. It is 0 without an `attn_mask`.


class Bounds(NamedTuple):
    """The interval that each of a consumer's rows sees, and the one that all of them see."""

    start: gl.tensor
    stop: gl.tensor
    all_start: gl.tensor
    all_stop: gl.tensor


class Queries(NamedTuple):
    """What a consumer knows of its queries throughout a work item."""

    bounds: Bounds
    sequence: Sequence
    head: gl.tensor
    first: gl.tensor
    position: gl.tensor
    slope: gl.tensor  # It is 0 without ALiBi.
    words: gl.tensor  # See `_device.dropout`. Without it, these and `key_seed` are 0.
    key_seed: gl.tensor


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    batch = job.batch
    first_dim = 0
    if V.item_parts > 1:  # The parts of a tile run side by side, so they read its keys from the L2.
        first_dim = item % V.item_parts * V.v.tile
    row, head, tile = tile_at(
        item // V.item_parts,
        starts=batch.cu_seqlens_q,
        size=batch.size,
        tokens=batch.tokens,
        heads=job.heads,
        section=job.section,
        PER_TOKEN=1,
        BLOCK=V.block_m,
        LATE_FIRST=True,
    )
    sequence = sequence_at(batch, row, V)
    first = tile * V.block_m
    start = visible_keys(sequence, first, job.mask).start
    last = gl.minimum(first + V.block_m, sequence.queries) - 1
    stop = gl.maximum(visible_keys(sequence, last, job.mask).stop, 0)
    if V.mask_aligned:  # Every tile then starts at a multiple of 16. The number of keys is one too.
        stop = gl.cdiv(stop, 16) * 16
    start = gl.minimum(start, stop)
    sink_tokens = 0
    if V.has_sink_tokens:  # A window that touches the sink tokens takes them in.
        start = gl.where(start <= job.mask.sink_tokens, 0, start)
        sink_tokens = gl.minimum(job.mask.sink_tokens, start)
    tiles = gl.cdiv(stop - start, V.block_n)
    if job.attn_mask is not None:
        gl.static_assert(not V.has_sink_tokens, "the search for tiles covers one interval")
        offset = sequence.first_key
        tiles = count_seen(cells_of(job, sequence, head, first, V), offset + start, offset + stop, V.block_n)
    # Queries that see no key still take one step, so that their results are written.
    steps = gl.maximum(tiles, 1) + gl.cdiv(sink_tokens, V.block_n)
    steps = gl.where((first >= 0) & (first < sequence.queries), steps, 0)
    return Work(
        sequence=sequence,
        head=head,
        first=first,
        first_dim=first_dim,
        start=start,
        stop=stop,
        sink_tokens=sink_tokens,
        steps=steps,
    )


@gluon.jit
def cells_of(job: Job, sequence: Sequence, head: gl.tensor, first: gl.tensor, V: gl.constexpr) -> Strip:
    stop = gl.minimum(first + V.block_m, sequence.queries)
    return strip_of(job.attn_mask.cells, sequence.row, head, 1, first, stop, ALONG_KEYS=True)


@gluon.jit
def tile_before(job: Job, work: Work, stop: gl.tensor, low: gl.tensor, upcoming: gl.tensor, V: gl.constexpr) -> Cursor:
    """Return the tile that ends at `stop`, or the next one before it that an `attn_mask` does not hide."""
    first = stop - V.block_n
    if job.attn_mask is not None:
        strip = cells_of(job, work.sequence, work.head, work.first, V)
        offset = work.sequence.first_key
        first, upcoming = next_seen(strip, offset + low, offset + stop, upcoming, V.block_n)
        first -= offset
    return Cursor(first=first, low=low, upcoming=upcoming)


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> Cursor:
    return tile_before(job, work, work.stop, work.start, work.stop * 0, V)


@gluon.jit
def next_tile(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    stop = cursor.first
    low = cursor.low
    if V.has_sink_tokens:  # After the window's last tile come the sink tokens.
        window_done = cursor.first <= cursor.low
        stop = gl.where(window_done, work.sink_tokens, stop)
        low = gl.where(window_done, 0, low)
    return tile_before(job, work, stop, low, cursor.upcoming, V)


@gluon.jit
def clipped_coords(outer: gl.tensor, head: gl.tensor, origin: gl.tensor, first: gl.tensor, low: gl.tensor) -> gl.tuple:
    """Return the coordinates of the tile from token `origin + first` on, with zeros before `origin + low`.

    The tokens before that may hold NaN. The tensor map has the token dim twice: as where to start, and as an offset
    from there. A negative offset is out of bounds, which the copy engine fills with zeros.
    """
    return outer, head, origin + gl.maximum(first, low), gl.minimum(first - low, 0), 0


@gluon.jit
def key_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    sequence = work.sequence
    return clipped_coords(sequence.cache_row, work.head // V.group, sequence.first_key, cursor.first, cursor.low)


@gluon.jit
def value_coords(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> gl.tuple:
    outer, head, start, offset, _ = key_coords(job, work, cursor, V)
    return outer, head, start, offset, work.first_dim


@gluon.jit
def query_coords(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return work.sequence.outer, work.head, work.sequence.first_query + work.first + PART * ROWS, 0


@gluon.jit
def held_coords(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    return query_coords(job, work, 0, V)


@gluon.jit
def own_queries(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the queries of consumer `PART`."""
    return work.first + PART * ROWS + gl.arange(0, ROWS, LAYOUT)


@gluon.jit
def rows_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Queries:
    sequence = work.sequence
    first = work.first + PART * ROWS
    query = own_queries(work, PART, gl.SliceLayout(1, LAYOUT))
    start, stop = visible_keys(sequence, query, job.mask)
    all_start = visible_keys(sequence, first + ROWS - 1, job.mask).start
    all_stop = visible_keys(sequence, first, job.mask).stop
    bounds = Bounds(start=start, stop=stop, all_start=all_start, all_stop=all_stop)
    position = sequence.origin + query
    slope = 0.0
    words = 0
    seed = 0
    if job.slopes is not None:
        slope = slope_at(job.slopes, sequence.row, work.head)
    if job.dropout is not None:
        words = query_words(job.dropout, sequence.row, work.head, position)
        seed = key_seed(job.dropout)
    return Queries(
        bounds=bounds,
        sequence=sequence,
        head=work.head,
        first=first,
        position=position,
        slope=slope,
        words=words,
        key_seed=seed,
    )


@gluon.jit
def mask_entries(job: Job, queries: Queries, cursor: Cursor, SCORES: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Return a tile of the `attn_mask`, whose keys must be contiguous.

    In the scores' layout, each load of a warp touches eight rows. Where shared memory has room to rearrange the tile,
    it is read in a layout that takes fewer loads.
    """
    mask = job.attn_mask
    BITS: gl.constexpr = mask.view.pointer.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = reading_layout(V.block_n, BITS, V.mask_aligned) if V.rearranges_mask else SCORES
    sequence = queries.sequence
    token = gl.minimum(queries.first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), mask.queries - 1)
    first = sequence.first_key + cursor.first
    if V.mask_aligned:
        first = first // 16 * 16  # This changes nothing, but shows the compiler that it is a multiple.
    slot = (first + gl.arange(0, V.block_n, gl.SliceLayout(0, LAYOUT)))[None, :]
    pointers = address(mask.view, sequence.row, queries.head, token)[:, None] + slot
    if V.mask_aligned:
        pointers = gl.multiple_of(pointers, [16, 16])
    return gl.convert_layout(gl.load(pointers, slot >= 0), SCORES)


@gluon.jit
def visible_scores(products: gl.tensor, job: Job, queries: Queries, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return scores_of(capped(products, job.prescale, V), job, queries, cursor, V)


@gluon.jit
def scores_of(products: gl.tensor, job: Job, queries: Queries, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Turn capped products into scores, with -inf for hidden keys. Only a tile that is cut needs the bounds."""
    entries = None
    if job.attn_mask is not None:
        entries = mask_entries(job, queries, cursor, product_layout(V.block_n), V)
    scores = biased(products, job, entries, queries.position - cursor.first, queries.slope)
    bounds = queries.bounds
    if (cursor.first < bounds.all_start) | (cursor.first + V.block_n > bounds.all_stop):
        seen = within(cursor.first, bounds.start, bounds.stop, columns_of(scores))
        if V.has_sink_tokens:
            sinks_start = bounds.stop * 0 + cursor.low
            sinks_stop = gl.minimum(bounds.stop, job.mask.sink_tokens)
            seen |= within(cursor.first, sinks_start, sinks_stop, columns_of(scores))
        scores = gl.where(seen, scores, NEG_INF)
    return scores


@gluon.jit
def kept(job: Job, queries: Queries, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    return kept_pairs(job, queries.words, key_words(queries.key_seed, spread_columns(cursor.first, V)))


@gluon.jit
def kept_weights(weights: gl.tensor, job: Job, queries: Queries, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return the weights with zeros for those that dropout removes. `finish` has its factor."""
    if job.dropout is not None:
        weights = gl.where(kept(job, queries, cursor, V), weights, 0.0)
    return weights


@gluon.jit
def finish(
    row_max: gl.tensor, row_sum: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """Write the lse and the stats, and return the factor that turns each row's `acc` into its output."""
    results = job.results
    sink_logit = None
    if results.sink_logits is not None:
        sink_logit = gl.load(results.sink_logits + work.head * results.sinks_stride).to(gl.float32)
    LAYOUT: gl.constexpr = row_max.type.layout
    sequence = work.sequence
    query = own_queries(work, PART, LAYOUT)
    live = query < sequence.queries
    if job.lost.flags is not None:
        row_sum += nan_if_lost(job.lost, sequence.row, query, live)
    row_sum = spoil_if_overlong(row_sum, sequence, V)
    factor, lse = normalise(row_max * results.score_scale, row_sum, sink_logit)
    index = heads_first_index(sequence.outer, work.head, sequence.first_query + query, results.shape)
    write_summaries(results, index, live, row_max, factor, lse)
    if job.dropout is not None:
        factor *= job.dropout.factor
    return factor


@gluon.jit
def summaries(job: gl.tuple, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return the `base`, `shift` and `delta` of a consumer's queries, for the backward pass."""
    offset = gl.arange(0, ROWS, LAYOUT)
    first = work.first + PART * ROWS
    return summaries_from(job, work.sequence, work.head, first, offset, offset < work.sequence.queries - first)


@gluon.jit
def summaries_from(
    job: gl.tuple, sequence: Sequence, head: gl.tensor, first: gl.tensor, offset: gl.tensor, present: gl.tensor
) -> gl.tuple:
    """Return the summaries of the queries `first + offset`. An absent one's shift is -inf, so its weights are 0."""
    shape = ResultShape(heads=job.heads, tokens=job.batch.tokens)
    index = heads_first_index(sequence.outer, head, sequence.first_query + first, shape)
    stats = job.stats + 2 * index + 2 * offset
    pairs = job.pairs + 2 * index + 2 * offset
    return gl.load(stats, present, 0.0), gl.load(stats + 1, present, NEG_INF), gl.load(pairs + 1, present, 0.0)


@gluon.jit
def store(result: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    write(job.results.out, result, job, work, PART, work.first_dim if V.item_parts > 1 else 0, V.v, V)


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
    """Write some dims of a consumer's rows to a contiguous tensor that has a row for each query."""
    sequence = work.sequence
    query = own_queries(work, PART, gl.SliceLayout(1, tile.type.layout))
    shape = ResultShape(heads=job.heads, tokens=job.batch.tokens)
    index = result_index(sequence.outer, work.head, sequence.first_query + query, shape, V)
    store_rows(target, index, query < sequence.queries, first_dim, tile.to(target.dtype.element_ty), DIM)


@gluon.jit
def store_rows(
    base: gl.tensor, index: gl.tensor, live: gl.tensor, first_dim: gl.tensor, tile: gl.tensor, DIM: gl.constexpr
) -> None:
    """Write a tile to these rows of a contiguous tensor."""
    dim = first_dim + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    gl.store(base + index[:, None] * DIM.size + dim, tile, live[:, None] & (dim < DIM.size))

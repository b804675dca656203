"""The forward pass's geometry. A work item is one head's tile of queries, and one part of the values' dim.

Tiles of keys run backwards from the last key that it sees, through the window and then through the sink tokens. The
tile that reaches past the start of either is *clipped*: see `clipped_coords`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import LOG2E, NEG_INF
from ..._common.hopper.rings import ROWS, TILE, columns_of, within
from ..dropout import Dropout, key_seed, key_words, query_words, reaches
from ..geometry import Mask, tile_at, visible_keys
from ..memory import heads_first_index, result_index
from ..scores import Slopes, slope_at
from ..sequences import Batch, Lost, Sequence, nan_if_lost, sequence_at, spoil_if_overlong
from ..softmax import Results, normalise, write_summaries


class Job(NamedTuple):
    """The forward kernel's arguments, beside its tensor maps."""

    batch: Batch
    mask: Mask
    results: Results
    lost: Lost
    section: gl.tensor  # The tiles of this many heads run interleaved.
    prescale: gl.tensor
    score_scale: gl.tensor
    product_scale: gl.tensor  # These three may be None: see `_device.scores.Scoring`.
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


class Bounds(NamedTuple):
    """The interval that each of a consumer's rows sees, and the one that all of them see."""

    start: gl.tensor
    stop: gl.tensor
    all_start: gl.tensor
    all_stop: gl.tensor


class Queries(NamedTuple):
    """What a consumer knows of its queries throughout a work item. Those of the last three that a call lacks are 0."""

    bounds: Bounds
    position: gl.tensor
    slope: gl.tensor
    words: gl.tensor  # See `_device.dropout`.
    key_seed: gl.tensor


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    batch = job.batch
    first_dim = 0
    if V.v.parts > 1:  # The parts of a tile run side by side, so they read its keys from the L2.
        first_dim = item % V.v.parts * V.v.tile
    row, head, tile = tile_at(
        item // V.v.parts,
        starts=batch.cu_seqlens_q,
        size=batch.size,
        tokens=batch.tokens,
        heads=job.results.shape.heads,
        section=job.section,
        PER_TOKEN=1,
        BLOCK=TILE,
        LATE_FIRST=True,
    )
    sequence = sequence_at(batch, row, V)
    first = tile * TILE
    start = visible_keys(sequence, first, job.mask).start
    last = gl.minimum(first + TILE, sequence.queries) - 1
    stop = gl.maximum(visible_keys(sequence, last, job.mask).stop, 0)
    start = gl.minimum(start, stop)
    sink_tokens = 0
    if V.has_sink_tokens:  # A window that touches the sink tokens takes them in.
        start = gl.where(start <= job.mask.sink_tokens, 0, start)
        sink_tokens = gl.minimum(job.mask.sink_tokens, start)
    # Queries that see no key still take one step, so that their results are written.
    steps = gl.maximum(gl.cdiv(stop - start, V.block_n), 1) + gl.cdiv(sink_tokens, V.block_n)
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
def first_tile(job: Job, work: Work, V: gl.constexpr) -> Cursor:
    return Cursor(first=work.stop - V.block_n, low=work.start)


@gluon.jit
def next_tile(job: Job, work: Work, cursor: Cursor, V: gl.constexpr) -> Cursor:
    stop = cursor.first
    low = cursor.low
    if V.has_sink_tokens:  # After the window's last tile come the sink tokens.
        window_done = cursor.first <= cursor.low
        stop = gl.where(window_done, work.sink_tokens, stop)
        low = gl.where(window_done, 0, low)
    return Cursor(first=stop - V.block_n, low=low)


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
def own_queries(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the queries of consumer `PART`."""
    return work.first + PART * ROWS + gl.arange(0, ROWS, LAYOUT)


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Queries:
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
    return Queries(bounds=bounds, position=position, slope=slope, words=words, key_seed=seed)


@gluon.jit
def capped(products: gl.tensor, prescale: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Return the capped products. It stands in for `_device.scores.capped`."""
    if V.has_softcap:  # This tanh is off by up to 2e-7, which only a small cap can afford.
        growth = gl.exp2(products * (prescale * (2 * LOG2E))) + 1
        inverse = gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [growth], gl.float32, is_pure=True, pack=1
        )
        products = 1 - 2 * inverse
    elif V.has_prescale:
        products = gl.fma(products, prescale, 0.0)  # This rounds as the portable kernels do.
    return products


@gluon.jit
def visible_scores(products: gl.tensor, job: Job, queries: Queries, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return the scores, with -inf for hidden keys. A tile that every row sees in full skips the mask."""
    scores = capped(products, job.prescale, V)
    if job.slopes is not None:  # This rounds as `_device.scores.biased` does, but converts each row's position once.
        varying, constant = columns_of(scores)
        ahead = ((queries.position - cursor.first)[:, None] - varying).to(gl.float32)
        bias = gl.abs(ahead - constant.to(gl.float32)) * -queries.slope
        scores = gl.fma(scores, job.product_scale, bias)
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
def kept_weights(weights: gl.tensor, job: Job, queries: Queries, cursor: Cursor, V: gl.constexpr) -> gl.tensor:
    """Return the weights with zeros for those that dropout removes. `finish` has its factor."""
    if job.dropout is not None:
        # Each thread computes one key's word and hands it round, which is cheaper than computing all that it needs.
        key = cursor.first + gl.arange(0, V.block_n, gl.BlockedLayout([1], [32], [4], [0]))
        of_keys = gl.convert_layout(key_words(queries.key_seed, key), gl.SliceLayout(0, weights.type.layout))
        kept = reaches(job.dropout, queries.words[:, None], of_keys[None, :])
        weights = gl.where(kept, weights, 0.0)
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
def store(result: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    sequence = work.sequence
    query = own_queries(work, PART, gl.SliceLayout(1, result.type.layout))
    index = result_index(sequence.outer, work.head, sequence.first_query + query, job.results.shape, V)
    store_rows(job.results.out, index, query < sequence.queries, work.first_dim, result, V.v)


@gluon.jit
def store_rows(
    base: gl.tensor, index: gl.tensor, live: gl.tensor, first_dim: gl.tensor, tile: gl.tensor, DIM: gl.constexpr
) -> None:
    """Write a tile to these rows of a contiguous tensor. `first_dim` counts only if the dim has several parts."""
    dim = gl.arange(0, DIM.tile, gl.SliceLayout(0, tile.type.layout))[None, :]
    if DIM.parts > 1:
        dim += first_dim
    gl.store(base + index[:, None] * DIM.size + dim, tile, live[:, None] & (dim < DIM.size))

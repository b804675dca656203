"""The forward pass's geometry. A work item is one head's tile of queries.

Tiles of keys run backwards from the last key that it sees, through the window and then through the pinned keys. The
tile that reaches past the start of either is *clipped*: see `clipped_coords`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.device.numerics import LOG2E, NEG_INF
from ..._common.hopper.rings import ROWS, TILE, columns_of, within
from ..geometry import Mask, query_sight, tile_at
from ..memory import heads_first_index, result_index
from ..sequences import Batch, Lost, Sequence, sequence_at, spoiler
from ..softmax import Results, normalise, write_summaries


class Job(NamedTuple):
    batch: Batch
    mask: Mask
    results: Results
    lost: Lost
    section: gl.tensor  # heads whose tiles run interleaved
    prescale: gl.tensor
    score_scale: gl.tensor


class Work(NamedTuple):
    sequence: Sequence
    head: gl.tensor
    first: gl.tensor  # query
    start: gl.tensor  # of the joint window
    stop: gl.tensor
    sink_tokens: gl.tensor  # keys before it
    steps: gl.tensor  # 0: the item is a gap in a packed batch


class Bounds(NamedTuple):
    """What each of a consumer's rows sees, and what all do."""

    start: gl.tensor
    stop: gl.tensor
    all_start: gl.tensor
    all_stop: gl.tensor


@gluon.jit
def work_at(job: Job, item: gl.tensor, V: gl.constexpr) -> Work:
    batch, heads = job.batch, job.results.shape.heads
    row, head, tile = tile_at(item, batch.cu_seqlens_q, batch.size, batch.tokens, heads, job.section, 1, TILE, True)
    sequence, first = sequence_at(batch, row, V), tile * TILE
    start = query_sight(sequence, first, job.mask)[0]
    stop = gl.maximum(query_sight(sequence, gl.minimum(first + TILE, sequence.queries) - 1, job.mask)[1], 0)
    start, sink_tokens = gl.minimum(start, stop), 0
    if V.has_sink_tokens:
        start = gl.where(start <= job.mask.sink_tokens, 0, start)
        sink_tokens = gl.minimum(job.mask.sink_tokens, start)
    steps = gl.maximum(gl.cdiv(stop - start, V.block_n), 1) + gl.cdiv(sink_tokens, V.block_n)
    return Work(
        sequence, head, first, start, stop, sink_tokens, gl.where((first >= 0) & (first < sequence.queries), steps, 0)
    )


@gluon.jit
def first_tile(job: Job, work: Work, V: gl.constexpr) -> gl.tuple:
    """A tile is known by its first key, and the first that may be read."""
    return work.stop - V.block_n, work.start


@gluon.jit
def next_tile(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    first, low = cursor
    if V.has_sink_tokens:
        first, low = gl.where(first <= low, work.sink_tokens, first), gl.where(first <= low, 0, low)
    return first - V.block_n, low


@gluon.jit
def clipped_coords(outer: gl.tensor, head: gl.tensor, origin: gl.tensor, first: gl.tensor, low: gl.tensor) -> gl.tuple:
    """Of the tile from token `origin + first` on, with zeros before `origin + low`: those slots may hold NaN.

    The tensor map has the tokens twice, as where to start and as an offset from there. A negative offset is outside.
    """
    return outer, head, origin + gl.maximum(first, low), gl.minimum(first - low, 0), 0


@gluon.jit
def key_coords(job: Job, work: Work, cursor: gl.tuple, V: gl.constexpr) -> gl.tuple:
    return clipped_coords(work.sequence.cache_row, work.head // V.group, work.sequence.first_key, cursor[0], cursor[1])


@gluon.jit
def query_coords(job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return work.sequence.outer, work.head, work.sequence.first_query + work.first + PART * ROWS, 0


@gluon.jit
def own_queries(work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return work.first + PART * ROWS + gl.arange(0, ROWS, LAYOUT)


@gluon.jit
def bounds_of(job: Job, work: Work, PART: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Bounds:
    sequence, first = work.sequence, work.first + PART * ROWS
    start, stop = query_sight(sequence, own_queries(work, PART, gl.SliceLayout(1, LAYOUT)), job.mask)
    all_start, all_stop = (
        query_sight(sequence, first + ROWS - 1, job.mask)[0],
        query_sight(sequence, first, job.mask)[1],
    )
    return Bounds(start, stop, all_start, all_stop)


@gluon.jit
def capped(products: gl.tensor, prescale: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Scores in multiples of the job's `score_scale`."""
    if V.has_softcap:  # This tanh is off by up to 2e-7, which only a small cap can afford.
        growth = gl.exp2(products * (prescale * (2 * LOG2E))) + 1
        products = 1 - 2 * gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [growth], gl.float32, True, 1
        )
    elif V.has_prescale:
        products = gl.fma(products, prescale, 0.0)  # This rounds as `_device.scores.score` does.
    return products


@gluon.jit
def visible_scores(products: gl.tensor, job: Job, bounds: Bounds, cursor: gl.tuple, V: gl.constexpr) -> gl.tensor:
    scores, first, low = capped(products, job.prescale, V), cursor[0], cursor[1]
    if (first < bounds.all_start) | (first + V.block_n > bounds.all_stop):
        seen = within(first, bounds.start, bounds.stop, columns_of(scores))
        if V.has_sink_tokens:
            seen |= within(
                first, bounds.stop * 0 + low, gl.minimum(bounds.stop, job.mask.sink_tokens), columns_of(scores)
            )
        scores = gl.where(seen, scores, NEG_INF)
    return scores


@gluon.jit
def finish(top: gl.tensor, total: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Writes the lse and the stats, and returns what makes the rows' sums their output."""
    results, sink = job.results, None
    if results.sink_logits is not None:
        sink = gl.load(results.sink_logits + work.head * results.sinks_stride).to(gl.float32)
    LAYOUT: gl.constexpr = top.type.layout
    query, sequence = own_queries(work, PART, LAYOUT), work.sequence
    live = query < sequence.queries
    if job.lost.flags is not None:
        total += spoiler(job.lost, sequence.row, query, live)
    factor, lse = normalise(top * results.score_scale, total, sink)
    index = heads_first_index(sequence.outer, work.head, sequence.first_query + query, results.shape)
    write_summaries(results, index, live, top, factor, lse)
    return factor


@gluon.jit
def store(result: gl.tensor, job: Job, work: Work, PART: gl.constexpr, V: gl.constexpr) -> None:
    query, sequence = own_queries(work, PART, gl.SliceLayout(1, result.type.layout)), work.sequence
    index = result_index(sequence.outer, work.head, sequence.first_query + query, job.results.shape, V)
    dim = gl.arange(0, V.v.tile, gl.SliceLayout(0, result.type.layout))[None, :]
    gl.store(
        job.results.out + index[:, None] * V.v.size + dim,
        result,
        (query < sequence.queries)[:, None] & (dim < V.v.size),
    )

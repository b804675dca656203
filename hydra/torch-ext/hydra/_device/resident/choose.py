"""From pages' scores to the table of the paged attention.

Programs rank a stream's pages and count them by rank. The last to finish reads the lowest rank that fits off those
counts, and lists the pages in order. Of equal ranks, the later pages win.
"""

import triton
import triton.language as tl

from ..._resident import state
from ..memory import follow_previous_kernel
from ..numerics import NEG_INF
from ..specialisation import specialised_on
from .layout import Budget, census
from .score import log2_sum

RANKS, RANKS_PER_OCTAVE = tl.constexpr(state.RANKS), tl.constexpr(state.RANKS_PER_OCTAVE)
# Neighbouring ranks are counted a cache line apart, since atomics on one line take turns.
LINE = tl.constexpr(32)


@triton.jit
def rank_pages(
    scores: tl.tensor, totals: tl.tensor, stream: tl.tensor, page: tl.tensor, live: tl.tensor, room: tl.tensor,
    count: tl.tensor, parts: tl.tensor, V: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """By the share of a query row's attention that each would get, on average over the rows."""
    share, tiles = tl.zeros((V.chunk,), tl.float32), tl.cdiv(count, V.rows)
    part, row = tl.arange(0, V.parts)[:, None], tl.arange(0, V.rows)
    for tile in tl.range(tiles, num_stages=1):
        item = stream * tiles + tile
        found = tl.load(scores + (item * room + page[:, None]) * V.rows + row, live[:, None], 0)
        total = log2_sum(tl.load(totals + (item * parts + part) * V.rows + row, part < parts, NEG_INF), 1.0)
        share += tl.sum(tl.where(tile * V.rows + row < count, tl.exp2(found - total), 0), 1)
    rank = tl.log2(share / count) * RANKS_PER_OCTAVE + RANKS
    return tl.where(rank > 0, tl.minimum(rank, RANKS - 1), 0).to(tl.int32)  # NaN too becomes 0.


@triton.jit
def cutoff(counts: tl.tensor, dropped: tl.tensor) -> tl.tuple:
    """The lowest rank that stays, and how many of its pages go. Leaves the counts at zero, for the next launch."""
    counts += tl.arange(0, RANKS // LINE)[:, None] * LINE + tl.arange(0, LINE)
    by_rank = tl.load(counts, cache_modifier=".cg").T.reshape(RANKS)
    gone = tl.cumsum(by_rank) <= dropped
    rank, below = tl.split(tl.sum(tl.join(gone.to(tl.int32), tl.where(gone, by_rank, 0)), 0))
    tl.store(counts, 0)
    return rank, dropped - below


@triton.jit
def list_pages(
    table: tl.tensor, ranks: tl.tensor, first: tl.tensor, older: tl.tensor, lowest: tl.tensor, ties: tl.tensor,
    V: tl.constexpr,
) -> None:  # fmt: skip
    """Those above the `lowest` rank, and all but the first `ties` of that rank. `first` is the number of page 0."""
    for start in tl.range(0, older, V.scan, num_stages=1):
        page = start + tl.arange(0, V.scan)
        rank = tl.load(ranks + page, page < tl.cdiv(older, 8) * 8, cache_modifier=".cg").to(tl.int32)
        above, level = (page < older) & (rank > lowest), (page < older) & (rank == lowest)
        both = above.to(tl.int32) + (level.to(tl.int32) << 16)  # One scan counts the two.
        seen, all_seen = tl.cumsum(both), tl.sum(both)
        place = (seen & 0xFFFF) + tl.maximum((seen >> 16) - ties, 0) - 1
        tl.store(table + place, first + page, above | (level & ((seen >> 16) > ties)))
        table += (all_seen & 0xFFFF) + tl.maximum((all_seen >> 16) - ties, 0)
        ties = tl.maximum(ties - (all_seen >> 16), 0)


@triton.jit
def list_run(table: tl.tensor, first: tl.tensor, count: tl.tensor, V: tl.constexpr) -> None:
    for start in tl.range(0, count, V.chunk, num_stages=1):
        at = start + tl.arange(0, V.chunk)
        tl.store(table + at, first + at, at < count)


@specialised_on("scores", "totals", "ranks", "counts")
def hydra_resident_choose(
    lengths: tl.tensor, scores: tl.tensor, totals: tl.tensor, ranks: tl.tensor, counts: tl.tensor,
    arrivals: tl.tensor, table: tl.tensor, ends: tl.tensor, count: tl.int32, parts: tl.int32,
    kv_heads: tl.int32, max_tokens: tl.int32, budget: tl.int32, sinks: tl.int32, recent: tl.int32, blocks: tl.int32,
    pages: tl.int32, width: tl.int32, V: tl.constexpr,
) -> None:  # fmt: skip
    follow_previous_kernel(V)
    room = blocks * (V.block // V.page_size)
    chunks = tl.cdiv(room, V.chunk)
    stream, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    length, older, dropped = census(lengths, stream // kv_heads, Budget(budget, sinks, recent, max_tokens), V)
    first, sink_pages = stream * pages, tl.cdiv(sinks, V.page_size)
    end = (-sinks & (V.page_size - 1)) + length - dropped * V.page_size
    stream = stream.to(tl.int64)
    table += stream * width
    if chunk == 0:
        tl.store(ends + stream, end)
        listed = tl.cdiv(end, V.page_size)
        head, tail = tl.where(dropped > 0, sink_pages, listed), sink_pages + older - dropped
        list_run(table, first, head, V)
        list_run(table + tail, first + sink_pages + older, tl.where(dropped > 0, listed - tail, 0), V)

    if dropped > 0 and chunk * V.chunk < older:
        page = chunk * V.chunk + tl.arange(0, V.chunk)
        rank = rank_pages(scores, totals, stream, page, page < older, room, count, parts, V)
        ranks, counts = ranks + stream * chunks * V.chunk, counts + stream * RANKS
        tl.store(ranks + page, rank.to(tl.int16))
        tl.atomic_add(counts + rank % (RANKS // LINE) * LINE + rank // (RANKS // LINE), 1, page < older, sem="relaxed")
        tl.debug_barrier()
        if tl.atomic_add(arrivals + stream, 1, sem="acq_rel", scope="gpu") == tl.cdiv(older, V.chunk) - 1:
            tl.store(arrivals + stream, 0)
            lowest, ties = cutoff(counts, dropped)
            list_pages(table + sink_pages, ranks, first + sink_pages, older, lowest, ties, V)

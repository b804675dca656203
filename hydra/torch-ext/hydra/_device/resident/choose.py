"""From pages' scores to the table of the paged attention, with no sorting.

One kernel ranks the pages, and counts them by rank. The next reads the lowest rank that fits off those counts, and
lists the pages in order. Of equal ranks, the later pages win.

Both ask for their other inputs together with the lengths, and only then look at whether they need them.
"""

import triton
import triton.language as tl

from ..._common.device.numerics import NEG_INF
from ..._common.device.ptx import follow_previous_kernel, log2
from .layout import RANKS, RANKS_PER_OCTAVE, Budget, census
from .score import log2_sum


@triton.jit
def tally(counts: tl.tensor, rank: tl.tensor, live: tl.tensor, V: tl.constexpr) -> None:
    """Atomics on one address take turns, so the program first counts the ranks around its mean by itself."""
    low = tl.minimum(tl.maximum(tl.sum(rank) // V.chunk - V.scan // 2, 0), RANKS - V.scan)
    near = live & (rank >= low) & (rank < low + V.scan)
    pages = tl.histogram(tl.where(near, rank - low, 0), V.scan, near)
    tl.atomic_add(counts + rank, 1, live & ~near, sem="relaxed")
    tl.atomic_add(counts + low + tl.arange(0, V.scan), pages, pages > 0, sem="relaxed")


@triton.jit
def hydra_resident_rank(
    lengths: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    room: tl.tensor,
    kv_heads: tl.tensor,
    budget: Budget,
    V: tl.constexpr,
) -> None:
    """By the share of a query row's attention that each page would get, on average over the `count` rows."""
    chunks, tiles = room // V.chunk, tl.cdiv(count, V.rows)
    stream, first = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * V.chunk
    follow_previous_kernel(V)
    _, older, dropped = census(lengths, stream // kv_heads, budget, V)
    page, share = first + tl.arange(0, V.chunk), tl.zeros((V.chunk,), tl.float32)
    part, row = tl.arange(0, V.parts)[:, None], tl.arange(0, V.rows)
    for tile in tl.range(tiles, num_stages=1):
        item = stream * tiles + tile
        found = tl.load(scores + (item * room + page[:, None]) * V.rows + row)
        total = log2_sum(tl.load(totals + (item * parts + part) * V.rows + row, part < parts, NEG_INF), 1.0)
        share += tl.sum(tl.where(row < count - tile * V.rows, tl.exp2(found - total), 0), 1)
    if dropped > 0 and first < older:
        level = log2(tl.where(page < older, share, 1.0) / count) * RANKS_PER_OCTAVE + RANKS
        rank = tl.where(level > 0, tl.minimum(level, RANKS - 1), 0).to(tl.int32)  # NaN too becomes 0.
        tl.store(ranks + stream * room + page, rank)
        tally(counts + stream * RANKS, rank, page < older, V)


@triton.jit
def cutoff(counts: tl.tensor, dropped: tl.tensor) -> tl.tuple:
    """The lowest rank that stays, and how many of its pages go."""
    by_rank = tl.load(counts + tl.arange(0, RANKS))
    both = tl.sum(tl.where(tl.cumsum(by_rank) <= dropped, by_rank.to(tl.int64) + (1 << 32), 0))
    return (both >> 32).to(tl.int32), dropped - both.to(tl.int32)


@triton.jit
def standing(rank: tl.tensor, lowest: tl.tensor) -> tl.tensor:
    """1 above the lowest rank, and 2^16 on it, so that one sum counts both kinds."""
    return tl.where(rank == lowest, 1 << 16, (rank > lowest).to(tl.int32))


@triton.jit
def hydra_resident_list(
    lengths: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    ends: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    room: tl.tensor,
    kv_heads: tl.tensor,
    budget: Budget,
    V: tl.constexpr,
) -> None:
    """A program lists a chunk of the older pages, having counted those before it. A stream's last lists the others."""
    chunks = room // V.chunk
    stream, chunk = tl.program_id(0) // (chunks + 1), tl.program_id(0) % (chunks + 1)
    follow_previous_kernel(V)
    length, older, dropped = census(lengths, stream // kv_heads, budget, V)
    ranks += stream.to(tl.int64) * chunks * V.chunk
    page, earlier = chunk * V.chunk + tl.arange(0, V.chunk), tl.arange(0, V.scan)
    rank = tl.load(ranks + page, chunk < chunks, 0)
    others = tl.load(ranks + earlier, earlier < chunk * V.chunk, -1)
    lowest, ties = cutoff(counts + stream.to(tl.int64) * RANKS, dropped)
    first, sink_pages = stream * pages, tl.cdiv(budget.sinks, V.page_size)
    table += stream.to(tl.int64) * width
    if chunk == chunks:
        end = (-budget.sinks & (V.page_size - 1)) + length - dropped * V.page_size
        tl.store(ends + stream, end)
        listed, tail = tl.cdiv(end, V.page_size), sink_pages + tl.where(dropped > 0, older - dropped, 0)
        for start in tl.range(0, listed, 256, num_stages=1):
            at = start + tl.arange(0, 256)
            pinned = at < sink_pages
            tl.store(table + at, first + tl.where(pinned, at, at + dropped), (pinned | (at >= tail)) & (at < listed))
    elif dropped > 0 and chunk * V.chunk < older:
        above, level = 0, 0
        for start in tl.range(V.scan, chunk * V.chunk + V.scan, V.scan, num_stages=1):
            following = tl.load(ranks + start + earlier, start + earlier < chunk * V.chunk, -1)
            both = tl.sum(standing(others, lowest))
            above, level, others = above + (both & 0xFFFF), level + (both >> 16), following
        running = tl.cumsum(tl.where(page < older, standing(rank, lowest), 0))
        spared = level + (running >> 16) - ties
        place = sink_pages + above + (running & 0xFFFF) + tl.maximum(spared, 0) - 1
        stays = (page < older) & ((rank > lowest) | ((rank == lowest) & (spared > 0)))
        tl.store(table + place, first + sink_pages + page, stays)

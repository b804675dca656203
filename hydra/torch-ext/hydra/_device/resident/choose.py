"""From pages' scores to the block table of the paged attention, with no sorting.

One kernel gives each page a rank, and makes a histogram of the ranks. The next reads off the histogram the lowest rank
that fits the budget, and lists the pages in order. Of equal ranks, the later pages win.

Both load their other inputs together with the lengths, and only then look at whether they need them.
"""

import triton
import triton.language as tl

from ..._common.device.numerics import NEG_INF
from ..._common.device.ptx import follow_previous_kernel, log2
from .layout import RANKS, RANKS_PER_OCTAVE, Budget, count_pages
from .score import log2_sum


@triton.jit
def add_to_histogram(histogram: tl.tensor, rank: tl.tensor, live: tl.tensor, V: tl.constexpr) -> None:
    """Count the `live` ranks.

    Atomics on one address take turns, so the program first counts the `V.scan` ranks around its mean by itself.
    """
    tl.static_assert(V.scan <= RANKS, "a program's own histogram must fit in the shared one")
    mean = tl.sum(rank) // V.chunk
    low = tl.minimum(tl.maximum(mean - V.scan // 2, 0), RANKS - V.scan)
    near = live & (rank >= low) & (rank < low + V.scan)
    pages = tl.histogram(tl.where(near, rank - low, 0), V.scan, near)
    tl.atomic_add(histogram + rank, 1, live & ~near, sem="relaxed")
    tl.atomic_add(histogram + low + tl.arange(0, V.scan), pages, pages > 0, sem="relaxed")


@triton.jit
def hydra_resident_rank(
    lengths: tl.tensor,
    scores: tl.tensor,
    partial_lse: tl.tensor,
    ranks: tl.tensor,
    histogram: tl.tensor,
    query_rows: tl.tensor,
    parts: tl.tensor,
    padded_pages: tl.tensor,
    kv_heads: tl.tensor,
    budget: Budget,
    V: tl.constexpr,
) -> None:
    """Rank a chunk of pages by the share of the attention that each would get, on average over the query rows."""
    chunks = padded_pages // V.chunk
    tiles = tl.cdiv(query_rows, V.rows)
    kv_row = (tl.program_id(0) // chunks).to(tl.int64)
    first_page = tl.program_id(0) % chunks * V.chunk
    follow_previous_kernel(V)
    _, older, dropped = count_pages(lengths, kv_row // kv_heads, budget, V)
    page = first_page + tl.arange(0, V.chunk)
    share = tl.zeros((V.chunk,), tl.float32)
    part = tl.arange(0, V.parts)[:, None]
    row = tl.arange(0, V.rows)
    for tile in tl.range(tiles, num_stages=1):
        item = kv_row * tiles + tile
        page_lse = tl.load(scores + (item * padded_pages + page[:, None]) * V.rows + row)
        part_lse = tl.load(partial_lse + (item * parts + part) * V.rows + row, part < parts, NEG_INF)
        row_lse = log2_sum(part_lse, 1.0)
        live_row = row < query_rows - tile * V.rows
        share += tl.sum(tl.where(live_row, tl.exp2(page_lse - row_lse), 0), 1)
    if dropped > 0 and first_page < older:
        mean_share = tl.where(page < older, share, 1.0) / query_rows
        unrounded = log2(mean_share) * RANKS_PER_OCTAVE + RANKS
        rank = tl.where(unrounded > 0, tl.minimum(unrounded, RANKS - 1), 0).to(tl.int32)  # NaN too becomes 0.
        tl.store(ranks + kv_row * padded_pages + page, rank)
        add_to_histogram(histogram + kv_row * RANKS, rank, page < older, V)


@triton.jit
def find_cutoff(histogram: tl.tensor, dropped: tl.tensor) -> tl.tuple:
    """Return the lowest rank that stays, and how many pages of that rank are dropped."""
    pages = tl.load(histogram + tl.arange(0, RANKS))
    wholly_dropped = tl.cumsum(pages) <= dropped
    # One sum counts these ranks in its high 32 bits, and their pages in its low 32 bits.
    sums = tl.sum(tl.where(wholly_dropped, pages.to(tl.int64) + (1 << 32), 0))
    return (sums >> 32).to(tl.int32), dropped - sums.to(tl.int32)


@triton.jit
def above_or_tied(rank: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    """Return 1 for a rank above the cutoff and 2^16 for one on it, so that one sum counts both kinds."""
    return tl.where(rank == cutoff, 1 << 16, (rank > cutoff).to(tl.int32))


@triton.jit
def hydra_resident_list(
    lengths: tl.tensor,
    ranks: tl.tensor,
    histogram: tl.tensor,
    block_table: tl.tensor,
    kv_lengths: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    padded_pages: tl.tensor,
    kv_heads: tl.tensor,
    budget: Budget,
    V: tl.constexpr,
) -> None:
    """Write the block table.

    A program lists the chosen pages of one chunk of the older ones, after counting those of all earlier chunks. Each
    KV row has one program more, which lists the pages that are always read.
    """
    tl.static_assert(V.scan < 2**15, "a sum of `above_or_tied` over one scan must fit in int32")
    tl.static_assert(V.chunk < 2**15, "a sum of `above_or_tied` over one chunk must fit in int32")
    chunks = padded_pages // V.chunk
    kv_row = tl.program_id(0) // (chunks + 1)
    chunk = tl.program_id(0) % (chunks + 1)
    follow_previous_kernel(V)
    length, older, dropped = count_pages(lengths, kv_row // kv_heads, budget, V)
    ranks += kv_row.to(tl.int64) * chunks * V.chunk
    page = chunk * V.chunk + tl.arange(0, V.chunk)
    earlier = tl.arange(0, V.scan)
    rank = tl.load(ranks + page, chunk < chunks, 0)
    earlier_ranks = tl.load(ranks + earlier, earlier < chunk * V.chunk, -1)
    cutoff, dropped_ties = find_cutoff(histogram + kv_row.to(tl.int64) * RANKS, dropped)
    first_page = kv_row * pages
    sink_pages = tl.cdiv(budget.sink_tokens, V.page_size)
    block_table += kv_row.to(tl.int64) * table_width
    if chunk == chunks:
        leftpad = -budget.sink_tokens & (V.page_size - 1)
        end = leftpad + length - dropped * V.page_size
        tl.store(kv_lengths + kv_row, end)
        entries = tl.cdiv(end, V.page_size)
        # While no page is dropped, the other programs write nothing, and this one lists the older pages too.
        first_after_chosen = sink_pages + tl.where(dropped > 0, older - dropped, 0)
        for start in tl.range(0, entries, 256, num_stages=1):
            at = start + tl.arange(0, 256)
            is_sink = at < sink_pages
            tl.store(
                block_table + at,
                first_page + tl.where(is_sink, at, at + dropped),
                mask=(is_sink | (at >= first_after_chosen)) & (at < entries),
            )
    elif dropped > 0 and chunk * V.chunk < older:
        earlier_above = 0
        earlier_tied = 0
        # Each turn loads the ranks for the next one before it counts its own.
        for start in tl.range(V.scan, chunk * V.chunk + V.scan, V.scan, num_stages=1):
            next_ranks = tl.load(ranks + start + earlier, start + earlier < chunk * V.chunk, -1)
            sums = tl.sum(above_or_tied(earlier_ranks, cutoff))
            earlier_above += sums & 0xFFFF
            earlier_tied += sums >> 16
            earlier_ranks = next_ranks
        running = tl.cumsum(tl.where(page < older, above_or_tied(rank, cutoff), 0))
        # The first `dropped_ties` pages on the cutoff are dropped. Where this is positive, it counts the later ones.
        kept_ties = earlier_tied + (running >> 16) - dropped_ties
        entry = sink_pages + earlier_above + (running & 0xFFFF) + tl.maximum(kept_ties, 0) - 1
        stays = (page < older) & ((rank > cutoff) | ((rank == cutoff) & (kept_ties > 0)))
        tl.store(block_table + entry, first_page + sink_pages + page, stays)

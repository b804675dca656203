"""For the CPU backend: where sequences lie, and their queries in blocks. All tensors here are heads first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._call.arguments import Extras, Options

SCORES_PER_BLOCK = 2**22
# Keeps the keys that a block reads close to those that each of its queries sees.
MAX_QUERIES_PER_BLOCK = 256


class Span(NamedTuple):
    """Sequences that lie alike: one, or neighbouring rows of a dense batch."""

    rows: slice  # of the batch
    outer: slice  # of q's first dim
    queries: range
    cache_batch_idx: slice  # of k's first dim, or of the table's
    first_key: int
    length: int
    origin: int  # the first query's position among the keys


class Block(NamedTuple):
    span: Span
    queries: tuple[slice, slice, slice]  # an index into q
    keys: tuple[Tensor | slice, slice, Tensor]  # and into k, of those that any of the queries sees
    hidden: Tensor  # [queries, keys]


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _check_order(name: str, starts: list[int]) -> None:
    """A batch ends where its starts fall. If they rose again, two sequences could have the same token."""
    highest = 0
    for index, (start, stop) in enumerate(zip(starts, starts[1:])):
        start = max(start, 0)
        highest = max(highest, start)
        if start < highest and start < stop:
            raise ValueError(f"{name} must not rise after it has fallen, but entry {index + 1} does")


def capacity(k: Tensor, extras: Extras) -> int:
    return k.shape[2] * (1 if extras.block_table is None else extras.block_table.shape[1])


def spans(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Iterator[Span]:
    (batch, heads, tokens, _), keys = q.shape, capacity(k, extras)
    if not extras.indirect and not options.batch_invariant:
        step = max(SCORES_PER_BLOCK // max(heads * keys * min(tokens, MAX_QUERIES_PER_BLOCK), 1), 1)
        for rows in (slice(row, row + step) for row in range(0, batch, step)):
            yield Span(rows, rows, range(tokens), rows, 0, keys, keys - tokens)
        return

    indices = extras.kv_lengths, extras.cache_batch_idx, extras.cache_leftpad, extras.cu_seqlens_q, extras.cu_seqlens_k
    kv_lengths, cache_batch_idx, cache_leftpad, cu_seqlens_q, cu_seqlens_k = (
        [] if x is None else x.tolist() for x in indices
    )
    _check_order("cu_seqlens_q", cu_seqlens_q)
    _check_order("cu_seqlens_k", cu_seqlens_k)
    for row in range(len(cu_seqlens_q) - 1 if cu_seqlens_q else batch):
        outer, queries, cache_row, first, end = row, range(tokens), row, 0, keys
        if cu_seqlens_q:
            outer, queries = 0, queries[max(cu_seqlens_q[row], 0) : max(cu_seqlens_q[row + 1], 0)]
            if extras.block_table is None:
                cache_row, first = 0, _clamp(cu_seqlens_k[row], 0, keys)
                end = _clamp(cu_seqlens_k[row + 1], first, keys)
            else:
                end = min(max(cu_seqlens_k[row + 1], 0) - max(cu_seqlens_k[row], 0), keys)
        if kv_lengths:
            end = _clamp(kv_lengths[row], 0, keys) + (0 if extras.new_k is None else extras.new_k.shape[1])
        if cache_leftpad:
            first = _clamp(cache_leftpad[row], 0, keys)
        length = max(min(end, keys) - first, 0)
        if cache_batch_idx:
            cache_row = cache_batch_idx[row]
            if not 0 <= cache_row < len(k if extras.block_table is None else extras.block_table):
                cache_row = length = 0
        rows, outers, held = (slice(at, at + 1) for at in (row, outer, cache_row))
        yield Span(rows, outers, queries, held, first, length, end - first - len(queries))


def place(
    k: Tensor, block_table: Tensor | None, cache_batch_idx: slice, tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For one row of the cache: which of `tokens` exist, and their indices along k's first and third dims."""
    if block_table is None:
        return torch.ones_like(tokens, dtype=torch.bool), torch.full_like(tokens, cache_batch_idx.start), tokens
    pages = block_table[cache_batch_idx].flatten()[tokens // k.shape[2]].long()
    present = (pages >= 0) & (pages < len(k))
    return present, pages[present], tokens[present] % k.shape[2]


def blocks(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Iterator[Block]:
    """Small enough for memory to stay linear in the input. Keys that none of a block's queries sees are left out."""
    for span in spans(q, k, extras, options) if q.shape[1] else ():
        step = _clamp(SCORES_PER_BLOCK // max(q.shape[1] * span.length, 1), 1, MAX_QUERIES_PER_BLOCK)
        for offset in range(0, len(span.queries), step):
            queries, first = span.queries[offset : offset + step], span.origin + offset
            stop = _clamp(max(first + len(queries) + options.window_right, options.sink_tokens_ahead), 0, span.length)
            start = _clamp(first - options.window_left, 0, stop)
            keys = torch.cat([_range(0, min(options.sink_tokens, start)), _range(start, stop)])
            num_pages, tokens = span.cache_batch_idx, span.first_key + keys
            if extras.block_table is not None:
                present, num_pages, tokens = place(k, extras.block_table, span.cache_batch_idx, tokens)  # type: ignore[assignment]
                keys = keys[present]
            distance = _range(first, first + len(queries))[:, None] - keys
            hidden = (distance > options.window_left) & (keys >= options.sink_tokens)
            hidden |= (distance < -options.window_right) & (keys >= options.sink_tokens_ahead)
            every = slice(None)
            yield Block(
                span, (span.outer, every, slice(queries.start, queries.stop)), (num_pages, every, tokens), hidden
            )


def gather(x: Tensor, block: Block) -> Tensor:
    """The block's keys or values, in fp32."""
    num_pages, _, tokens = block.keys
    if isinstance(num_pages, slice):
        return x[num_pages].index_select(2, tokens).float()
    return x[block.keys].transpose(0, 1)[None].contiguous().float()


def _range(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop, device="cpu")

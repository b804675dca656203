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
    """Sequences that can be attended together: a single one, or neighbouring rows of a dense batch."""

    batch_rows: slice
    q_rows: slice  # This indexes q's first dim, which has one row for a packed batch.
    queries: range
    cache_rows: slice  # This indexes the first dim of k, or of the block table.
    first_key: int
    length: int
    first_position: int  # This is the first query's position among the keys.


class Block(NamedTuple):
    """Some queries of a span, and the keys that any of them sees."""

    span: Span
    queries: tuple[slice, slice, slice]  # This indexes q.
    key_outer: Tensor | slice  # This indexes k's first dim: it is each key's page, or the span's rows.
    key_tokens: Tensor  # This indexes k's token dim.
    positions: Tensor  # Each query's position among the keys of its sequence.
    keys: Tensor  # Each key's.
    hidden: Tensor  # `[queries, keys]`


class Places(NamedTuple):
    """Where some tokens of one row lie in the cache. The indices leave out the tokens that have no page."""

    present: Tensor
    outer: Tensor  # This indexes k's first dim, of rows or of pages.
    tokens: Tensor


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _check_order(name: str, starts: list[int]) -> None:
    """Refuse starts that rise after a fall, which ends a batch. Two sequences could then have the same token."""
    highest = 0
    for index, (start, stop) in enumerate(zip(starts, starts[1:])):
        start = max(start, 0)
        highest = max(highest, start)
        if start < highest and start < stop:
            raise ValueError(f"{name} must not rise after it has fallen, but entry {index + 1} does")


def _check_range(name: str, starts: list[int], tokens: int | None) -> None:
    """Refuse a start past `tokens` or, if that is None, past int32. Refuse a sequence that begins below 0 too."""
    if tokens is not None and max(starts, default=0) > tokens:
        raise ValueError(f"{name} reaches {max(starts)}, but its tensor has only {tokens} tokens")
    if max(starts, default=0) > torch.iinfo(torch.int32).max:
        raise ValueError(f"{name} reaches {max(starts)}, but offsets must be below 2**31")
    for row, (start, stop) in enumerate(zip(starts, starts[1:])):
        if start < min(stop, 0):
            raise ValueError(f"{name} must not begin a sequence below 0, but entry {row} is {start}")


def capacity(k: Tensor, extras: Extras) -> int:
    """Return the most tokens that a row of the cache can hold."""
    return k.shape[2] * (1 if extras.block_table is None else extras.block_table.shape[1])


def spans(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Iterator[Span]:
    batch, heads, tokens, _ = q.shape
    if extras.indirect or options.batch_invariant:
        yield from _single_sequences(q, k, extras, options)
        return
    keys = capacity(k, extras)
    scores_per_row = heads * keys * min(tokens, MAX_QUERIES_PER_BLOCK)
    step = max(SCORES_PER_BLOCK // max(scores_per_row, 1), 1)
    for row in range(0, batch, step):
        rows = slice(row, row + step)
        yield Span(
            batch_rows=rows,
            q_rows=rows,
            queries=range(tokens),
            cache_rows=rows,
            first_key=0,
            length=keys,
            first_position=keys - tokens,
        )


def _single_sequences(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Iterator[Span]:
    """Yield a span for each sequence. Indices that are out of range are clamped, or leave the sequence without keys.

    A length that is too long is refused instead, except by `hydra`, which is heads first and promises to clamp it.
    """
    batch, _, tokens, _ = q.shape
    keys = capacity(k, extras)
    appended = 0 if extras.new_k is None else extras.new_k.shape[1]
    cache_batch = len(k if extras.block_table is None else extras.block_table)
    kv_lengths = _as_list(extras.kv_lengths)
    cache_batch_idx = _as_list(extras.cache_batch_idx)
    cache_leftpad = _as_list(extras.cache_leftpad)
    cu_seqlens_q = _as_list(extras.cu_seqlens_q)
    cu_seqlens_k = _as_list(extras.cu_seqlens_k)
    _check_order("cu_seqlens_q", cu_seqlens_q)
    _check_order("cu_seqlens_k", cu_seqlens_k)
    _check_range("cu_seqlens_q", cu_seqlens_q, tokens)
    _check_range("cu_seqlens_k", cu_seqlens_k, keys if extras.offsets_bound_keys else None)
    for row in range(len(cu_seqlens_q) - 1 if cu_seqlens_q else batch):
        q_row = row
        cache_row = row
        queries = range(tokens)
        first = 0
        end = keys
        claimed = 0
        room = keys
        if cu_seqlens_q:
            q_row = 0
            queries = queries[max(cu_seqlens_q[row], 0) : max(cu_seqlens_q[row + 1], 0)]
        if cu_seqlens_k:
            if extras.block_table is None:
                cache_row = 0
                first = _clamp(cu_seqlens_k[row], 0, keys)
                end = _clamp(cu_seqlens_k[row + 1], first, keys)
            else:
                claimed = max(cu_seqlens_k[row + 1], 0) - max(cu_seqlens_k[row], 0)
                end = min(claimed, keys)
        if kv_lengths:
            claimed = kv_lengths[row]
        if kv_lengths and cu_seqlens_k and extras.block_table is None:
            room = end - first
            end = first + _clamp(claimed, 0, room)
        elif kv_lengths:
            end = _clamp(claimed, 0, keys) + appended
        if cache_leftpad:
            first = _clamp(cache_leftpad[row], 0, keys)
        length = max(min(end, keys) - first, 0)
        if cache_batch_idx:
            cache_row = cache_batch_idx[row]
            if not 0 <= cache_row < cache_batch:
                cache_row = 0
                length = 0
                claimed = 0
        if options.tokens_first and claimed > room and queries:
            name = "cache_seqlens or seqused_k" if kv_lengths else "cu_seqlens_k"
            raise ValueError(f"{name} gives row {row} {claimed} keys, but it has room for only {room}")
        yield Span(
            batch_rows=slice(row, row + 1),
            q_rows=slice(q_row, q_row + 1),
            queries=queries,
            cache_rows=slice(cache_row, cache_row + 1),
            first_key=first,
            length=length,
            first_position=end - first - len(queries),
        )


def locate(k: Tensor, block_table: Tensor | None, cache_row: int, tokens: Tensor) -> Places:
    if block_table is None:
        return Places(torch.ones_like(tokens, dtype=torch.bool), torch.full_like(tokens, cache_row), tokens)
    page_size = k.shape[2]
    pages = block_table[cache_row : cache_row + 1].flatten()[tokens // page_size].long()
    present = (pages >= 0) & (pages < len(k))
    return Places(present, pages[present], tokens[present] % page_size)


def blocks(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Iterator[Block]:
    """Yield blocks that cover all queries, and are small enough for memory to stay linear in the input."""
    heads = q.shape[1]
    if not heads:
        return
    for span in spans(q, k, extras, options):
        step = _clamp(SCORES_PER_BLOCK // max(heads * span.length, 1), 1, MAX_QUERIES_PER_BLOCK)
        for offset in range(0, len(span.queries), step):
            queries = span.queries[offset : offset + step]
            positions = range(span.first_position + offset, span.first_position + offset + len(queries))
            keys = visible_keys(positions, span.length, options)
            key_outer: Tensor | slice = span.cache_rows
            key_tokens = span.first_key + keys
            if extras.block_table is not None:
                present, key_outer, key_tokens = locate(k, extras.block_table, span.cache_rows.start, key_tokens)
                keys = keys[present]
            query_positions = _range(positions.start, positions.stop)
            distance = query_positions[:, None] - keys
            hidden = (distance > options.window_left) & (keys >= options.sink_tokens)
            hidden |= (distance < -options.window_right) & (keys >= options.sink_tokens_ahead)
            if chunk := options.attention_chunk:
                hidden |= query_positions[:, None] // chunk != keys // chunk
            yield Block(
                span=span,
                queries=(span.q_rows, slice(None), slice(queries.start, queries.stop)),
                key_outer=key_outer,
                key_tokens=key_tokens,
                positions=query_positions,
                keys=keys,
                hidden=hidden,
            )


def visible_keys(positions: range, length: int, options: Options) -> Tensor:
    """Return the keys of a sequence that a query at any of these positions may see."""
    stop = _clamp(max(positions.stop + options.window_right, options.sink_tokens_ahead), 0, length)
    start = _clamp(positions.start - options.window_left, 0, stop)
    if chunk := options.attention_chunk:
        stop = _clamp((positions[-1] // chunk + 1) * chunk, start, stop)
        start = _clamp(positions.start // chunk * chunk, start, stop)
    return torch.cat([_range(0, min(options.sink_tokens, start)), _range(start, stop)])


def gather(x: Tensor, block: Block) -> Tensor:
    """Return the block's keys or values, in fp32."""
    if isinstance(block.key_outer, slice):
        return x[block.key_outer].index_select(2, block.key_tokens).float()
    return x[block.key_outer, :, block.key_tokens].transpose(0, 1)[None].contiguous().float()


def _as_list(x: Tensor | None) -> list[int]:
    return [] if x is None else x.tolist()


def _range(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop, device="cpu")

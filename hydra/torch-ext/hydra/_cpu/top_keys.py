"""`top_keys` on the CPU. Neighbouring queries are scored together, over the keys that any of them may choose."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .._call.checks import FP8
from .._call.top_keys import Indexer, has_scales_in_pages, positions_of

# A span of several queries has at most this many scores, and this many products exist at a time.
SPAN_SCORES = 2**20
PRODUCTS = 2**22
SPAN_QUERIES = 128
# A span may always have this many scores that no query wants, since a further span would cost more.
SPARE_SCORES = 2**10
ABSENT = -(2**63)


def prepare_top_keys(indexer: Indexer, count: int) -> Callable[[Indexer, int], Tensor]:
    return partial(_top_keys, count)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _top_keys(count: int, indexer: Indexer, max_keys: int) -> Tensor:
    q = indexer.q
    lists = q.new_full((*q.shape[:-2], count), -1, dtype=torch.int32)
    if not lists.numel() or not len(indexer.k):
        return lists
    starts, ends = _ranges(indexer, max_keys)
    tensors = q, indexer.weights, starts, ends, lists
    if indexer.block_table is None:
        _choose_in_sequence(indexer, None, *tensors)
        return lists
    for row, table in enumerate(indexer.block_table):
        _choose_in_sequence(indexer, table, *(x[row] if q.ndim == 4 else x[row, None] for x in tensors))
    return lists


def _ranges(indexer: Indexer, max_keys: int) -> tuple[Tensor, Tensor]:
    positions = positions_of(indexer)
    zeros = indexer.q.new_zeros(indexer.q.shape[:-2], dtype=torch.int64)
    ends = zeros + positions if indexer.ends is None else indexer.ends.long().clamp(0, positions)
    starts = zeros if indexer.starts is None else indexer.starts.long().clamp(0, positions)
    return starts.maximum(ends - max_keys), ends


def _choose_in_sequence(
    indexer: Indexer, table: Tensor | None, q: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, lists: Tensor
) -> None:
    for queries, first, stop in _spans(starts.tolist(), ends.tolist()):
        position = torch.arange(first, stop, device=q.device)
        slots = _slots(indexer.k, table, position)
        scores = _scores(indexer, q[queries].float(), weights[queries].float(), slots.clamp(min=0))
        allowed = (position >= starts[queries, None]) & (position < ends[queries, None]) & (slots >= 0)
        # With the position in its low bits, no two keys are equal.
        order = (_ranks(scores).long() << 32 | position).masked_fill(~allowed, ABSENT)
        best, columns = order.topk(min(lists.shape[1], len(position)), sorted=False)
        columns = columns.masked_fill(best == ABSENT, len(position)).sort().values
        lists[queries, : columns.shape[1]] = torch.nn.functional.pad(slots, (0, 1), value=-1)[columns].int()


def _spans(starts: list[int], ends: list[int]) -> Iterator[tuple[list[int], int, int]]:
    """Yield queries whose ranges mostly overlap, with the first key and the end of all those ranges."""
    queries: list[int] = []
    first = stop = wanted = 0
    for query, (start, end) in enumerate(zip(starts, ends)):
        if start >= end:
            continue
        scores = (len(queries) + 1) * (max(stop, end) - min(first, start))
        room = min(SPAN_SCORES, 2 * (wanted + end - start) + SPARE_SCORES)
        if queries and (scores > room or len(queries) == SPAN_QUERIES):
            yield queries, first, stop
            queries = []
        if not queries:
            first, stop, wanted = start, end, 0
        queries.append(query)
        first = min(first, start)
        stop = max(stop, end)
        wanted += end - start
    if queries:
        yield queries, first, stop


def _slots(k: Tensor, table: Tensor | None, position: Tensor) -> Tensor:
    """Return what the result calls the key at each position, or -1 if its page is missing."""
    if table is None:
        return position
    pages, page_size = k.shape[:2]
    page = table[position // page_size].long()
    return torch.where((page >= 0) & (page < pages), page * page_size + position % page_size, -1)


def _scores(indexer: Indexer, q: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
    k, scales = _keys_and_scales(indexer)
    parts = []
    for part in slots.split(max(PRODUCTS // max(weights.numel(), q.shape[-1]), 1)):
        at = (part,) if indexer.block_table is None else (part // k.shape[1], part % k.shape[1])
        products = q @ k[at].float().T
        scores = products.relu_().mul_(weights[..., None]).sum(1)
        parts.append(scores if scales is None else scores * scales[at])
    return torch.cat(parts, 1)


def _keys_and_scales(indexer: Indexer) -> tuple[Tensor, Tensor | None]:
    """Return views `[S, D]` and `[S]`, or `[pages, P, D]` and `[pages, P]`."""
    k = indexer.k
    if not has_scales_in_pages(k):
        return k[:, :, 0] if k.ndim == 4 else k, indexer.k_scales
    pages, page_size = k.shape[:2]
    dim = indexer.q.shape[-1]
    page_bytes = k.as_strided((pages, page_size * k.shape[-1]), (k.stride(0), 1))
    codes = page_bytes[:, : page_size * dim].view(FP8).unflatten(1, (page_size, dim))
    return codes, page_bytes[:, page_size * dim :].view(torch.float32)


def _ranks(scores: Tensor) -> Tensor:
    """Return integers in the order of the scores, with both zeros equal and NaN highest."""
    bits = scores.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    return torch.where(bits < 0, -magnitude, magnitude).masked_fill(scores.isnan(), 0x7FFFFFFF)

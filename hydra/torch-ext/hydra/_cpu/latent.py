"""Attention on a latent cache on the CPU, in fp32, for a few queries at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._call.arguments import Extras, Options, heads_first
from .._call.latent import LatentOptions, LatentResults, LatentTensors, as_pages, format_of, lse_shape, output_shape
from .._call.latent_formats import Format
from .._call.writing import copy_into
from .latent_rows import read_rows
from .layout import SCORES_PER_BLOCK, locate, spans

_TOKENS_FIRST = Options(softmax_scale=1.0, tokens_first=True, batch_invariant=True)  # This gives single sequences.


class Block(NamedTuple):
    """Some tokens, and the rows that they may see."""

    tokens: slice
    keys: Tensor  # fp32 `[keys, dim]`, or `[tokens, keys, dim]` if each token has its own.
    hidden: Tensor  # `[tokens, keys]`


def prepare_latent(tensors: LatentTensors, options: LatentOptions) -> Callable[..., LatentResults]:
    return partial(_forward, options, format_of(tensors, options))


def _forward(options: LatentOptions, row: Format, tensors: LatentTensors, out: Tensor | None) -> LatentResults:
    parts = [x.flatten(0, -3) for x in (tensors.q, tensors.q_rope) if x is not None]
    rows = parts[0].shape[:2]
    result = parts[0].new_zeros(output_shape(tensors, options))  # Autograd would forbid changing a view in place.
    by_token = result.view(*rows, row.value_dim)
    no_keys = torch.inf if options.keys_only_lse else -torch.inf
    lse = result.new_full(rows, no_keys, dtype=torch.float32)
    peaks = torch.full_like(lse, -torch.inf)
    blocks = _sequence_blocks(tensors, row, options) if tensors.indices is None else _listed_blocks(tensors, row)
    with torch.autocast("cpu", enabled=False):
        for block in blocks:
            q = torch.cat([x[block.tokens] for x in parts], -1).float()
            at = block.tokens
            by_token[at], lse[at], peaks[at] = _attend(q, block, tensors.sink_logits, options)
    return (
        result if out is None else copy_into(out, result),
        _arranged(lse, tensors) if options.return_lse else None,
        _arranged(peaks, tensors) if options.return_max_logits else None,
    )


def _attend(q: Tensor, block: Block, sink_logits: Tensor | None, options: LatentOptions) -> tuple[Tensor, ...]:
    """Return the block's output, its lse and its largest logits."""
    scores = (q @ block.keys.mT).masked_fill_(block.hidden[:, None], -torch.inf)
    peak = scores.amax(-1) if scores.shape[-1] else scores.new_full(scores.shape[:-1], -torch.inf)
    empty = peak == -torch.inf
    weights = scores.sub_(peak.masked_fill(empty, 0)[..., None]).mul_(options.softmax_scale).exp_()
    total = weights.sum(-1)
    peak = peak * options.softmax_scale
    lse = peak + total.log()
    factor = 1 / total
    if sink_logits is not None:
        sink = sink_logits.float()
        factor = 1 / (total + (sink - peak).exp())
        if not options.keys_only_lse:
            lse = torch.logaddexp(lse, sink)
    if options.keys_only_lse:
        lse = lse.masked_fill(empty, torch.inf)
    out = weights @ block.keys[..., : options.value_dim] * factor.masked_fill(empty, 0)[..., None]
    return out, lse, peak


def _arranged(x: Tensor, tensors: LatentTensors) -> Tensor:
    """Return `[tokens, heads]` in the lse's order of dims."""
    if tensors.q.ndim == 3 and tensors.indices is not None:
        return x
    return x.new_empty(lse_shape(tensors)).copy_(x.view(tensors.q.shape[:-1]).mT)


def _sequence_blocks(tensors: LatentTensors, row: Format, options: LatentOptions) -> Iterator[Block]:
    extras = Extras(
        kv_lengths=tensors.kv_lengths,
        block_table=tensors.block_table,
        cache_batch_idx=tensors.cache_batch_idx,
        cache_leftpad=tensors.cache_leftpad,
        cu_seqlens_q=tensors.cu_seqlens_q,
        cu_seqlens_k=tensors.cu_seqlens_k,
    )
    q = heads_first(tensors.q, _TOKENS_FIRST)
    cache = heads_first(tensors.cache, _TOKENS_FIRST)
    _, heads, tokens, _ = q.shape
    for span in spans(q, cache, extras, _TOKENS_FIRST):
        if not span.queries:
            continue
        positions = torch.arange(span.length, device=q.device)
        places = locate(cache, tensors.block_table, span.cache_rows.start, span.first_key + positions)
        positions = positions[places.present]
        keys = _read(tensors.cache, tensors.cache_rope, places.outer, places.tokens, row)
        first_token = span.q_rows.start * tokens + span.queries.start
        step = max(SCORES_PER_BLOCK // max(heads * len(keys), 1), 1)
        for start in range(0, len(span.queries), step):
            stop = min(start + step, len(span.queries))
            last_keys = torch.arange(start, stop, device=q.device)
            last_keys += span.first_position if options.causal else span.length
            seen = int((positions <= last_keys[-1]).sum())
            hidden = positions[:seen] > last_keys[:, None]
            yield Block(slice(first_token + start, first_token + stop), keys[:seen], hidden)


def _listed_blocks(tensors: LatentTensors, row: Format) -> Iterator[Block]:
    tokens = math.prod(tensors.q.shape[:-2])
    if not tokens:
        return
    sources = []
    for cache, rope, indices, lengths in (
        (tensors.cache, tensors.cache_rope, tensors.indices, tensors.list_lengths),
        (tensors.extra_cache, None, tensors.extra_indices, tensors.extra_list_lengths),
    ):
        if cache is not None and indices is not None:
            lengths = None if lengths is None else lengths.long().repeat_interleave(tokens // len(lengths))
            sources.append((cache, rope, indices.flatten(0, -2), lengths))
    listed = sum(indices.shape[1] for *_, indices, _ in sources)
    step = max(SCORES_PER_BLOCK // max(listed * max(tensors.q.shape[-2], row.latent + row.rope), 1), 1)
    for start in range(0, tokens, step):
        at = slice(start, start + step)
        gathered = [
            _gather(cache, rope, indices[at].long(), None if lengths is None else lengths[at], row)
            for cache, rope, indices, lengths in sources
        ]
        keys, hidden = (torch.cat(x, 1) for x in zip(*gathered))
        yield Block(at, keys, hidden)


def _gather(
    cache: Tensor, rope: Tensor | None, indices: Tensor, lengths: Tensor | None, row: Format
) -> tuple[Tensor, Tensor]:
    """Return the listed rows, with zeros for the entries that are skipped, and which those are."""
    pages, page_size, _ = as_pages(cache).shape
    present = (indices >= 0) & (indices < pages * page_size)
    if lengths is not None:
        present &= torch.arange(indices.shape[1], device=indices.device) < lengths[:, None]
    keys = cache.new_zeros((*indices.shape, row.latent + row.rope), dtype=torch.float32)
    slots = indices[present]
    if len(slots):
        keys[present] = _read(cache, rope, slots // page_size, slots % page_size, row)
    return keys, ~present


def _read(cache: Tensor, rope: Tensor | None, page: Tensor, token: Tensor, row: Format) -> Tensor:
    keys = read_rows(as_pages(cache), page, token, row)
    return keys if rope is None else torch.cat([keys, as_pages(rope)[page, token]], -1)

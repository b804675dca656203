"""The CPU backend: PyTorch in fp32, a block of queries at a time, so that memory stays linear in the input."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ._checks import Options

SCORES_PER_BLOCK = 2**22
# Keeps the keys that a block reads close to those that each of its queries sees.
MAX_QUERIES_PER_BLOCK = 256


def prepare(q: Tensor, k: Tensor, options: Options) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return partial(_attend, options)


def _attend(
    options: Options, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, sinks: Tensor | None, keys: int
) -> tuple[Tensor, Tensor | None]:
    batch, heads, queries, _ = q.shape
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)
    sinks = lse.new_full((heads,), -torch.inf) if sinks is None else sinks.float()
    scores_per_query = max(heads * keys, 1)
    query_step = max(min(SCORES_PER_BLOCK // scores_per_query, MAX_QUERIES_PER_BLOCK, queries), 1)
    if lengths is None:
        batch_step = max(SCORES_PER_BLOCK // (scores_per_query * query_step), 1)
        batches = [(slice(row, row + batch_step), keys) for row in range(0, batch, batch_step)]
    else:
        batches = [(slice(row, row + 1), min(max(length, 0), keys)) for row, length in enumerate(lengths.tolist())]

    with torch.autocast("cpu", enabled=False):
        for rows, length in batches if heads else []:
            for start in range(0, queries, query_step):
                block = rows, slice(None), slice(start, start + query_step)
                out[block], lse[block] = _attend_block(
                    q[block], k[rows, :, :length], v[rows, :, :length], sinks, length - queries + start, options
                )
    return out, lse if options.return_lse else None


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, first: int, options: Options
) -> tuple[Tensor, Tensor]:
    """Attention for queries at positions `first` onwards. Keys that none of them sees are not read."""
    batch, heads, queries, head_dim = q.shape
    _, kv_heads, length, _ = k.shape
    start, stop = 0, length
    if options.window:
        start, stop = max(first - options.window + 1, 0), max(first + queries - 1 + options.window, options.pinned)
    if options.causal:
        stop = first + queries
    stop = min(max(stop, 0), length)
    keys = torch.cat([torch.arange(min(options.pinned, start), device="cpu"), torch.arange(start, stop, device="cpu")])
    if len(keys) == 0:
        return torch.zeros_like(q), sinks[:, None].expand(batch, heads, queries)

    distance = torch.arange(first, first + queries, device="cpu")[:, None] - keys
    scores = q.float().reshape(batch, kv_heads, -1, head_dim) @ k.index_select(2, keys).float().mT
    scores = scores.view(batch, heads, queries, -1).mul_(options.scale)
    if options.softcap:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    if options.causal:
        scores.masked_fill_(distance < 0, -torch.inf)
    if options.window:
        scores.masked_fill_((distance.abs() >= options.window) & (keys >= options.pinned), -torch.inf)

    top = torch.maximum(scores.amax(-1), sinks[:, None]).nan_to_num(neginf=0.0)
    weights = scores.sub_(top[..., None]).exp_()
    total = weights.sum(-1) + (sinks[:, None] - top).exp()
    out = weights.view(batch, kv_heads, -1, len(keys)) @ v.index_select(2, keys).float()
    return out.view(q.shape) / total.masked_fill(total == 0, 1)[..., None], top + total.log()


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(lses)
    top = stacked.amax(0).nan_to_num(neginf=0.0)
    weights = (stacked - top).exp()
    total = weights.sum(0)
    out = outputs[0].new_zeros(outputs[0].shape, dtype=torch.float32)
    for output, lse, weight in zip(outputs, lses, weights):
        out += torch.where(lse[..., None] == -torch.inf, 0.0, output.float() * (weight / total)[..., None])
    return out.to(outputs[0].dtype), (top + total.log()).contiguous()

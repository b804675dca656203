"""The CPU backend: PyTorch in fp32, a block of queries at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._arguments import Extras, Options, Outcome, heads_first, lse_shape
from ._checks import FP8
from ._cpu_append import append
from ._cpu_layout import Block, blocks, gather
from ._scales import scale_of
from ._states import merge as merge


def prepare(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return partial(_attend, options)


@torch.autocast("cpu", enabled=False)
def _attend(options: Options, q: Tensor, k: Tensor, v: Tensor, extras: Extras, _: int) -> tuple[Tensor, Tensor | None]:
    results = q.new_zeros(q.shape), q.new_full(lse_shape(q, options), -torch.inf, dtype=torch.float32)
    if extras.new_k is not None:
        q = append(q, k, v, extras, options)
    q, k, v, out = (heads_first(x, options) for x in (q, k, v, results[0]))
    lse = results[1].view(q.shape[:3])
    sinks = (lse.new_full(q.shape[1:2], -torch.inf) if extras.sinks is None else extras.sinks.float())[:, None]
    for block in blocks(q, k, extras, options):
        if not block.hidden.shape[1]:
            lse[block.queries] = sinks
            continue
        keys, values = gather(k, block), gather(v, block)
        if k.dtype == FP8:
            keys = keys * scale_of(extras.k_scales, options.k_scale, block.span.rows)[..., None, None]
            values = values * scale_of(extras.v_scales, options.v_scale, block.span.rows)[..., None, None]
        scores = _scores(q[block.queries], keys, options).masked_fill_(block.hidden, -torch.inf)
        top = torch.maximum(scores.amax(-1), sinks).nan_to_num(neginf=0.0)
        weights = scores.sub_(top[..., None]).exp_()
        total = weights.sum(-1) + (sinks - top).exp()
        sums = (_grouped(weights, keys) @ values).view(*total.shape, -1)
        out[block.queries] = (sums / total.masked_fill(total == 0, 1)[..., None]).to(out.dtype)
        lse[block.queries] = top + total.log()
    return results[0], results[1] if options.return_lse else None


def prepare_gradients(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Any:
    return lambda q, k, v, extras, outcome: _gradients(q, k, v, extras, options, outcome)


@torch.autocast("cpu", enabled=False)
def _gradients(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome
) -> tuple[Tensor, ...]:
    results = [x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v)]
    q, k, v, dq, dk, dv, out, d_out = (heads_first(x, options) for x in (q, k, v, *results, outcome.out, outcome.d_out))
    lse, delta = outcome.lse.view(q.shape[:3]), (out.float() * d_out.float()).sum(-1)
    if outcome.d_lse is not None:
        delta -= outcome.d_lse.view(q.shape[:3])
    for block in blocks(q, k, extras, options):
        if not block.hidden.shape[1]:
            continue
        keys, values, queries = gather(k, block), gather(v, block), q[block.queries].float()
        scores, d_rows = _scores(queries, keys, options), _grouped(d_out[block.queries].float(), keys)
        weights = (scores - lse[block.queries][..., None]).exp_().masked_fill_(block.hidden, 0)
        d_scores = (d_rows @ values.mT).view(scores.shape).sub_(delta[block.queries][..., None]).mul_(weights)
        if options.softcap:
            d_scores *= 1 - (scores / options.softcap).square()
        d_scores = _grouped(d_scores.masked_fill_(block.hidden, 0).mul_(options.scale), keys)
        dq[block.queries] = (d_scores @ keys).view(queries.shape)
        _add(dk, block, d_scores.mT @ _grouped(queries, keys))
        _add(dv, block, _grouped(weights, keys).mT @ d_rows)
    return *(x.to(q.dtype) for x in results), delta.contiguous().view(outcome.lse.shape)


def _add(sums: Tensor, block: Block, terms: Tensor) -> None:
    sums[block.span.cache_rows].index_add_(2, block.keys[2], terms)


def _grouped(x: Tensor, keys: Tensor) -> Tensor:
    """With the query heads of a KV head as more rows."""
    return x.reshape(*keys.shape[:2], -1, x.shape[-1])


def _scores(queries: Tensor, keys: Tensor, options: Options) -> Tensor:
    scores = (_grouped(queries.float().contiguous(), keys) @ keys.mT).view(*queries.shape[:3], -1).mul_(options.scale)
    return scores.div_(options.softcap).tanh_().mul_(options.softcap) if options.softcap else scores

"""The CPU backend: PyTorch in fp32, a block of queries at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._call.arguments import Extras, Gradients, Options, Outcome, Results, heads_first, lse_shape, output_shape
from .._call.checks import FP8, output_dtype
from .._call.scales import scale_of
from .._call.writing import copy_into
from . import eight_bit
from .append import append
from .layout import Block, blocks, gather
from .scores import add_to_bias, bias_and_hide, capped, dropout_of, exponentiate, grouped


def prepare_forward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Callable[..., Results]:
    return partial(_attend, options)


def sizes_to_compile(*_: object) -> list[tuple[int, int]]:
    """Return no sizes, since this backend compiles nothing."""
    return []


@torch.autocast("cpu", enabled=False)
def _attend(options: Options, q: Tensor, k: Tensor, v: Tensor, extras: Extras, *_: object) -> Results:
    # The results have the caller's order of dims, and are written through views that are heads first.
    out_result = q.new_zeros(output_shape(q, v), dtype=output_dtype(q))
    lse_result = q.new_full(lse_shape(q, options), -torch.inf, dtype=torch.float32)
    if extras.new_k is not None:
        q = append(q, k, v, extras, options)
    q, k, v, out = (heads_first(x, options) for x in (q, k, v, out_result))
    lse = lse_result.view(q.shape[:3])
    sink_logits = _sink_logits(q, extras)
    attend = eight_bit.attend if options.eight_bit else _attend_in_fp32
    attend(q, k, v, extras, options, sink_logits, out, lse)
    if extras.lost is not None:
        out.masked_fill_(extras.lost[:, None, :, None], torch.nan)
        lse.masked_fill_(extras.lost[:, None], torch.nan)
    # This backend's backward pass computes each softmax again, so its stats are never read.
    stats = lse_result.new_zeros(*lse_result.shape, 2) if options.train else None
    if extras.out is not None:  # It is written last, since a bad index may raise on the way.
        out_result = copy_into(extras.out, out_result)
    return out_result, lse_result if options.return_lse else None, stats


def _attend_in_fp32(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, sink_logits: Tensor, out: Tensor, lse: Tensor
) -> None:
    """Write the output and the lse. All tensors are heads first."""
    for block in blocks(q, k, extras, options):
        if not block.hidden.shape[1]:
            lse[block.queries] = sink_logits
            continue
        keys = gather(k, block)
        values = gather(v, block)
        if k.dtype == FP8:
            keys = keys * scale_of(extras.k_scales, options.k_scale, block.span.batch_rows)[..., None, None]
            values = values * scale_of(extras.v_scales, options.v_scale, block.span.batch_rows)[..., None, None]
        scores = bias_and_hide(capped(q[block.queries], keys, options), block, extras)
        dropout = dropout_of(scores, block, extras, options)
        weights, row_max, row_sum = exponentiate(scores, sink_logits)
        sums = (grouped(dropout(weights), keys) @ values).view(*row_sum.shape, -1)
        out[block.queries] = (sums / row_sum.masked_fill(row_sum == 0, 1)[..., None]).to(out.dtype)
        lse[block.queries] = row_max + row_sum.log()


def _sink_logits(q: Tensor, extras: Extras) -> Tensor:
    """Return the sink logits as `[heads, 1]`, or -inf without any, for a q that is heads first."""
    if extras.sink_logits is None:
        return q.new_full((q.shape[1], 1), -torch.inf, dtype=torch.float32)
    return extras.sink_logits.float()[:, None]


def prepare_backward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Any:
    return lambda q, k, v, extras, outcome: _gradients(q, k, v, extras, options, outcome)


@torch.autocast("cpu", enabled=False)
def _gradients(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, outcome: Outcome) -> Gradients:
    results = [x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v)]
    q, k, v = (heads_first(x, options) for x in (q, k, v))
    grad_q, grad_k, grad_v = (heads_first(x, options) for x in results)
    out = heads_first(outcome.out, options)
    grad_out = heads_first(outcome.grad_out, options)
    sink_logits = _sink_logits(q, extras)
    mask = extras.attn_mask if options.differentiate_mask else None
    grad_mask = None if mask is None else mask.new_zeros(mask.shape, dtype=torch.float32)
    delta = (out.float() * grad_out.float()).sum(-1)
    if outcome.grad_lse is not None:
        delta -= outcome.grad_lse.view(q.shape[:3])
    for block in blocks(q, k, extras, options):
        if not block.hidden.shape[1]:
            continue
        keys = gather(k, block)
        values = gather(v, block)
        queries = q[block.queries].float()
        scores = capped(queries, keys, options)
        grad_rows = grouped(grad_out[block.queries].float(), keys)
        weights, _, row_sum = exponentiate(bias_and_hide(scores.clone(), block, extras), sink_logits)
        weights = weights.div_(row_sum[..., None]).masked_fill_(block.hidden | (row_sum == 0)[..., None], 0)
        dropout = dropout_of(scores, block, extras, options)
        grad_weights = dropout((grad_rows @ values.mT).view(scores.shape))
        grad_scores = grad_weights.sub_(delta[block.queries][..., None]).mul_(weights)
        if grad_mask is not None:
            add_to_bias(grad_mask, block, grad_scores.masked_fill_(block.hidden, 0))
        if options.softcap:
            grad_scores *= 1 - (scores / options.softcap).square()
        grad_scores = grouped(grad_scores.masked_fill_(block.hidden, 0).mul_(options.softmax_scale), keys)
        grad_q[block.queries] = (grad_scores @ keys).view(queries.shape)
        _add_to_keys(grad_k, block, grad_scores.mT @ grouped(queries, keys))
        _add_to_keys(grad_v, block, grouped(dropout(weights), keys).mT @ grad_rows)
    grad_q, grad_k, grad_v = (x.to(q.dtype) for x in results)
    return Gradients(
        q=grad_q,
        k=grad_k,
        v=grad_v,
        delta=delta.contiguous().view(outcome.stats.shape[:-1]),
        attn_mask=None if mask is None or grad_mask is None else grad_mask.to(mask.dtype),
    )


def _add_to_keys(sums: Tensor, block: Block, terms: Tensor) -> None:
    sums[block.span.cache_rows].index_add_(2, block.key_tokens, terms)

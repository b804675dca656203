"""For the CPU backend: a block's scores, with their cap, biases, mask and dropout. All tensors are heads first."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._call.arguments import Extras, Options, four_dims
from .dropout import keeps
from .layout import Block


def grouped(x: Tensor, keys: Tensor) -> Tensor:
    """Return `x` as `[batch, kv_heads, rows, dim]`, where the rows are the tokens of all query heads of a KV head."""
    return x.reshape(*keys.shape[:2], -1, x.shape[-1])


def capped(queries: Tensor, keys: Tensor, options: Options) -> Tensor:
    """Return the scaled products, after any soft cap."""
    products = grouped(queries.float().contiguous(), keys) @ keys.mT
    scores = products.view(*queries.shape[:3], -1).mul_(options.softmax_scale)
    return scores.div_(options.softcap).tanh_().mul_(options.softcap) if options.softcap else scores


def bias_and_hide(scores: Tensor, block: Block, extras: Extras) -> Tensor:
    """Add the biases in place, and put -inf for the pairs that are hidden."""
    if extras.alibi_slopes is not None:
        slopes = extras.alibi_slopes[block.span.batch_rows] if extras.alibi_slopes.ndim == 2 else extras.alibi_slopes
        scores -= slopes.float()[..., None, None] * (block.positions[:, None] - block.keys).abs()
    if extras.attn_mask is not None:
        entries = _rows_of(four_dims(extras.attn_mask), block)
        if entries.shape[3] != 1:
            entries = entries.index_select(3, block.span.first_key + block.keys)
        if entries.dtype == torch.bool:
            scores.masked_fill_(~entries, -torch.inf)
        else:
            scores += entries
    return scores.masked_fill_(block.hidden, -torch.inf)


def exponentiate(scores: Tensor, sink_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn the scores into unnormalised weights in place. Return them, each row's maximum, and its sum of weights."""
    row_max = torch.maximum(scores.amax(-1), sink_logits).nan_to_num(neginf=0.0)
    weights = scores.sub_(row_max[..., None]).exp_()
    return weights, row_max, weights.sum(-1) + (sink_logits - row_max).exp()


def add_to_bias(sums: Tensor, block: Block, grad_logits: Tensor) -> None:
    """Add a block's gradients to those of the bias, summed over the dims in which that is broadcast."""
    rows = _rows_of(four_dims(sums), block)
    if rows.shape[3] == 1:
        rows += grad_logits.sum_to_size(rows.shape)
    else:
        terms = grad_logits.sum_to_size(*rows.shape[:3], len(block.keys))
        rows.index_add_(3, block.span.first_key + block.keys, terms)


def dropout_of(scores: Tensor, block: Block, extras: Extras, options: Options) -> Callable[[Tensor], Tensor]:
    """Return the function that applies the block's dropout, if any, to a tensor shaped like its scores."""
    if extras.dropout_seed is None:
        return lambda x: x
    rows, heads, *_ = scores.shape
    kept = keeps(
        extras.dropout_seed,
        options.dropout_p,
        batch=block.span.batch_rows.start + torch.arange(rows, device="cpu")[:, None, None, None],
        head=torch.arange(heads, device="cpu")[:, None, None],
        query=block.positions[:, None],
        key=block.keys,
    )
    return lambda x: x.masked_fill(~kept, 0).div_(1 - options.dropout_p)


def _rows_of(mask: Tensor, block: Block) -> Tensor:
    """Return the view of a mask that belongs to the block's queries. A dim of size 1 stays so."""
    return mask[tuple(slice(None) if size == 1 else part for size, part in zip(mask.shape, block.queries))]

"""The indexer of DeepSeek's sparse attention, on `top_keys`. It keeps transformers' cache, and stores no scores.

A sparse model's mask is a row of running counts of its real tokens. The indexer's keys lie without the padding, so a
key's place among them is the count before its token. A count that jumps marks the start of a packed sequence.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._api.top_keys import top_keys
from .._call.checks import FLOAT_DTYPES
from .._call.top_keys import MAX_DIM, MAX_RANGE


class Style(NamedTuple):
    """How the indexers of transformers' families differ."""

    rotation: str  # This names the function of the family's module that rotates queries and keys.
    rotates_last: bool = False  # Otherwise it rotates the first dims.
    casts_for_norm: bool = False  # Then the keys' norm may have another dtype than the model.


def can_choose(indexer: Any, hidden_states: Tensor, attention_mask: Any) -> bool:
    """Return whether `choose` can stand for this call of an indexer."""
    if not isinstance(attention_mask, Tensor) or attention_mask.shape[-1] > MAX_RANGE or 0 in hidden_states.shape:
        return False
    rows = 1 if attention_mask.ndim == 1 else len(attention_mask)
    return (
        rows == len(hidden_states)
        and hidden_states.dtype in FLOAT_DTYPES
        and hidden_states.device.type in ("cuda", "cpu")
        and indexer.head_dim <= MAX_DIM
        and indexer.softmax_scale > 0
    )


@torch.no_grad()
def choose(
    indexer: Any,
    family: Any,
    style: Style,
    *,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **given: Any,
) -> Tensor:
    """Return the keys that an indexer chooses, as int32 `[B, queries, index_topk]` with -1 in the spare places.

    Args:
        family: The module of transformers that defines the indexer.
    """
    q = indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, indexer.head_dim))
    k = indexer.wk(hidden_states)
    if style.casts_for_norm:
        k = indexer.k_norm(k.to(indexer.k_norm.weight.dtype)).to(hidden_states.dtype)
    else:
        k = indexer.k_norm(k)
    rotate = getattr(family, style.rotation)
    q, k = rotated(
        rotate, q, k[:, :, None], position_embeddings, dims=indexer.qk_rope_head_dim, last=style.rotates_last
    )
    k = family.prepare_indexer_keys(k[:, :, 0], attention_mask, **given)
    if cache is not None:
        k = cache.update_compressed_states(k, indexer.layer_idx, attention_mask, q.shape[1])
    # The indexer's scales are the same positive number for all scores, so they change no choice.
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype))
    counts = torch.atleast_2d(attention_mask).int().contiguous()
    return chosen_tokens(q, k, weights, counts, count=indexer.index_topk)


def rotated(
    rotate: Callable[..., Any], q: Tensor, k: Tensor, angles: tuple[Tensor, Tensor], dims: int, last: bool
) -> tuple[Tensor, Tensor]:
    """Return `[B, T, heads, dim]` queries and keys with their first or last dims rotated."""
    cut = q.shape[3] - dims if last else dims
    q_parts = [q[..., :cut], q[..., cut:]]
    k_parts = [k[..., :cut], k[..., cut:]]
    part = 1 if last else 0
    q_parts[part], k_parts[part] = rotate(q_parts[part], k_parts[part], *angles, unsqueeze_dim=2)
    return torch.cat(q_parts, 3), torch.cat(k_parts, 3)


def chosen_tokens(q: Tensor, k: Tensor, weights: Tensor, counts: Tensor, count: int) -> Tensor:
    """Choose among the keys `[B, keys, dim]`, and return the places of their tokens in the layer's cache."""
    batch, queries = q.shape[:2]
    keys = k.shape[1]
    ends = counts[:, -queries:]
    steps = ends - counts[:, -queries - 1 : -1]
    starts = torch.where(steps > 1, ends - 1, 0).cummax(1).values
    ends = (ends * (steps != 0)).clamp(max=keys)  # Padding chooses nothing.
    # The batch rows' keys become one run.
    firsts = torch.arange(batch, dtype=torch.int32, device=k.device)[:, None] * keys
    dtype = torch.promote_types(q.dtype, k.dtype)
    chosen = top_keys(
        q.flatten(0, 1).to(dtype),
        k.flatten(0, 1).to(dtype),
        weights.flatten(0, 1),
        count,
        starts=(starts + firsts).flatten(),
        ends=(ends + firsts).flatten(),
        max_keys=keys,
    )
    places = (chosen.view(batch, -1) - firsts).clamp(min=-1)
    # A row of counts begins with a negative number for each free slot, and then 0. So a place of -1 stays -1.
    tokens = torch.searchsorted(counts, places, right=True, out_int32=True) + (counts[:, :1] - 1)
    return tokens.view(batch, queries, count)

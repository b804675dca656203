"""`attention`'s two ways to describe sequences that are packed end to end, reduced to their offsets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .checks import check_dense


def offsets(
    query: Tensor, key: Tensor, lengths: tuple[Any, Any], cumulative: tuple[Any, Any], maxima: tuple[Any, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """Return the offsets of the queries' and the keys' sequences, or None for both if nothing is packed.

    Each pair holds the argument for the queries and the one for the keys.
    """
    q_lengths, k_lengths = lengths
    q_offsets, k_offsets = cumulative
    q_longest, k_longest = maxima
    by_lengths = q_lengths is not None or k_lengths is not None
    if not (by_lengths or q_offsets is not None or k_offsets is not None or q_longest or k_longest):
        return None, None
    for name, x in (("query", query), ("key", key)):
        check_dense(name, x)
        if x.ndim != 4 or x.shape[0] != 1:
            raise ValueError(f"packed sequences need {name} of shape [1, tokens, heads, head_dim], got {list(x.shape)}")
    if by_lengths:
        _check_pair("seqlens", q_lengths, k_lengths, least=1, query=query)
        return _accumulate(q_lengths), _accumulate(k_lengths)
    _check_pair("cumulative_seqlen", q_offsets, k_offsets, least=2, query=query)
    for name, longest, x in (("max_seqlen_Q", q_longest, query), ("max_seqlen_KV", k_longest, key)):
        if not isinstance(longest, (int, torch.SymInt)) or not 0 <= longest <= x.shape[1]:
            raise ValueError(f"{name} must be an int from 0 to the {x.shape[1]} tokens there are, got {longest!r}")
    return q_offsets.contiguous(), k_offsets.contiguous()


def _accumulate(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.clamp(min=0).cumsum(0), (1, 0))


def _check_pair(stem: str, for_q: Any, for_k: Any, least: int, query: Tensor) -> None:
    for name, x in ((f"{stem}_Q", for_q), (f"{stem}_KV", for_k)):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor for packed sequences, got {type(x).__name__}")
        check_dense(name, x)
        if x.dtype is not torch.int32 or x.device != query.device:
            raise ValueError(f"{name} must be int32 on query's device {query.device}, got {x.dtype} on {x.device}")
        if x.ndim != 1 or x.shape[0] < least:
            raise ValueError(f"{name} must be a vector of at least {least} entries, got shape {list(x.shape)}")
    if for_q.shape != for_k.shape:
        raise ValueError(f"{stem}_Q and {stem}_KV must be equally long, got {len(for_q)} and {len(for_k)}")

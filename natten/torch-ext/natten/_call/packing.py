"""`attention`'s two ways to describe sequences that are packed end to end, reduced to their offsets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .checks import check_dense


def offsets(
    query: Tensor, key: Tensor, lengths: tuple[Any, Any], cumulative: tuple[Any, Any], maxima: tuple[Any, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """Each pair holds the argument for the queries and the one for the keys."""
    by_lengths = lengths[0] is not None or lengths[1] is not None
    if not (by_lengths or cumulative[0] is not None or cumulative[1] is not None or maxima[0] or maxima[1]):
        return None, None
    for name, x in (("query", query), ("key", key)):
        check_dense(name, x)
        if x.ndim != 4 or x.shape[0] != 1:
            raise ValueError(f"packed sequences need {name} of shape [1, tokens, heads, head_dim], got {list(x.shape)}")
    if by_lengths:
        _check_pair("seqlens", lengths, 1, query)
        return _accumulate(lengths[0]), _accumulate(lengths[1])
    _check_pair("cumulative_seqlen", cumulative, 2, query)
    for name, longest, x in (("max_seqlen_Q", maxima[0], query), ("max_seqlen_KV", maxima[1], key)):
        if not isinstance(longest, (int, torch.SymInt)) or not 0 <= longest <= x.shape[1]:
            raise ValueError(f"{name} must be an int from 0 to the {x.shape[1]} tokens there are, got {longest!r}")
    return cumulative[0].contiguous(), cumulative[1].contiguous()


def _accumulate(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.clamp(min=0).cumsum(0), (1, 0))


def _check_pair(stem: str, pair: tuple[Any, Any], least: int, query: Tensor) -> None:
    for name, x in ((f"{stem}_Q", pair[0]), (f"{stem}_KV", pair[1])):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor for packed sequences, got {type(x).__name__}")
        check_dense(name, x)
        if x.dtype is not torch.int32 or x.device != query.device:
            raise ValueError(f"{name} must be int32 on query's device {query.device}, got {x.dtype} on {x.device}")
        if x.ndim != 1 or x.shape[0] < least:
            raise ValueError(f"{name} must be a vector of at least {least} entries, got shape {list(x.shape)}")
    if pair[0].shape != pair[1].shape:
        raise ValueError(f"{stem}_Q and {stem}_KV must be equally long, got {len(pair[0])} and {len(pair[1])}")

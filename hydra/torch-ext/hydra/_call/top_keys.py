"""The tensors of `top_keys`, and their checks. Those read metadata only, and Dynamo must be able to trace them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import MAX_TOKENS
from .checks import (
    BLOCK_TABLE_DTYPES,
    FLOAT_DTYPES,
    FP8,
    INDEX_DTYPES,
    check_dense,
    check_device,
    check_same_device,
    check_shape,
)
from .latent_formats import refuse_cut_pages

MAX_DIM = 128
# The scores of one query must fit in the scratch memory.
MAX_RANGE = 2**25
MAX_SLOTS = 2**31 - 1
SCALE_BYTES = 4


class Indexer(NamedTuple):
    """The tensors of a call."""

    q: Tensor
    k: Tensor
    weights: Tensor
    starts: Tensor | None
    ends: Tensor | None
    k_scales: Tensor | None
    block_table: Tensor | None


def named_tensors(indexer: Indexer) -> list[tuple[str, Any]]:
    """Return q, k, the weights and whatever else is given, each with its name."""
    return [(name, x) for name, x in zip(Indexer._fields, indexer) if x is not None or name in ("q", "k", "weights")]


def positions_of(indexer: Indexer) -> int:
    """Return how many keys the ranges may refer to: all of k, or those that a row of the table has room for."""
    k = indexer.k
    return k.shape[0] if indexer.block_table is None else indexer.block_table.shape[1] * k.shape[1]


def has_scales_in_pages(k: Tensor) -> bool:
    return k.dtype == torch.uint8


def check_indexer(indexer: Indexer) -> None:
    """Check all that does not depend on the first dim of k, which grows with a cache."""
    q = indexer.q
    named = named_tensors(indexer)
    for name, tensor in named:
        check_dense(name, tensor)
    check_device("q", q)
    check_same_device(named)
    _check_queries(q, paged=indexer.block_table is not None)
    check_shape("weights", indexer.weights, FLOAT_DTYPES, tuple(q.shape[:-1]), "one value for each head of q")
    for name, bound in (("starts", indexer.starts), ("ends", indexer.ends)):
        if bound is not None:
            check_shape(name, bound, INDEX_DTYPES, tuple(q.shape[:-2]), "one value for each query")
    if indexer.block_table is not None:
        _check_pages(q, indexer.k, indexer.block_table)
    elif indexer.k.ndim != 2:
        raise ValueError(f"k must have shape [keys, dim] without a block_table, got {list(indexer.k.shape)}")
    _check_keys(indexer)


def check_sizes(indexer: Indexer, max_keys: int, whole_pages: bool) -> None:
    """Check what `check_indexer` leaves out."""
    k = indexer.k
    if has_scales_in_pages(k) and not whole_pages:
        refuse_cut_pages("k", k)
    paged = indexer.block_table is not None
    if indexer.k_scales is not None:
        check_shape("k_scales", indexer.k_scales, (torch.float32,), tuple(k.shape[: 1 + paged]), "one for each key")
    if paged and k.shape[0] * k.shape[1] > MAX_SLOTS:
        raise ValueError(f"k must have at most {MAX_SLOTS} keys, since the result is int32, got shape {list(k.shape)}")
    positions = positions_of(indexer)
    name = "block_table" if paged else "k"
    if positions > MAX_TOKENS:
        raise ValueError(f"{name} must have room for at most {MAX_TOKENS} keys in a row, got {positions}")
    if positions > MAX_RANGE and max_keys > MAX_RANGE:
        raise ValueError(f"max_keys must be at most {MAX_RANGE} when {name} has room for more, as its {positions} are")


def _check_queries(q: Tensor, paged: bool) -> None:
    if q.dtype != FP8 and q.dtype not in FLOAT_DTYPES:
        raise TypeError(f"q must be bfloat16, float16, float32 or {FP8}, got {q.dtype}")
    if q.ndim != 3 and not (paged and q.ndim == 4):
        shapes = "[batch, queries, heads, dim] or [batch, heads, dim]" if paged else "[queries, heads, dim]"
        raise ValueError(f"q must have shape {shapes}, got {list(q.shape)}")
    if q.shape[-2] < 1 or not 0 < q.shape[-1] <= MAX_DIM:
        raise ValueError(f"q must have at least one head, and a dim from 1 to {MAX_DIM}, got shape {list(q.shape)}")
    if q.numel() > MAX_TOKENS * q.shape[-2] * q.shape[-1]:
        raise ValueError(f"q must have at most {MAX_TOKENS} queries, got shape {list(q.shape)}")


def _check_pages(q: Tensor, k: Tensor, block_table: Tensor) -> None:
    if not (k.ndim == 3 or (k.ndim == 4 and k.shape[2] == 1)) or k.shape[1] < 1:
        shapes = "[pages, page_size, dim] or [pages, page_size, 1, dim]"
        raise ValueError(f"k must have shape {shapes} with a block_table, got {list(k.shape)}")
    if block_table.ndim != 2:
        raise ValueError(f"block_table must have shape [batch, pages], got {list(block_table.shape)}")
    shape = q.shape[0], block_table.shape[1]
    check_shape("block_table", block_table, BLOCK_TABLE_DTYPES, shape, "a row for each sequence")


def _check_keys(indexer: Indexer) -> None:
    q = indexer.q
    k = indexer.k
    dim = q.shape[-1]
    if indexer.k_scales is not None and k.dtype != FP8:
        raise ValueError(f"k_scales is for keys in {FP8}, but these are {k.dtype}")
    if not has_scales_in_pages(k):
        if k.dtype != q.dtype and k.dtype != FP8:
            raise TypeError(f"k must have q's dtype {q.dtype}, or be {FP8} or pages of uint8, got {k.dtype}")
        if k.shape[-1] != dim:
            raise ValueError(f"k must have q's dim {dim}, got shape {list(k.shape)}")
        return
    if indexer.block_table is None:
        raise ValueError("block_table is missing: a k of uint8 holds pages of codes and scales")
    width = dim + SCALE_BYTES
    if k.shape[-1] != width or dim % SCALE_BYTES:
        raise ValueError(
            f"k of uint8 must have {SCALE_BYTES} bytes more for each key than q's dim {dim}, "
            f"and that must be a multiple of {SCALE_BYTES}, got shape {list(k.shape)}"
        )
    if k.stride(-1) != 1 or (k.shape[1] > 1 and k.stride(1) != width) or k.stride(0) % SCALE_BYTES:
        raise ValueError(
            f"k of uint8 must have contiguous pages, a multiple of {SCALE_BYTES} bytes apart, got strides {k.stride()}"
        )


def check_address(k: Tensor) -> None:
    """Check what no tracer can see."""
    if has_scales_in_pages(k) and (k.data_ptr() % SCALE_BYTES or k.storage_offset() % SCALE_BYTES):
        raise ValueError(f"k of uint8 must begin at a multiple of {SCALE_BYTES} bytes, since it holds fp32 scales")

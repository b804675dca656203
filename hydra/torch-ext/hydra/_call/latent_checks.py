"""Checks of the calls on a latent cache. They read metadata only, and Dynamo must be able to trace them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.torch_state import refuse_tangents
from .arguments import MAX_TOKENS, Extras
from .checks import (
    ANY_FLOAT,
    BLOCK_TABLE_DTYPES,
    FP8,
    INDEX_DTYPES,
    Names,
    check_batch,
    check_dense,
    check_leader,
    check_same_device,
    check_shape,
    name_of,
    refuse_gradients,
)
from .latent import LatentOptions, LatentTensors, is_quantised
from .latent_formats import FP8_FORMATS, MAX_ROPE_DIM, MAX_VALUE_DIM, Format, refuse_cut_pages

BYTE_DTYPES = (FP8, torch.uint8, torch.int8)
MAX_LISTED_ROWS = 2**31 - 1


def named_tensors(tensors: LatentTensors, names: Names) -> list[tuple[str, Any]]:
    """Return q, the cache and the other tensors that are given, each with its name in an error message."""
    pairs = zip(LatentTensors._fields, tensors)
    return [(name_of(field, names), x) for field, x in pairs if x is not None or field in ("q", "cache")]


def check_placement(named: Sequence[tuple[str, Any]]) -> None:
    """Check that all are tensors on the device of the first, whose dtype is one that attention computes in."""
    for name, tensor in named:
        check_dense(name, tensor)
    check_leader(*named[0])
    check_same_device(named)
    refuse_tangents(named)


def check_dims(name: str, x: Tensor, *dims: str) -> None:
    """Check the number of dims, and that those which are called "1" have that size."""
    if x.ndim != len(dims) or any(dim == "1" and size != 1 for dim, size in zip(dims, x.shape)):
        raise ValueError(f"{name} must have shape [{', '.join(dims)}], got {list(x.shape)}")


def check_sequences(tensors: LatentTensors, names: Names) -> None:
    """Check the dims of a call without lists, and what says which keys belong to which queries."""
    extras = Extras(
        block_table=tensors.block_table,
        cache_batch_idx=tensors.cache_batch_idx,
        cu_seqlens_q=tensors.cu_seqlens_q,
        cu_seqlens_k=tensors.cu_seqlens_k,
    )
    cache = tensors.cache
    cache_name = name_of("cache", names)
    batch = check_batch(tensors.q, cache, extras, tokens_first=True, names=names | {"k": cache_name})
    if cache.shape[-2] != 1:
        raise ValueError(f"{cache_name} must have one head, as a latent cache does, got shape {list(cache.shape)}")
    if max(cache.shape[0], cache.shape[-3]) > MAX_TOKENS:
        raise ValueError(f"{cache_name} must have at most {MAX_TOKENS} tokens and rows, got shape {list(cache.shape)}")
    for field, tensor in (
        ("kv_lengths", tensors.kv_lengths),
        ("cache_batch_idx", tensors.cache_batch_idx),
        ("cache_leftpad", tensors.cache_leftpad),
    ):
        if tensor is not None:
            check_shape(name_of(field, names), tensor, INDEX_DTYPES, (batch,), "one value per batch row")


def check_lists(tensors: LatentTensors, leading: Sequence[int], names: Names) -> None:
    """Check the lists, whose dims before the last must be `leading`, and their lengths."""
    assert tensors.indices is not None
    for prefix, cache, indices, lengths in (
        ("", tensors.cache, tensors.indices, tensors.list_lengths),
        ("extra_", tensors.extra_cache, tensors.extra_indices, tensors.extra_list_lengths),
    ):
        cache_name, name, lengths_name = (
            name_of(prefix + field, names) for field in ("cache", "indices", "list_lengths")
        )
        if cache is None or indices is None:
            if cache is not None or indices is not None or lengths is not None:
                raise ValueError(f"{cache_name if cache is None else name} is missing: an extra cache takes both")
            continue
        size = min(indices.shape[-1], MAX_TOKENS // 2) if indices.ndim else 1
        dtypes = (tensors.indices.dtype,) if prefix else BLOCK_TABLE_DTYPES
        check_shape(name, indices, dtypes, (*leading, size), "a list for each query")
        if lengths is not None:
            check_shape(lengths_name, lengths, INDEX_DTYPES, (leading[0],), f"one value per row of {name}")
        if math.prod(cache.shape[:-1]) > MAX_LISTED_ROWS:
            raise ValueError(f"{cache_name} must have fewer than 2**31 rows, got shape {list(cache.shape)}")


def check_rows(tensors: LatentTensors, value_dim: int, names: Names) -> None:
    """Check the widths and dtypes, and the sinks. The numbers of dims must have been checked."""
    q = tensors.q
    cache = tensors.cache
    q_name = name_of("q", names)
    cache_name = name_of("cache", names)
    value_name = name_of("value_dim", names)
    if is_quantised(cache):
        row = check_format(cache_name, cache)
        width = row.latent + row.rope
        if value_dim != row.value_dim:
            raise ValueError(f"{value_name} must be {row.value_dim} for a cache of {row.width} bytes, got {value_dim}")
    else:
        width = cache.shape[-1]
        if cache.dtype != q.dtype:
            raise TypeError(f"{cache_name} must have {q_name}'s dtype {q.dtype}, got {cache.dtype}")
    if q.shape[-1] != width:
        raise ValueError(f"{q_name} must have the head dim {width} of {cache_name}'s rows, got shape {list(q.shape)}")
    if not 0 < value_dim <= min(width, MAX_VALUE_DIM):
        raise ValueError(f"{value_name} must be from 1 to {min(max(width, 1), MAX_VALUE_DIM)}, got {value_dim}")
    if width - value_dim > MAX_ROPE_DIM:
        raise ValueError(f"{value_name} must leave at most {MAX_ROPE_DIM} of a row's {width} dims, got {value_dim}")
    if math.prod(q.shape[:-1]) > MAX_TOKENS:
        raise ValueError(f"{q_name} must have at most {MAX_TOKENS} rows (tokens x heads), got shape {list(q.shape)}")
    if tensors.q_rope is not None or tensors.cache_rope is not None:
        _check_rope(tensors, value_dim, names)
    if (extra := tensors.extra_cache) is not None:
        extra_name = name_of("extra_cache", names)
        check_shape(extra_name, extra, (cache.dtype,), (*extra.shape[:-1], cache.shape[-1]), f"like {cache_name}")
        if is_quantised(extra):
            check_format(extra_name, extra)
    if tensors.sink_logits is not None:
        name = name_of("sink_logits", names)
        check_shape(name, tensors.sink_logits, ANY_FLOAT, (q.shape[-2],), "one value per query head")


def _check_rope(tensors: LatentTensors, value_dim: int, names: Names) -> None:
    q_name, cache_name, q_rope_name, cache_rope_name = (
        name_of(field, names) for field in ("q", "cache", "q_rope", "cache_rope")
    )
    check_dense(q_rope_name, tensors.q_rope)
    assert tensors.q_rope is not None
    rope = tensors.q_rope.shape[-1] if tensors.q_rope.ndim else 0
    if not 0 < rope <= MAX_ROPE_DIM:
        raise ValueError(f"{q_rope_name} must have a head dim from 1 to {MAX_ROPE_DIM} beside {q_name}, got {rope}")
    if is_quantised(tensors.cache) or tensors.cache.shape[-1] != value_dim:
        raise ValueError(f"{cache_name} must hold only the {value_dim} values of a row beside {cache_rope_name}")
    for name, x, other_name, other in (
        (q_rope_name, tensors.q_rope, q_name, tensors.q),
        (cache_rope_name, tensors.cache_rope, cache_name, tensors.cache),
    ):
        check_shape(name, x, (tensors.q.dtype,), (*other.shape[:-1], rope), f"like {other_name} but for the head dim")


def check_format(name: str, cache: Tensor) -> Format:
    """Return the FP8 format of a cache of bytes, whose second dim counts the rows of a page."""
    if cache.dtype not in BYTE_DTYPES:
        raise TypeError(f"{name} must have one of the dtypes {list(BYTE_DTYPES)} in an FP8 format, got {cache.dtype}")
    for row in FP8_FORMATS.values():
        if cache.shape[-1] == row.width:
            gaps = cache.stride(-1) != 1 or (cache.shape[1] > 1 and cache.stride(1) != row.width)
            if row.bare_width and gaps:
                raise ValueError(
                    f"{name} must have contiguous pages, since their scales follow their rows, got the strides "
                    f"{cache.stride()}"
                )
            return row
    raise ValueError(
        f"{name} must have 656 bytes for each token (DeepSeek V3.2) or 584 (V4) in an FP8 format, got shape "
        f"{list(cache.shape)}"
    )


def refuse_slices(tensors: LatentTensors, options: LatentOptions, names: Names) -> None:
    """Refuse the caches whose pages end in their scales, if they may have been cut short."""
    if options.whole_pages:
        return
    for field, cache in (("cache", tensors.cache), ("extra_cache", tensors.extra_cache)):
        name = name_of(field, names)
        if cache is not None and is_quantised(cache) and check_format(name, cache).bare_width:
            refuse_cut_pages(name, cache)


def refuse_bytes(name: str, cache: Tensor, q: Tensor) -> None:
    """Refuse an FP8 cache in a function that takes none."""
    if is_quantised(cache):
        raise TypeError(f"{name} must have the query's dtype {q.dtype}, got {cache.dtype}")


def check_write(cache: Tensor, rows: Tensor, slots: Tensor, whole_pages: bool) -> None:
    """Check the arguments of `write_latent_cache`."""
    named = [("rows", rows), ("cache", cache), ("slots", slots)]
    check_placement(named)
    refuse_gradients(named, "writing to a cache")
    if cache.ndim != 3:
        check_dims("cache", cache, "pages", "page_size", "1", "width")
    if rows.ndim != 3:
        check_dims("rows", rows, "tokens", "dim")
    else:
        check_dims("rows", rows, "tokens", "1", "dim")
    dim = cache.shape[-1]
    if is_quantised(cache):
        row = check_format("cache", cache)
        if row.bare_width and not whole_pages:
            refuse_cut_pages("cache", cache)
        dim = row.latent + row.rope
    elif cache.dtype != rows.dtype:
        raise TypeError(f"cache must have the rows' dtype {rows.dtype}, or be in an FP8 format, got {cache.dtype}")
    elif not 0 < dim <= MAX_VALUE_DIM + MAX_ROPE_DIM:
        raise ValueError(f"cache must have a width from 1 to {MAX_VALUE_DIM + MAX_ROPE_DIM}, got {dim}")
    if rows.shape[-1] != dim:
        raise ValueError(f"rows must have the dim {dim} of the cache's rows, got shape {list(rows.shape)}")
    check_shape("slots", slots, BLOCK_TABLE_DTYPES, (rows.shape[0],), "one value for each of the rows")
    if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.stride())):
        raise ValueError(f"cache must not be an expanded view, since it is written, got the strides {cache.stride()}")

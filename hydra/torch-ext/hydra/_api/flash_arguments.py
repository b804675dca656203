"""The other forms in which FlashAttention's callers give windows, lengths and caches. This runs in every call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Union

import torch
from torch import Tensor

from .._call.arguments import MAX_TOKENS, UNBOUNDED
from .._call.checks import INDEX_DTYPES
from .._call.scalars import count

Window = Union[Sequence[Union[int, Tensor]], Tensor, None]


def window_sides(window_size: Any) -> Any:
    """Return the two sides without tensors, since they become part of a signature. The parser checks their values."""
    if isinstance(window_size, (tuple, list)) and len(window_size) == 2:
        left, right = window_size
        if type(left) is int is type(right):
            return window_size
        return _side(left), _side(right)
    if window_size is None:
        return -1, -1
    if isinstance(window_size, Tensor) and window_size.shape == (2,):
        return _side(window_size[0]), _side(window_size[1])
    raise TypeError(f"window_size must be a pair of ints, or None, got {window_size!r}")


def _side(side: Any) -> Any:
    if not isinstance(side, Tensor):
        return side
    if side.numel() != 1 or side.dtype not in INDEX_DTYPES:
        raise TypeError(f"window_size must have one integer for each side, got {side.dtype} {list(side.shape)}")
    if torch.compiler.is_compiling():
        # The value is known only when the graph runs, so nothing may branch on it.
        side = side.long()
        value = torch.where(side == -1, UNBOUNDED, side).item()
        torch._check(value >= 0)
        return value
    if side.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("window_size must be on the host while a CUDA graph is captured, since the graph fixes it")
    return side.item()


def require_key_lengths(cu_seqlens_k: Any, seqused_k: Any, k: Any) -> None:
    """Beside packed queries, `seqused_k` can replace `cu_seqlens_k` only if the keys lie in pages or rows."""
    if cu_seqlens_k is None and (seqused_k is None or (isinstance(k, Tensor) and k.ndim == 3)):
        raise TypeError("cu_seqlens_k must be a dense tensor, unless the keys lie in a cache and seqused_k is given")


def same_lengths(cache_seqlens: Any, rows: Tensor, new: Any, cache: Any, table: Any, indexed: bool) -> Tensor:
    """Return an int `cache_seqlens` as a tensor, with an entry for each of `rows`."""
    length = min(count("cache_seqlens", cache_seqlens, 0), MAX_TOKENS)
    if not indexed:  # With `cache_batch_idx`, only the device knows whether a row is padding, which needs no room.
        _check_room(length, new, cache, table)
    return torch.full(rows.shape[:1], length, dtype=torch.int32, device=rows.device)


def _check_room(length: int, new: Any, cache: Any, block_table: Any) -> None:
    """Arguments of another form are left to the checks that name them."""
    given = [cache] if new is None else [cache, new]
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in given):
        return
    capacity = cache.shape[1] * (block_table.shape[-1] if isinstance(block_table, Tensor) and block_table.ndim else 1)
    added = 0 if new is None else new.shape[1]
    if length + added > capacity:
        appending = f" and the call appends {added}" if added else ""
        raise ValueError(f"cache_seqlens is {length}{appending}, but a row holds only {capacity}")


def first_rows(rows: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A cache may be made for a larger batch than the first dim of `rows` counts."""
    try:
        batch = rows.shape[0]
        return (k[:batch], v[:batch]) if k.shape[0] > batch and v.shape[0] == k.shape[0] else (k, v)
    except (AttributeError, IndexError, RuntimeError):  # The checks will name the argument.
        return k, v

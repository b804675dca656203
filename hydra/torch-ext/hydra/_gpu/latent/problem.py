"""What the plans of latent attention depend on, and the part of a config that all families share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call.latent import LatentOptions, LatentTensors, as_pages, format_of
from ..._call.latent_formats import Format
from ..._common import runtime
from ..._common.gpu import Gpu
from ..._common.integers import ceil_div
from ..._common.parameters import ALIGNED
from ..._common.runtime import TensorLayout
from ..._common.torch_state import tf32_allowed


@dataclass(frozen=True)
class LatentConfig:
    """All that the shared device functions read of `V`. A family's config extends it."""

    row: Format
    block_m: int
    block_n: int
    listed: bool
    has_extra: bool  # There is an extra cache, with lists of its own.
    packed: bool
    page_size: int  # It is 0 without a block table, and for lists into evenly spaced rows.
    extra_page_size: int
    planned: bool
    dependent_launch: bool
    indirect: bool  # `sequence_at` reads this and the next, which are always True.
    tokens_first: bool


class LatentProblem(NamedTuple):
    gpu: Gpu
    device: torch.device
    dtype: torch.dtype  # That of q and the output.
    tf32: bool
    row: Format
    options: LatentOptions
    # A `LatentTensors` of `TensorLayout`s. The queries are `[tokens, heads, dim]`, the caches `[pages, rows, width]`
    # and the lists `[tokens, size]`. A dim of size 1 has the stride 0.
    layouts: Any
    aligned: bool  # Each row of the queries and of the caches starts at a multiple of 16 bytes.
    tokens: int
    heads: int
    sequences: int  # With lists, each token is one.
    queries: int  # The size of q's token dim, or 1 if each token has its own list and length.
    keys: int  # The most that one query can see.
    page_size: int
    extra_page_size: int

    @property
    def listed(self) -> bool:
        return self.layouts.indices is not None

    @property
    def has_extra(self) -> bool:
        return self.layouts.extra_cache is not None

    @property
    def packed(self) -> bool:
        return self.layouts.cu_seqlens_q is not None

    @property
    def rows(self) -> int:
        """The rows that share their keys, on average. A batch-invariant call's tiles must not depend on the batch."""
        return self.heads * (1 if self.options.batch_invariant else ceil_div(self.tokens, self.sequences))


def problem_of(tensors: LatentTensors, options: LatentOptions) -> LatentProblem:
    """Describe a call that has some work, and whose tensors lie as `forward` has made them."""
    q = tensors.q
    row = format_of(tensors, options)
    views = tensors._asdict()
    for field, view in (
        *((field, lambda x: x.flatten(0, -3)) for field in ("q", "q_rope")),
        *((field, as_pages) for field in ("cache", "cache_rope", "extra_cache")),
        *((field, lambda x: x.flatten(0, -2)) for field in ("indices", "extra_indices")),
    ):
        views[field] = None if views[field] is None else view(views[field])
    tokens = math.prod(q.shape[:-2])
    queries = q.shape[-3]
    if tensors.indices is not None:
        sequences = tokens
        queries = tokens // len(q)
        keys = sum(x.shape[-1] for x in (tensors.indices, tensors.extra_indices) if x is not None)
        page_size = max(_listed_page_size(x, row) for x in (views["cache"], views["cache_rope"]) if x is not None)
    else:
        sequences = len(q) if tensors.cu_seqlens_q is None else len(tensors.cu_seqlens_q) - 1
        keys = views["cache"].shape[1]
        page_size = 0
        if tensors.block_table is not None:
            page_size = keys
            keys *= tensors.block_table.shape[1]
    rows = [views[field] for field in ("q", "q_rope", "cache", "cache_rope", "extra_cache")]
    return LatentProblem(
        gpu=runtime.describe(q.device),
        device=q.device,
        dtype=q.dtype,
        tf32=q.dtype is torch.float32 and tf32_allowed(),
        row=row,
        options=options,
        layouts=LatentTensors._make(x if x is None else _layout_of(x) for x in views.values()),
        aligned=all(x is None or is_aligned(x, ALIGNED, row) for x in rows),
        tokens=tokens,
        heads=q.shape[-2],
        sequences=sequences,
        queries=queries,
        keys=keys,
        page_size=page_size,
        extra_page_size=0 if tensors.extra_cache is None else _listed_page_size(views["extra_cache"], row),
    )


def is_aligned(x: Tensor, alignment: int, row: Format) -> bool:
    """Return whether all rows of a tensor start at multiples of so many bytes."""
    strides = _layout_of(x).strides[:-1]
    if row.bare_width and x.element_size() == 1:  # The rows of such a page are closer than its strides say.
        strides = strides[:1]
    return all(offset % alignment == 0 for offset in (x.data_ptr(), *(s * x.element_size() for s in strides)))


def _layout_of(x: Tensor) -> TensorLayout:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride()))
    return TensorLayout(tuple(x.shape), strides, x.dtype)


def _listed_page_size(cache: Tensor, row: Format) -> int:
    pages, page_size, _ = cache.shape
    even = pages <= 1 or (page_size > 1 and cache.stride(0) == page_size * cache.stride(1))
    return 0 if even and not row.bare_width else page_size

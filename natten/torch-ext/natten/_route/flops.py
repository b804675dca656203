"""The FLOPs of a call's matrix products, over the pairs of a query and a key that its window leaves visible.

Only the offsets of packed sequences are read. So padding counts, and every sample fills its grid.
"""

from __future__ import annotations

import math
from functools import lru_cache

from .._call.arguments import Axis, Inputs
from .._common.offsets import packed_lengths
from .._common.torch_state import example_size


def forward(axes: tuple[Axis, ...], inputs: Inputs) -> int:
    return 2 * _pairs(axes, inputs) * example_size(inputs.q.shape[-1] + inputs.v.shape[-1])


def derivative(axes: tuple[Axis, ...], inputs: Inputs) -> int:
    """Count the scores again and four more products, for gradients or tangents, as torch does for its own gradients."""
    return 2 * _pairs(axes, inputs) * example_size(3 * inputs.q.shape[-1] + 2 * inputs.v.shape[-1])


def _pairs(axes: tuple[Axis, ...], inputs: Inputs) -> int:
    batch, *q_grid, heads, _ = map(example_size, inputs.q.shape)
    _, *k_grid, _, _ = map(example_size, inputs.k.shape)
    if inputs.cu_seqlens_q is None or inputs.cu_seqlens_k is None:
        pairs = math.prod(map(_pairs_along, axes, q_grid, k_grid))
    else:
        lengths = zip(packed_lengths(inputs.cu_seqlens_q, q_grid[0]), packed_lengths(inputs.cu_seqlens_k, k_grid[0]))
        pairs = sum(_pairs_along(axes[0], queries, keys) for queries, keys in lengths)
    if inputs.extra_k is not None:
        pairs += math.prod(q_grid) * example_size(inputs.extra_k.shape[1])
    return batch * heads * pairs


@lru_cache(maxsize=256)
def _pairs_along(axis: Axis, queries: int, keys: int) -> int:
    total = 0
    for first in range(axis.offset, axis.offset + min(axis.dilation, queries)):
        position, group = divmod(first, axis.dilation)
        own_queries = len(range(first, axis.offset + queries, axis.dilation))
        own_keys = len(range(group, keys, axis.dilation))
        if axis.causal:
            total += sum(len(axis.keys(position + index, own_keys)) for index in range(own_queries))
        else:
            total += own_queries * min(axis.window, own_keys)
    return total

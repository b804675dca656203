"""Tensor maps for the tiles that the portable kernels sweep over."""

from __future__ import annotations

import torch

from ..._common.dims import Dim
from ..._common.tensor_maps import TensorMap
from ..._device.memory import Strides
from .plan import AttentionConfig


def tile_map(
    config: AttentionConfig, dtype: torch.dtype, dim: Dim, shape: tuple[int, ...], strides: Strides
) -> TensorMap:
    """Return the map for one head's tiles of a tensor `[*shape, dim]` that has its heads first.

    A map cannot be empty. For an empty tensor it covers one row, which nothing reads, of a tensor that stands in.
    """
    block_shape = 1, 1, config.block_n, dim.tile
    if 0 in shape:
        return TensorMap(dtype, (1, 1, 1, 8), (8, 8, 8, 1), block_shape)
    return TensorMap(dtype, (*shape, dim.size), strides, block_shape)

"""The tensor maps of the warp-specialised kernels. A tensor is `[*shape, dim]`, with its heads first."""

from __future__ import annotations

import torch

from ..._common.dims import Dim
from ..._common.hopper.tensor_maps import SwizzledMap
from ..._device.memory import Strides


def plain_map(dtype: torch.dtype, shape: tuple[int, ...], dim: Dim, strides: Strides, tokens: int) -> SwizzledMap:
    """Return the map for blocks of `tokens` tokens of one head."""
    return SwizzledMap(dtype, (*shape, dim.size), strides, block_shape=(1, 1, tokens, dim.tile))


def clipped_map(dtype: torch.dtype, shape: tuple[int, ...], dim: Dim, strides: Strides, tokens: int) -> SwizzledMap:
    """Return such a map that has the tokens twice, so that a block can begin with zeros: see `clipped_coords`."""
    return SwizzledMap(
        dtype,
        shape=(*shape, tokens, dim.size),
        strides=(strides.batch, strides.head, strides.token, strides.token, strides.dim),
        block_shape=(1, 1, 1, tokens, dim.tile),
    )

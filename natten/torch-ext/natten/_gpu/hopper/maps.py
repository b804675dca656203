"""The tensor maps of the warp-specialised kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._common.hopper.tensor_maps import SwizzledMap
from ..._device.hopper.boxes import HeadStrides
from ..layouts import map_geometry, strides_of


def box_map(path: str, like: Tensor, sides: Sequence[int], width: int) -> Any:
    """Describe the map over a tensor that each launch gives, for boxes of tokens with `width` dims of one head."""
    return SwizzledMap(like.dtype, *map_geometry(like), block_shape=(1, *sides, width)).argument(path)


def head_strides(q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor | None = None) -> HeadStrides:
    return HeadStrides._make(None if x is None else strides_of(x)[-2] for x in (q, k, v, grad_out))

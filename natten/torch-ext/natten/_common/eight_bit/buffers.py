# Generated from common/eight_bit/buffers.py by `scripts/run sync`. Edit that file, not this one.
"""The host's side of `codes`: a call's scratch memory, and how it reaches the kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import runtime
from ..hopper.tensor_maps import SwizzledMap
from ..parameters import ALIGNED, pointer
from .codes import Basis, Codes, Scales, Targets
from .formats import ITEM_ROWS, ROWS, TILE


class Buffers(NamedTuple):
    """The tensors of `Targets`. A launch gives them as `buffers`."""

    centres: Tensor
    rotation: Tensor
    counter: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    of_queries: Tensor
    shifts: Tensor
    of_tiles: Tensor
    of_keys: Tensor


class Sizes(NamedTuple):
    rows: int  # Of queries, over all heads.
    tiles: int
    sequences: int
    qk_dim: int
    v_dim: int

    def allocate(self) -> Buffers:
        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return runtime.allocate(*runtime.contiguous(shape, dtype))

        rows = self.rows + ITEM_ROWS  # The last item reads its scales without a mask.
        return Buffers(
            centres=new(torch.float32, self.sequences, self.qk_dim),
            rotation=new(torch.bfloat16, self.qk_dim, self.qk_dim),
            counter=new(torch.int32, 1),
            q=new(torch.int8, self.rows, self.qk_dim),
            k=new(torch.int8, self.tiles * TILE, self.qk_dim),
            v=new(torch.float8_e4m3fn, self.tiles * self.v_dim, TILE),
            of_queries=new(torch.float32, rows),
            shifts=new(torch.float32, rows),
            of_tiles=new(torch.float32, self.tiles, 2),
            of_keys=new(torch.float32, self.tiles, 2, TILE),
        )

    def maps(self) -> dict[str, SwizzledMap]:
        """Return the tensor maps over the codes, by their names in `Buffers`."""

        def blocks(dtype: torch.dtype, rows: int, block_rows: int, width: int) -> SwizzledMap:
            return SwizzledMap(dtype, shape=(rows, width), strides=(width, 1), block_shape=(block_rows, width))

        return {
            "q": blocks(torch.int8, self.rows, ROWS, self.qk_dim),
            "k": blocks(torch.int8, self.tiles * TILE, TILE, self.qk_dim),
            "v": blocks(torch.float8_e4m3fn, self.tiles * self.v_dim, self.v_dim, TILE),
        }


def targets_argument() -> Targets:
    """Describe the buffers as a launcher's argument."""

    def buffer(name: str, dtype: torch.dtype) -> Any:
        return pointer(f"buffers.{name}", dtype, ALIGNED)

    return Targets(
        basis=Basis(
            centres=buffer("centres", torch.float32),
            rotation=buffer("rotation", torch.bfloat16),
            counter=buffer("counter", torch.int32),
        ),
        codes=Codes(q=buffer("q", torch.int8), k=buffer("k", torch.int8), v=buffer("v", torch.float8_e4m3fn)),
        scales=Scales(
            of_queries=buffer("of_queries", torch.float32),
            shifts=buffer("shifts", torch.float32),
            of_tiles=buffer("of_tiles", torch.float32),
            of_keys=buffer("of_keys", torch.float32),
        ),
    )

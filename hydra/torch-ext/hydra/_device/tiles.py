"""Reading a tile of one head's tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from .e4m3 import decode
from .memory import View, address, load_rows


class Source(NamedTuple):
    """A tensor that is read in tiles, and its tensor map if it has one."""

    view: View
    desc: tl.tensor_descriptor


class Tile(NamedTuple):
    """Where a tile of one head's tokens lies. If the offsets are constants, so is most of the addressing."""

    outer: tl.tensor  # The index along the tensor's first dim: a batch row, or each token's page.
    head: tl.tensor
    first: tl.tensor
    offset: tl.tensor  # Each token's distance from `first`.
    present: tl.tensor


@triton.jit
def fetch(
    source: Source, tile: Tile, DTYPE: tl.constexpr, WHOLE: tl.constexpr, DIM: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Load a tile as `DTYPE`. It is `WHOLE` if it has `V.block_n` tokens in a row, and all are present."""
    if WHOLE and V.tma:
        tl.static_assert(V.page_size == 0, "a tensor map cannot follow pages")
        loaded = source.desc.load([tile.outer, tile.head, tile.first, 0]).reshape(V.block_n, DIM.tile)
    else:
        x = source.view
        if V.page_size and V.kv_aligned:
            start = address(x, tile.head * 0, tile.head, tile.first) + tile.offset.to(tl.int64) * x.strides.token
            # This product is needed for every page, and from two 32-bit factors it takes one instruction.
            rows = start + tile.outer.to(tl.int32).to(tl.int64) * x.strides.batch.to(tl.int32).to(tl.int64)
        else:
            rows = address(x, tile.outer, tile.head, tile.first) + tile.offset.to(tl.int64) * x.strides.token
        loaded = load_rows(x, rows, tile.present, DIM)
    if V.fp8:
        loaded = decode(loaded, V).to(DTYPE)
    return loaded

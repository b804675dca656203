"""Reading a tile of one head's tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from .e4m3 import decode, decode_half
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
        loaded = load_rows(source.view, addresses_of(source.view, tile, V), tile.present, DIM)
    if V.fp8:
        loaded = decode(loaded, V).to(DTYPE)
    return loaded


@triton.jit
def fetch_paired(source: Source, tile: Tile, DIM: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """Load a tile of FP8 values as two of fp16: its even dims, and its odd ones.

    A product needs its values transposed. The hardware does that for 16-bit elements, but loads bytes one by one.
    """
    tl.static_assert(V.fp8 and V.kv_aligned, "a row must be made of pairs of codes")
    rows = tl.multiple_of(addresses_of(source.view, tile, V).to(tl.pointer_type(tl.uint16)), 16)
    column = tl.arange(0, DIM.tile // 2)
    pairs = tl.load(rows[:, None] + column, tile.present[:, None] & (column < DIM.size // 2), 0)
    return decode_half(pairs, False, V), decode_half(pairs, True, V)


@triton.jit
def addresses_of(x: View, tile: Tile, V: tl.constexpr) -> tl.tensor:
    """Return the address of each token of a tile."""
    if V.page_size and V.kv_aligned:
        start = address(x, tile.head * 0, tile.head, tile.first) + tile.offset.to(tl.int64) * x.strides.token
        # This product is needed for every page, and from two 32-bit factors it takes one instruction.
        return start + tile.outer.to(tl.int32).to(tl.int64) * x.strides.batch.to(tl.int32).to(tl.int64)
    else:
        return address(x, tile.outer, tile.head, tile.first) + tile.offset.to(tl.int64) * x.strides.token

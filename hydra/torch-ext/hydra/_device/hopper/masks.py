"""An `attn_mask` on Hopper: which tiles a sweep visits, and the entries of a tile.

Tiles run backwards from a sweep's `stop`. The producer and each consumer find the same ones from the mask's cells.
They look at 32 tiles at a time, and keep the answers for those still to come as the bits of a word.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..cells import CELL, Strip, seen_at

LANES = gl.constexpr(32)
# A tile touches at most this many cells along a strip, rounded up to a power of two.
TILE_CELLS = gl.constexpr(4)


class SeenTile(NamedTuple):
    """A tile. Past the last one that is seen, it lies wholly before the sweep's start."""

    first: gl.tensor
    upcoming: gl.tensor  # Bit 0 says whether the next tile is seen. If no bit is set, nothing is known.


@gluon.jit
def lanes() -> gl.tensor:
    """Return the number of each thread within its warp. All warps compute the same, and so need no barrier."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, TILE_CELLS], [LANES, 1], [1, gl.num_warps()], [1, 0])
    return gl.arange(0, LANES, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def seen_tiles(strip: Strip, start: gl.tensor, stop: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """Return 1 for each of the 32 tiles before `stop` that is seen from `start` on, and otherwise 0."""
    gl.static_assert(SIZE <= (TILE_CELLS - 1) * CELL, "a tile may begin in the middle of a cell")
    tile_stop = (stop - lanes() * SIZE)[:, None]
    offset = gl.arange(0, TILE_CELLS, gl.SliceLayout(0, tile_stop.type.layout))[None, :]
    cell = gl.maximum(tile_stop - SIZE, start) // CELL + offset
    return gl.max(seen_at(strip, cell, (tile_stop > start) & (cell * CELL < tile_stop)), 1)


@gluon.jit
def count_seen(strip: Strip, start: gl.tensor, stop: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    count = lanes() * 0
    for passed in range(0, stop - start, LANES * SIZE):
        count += seen_tiles(strip, start, stop - passed, SIZE)
    return gl.sum(count, 0)


@gluon.jit
def next_seen(strip: Strip, start: gl.tensor, stop: gl.tensor, upcoming: gl.tensor, SIZE: gl.constexpr) -> SeenTile:
    """Return the last tile before `stop` that is seen. `upcoming` is that of the tile which begins at `stop`, or 0."""
    while (upcoming == 0) & (stop > start):
        upcoming = gl.sum(seen_tiles(strip, start, stop, SIZE) << lanes(), 0)
        stop -= gl.where(upcoming == 0, LANES * SIZE, 0)
    hidden = gl.where(upcoming == 0, 0, trailing_zeros(upcoming))
    remaining = (upcoming.to(gl.uint32) >> hidden.to(gl.uint32) >> 1).to(gl.int32)
    return SeenTile(first=stop - (hidden + 1) * SIZE, upcoming=remaining)


@gluon.jit
def trailing_zeros(word: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("brev.b32 $0, $1; clz.b32 $0, $0;", "=r,r", [word], gl.int32, is_pure=True, pack=1)


@gluon.constexpr_function
def reading_layout(columns: int, bits: int, aligned: bool) -> gl.BlockedLayout:
    """Return a layout in which a warp reads whole stretches of a mask's rows, if aligned with 16 bytes a thread."""
    each = 128 // bits if aligned else 1
    across = min(columns // each, 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])

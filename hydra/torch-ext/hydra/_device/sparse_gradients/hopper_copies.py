"""What the two Hopper kernels' producers share. They are warpgroups that copy 16 bytes for each thread at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..hopper.gather import async_load, copy_layout
from .lists import NO_KEY, Chunk, first_slot

# A piece of a row has this many columns: the 128 bytes that are swizzled together.
PIECE = gl.constexpr(64)


@gluon.constexpr_function
def copied_rows(width: int) -> gl.SliceLayout:
    """Return the layout in which the threads that copy a tile of this width have its rows."""
    return gl.SliceLayout(1, copy_layout(16, width))


@gluon.jit
def allocate_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    SWIZZLE: gl.constexpr = 2 * min(WIDTH, PIECE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, HEIGHT, WIDTH], gl.NVMMASharedLayout(SWIZZLE, 16))


@gluon.jit
def copy_piece(tile: gl.shared_memory_descriptor, rows: gl.tensor, widths: gl.tensor, first: gl.tensor) -> None:
    """Start copying the piece of these rows from column `first`. What lies past a row's width becomes zeros."""
    column = first + gl.arange(0, PIECE, gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    async_load(tile, rows[:, None] + column, column < widths[:, None], cache_modifier=".cg")


@gluon.jit
def keys_at(chunk: Chunk, item: gl.tensor, start: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Start loading an item's keys from slot `start`, which may be the end of its list."""
    slot = start + gl.arange(0, COUNT, LAYOUT)
    return gl.load(chunk.keys + first_slot(chunk, item) + slot, start < chunk.slots, NO_KEY)


@gluon.jit
def rows_of_keys(chunk: Chunk, key: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Return these keys' rows and widths, for `copy_piece`."""
    return chunk.kv + key.to(gl.int64) * V.dim, gl.where(key != NO_KEY, V.dim, 0)

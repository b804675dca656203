"""What the two Hopper kernels share. Their producers are warpgroups that copy 16 bytes for each thread at a time."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..hopper.gather import async_load, copy_layout
from .lists import NO_KEY, Chunk, first_slot

# A piece of a row has this many columns: the 128 bytes that are swizzled together.
PIECE = gl.constexpr(64)


class Item(NamedTuple):
    """A block's item, with where its list and its factors start."""

    number: gl.tensor
    keys: gl.tensor
    factors: gl.tensor
    end: gl.tensor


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
    inside = gl.max_constancy(column < widths[:, None], [1, 8])  # Widths are multiples of 8.
    async_load(tile, gl.multiple_of(rows[:, None] + column, [16, 16]), inside, cache_modifier=".cg")


@gluon.jit
def item_numbered(chunk: Chunk, number: gl.tensor, V: gl.constexpr) -> Item:
    slot = first_slot(chunk, number)
    factors = chunk.factors + slot * (2 * V.members)
    return Item(number=number, keys=chunk.keys + slot, factors=factors, end=gl.load(chunk.ends + number))


@gluon.jit
def keys_at(item: Item, start: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Start loading an item's keys from slot `start`, which may be the end of its list."""
    return gl.load(item.keys + start + gl.arange(0, COUNT, LAYOUT), start < item.end, NO_KEY)


@gluon.jit
def factors_at(item: Item, start: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return item.factors + gl.cast(start, gl.int64) * (2 * V.members)


@gluon.jit
def rows_of_keys(chunk: Chunk, key: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Return these keys' rows and widths, for `copy_piece`."""
    return chunk.kv + key.to(gl.int64) * V.dim, gl.where(key != NO_KEY, V.dim, 0)

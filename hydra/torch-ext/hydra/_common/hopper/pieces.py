# Generated from common/hopper/pieces.py by `scripts/run sync`. Edit that file, not this one.
"""Matrix products over a head dim that does not fill its tiles.

A tile's width is a power of two, so the products run over its *pieces*: a dim of 72 has one of 64 columns and one of
16. Here a factor in shared memory, and a sum that has the dim as its columns, are each a tuple with one entry for each
piece. Every piece's product counts as one for a wait.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .rings import ROWS, Ring, product_layout, rows_like, slot_of, take


@dataclass(frozen=True)
class Piece:
    """Some consecutive columns of one part's tile."""

    part: gl.constexpr
    start: gl.constexpr  # This counts from the tile's first column, and `first_dim` from the whole dim's.
    first_dim: gl.constexpr
    width: gl.constexpr


@gluon.constexpr_function
def pieces_of(dim: Any, only_part: Any = None) -> Any:
    """Return one or two pieces for each part of a `Dim`. Their widths are powers of two, from 16 on.

    A piece cannot start within the 64 columns that are swizzled together.
    """
    size, tile = dim.size.value, dim.tile.value
    pieces = []
    for part in range(dim.parts.value) if only_part is None else [only_part]:
        used = min(max(size - part * tile, 16), tile)
        # The first piece would be the largest power of two below `used`, and the second the least one for the rest.
        half = 2 ** ((used - 1).bit_length() - 1)
        rest = max(2 ** (used - half - 1).bit_length(), 16)
        splits = rest < half and half >= 64
        for start, width in [(0, half), (half, rest)] if splits else [(0, 2 * half)]:
            pieces.append(Piece(*map(gl.constexpr, (part, start, part * tile + start, width))))
    return tuple(pieces)


@gluon.jit
def pieces_at(ring: Ring, slot: gl.tensor, TOKENS: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    """Return these pieces of a slot."""
    PARTS: gl.constexpr = ring.slots.shape[0] // ring.full.shape[0]
    pieces: gl.tuple = ()
    for INDEX in gl.static_range(len(PIECES)):
        tile = ring.slots.index(slot * PARTS + PIECES[INDEX].part).reshape([TOKENS, ring.slots.shape[-1]])
        pieces += (tile.slice(PIECES[INDEX].start, PIECES[INDEX].width, dim=1),)
    return pieces


@gluon.jit
def take_pieces(ring: Ring, turn: gl.tensor, TOKENS: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    """Wait until a slot is full, and return these pieces of it."""
    take(ring, turn)
    return pieces_at(ring, slot_of(ring, turn), TOKENS, PIECES)


@gluon.jit
def held_pieces(
    ring: Ring, turn: gl.tensor, TOKENS: gl.constexpr, PART: gl.constexpr, PIECES: gl.constexpr
) -> gl.tuple:
    """Return consumer `PART`'s rows of these pieces of a ring's only slot."""
    whole = pieces_at(ring, only_slot(turn), TOKENS, PIECES)
    pieces: gl.tuple = ()
    for INDEX in gl.static_range(len(PIECES)):
        pieces += (whole[INDEX].slice(PART * ROWS, ROWS),)
    return pieces


@gluon.jit
def only_slot(turn: gl.tensor) -> gl.tensor:
    """Return a 0 that the compiler cannot see. Given a plain 0, it keeps each product's descriptors in registers."""
    return turn >> 31


@gluon.jit
def start_dots(left: gl.tuple, right: gl.tuple, initial: gl.tensor) -> gl.tensor:
    """Start the dot products of the rows of `left` with those of `right`. They add to `initial` if that is given."""
    COLUMNS: gl.constexpr = right[0].shape[0]
    ADDS: gl.constexpr = initial is not None
    dots = initial if ADDS else gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))
    for INDEX in gl.static_range(len(left)):
        transposed = right[INDEX].permute((1, 0))
        dots = warpgroup_mma(left[INDEX], transposed, dots, use_acc=ADDS or INDEX > 0, is_async=True)
    return dots


@gluon.jit
def empty_sums(PIECES: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for INDEX in gl.static_range(len(PIECES)):
        sums += (gl.zeros([ROWS, PIECES[INDEX].width], gl.float32, product_layout(PIECES[INDEX].width)),)
    return sums


@gluon.jit
def as_factor(x: gl.tensor, DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """Return `x` as the left factor of a product with `WIDTH` columns. No value changes threads."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, product_layout(WIDTH), 2), assert_trivial=True)


@gluon.jit
def start_adding(sums: gl.tuple, factor: gl.tensor, right: gl.tuple, ACCUMULATE: gl.constexpr = True) -> gl.tuple:
    """Start adding `factor @ right` to the sums. The registers of `factor` must stay untouched until that ends."""
    coming: gl.tuple = ()
    for INDEX in gl.static_range(len(sums)):
        left = as_factor(factor, factor.dtype, right[INDEX].shape[1])
        coming += (warpgroup_mma(left, right[INDEX], sums[INDEX], use_acc=ACCUMULATE, is_async=True),)
    return coming


@gluon.jit
def await_sums(coming: gl.tuple, factor: gl.tensor) -> gl.tuple:
    """Wait for all running products, and return the sums of `start_adding`."""
    return warpgroup_mma_wait(0, deps=coming + (factor,))[: len(coming)]


@gluon.jit
def scale_rows(sums: gl.tuple, factors: gl.tensor) -> gl.tuple:
    scaled: gl.tuple = ()
    for INDEX in gl.static_range(len(sums)):
        scaled += (sums[INDEX] * rows_like(factors, product_layout(sums[INDEX].shape[1])),)
    return scaled


@gluon.jit
def joined(sums: gl.tuple, WIDTH: gl.constexpr) -> gl.tensor:
    """Return the sums of one tile's pieces side by side, and zeros after them, in `WIDTH` columns."""
    if len(sums) == 1:
        return padded(sums[0], WIDTH)
    else:
        return padded(side_by_side(sums[0], padded(sums[1], sums[0].shape[1])), WIDTH)


@gluon.jit
def padded(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    if x.shape[1] == WIDTH:
        return x
    else:
        return padded(side_by_side(x, gl.zeros_like(x)), WIDTH)


@gluon.jit
def side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    WIDTH: gl.constexpr = 2 * left.shape[1]
    both = gl.join(left, right).permute(0, 2, 1).reshape([ROWS, WIDTH])
    return gl.convert_layout(both, product_layout(WIDTH), assert_trivial=True)

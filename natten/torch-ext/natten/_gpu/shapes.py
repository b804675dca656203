"""The shapes that kernels are compiled for: boxes of tokens, and the table of a position bias."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from .._call.arguments import Axis
from .._common.dims import Dim
from .._common.integers import ceil_div

Masks = Literal["always", "edges", "never"]


@dataclass(frozen=True)
class Shape:
    """The shape of a box of tokens, and what a kernel may assume of such boxes."""

    sides: tuple[int, ...]
    pitches: tuple[int, ...]  # Tokens from one position to the next along each axis, in row-major order.
    size: int
    masks: Masks  # Which boxes of a sweep get a mask.
    circular: tuple[bool, ...]  # Whether a box may run past an end of each axis.
    padded: bool = False  # Some of its tokens may be padding.
    spanning: bool = False  # One box covers a sweep's last axis, so that axis's masks and offsets leave the loop.

    @staticmethod
    def of(sides: tuple[int, ...], masks: Masks = "always") -> Shape:
        pitches = tuple(math.prod(sides[axis + 1 :]) for axis in range(len(sides)))
        return Shape(sides=sides, pitches=pitches, size=math.prod(sides), masks=masks, circular=(False,) * len(sides))


@dataclass(frozen=True)
class HeadDim(Dim):
    """A head dim whose one part may be in two pieces: the first `tile` dims, and the rest in a narrower tile."""

    has_rest: bool = False
    rest: Dim | None = None  # This is the same head dim, cut into those narrower tiles.
    rest_part: int = 0  # This one of them is the second piece.
    width: int = 0  # The dims in the tiles of one part.

    @staticmethod
    def of(size: int, tiles: tuple[int, ...], dense: bool) -> HeadDim:
        """Return the dim in the two pieces `tiles`, or else in as many parts of its one tile as it takes."""
        if len(tiles) == 1:
            return HeadDim(size, tiles[0], ceil_div(size, tiles[0]), dense, width=tiles[0])
        tile, narrow = tiles
        rest = Dim(size, narrow, ceil_div(size, narrow), dense)
        return HeadDim(size, tile, 1, dense, has_rest=True, rest=rest, rest_part=tile // narrow, width=tile + narrow)


@dataclass(frozen=True)
class Table:
    """One head's position bias, as the kernels read it."""

    rank: int
    shape: Shape
    margin: int  # Zeros on each side, as far as any pair of a box of rows and a box of columns reaches.
    length: int  # The entries and both margins.
    copies: int = 1  # How many copies the sums for its gradient have.

    @staticmethod
    def of(axes: tuple[Axis, ...], rows: tuple[int, ...], columns: tuple[int, ...]) -> Table:
        shape = Shape.of(tuple(2 * axis.window - 1 for axis in axes))
        margin = sum((row + column) * pitch for row, column, pitch in zip(rows, columns, shape.pitches))
        return Table(rank=len(axes), shape=shape, margin=margin, length=shape.size + 2 * margin)

"""The shapes that kernels are compiled for: boxes of tokens, and the table of a position bias."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from .._call.arguments import Axis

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

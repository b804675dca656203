"""The sides of the boxes of rows and columns that waste the least work on a window."""

from __future__ import annotations

import math
from itertools import product

from ._problem import Axis, ceil_div

Sides = tuple[int, ...]
# Beyond this, a window's width makes no difference to the choice.
WIDE = 4096


def best_sides(axes: tuple[Axis, ...], rows: int, columns: int, transposed: bool) -> tuple[Sides, Sides]:
    def cost(choice: tuple[Sides, Sides]) -> tuple[float, ...]:
        spans = [_spans(axis, side, transposed) for axis, side in zip(axes, choice[0])]
        steps = math.prod(sum(ceil_div(x, side) for x in each) / len(each) for each, side in zip(spans, choice[1]))
        volume = math.prod(sum(each) / len(each) for each in spans)
        # A thread holds two columns of every eight, so its masks are cheapest if the last side is 8.
        return steps, volume, abs(math.log2(choice[1][-1]) - 3), max(choice[1]), -choice[0][-1], -choice[1][-1]

    return min(product(_factorings(rows, len(axes)), _factorings(columns, len(axes))), key=cost)


def _factorings(size: int, rank: int) -> list[Sides]:
    powers = [1 << exponent for exponent in range(size.bit_length())]
    return [sides for sides in product(powers, repeat=rank) if math.prod(sides) == size]


def _spans(axis: Axis, side: int, transposed: bool) -> list[int]:
    """How many columns boxes of `side` rows meet, away from the borders, for their placements against the stride."""
    axis = axis._replace(window=min(axis.window, max(WIDE, axis.stride)))
    window, stride = axis.window, axis.stride
    firsts = range(0, min(math.lcm(side, stride), 32 * side), side)
    if transposed:
        return [((x + side - 1 + axis.lag) // stride - (x + axis.lag - window) // stride) * stride for x in firsts]
    return [window + ((x + side - 1) // stride - x // stride) * stride for x in firsts]

"""The sides of the boxes of rows and columns that waste the least work on a window."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from .._call.arguments import MAX_LENGTH, Axis
from .._common.integers import ceil_div

Sides = tuple[int, ...]


class Tiling(NamedTuple):
    rows: Sides
    columns: Sides
    visited: float  # columns in a sweep, on average
    uncut: float  # the share of them in boxes that need no mask
    exact: bool  # on any grid, every row meets every column of its sweep


class Sweep(NamedTuple):
    boxes: float
    uncut: float


@lru_cache(maxsize=1024)
def best_tiling(axes: tuple[Axis, ...], rows: int, columns: int, transposed: bool, run: int = 1) -> Tiling:
    """The last side of both boxes is at least `run`."""

    def cost(choice: tuple[Sides, Sides]) -> tuple[float, ...]:
        own, other = choice
        steps = math.prod(_sweep(*along, transposed).boxes for along in zip(axes, own, other))
        volume = math.prod(_sweep(axis, side, 1, transposed).boxes for axis, side in zip(axes, own))
        # A thread holds two columns of every eight, so its masks are cheapest if the last side is 8.
        return steps, volume, abs(math.log2(other[-1]) - 3), max(other), -own[-1], -other[-1]

    own, other = min(product(_factorings(rows, len(axes), run), _factorings(columns, len(axes), run)), key=cost)
    exact = not transposed and all(
        axis.stride % row_side == 0 and axis.window % column_side == 0 and axis.window < MAX_LENGTH and not axis.causal
        for axis, row_side, column_side in zip(axes, own, other)
    )
    boxes, uncut = map(math.prod, zip(*(_sweep(*along, transposed) for along in zip(axes, own, other))))
    return Tiling(own, other, boxes * columns, uncut / boxes, exact)


def _factorings(size: int, rank: int, run: int) -> list[Sides]:
    powers = [1 << exponent for exponent in range(size.bit_length())]
    return [sides for sides in product(powers, repeat=rank) if math.prod(sides) == size and sides[-1] >= run]


@lru_cache(maxsize=1024)
def _sweep(axis: Axis, rows: int, columns: int, transposed: bool) -> Sweep:
    """Along one axis and away from its borders: the mean over the placements of the rows against the stride."""
    window, stride, lag = axis.window, axis.stride, axis.lag
    if window == MAX_LENGTH:  # The real length is unknown, and may be short: prefer square boxes.
        return Sweep((window + rows) / columns, window / columns)

    def partners(row: int) -> tuple[int, int]:
        if transposed:
            return ((row + lag - window) // stride + 1) * stride, ((row + lag) // stride + 1) * stride
        return row // stride * stride - lag, row // stride * stride - lag + window

    boxes = uncut = 0
    firsts = range(0, min(math.lcm(rows, stride), 32 * rows), rows)
    for first in firsts:
        (start, shared_stop), (shared_start, stop) = partners(first), partners(first + rows - 1)
        boxes += ceil_div(stop - start, columns)
        uncut += max((shared_stop - start) // columns - ceil_div(shared_start - start, columns), 0)
    return Sweep(boxes / len(firsts), uncut / len(firsts))


@lru_cache(maxsize=1024)
def spans_axis(axis: Axis, length: int, rows: int, columns: int, transposed: bool) -> bool:
    """Whether one box's side of `columns` covers all that a side of `rows` meets, everywhere along the axis."""
    if axis.window + ceil_div(rows - 1, axis.stride) * axis.stride > columns:
        return False
    # Windows stay whole at the borders, so more queries see the keys near them. How many depends on the length.
    for tokens in (
        {length // axis.dilation, ceil_div(length, axis.dilation)} if transposed and not axis.circular else ()
    ):
        first_query: dict[int, int] = {}
        for query in range(tokens):
            keys = axis.keys(query, tokens)
            for box in range(keys.start // rows, ceil_div(keys.stop, rows)):
                if query - first_query.setdefault(box, query) >= columns:
                    return False
    return True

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
    """The sides of a box of rows and of a box of columns, and how well they fit a window."""

    rows: Sides
    columns: Sides
    visited: float  # The columns in a sweep, on average.
    uncut: float  # The share of them that is in boxes that need no mask.
    exact: bool  # On any grid, every row meets every column of its sweep.


class Sweep(NamedTuple):
    """The boxes of columns that a box of rows visits along one axis, on average."""

    boxes: float
    uncut: float  # How many of them need no mask.


@lru_cache(maxsize=1024)
def best_tiling(
    axes: tuple[Axis, ...], rows: int, columns: int, transposed: bool, run: int = 1, thin: tuple[int, ...] = ()
) -> Tiling:
    """Return the best sides for boxes of `rows` and `columns` tokens. The last side of both is at least `run`.

    `thin` may have, for each axis, a side beyond which a box of queries has only more empty places, or 0 for none.
    """

    def sweeps(row_sides: Sides, column_sides: Sides) -> list[Sweep]:
        return [_sweep(*along, transposed) for along in zip(axes, row_sides, column_sides)]

    def cost(choice: tuple[Sides, Sides]) -> tuple[float, ...]:
        """Return the steps in a sweep, and then what breaks a tie."""
        row_sides, column_sides = choice
        steps = math.prod(sweep.boxes for sweep in sweeps(row_sides, column_sides))
        query_sides = column_sides if transposed else row_sides
        steps *= math.prod(max(side // longest, 1) for side, longest in zip(query_sides, thin) if longest)
        columns_met = math.prod(sweep.boxes for sweep in sweeps(row_sides, (1,) * len(axes)))
        # A thread holds two columns of every eight, so its masks are cheapest if the last side is 8.
        mask_cost = abs(math.log2(column_sides[-1]) - 3)
        return steps, columns_met, mask_cost, max(column_sides), -row_sides[-1], -column_sides[-1]

    choices = product(factorings(rows, len(axes), run), factorings(columns, len(axes), run))
    row_sides, column_sides = min(choices, key=cost)
    exact = not transposed and all(
        axis.stride % row_side == 0 and axis.window % column_side == 0 and axis.window < MAX_LENGTH and not axis.causal
        for axis, row_side, column_side in zip(axes, row_sides, column_sides)
    )
    chosen = sweeps(row_sides, column_sides)
    boxes = math.prod(sweep.boxes for sweep in chosen)
    uncut = math.prod(sweep.uncut for sweep in chosen)
    return Tiling(rows=row_sides, columns=column_sides, visited=boxes * columns, uncut=uncut / boxes, exact=exact)


def factorings(size: int, rank: int, run: int = 1) -> list[Sides]:
    """Return all ways to write `size` as a product of `rank` powers of two, of which the last is at least `run`."""
    powers = [1 << exponent for exponent in range(size.bit_length())]
    return [sides for sides in product(powers, repeat=rank) if math.prod(sides) == size and sides[-1] >= run]


@lru_cache(maxsize=1024)
def _sweep(axis: Axis, rows: int, columns: int, transposed: bool) -> Sweep:
    """Return the sweep away from an axis's borders, as a mean over the placements of the rows against the stride."""
    window = axis.window
    stride = axis.stride
    lag = axis.lag
    if window == MAX_LENGTH:  # The real length is unknown, and may be short: prefer square boxes.
        return Sweep((window + rows) / columns, window / columns)

    def partners(row: int) -> tuple[int, int]:
        if transposed:
            return ((row + lag - window) // stride + 1) * stride, ((row + lag) // stride + 1) * stride
        return row // stride * stride - lag, row // stride * stride - lag + window

    boxes = uncut = 0
    firsts = range(0, min(math.lcm(rows, stride), 32 * rows), rows)
    for first in firsts:
        start, shared_stop = partners(first)
        shared_start, stop = partners(first + rows - 1)
        boxes += ceil_div(stop - start, columns)
        uncut += max((shared_stop - start) // columns - ceil_div(shared_start - start, columns), 0)
    return Sweep(boxes / len(firsts), uncut / len(firsts))


@lru_cache(maxsize=1024)
def spans_axis(axis: Axis, length: int, rows: int, columns: int, transposed: bool) -> bool:
    """Return whether one box's side of `columns` covers all that a side of `rows` meets, everywhere along the axis."""
    if axis.window + ceil_div(rows - 1, axis.stride) * axis.stride > columns:
        return False
    if not transposed or axis.circular:
        return True
    # Windows stay whole at the borders, so more queries see the keys near them. How many depends on the length.
    for tokens in {length // axis.dilation, ceil_div(length, axis.dilation)}:
        first_query: dict[int, int] = {}
        for query in range(tokens):
            keys = axis.keys(query, tokens)
            for box in range(keys.start // rows, ceil_div(keys.stop, rows)):
                if query - first_query.setdefault(box, query) >= columns:
                    return False
    return True

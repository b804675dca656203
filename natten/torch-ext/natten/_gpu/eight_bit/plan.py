"""The boxes of `precision="fp8"`, and what its kernels are compiled for.

The boxes of keys are cut once for all queries, so how well they fit the windows depends on the grid's borders too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ..._call.arguments import Axis
from ..._common.dims import Dim
from ..._common.eight_bit.formats import CONSUMERS, ROWS, TILE
from ..._common.eight_bit.tuning import AttentionTuning, QuantiseTuning
from ..._common.integers import ceil_div
from ..problem import Call
from ..shapes import Shape
from ..tiling import Sides, factorings

# These costs are relative to one consumer's step over a tile that needs no mask.
MASK_COST = 0.6
SKIP_COST = 0.5
ITEM_COST = 8.0
ROUNDING_COST = 5.0
# Of a long axis, so many work items stand for all.
MAX_SAMPLED = 16


class Boxes(NamedTuple):
    rows: Sides
    columns: Sides
    stacked: int  # These two are those of `_device.eight_bit.lattice`.
    phases: tuple[int, ...]


class Counts(NamedTuple):
    """What one axis contributes. The products over all axes count for one head of one dilation group."""

    items: float
    boxes: float  # Of keys.
    swept: float  # Pairs of a work item and a box of keys.
    met: float  # Pairs of a box of queries and a box of keys that it meets.
    whole: float  # Those among them that need no mask.


@dataclass(frozen=True)
class Shared:
    rank: int
    causal: tuple[bool, ...]
    dilated: bool
    group: int
    rows: Shape
    columns: Shape
    stacked: int
    qk: Dim
    v: Dim
    dependent_launch: bool = True


@dataclass(frozen=True)
class QuantiseConfig(QuantiseTuning, Shared):
    block_heads: int = 8  # A block takes one tile of so many heads.


@dataclass(frozen=True)
class AttentionConfig(AttentionTuning, Shared):
    strides: tuple[int, ...] = ()
    cut: tuple[bool, ...] = ()  # Whether some box needs a mask along each axis.
    has_extras: bool = False
    shifted: bool = True  # The windows of the 16-bit kernels read these two.
    transposed: bool = False


def configs_of(call: Call, boxes: Boxes) -> tuple[QuantiseConfig, AttentionConfig]:
    axes = call.spec.axes
    q, k, v, extra_k, extra_v, *_ = call.inputs
    dense = all(x.stride(-1) == 1 for x in (q, k, v, extra_k, extra_v) if x is not None)
    shared = Shared(
        rank=len(axes),
        causal=tuple(axis.causal for axis in axes),
        dilated=any(axis.dilation > 1 for axis in axes),
        group=q.shape[-2] // k.shape[-2],
        rows=Shape.of(boxes.rows),
        columns=Shape.of(boxes.columns),
        stacked=boxes.stacked,
        qk=Dim(k.shape[-1], k.shape[-1], dense=dense),
        v=Dim(v.shape[-1], v.shape[-1], dense=dense),
    )
    cut = tuple(map(_is_cut, axes, k.shape[1:-2], boxes.rows, boxes.columns, boxes.phases))
    strides = tuple(axis.stride for axis in axes)
    return QuantiseConfig(**vars(shared)), AttentionConfig(
        **vars(shared), strides=strides, cut=cut, has_extras=extra_k is not None and extra_k.shape[1] > 0
    )


def _is_cut(axis: Axis, keys: int, rows: int, columns: int, phase: int) -> bool:
    """Return whether some box of queries may see only a part of a box of keys along this axis."""
    if axis.causal or keys % axis.dilation:
        return True
    length = keys // axis.dilation
    for first in range(0, length, rows):
        window = axis.keys(first, length)
        if (
            window != axis.keys(min(first + rows, length) - 1, length)
            or (window.start + phase) % columns
            or len(window) % columns
        ):
            return True
    return False


@lru_cache(maxsize=1024)
def best_boxes(axes: tuple[Axis, ...], q_grid: tuple[int, ...], k_grid: tuple[int, ...]) -> Boxes:
    """Return the boxes for which rounding and attention together should take the least time."""

    def fit(rows: Sides, columns: Sides, stacked: int) -> tuple[float, float, Boxes]:
        stacks = (CONSUMERS if index == stacked else 1 for index in range(len(axes)))
        counts, phases = zip(*map(_best_phase, axes, q_grid, k_grid, rows, columns, stacks))
        total = Counts._make(map(math.prod, zip(*counts)))
        # A thread holds two columns of every eight, so its masks are cheapest if the last side is 8.
        return _cost(total, CONSUMERS), abs(math.log2(columns[-1]) - 3), Boxes(rows, columns, stacked, phases)

    choices = product(factorings(ROWS, len(axes)), factorings(TILE, len(axes)), range(len(axes)))
    return min(fit(*choice) for choice in choices)[-1]


def _cost(counts: Counts, stack: int) -> float:
    steps = counts.met + MASK_COST * (counts.met - counts.whole) + SKIP_COST * (stack * counts.swept - counts.met)
    return steps + ITEM_COST * counts.items + ROUNDING_COST * counts.boxes


@lru_cache(maxsize=4096)
def _best_phase(axis: Axis, queries: int, keys: int, rows: int, columns: int, stack: int) -> tuple[Counts, int]:
    """Choose between boxes that start with the grid, and those that start with a window away from its borders."""
    offset = axis.offset // axis.dilation
    queries = max(ceil_div(queries, axis.dilation), 1)
    keys = max(ceil_div(keys, axis.dilation), offset + queries)
    items = ceil_div(queries, stack * rows)
    sampled = range(0, items, ceil_div(items, MAX_SAMPLED) | 1)

    def windows(first: int, count: int) -> tuple[range, range]:
        return axis.keys(offset + first, keys), axis.keys(offset + min(first + count, queries) - 1, keys)

    def count(phase: int) -> Counts:
        def boxes_met(earliest: range, latest: range) -> int:
            return ceil_div(latest.stop + phase, columns) - (earliest.start + phase) // columns

        swept = met = whole = 0
        for first in (item * stack * rows for item in sampled):
            swept += boxes_met(*windows(first, stack * rows))
            for own in range(first, min(first + stack * rows, queries), rows):
                earliest, latest = windows(own, rows)
                met += boxes_met(earliest, latest)
                whole += max((earliest.stop + phase) // columns - ceil_div(latest.start + phase, columns), 0)
        share = items / len(sampled)
        return Counts(items, ceil_div(keys + phase, columns), swept * share, met * share, whole * share)

    aligned = (axis.lag - offset // axis.stride * axis.stride) % columns
    return min(((count(phase), phase) for phase in (0, aligned)), key=lambda choice: _cost_along(choice[0]))


def _cost_along(counts: Counts) -> float:
    return counts.met + MASK_COST * (counts.met - counts.whole)

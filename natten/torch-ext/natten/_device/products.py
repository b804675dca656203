"""Dot products of a block's rows with a box of columns, for any head dim."""

from typing import NamedTuple

import triton
import triton.language as tl

from .geometry import Block, Box, hide, is_cut
from .memory import View, load
from .numerics import dot


class Rows(NamedTuple):
    """A block's rows of one tensor. If the head dim fits in a tile, that tile stays on the chip."""

    tile: tl.tensor
    source: View
    box: Box


@triton.jit
def hold(source: View, block: Block, DIM: tl.constexpr, V: tl.constexpr) -> Rows:
    return Rows(load(source, None, block.box, 0, V.rows, DIM, V), source, block.box)


@triton.jit
def products(
    rows: Rows,
    source: View,
    boxes: tl.tensor_descriptor,
    box: Box,
    part: tl.tensor,
    result: tl.tensor,
    SHAPE: tl.constexpr,
    DIM: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """`result` plus the products, rows by columns, and that part of the columns themselves."""
    columns = load(source, boxes, box, part, SHAPE, DIM, V)
    if DIM.parts == 1:
        result = dot(rows.tile, columns.T, result, V)
    else:
        for each in range(DIM.parts):
            own = load(rows.source, None, rows.box, each, V.rows, DIM, V)
            result = dot(own, load(source, boxes, box, each, SHAPE, DIM, V).T, result, V)
    return result, columns


@triton.jit
def visible_products(
    rows: Rows,
    source: View,
    boxes: tl.tensor_descriptor,
    spans: tl.tuple,
    box: Box,
    part: tl.tensor,
    SHAPE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Of queries and keys, times the sign of the scale, and -inf where they do not meet."""
    HIDDEN: tl.constexpr = float("inf") if V.negative_scale else float("-inf")
    result = tl.zeros((V.rows.size, SHAPE.size), tl.float32)
    if SHAPE.masks == "always":  # Starting the sums from the mask is cheaper than applying it to them.
        result = hide(result, HIDDEN, spans, box, SHAPE)
    elif SHAPE.padded:
        result = tl.where(box.kept[None, :], result, HIDDEN)
    result, columns = products(rows, source, boxes, box, part, result, SHAPE, V.qk, V)
    if SHAPE.masks == "edges":
        if is_cut(spans, box, SHAPE):
            result = hide(result, HIDDEN, spans, box, SHAPE)
    return -result if V.negative_scale else result, columns

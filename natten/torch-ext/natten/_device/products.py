"""Dot products of a block's rows with a box of columns, for any head dim."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import LOG2E, NEG_INF, dot
from .bias import Bias, logits
from .geometry import Block, Box, hide, is_cut
from .memory import View, load
from .pieces import load_pieces


class Rows(NamedTuple):
    """A block's rows of one tensor. If the head dim fits in a tile, that tile stays on the chip."""

    tile: tl.tensor
    rest: tl.tensor  # The second piece, if the head dim has one.
    source: View
    box: Box


@triton.jit
def hold(source: View, block: Block, DIM: tl.constexpr, V: tl.constexpr) -> Rows:
    """Load the block's rows of a tensor, to keep for its whole sweep."""
    pieces = load_pieces(source, None, block.box, 0, V.rows, DIM, V)
    return Rows(tile=pieces[0], rest=pieces[1] if DIM.has_rest else 0, source=source, box=block.box)


@triton.jit
def products(
    rows: Rows,
    source: View,
    desc: tl.tensor_descriptor,
    box: Box,
    part: tl.tensor,
    result: tl.tensor,
    SHAPE: tl.constexpr,
    DIM: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Return `result` plus the products, rows by columns, and the columns' pieces for `part` of the head dim."""
    columns = load_pieces(source, desc, box, part, SHAPE, DIM, V)
    if DIM.parts == 1:
        result = dot(rows.tile, columns[0].T, result, V.precision)
        if DIM.has_rest:
            result = dot(rows.rest, columns[1].T, result, V.precision)
    else:
        for each in range(DIM.parts):
            own = load(rows.source, None, rows.box, each, V.rows, DIM, V)
            result = dot(own, load(source, desc, box, each, SHAPE, DIM, V).T, result, V.precision)
    return result, columns


@triton.jit
def visible_scores(
    rows: Rows,
    source: View,
    desc: tl.tensor_descriptor,
    bias: Bias,
    spans: tl.tuple,
    box: Box,
    part: tl.tensor,
    SHAPE: tl.constexpr,
    CAREFUL: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Return the scores, with -inf where a row does not meet a column, and the columns' pieces for `part`.

    The scores are still to be multiplied by `log2_scale_of`.

    Starting the sums from the mask (`EARLY`) is cheaper than applying it to them (`LATE`), but hides no NaN. So only a
    first try relies on it, and is repeated if it gives NaN. A careful try has the same bits wherever both are finite.
    Finite factors keep a hidden score at -inf even if their product is past fp32's range, since a tensor core does not
    round products.
    """
    LATE: tl.constexpr = CAREFUL or V.biased
    # The masks of a spanning sweep stay out of the first try's loop only if the second try starts from them too.
    EARLY: tl.constexpr = not LATE or (SHAPE.spanning and V.optimistic and not V.biased)
    scores = tl.zeros((V.rows.size, SHAPE.size), tl.float32)
    if EARLY:
        scores = hide_always(scores, float("inf") if V.negative_scale else NEG_INF, spans, box, SHAPE)
    if CAREFUL and V.transposed and V.precision == "bf16x6":
        scores, columns = reversed_products(rows, source, desc, box, part, SHAPE, V)
    else:
        scores, columns = products(rows, source, desc, box, part, scores, SHAPE, V.qk, V)
    if V.negative_scale:
        scores = -scores
    if V.biased:
        scores = logits(scores, bias, rows.box, box, V)
    if LATE:
        scores = hide_always(scores, NEG_INF, spans, box, SHAPE)
    if SHAPE.masks == "edges":
        if is_cut(spans, box, SHAPE):
            scores = hide(scores, NEG_INF, spans, box, SHAPE)
    return scores, columns


@triton.jit
def hide_always(x: tl.tensor, FILL: tl.constexpr, spans: tl.tuple, box: Box, SHAPE: tl.constexpr) -> tl.tensor:
    """Apply the masks that every box of a sweep gets."""
    if SHAPE.masks == "always":
        x = hide(x, FILL, spans, box, SHAPE)
    elif SHAPE.padded:
        x = tl.where(box.kept[None, :], x, FILL)
    return x


@triton.jit
def reversed_products(
    keys: Rows,
    source: View,
    desc: tl.tensor_descriptor,
    box: Box,
    part: tl.tensor,
    SHAPE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Return what `products` does for rows of keys, but with the queries as the left factor.

    In fp32, the order of the factors changes the bits, and huge scores need those of the forward pass.
    """
    tl.static_assert(not V.qk.has_rest, "only a 16-bit head dim has two pieces")
    queries = load(source, desc, box, part, SHAPE, V.qk, V)
    result = tl.zeros((SHAPE.size, V.rows.size), tl.float32)
    if V.qk.parts == 1:
        result = dot(queries, keys.tile.T, result, V.precision)
    else:
        for each in range(V.qk.parts):
            own = load(keys.source, None, keys.box, each, V.rows, V.qk, V)
            result = dot(load(source, desc, box, each, SHAPE, V.qk, V), own.T, result, V.precision)
    return result.T, (queries,)


@triton.jit
def log2_scale_of(scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the factor that scales the scores and brings them to base 2. With a bias, they are scaled already."""
    return LOG2E if V.biased else tl.abs(scale) * LOG2E

"""The score hook: the one place where the portable kernels turn products of queries and keys into scores.

The forward pass and the backward kernels call it for every tile, with each pair's positions. A product is first
`capped`, then `biased`, and then hidden if its query does not see its key.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import NEG_INF, dot, tanh
from .dropout import Dropout, keeps
from .memory import View, address


class AttnMask(NamedTuple):
    """The caller's mask or bias, broadcast to `[batch, heads, queries, keys]`. Bools are bytes."""

    view: View  # Its `dim` runs along the keys.
    cells: View  # See `cells`.
    queries: tl.tensor
    keys: tl.tensor


class Slopes(NamedTuple):
    """ALiBi's slopes, broadcast to `[batch, heads]`."""

    pointer: tl.tensor
    stride_batch: tl.tensor
    stride_head: tl.tensor


class Scoring(NamedTuple):
    """A logit is `score * score_scale`. A capped product is `product * prescale`, or the tanh of that under a soft cap.

    The softmax subtracts the largest score before it scales, so `score_scale` must be positive. `prescale` carries
    what it cannot: a negative or tiny softmax scale, an FP8 cache's scale, and the division by the cap.

    Without a bias, a score is the capped product. With one, it is `capped * product_scale + bias`, and `score_scale`
    is 1. A bias may be the least fp32 number, which would overflow if it were divided by a scale.

    What a call lacks of the last four is None.
    """

    prescale: tl.tensor
    score_scale: tl.tensor
    product_scale: tl.tensor
    attn_mask: AttnMask
    slopes: Slopes
    dropout: Dropout


class Positions(NamedTuple):
    """Whose scores a tile holds. Each field broadcasts to the tile's shape."""

    batch: tl.tensor
    head: tl.tensor
    query: tl.tensor  # The query's position among the keys of its sequence.
    key: tl.tensor
    token: tl.tensor  # The query's index along q's token dim.
    slot: tl.tensor  # The key's index along its row of the cache, which counts the left padding.
    visible: tl.tensor  # None if every query of the tile sees every key.


@triton.jit
def products_of(a: tl.tensor, b: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the dot product of each row of `a` with each row of `b`."""
    return dot(a, b.T, None, V.precision)


@triton.jit
def capped(products: tl.tensor, prescale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the capped products. `prescale` is the call's own, times an FP8 cache's scale for these rows."""
    if V.has_prescale:
        # A plain product could fuse with a later sum, and would then round differently in each kernel.
        products = tl.fma(products, prescale, 0.0)
    if V.has_softcap:
        products = tanh(products)
    return products


@triton.jit
def biased(scores: tl.tensor, scoring: Scoring, positions: Positions, V: tl.constexpr) -> tl.tensor:
    """Turn capped products into scores, with -inf for the pairs that a mask of bools hides."""
    bias = None
    seen = None
    if scoring.attn_mask is not None:
        entries = mask_entries(scoring.attn_mask, positions.batch, positions.head, positions.token, positions.slot, V)
        if entries.dtype.is_floating():
            bias = entries.to(tl.float32)
        else:
            seen = entries != 0
    if scoring.slopes is not None:
        slope = slope_at(scoring.slopes, positions.batch, positions.head)
        distance = tl.abs(positions.query - positions.key).to(tl.float32)
        bias = tl.fma(distance, -slope, 0.0 if bias is None else bias)
    if bias is not None:
        scores = tl.fma(scores, scoring.product_scale, bias)
    if seen is not None:
        scores = tl.where(seen, scores, NEG_INF)
    return scores


@triton.jit
def mask_entries(
    mask: AttnMask, batch: tl.tensor, head: tl.tensor, token: tl.tensor, slot: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Return a tile of the mask, with zeros past its ends."""
    rows = address(mask.view, batch, head, token)
    if V.mask_aligned:
        pointers = tl.multiple_of(rows + slot, [16, 16])
    else:
        pointers = rows + slot.to(tl.int64) * mask.view.strides.dim
    return tl.load(pointers, (token < mask.queries) & (slot < mask.keys), 0)


@triton.jit
def slope_at(slopes: Slopes, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = batch.to(tl.int64) * slopes.stride_batch + head.to(tl.int64) * slopes.stride_head
    return tl.load(slopes.pointer + offset).to(tl.float32)


@triton.jit
def dropped(x: tl.tensor, scoring: Scoring, positions: Positions) -> tl.tensor:
    """Return a tile with zeros for the pairs that dropout removes. The others still lack its factor."""
    if scoring.dropout is not None:
        kept = keeps(scoring.dropout, positions.batch, positions.head, positions.query, positions.key)
        x = tl.where(kept, x, 0.0)
    return x


@triton.jit
def with_dropout_factor(x: tl.tensor, scoring: Scoring) -> tl.tensor:
    if scoring.dropout is not None:
        x *= scoring.dropout.factor
    return x


@triton.jit
def logit_gradients(
    weights: tl.tensor, grad_weights: tl.tensor, delta: tl.tensor, scoring: Scoring, positions: Positions
) -> tl.tensor:
    """Return the gradient of the logits. `grad_weights` is that of the weights after dropout."""
    return weights * (with_dropout_factor(dropped(grad_weights, scoring, positions), scoring) - delta)


@triton.jit
def product_gradients(grad_logits: tl.tensor, capped_products: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the gradient of the products, but for `gradient_scale`, which is applied to its sums."""
    if V.has_softcap:
        grad_logits *= 1 - capped_products * capped_products
    return grad_logits


@triton.jit
def gradient_scale(scoring: Scoring) -> tl.tensor:
    if scoring.product_scale is None:
        return scoring.prescale * scoring.score_scale
    else:
        return scoring.prescale * scoring.product_scale


@triton.jit
def hide(x: tl.tensor, positions: Positions, FILL: tl.constexpr) -> tl.tensor:
    if positions.visible is not None:
        x = tl.where(positions.visible, x, FILL)
    return x

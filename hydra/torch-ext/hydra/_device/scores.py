"""The score hook: the one place where the portable kernels turn products of queries and keys into scores.

The forward pass and both backward kernels call it for every tile, with each pair's positions. An option that changes
scores, such as a bias, goes into `score`, and into `score_gradients` if it changes their derivative.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import NEG_INF, dot, tanh


class Scoring(NamedTuple):
    """A logit is `score * score_scale`, and a score is `product * prescale`, or the tanh of that under a soft cap.

    The softmax subtracts the largest score before it scales, so `score_scale` must be positive. `prescale` carries
    what it cannot: a negative or tiny softmax scale, an FP8 cache's scale, and the division by the cap.
    """

    prescale: tl.tensor
    score_scale: tl.tensor


class Positions(NamedTuple):
    """Whose scores a tile holds. Each field broadcasts to the tile's shape."""

    batch: tl.tensor
    head: tl.tensor
    query: tl.tensor  # The query's position among the keys of its sequence.
    key: tl.tensor
    visible: tl.tensor  # None if every query of the tile sees every key.


@triton.jit
def products_of(a: tl.tensor, b: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the dot product of each row of `a` with each row of `b`."""
    return dot(a, b.T, None, V.precision)


@triton.jit
def score(
    products: tl.tensor,
    prescale: tl.tensor,
    scoring: Scoring,
    positions: Positions,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Return the scores. If `MASKED`, hidden pairs get -inf. The backward kernels hide their results instead.

    `prescale` is the call's own, times an FP8 cache's scale for these rows.
    """
    scores = products
    if V.has_prescale:
        # A plain product could fuse with a later sum, and would then round differently in each kernel.
        scores = tl.fma(scores, prescale, 0.0)
    if V.has_softcap:
        scores = tanh(scores)
    if MASKED:
        scores = hide(scores, positions, NEG_INF)
    return scores


@triton.jit
def score_gradients(
    scores: tl.tensor, weights: tl.tensor, grad_weights: tl.tensor, delta: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Return the gradient of the products, but for the two scales, which are applied to its sums."""
    grad_scores = weights * (grad_weights - delta)
    if V.has_softcap:
        grad_scores *= 1 - scores * scores
    return grad_scores


@triton.jit
def hide(x: tl.tensor, positions: Positions, FILL: tl.constexpr) -> tl.tensor:
    if positions.visible is not None:
        x = tl.where(positions.visible, x, FILL)
    return x

"""What the forward pass keeps of each query's softmax, for the backward pass.

A query's *stats* are `(base, shift)`, and its final weights are `exp2((score - base) * unit + shift)`. Mostly `base` is
0 and `shift` is the lse, negated and in base 2. But one fp32 number cannot hold both a huge score and the log of a sum,
so the `base` of such a query is its largest score.
"""

import triton
import triton.language as tl

from .._common.device.numerics import HUGE, NEG_INF


@triton.jit
def stats_of(top: tl.tensor, total: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """`total` sums the weights, among which a score of `top` has 1. `unit` brings scores to base 2."""
    huge = (tl.abs(top * unit) >= HUGE) & (top != NEG_INF)
    shift = -(tl.where(huge, 0.0, top) * unit + tl.log2(total))
    return tl.where(huge, top, 0.0), tl.where(total == 0, NEG_INF, shift)

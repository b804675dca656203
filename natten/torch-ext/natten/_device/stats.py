"""What the forward pass keeps of each query's softmax, for the backward pass.

A query's *stats* are `(base, shift)`, and its final weights are `exp2((score - base) * log2_scale + shift)`. Mostly
`base` is 0 and `shift` is the lse, negated and in base 2. But one fp32 number cannot hold both a huge score and the log
of a sum, so the `base` of such a query is its largest score.
"""

import triton
import triton.language as tl

from .._common.device.numerics import HUGE, NEG_INF


@triton.jit
def stats_of(row_max: tl.tensor, row_sum: tl.tensor, log2_scale: tl.tensor) -> tl.tuple:
    """Return each query's `base` and `shift`. In `row_sum`, a score of `row_max` has a weight of 1."""
    huge = (tl.abs(row_max * log2_scale) >= HUGE) & (row_max != NEG_INF)
    shift = -(tl.where(huge, 0.0, row_max) * log2_scale + tl.log2(row_sum))
    return tl.where(huge, row_max, 0.0), tl.where(row_sum == 0, NEG_INF, shift)

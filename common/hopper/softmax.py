"""A step of the online softmax. Its instructions are on each consumer's critical path, so it has as few as are safe.

A weight is `exp2(score * log2_scale - row_max * log2_scale)`, in one fused multiply-add, which is faster than
subtracting first. But the second product is rounded, so a huge `row_max` would not get a weight of 1. Such rows do
subtract first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.numerics import HUGE, NEG_INF


@gluon.constexpr_function
def subtraction(count: int) -> str:
    """Return PTX that subtracts from a thread's `count` scores, unless the whole warp would subtract zeros.

    Its operands are `count` results, the scores in the same registers, and `count` amounts. A thread's scores belong
    to two rows, in alternating pairs, so amounts 0 and 2 stand for all.
    """
    differences = "".join(f"sub.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"""{{
        .reg .pred zeros;
        setp.eq.f32 zeros, ${2 * count}, 0.0;
        setp.eq.and.f32 zeros, ${2 * count + 2}, 0.0, zeros;
        vote.sync.all.pred zeros, zeros, -1;
        @zeros bra.uni done;
        {differences}
        done:
    }}"""


@gluon.constexpr_function
def constraints(count: int) -> str:
    """Return the register constraints for `subtraction`."""
    return ",".join(["=&f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def subtract_rarely(scores: gl.tensor, amounts: gl.tensor) -> gl.tensor:
    """Subtract an amount from each row. The branch is in PTX, since Gluon's are a warpgroup's and take a barrier."""
    COUNT: gl.constexpr = scores.shape[1] // 2
    return gl.inline_asm_elementwise(
        subtraction(COUNT), constraints(COUNT), [scores, amounts[:, None]], gl.float32, is_pure=False, pack=COUNT
    )


@gluon.jit
def softmax_step(scores: gl.tensor, row_max: gl.tensor, log2_scale: gl.tensor) -> gl.tuple:
    """Return the weights, each row's largest score so far, and the factor that rescales its earlier sums."""
    new_max = gl.maximum(row_max, gl.max(scores, 1))
    base = gl.where(new_max == NEG_INF, 0.0, new_max)
    huge = gl.abs(base * log2_scale) >= HUGE
    scores = subtract_rarely(scores, gl.where(huge, base, 0.0))
    shift = gl.where(huge, 0.0, -base * log2_scale)
    weights = gl.exp2(gl.fma(scores, log2_scale, shift[:, None]))
    rescale = gl.exp2((row_max - base) * log2_scale)
    return weights, new_max, rescale

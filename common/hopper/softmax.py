"""A step of the online softmax. Its instructions are on each consumer's critical path, so it has as few as are safe.

A weight is `exp2(score * log2_scale - row_max * log2_scale)`, in one fused multiply-add, which is faster than
subtracting first. But the second product is rounded, so a huge `row_max` would not get a weight of 1. Such rows do
subtract first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.numerics import HUGE, NEG_INF
from .rings import rows_like


@gluon.constexpr_function
def skippable(operation: str, count: int) -> str:
    """Return PTX that applies "sub" or "mul" to a thread's `count` entries, unless it would change none in the warp.

    Its operands are `count` results, the entries in the same registers, and `count` amounts. A thread's entries belong
    to two rows, in alternating pairs, so amounts 0 and 2 stand for all.
    """
    neutral = {"sub": "0.0", "mul": "1.0"}[operation]
    changes = "".join(f"{operation}.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"""{{
        .reg .pred idle;
        setp.eq.f32 idle, ${2 * count}, {neutral};
        setp.eq.and.f32 idle, ${2 * count + 2}, {neutral}, idle;
        vote.sync.all.pred idle, idle, -1;
        @idle bra.uni done;
        {changes}
        done:
    }}"""


@gluon.constexpr_function
def constraints(count: int) -> str:
    """Return the register constraints for `skippable`."""
    return ",".join(["=&f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def rarely(OPERATION: gl.constexpr, product: gl.tensor, amounts: gl.tensor) -> gl.tensor:
    """Subtract an amount from each row, or multiply by it, where that seldom changes anything.

    The branch is in PTX, since Gluon's are a warpgroup's and take a barrier.
    """
    COUNT: gl.constexpr = product.shape[1] // 2
    LAYOUT: gl.constexpr = product.type.layout
    operands = [product, rows_like(amounts, LAYOUT)]
    return gl.inline_asm_elementwise(
        skippable(OPERATION, COUNT), constraints(COUNT), operands, gl.float32, is_pure=False, pack=COUNT
    )


@gluon.jit
def softmax_step(scores: gl.tensor, row_max: gl.tensor, log2_scale: gl.tensor, BITS: gl.constexpr = 0) -> gl.tuple:
    """Return the weights, each row's largest score so far, and the factor that rescales its earlier sums.

    The largest score has the weight `2 ** BITS`.
    """
    new_max = gl.maximum(row_max, gl.max(scores, 1))
    base = gl.where(new_max == NEG_INF, 0.0, new_max)
    huge = gl.abs(base * log2_scale) >= HUGE
    scores = rarely("sub", scores, gl.where(huge, base, 0.0))
    shift = gl.where(huge, 0.0, -base * log2_scale)
    if BITS:
        shift += BITS
    weights = gl.exp2(gl.fma(scores, log2_scale, shift[:, None]))
    rescale = gl.exp2((row_max - base) * log2_scale)
    return weights, new_max, rescale


@gluon.jit
def sums_by_thread(weights: gl.tensor) -> gl.tensor:
    """Return what each of the four threads that share a row has of its sum. That is a pair of every 8 columns."""
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def row_sums(by_thread: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Finish `sums_by_thread`. `LAYOUT` is that of the rows' maxima."""
    return gl.convert_layout(gl.sum(by_thread, 1), LAYOUT, assert_trivial=True)

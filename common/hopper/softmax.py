"""A step of the online softmax. Its instructions are on each consumer's critical path, so it has as few as are safe.

A weight is `exp2(score * unit - top * unit)`, in one fused multiply-add, which is faster than subtracting
first. But `top * unit` is rounded, so a huge `top` would not get a weight of 1. Such rows do subtract first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.numerics import HUGE, NEG_INF


@gluon.constexpr_function
def subtraction(count: int) -> str:
    """PTX for a thread's `count` scores and as many subtrahends. The scores are of two rows, in alternating pairs."""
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
def operands(count: int) -> str:
    return ",".join(["=&f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def subtract_rarely(scores: gl.tensor, amounts: gl.tensor) -> gl.tensor:
    """A warp skips it if all its rows' amounts are 0. Gluon's own branches are a warpgroup's, which takes a barrier."""
    COUNT: gl.constexpr = scores.shape[1] // 2
    return gl.inline_asm_elementwise(
        subtraction(COUNT), operands(COUNT), [scores, amounts[:, None]], gl.float32, False, COUNT
    )


@gluon.jit
def soften(scores: gl.tensor, top: gl.tensor, unit: gl.tensor) -> gl.tuple:
    """The weights, each row's largest score so far, and the factor for its earlier sums."""
    new_top = gl.maximum(top, gl.max(scores, 1))
    base = gl.where(new_top == NEG_INF, 0.0, new_top)
    huge = gl.abs(base * unit) >= HUGE
    scores = subtract_rarely(scores, gl.where(huge, base, 0.0))
    shift = gl.where(huge, 0.0, -base * unit)
    return gl.exp2(gl.fma(scores, unit, shift[:, None])), new_top, gl.exp2((top - base) * unit)

"""The online softmax, in as few instructions as stay safe: at the card's power limit, each one costs time.

A row's `top` is a score at most `SLACK` below its largest. A weight is `exp2(score * unit - shift)`, in one fused
multiply-add, with `shift` the rounded `top * unit`. That leaves `top` itself a weight of `exp2(excess)`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .rings import NEG_INF

# In powers of two. Most tiles then change no `top` of a warp, which need not rescale its sums.
SLACK = gl.constexpr(2.0)
# Beyond this shift, neighbouring fp32 scores differ in weight by more than a factor of 2, and the excess could overflow.
# Such rows take the nearest power of two as their unit, which leaves no excess.
HUGE = gl.constexpr(2.0**24)


@gluon.jit
def soften(scores: gl.tensor, top: gl.tensor, excess: gl.tensor, unit: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The weights, the rows' new `top` and `excess`, and the factor for their earlier sums."""
    largest = gl.max(scores, 1)
    raised = (largest - top) * unit > (SLACK if V.lazy else 0.0)
    new_top = gl.where(raised, largest, top)
    base = gl.where(new_top == NEG_INF, 0.0, new_top)
    power = ((unit.to(gl.int32, bitcast=True) + 0x400000) & 0x7F800000).to(gl.float32, bitcast=True)
    units = gl.where(gl.abs(base * unit) < HUGE, unit, power)
    shift = -(base * units)
    decay = gl.where(raised, gl.exp2(gl.fma(top, units, shift) - excess), 1.0)
    return gl.exp2(gl.fma(scores, units[:, None], shift[:, None])), new_top, gl.fma(base, units, shift), decay


@gluon.constexpr_function
def rescaling(count: int) -> str:
    """PTX for a thread's `count` sums and as many factors. The sums are of two rows, in alternating pairs."""
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"""{{
        .reg .pred kept;
        setp.eq.f32 kept, ${2 * count}, 1.0;
        setp.eq.and.f32 kept, ${2 * count + 2}, 1.0, kept;
        vote.sync.all.pred kept, kept, -1;
        @kept bra.uni done;
        {products}
        done:
    }}"""


@gluon.constexpr_function
def rescaling_operands(count: int) -> str:
    return ",".join(["=&f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def rescale(acc: gl.tensor, decay: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """`acc * decay`, which a warp skips if all its factors are 1. Gluon itself branches only by warpgroups."""
    if V.lazy:
        COUNT: gl.constexpr = acc.shape[1] // 2
        return gl.inline_asm_elementwise(rescaling(COUNT), rescaling_operands(COUNT), [acc, decay], gl.float32, False, COUNT)
    else:
        return acc * decay

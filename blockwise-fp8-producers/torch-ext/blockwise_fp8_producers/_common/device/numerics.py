# Generated from common/device/numerics.py by `scripts/run sync`. Edit that file, not this one.
"""Arithmetic that needs care: matrix products, rounding and tanh."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
NAN = tl.constexpr(float("nan"))
NEG_INF = tl.constexpr(float("-inf"))
# While a score in base 2 is below this, rounding it changes its weight by about 1e-5 at most.
HUGE = tl.constexpr(256.0)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `acc + a @ b`, with `a` rounded to the dtype of `b`. `acc` may be None."""
    if a.dtype != b.dtype:
        a = narrow(a, b.dtype)
    # The interpreter multiplies bf16 bit patterns as if they were integers. Its order of summation depends on the
    # tiles' shapes, unlike a GPU's, and fp64 hides that.
    if INTERPRETED:
        product = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        return product.to(tl.float32) if acc is None else (acc + product).to(tl.float32)
    else:
        return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest `DTYPE`."""
    if INTERPRETED and DTYPE == tl.bfloat16:  # The interpreter truncates, so this rounds first, with ties to even.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
    return x.to(DTYPE)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # The interpreter cannot multiply bf16: see `dot`.
        return narrow(a.to(tl.float32) * b.to(tl.float32), a.dtype)
    else:
        return a * b


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh with a small relative error, since a soft cap multiplies any error near 0 by the cap."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """Return what to subtract before exponentiating. The maximum of no scores is -inf, which would give NaN."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)

# Generated from common/eight_bit/weights.py by `scripts/run sync`. Edit that file, not this one.
"""A consumer's way from a tile's integer products to its `Weights`. A mask has put `HIDDEN` for the keys it hides."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device.numerics import NEG_INF
from ..hopper.softmax import sums_by_thread
from .codes import MIN_SCALE, TILE, Scales
from .sums import WEIGHT_BITS, Weights, as_codes, layout_of

HIDDEN = gl.constexpr(-(2**31))
# The *slope* is the step between the scores of two integers. From the first bound on, a hidden key gets no weight, and
# up to the second, the rounding of a row's shift cannot spoil its weights. Clamping a slope to them changes a score by
# under 2^-5, or by less than the integers' own error does.
MIN_SLOPE = gl.constexpr(2.0**-26)
MAX_SLOPE = gl.constexpr(2.0**-4)
MARK_HIDDEN = gl.constexpr("{.reg .pred p; setp.eq.f32 p, $2, 0fFF800000; selp.f32 $0, 0f80000000, $1, p;}")


class RowScales(NamedTuple):
    """A consumer's entries of `Scales.of_queries` and `Scales.shifts`."""

    q: gl.tensor
    shift: gl.tensor


class TileScales(NamedTuple):
    """An entry of `Scales.of_tiles`."""

    k: gl.tensor
    v: gl.tensor


@gluon.jit
def larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """ptxas does two steps of a chain of these in one instruction. LLVM would turn its own maxima into a tree."""
    return gl.inline_asm_elementwise("max.s32 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, is_pure=True, pack=1)


@gluon.jit
def regular_weights(integers: gl.tensor, rows: RowScales, shared: TileScales) -> Weights:
    gain = rows.q * shared.k
    slope = gl.minimum(gl.maximum(gain, MIN_SLOPE), MAX_SLOPE)
    largest = gl.reduce(integers, 1, larger)
    top = largest.to(gl.float32)
    weights = gl.exp2(gl.fma(integers.to(gl.float32), slope[:, None], (WEIGHT_BITS - top * slope)[:, None]))
    top_score = gl.where(largest == HIDDEN, NEG_INF, top * gain + rows.shift)
    return Weights(codes=as_codes(weights), top_score=top_score, total=sums_by_thread(weights), value_scale=shared.v)


@gluon.jit
def own_scales(scales: Scales, tile: gl.tensor, OF_VALUES: gl.constexpr) -> gl.tensor:
    """Return the scales of each of a tile's keys or values, as a row."""
    first = scales.of_keys + (2 * tile.to(gl.int64) + OF_VALUES) * TILE
    return gl.load(first + gl.arange(0, TILE, gl.SliceLayout(0, layout_of(TILE))))[None, :]


@gluon.jit
def irregular_weights(integers: gl.tensor, rows: RowScales, scales: Scales, tile: gl.tensor) -> Weights:
    """The values' scales go into the weights, which then need a new one. NaN in a scale stays behind its mask."""
    k_scales = own_scales(scales, tile, 0)
    scores = integers.to(gl.float32) * rows.q[:, None] * gl.abs(k_scales)
    scores += gl.where(k_scales > 0, rows.shift[:, None], 0.0)
    scores = gl.where((integers == HIDDEN) | (k_scales == 0), NEG_INF, scores)
    top = gl.max(scores, 1)
    weights = gl.exp2((scores - gl.where(top == NEG_INF, 0.0, top)[:, None]) + WEIGHT_BITS)
    # A hidden key's weight is -0.0, whose bits are `HIDDEN`. That tells it from an underflow without another register.
    weights = gl.inline_asm_elementwise(MARK_HIDDEN, "=f,f,f", [weights, scores], gl.float32, is_pure=True, pack=1)
    total = sums_by_thread(weights)
    weights = gl.where(weights.to(gl.int32, bitcast=True) == HIDDEN, 0.0, weights * own_scales(scales, tile, 1))
    value_scale = gl.maximum(gl.max(weights, 1) * 2.0**-WEIGHT_BITS, MIN_SCALE)
    codes = as_codes(weights * (1 / value_scale)[:, None])
    return Weights(codes=codes, top_score=top, total=total, value_scale=value_scale)

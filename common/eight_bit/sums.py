"""A consumer's way from a tile's weights to its sums, with weights and values in e4m3.

Weights are relative to the row's largest score in their own tile, so none underflows because of another tile. The
tensor cores add FP8 products with few bits, so they start each tile from zero, and its result is added in fp32.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..device.numerics import LN2, NEG_INF
from ..hopper.rings import ROWS, rows_like
from ..hopper.softmax import rarely, row_sums, sums_by_thread
from . import formats

WEIGHT_BITS = gl.constexpr(formats.WEIGHT_BITS)
# A base that has to rise goes this far above the score, so that it seldom has to rise again.
HEADROOM = gl.constexpr(8.0)
# Unlike -inf, this first base can be subtracted from itself.
LOWEST = gl.constexpr(-3e38)
# A product takes so many of the values' dims. All 128 would leave a consumer too few registers.
WIDTH = gl.constexpr(64)
# The compiler's own conversion would take half as many instructions again.
FOUR_CODES = gl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")


class Weights(NamedTuple):
    """A tile's weights. In each row, the largest score has the weight `2 ** WEIGHT_BITS`."""

    codes: gl.tensor
    top_score: gl.tensor  # Each row's largest, in base 2.
    total: gl.tensor  # The weights' `sums_by_thread`, before their rounding.
    value_scale: gl.tensor  # The factor that a product of codes lacks: one for all rows, or one for each.


class Sums(NamedTuple):
    """Each row's attention so far. A key's weight is `exp2(score - base)`."""

    acc: gl.tuple  # The weighted values, in pieces of their dim.
    base: gl.tensor
    total: gl.tensor  # The weights' `sums_by_thread`.


@gluon.constexpr_function
def layout_of(columns: int) -> gl.NVMMADistributedLayout:
    """Return the layout of a warpgroup's product of 8-bit factors."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 32])


@gluon.jit
def empty_sums(KEYS: gl.constexpr, DIM: gl.constexpr) -> Sums:
    """Return the sums before the first tile, for tiles of so many keys, and values of this dim."""
    acc: gl.tuple = ()
    for _ in gl.static_range(DIM // WIDTH):
        acc += (gl.zeros([ROWS, WIDTH], gl.float32, layout_of(WIDTH)),)
    base = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, layout_of(KEYS)))
    return Sums(acc=acc, base=base, total=sums_by_thread(gl.zeros([ROWS, KEYS], gl.float32, layout_of(KEYS))))


@gluon.jit
def as_codes(weights: gl.tensor) -> gl.tensor:
    """Return weights as a left factor, in the order of `quantise.transposed`. No value changes threads."""
    KEYS: gl.constexpr = weights.shape[1]
    ordered = weights.reshape([ROWS, KEYS // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4).reshape([ROWS, KEYS])
    factor = gl.convert_layout(ordered, gl.DotOperandLayout(0, layout_of(WIDTH), 4), assert_trivial=True)
    codes = gl.inline_asm_elementwise(FOUR_CODES, "=r,f,f,f,f", [factor], gl.uint8, is_pure=True, pack=4)
    return codes.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def start_piece(codes: gl.tensor, values: gl.shared_memory_descriptor, INDEX: gl.constexpr) -> gl.tensor:
    blank = gl.zeros([ROWS, WIDTH], gl.float32, layout_of(WIDTH))
    return warpgroup_mma(codes, values.slice(INDEX * WIDTH, WIDTH).permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def add_values(sums: Sums, weights: Weights, values: gl.shared_memory_descriptor) -> Sums:
    """Add a tile's weighted values, which are `[dim, keys]`."""
    TOTALS: gl.constexpr = sums.total.type.layout
    coming = start_piece(weights.codes, values, 0)
    base = gl.where(weights.top_score > sums.base, weights.top_score + HEADROOM, sums.base)
    rescale = gl.exp2(sums.base - base)
    factor = gl.exp2((weights.top_score - base) - WEIGHT_BITS)
    total = sums.total * rows_like(rescale, TOTALS) + weights.total * rows_like(factor, TOTALS)
    earlier: gl.tuple = ()
    for INDEX in gl.static_range(len(sums.acc)):
        earlier += (rarely("mul", sums.acc[INDEX], rescale),)

    column = rows_like(factor * weights.value_scale, layout_of(WIDTH))
    acc: gl.tuple = ()
    for INDEX in gl.static_range(len(sums.acc)):
        if INDEX > 0:
            coming = start_piece(weights.codes, values, INDEX)
        acc += (gl.fma(warpgroup_mma_wait(0, deps=[coming]), column, earlier[INDEX]),)
    return Sums(acc=acc, base=base, total=total)


@gluon.jit
def max_and_sum(sums: Sums) -> gl.tuple:
    """Return each row's base as a logit, which is -inf without keys, and its sum of weights."""
    ROW: gl.constexpr = sums.base.type.layout
    row_sum = row_sums(sums.total, ROW)
    return gl.where(row_sum == 0, NEG_INF, sums.base * LN2), row_sum

"""Turning a group of e4m3 codes in shared memory into the left factor of a product, without rounding.

Shared memory can transpose only 16-bit elements, so the codes are read in pairs. No code changes threads when the
pairs are taken apart, so the dims come out permuted. `paired_like_keys` and `value_dims` make up for that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._common.hopper.rings import ROWS, product_layout


@gluon.constexpr_function
def factor_layout(columns: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.jit
def keys_of(pairs: gl.shared_memory_descriptor, V: gl.constexpr) -> gl.tensor:
    """Return `[keys, dims]` in fp16, to which the hardware converts in one instruction. NaN stays NaN."""
    WIDTH: gl.constexpr = 2 * pairs.shape[1]
    LAYOUT: gl.constexpr = factor_layout(V.block_m)
    first, second = gl.inline_asm_elementwise(
        """{
            .reg .b16 first, second;
            mov.b32 {first, second}, $2;
            cvt.rn.f16x2.e4m3x2 $0, first;
            cvt.rn.f16x2.e4m3x2 $1, second;
        }""",
        "=r,=r,r",
        [pairs.load(LAYOUT)],
        (gl.float16, gl.float16),
        is_pure=True,
        pack=2,
    )
    both = gl.join(first, second).reshape([ROWS, WIDTH // 32, 16, 2]).permute(0, 1, 3, 2)
    return gl.convert_layout(both.reshape([ROWS, WIDTH]), LAYOUT, assert_trivial=True)


@gluon.jit
def paired_like_keys(q: gl.tensor) -> gl.tensor:
    """Put the dims in the order of `keys_of`: of every 32, first the even pairs and then the odd ones."""
    return q.reshape([q.shape[0], q.shape[1] // 32, 8, 2, 2]).permute(0, 1, 3, 2, 4).reshape(q.shape)


@gluon.constexpr_function
def transposed_pairs(count: int) -> gl.DistributedLinearLayout:
    """Return the layout of a left factor of `2 * count` rows, less the rows 8 to 15 of every 16."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 8], [0, 16], [0, 32]] + [[32, 0]] * (count > 32),
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[count, 64],
    )


@gluon.jit
def values_of(pairs: gl.shared_memory_descriptor, V: gl.constexpr) -> gl.tensor:
    """Return `[dims, keys]` in bf16, since only that has the range for weights that include a scale.

    Each code is extended with its sign, and shifted to line up with bf16's mantissa. Its exponent then has the bias 127
    for 7, which 0x7B80, or 2^120, corrects. A NaN comes out as 480, but it has made its key's scores NaN.
    """
    COUNT: gl.constexpr = pairs.shape[1]
    even, odd = gl.inline_asm_elementwise(
        """{
            .reg .b32 even, odd, factor;
            mov.b32 factor, 0x7B807B80;
            prmt.b32 even, $2, 0, 0xA280;
            prmt.b32 odd, $2, 0, 0xB391;
            shl.b32 even, even, 4;
            shl.b32 odd, odd, 4;
            and.b32 even, even, 0x87F087F0;
            and.b32 odd, odd, 0x87F087F0;
            mul.rn.bf16x2 $0, even, factor;
            mul.rn.bf16x2 $1, odd, factor;
        }""",
        "=r,=r,r",
        [pairs.permute((1, 0)).load(transposed_pairs(COUNT))],
        (gl.bfloat16, gl.bfloat16),
        is_pure=True,
        pack=2,
    )
    both = gl.join(even, odd).reshape([COUNT // 8, 8, ROWS, 2]).permute(0, 3, 1, 2)
    return gl.convert_layout(both.reshape([2 * COUNT, ROWS]), factor_layout(V.block_m), assert_trivial=True)


@gluon.jit
def value_dims(row: gl.tensor) -> gl.tensor:
    """Return the dims in these rows of `values_of`: of every 16, first the even ones and then the odd ones."""
    return row // 16 * 16 + row % 8 * 2 + row // 8 % 2

"""Reading codes and scales.

An e4m3 code has a sign bit, 4 bits of exponent with a bias of 7, and 3 bits of mantissa. The magnitude 0x7F is NaN. An
e8m0 byte b is 2^(b - 127), and 255 is NaN.
"""

import triton
import triton.language as tl

from .._common.device.numerics import INTERPRETED

# `widen` leaves each value this many times too small.
SHRINKAGE = tl.constexpr(256.0)

# Two codes lie in the high bytes of a word's halves. This is `widen` for both at once, where 0xF8 is `a | (b & c)`.
_WIDEN_PAIR = """
    shr.b32 magnitudes, pair, 1;
    and.b32 magnitudes, magnitudes, 0x3F803F80;
    add.u32 carried, magnitudes, 0x00800080;
    lop3.b32 magnitudes, magnitudes, carried, 0x40004000, 0xF8;
    lop3.b32 {result}, magnitudes, pair, 0x80008000, 0xF8;
"""
WIDEN_FOUR = tl.constexpr(
    "{ .reg .b32 codes, pair, magnitudes, carried; mov.b32 codes, $2;"
    + "prmt.b32 pair, codes, 0, 0x1404;"
    + _WIDEN_PAIR.format(result="$0")
    + "prmt.b32 pair, codes, 0, 0x3424;"
    + _WIDEN_PAIR.format(result="$1")
    + "}"
)


@triton.jit
def widen(codes: tl.tensor) -> tl.tensor:
    """Return bytes of e4m3 as fp16, exactly but for `SHRINKAGE`. It needs no FP8 hardware.

    A shift lines up the mantissa with fp16's, for subnormals too, and the exponent is then read with a bias of 15.
    Only NaN's magnitude carries into the exponent's top bit when 1 is added, which makes it a NaN in fp16.
    """
    if INTERPRETED:
        wide = codes.to(tl.int32) << 8
        magnitudes = wide >> 1 & 0x3F80
        return (magnitudes | (magnitudes + 0x80) & 0x4000 | wide & 0x8000).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        return tl.inline_asm_elementwise(WIDEN_FOUR, "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Return the value of an e8m0 byte, which is in an int32. That of 0 is a subnormal in fp32."""
    bits = tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 1 << 22))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def scale_column(pointers: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Return the column of these scales that holds a group's."""
    if pointers.dtype.element_ty == tl.int32:
        return group >> 2
    else:
        return group


@triton.jit
def scale_value(stored: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Return a group's scale in fp32, from a float, an e8m0 byte, or a word of four such bytes."""
    if stored.dtype == tl.int32:
        return power_of_two(stored >> (group & 3) * 8 & 0xFF)
    elif stored.dtype == tl.uint8:
        return power_of_two(stored.to(tl.int32))
    else:
        return stored.to(tl.float32)

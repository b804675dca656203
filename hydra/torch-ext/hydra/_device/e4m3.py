"""The FP8 cache. Its codes come as bytes, since Triton has no e4m3 type below sm_89.

A code has a sign bit, 4 bits of exponent with a bias of 7, and 3 bits of mantissa. There is no infinity, and the
magnitude 0x7F is NaN. The largest value is 448, the smallest normal one is 2^-6, and subnormals are 2^-9 apart.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._common.device.numerics import INTERPRETED


class Scale(NamedTuple):
    """A number, times a tensor's entry if there is a tensor."""

    number: tl.tensor
    pointer: tl.tensor
    stride_batch: tl.tensor
    stride_head: tl.tensor


@triton.jit
def scale_at(scale: Scale, row: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """Return the scale of one batch row and KV head."""
    value = scale.number
    if scale.pointer is not None:
        entry = scale.pointer + row.to(tl.int64) * scale.stride_batch + kv_head.to(tl.int64) * scale.stride_head
        value *= tl.load(entry).to(tl.float32)
    return value


@triton.jit
def decode(codes: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Convert codes to fp16, which takes the hardware one instruction, where bf16 takes three."""
    if V.native_fp8:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # A shift by 7 lines up the mantissa with fp16's, for subnormals too. 0x7E00 is fp16's NaN.
        magnitude = codes.to(tl.uint16) & 0x7F
        unsigned = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7)
        sign = (codes.to(tl.uint16) & 0x80) << 8
        # The exponent is now read with fp16's bias of 15, which makes the value 2^8 too small.
        return (unsigned | sign).to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def decode_half(pairs: tl.tensor, HIGH: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Convert the low or the high code of each 16-bit pair. The compiler would take four times the instructions."""
    if V.native_fp8 and not INTERPRETED:
        # Both calls begin with the same permutation, which ptxas does only once.
        DECLARE: tl.constexpr = "{ .reg .b32 both; .reg .b16 low, high;"
        SORT: tl.constexpr = "prmt.b32 both, $1, 0, 0x3120; mov.b32 {low, high}, both;"
        CONVERT: tl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, high; }" if HIGH else "cvt.rn.f16x2.e4m3x2 $0, low; }"
        return tl.inline_asm_elementwise(DECLARE + SORT + CONVERT, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    else:
        return decode((pairs >> 8 if HIGH else pairs).to(tl.uint8), V)


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """Round fp32 to the nearest code, with ties to even. Large values saturate, and NaN stays NaN."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    # A normal code drops 20 of the 23 bits of mantissa. Adding just under half a step, and the last bit that stays,
    # rounds ties to even. The exponent's bias then goes from 127 to 7.
    rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    normal = rounded - (120 << 3)
    # From 2^14 on, fp32 values are 2^-9 apart, as the subnormals are. So the sum rounds, and its low bits are the code.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x == x, tl.where(magnitude < 0.015625, subnormal, normal), 0x7F)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (code | sign).to(tl.uint8)


@triton.jit
def fit_fp16(q: tl.tensor) -> tl.tuple:
    """Return rows of bf16 as fp16, to multiply with decoded keys, and the power of two that restores each row.

    A row's largest element is scaled to between 2^14 and 2^15. Only elements below 2^-28 of it are rounded.
    """
    wide = q.to(tl.float32)
    # An fp32 with only its exponent's bits, which start at bit 23, is a power of two.
    largest = tl.max(wide.to(tl.int32, bitcast=True) & 0x7F800000, 1)
    restore = tl.maximum(largest, 15 << 23) - (14 << 23)  # The floor keeps it a normal number.
    # The biased exponents of a power of two and of its inverse add up to 2 * 127.
    inverse = ((254 << 23) - restore).to(tl.float32, bitcast=True)
    return (wide * inverse[:, None]).to(tl.float16), restore.to(tl.float32, bitcast=True)[:, None]

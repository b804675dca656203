"""The FP8 cache. Its codes come as bytes, since Triton has no e4m3 type below sm_89."""

from typing import NamedTuple

import triton
import triton.language as tl


class Scale(NamedTuple):
    """A number, times a tensor's entry if there is a tensor."""

    number: tl.tensor
    pointer: tl.tensor
    stride_batch: tl.tensor
    stride_head: tl.tensor


@triton.jit
def scale_at(scale: Scale, row: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    value = scale.number
    if scale.pointer is not None:
        entry = scale.pointer + row.to(tl.int64) * scale.stride_batch + kv_head.to(tl.int64) * scale.stride_head
        value *= tl.load(entry).to(tl.float32)
    return value


@triton.jit
def decode(codes: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """To fp16, which the hardware reaches in one instruction, and bf16 only in three."""
    if V.native_fp8:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size = codes.to(tl.uint16) & 0x7F
        bits = tl.where(size == 0x7F, 0x7E00, size << 7) | (codes.to(tl.uint16) & 0x80) << 8
        return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """From fp32, to the nearest code, with ties to even. It saturates, and keeps NaN."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # There, fp32's step is the subnormals'.
    code = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)
    return (code | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def fit_fp16(q: tl.tensor) -> tl.tuple:
    """Rows of bf16 as fp16, and the power of two that restores each. Only what is 2^-28 of a row's largest rounds."""
    wide = q.to(tl.float32)
    exponent = tl.maximum(tl.max(wide.to(tl.int32, bitcast=True) & 0x7F800000, 1), 15 << 23) - (14 << 23)
    inverse = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    return (wide * inverse[:, None]).to(tl.float16), exponent.to(tl.float32, bitcast=True)[:, None]

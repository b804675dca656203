"""The kernel that writes rows into a latent cache. It writes FP8 formats bytewise, so any alignment will do."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._call import latent_formats
from ..._common.device.numerics import narrow
from ..._common.device.ptx import follow_previous_kernel
from ..e4m3 import encode

MIN_SCALE_EXPONENT = tl.constexpr(latent_formats.MIN_SCALE_EXPONENT)
NAN_EXPONENT = tl.constexpr(latent_formats.NAN_EXPONENT)
# A block compares its slot with so many others at once.
COMPARED_SLOTS = tl.constexpr(512)


class Sizes(NamedTuple):
    slots: tl.tensor  # The rows of all pages.
    page_stride: tl.tensor
    row_stride: tl.tensor
    dim_stride: tl.tensor
    input_stride: tl.tensor
    input_dim_stride: tl.tensor
    slots_stride: tl.tensor


@triton.jit
def quantise(groups: tl.tensor) -> tl.tuple:
    """Return the codes of each row of fp32, and the biased exponent of the least power of two that brings it to 448."""
    largest = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    finite = largest < 0x7F800000
    # 448 is 1.75 * 2^8, and the sum carries into the exponent if the mantissa is above 1.75.
    exponent = tl.maximum(((tl.where(finite, largest, 0) + 0x1FFFFF) >> 23) - 8, MIN_SCALE_EXPONENT)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    codes = tl.where(finite[:, None], encode(groups * inverse[:, None]), 0x7F)
    return codes.to(tl.uint8), tl.where(finite, exponent, NAN_EXPONENT)


@triton.jit
def store_bytes(start: tl.tensor, step: tl.tensor, bits: tl.tensor, BYTES: tl.constexpr) -> None:
    """Store a vector of integers of so many bytes each, the lowest byte first."""
    byte = tl.arange(0, BYTES)
    place = tl.arange(0, bits.shape[0])[:, None] * BYTES + byte
    tl.store(start + place * step, (bits.to(tl.int32)[:, None] >> (byte * 8)).to(tl.uint8))


@triton.jit
def is_last_for(slot: tl.tensor, slots: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Return whether no later row of this launch has the slot. Two blocks would otherwise leave a mix of their rows."""
    repeats = tl.zeros([COMPARED_SLOTS], tl.int32)
    for first in range(tl.program_id(0) + 1, tl.num_programs(0), COMPARED_SLOTS):
        token = first + tl.arange(0, COMPARED_SLOTS)
        later = tl.load(slots + token.to(tl.int64) * sizes.slots_stride, token < tl.num_programs(0))
        repeats |= ((later == slot) & (token < tl.num_programs(0))).to(tl.int32)
    return tl.max(repeats, 0) == 0


@triton.jit
def hydra_latent_write(cache: tl.tensor, rows: tl.tensor, slots: tl.tensor, sizes: Sizes, V: tl.constexpr) -> None:
    """Write one row."""
    follow_previous_kernel(V)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * sizes.slots_stride).to(tl.int64)
    if (slot >= 0) & (slot < sizes.slots) & is_last_for(slot, slots, sizes):
        step = 1 if V.dense else sizes.dim_stride
        input_step = 1 if V.dense else sizes.input_dim_stride
        source = rows + token * sizes.input_stride
        page = cache + slot // V.page_size * sizes.page_stride
        offset = slot % V.page_size
        row = page + offset * (V.row.bare_width if V.row.bare_width else sizes.row_stride)
        if V.row.group:
            group = tl.arange(0, V.tile // V.row.group)
            dim = group[:, None] * V.row.group + tl.arange(0, V.row.group)
            codes, exponents = quantise(tl.load(source + dim * input_step, dim < V.row.latent, 0.0).to(tl.float32))
            tl.store(row + dim * step, codes, dim < V.row.latent)
            if V.row.bare_width:
                scales = page + (offset * (V.row.width - V.row.bare_width) + V.page_size * V.row.bare_width)
                store_bytes(scales, step, tl.where(group * V.row.group < V.row.latent, exponents, 0), 1)
            else:
                scales = tl.where(exponents == NAN_EXPONENT, 0x7FC00000, exponents << 23)
                store_bytes(row + step * V.row.latent, step, scales, 4)
            rope = tl.load(source + (tl.arange(0, V.row.rope) + V.row.latent) * input_step).to(tl.float32)
            store_bytes(row + step * V.row.rope_at, step, narrow(rope, tl.bfloat16).to(tl.int16, bitcast=True), 2)
        else:
            dim = tl.arange(0, V.tile)
            tl.store(row + dim * step, tl.load(source + dim * input_step, dim < V.row.latent), dim < V.row.latent)

"""Widening a weight, for the product with a gradient."""

import triton
import triton.language as tl

from .._common.device.numerics import narrow
from .formats import SHRINKAGE, scale_value, widen
from .records import GROUP, Codes, Scales


@triton.jit
def blockwise_fp8_producers_dequantise(
    weight: Codes, scales: Scales, out: tl.tensor, rows: tl.tensor, groups: tl.tensor, V: tl.constexpr
) -> None:
    """A block takes one group of `V.rows` rows, and writes it to a contiguous `out`."""
    tl.static_assert(GROUP % V.rows == 0, "a block's rows must share their scale")
    group = tl.program_id(0) % groups
    first = (tl.program_id(0) // groups * V.rows).to(tl.int64)
    row = first + tl.arange(0, V.rows)[:, None]
    column = group * GROUP + tl.arange(0, GROUP)
    scale = scale_value(tl.load(scales.pointer + first // GROUP * scales.stride_row + group * scales.stride_column), 0)
    values = widen(tl.load(weight.pointer + row * weight.stride_row + column, row < rows)).to(tl.float32) * SHRINKAGE
    tl.store(out + row * groups * GROUP + column, narrow(values * scale, out.dtype.element_ty), row < rows)

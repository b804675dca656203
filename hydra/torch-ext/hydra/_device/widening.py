"""Converting contiguous e4m3 queries to bf16. torch's own copy takes four times as long."""

import triton
import triton.language as tl

from .._common.device.numerics import narrow
from .._common.device.ptx import follow_previous_kernel
from .e4m3 import decode


@triton.jit
def hydra_widen(codes: tl.tensor, wide: tl.tensor, size: tl.tensor, V: tl.constexpr) -> None:
    follow_previous_kernel(V)
    index = tl.program_id(0).to(tl.int64) * V.elements + tl.arange(0, V.elements)
    values = decode(tl.load(codes + index, index < size, 0), V).to(tl.float32)
    tl.store(wide + index, narrow(values, tl.bfloat16), index < size)

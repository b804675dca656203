"""out = x + y. A program takes a block of elements, and Triton gives each of its threads 16 bytes of that."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from reference.checks import check_pair

from .common import narrow, readable

WARPS = 8


@triton.jit
def _add(x: tl.tensor, y: tl.tensor, out: tl.tensor, index: tl.tensor, mask: tl.tensor) -> None:
    total = tl.load(x + index, mask).to(tl.float32) + tl.load(y + index, mask).to(tl.float32)
    tl.store(out + index, narrow(total, out.dtype.element_ty), mask)


@triton.jit
def vector_add_kernel(x: tl.tensor, y: tl.tensor, out: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    # A mask that may end anywhere forces loads of one element, so only the last block has one.
    if start + BLOCK <= length:
        _add(x, y, out, index, None)
    else:
        _add(x, y, out, index, index < length)


def triton_vector_add(x: Tensor, y: Tensor) -> Tensor:
    """`x + y`, for two tensors of one shape, dtype and device."""
    check_pair(x, y)
    x, y = readable("x", x), readable("y", y)
    out = x.new_empty(x.shape)
    block = WARPS * 32 * 16 // x.element_size()
    with torch.cuda.device_of(x):
        vector_add_kernel[(triton.cdiv(x.numel(), block),)](x, y, out, x.numel(), block, num_warps=WARPS)
    return out

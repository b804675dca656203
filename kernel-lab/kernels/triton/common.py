"""What the Triton ops share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def readable(name: str, tensor: Tensor) -> Tensor:
    """The tensor with its elements in order, which may take a copy."""
    if not (tensor.is_cuda or (tensor.is_cpu and INTERPRETED)):
        raise ValueError(f"{name} is on {tensor.device}, but Triton needs a GPU, or TRITON_INTERPRET=1")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which the Triton ops lack: use the Hub op, or torch.no_grad()")
    return tensor.resolve_neg().contiguous()


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x.to(DTYPE)`, for fp32 x. On a GPU it is just that, but the interpreter would cut bf16 off without rounding."""
    if INTERPRETED and DTYPE == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, bits + 0x7FFF + (bits >> 16) % 2, 0x7FFF0000) >> 16
        return nearest.to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return x.to(DTYPE)

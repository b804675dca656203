"""What the ops accept. The PyTorch and Triton versions load this file too, so it imports none of its neighbours."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_pair(x: Tensor, y: Tensor) -> None:
    _check_tensor("x", x)
    _check_tensor("y", y)
    if y.shape != x.shape:
        raise ValueError(f"y has shape {list(y.shape)}, but x has shape {list(x.shape)}")
    if y.dtype != x.dtype:
        raise ValueError(f"y is {y.dtype}, but x is {x.dtype}")
    if y.device != x.device:
        raise ValueError(f"y is on {y.device}, but x is on {x.device}")


def check_matrix(x: Tensor) -> None:
    _check_tensor("x", x)
    if x.dim() != 2:
        raise ValueError(f"x must have 2 dims, got shape {list(x.shape)}")


def _check_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name} must be a dense tensor")
    if tensor.dtype not in DTYPES:
        raise ValueError(f"{name} must be float32, bfloat16 or float16, got {tensor.dtype}")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on the CPU or a CUDA GPU, got {tensor.device}")
    # A custom operator would drop the tangent without a word.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but kernel-lab has no forward-mode derivatives")

"""The arguments of the linear layer. The producers' are checked in C++."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._layouts import GROUP, up4

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_tensor(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], like: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}, but codes is on {like.device}")


def check_weight_shape(name: str, x: Tensor) -> None:
    if x.dim() != 2 or x.numel() == 0 or x.shape[0] % GROUP or x.shape[1] % GROUP:
        raise ValueError(f"{name} must be [N, K], both positive multiples of {GROUP}, got {list(x.shape)}")


def check_linear(
    codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> None:
    check_tensor("codes", codes, (torch.float8_e4m3fn,), codes)
    check_tensor("scales", scales, (torch.float32, torch.int32), codes)
    check_tensor("weight_codes", weight, (torch.float8_e4m3fn,), codes)
    check_tensor("weight_scales", weight_scales, (torch.float32,), codes)
    check_weight_shape("weight_codes", weight)
    (n, k), shape = weight.shape, codes.shape
    if shape[-1:] != (k,):
        raise ValueError(f"codes must be {k} wide, like weight_codes, got {list(shape)}")
    columns = k // GROUP if scales.dtype == torch.float32 else up4(k // GROUP) // 4
    if scales.shape != (*shape[:-1], columns) and scales.shape != (math.prod(shape[:-1]), columns):
        raise ValueError(f"scales must have shape {[*shape[:-1], columns]}, got {list(scales.shape)}")
    if weight_scales.shape != (n // GROUP, k // GROUP):
        raise ValueError(f"weight_scales must have shape {[n // GROUP, k // GROUP]}, got {list(weight_scales.shape)}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, codes)
        if bias.shape != (n,):
            raise ValueError(f"bias must have shape {[n]}, got {list(bias.shape)}")
    if out_dtype not in FLOATS:
        raise ValueError(f"out_dtype must be {' or '.join(map(str, FLOATS))}, got {out_dtype!r}")

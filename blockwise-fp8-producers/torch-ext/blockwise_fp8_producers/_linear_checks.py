"""The arguments of the linear layers. The producers' are checked in C++."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ._layouts import GROUP, up4

FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
WEIGHT_SCALES = (torch.float32, torch.bfloat16, torch.float8_e8m0fnu)
INDICES = (torch.int32, torch.int64)
# The kernels count rows, columns and tiles in 32 bits.
MAX_SIZE = 2**30
# A thread block reads the counts or offsets of all experts at once.
MAX_EXPERTS = 4096


def check_dtype(name: str, x: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise ValueError(f"{name} must be a dense tensor")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")


def check_weight_shape(name: str, x: Tensor, has_experts: bool) -> None:
    if x.dim() != 2 + has_experts or x.numel() == 0 or x.shape[-1] % GROUP:
        wanted = "[E, N, K]" if has_experts else "[N, K]"
        raise ValueError(f"{name} must be {wanted}, not empty and with K a multiple of {GROUP}, got {list(x.shape)}")


def weight_scales_shape(weight: Tensor) -> tuple[int, ...]:
    *experts, n, k = weight.shape
    return *experts, (n + GROUP - 1) // GROUP, k // GROUP


def check_dense(
    codes: Tensor,
    scales: Tensor,
    weight_codes: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> None:
    check_dtype("codes", codes, (FP8,))
    _check_weight("codes", codes, weight_codes, weight_scales, has_experts=False)
    _check_scales(codes, scales)
    _check_bias("codes", codes, weight_codes, bias)
    _check_out_dtype(out_dtype)


def check_grouped(
    name: str,
    codes: Tensor,
    scales: Tensor,
    weight_codes: Tensor,
    weight_scales: Tensor,
    bounds: Tensor,
    out_dtype: torch.dtype,
) -> None:
    """Check a call whose `bounds` are its argument `name`, which is "counts" or "offsets"."""
    check_dtype("codes", codes, (FP8,))
    _check_weight("codes", codes, weight_codes, weight_scales, has_experts=True)
    experts = weight_codes.shape[0]
    if experts > MAX_EXPERTS:
        raise ValueError(f"weight_codes must have at most {MAX_EXPERTS} experts, got {list(weight_codes.shape)}")
    if name == "counts" and (codes.dim() != 3 or codes.shape[0] != experts):
        raise ValueError(f"codes must be [{experts}, T, K] with counts, got {list(codes.shape)}")
    if name == "offsets" and codes.dim() != 2:
        raise ValueError(f"codes must be [rows, K] with offsets, got {list(codes.shape)}")
    _check_scales(codes, scales)
    _check_beside("codes", codes, name, bounds, INDICES)
    _check_shape(name, bounds, (experts,))
    _check_out_dtype(out_dtype)


def check_linear(input: Tensor, weight_codes: Tensor, weight_scales: Tensor, bias: Tensor | None) -> None:
    check_dtype("input", input, HALVES)
    _check_weight("input", input, weight_codes, weight_scales, has_experts=False)
    _check_bias("input", input, weight_codes, bias)


def _check_beside(first_name: str, first: Tensor, name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_dtype(name, x, dtypes)
    if x.device != first.device:
        raise ValueError(f"{name} is on {x.device}, but {first_name} is on {first.device}")


def _check_shape(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")


def _check_weight(name: str, rows: Tensor, weight_codes: Tensor, weight_scales: Tensor, has_experts: bool) -> None:
    """Check the weight, and that it fits the `rows` that it multiplies, which are the argument `name`."""
    _check_beside(name, rows, "weight_codes", weight_codes, (FP8,))
    _check_beside(name, rows, "weight_scales", weight_scales, WEIGHT_SCALES)
    check_weight_shape("weight_codes", weight_codes, has_experts)
    _check_shape("weight_scales", weight_scales, weight_scales_shape(weight_codes))
    k = weight_codes.shape[-1]
    if rows.shape[-1:] != (k,):
        raise ValueError(f"{name} must be {k} wide, like weight_codes, got {list(rows.shape)}")


def _check_scales(codes: Tensor, scales: Tensor) -> None:
    _check_beside("codes", codes, "scales", scales, (torch.float32, torch.int32))
    *leading, k = codes.shape
    columns = k // GROUP if scales.dtype == torch.float32 else up4(k // GROUP) // 4
    if scales.shape != (*leading, columns) and scales.shape != (math.prod(leading), columns):
        raise ValueError(f"scales must have shape {[*leading, columns]}, got {list(scales.shape)}")


def _check_bias(name: str, rows: Tensor, weight_codes: Tensor, bias: Tensor | None) -> None:
    if bias is not None:
        _check_beside(name, rows, "bias", bias, FLOATS)
        _check_shape("bias", bias, weight_codes.shape[:1])


def _check_out_dtype(out_dtype: torch.dtype) -> None:
    if out_dtype not in FLOATS:
        raise ValueError(f"out_dtype must be {' or '.join(map(str, FLOATS))}, got {out_dtype!r}")


def check_limits(codes: Tensor, weight_codes: Tensor) -> None:
    """Check what a tracer must not see, since it would put a guard on each size."""
    if math.prod(codes.shape[:-1]) > MAX_SIZE:
        raise ValueError(f"codes must have at most 2^30 rows, got {list(codes.shape)}")
    if max(weight_codes.shape) > MAX_SIZE:
        raise ValueError(f"weight_codes must have no dim above 2^30, got {list(weight_codes.shape)}")

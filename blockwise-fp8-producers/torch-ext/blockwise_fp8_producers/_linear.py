"""A linear layer on the producers' results, with weights that are quantised in blocks of 128x128."""

from __future__ import annotations

import math
import warnings
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ._direct import all_plain
from ._layouts import GROUP, MAX_CODE, MIN_SCALE, unpack_ue8m0, up4
from ._library import define
from ._linear_checks import FLOATS, check_linear, check_tensor, check_weight_shape

CHUNK_ELEMENTS = 2**25  # of a weight that are in fp32 at a time


def quantize_weight_fp8_block128(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises `[N, K]` to e4m3 codes `[N, K]` and fp32 scales `[N / 128, K / 128]`, by the producers' formula.

    It is meant to run once, when a model is loaded. FP8 checkpoints store the same scales as `weight_scale_inv`.
    """
    check_tensor("weight", weight, FLOATS, weight)
    check_weight_shape("weight", weight)
    return _quantize_weight_operator(weight)


def _new_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    n, k = weight.shape
    codes = weight.new_empty(n, k, dtype=torch.float8_e4m3fn)
    return codes, weight.new_empty(n // GROUP, k // GROUP, dtype=torch.float32)


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    n, k = weight.shape
    codes, scales = _new_weight(weight)
    largest = scales.new_full((), MAX_CODE)  # CUDA would multiply by the reciprocal of a Python number
    for rows, bands in _chunks(n, k):
        blocks = weight[rows].float().reshape(-1, GROUP, k // GROUP, GROUP)
        scales[bands] = (blocks.abs().amax((1, 3)) / largest).clamp(min=MIN_SCALE)
        codes[rows] = (blocks / scales[bands, None, :, None]).clamp(-MAX_CODE, MAX_CODE).reshape(-1, k)
    return codes, scales


def fp8_linear(
    codes: Tensor,
    scales: Tensor,
    weight_codes: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`x @ weight.T + bias`, for a producer's `[..., K]` result in any layout and a quantised `[N, K]` weight.

    On sm_90 it is torch's blockwise scaled matmul, which takes the results of `scale_layout="column"` as they are.
    Elsewhere it dequantises both sides and multiplies those, which is slower than a bf16 layer.
    """
    check_linear(codes, scales, weight_codes, weight_scales, bias, out_dtype)
    tensors = codes, scales, weight_codes, weight_scales, bias
    return _linear(*tensors, out_dtype) if all_plain(tensors) else _linear_operator(*tensors, out_dtype)


def _linear(
    codes: Tensor,
    scales: Tensor,
    weight_codes: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    *leading, k = codes.shape
    rows, n = math.prod(leading), weight_codes.shape[0]
    if rows == 0:
        return codes.new_empty(*leading, n, dtype=out_dtype)
    if codes.dim() != 2:
        codes = codes.reshape(rows, k)
    if scales.dim() != 2:
        scales = scales.reshape(rows, -1)
    if scales.dtype == torch.int32:
        scales = unpack_ue8m0(scales, k // GROUP)
    multiply = _scaled_product if _has_blockwise_matmul(codes.device) else _dequantised_product
    product = multiply(codes, scales, weight_codes, weight_scales, bias, out_dtype)
    return product if len(leading) == 1 else product.view(*leading, n)


_quantize_weight_operator = define(
    "quantize_weight_fp8_block128",
    "(Tensor weight) -> (Tensor, Tensor)",
    run=_quantize_weight,
    results=_new_weight,
)

# It is opaque to the compiler, because what needs padding depends on how much storage a tensor really has.
_linear_operator = define(
    "fp8_linear",
    "(Tensor codes, Tensor scales, Tensor weight_codes, Tensor weight_scales, Tensor? bias, ScalarType out_dtype)"
    " -> Tensor",
    run=_linear,
    results=lambda codes, scales, weight_codes, weight_scales, bias, out_dtype: codes.new_empty(
        *codes.shape[:-1], weight_codes.shape[0], dtype=out_dtype
    ),
)


@cache
def _has_blockwise_matmul(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if torch.cuda.get_device_capability(device)[0] == 9 and cuda >= (12, 9):
        return True
    warnings.warn(
        f"fp8_linear dequantises its operands on {torch.cuda.get_device_name(device)}, which is slower than bf16: "
        "torch's blockwise FP8 matmul needs sm_90, and a torch built for CUDA 12.9 or later",
        stacklevel=4,
    )
    return False


def _scaled_product(
    codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """cuBLAS refuses rows that are not whole fours, and silently misreads weight scales that are not."""
    (rows, k), n, groups = codes.shape, weight.shape[0], scales.shape[1]
    fused_bias = bias is not None and bias.dtype == out_dtype != torch.float32
    product = functional.scaled_mm(
        _padded(codes, (up4(rows), k), (k, 1)),
        _padded(weight, (n, k), (k, 1)).T,
        _padded(scales, (up4(rows), groups), (1, up4(rows))),
        functional.ScalingType.BlockWise1x128,
        _padded(weight_scales.T, (up4(groups), n // GROUP), (1, up4(groups))),
        functional.ScalingType.BlockWise128x128,
        bias=_padded(bias, (n,), (1,)) if bias is not None and fused_bias else None,
        output_dtype=out_dtype if bias is None or fused_bias else torch.float32,
    )
    if rows % 4:
        product = product[:rows]
    return product if bias is None or fused_bias else product.add_(bias).to(out_dtype)


def _padded(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """`x` with more rows, in a dense and aligned layout. What the new rows hold reaches no result that is kept.

    It is a view if `x` lies that way already, and its storage has the room.
    """
    aligned = x.data_ptr() % 16 == 0
    if aligned and x.shape == shape and x.stride() == strides:
        return x
    same_places = all(size == 1 or has == wants for size, has, wants in zip(x.shape, x.stride(), strides))
    end = (x.storage_offset() + math.prod(shape)) * x.itemsize
    if aligned and same_places and end <= x.untyped_storage().nbytes():
        return x.as_strided(shape, strides)
    copy = x.new_empty_strided(shape, strides)
    copy[: len(x)] = x
    return copy


def _dequantised_product(
    codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """In bf16 for a bf16 result on a GPU, and otherwise in fp32."""
    (rows, k), n = codes.shape, weight.shape[0]
    dtype = torch.bfloat16 if codes.is_cuda and out_dtype == torch.bfloat16 else torch.float32
    x = (codes.float().reshape(rows, -1, GROUP) * scales[..., None]).reshape(rows, k).to(dtype)
    product = codes.new_empty(rows, n, dtype=out_dtype)
    with torch.autocast(codes.device.type, enabled=False):
        for part, bands in _chunks(n, k):
            blocks = weight[part].float().reshape(-1, GROUP, k // GROUP, GROUP) * weight_scales[bands, None, :, None]
            addend = None if bias is None else bias[part].to(dtype)
            product[:, part] = functional.linear(x, blocks.reshape(-1, k).to(dtype), addend)
    return product


def _chunks(n: int, k: int) -> list[tuple[slice, slice]]:
    """Slices of a weight's rows, each with the slice of its scales."""
    step = max(CHUNK_ELEMENTS // (GROUP * k), 1)
    starts = range(0, n // GROUP, step)
    return [(slice(start * GROUP, (start + step) * GROUP), slice(start, start + step)) for start in starts]
